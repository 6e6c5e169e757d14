"""Catching a layer's activations as a network runs, pooled to one vector for each row."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import ConfigError, unknown_name

AUTO = "auto"


class Tap:
    """Listens to a named layer's output or, for `auto`, to what enters the last linear layer."""

    def __init__(self, network: nn.Module, layer: str) -> None:
        self._layer = layer
        self._heard: Any = None
        modules = dict(network.named_modules())
        if layer == AUTO:
            for module in modules.values():
                if isinstance(module, nn.Linear | nn.Conv2d):  # a head may be a 1 x 1 convolution
                    module.register_forward_pre_hook(self._hear_input)
        elif layer in modules:
            modules[layer].register_forward_hook(self._hear_output)
        else:
            shallow_first = sorted(filter(None, modules), key=lambda name: name.count("."))
            raise ConfigError(f"model.layer: {unknown_name('layer', layer, shallow_first)}")

    def take(self, rows: int, mask: Tensor | None) -> Tensor:
        """The features of the pass that has just ended."""
        heard, self._heard = self._heard, None
        if not isinstance(heard, Tensor) or heard.shape[:1] != (rows,):
            raise ConfigError(
                f"model.layer is {self._layer!r}, which gave no activations with one row for each "
                "input. Name another layer that the model runs, or null for no features."
            )
        return pool(heard.float(), mask)

    def _hear_input(self, _module: nn.Module, arguments: tuple[Any, ...]) -> None:
        self._heard = first_tensor(arguments)

    def _hear_output(self, _module: nn.Module, _arguments: Any, output: Any) -> None:
        tensor = first_tensor(output)
        # The next layer may work in place.
        self._heard = None if tensor is None else tensor.clone()


def first_tensor(output: Any) -> Tensor | None:
    """The main result of a module, which may return a tuple or a mapping of tensors."""
    if isinstance(output, dict):
        output = [output["logits"]] if "logits" in output else list(output.values())
    if isinstance(output, tuple | list):
        return first_tensor(output[0]) if output else None
    return output if isinstance(output, Tensor) else None


def pool(activations: Tensor, mask: Tensor | None = None) -> Tensor:
    """Average maps (n, C, H, W) over space, and sequences (n, T, D) over their real tokens."""
    if activations.ndim <= 2:
        return activations.reshape(len(activations), -1)
    if activations.ndim > 3:
        return activations.flatten(2).mean(dim=2)
    if mask is None or mask.shape != activations.shape[:2]:
        return activations.mean(dim=1)
    real = mask.unsqueeze(2).bool()
    return torch.where(real, activations, 0).sum(dim=1) / real.sum(dim=1).clamp(min=1)
