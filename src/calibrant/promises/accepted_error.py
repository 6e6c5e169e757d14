"""Rows that are accepted without a person are seldom wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from ..core.numerics import Array
from ..decisions import Escalation
from .audit import Tally
from .base import Calibrated, Promise, percent


@dataclass(frozen=True)
class AcceptedError(Promise):
    """At most `max_error` of the accepted rows are wrong. Its price is how few are accepted."""

    name = "accepted_error"
    price_name = "accepted"
    rule_type = Escalation
    rule_name = "escalation"
    output = "accept"

    confidence: float = 0.9

    @classmethod
    def certify(
        cls,
        rule: Escalation,
        fit: Calibrated,
        fit_labels: Array,
        held: Calibrated,
        held_labels: Array,
    ) -> None:
        planning = fit.confidence, fit.predicted != fit_labels
        rule.certify(planning, (held.confidence, held.predicted != held_labels))

    @classmethod
    def decide(cls, rule: Escalation, rows: Calibrated, limit: float | None = None) -> Array:
        return rule.clears(rows.confidence)

    @classmethod
    def made_by(cls, rule: Escalation, classes: Sequence[str]) -> Iterator[Self]:
        rule.check_fitted()
        yield cls(rule.max_error, confidence=rule.confidence)

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        return Tally(decided, rows.predicted != labels, decided)

    def statement(self) -> str:
        return (
            f"at most {percent(self.limit)} of accepted rows are wrong, with "
            f"{percent(self.confidence)} confidence"
        )

    def finding(self, rate: float | None, price: float) -> str:
        if rate is None:
            return "no row is accepted without a person"
        return (
            f"{price:.1%} of rows are accepted without a person, and {rate:.1%} of those are "
            f"wrong (limit {percent(self.limit)})"
        )
