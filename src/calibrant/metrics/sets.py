"""Measures of prediction sets. Each takes sets, as (n, K) booleans, and labels (n,)."""

from typing import Any

import numpy as np

from ..core.arrays import as_numbers
from ..core.errors import InputError
from ..core.named_scores import column_names, label_positions
from ..core.numerics import Array, at_labels

SIZE_STRATA = (1, 3, 10, 100)
"""The largest size in each stratum but the last: 0-1, 2-3, 4-10, 11-100 and beyond."""


def _sizes_and_hits(sets: Any, labels: Any) -> tuple[Array, Array, Array]:
    members = as_numbers(sets, "sets")
    if members.ndim != 2 or members.dtype != bool:
        raise InputError("sets must be booleans of shape (n, K), as predict_set returns them.")
    truth, _ = label_positions(labels, column_names(sets), members.shape)
    return members.sum(axis=1), at_labels(members, truth), truth


def _gaps(groups: Array, hits: Array, alpha: float, weights: Array | None) -> Array:
    """The distance from `1 - α` of the coverage in each numbered group that has any rows."""
    counts = np.bincount(groups, weights)
    covered = np.bincount(groups, hits * (1 if weights is None else weights))
    return np.abs(covered[counts > 0] / counts[counts > 0] - (1 - alpha))


def mean_gap_by_class(
    labels: Array, hits: Array, alpha: float, weights: Array | None = None
) -> float:
    """`class_coverage_gap`, from whether each row's set held its label."""
    return float(_gaps(labels, hits, alpha, weights).mean())


def worst_gap_by_size(
    sizes: Array, hits: Array, alpha: float, weights: Array | None = None
) -> float:
    """`size_stratified_gap`, from each row's set size and whether the set held its label."""
    return float(_gaps(np.searchsorted(SIZE_STRATA, sizes), hits, alpha, weights).max())


def coverage(sets: Any, labels: Any) -> float:
    """The share of sets that hold their label.

    Args:
        sets: Booleans, (n, K), as `predict_set` returns them.
        labels: Shape (n,). Positions from 0 to K - 1, or the names of a DataFrame's columns.

    Example:
        >>> from calibrant.metrics import coverage
        >>> coverage([[True, False], [True, False]], [0, 1])
        0.5
    """
    return float(_sizes_and_hits(sets, labels)[1].mean())


def class_coverage_gap(sets: Any, labels: Any, alpha: float) -> float:
    """The mean over classes of the distance from their coverage to `1 - α` (Ding et al. 2023).

    Args:
        sets: Booleans, (n, K), as `predict_set` returns them.
        labels: Shape (n,). Positions from 0 to K - 1, or the names of a DataFrame's columns.
        alpha: The share of sets that were allowed to miss.

    Example:
        >>> from calibrant.metrics import class_coverage_gap
        >>> round(class_coverage_gap([[True, False], [True, False]], [0, 1], alpha=0.1), 4)
        0.5
    """
    _, hits, truth = _sizes_and_hits(sets, labels)
    return mean_gap_by_class(truth, hits, alpha)


def size_stratified_gap(sets: Any, labels: Any, alpha: float) -> float:
    """The worst distance from `1 - α` in any stratum of set size (Angelopoulos et al. 2021).

    The strata are sizes 0-1, 2-3, 4-10, 11-100 and beyond.

    Args:
        sets: Booleans, (n, K), as `predict_set` returns them.
        labels: Shape (n,). Positions from 0 to K - 1, or the names of a DataFrame's columns.
        alpha: The share of sets that were allowed to miss.

    Example:
        >>> from calibrant.metrics import size_stratified_gap
        >>> sets = [[True, False], [True, False], [True, True]]
        >>> round(size_stratified_gap(sets, [0, 1, 1], alpha=0.1), 4)
        0.4
    """
    sizes, hits, _ = _sizes_and_hits(sets, labels)
    return worst_gap_by_size(sizes, hits, alpha)
