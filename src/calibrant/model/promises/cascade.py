"""Cascades: a second model answers the rows that the first defers, within a limit on errors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...core.errors import InputError, warn
from ...core.estimator import FRACTION, NONE, Estimator, setting
from ...core.hashing import uniform
from ...core.inputs.labels import CONFIDENCE_CLASSES
from ...core.names import NOT_LOGGED
from ...core.numerics import Array, class_log_odds
from ...core.rows import FALLBACK
from ...core.statistics.intervals import upper_bound
from .base import Promise, Tally, percent
from .evidence import Calibrated, Evidence
from .risk_control import MARGIN

_THRESHOLDS, _LOWEST = 200, -1e300
_PLANNING_SHARE = 0.1


@dataclass(eq=False, kw_only=True)
class Cascade(Estimator):
    """Defers the rows whose confidence is under `threshold_`.

    A row's loss is the first model's error if it is kept, and the second's if it is deferred.
    Thresholds are tested in order by Learn then Test, from the one that did best on other rows
    towards keeping every row. If none passes, it takes that best one, and is not `reachable_`.

    A calibrator cannot reorder a bare confidence. So then the threshold is on the model's own
    log-odds (`on_model_`), and nearly all the labels test it.
    """

    name = "cascade"

    max_total_error: float | None = setting(
        None,
        FRACTION | NONE,
        "The most errors to allow over all rows, when those marked `defer` are answered by the "
        "second model of `data.fallback`.",
    )
    confidence: float = setting(0.9, FRACTION)

    def adopt(self, threshold: float, on_model: bool, reachable: bool) -> None:
        """Take the outcome of the tests."""
        self.threshold_, self.on_model_, self.reachable_ = threshold, on_model, reachable


@dataclass(frozen=True)
class TotalError(Promise):
    """At most `max_total_error` of a cascade's answers are wrong. Deferring fewer is efficient."""

    name = "total_error"
    price_name = "deferred"
    rule_type = Cascade
    rule_name = "cascade"
    output = "defer"
    has_controller = False

    confidence: float = 0.9

    @classmethod
    def new_rule(cls, settings: Mapping[str, Any]) -> Any:
        rule = super().new_rule(settings)
        return rule if rule.max_total_error else None

    @classmethod
    def certify(cls, rule: Cascade, evidence: Evidence) -> None:
        if FALLBACK not in evidence.fit.rows.extra:
            raise InputError(
                "max_total_error needs the second model's answer for each row, and these rows have "
                "none. Name their column as `fallback` (--fallback), and log it in production too."
            )
        limit, risk = rule.max_total_error or 0, 1 - rule.confidence
        on_model = (
            tuple(evidence.fit.rows.classes) == CONFIDENCE_CLASSES and not evidence.uses_features
        )
        scores = evidence.both(lambda part: _scores(part.rows, on_model))
        first = evidence.both(lambda part: part.rows.predicted != part.labels)
        second = evidence.both(lambda part: np.asarray(fallback_errors(part.rows, part.labels)))
        sampling, plans = evidence.sampling, np.arange(len(scores)) < len(evidence.fit.labels)
        if on_model:
            units = (
                np.arange(len(scores), dtype=np.uint64)
                if sampling.groups is None
                else sampling.groups
            )
            draws = uniform(units, 0)
            plans = draws <= np.quantile(draws, _PLANNING_SHARE)

        def errors(rows: Array, thresholds: Array) -> Array:
            rows = rows & evidence.both(lambda part: is_logged(part.rows))
            losses = (np.where(scores < one, second, first)[rows] for one in thresholds)
            among, everyone = sampling[rows], np.ones(rows.sum(), bool)
            return np.array([among.counts(everyone, loss) for loss in losses]).T

        inner = np.quantile(scores[plans], np.arange(1, _THRESHOLDS) / _THRESHOLDS, method="lower")
        thresholds = np.unique([_LOWEST, *(inner - MARGIN).clip(_LOWEST), math.inf])[::-1]
        thresholds = thresholds[np.argmin(errors(plans, thresholds)[0]) :]
        events, trials = errors(~plans, thresholds)
        bounds = upper_bound(events, trials, risk)
        passed = int(np.cumprod(bounds <= limit).sum())
        rule.adopt(float(thresholds[max(passed - 1, 0)]), on_model, reachable=passed > 0)
        if not passed:
            blank = sampling.mean(evidence.both(lambda part: part.rows.extra[FALLBACK] == ""))
            counted = f" It has no usable answer for {blank:.1%} of rows, which count as errors."
            deferred = evidence.held.sampling.mean(cls.decide(rule, evidence.held.rows))
            warn(
                f"A total error of {percent(limit)} is out of reach, so it is not guaranteed. The "
                f"best that these rows support is {bounds[0]:.1%}, with {deferred:.0%} of them "
                "deferred. Raise max_total_error, or give more labels or a better fallback."
                + counted
                * bool(blank)
            )

    @classmethod
    def decide(cls, rule: Cascade, rows: Calibrated, limit: float | None = None) -> Array:
        rule.check_fitted()
        return _scores(rows, rule.on_model_) < rule.threshold_

    @classmethod
    def made_by(cls, rule: Cascade, classes: Sequence[str]) -> Iterator[Self]:
        rule.check_fitted()
        if rule.reachable_:
            yield cls(rule.max_total_error or 0, confidence=rule.confidence)

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        """Without the second model's answers nothing is known, so no row is at risk."""
        first, second = rows.predicted != labels, fallback_errors(rows, labels)
        if (labels >= 0).any() and not is_logged(rows)[labels >= 0].any():
            is_bare = tuple(rows.classes) == CONFIDENCE_CLASSES
            warn(
                "The cascade's total error is unknown, since these rows lack the fallback's "
                "answers. Log its column with them"
                + (", in a file that has their labels too." if is_bare else ".")
            )
        failed = first if second is None else np.where(decided, second, first)
        return Tally(is_logged(rows), failed, decided)

    def statement(self) -> str:
        return (
            f"at most {percent(self.limit)} of all answers are wrong, when the fallback model "
            f"gives those that are deferred, with {percent(self.confidence)} confidence"
        )

    def finding(self, rate: float | None, price: float) -> str:
        deferred = f"{price:.1%} of rows are deferred"
        if rate is None:
            return f"{deferred}, and the total error is unknown without the fallback's answers"
        return f"{deferred}, and {rate:.1%} of all answers are wrong (limit {percent(self.limit)})"


def is_logged(rows: Calibrated) -> Array:
    """Which rows came with the column of the second model's answers, as some files may not."""
    answers = rows.extra.get(FALLBACK)
    return np.zeros(len(rows.raw), bool) if answers is None else answers != NOT_LOGGED


def fallback_errors(rows: Calibrated, labels: Array) -> Array | None:
    """Which rows the second model gets wrong, if that is known. A blank answer is wrong."""
    if (answers := rows.extra.get(FALLBACK)) is None:
        return None
    if tuple(rows.classes) == CONFIDENCE_CLASSES:
        return answers != CONFIDENCE_CLASSES[1]
    return answers != np.array([*rows.classes, "\n"])[np.minimum(labels, len(rows.classes))]


def _scores(rows: Calibrated, on_model: bool) -> Array:
    """A row with no answer is below every threshold."""
    scores = class_log_odds(rows.raw, 1) if on_model else rows.confidence
    return np.where(rows.answered, scores.astype(np.float64), -math.inf)
