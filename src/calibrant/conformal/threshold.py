"""The order statistic on which every conformal guarantee rests."""

import math
from fractions import Fraction

import numpy as np

from ..core.numerics import Array
from ..metrics.sampling import Sampling


def _exactly(alpha: float) -> Fraction:
    """The fraction that was meant, since `(n + 1)·(1 - α)` in floats can round up a whole rank."""
    return Fraction(float(alpha)).limit_denominator(10**9)


def threshold_rank(rows: int, alpha: float) -> int:
    """`⌈(n + 1)(1 - α)⌉`, counted from 1. It exceeds n when there are too few rows."""
    return math.ceil((rows + 1) * (1 - _exactly(alpha)))


def rows_needed(alpha: float) -> int:
    """The fewest rows that give a finite threshold.

    >>> rows_needed(0.1)
    9
    """
    return math.ceil(1 / _exactly(alpha)) - 1


def conformal_threshold(scores: Array, alpha: float, sampling: Sampling | None = None) -> float:
    """The value that a new score, exchangeable with these, exceeds with probability at most α.

    With groups or sampling weights, the new row is given the weight of the heaviest unit, as in
    conformal risk control (Angelopoulos et al. 2024).

    >>> conformal_threshold(np.arange(1, 20), alpha=0.1)
    18.0
    """
    if sampling is None or sampling.is_simple:
        rank = threshold_rank(len(scores), alpha)
        return math.inf if rank > len(scores) else float(np.partition(scores, rank - 1)[rank - 1])
    order, weights = np.argsort(scores), sampling.weigh(np.ones(len(scores)))
    total = weights.sum() + sampling.heaviest(np.ones(len(scores), bool))
    place = np.searchsorted(np.cumsum(weights[order]), (1 - alpha) * total * (1 - 1e-10))
    return float(scores[order[place]]) if place < len(scores) and total else math.inf


def are_enough(rows: int, alpha: float, sampling: Sampling) -> bool:
    """Whether so many rows, drawn in this way, can set a threshold, whatever their scores."""
    return math.isfinite(conformal_threshold(np.zeros(rows), alpha, sampling))


def shortfall_p_value(missed: float, rows: float, threshold_rows: int, alpha: float) -> float:
    """The chance of missing this many of `rows` new labels, or more, if nothing has shifted.

    The count is beta-binomial, which allows for the luck of the rows that set the threshold.
    """
    from scipy.special import betaln

    missed, rows = math.floor(missed), math.ceil(rows)
    rank = threshold_rank(threshold_rows, alpha)
    if missed == 0 or rank > threshold_rows:
        return float(missed == 0)
    above, k = threshold_rows + 1 - rank, np.arange(missed, rows + 1)
    ways = -np.log(rows + 1) - betaln(k + 1, rows - k + 1)
    chances = np.exp(ways + betaln(k + above, rows - k + rank) - betaln(above, rank))
    return min(float(chances.sum()), 1.0)
