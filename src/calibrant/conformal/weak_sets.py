"""Warnings of sets that keep their promise only by saying little, or for all rows alone."""

import numpy as np

from ..core.errors import caution
from ..metrics.sampling import Sampling
from .recipe import Cases, Recipe
from .threshold import are_enough, rows_needed

_ROWS_TO_JUDGE_SETS, _MOSTLY_FULL = 1000, 0.9


def warn_if_full(
    recipe: Recipe, cases: Cases, threshold: float, alpha: float, sampling: Sampling
) -> None:
    """Say so, and why, if nearly every set holds every label."""
    if not are_enough(rows := len(cases.u), alpha, sampling):
        caution(
            f"alpha = {alpha:g} needs at least {_needed(alpha, sampling)} to set its threshold, "
            f"and more if they differ in weight. It has {round(sampling.size(rows))}, so every "
            "set holds every label. Give more, or raise alpha."
        )
        return
    first = cases[:_ROWS_TO_JUDGE_SETS]
    sets = recipe.sets(first, np.full(len(first.u), threshold))
    if (full := sets.all(axis=1).mean()) > _MOSTLY_FULL:
        caution(
            f"At alpha = {alpha:g}, {full:.0%} of sets hold every label, and so say "
            "nothing. The model gives over that share of true labels next to no "
            "probability. Raise alpha, or calibrate the scores and use the score `auto`."
        )


def warn_if_shared(by: str, own: int, total: int, alpha: float, sampling: Sampling) -> None:
    """Say so if only `own` of the classes or groups have a threshold of their own."""
    if own < total:
        caution(
            f"At alpha = {alpha:g}, a {by} needs {_needed(alpha, sampling)} for its own guarantee, "
            f"and {total - own} of {total} have fewer. They use the overall threshold."
        )


def _needed(alpha: float, sampling: Sampling) -> str:
    return f"{rows_needed(alpha)} {'rows' if sampling.groups is None else 'groups'}"
