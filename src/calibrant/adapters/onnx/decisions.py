"""The prediction sets, and the rules that accept, flag and act on a row, as a graph."""

from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from ...core.numerics import Array
from ...model.conformal.predictor import SetPredictor
from ...model.conformal.scores import TINY, Recipe
from ...model.promises.accepted_error import Escalation
from ...model.promises.actions import Actions
from ...model.promises.false_alarms import Novelty
from .graph import (
    Value,
    below_top,
    free_energy,
    log_odds_of,
    one_hot,
    softmax,
    softplus,
    uniform_of_rows,
)

# NumPy's scores rest on exponentials in float32, whose last bits no other library repeats. Tied
# rows may sit exactly on a threshold, and must stay within it.
SLACK = 5e-7

_ROUNDING = 1e-14  # tied rows may sit exactly on a threshold, and must still reach it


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


class CalibratedValues(NamedTuple):
    """What the rules look at."""

    raw: Value
    logits: Value
    probabilities: Value
    predicted: Value
    raw_predicted: Value
    confidence: Value
    classes: int


def accept(rule: Escalation, rows: CalibratedValues) -> Value:
    """Whether each row may go without a person."""
    if (own := getattr(rule, "model_threshold_", None)) is None:
        return _reaches(rows.confidence, rule.threshold_)
    odds = log_odds_of(rows.raw, one_hot(rows.raw_predicted, rows.classes))
    return _reaches(odds, own) & rows.predicted.equals(rows.raw_predicted)


def unfamiliar(rule: Novelty, rows: CalibratedValues) -> Value:
    """Whether each row's energy is unlike the fit's."""
    limit = rule.threshold_ if rule.has_energy_ else np.inf
    return free_energy(rows.raw) > limit + SLACK * max(abs(limit), 1)


def choose(rule: Actions, rows: CalibratedValues) -> Value:
    """Each row's action, as `Actions.choose` numbers them."""
    review, strict = rows.classes, list(rule.precision_)
    offered = np.isfinite(rule.matrix_).all(axis=0)
    costs = rows.probabilities @ np.where(offered, rule.matrix_, 0) + np.where(offered, 0, np.inf)
    actions = cheapest = costs.argmin()
    if strict and not rule.costs:
        actions = rows.probabilities.columns(strict).argmax().look_up(strict, np.int64)

    def reaches(promise: str, subject: int, threshold: float) -> Value:
        logits = rows.raw if (promise, subject) in rule.on_model_ else rows.logits
        is_own = logits.graph.constant(np.arange(rows.classes) == subject, bool)
        return _reaches(log_odds_of(logits, is_own), threshold)

    needed = {k: reaches("recall", k, at) for k, at in rule.recall_thresholds_.items()}
    claims = reduce(add, (one.to(np.int64) for one in needed.values()), actions * 0)
    for k, is_needed in needed.items():
        is_unmet = is_needed & ~actions.equals(k) & ~actions.equals(review)
        is_reviewed = (claims > 1) | (k in strict) | (costs.columns([review]) < costs.columns([k]))
        actions = is_unmet.pick(is_reviewed.pick(review, k).to(np.int64), actions)

    if strict:
        is_strict = np.isin(np.arange(review + 1), strict)
        costs += np.where(is_strict, np.inf, 0)
        fallback = costs.min().equals(np.inf).pick(review, costs.argmin())
        if not rule.costs and review > 2:
            fallback = cheapest.look_up(is_strict, bool).pick(review, fallback)
        for k, at in rule.precision_thresholds_.items():
            falls_short = actions.equals(k) & ~reaches("precision", k, at)
            actions = falls_short.pick((claims > 0).pick(review, fallback), actions)
    return actions


def _reaches(values: Value, threshold: float) -> Value:
    slack = _ROUNDING * max(abs(threshold), 1) if np.isfinite(threshold) else 0
    return values >= threshold - slack
