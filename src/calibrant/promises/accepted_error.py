"""Rows that are accepted without a person are seldom wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from ..core.numerics import Array, class_log_odds
from ..decisions import Escalation
from ..decisions.sequences import Planned, Ranked, Unplanned, are_few
from .audit import Tally
from .base import Promise, percent
from .evidence import Calibrated, Evidence

_SELDOM = 0.05  # a calibrator that changes more predictions knows too much to be passed over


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
    def certify(cls, rule: Escalation, evidence: Evidence) -> None:
        """With few labels, rank rows by the model's own confidence, so that all can test it."""
        risk, labels = 1 - rule.confidence, evidence.labels_in_all
        planning, testing = (
            Ranked(part.rows.confidence, part.rows.predicted != part.labels, part.sampling)
            for part in (evidence.fit, evidence.held)
        )
        changed = evidence.both(lambda part: part.rows.predicted != part.rows.raw_predicted)
        is_scarce = are_few(evidence.held.size(), rule.max_error, rule.confidence)
        on_model = None
        if is_scarce and evidence.sampling.mean(changed) <= _SELDOM:
            own = evidence.both(lambda part: _own_confidence(part.rows))
            wrong = evidence.both(lambda part: part.rows.raw_predicted != part.labels)
            on_model = Unplanned.of(Ranked(own, wrong, evidence.sampling), risk)
        rule.adopt(Planned.of(planning, testing, risk, floor=0), labels, on_model)

    @classmethod
    def decide(cls, rule: Escalation, rows: Calibrated, limit: float | None = None) -> Array:
        rule.check_fitted()
        own = getattr(rule, "model_threshold_", None)
        threshold = rule.threshold_ if own is None else own
        if limit not in (None, rule.max_error):
            threshold = rule.other_thresholds_[limit]
        if own is None:
            return rows.confidence >= threshold
        return (_own_confidence(rows) >= threshold) & (rows.predicted == rows.raw_predicted)

    @classmethod
    def alternatives(cls, rule: Escalation, rows: Calibrated) -> Iterator[tuple[Promise, Array]]:
        for limit in getattr(rule, "other_thresholds_", ()):
            yield cls(limit, confidence=rule.confidence), cls.decide(rule, rows, limit)

    @classmethod
    def made_by(cls, rule: Escalation, classes: Sequence[str]) -> Iterator[Self]:
        rule.check_fitted()
        yield cls(rule.max_error, confidence=rule.confidence)

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        return Tally(decided, rows.predicted != labels, decided, is_chosen=True)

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


def _own_confidence(rows: Calibrated) -> Array:
    return class_log_odds(rows.raw, rows.raw_predicted)
