"""The twins of the rules that accept, flag and act on a row."""

from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from ..decisions import Escalation, Novelty
from ..decisions.actions import Actions
from .arithmetic import free_energy, log_odds_of, one_hot
from .graph import Value
from .sets import SLACK

_ROUNDING = 1e-14  # tied rows may sit exactly on a threshold, and must still reach it


class Calibrated(NamedTuple):
    """What the rules look at."""

    raw: Value
    logits: Value
    probabilities: Value
    predicted: Value
    raw_predicted: Value
    confidence: Value
    classes: int


def accept(rule: Escalation, rows: Calibrated) -> Value:
    """Whether each row may go without a person."""
    if (own := getattr(rule, "model_threshold_", None)) is None:
        return _reaches(rows.confidence, rule.threshold_)
    odds = log_odds_of(rows.raw, one_hot(rows.raw_predicted, rows.classes))
    return _reaches(odds, own) & rows.predicted.equals(rows.raw_predicted)


def unfamiliar(rule: Novelty, rows: Calibrated) -> Value:
    """Whether each row's energy is unlike the fit's."""
    limit = rule.threshold_ if rule.has_energy_ else np.inf
    return free_energy(rows.raw) > limit + SLACK * max(abs(limit), 1)


def choose(rule: Actions, rows: Calibrated) -> Value:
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
