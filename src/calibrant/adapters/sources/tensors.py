"""PyTorch as a back end of the array namespace. It computes in float64, on the tensors' device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.hashing import hashed_projection
from ...core.namespace import Namespace, back_end
from ...core.numerics import Array


@dataclass
class _Torch(Namespace):
    device: torch.device

    exp, log = staticmethod(torch.exp), staticmethod(torch.log)
    arcsinh, isnan = staticmethod(torch.asinh), staticmethod(torch.isnan)

    def asarray(self, values: Any) -> Tensor:
        if not isinstance(values, Tensor):
            values = torch.from_numpy(np.array(values)).to(self.device)
        if values.is_floating_point():
            return values.double()
        return values if values.dtype == torch.bool else values.long()  # uint8 indexes as a mask

    def logaddexp(self, first: Any, second: Any) -> Tensor:
        return torch.logaddexp(self.float64(first), self.float64(second))

    def maximum(self, first: Any, second: Any) -> Tensor:
        return torch.maximum(self.asarray(first), self.asarray(second))

    def minimum(self, first: Any, second: Any) -> Tensor:
        return torch.minimum(self.asarray(first), self.asarray(second))

    def where(self, condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
        return torch.where(condition, self.asarray(chosen), self.asarray(otherwise))

    def column_stack(self, columns: Sequence[Tensor]) -> Tensor:
        return torch.column_stack(list(columns))

    def take(self, table: Array, positions: Tensor) -> Tensor:
        return self.asarray(table)[positions]

    def searchsorted(self, edges: Array, values: Tensor) -> Tensor:
        return torch.searchsorted(self.float64(edges), values.double().contiguous())

    def float64(self, values: Any) -> Tensor:
        return self.asarray(values).double()

    def full(self, like: Tensor, value: float) -> Tensor:
        return self.asarray(value).expand(like.shape[0])

    def sum(self, values: Tensor) -> Tensor:
        return values.sum(dim=-1)

    def row_max(self, values: Tensor) -> Tensor:
        return values.amax(dim=1)

    def argmax(self, values: Tensor) -> Tensor:
        return values.argmax(dim=1)

    def at_labels(self, values: Tensor, columns: Tensor) -> Tensor:
        return values.gather(1, columns[:, None])[:, 0]

    def descending(self, values: Tensor, count: int) -> Tensor:
        return values.topk(min(count, values.shape[1]), dim=1).values

    def hashed_projection(self, categories: Tensor) -> Tensor:
        return self.asarray(hashed_projection(categories.numpy(force=True)))


@back_end.register
def _on_its_device(values: Tensor) -> Namespace:
    return _Torch(values.device)
