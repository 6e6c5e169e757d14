"""Accuracy, ranking and proper scoring rules of probabilities, and measures of prediction sets."""

from typing import Any

import numpy as np

from ..errors import InputError
from ..inputs.arrays import as_numbers, as_probabilities, as_weights
from ..inputs.columns import column_names, label_positions
from ..numerics import Array, at_labels

_SMALLEST = np.finfo(np.float64).tiny
SIZE_STRATA = (1, 3, 10, 100)
"""The largest size in each stratum but the last: 0-1, 2-3, 4-10, 11-100 and beyond."""


def accuracy(probabilities: Any, labels: Any, *, sample_weight: Any = None) -> float:
    """The fraction of rows whose most probable class is the label.

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import accuracy
        >>> accuracy([[0.9, 0.1], [0.6, 0.4]], [0, 1])
        0.5
    """
    matrix, truth, weights = check_inputs(probabilities, labels, sample_weight)
    return float(np.average(matrix.argmax(axis=1) == truth, weights=weights))


def nll(probabilities: Any, labels: Any, *, sample_weight: Any = None) -> float:
    """The negative log-likelihood or log loss, `mean(-log p[label])`, in nats.

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import nll
        >>> round(nll([[0.9, 0.1]], [0]), 4)
        0.1054
    """
    matrix, truth, weights = check_inputs(probabilities, labels, sample_weight)
    return float(np.average(log_losses(matrix, truth), weights=weights))


def brier(probabilities: Any, labels: Any, *, sample_weight: Any = None) -> float:
    """The Brier score, `mean(Σ_k (p[k] - [k = label])²)` (Brier 1950).

    It sums over the classes even when there are two, so it lies between 0 and 2.

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import brier
        >>> round(brier([[0.9, 0.1]], [0]), 4)
        0.02
    """
    matrix, truth, weights = check_inputs(probabilities, labels, sample_weight)
    return float(np.average(squared_errors(matrix, truth), weights=weights))


def auc(probabilities: Any, labels: Any, *, sample_weight: Any = None) -> float:
    """The area under the ROC curve: of class 1, or with more classes the one-vs-rest mean.

    Classes that no row has are left out of the mean.

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import auc
        >>> auc([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
        0.75
    """
    matrix, truth, weights = check_inputs(probabilities, labels, sample_weight)
    present = np.unique(truth[weights > 0])
    if len(present) < 2:
        raise InputError("AUC needs rows of at least two classes, but all have the same label.")
    classes = [1] if matrix.shape[1] == 2 else present
    return float(
        np.mean([auc_of_scores(_ranking_scores(matrix, k), truth == k, weights) for k in classes])
    )


def average_precision(probabilities: Any, labels: Any, *, sample_weight: Any = None) -> float:
    """The average precision of class 1, which summarises the precision-recall curve.

    It is the mean, over the rows of class 1, of the precision among rows that score at least as
    high. Unlike AUC it falls as the class gets rarer: a random ranking gives the prevalence.

    Args:
        probabilities: Shape (n, 2), or (n,) for class 1.
        labels: Shape (n,). 0 or 1, or names if the scores are a DataFrame.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import average_precision
        >>> round(average_precision([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1]), 4)
        0.8333
    """
    matrix, truth, weights = check_inputs(probabilities, labels, sample_weight)
    if matrix.shape[1] != 2 or not weights @ truth:
        raise InputError("Average precision needs two classes, and a row of class 1.")
    return average_precision_of_scores(_ranking_scores(matrix, 1), truth == 1, weights)


