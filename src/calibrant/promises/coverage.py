"""Prediction sets hold the true label."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..conformal import SetPredictor
from ..conformal.threshold import rows_needed, shortfall_p_value
from ..core.errors import collected_cautions
from ..core.numerics import Array, at_labels
from .audit import Tally
from .base import PER_CLASS, Promise, Scope, percent
from .evidence import Calibrated, Evidence

if TYPE_CHECKING:
    from ..config.params import Params

_OTHER_ALPHAS = (0.01, 0.05, 0.1, 0.2)


@dataclass(frozen=True)
class Coverage(Promise):
    """At most α of the sets miss the true label. Its price is their size."""

    name = "coverage"
    price_name = "mean_size"
    rule_type = SetPredictor
    rule_name = output = "sets"
    section = "conformal"

    held_rows: int = 0
    """The rows, in every scope, that set thresholds."""
    own_rows: int | None = None
    """Those in this scope, if the bundle recorded it."""

    @classmethod
    def new_rule(cls, params: "Params") -> SetPredictor:
        return super().new_rule(params).set_params(per=params.conformal.per)

    @classmethod
    def certify(cls, rule: SetPredictor, evidence: Evidence) -> None:
        fit, held = evidence.fit, evidence.held
        rule.prepare(fit.rows.logits, fit.labels, raw_logits=fit.rows.raw)
        testing = held.rows.logits, held.labels, _groups(rule, held.rows), held.rows.raw
        rule.conformalize(*testing, held.sampling)
        if others := [alpha for alpha in _OTHER_ALPHAS if alpha not in rule.alphas]:
            with collected_cautions():  # nobody asked for these
                vars(rule)["others_"] = rule.prepared_for(others).conformalize(
                    *testing, held.sampling
                )

    @classmethod
    def alternatives(cls, rule: SetPredictor, rows: Calibrated) -> Iterator[tuple[Promise, Array]]:
        others: SetPredictor | None = getattr(rule, "others_", None)
        for alpha in others.alphas if others else ():
            yield (
                cls(alpha, Scope(), rule.rows_, rule.rows_),
                cls.decide(others or rule, rows, alpha),
            )

    @classmethod
    def decide(cls, rule: SetPredictor, rows: Calibrated, limit: float | None = None) -> Array:
        return rule.predict_set(rows.logits, limit, _groups(rule, rows), rows.raw)

    @classmethod
    def made_by(cls, rule: SetPredictor, classes: Sequence[str]) -> Iterator[Self]:
        rule.check_fitted()
        for alpha, thresholds in zip(rule.alphas, rule.group_thresholds_, strict=True):
            yield cls(alpha, Scope(), rule.rows_, rule.rows_)
            for group in thresholds:
                scope = Scope(rule.per, classes[int(group)] if rule.per == PER_CLASS else group)
                yield cls(alpha, scope, rule.rows_, rule.group_rows_[group])

    @classmethod
    def terms(cls, rule: SetPredictor) -> dict[str, Any]:
        asked = ("per", "goal", "allow_empty", "randomized")  # the score is only a means
        return {"alpha": rule.alphas} | {key: getattr(rule, key) for key in asked}

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        everyone = np.ones(len(labels), bool)
        return Tally(everyone, ~at_labels(decided, labels), decided.sum(axis=1, dtype=np.int32))

    def p_value(self, failures: float, at_risk: float, share: float) -> float:
        """It allows for the luck of the rows that set the threshold, as the guarantee does."""
        rows = self.own_rows or max(round(share * self.held_rows), rows_needed(self.limit))
        return shortfall_p_value(failures, at_risk, rows, self.limit)

    def figure(self, rate: float) -> float:
        return 1 - rate

    def statement(self) -> str:
        return f"sets hold the true label in at least {percent(1 - self.limit)} of rows"

    def finding(self, rate: float | None, price: float) -> str:
        return (
            f"sets hold the true label in {1 - (rate or 0):.1%} of rows (target "
            f"{percent(1 - self.limit)}), with {price:.2f} labels on average"
        )


def _groups(rule: SetPredictor, rows: Calibrated) -> Array | None:
    return None if rule.per in (None, PER_CLASS) else rows.groups.get(str(rule.per))
