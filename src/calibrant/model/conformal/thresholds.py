"""The conformal quantile, overall and for each class or group (Mondrian), and warnings about it."""

import math
from fractions import Fraction

import numpy as np

from ...core.errors import warn
from ...core.numerics import Array
from ...core.statistics.sampling import Sampling
from .scores import Cases, Recipe

_ROWS_TO_JUDGE_SETS, _MOSTLY_FULL = 1000, 0.9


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

    The count is beta-binomial, which allows for the sampling error of the threshold itself.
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


def rows_by_name(names: Array) -> dict[str, Array]:
    """The positions of each group's rows."""
    distinct, counts = np.unique(names, return_counts=True)
    parts = np.split(np.argsort(names, kind="stable"), np.cumsum(counts)[:-1])
    return dict(zip(distinct.tolist(), parts, strict=True))


def group_thresholds(
    scores: Array, members: dict[str, Array], overall: float, alpha: float, sampling: Sampling
) -> tuple[dict[str, float], float]:
    """The groups' own thresholds, and the one for the groups that are too small for theirs.

    With their own thresholds, the large groups cannot overcover to make up for the small ones.
    If that would add over a tenth to α, the overall threshold is raised until the small meet it.
    """
    own = {
        name: conformal_threshold(scores[rows], alpha, sampling[rows])
        for name, rows in members.items()
        if are_enough(len(rows), alpha, sampling[rows])
    }
    if len(own) in (0, len(members)):
        return own, overall
    rest = np.concatenate([rows for name, rows in members.items() if name not in own])
    excess = np.zeros(len(scores))
    excess[rest] = (scores[rest] > overall) - alpha
    if sampling.mean(excess) <= alpha / 10:
        return own, overall
    raised = conformal_threshold(scores[rest], alpha, sampling[rest])
    return own, min(raised, float(scores[rest].max()))


def warn_if_full(
    recipe: Recipe, cases: Cases, threshold: float, alpha: float, sampling: Sampling
) -> None:
    """Warn, with the reason, if nearly every set holds every label."""
    if not are_enough(rows := len(cases.u), alpha, sampling):
        warn(
            f"alpha = {alpha:g} needs at least {_needed(alpha, sampling)} to set its threshold, "
            f"and more if they differ in weight. It has {round(sampling.size(rows))}, so every "
            "set holds every label. Give more, or raise alpha."
        )
        return
    first = cases[:_ROWS_TO_JUDGE_SETS]
    sets = recipe.sets(first, np.full(len(first.u), threshold))
    if (full := sets.all(axis=1).mean()) > _MOSTLY_FULL:
        warn(
            f"At alpha = {alpha:g}, {full:.0%} of sets hold every label, and so are "
            "uninformative. The model gives more than a share alpha of true labels almost no "
            "probability. Raise alpha, or calibrate the scores and use the score `auto`."
        )


def warn_if_shared(by: str, own: int, total: int, alpha: float, sampling: Sampling) -> None:
    """Warn if only `own` of the classes or groups have a threshold of their own."""
    if own < total:
        warn(
            f"At alpha = {alpha:g}, a {by} needs {_needed(alpha, sampling)} for its own guarantee, "
            f"and {total - own} of {total} have fewer. They use the overall threshold."
        )


def _needed(alpha: float, sampling: Sampling) -> str:
    return f"{rows_needed(alpha)} {'rows' if sampling.groups is None else 'groups'}"
