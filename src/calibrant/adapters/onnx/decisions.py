"""The prediction sets, and the rules that accept, flag and act on a row, as a graph.

These mirror the NumPy rules and do not share their code, because whole blocks of tied rows may sit
exactly on a threshold, and another library's rounding must not push them across it.
"""

from collections.abc import Mapping
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from ...core.numerics import Array
from ...model.conformal.predictor import SetPredictor
from ...model.conformal.scores import TINY, Recipe
from ...model.promises.accepted_error import Escalation
from ...model.promises.actions import Actions
from ...model.promises.cascade import Cascade
from ...model.promises.false_alarms import Novelty
from .graph import Value, xp

_FLOAT32_SLACK = 5e-7  # NumPy's scores use float32 exponentials, whose last bits vary by library
_FLOAT64_SLACK = 1e-14


class CalibratedValues(NamedTuple):
    """The graph's counterpart of `Calibrated`, which is all that a rule sees."""

    raw: Value
    logits: Value
    probabilities: Value
    predicted: Value
    raw_predicted: Value
    confidence: Value


def prediction_sets(
    rule: SetPredictor, alpha: float, rows: CalibratedValues, group: Value | None
) -> Value:
    """Which labels are in each set. A `group` is a position in `group_rows_`, or -1 for another."""
    recipe, classes = rule.recipe(alpha), rule.n_classes_
    leading, order = xp.top_k(rows.logits.astype(np.float32), classes)
    is_random = rule.randomized and recipe.score != "lac"
    u = xp.uniform_of_rows(rows.raw, rule.seed)[:, None] if is_random else 1
    ranked = _by_rank(recipe, leading, u) * xp.per_row(_weights(recipe, rows.raw))
    scores = ranked.op("ScatterElements", order, _shared_by_ties(ranked, leading), axis=1)

    level = rule.alphas.index(alpha)
    overall, own = rule.thresholds_[level], rule.group_thresholds_[level]
    if rule.per == "class":
        return scores <= _with_slack(recipe, [own.get(str(k), overall) for k in range(classes)])
    limits = _with_slack(recipe, [*(own.get(name, overall) for name in rule.group_rows_), overall])
    return scores <= (limits[-1] if group is None else xp.take(limits, group)[:, None])


def _by_rank(recipe: Recipe, leading: Value, u: Value | int) -> Value:
    p = xp.normalised(xp.float64((leading - leading[:, :1]) / np.float32(recipe.temperature)))
    rank = np.arange(1, leading.shape[1] + 1)
    if recipe.score == "lac":
        scores = _rounded_down(1 - p)
    elif recipe.score == "saps":
        top = _rounded_down(p[:, :1])
        scores = xp.where(rank == 1, u * top, top + (rank - 2 + u) * recipe.penalty)
    else:
        beyond = np.maximum(rank - recipe.free_ranks, 0) * (recipe.score == "raps")
        scores = _rounded_down(p.op("CumSum", 1, exclusive=1) + u * p) + recipe.penalty * beyond
    scores = scores if recipe.allow_empty else xp.where(rank == 1, 0, scores)
    return xp.where(leading == -np.inf, np.inf, scores)


def _weights(recipe: Recipe, raw: Value) -> Value | float:
    if recipe.reweighting == "energy":
        softplus = xp.logaddexp(0, -recipe.beta * xp.free_energy(raw, recipe.tau))
        return xp.maximum(softplus / recipe.beta, TINY)
    if recipe.reweighting == "entropy":
        p = xp.softmax(raw, recipe.tau)
        return 1 / xp.maximum(-xp.sum(p * xp.log(p + TINY)), TINY)
    return 1.0


def _shared_by_ties(ranked: Value, leading: Value) -> Value:
    """Tied labels take the score of the first of them."""
    previous = leading[:, [0, *range(leading.shape[1] - 1)]]
    runs = (leading < previous).astype(np.int64).op("CumSum", 1)
    least = xp.maximum(ranked, np.inf).op("ScatterElements", runs, ranked, axis=1, reduction="min")
    return least.op("GatherElements", runs, axis=1)


def _rounded_down(mass: Value) -> Value:
    """The least that NumPy may compute for a probability. It is as exact near 1 as near 0."""
    return mass - _FLOAT32_SLACK * xp.minimum(mass, abs(1 - mass)) - 1e-15


