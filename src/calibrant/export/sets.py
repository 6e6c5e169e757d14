"""The twin of `SetPredictor.predict_set`."""

import numpy as np

from ..conformal import SetPredictor
from ..conformal.recipe import TINY, Recipe
from ..core.numerics import Array
from .arithmetic import below_top, free_energy, softmax, softplus, uniform_of_rows
from .graph import Value

# NumPy's scores rest on exponentials in float32, whose last bits no other library repeats. Tied
# rows may sit exactly on a threshold, and must stay within it.
SLACK = 5e-7


def prediction_sets(
    rule: SetPredictor, alpha: float, logits: Value, raw: Value, group: Value | None
) -> Value:
    """Which labels are in each set. A `group` is a place in `group_names`, or -1 for another."""
    recipe, classes = rule.recipe(alpha), rule.n_classes_
    leading, order = logits.to(np.float32).largest(classes)
    u = uniform_of_rows(raw, classes, rule.seed) if rule.randomized and recipe.score != "lac" else 1
    ranked = _by_rank(recipe, leading, u, classes) * _weights(recipe, raw)
    scores = ranked.op("ScatterElements", order, _shared_by_ties(ranked, leading, classes), axis=1)

    level = rule.alphas.index(alpha)
    overall, own = rule.thresholds_[level], rule.group_thresholds_[level]
    if rule.per == "class":
        return scores <= _with_slack(recipe, [own.get(str(k), overall) for k in range(classes)])
    limits = _with_slack(recipe, [*(own.get(name, overall) for name in group_names(rule)), overall])
    return scores <= (limits[-1] if group is None else group.look_up(limits))


def group_names(rule: SetPredictor) -> list[str]:
    """The clusters or segment values that the thresholds were set on."""
    return list(rule.group_rows_)


def _by_rank(recipe: Recipe, leading: Value, u: Value | int, classes: int) -> Value:
    mass = (below_top(leading) / recipe.temperature).to(np.float64).exp()
    p, rank = mass / mass.sum(), np.arange(1, classes + 1)
    is_first = leading.graph.constant(rank == 1, bool)
    if recipe.score == "lac":
        scores = _least(1 - p)
    elif recipe.score == "saps":
        top = _least(p.columns([0]))
        scores = is_first.pick(u * top, top + (rank - 2 + u) * recipe.penalty)
    else:
        beyond = np.maximum(rank - recipe.free_ranks, 0) * (recipe.score == "raps")
        scores = _least(p.cumsum(exclusive=True) + u * p) + recipe.penalty * beyond
    scores = scores if recipe.allow_empty else is_first.pick(0, scores)
    return leading.equals(-np.inf).pick(np.inf, scores)


def _weights(recipe: Recipe, raw: Value) -> Value | int:
    if recipe.reweighting == "energy":
        return (softplus(-recipe.beta * free_energy(raw, recipe.tau)) / recipe.beta).at_least(TINY)
    if recipe.reweighting == "entropy":
        p = softmax(below_top(raw) / recipe.tau)
        return 1 / (-(p * (p + TINY).log()).sum()).at_least(TINY)
    return 1


def _shared_by_ties(ranked: Value, leading: Value, classes: int) -> Value:
    """Tied labels take the score of the first of them."""
    runs = (leading < leading.columns([0, *range(classes - 1)])).to(np.int64).cumsum()
    least = ranked.at_least(np.inf).op("ScatterElements", runs, ranked, axis=1, reduction="min")
    return least.at(runs)


def _least(mass: Value) -> Value:
    """The least that NumPy may make of a probability. It is as exact near 1 as it is near 0."""
    return mass - SLACK * mass.at_most(abs(1 - mass)) - 1e-15


def _with_slack(recipe: Recipe, thresholds: list[float]) -> Array:
    return np.array(thresholds) * (1 + (SLACK / 5 if recipe.reweighting == "energy" else 1e-14))
