"""Ordinary rows are seldom flagged as unfamiliar."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..conformal.threshold import shortfall_p_value
from ..core.numerics import Array
from ..decisions import Novelty
from .audit import Tally
from .base import Promise, percent
from .evidence import Calibrated, Evidence

_FEW_ALARMS = 10


@dataclass(frozen=True)
class FalseAlarms(Promise):
    """At most `false_alarm_rate` of ordinary rows are flagged. Scores without energy flag none."""

    name = "false_alarm_rate"
    price_name = "unfamiliar"
    rule_type = Novelty
    rule_name = "novelty"
    output = "unfamiliar"
    needs_labels = False

    held_rows: int = 0

    @classmethod
    def certify(cls, rule: Novelty, evidence: Evidence) -> None:
        """The rule uses the model's own logits, so the fit rows may help where rows are few."""
        if evidence.held.size() * rule.false_alarm_rate < _FEW_ALARMS:
            rule.fit(evidence.both(lambda part: part.rows.raw), sampling=evidence.sampling)
        else:
            rule.fit(evidence.held.rows.raw, sampling=evidence.held.sampling)

    @classmethod
    def decide(cls, rule: Novelty, rows: Calibrated, limit: float | None = None) -> Array:
        return rule.unfamiliar(rows.raw)

    @classmethod
    def made_by(cls, rule: Novelty, classes: Sequence[str]) -> Iterator[Self]:
        rule.check_fitted()
        if math.isfinite(rule.threshold_):
            yield cls(rule.false_alarm_rate, held_rows=rule.rows_)

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        return Tally(np.ones(len(decided), bool), decided, decided)

    def p_value(self, failures: float, at_risk: float, share: float) -> float:
        return shortfall_p_value(failures, at_risk, self.held_rows, self.limit)

    def statement(self) -> str:
        return f"at most {percent(self.limit)} of ordinary rows are flagged as unfamiliar"

    def finding(self, rate: float | None, price: float) -> str:
        return f"{price:.1%} of rows are flagged as unfamiliar (limit {percent(self.limit)})"
