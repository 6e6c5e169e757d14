"""Running a network with its dropout on, and all else as in evaluation."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_DROPOUTS = {
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
}


class _DropoutOn(TorchFunctionMode):
    """Reaches `F.dropout(x, training=self.training)` in a `forward`, as well as the layers."""

    def __init__(self) -> None:
        super().__init__()
        self.was_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DROPOUTS:
            kwargs = kwargs | {"training": True}
            self.was_used |= kwargs["p"] > 0
        return func(*args, **(kwargs or {}))


@contextmanager
def dropping_out(inputs: Iterable[Tensor], seed: int, device: torch.device) -> Iterator[_DropoutOn]:
    """The masks follow from the seed and the inputs, so no other row changes them."""
    content = hashlib.sha256(b"%d" % seed)
    for tensor in inputs:
        content.update(tensor.contiguous().view(torch.uint8).numpy().data)
    own_seed, on_gpu = int.from_bytes(content.digest()[:7]), device.type == "cuda"
    with torch.random.fork_rng(devices=[device] * on_gpu), _DropoutOn() as mode:
        (torch.cuda if on_gpu else torch.default_generator).manual_seed(own_seed)
        yield mode
