"""Conformal coverage: prediction sets hold the true label. The rule is in `model.conformal`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...core.errors import captured_warnings
from ...core.inputs.arrays import as_logits
from ...core.numerics import Array, at_own_labels
from ..conformal.predictor import SetPredictor
from ..conformal.scores import Cases
from ..conformal.thresholds import rows_needed, shortfall_p_value
from .base import PER_CLASS, Promise, Scope, Tally, percent
from .controller import UpdateInputs, threshold_missing
from .evidence import Calibrated, Evidence

Cells = tuple[slice | Array, slice]

_ALL = slice(None)
OTHER_ALPHAS = (0.01, 0.05, 0.1, 0.2)
_BORROWED_ROWS = 10  # the total weight of other rows in a group's threshold, in case it has few
_ONLINE_MISSES = 50  # an online threshold varies as much as one set on rows with this many misses


@dataclass(frozen=True)
class Coverage(Promise):
    """At most α of the sets miss the true label. Efficiency is their mean size."""

    name = "coverage"
    price_name, price_column = "mean_size", "size"
    rule_type = SetPredictor
    rule_name = output = "sets"
    section = "conformal"

    held_rows: int = 0
    """The number of conformal rows, in all scopes together."""
    own_rows: int | None = None
    """Those in this scope, if the bundle recorded it."""

    @classmethod
    def new_rule(cls, settings: Mapping[str, Any]) -> SetPredictor:
        return super().new_rule(settings).set_params(per=settings["per"])

    @classmethod
    def certify(cls, rule: SetPredictor, evidence: Evidence) -> None:
        fit, held = evidence.fit, evidence.held
        own = fit.labels < len(fit.rows.classes)
        rule.prepare(fit.rows.logits[own], fit.labels[own], raw_logits=fit.rows.raw[own])
        missed = held.labels >= len(held.rows.classes)
        testing = held.rows.logits, held.labels * ~missed, _groups(rule, held.rows), held.rows.raw
        rule.conformalize(*testing, held.sampling, missed)
        if others := [alpha for alpha in OTHER_ALPHAS if alpha not in rule.alphas]:
            with captured_warnings():  # the user did not ask for these levels
                vars(rule)["others_"] = rule.prepared_for(others).conformalize(
                    *testing, held.sampling, missed
                )

    @classmethod
    def decide(cls, rule: SetPredictor, rows: Calibrated, limit: float | None = None) -> Array:
        rule._require_thresholds()
        return rule._sets(as_logits(rows.logits), rows.raw, limit, _groups(rule, rows))

    @classmethod
    def made_by(cls, rule: SetPredictor, classes: Sequence[str]) -> Iterator[Self]:
        rule.check_fitted()
        is_steered = hasattr(rule, "steered_")
        for alpha, thresholds in zip(rule.alphas, rule.group_thresholds_, strict=True):
            most = min(rule.rows_, math.ceil(_ONLINE_MISSES / alpha)) if is_steered else rule.rows_
            yield cls(alpha, Scope(), most, most)
            for group in thresholds:
                scope = Scope(rule.per, classes[int(group)] if rule.per == PER_CLASS else group)
                own = rule.group_rows_[group]
                yield cls(alpha, scope, most, own and min(own, most) if is_steered else own)

    @classmethod
    def alternatives(cls, rule: SetPredictor, rows: Calibrated) -> Iterator[tuple[Promise, Array]]:
        if (others := getattr(rule, "others_", None)) is None:
            return
        for alpha in others.alphas:
            yield cls(alpha, Scope(), rule.rows_, rule.rows_), cls.decide(others, rows, alpha)

    @classmethod
    def terms(cls, rule: SetPredictor) -> dict[str, Any]:
        asked = ("per", "goal", "allow_empty", "randomized")  # the score is not a guarantee
        return {"alpha": rule.alphas} | {key: getattr(rule, key) for key in asked}

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        everyone, missed = np.ones(len(labels), bool), ~at_own_labels(decided, labels, False)
        return Tally(everyone, missed, decided.sum(axis=1, dtype=np.int32))

    def p_value(self, failures: float, at_risk: float, share: float) -> float:
        """Beta-binomial, since coverage is marginal over the draw of the conformal rows too."""
        rows = self.own_rows or max(round(share * self.held_rows), rows_needed(self.limit))
        return shortfall_p_value(failures, at_risk, rows, self.limit)

    @classmethod
    def steer(cls, rule: SetPredictor, inputs: UpdateInputs) -> None:
        """A class or group's target falls with its own excess errors, and with the overall ones."""
        rows = inputs.recent
        cases = Cases.of(rows.logits, rows.raw, rule.seed if rule.randomized else None)
        mass = rows.probabilities * inputs.weights[:, None]
        promises = list(cls.made_by(rule, rows.classes))
        for level, alpha in enumerate(rule.alphas):
            overall, *narrower = (one for one in promises if one.limit == alpha)
            scores, own = rule.recipe(alpha).all_scores(cases), rule.group_thresholds_[level]
            rest = mass.copy()
            for name, promise in zip(own, narrower, strict=True):
                rest[cells := promise._cells(rows)] = 0
                target = promise.target(inputs) * overall.state_in(inputs).headroom
                own[name] = _threshold_within(cells, scores, mass, target)
            rest = rest if rest.any() else mass
            target = overall.target(inputs)
            rule.thresholds_[level] = threshold_missing(scores.ravel(), rest.ravel(), target)
        vars(rule)["steered_"] = True
        vars(rule).pop("others_", None)

    def expected(self, decided: Array, rows: Calibrated) -> tuple[Array, Array]:
        members, labels = self._cells(rows)
        at_risk, failed = np.zeros((2, len(decided)))
        chances = rows.probabilities[members, labels]
        at_risk[members] = chances.sum(axis=1)
        failed[members] = (chances * ~decided[members, labels]).sum(axis=1)
        return at_risk, failed

    def _cells(self, rows: Calibrated) -> Cells:
        """The rows and labels that its threshold applies to."""
        per, name = self.scope.per, self.scope.name
        if per == PER_CLASS:
            return _ALL, slice(label := rows.classes.index(name), label + 1)
        return (rows.groups[per] == name if per else _ALL), _ALL

    def figure(self, rate: float) -> float:
        return 1 - rate

    def statement(self) -> str:
        return f"sets hold the true label in at least {percent(1 - self.limit)} of rows"

    def finding(self, rate: float | None, price: float) -> str:
        return (
            f"sets hold the true label in {1 - (rate or 0):.1%} of rows (target "
            f"{percent(1 - self.limit)}), with {price:.2f} labels on average"
        )


def _threshold_within(cells: Cells, scores: Array, mass: Array, share: float) -> float:
    """The threshold of one class or group."""
    if isinstance(cells[0], slice):
        return threshold_missing(scores[cells].ravel(), mass[cells].ravel(), share)
    emphasis = np.where(cells[0], 1, _BORROWED_ROWS / len(mass))[:, None]
    return threshold_missing(scores.ravel(), (mass * emphasis).ravel(), share)


def _groups(rule: SetPredictor, rows: Calibrated) -> Array | None:
    return None if rule.per in (None, PER_CLASS) else rows.groups.get(str(rule.per))
