"""A threshold for each class or group that has the rows for one, and a shared one for the rest."""

import numpy as np

from ..core.numerics import Array
from ..metrics.sampling import Sampling
from .threshold import are_enough, conformal_threshold


def rows_by_name(names: Array) -> dict[str, Array]:
    """The positions of each group's rows."""
    distinct, counts = np.unique(names, return_counts=True)
    parts = np.split(np.argsort(names, kind="stable"), np.cumsum(counts)[:-1])
    return dict(zip(distinct.tolist(), parts, strict=True))


def group_thresholds(
    scores: Array, members: dict[str, Array], overall: float, alpha: float, sampling: Sampling
) -> tuple[dict[str, float], float]:
    """The groups' own thresholds, and the one for the groups that are too small for theirs.

    The large groups no longer cover more than their share, and so cannot make up for the small.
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
