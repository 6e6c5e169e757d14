"""Rewrites that make a convolutional network faster, kept only if its outputs stay the same."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..activations import first_tensor

_TOLERANCE = 1e-3  # of the largest output; rounding moves it far less, a wrong rewrite far more


def accelerated(network: nn.Module, sample: Tensor, keep: str | None) -> nn.Module:
    """A channels-last copy with batch norm folded away, or else the network as it is.

    The layer named `keep` gives the same activations as before.
    """
    if sample.ndim != 4 or not any(isinstance(m, nn.Conv2d) for m in network.modules()):
        return network
    try:
        with torch.no_grad():
            faster = copy.deepcopy(network)
            expected, pairs = _trace(faster, sample)
            for convolution, norm in pairs:
                if keep != convolution:
                    _fold(faster, convolution, norm)
            faster.to(memory_format=torch.channels_last)
            actual = first_tensor(faster(sample.clone()))
    except Exception:  # the user's code may not bear copying, or may `view` a strided map
        return network
    if expected is None or actual is None:
        return network
    agrees = (actual - expected).abs().max() <= _TOLERANCE * expected.abs().max()
    return faster if agrees else network


def _trace(network: nn.Module, sample: Tensor) -> tuple[Tensor | None, list[tuple[str, str]]]:
    """Run once, noting each convolution whose output goes straight into a batch norm."""
    names = {module: name for name, module in network.named_modules()}
    calls: list[tuple[nn.Module, weakref.ref[Tensor]]] = []
    pairs = []

    def note(module: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> None:
        if calls and type(module) is nn.BatchNorm2d and module.track_running_stats:
            previous, its_output = calls[-1]
            if type(previous) is nn.Conv2d and its_output() is arguments[0]:
                pairs.append((names[previous], names[module]))
        calls.append((module, weakref.ref(output)))

    hooks = [m.register_forward_hook(note) for m in names if type(m) in (nn.Conv2d, nn.BatchNorm2d)]
    output = first_tensor(network(sample.clone()))
    for hook in hooks:
        hook.remove()
    return output, list(dict.fromkeys(pairs))


def _fold(network: Any, convolution: str, norm: str) -> None:
    folded = fuse_conv_bn_eval(network.get_submodule(convolution), network.get_submodule(norm))
    network.set_submodule(convolution, folded)
    network.set_submodule(norm, nn.Identity())
