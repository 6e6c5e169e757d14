"""Keeping a network's weights in 16 bits, to halve the memory that they take."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_AUTOCAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)


def with_half_weights(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy to run under autocast, with the weights that it would cast already in `dtype`.

    The rest, such as normalisation statistics, keep their range and precision. The original is
    not changed, since an imported network may run again in float32.
    """
    cast = {
        id(weight): nn.Parameter(weight.detach().to(dtype), requires_grad=False)
        for layer in network.modules()
        if isinstance(layer, _AUTOCAST_LAYERS)
        for weight in layer.parameters(recurse=False)
        if weight.dtype == torch.float32
    }
    if not cast:
        return network
    try:
        halved = copy.deepcopy(network, {id(one): one for one in network.parameters()} | cast)
    except Exception:  # user code may fail to copy, and autocast still runs it
        return network
    for layer in halved.modules():
        if isinstance(layer, _AUTOCAST_LAYERS):
            layer.register_forward_pre_hook(_follow_input)
    return halved


def _follow_input(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
    """A model may switch autocast off around a layer, which then needs its input's type."""
    first = arguments[0] if arguments else None
    if isinstance(first, Tensor) and not torch.is_autocast_enabled(first.device.type):
        layer.to(first.dtype)
