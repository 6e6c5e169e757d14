"""Rows that are accepted without a person are seldom wrong."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..core.numerics import Array, class_log_odds, weighted_quantiles
from ..decisions import Escalation
from ..decisions.sequences import Planned, Ranked, Unplanned, are_few
from ..metrics.intervals import upper_bound
from .audit import Tally
from .base import Promise, percent
from .course import Course, threshold_taking
from .evidence import Calibrated, Evidence

_SELDOM = 0.05  # a calibrator that changes more predictions knows too much to be passed over
_RECORD_THRESHOLDS = 200
_GROWTH = 0.1 / 250  # in the share accepted, for each new label


@dataclass(frozen=True)
class AcceptedError(Promise):
    """At most `max_error` of the accepted rows are wrong. Its price is how few are accepted."""

    name = "accepted_error"
    price_name, price_column = "accepted", "accept"
    rule_type = Escalation
    rule_name = "escalation"
    output = "accept"
    chooses_rows = True
    margin = 0.8
    least_aim = 0.8  # any lower keeps only the surest rows, where a shift is as likely to strike

    confidence: float = 0.9

    @classmethod
    def certify(cls, rule: Escalation, evidence: Evidence) -> None:
        """With few labels, rank rows by the model's own confidence, so that all can test it."""
        risk, labels = 1 - rule.confidence, evidence.labels_in_all
        planning, testing = (
            Ranked(part.rows.confidence, part.rows.predicted != part.labels, part.sampling)
            for part in (evidence.fit, evidence.held)
        )
        if evidence.uses_features:  # trees flatter the rows that they grew on
            planning = replace(planning, doubt=1 - evidence.fit.rows.confidence)
        changed = evidence.both(lambda part: part.rows.predicted != part.rows.raw_predicted)
        is_scarce = are_few(evidence.held.size(), rule.max_error, rule.confidence)
        on_model = None
        if is_scarce and evidence.sampling.mean(changed) <= _SELDOM:
            own = evidence.both(lambda part: _own_confidence(part.rows))
            wrong = evidence.both(lambda part: part.rows.raw_predicted != part.labels)
            answered = evidence.both(lambda part: part.rows.answered)
            on_model = Unplanned.of(Ranked(own, wrong, evidence.sampling)[answered], risk)
        planning, testing = (
            planning[evidence.fit.rows.answered],
            testing[evidence.held.rows.answered],
        )
        rule.adopt(Planned.of(planning, testing, risk, floor=0), labels, on_model)

    @classmethod
    def decide(cls, rule: Escalation, rows: Calibrated, limit: float | None = None) -> Array:
        rule.check_fitted()
        own = getattr(rule, "model_threshold_", None)
        threshold = rule.threshold_ if own is None else own
        if limit not in (None, rule.max_error):
            threshold = rule.other_thresholds_[limit]
        if own is None:
            clears = rows.confidence >= threshold
        else:
            clears = (_own_confidence(rows) >= threshold) & (rows.predicted == rows.raw_predicted)
        return clears if rows.is_blank is None else clears & rows.answered

    @classmethod
    def alternatives(cls, rule: Escalation, rows: Calibrated) -> Iterator[tuple[Promise, Array]]:
        for limit in getattr(rule, "other_thresholds_", ()):
            yield cls(limit, confidence=rule.confidence), cls.decide(rule, rows, limit)

    @classmethod
    def steer(cls, rule: Escalation, course: Course) -> None:
        """Today's probabilities and the past record must both allow a row.

        No rule can foresee a shift, so the rows at risk also grow only as labels bear them out.
        """
        rows, weights = course.recent, course.weights
        if rows.answered.any():
            weights = weights * rows.answered
        [promise] = cls.made_by(rule, rows.classes)
        aim = min(course.account(promise).aim(cls.chooses_rows, cls.least_aim), 1)
        refused = 1 - rule.reach - _GROWTH * course.new_labels
        threshold = max(
            threshold_taking(rows.confidence, 1 - rows.confidence, weights, course.target(promise)),
            _lowest_on_record(course.record, aim * promise.limit, 1 - rule.confidence),
            float(weighted_quantiles(rows.confidence, weights, np.array(max(refused, 0)))),
        )
        share = float(np.average(rows.confidence >= threshold, weights=weights))
        if not promise._certificate_stands(rule, course, share):
            rule.move(threshold, share)

    def _certificate_stands(self, rule: Escalation, course: Course, share: float) -> bool:
        """The fit may have had more labels than the record, so it stands until labels object."""
        accepted, account = self.decide(rule, course.recent), course.account(self)
        expected = self.expected_rate(accepted, course.recent, course.weights)
        luck = math.sqrt(self.limit * account.at_risk)
        return (
            not rule.is_steered
            and not account.is_broken
            and account.debt <= luck
            and expected is not None
            and expected <= self.limit
            and np.average(accepted, weights=course.weights) > share
        )

    @classmethod
    def made_by(cls, rule: Escalation, classes: Sequence[str]) -> Iterator[Self]:
        rule.check_fitted()
        yield cls(rule.max_error, confidence=rule.confidence)

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        return Tally(decided, rows.predicted != labels, decided)

    def expected(self, decided: Array, rows: Calibrated) -> tuple[Array, Array]:
        return decided, decided * (1 - rows.confidence)

    def is_out_of_reach(self, rule: Escalation) -> bool:
        return not rule.reachable

    def least_price(self, confidence: Array, weights: Array) -> float:
        lowest = threshold_taking(confidence, 1 - confidence, weights, self.margin * self.limit)
        return float(np.average(confidence >= lowest, weights=weights))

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


def _lowest_on_record(record: Ranked, rate: float, risk: float) -> float:
    """The lowest confidence above which the record's errors are under a rate, with a margin."""
    levels = np.linspace(0, 1, _RECORD_THRESHOLDS)
    thresholds = np.unique(np.quantile(record.scores, levels, method="lower"))
    events, trials, _ = record.tally(thresholds)
    return float(thresholds[upper_bound(events, trials, risk) <= rate].min(initial=math.inf))


def _own_confidence(rows: Calibrated) -> Array:
    return class_log_odds(rows.raw, rows.raw_predicted)