def _with_slack(recipe: Recipe, thresholds: list[float]) -> Array:
    slack = _FLOAT32_SLACK / 5 if recipe.reweighting == "energy" else _FLOAT64_SLACK
    return np.array(thresholds) * (1 + slack)


def accept(rule: Escalation, rows: CalibratedValues) -> Value:
    """Whether each row may be accepted without a person."""
    if (own := getattr(rule, "model_threshold_", None)) is None:
        return _reaches(rows.confidence, rule.threshold_)
    logits = rule.own_logits(rows.raw)
    predicted = rows.raw_predicted if logits is rows.raw else xp.argmax(logits)
    return _reaches(xp.class_log_odds(logits, predicted), own) & (rows.predicted == predicted)


def keeps(rule: Cascade, rows: CalibratedValues) -> Value:
    """Whether the first model of a cascade answers each row."""
    own = xp.class_log_odds(rows.raw, rows.raw_predicted)
    return _reaches(own if rule.on_model_ else rows.confidence, rule.threshold_)


def unfamiliar(rule: Novelty, rows: CalibratedValues) -> Value:
    """Whether each row's energy is unlike the fit's."""
    limit = rule.threshold_ if rule.has_energy_ else np.inf
    return xp.free_energy(rows.raw) > limit + _FLOAT32_SLACK * max(abs(limit), 1)


def act(
    rule: Actions, rows: CalibratedValues, amounts: Mapping[str, Value]
) -> tuple[Value, Value | None]:
    """Each row's action, as `Actions` numbers them, and its priority if the rule ranks rows."""
    review, offered = rows.logits.shape[1], np.isfinite(rule.matrix_).all(axis=0)
    costs = rows.probabilities @ np.where(offered, rule.matrix_, 0) + np.where(offered, 0, np.inf)
    for column, factors in rule.by_column.items():
        costs += amounts[column][:, None] * (rows.probabilities @ factors)
    actions = _choose(rule, rows, costs, avoids_review=False)
    if not rule.has_priority:
        return actions, None
    automatic = costs + np.where(np.arange(costs.shape[1]) == review, np.inf, 0)
    otherwise = _choose(rule, rows, automatic, avoids_review=True)
    priority = xp.where(otherwise == review, xp.row_min(automatic), xp.at_labels(costs, otherwise))
    priority -= costs[:, review]
    is_too_low = priority <= getattr(rule, "least_priority_", -np.inf)
    return xp.where((actions == review) & is_too_low, otherwise, actions), priority


def _choose(rule: Actions, rows: CalibratedValues, costs: Value, avoids_review: bool) -> Value:
    review, strict = rows.logits.shape[1], list(rule.precision_)
    actions = cheapest = xp.argmax(-costs)
    if strict and not rule.costs:
        actions = xp.take(np.array(strict), xp.argmax(rows.probabilities[:, strict]))

    def reaches(promise: str, subject: int, threshold: float) -> Value:
        logits = rows.raw if (promise, subject) in rule.on_model_ else rows.logits
        return _reaches(xp.class_log_odds(logits, xp.full(logits, subject)), threshold)

    needed = {k: reaches("recall", k, at) for k, at in rule.recall_thresholds_.items()}
    claims: Any = reduce(add, needed.values(), xp.full(costs, 0))
    for k, is_needed in needed.items():
        is_unmet = is_needed & (actions != k) & (actions != review)
        is_reviewed = (claims > 1) | (k in strict) | (costs[:, review] < costs[:, k])
        actions = xp.where(is_unmet, xp.where(is_reviewed, review, k), actions)

    if strict:
        is_strict = np.isin(np.arange(costs.shape[1]), strict)
        costs += np.where(is_strict, np.inf, 0)
        fallback = xp.where(xp.row_min(costs) == np.inf, review, xp.argmax(-costs))
        if not (rule.costs or avoids_review) and review > 2:
            fallback = xp.where(xp.take(is_strict, cheapest), review, fallback)
        for k, at in rule.precision_thresholds_.items():
            falls_short = (actions == k) & ~reaches("precision", k, at)
            actions = xp.where(falls_short, xp.where(claims > 0, review, fallback), actions)
    return actions


def _reaches(values: Value, threshold: float) -> Value:
    slack = _FLOAT64_SLACK * max(abs(threshold), 1) if np.isfinite(threshold) else 0
    return values >= threshold - slack