def coverage(sets: Any, labels: Any) -> float:
    """The marginal coverage: the fraction of prediction sets that contain the true label.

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
    """The mean distance of class-conditional coverage from `1 - α` (CovGap, Ding et al. 2023).

    Args:
        sets: Booleans, (n, K), as `predict_set` returns them.
        labels: Shape (n,). Positions from 0 to K - 1, or the names of a DataFrame's columns.
        alpha: The miscoverage rate that the sets were built for.

    Example:
        >>> from calibrant.metrics import class_coverage_gap
        >>> round(class_coverage_gap([[True, False], [True, False]], [0, 1], alpha=0.1), 4)
        0.5
    """
    _, hits, truth = _sizes_and_hits(sets, labels)
    return mean_gap_by_class(truth, hits, alpha)


def size_stratified_gap(sets: Any, labels: Any, alpha: float) -> float:
    """The size-stratified coverage violation (SSCV, Angelopoulos et al. 2021).

    It is the largest distance of coverage from `1 - α` among sets of size 0-1, 2-3, 4-10, 11-100
    and beyond.

    Args:
        sets: Booleans, (n, K), as `predict_set` returns them.
        labels: Shape (n,). Positions from 0 to K - 1, or the names of a DataFrame's columns.
        alpha: The miscoverage rate that the sets were built for.

    Example:
        >>> from calibrant.metrics import size_stratified_gap
        >>> sets = [[True, False], [True, False], [True, True]]
        >>> round(size_stratified_gap(sets, [0, 1, 1], alpha=0.1), 4)
        0.4
    """
    sizes, hits, _ = _sizes_and_hits(sets, labels)
    return worst_gap_by_size(sizes, hits, alpha)


def check_inputs(probabilities: Any, labels: Any, sample_weight: Any) -> tuple[Array, Array, Array]:
    """Validate the three arguments that every metric takes, and return them as arrays."""
    matrix = as_probabilities(probabilities)
    truth, _ = label_positions(labels, column_names(probabilities), matrix.shape)
    return matrix, truth, as_weights(sample_weight, len(matrix))


def log_losses(probabilities: Array, labels: Array) -> Array:
    """`-log p[label]` for each row. A probability of exactly 0 costs 708 nats, not infinity."""
    return -np.log(np.maximum(at_labels(probabilities, labels).astype(np.float64), _SMALLEST))


def label_losses(logits: Array, indicators: Array) -> Array:
    """Each multi-label row's log loss, summed over its known labels."""
    against = np.where(indicators == 1, -logits, logits).astype(np.float64)
    return np.logaddexp(0, against).sum(axis=1, where=indicators >= 0)


def squared_errors(probabilities: Array, labels: Array) -> Array:
    """`Σ_k (p[k] - [k = label])²` for each row."""
    squares = np.einsum("ij,ij->i", probabilities, probabilities, dtype=np.float64)
    return np.maximum(squares - 2 * at_labels(probabilities, labels) + 1, 0)


def _ranking_scores(probabilities: Array, column: int) -> Array:
    """A class's probability, with ties at 1 from rounding broken by the other classes' mass."""
    own = probabilities[:, column].astype(np.float64)
    nearly_one = np.flatnonzero(own == 1)
    rest = np.delete(probabilities[nearly_one], column, axis=1).sum(axis=1, dtype=np.float64)
    own[nearly_one] -= np.log(np.maximum(rest, _SMALLEST))
    return own


def average_precision_of_scores(scores: Array, positive: Array, weights: Array) -> float:
    """`average_precision`, from any scores that rank the rows."""
    _, level = np.unique(-scores, return_inverse=True)
    positives = np.bincount(level, weights * positive)
    flagged = np.cumsum(np.bincount(level, weights))
    return float(
        positives @ (np.cumsum(positives) / np.where(flagged > 0, flagged, 1)) / positives.sum()
    )


def auc_of_scores(scores: Array, positive: Array, weights: Array) -> float:
    """The probability that a positive row outscores a negative one, counting a tie as half."""
    _, level = np.unique(scores, return_inverse=True)
    positives = np.bincount(level, weights * positive)
    negatives = np.bincount(level, weights * ~positive)
    beaten = np.cumsum(negatives) - negatives / 2
    return float(positives @ beaten / (positives.sum() * negatives.sum()))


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
    """`class_coverage_gap`, from whether each row's set contains its label."""
    return float(_gaps(labels, hits, alpha, weights).mean())


def worst_gap_by_size(
    sizes: Array, hits: Array, alpha: float, weights: Array | None = None
) -> float:
    """`size_stratified_gap`, from each row's set size and whether the set contains its label."""
    return float(_gaps(np.searchsorted(SIZE_STRATA, sizes), hits, alpha, weights).max())
