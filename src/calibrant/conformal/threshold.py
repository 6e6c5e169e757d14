"""The order statistic on which every conformal guarantee rests."""

import math
from fractions import Fraction

import numpy as np

from ..core.numerics import Array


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


def conformal_threshold(scores: Array, alpha: float) -> float:
    """The value that a new score, exchangeable with these, exceeds with probability at most α.

    >>> conformal_threshold(np.arange(1, 20), alpha=0.1)
    18.0
    """
    rank = threshold_rank(len(scores), alpha)
    return math.inf if rank > len(scores) else float(np.partition(scores, rank - 1)[rank - 1])


def shortfall_p_value(missed: int, rows: int, threshold_rows: int, alpha: float) -> float:
    """The chance of missing this many of `rows` new labels, or more, if nothing has shifted.

    The count is beta-binomial, which allows for the luck of the rows that set the threshold.
    """
    from scipy.special import betaln

    rank = threshold_rank(threshold_rows, alpha)
    if missed == 0 or rank > threshold_rows:
        return float(missed == 0)
    above, k = threshold_rows + 1 - rank, np.arange(missed, rows + 1)
    ways = -np.log(rows + 1) - betaln(k + 1, rows - k + 1)
    chances = np.exp(ways + betaln(k + above, rows - k + rank) - betaln(above, rank))
    return min(float(chances.sum()), 1.0)
