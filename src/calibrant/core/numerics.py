"""Row-wise arithmetic on logits in NumPy, tuned both for one row and for millions.

Many rows are worked on in blocks that fit the cache. For one row the cost is all in NumPy's calls,
so its maximum and total are Python numbers, which need no broadcasting. Both give the same bits.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import add
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Result = TypeVar("Result")

WIDEST_GAP = 1e4
"""The cap on a difference between logits, which keeps it finite when a class is masked."""
LEAST_LOG = -50.0
"""Where trees and segments clip log-probabilities, to keep them finite."""
FEW_ROWS = 32
"""Up to this many rows, the overhead of each NumPy call outweighs its arithmetic."""

_BLOCK_CELLS = 1 << 18
_NARROW = 12  # NumPy reduces rows this short faster a column at a time
_ARRAYS_AT_ONCE = 2


def row_blocks(shape: tuple[int, ...]) -> list[slice]:
    """One or more consecutive slices of rows, each small enough for its work to stay in cache."""
    step = max(1, _BLOCK_CELLS // shape[1])
    return [slice(start, start + step) for start in range(0, max(shape[0], 1), step)]


def map_blocks(work: Callable[[slice], Result], shape: tuple[int, ...]) -> list[Result]:
    """Call `work` on consecutive slices of rows, on several threads when there are many.

    The slices depend on the shape alone, so results do not depend on the number of cores.
    """
    if len(blocks := row_blocks(shape)) < 4:
        return [work(block) for block in blocks]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(min(cores or 1, 8)) as pool:
        return list(pool.map(work, blocks))


def by_blocks(work: Callable[[slice], Array], shape: tuple[int, ...]) -> Array:
    """Join the rows that `work` returns for each block."""
    if shape[0] * shape[1] <= _BLOCK_CELLS:
        return work(slice(None))
    return np.concatenate(map_blocks(work, shape))


def by_narrow_blocks(work: Callable[[slice, Array], Array], logits: Array) -> Array:
    """`by_blocks` for work of many passes. With few classes, each block is column-major."""
    if len(logits) <= FEW_ROWS:
        return work(slice(None), logits)
    result, order = np.empty(logits.shape), "F" if logits.shape[1] <= _NARROW else "C"

    def fill(rows: slice) -> None:
        result[rows] = work(rows, np.asarray(logits[rows], order=order))  # type: ignore[call-overload]

    map_blocks(fill, (len(logits), _ARRAYS_AT_ONCE * logits.shape[1]))
    return result


def _by_column(operation: np.ufunc, values: Array) -> Array:
    result = values[:, 0].copy()
    for column in values.T[1:]:
        operation(result, column, out=result)
    return result


def row_max(values: Array) -> Array:
    """The largest value of each row."""
    if values.shape[1] > _NARROW or len(values) <= FEW_ROWS:
        return np.maximum.reduce(values, 1)
    return _by_column(np.maximum, values)


def row_sum(values: Array) -> Array:
    """The sum of each row. On wide rows `einsum` is twice as fast as `sum`."""
    if values.shape[1] > _NARROW:
        return np.einsum("ij->i", values)
    if len(values) <= FEW_ROWS:  # in the same order, so no sum depends on its batch
        return np.add.accumulate(values, 1, values.dtype)[:, -1]
    return _by_column(np.add, values)


def per_row(values: Array | float) -> Array | float:
    """A number for each row, or one for all, in a shape that broadcasts against the rows."""
    if isinstance(values, float):
        return values
    return values.item() if len(values) == 1 else values[:, None]


def row_tops(values: Array) -> Array | float:
    """`per_row(row_max(values))`."""
    return values.item(values.argmax()) if len(values) == 1 else row_max(values)[:, None]


def _row_totals(values: Array) -> Array | float:
    """`per_row(row_sum(values))`, for float64."""
    if len(values) == 1 and values.size <= _NARROW:
        return reduce(add, values.tolist()[0])  # `sum` rounds differently from Python 3.12 on
    return row_sum(values)[:, None]


def wide_totals(values: Array) -> Array:
    """The sum in float64 of each float32 row, in a shape that broadcasts against the rows."""
    if len(values) == 1 and values.size <= _NARROW:
        return np.add.reduce(values.astype(np.float64), None)
    return np.add.reduce(values, 1, np.float64, keepdims=True)


def lower_bound(values: Array) -> float:
    """The smallest value, or infinity if there is none."""
    if len(values) == 1:
        return values.item(values.argmin())
    return np.minimum.reduce(values, None, initial=np.inf)


def at_labels(values: Array, labels: Array) -> Array:
    """From each row, the value in its label's column."""
    if len(values) == len(labels) == 1:
        return values.take(labels)
    return values[np.arange(len(labels)), labels]


def at_own_labels(values: Array, labels: Array, otherwise: float) -> Array:
    """`at_labels`, where a label past the last column is a class that the model lacks."""
    is_own = labels < values.shape[1]
    return np.where(is_own, at_labels(values, labels * is_own), values.dtype.type(otherwise))


