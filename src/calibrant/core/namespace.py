"""The array namespace that each forward pass is written over, so that it is written once.

A formula asks for `xp = namespace_of(logits)`, as scikit-learn does for the array API. It then
uses only `xp`'s functions, Python's operators, indexing and `shape[1]`, and passes its learned
arrays through `xp.asarray`. It never branches on the data, since an ONNX graph has none yet.

A back end subclasses `Namespace`, supplies the primitives, and registers its array type with
`back_end`. NumPy's also replaces most derived functions by the tuned ones in `numerics`.
"""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any

import numpy as np

from . import numerics
from .hashing import hashed_projection
from .numerics import WIDEST_GAP, Array

Tensor = Any
"""An array of any back end. It follows NumPy's rules for shapes and broadcasting."""


class Namespace:
    """Functions of matrices that have a row for each example.

    An argument that a docstring says is *consumed* may be overwritten, so use only the result.
    """

    # Primitives with NumPy's meaning. An operand may be a Python number.
    exp: Callable[[Tensor], Tensor]
    log: Callable[[Tensor], Tensor]
    arcsinh: Callable[[Tensor], Tensor]
    isnan: Callable[[Tensor], Tensor]
    logaddexp: Callable[[Tensor, Tensor], Tensor]
    maximum: Callable[[Tensor, Tensor], Tensor]
    minimum: Callable[[Tensor, Tensor], Tensor]
    where: Callable[[Tensor, Tensor, Tensor], Tensor]
    column_stack: Callable[[Sequence[Tensor]], Tensor]

    # Primitives that connect the back end to learned NumPy arrays.
    asarray: Callable[[Array], Tensor]
    """A learned array, in a form that the back end's operators take."""
    take: Callable[[Array, Tensor], Tensor]
    """`table[positions]`."""
    searchsorted: Callable[[Array, Tensor], Tensor]
    """How many of the sorted edges lie below each value."""

    # Primitives on rows.
    float64: Callable[[Tensor], Tensor]
    full: Callable[[Tensor, float], Tensor]
    """One number repeated for each row of a matrix: int64 for an `int`, or else float64."""
    sum: Callable[[Tensor], Tensor]
    """Over the last axis."""
    row_max: Callable[[Tensor], Tensor]
    argmax: Callable[[Tensor], Tensor]
    """The column of each row's first maximum."""
    at_labels: Callable[[Tensor, Tensor], Tensor]
    """From each row, the value in the given column."""
    descending: Callable[[Tensor, int], Tensor]
    """Up to this many of each row's largest values, in descending order."""
    hashed_projection: Callable[[Tensor], Tensor]
    """See `hashing.hashed_projection`."""

    def clip(self, values: Tensor, low: float, high: float) -> Tensor:
        return self.minimum(self.maximum(values, low), high)

    def interp(self, values: Tensor, knots: Array, heights: Array) -> Tensor:
        """Linear interpolation, which is constant beyond the first and last knots."""
        piece = self.searchsorted(knots[1:], values)
        slopes = np.append(np.diff(heights) / np.diff(knots), 0)
        along = self.clip(values, knots[0], knots[-1]) - self.take(knots, piece)
        return self.take(slopes, piece) * along + self.take(heights, piece)

    def zero_nans(self, values: Tensor) -> Tensor:
        """The values, which are consumed, with 0 in place of NaN."""
        return self.where(self.isnan(values), 0, values)

    def copy(self, values: Tensor) -> Tensor:
        """The same values, which can be consumed without harm to the original."""
        return values

    def zeros(self, like: Tensor, columns: int) -> Tensor:
        """A float64 matrix of zeros, with as many rows as `like`."""
        return self.full(like, 0.0)[:, None] + self.asarray(np.zeros(columns))

    def per_row(self, values: Tensor) -> Tensor:
        """A number for each row, or one for all, in a shape that broadcasts against the rows."""
        return values if isinstance(values, float) else values[:, None]

    def one_hot(self, columns: Tensor, count: int) -> Tensor:
        """Booleans along a new last axis of length `count`, which are true at `columns`."""
        return columns[..., None] == self.asarray(np.arange(count))

    def put(self, values: Tensor, columns: Tensor, new: Tensor) -> Tensor:
        """The matrix, which is consumed, with one column of each row (or of all) set to `new`."""
        columns = self.full(values, columns) if isinstance(columns, int) else columns
        return self.where(self.one_hot(columns, values.shape[1]), self.per_row(new), values)

    def add_at(self, values: Tensor, columns: Tensor, amounts: Tensor) -> Tensor:
        """The matrix, which is consumed, plus `amounts` at each row's distinct `columns` (n, m)."""
        every = self.asarray(np.arange(values.shape[1])[:, None])
        return values + self.sum(self.where(columns[:, None] == every, amounts[:, None], 0))

    def row_sum(self, values: Tensor) -> Tensor:
        return self.sum(values)

    def squared_norms(self, values: Tensor) -> Tensor:
        """Of each row."""
        return self.sum(values * values)

    def affine(self, inputs: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        """`inputs @ weights + bias`."""
        return inputs @ weights + bias

    def dense(self, inputs: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        """`affine` for a network's narrow layers, which NumPy lays out a unit at a time."""
        return self.affine(inputs, weights, bias)

    def below_top(self, logits: Tensor) -> Tensor:
        """A float64 copy of the logits, less each row's largest."""
        logits = self.float64(logits)
        return logits - self.row_max(logits)[:, None]

    def normalised(self, shifted: Tensor) -> Tensor:
        """The softmax of logits whose largest is 0 in each row. They are consumed."""
        mass = self.exp(shifted)
        return mass / self.row_sum(mass)[:, None]

    def softmax(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        return self.normalised(self.below_top(logits) / temperature)

    def sigmoid(self, logits: Tensor) -> Tensor:
        return self.exp(-self.logaddexp(-logits, 0 * logits))

    def log_softmax(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        shifted = self.below_top(logits) / temperature
        return shifted - self.log(self.row_sum(self.exp(shifted)))[:, None]

    def largest(self, logits: Tensor, count: int) -> Tensor:
        """Each row's `count` largest logits in descending order, less the largest of all."""
        return self.maximum(self.below_top(self.descending(logits, count)), -WIDEST_GAP)

    def logit_gap(self, logits: Tensor) -> Tensor:
        """The distance between each row's two largest logits, capped so that it is finite."""
        return -self.largest(logits, 2)[:, 1]

    def class_log_odds(self, logits: Tensor, columns: Tensor) -> Tensor:
        """The log-odds of one class of each row, against the rest."""
        shifted = self.maximum(self.below_top(logits), -1e30)
        own, others = self.at_labels(shifted, columns), self.put(shifted, columns, -np.inf)
        return own - self.row_max(others) - self.log(self.row_sum(self.exp(self.below_top(others))))

    def keep_masks(self, scores: Tensor, logits: Tensor) -> Tensor:
        """The scores, with -inf wherever the logits mask a class."""
        if self.lower_bound(logits) > -np.inf:
            return scores
        return self.where(logits == -np.inf, -np.inf, scores)

    # Hooks by which NumPy saves work. The defaults do all of it at once.

    def lower_bound(self, values: Tensor) -> float:
        """A number that no value is known to be below, for skipping steps that would do nothing."""
        return -np.inf

    def by_blocks(self, work: Callable[[slice], Tensor], shape: tuple[int, ...]) -> Tensor:
        """The rows that `work` returns for consecutive slices of rows."""
        return work(slice(None))

    def unboxed(self, values: Tensor) -> Tensor:
        """A number for each row, or for a single row a `float`, which is quicker to work with."""
        return values

    def has_many_rows(self, values: Tensor) -> bool:
        """Whether `numerics.by_narrow_blocks` would pay."""
        return False

    def add_where(self, total: Tensor, wanted: Tensor, work: Callable[[Any], Tensor]) -> Tensor:
        """The total, which is consumed, plus `work(rows)` on the rows that are `wanted`."""
        return total + self.where(wanted[:, None], work(slice(None)), 0)


class _NumPy(Namespace):
    """Calls NumPy directly, and works in place wherever an argument is consumed."""

    exp, log, arcsinh, isnan = np.exp, np.log, np.arcsinh, np.isnan
    logaddexp, maximum, minimum = np.logaddexp, np.maximum, np.minimum
    where = staticmethod(np.where)
    column_stack = staticmethod(np.column_stack)
    asarray = staticmethod(np.asarray)
    searchsorted = staticmethod(np.ndarray.searchsorted)
    interp = staticmethod(np.interp)  # type: ignore[assignment]

    row_max = staticmethod(numerics.row_max)
    row_sum = staticmethod(numerics.row_sum)
    at_labels = staticmethod(numerics.at_labels)
    descending = staticmethod(numerics.descending)
    per_row = staticmethod(numerics.per_row)
    below_top = staticmethod(numerics.below_top)
    normalised = staticmethod(numerics.normalised)
    softmax = staticmethod(numerics.softmax)
    sigmoid = staticmethod(numerics.sigmoid)
    log_softmax = staticmethod(numerics.log_softmax)
    largest = staticmethod(numerics.largest)
    logit_gap = staticmethod(numerics.logit_gap)
    class_log_odds = staticmethod(numerics.class_log_odds)
    lower_bound = staticmethod(numerics.lower_bound)
    by_blocks = staticmethod(numerics.by_blocks)
    hashed_projection = staticmethod(hashed_projection)

    def take(self, table: Array, positions: Array) -> Array:
        return table.take(positions, axis=0)

    def float64(self, values: Array) -> Array:
        return values.astype(np.float64)

    def full(self, like: Array, value: float) -> Array:
        return np.full(len(like), value)

    def sum(self, values: Array) -> Array:
        return values.sum(axis=-1)

    def argmax(self, values: Array) -> Array:
        return values.argmax(axis=1)

    def clip(self, values: Array | float, low: float, high: float) -> Array | float:
        if isinstance(values, float):
            return min(max(values, low), high)
        return values.clip(low, high)

    def zero_nans(self, values: Array) -> Array:
        values[np.isnan(values)] = 0
        return values

    def copy(self, values: Array) -> Array:
        return np.array(values)

    def zeros(self, like: Array, columns: int) -> Array:
        return np.zeros((len(like), columns))

    def put(self, values: Array, columns: Array | int, new: Array | float) -> Array:
        values[slice(None) if isinstance(columns, int) else np.arange(len(values)), columns] = new
        return values

    def add_at(self, values: Array, columns: Array, amounts: Array) -> Array:
        values[np.arange(len(values))[:, None], columns] += amounts
        return values

    def squared_norms(self, values: Array) -> Array:
        return np.einsum("ij,ij->i", values, values)

    def affine(self, inputs: Array, weights: Array, bias: Array) -> Array:
        if len(inputs) == 1:
            return np.dot(inputs, weights) + bias[None]
        if inputs.flags.c_contiguous:
            scores = inputs @ weights
        else:  # one of many blocks on several threads, which BLAS's threads would compete with
            scores = np.einsum("ij,jk->ik", inputs, weights, order="F")
        scores += bias
        return scores

    def dense(self, inputs: Array, weights: Array, bias: Array) -> Array:
        return (np.dot(weights.T, inputs.T) + bias[:, None]).T

    def unboxed(self, values: Array) -> Array | float:
        return values.item() if len(values) == 1 else values

    def has_many_rows(self, values: Array) -> bool:
        return len(values) > numerics.FEW_ROWS

    def add_where(self, total: Array, wanted: Array, work: Callable[[Any], Array]) -> Array:
        rows = np.flatnonzero(wanted)
        total[rows] += work(rows)
        return total


NUMPY: Namespace = _NumPy()


@singledispatch
def back_end(values: Tensor) -> Namespace:
    """The namespace for an array type other than NumPy's. Add one with `back_end.register`."""
    return NUMPY


def namespace_of(values: Tensor) -> Namespace:
    """The namespace that computes with this array.

    >>> xp = namespace_of(logits := np.log([[9.0, 1.0]]))
    >>> xp.softmax(logits, 2.0)
    array([[0.75, 0.25]])
    """
    return NUMPY if isinstance(values, np.ndarray) else back_end(values)