def below_top(logits: Array, dtype: type = np.float64) -> Array:
    """A copy of the logits, less each row's largest."""
    if len(logits) == 1:
        return logits.astype(dtype, copy=False) - logits.item(logits.argmax())
    return np.subtract(logits, row_max(logits)[:, None], dtype=dtype)


def softmax(logits: Array, temperature: float | Array = 1.0) -> Array:
    """`softmax(logits / temperature)` in float64, with one temperature or one per row.

    >>> softmax(np.log([[9.0, 1.0]]), temperature=2.0)
    array([[0.75, 0.25]])
    """
    if isinstance(temperature, float) and temperature == 1:
        if logits.size <= _BLOCK_CELLS:
            return normalised(below_top(logits))
        return by_narrow_blocks(lambda _, block: normalised(below_top(block)), logits)
    divisors = np.broadcast_to(temperature, len(logits))[:, None]
    return by_narrow_blocks(lambda at, block: normalised(below_top(block) / divisors[at]), logits)


def sigmoid(logits: Array) -> Array:
    """The probability of each log-odds, as float64."""
    odds_against = np.negative(logits, dtype=np.float64)
    np.exp(np.minimum(odds_against, 700, out=odds_against), out=odds_against)
    odds_against += 1
    return np.reciprocal(odds_against, out=odds_against)


def normalised(shifted: Array) -> Array:
    """The softmax of logits whose largest is 0 in each row, computed in place."""
    np.exp(shifted, out=shifted)
    shifted /= _row_totals(shifted)
    return shifted


def log_softmax(logits: Array, temperature: float = 1.0) -> Array:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    shifted = below_top(logits)
    if temperature != 1:
        shifted /= temperature
    shifted -= np.log(_row_totals(np.exp(shifted)))
    return shifted


def free_energy(logits: Array, tau: float = 1.0) -> Array:
    """`-τ·logsumexp(logits / τ)`, which is high for rows unlike the training data."""

    def work(rows: slice) -> Array:
        block = logits[rows].astype(np.float32)
        top = row_tops(block)
        block -= top
        if tau != 1:
            block /= tau
        return (-top - tau * np.log(wide_totals(np.exp(block, out=block)))).ravel()

    return by_blocks(work, logits.shape)


def energy_exceeds(logits: Array, threshold: float) -> Array:
    """`free_energy(logits) > threshold`. The energy is at most minus the largest logit."""
    if len(logits) == 1 and -row_tops(logits.astype(np.float32, copy=False)) <= threshold:
        return np.zeros(1, bool)
    return free_energy(logits) > threshold


def carries_energy(logits: Array) -> bool:
    """Whether the logits' overall level says anything that their probabilities do not.

    It does not for log-probabilities, nor for a binary margin stored as `[0, m]`.
    """
    head = logits[:2000]
    if len(head) < 2 or (head == 0).all(axis=0).any():
        return False
    return bool(np.ptp(free_energy(head)) > 0.15)  # more than rounded probabilities give


def descending(values: Array, count: int) -> Array:
    """Each row's `count` largest values, in descending order."""
    if values.shape[1] > 4 * count:
        values = np.partition(values, -count, axis=1)[:, -count:]
    return np.ascontiguousarray(np.sort(values, axis=1)[:, : -count - 1 : -1])


def largest(logits: Array, count: int) -> Array:
    """Each row's `count` largest logits in descending order, less the largest of all."""

    def work(rows: slice) -> Array:
        top = descending(logits[rows], count).astype(np.float64)
        return np.maximum(top - top[:, :1], -WIDEST_GAP)

    return by_blocks(work, logits.shape)


def logit_gap(logits: Array) -> Array:
    """The distance between each row's two largest logits, capped so that it is finite."""
    if len(logits) == 1 and logits.size <= _NARROW:
        *_, second, top = sorted(logits.tolist()[0])
        return np.array([min(top - second, WIDEST_GAP)])
    if len(logits) <= FEW_ROWS:
        second, top = np.sort(logits)[:, -2:].T
    elif logits.shape[1] <= _NARROW:
        top, second = logits[:, 0], np.full(len(logits), -np.inf, logits.dtype)
        for column in logits.T[1:]:
            top, second = np.maximum(top, column), np.maximum(second, np.minimum(top, column))
    else:
        return -largest(logits, 2)[:, 1]
    return np.minimum(np.subtract(top, second, dtype=np.float64), WIDEST_GAP)


def class_log_odds(logits: Array, columns: Array | int) -> Array:
    """One class's log-odds against the rest, which rank rows where probabilities round to 1.

    >>> class_log_odds(np.array([[0.0, 900.0], [0.0, 901.0]]), 1)
    array([900., 901.])
    """
    chosen = np.full(len(logits), columns)

    def work(rows: slice) -> Array:
        others = np.maximum(below_top(logits[rows]), -1e30)
        own = at_labels(others, chosen[rows])
        others[np.arange(len(own)), chosen[rows]] = -np.inf
        top = row_max(others)
        return own - top - np.log(row_sum(np.exp(others - top[:, None])))

    return by_blocks(work, logits.shape)


def weighted_quantiles(values: Array, weights: Array, levels: Array) -> Array:
    """Quantiles that treat a weight as that many repeats of its value."""
    return np.quantile(values, levels, weights=weights, method="inverted_cdf")
