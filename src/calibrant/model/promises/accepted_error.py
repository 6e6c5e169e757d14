"""Selective classification: rows that are accepted without a person are seldom wrong."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ...core.errors import warn
from ...core.estimator import FRACTION, Estimator, setting, whole
from ...core.inputs.arrays import as_probabilities
from ...core.inputs.columns import column_names, label_positions
from ...core.namespace import namespace_of
from ...core.numerics import Array, class_log_odds, log_softmax, row_max, weighted_quantiles
from ...core.statistics.intervals import upper_bound
from ..calibrators.solvers import lbfgs
from .base import Promise, Tally, percent
from .controller import UpdateInputs, threshold_taking
from .evidence import Calibrated, Evidence
from .risk_control import FixedSequence, Planned, Ranked, Unplanned, advice_on_labels, are_few

Record = tuple[Array, Array]
"""Each row's confidence, and whether it was wrong."""

_PLANNING_SHARE = 0.25
_OTHER_LIMITS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
_MAX_CHANGED = 0.05  # if a calibrator changes more predictions, the model's own ranking is no use
_CORRECTING_SHARE, _ENOUGH_PER_CLASS = 0.15, 50  # of the labels, to correct that ranking
_CORRECTION_SD, _LEAST_LOG = 1.0, -50

_RECORD_THRESHOLDS = 200
_GROWTH = 0.1 / 250  # the most that the acceptance rate may rise for each new label


@dataclass(eq=False, kw_only=True)
class Escalation(Estimator):
    """With probability `confidence`, at most `max_error` of the accepted rows are wrong.

    This is selective classification. Thresholds are tested from high to low with exact binomial
    bounds, stopping at the first that fails (Angelopoulos et al. 2021, "Learn then Test"). Other
    rows plan that sequence, so that it starts where it is most likely to pass.

    If no threshold passes, `threshold_` is infinite, nothing is accepted, and `best_error_` is
    the lowest target that these rows would have met. `labels_needed_` estimates how many labels
    the target would take, unless no number would do.

    Args:
        max_error: The largest share of errors to allow among accepted rows.
        confidence: How sure it must be that `max_error` holds.
        seed: Seeds the choice of the rows that plan.

    Example:
        >>> from calibrant import Escalation
        >>> rule = Escalation(max_error=0.05).fit([0.99] * 400 + [0.6] * 100, [1] * 450 + [0] * 50)
        >>> rule.accept([0.99, 0.6])
        array([ True, False])
    """

    name = "escalation"

    max_error: float = setting(0.02, FRACTION, "The most errors to allow among accepted rows.")
    confidence: float = setting(0.9, FRACTION, "How sure it must be that `max_error` holds.")
    seed: int = setting(0, whole(0))

    def fit(self, probabilities: Any, labels: Any) -> Self:
        """Plan on a random quarter of the rows, and test on the rest.

        Args:
            probabilities: Shape (n, K), or (n,) for class 1 of two. The calibrator must not have
                learned from these rows.
            labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame
                whose columns are named after the classes.
        """
        matrix = as_probabilities(probabilities)
        truth, _ = label_positions(labels, column_names(probabilities), matrix.shape)
        top, wrong = row_max(matrix), matrix.argmax(axis=1) != truth
        order = np.random.default_rng(self.check_settings().seed).permutation(len(top))
        planning, testing = np.split(order, [int(_PLANNING_SHARE * len(top))])
        return self.certify((top[planning], wrong[planning]), (top[testing], wrong[testing]))

    def certify(self, planning: Record, testing: Record) -> Self:
        """Plan a sequence of thresholds on some rows, and test it on others.

        Args:
            planning: Two arrays: each row's confidence, and whether it was wrong.
            testing: The same for other rows, on which the guarantee rests.
        """
        first, second = (
            Ranked(np.asarray(confidence), np.asarray(wrong, bool))
            for confidence, wrong in (planning, testing)
        )
        sequence = Planned.of(first, second, 1 - self.confidence, floor=0)
        return self.adopt(sequence, len(planning[0]) + len(testing[0]))

    def adopt(
        self, sequence: FixedSequence, labels: float, on_model: FixedSequence | None = None
    ) -> Self:
        """Take the threshold that a sequence certifies, and those for some other limits.

        Args:
            sequence: The thresholds, with what the testing rows showed.
            labels: How many labels there were in all, to say how many a target would take.
            on_model: A sequence on the log-odds of the model's own confidence, for a bundle to use
                instead. `threshold_` and `accept` stay those of `sequence`, which are valid too.
        """
        self.threshold_ = sequence.lowest(self.max_error).threshold
        sequence = on_model or sequence
        threshold, self.accepted_share_ = sequence.lowest(self.max_error)
        self.model_threshold_ = threshold if on_model else None
        others = (limit for limit in _OTHER_LIMITS if limit != self.max_error)
        self.other_thresholds_ = {limit: sequence.lowest(limit).threshold for limit in others}
        self.best_error_, self.best_share_ = float(self.max_error), self.accepted_share_
        while not self.best_share_ and self.best_error_ < 1:
            self.best_error_ = min(float(f"{1.1 * self.best_error_:.2g}"), 1.0)
            self.best_share_ = sequence.lowest(min(self.best_error_, 1 - 1e-9)).share
        growth = None if self.reachable else sequence.growth_needed(self.max_error)
        self.labels_needed_ = growth and growth * labels
        if not self.reachable:
            warn(self.explain())
        return self

    def move(self, threshold: float, share: float) -> None:
        """Take a threshold from online recalibration, in place of the certified one.

        Args:
            threshold: The least confidence to accept, which may be infinite.
            share: The share of recent rows that reach it.
        """
        self.reach_ = max(share, self.reach / 2)
        self.threshold_, self.accepted_share_ = threshold, share
        self.model_threshold_, self.labels_needed_, self.other_thresholds_ = None, None, {}
        self.best_error_, self.best_share_ = float(self.max_error) if share else 1.0, share

    @property
    def is_steered(self) -> bool:
        """Whether online recalibration has moved the certified threshold."""
        return hasattr(self, "reach_")

    @property
    def reach(self) -> float:
        """The recent acceptance rate, from which the next may grow. A stop halves it."""
        return getattr(self, "reach_", self.accepted_share_)

    @property
    def reachable(self) -> bool:
        """Whether any threshold met the target."""
        self.check_fitted()
        own = self._model_threshold
        return (self.threshold_ if own is None else own) < math.inf

    def accept(self, probabilities: Any) -> Array:
        """Which rows may be accepted, as (n,) booleans.

        Args:
            probabilities: Shape (n, K), or (n,) for class 1 of two.
        """
        return self.clears(row_max(as_probabilities(probabilities)))

    def clears(self, confidence: Array) -> Array:
        """Which confidences reach the threshold.

        Args:
            confidence: An array of each row's largest probability, (n,).
        """
        self.check_fitted()
        return confidence.astype(np.float64) >= self.threshold_

    def own_logits(self, raw: Any) -> Any:
        """The logits that a bundle's threshold for few labels is on.

        Args:
            raw: The model's own, (n, K), in any array namespace.
        """
        if not hasattr(self, "model_correction_"):
            return raw
        scale, biases = self.model_correction_
        return scale * namespace_of(raw).float64(raw) + biases

    def explain(self) -> str:
        """The outcome in plain words."""
        target = (
            f"at most {100 * self.max_error:g}% errors among accepted rows, "
            f"with {100 * self.confidence:g}% confidence"
        )
        if self.is_steered:
            taken = f"{self._threshold_in_words()} or more" if self.reachable else "no row for now"
            limit = f"{100 * self.max_error:g}%"
            return f"Online recalibration accepts {taken}, to hold errors to {limit} over time."
        if self.reachable:
            return f"Accepting {self._threshold_in_words()} or more gives {target}."
        remedy = advice_on_labels("Raise max_error", getattr(self, "labels_needed_", None))
        best = f" The best that these rows support is {self.best_error_:.1%} errors."
        return (
            f"The target of {target}, is out of reach, so no row is accepted."
            f"{best * (self.best_error_ < 1)} {remedy}"
        )

    @property
    def _model_threshold(self) -> float | None:
        """A bundle's threshold on the model's own log-odds, which older bundles do not store."""
        return getattr(self, "model_threshold_", None)

    def _threshold_in_words(self) -> str:
        if (own := self._model_threshold) is None:
            return f"a confidence of {self.threshold_:.4f}"
        kind = "a bias-corrected" if hasattr(self, "model_correction_") else "an uncalibrated"
        return f"{kind} confidence of {np.exp(-np.logaddexp(0, -own)):.6g}"


@dataclass(frozen=True)
class AcceptedError(Promise):
    """At most `max_error` of the accepted rows are wrong. Efficiency is the acceptance rate."""

    name = "accepted_error"
    price_name, price_column = "accepted", "accept"
    rule_type = Escalation
    rule_name = "escalation"
    output = "accept"
    chooses_rows = True
    margin = 0.8
    least_aim = 0.8  # lower keeps only the most confident rows, which a shift affects as much

    confidence: float = 0.9

    @classmethod
    def certify(cls, rule: Escalation, evidence: Evidence) -> None:
        """With few labels, rank rows by the model's own confidence, so that all can test it.

        If that is biased, a small share of the labels corrects it first, and the rest test it.
        """
        risk, labels = 1 - rule.confidence, evidence.labels_in_all
        planning, testing = (
            Ranked(part.rows.confidence, part.rows.predicted != part.labels, part.sampling)
            for part in (evidence.fit, evidence.held)
        )
        if evidence.uses_features:  # trees overfit, so errors on the fit rows are too few
            planning = replace(planning, predicted_failure=1 - evidence.fit.rows.confidence)
        changed = evidence.both(lambda part: part.rows.predicted != part.rows.raw_predicted)
        is_scarce = are_few(evidence.held.size(), rule.max_error, rule.confidence)
        is_biased, on_model = evidence.sampling.mean(changed) > _MAX_CHANGED, None
        if is_scarce and (not is_biased or _can_be_corrected(evidence)):
            tests = np.ones(len(changed), bool)
            if is_biased:
                rule.model_correction_, tests = _correction_from_few(evidence, rule.seed)
            logits = evidence.both(lambda part: rule.own_logits(part.rows.raw))
            predicted = evidence.both(lambda part: _own_prediction(rule, part.rows))
            wrong = predicted != evidence.both(lambda part: part.labels)
            tests &= evidence.both(lambda part: part.rows.answered)
            ranked = Ranked(class_log_odds(logits, predicted), wrong, evidence.sampling)
            if tests.any():
                is_corrected = hasattr(rule, "model_correction_")
                on_model = replace(Unplanned.of(ranked[tests], risk), is_calibrated=is_corrected)
        planning = planning[evidence.fit.rows.answered]
        testing = testing[evidence.held.rows.answered]
        rule.adopt(Planned.of(planning, testing, risk, floor=0), labels, on_model)

    @classmethod
    def decide(cls, rule: Escalation, rows: Calibrated, limit: float | None = None) -> Array:
        rule.check_fitted()
        own = rule._model_threshold
        threshold = rule.threshold_ if own is None else own
        if limit not in (None, rule.max_error):
            threshold = rule.other_thresholds_[limit]
        if own is None:
            clears = rows.confidence >= threshold
        else:
            predicted = _own_prediction(rule, rows)
            odds = class_log_odds(rule.own_logits(rows.raw), predicted)
            clears = (odds >= threshold) & (rows.predicted == predicted)
        return clears if rows.is_blank is None else clears & rows.answered

    @classmethod
    def made_by(cls, rule: Escalation, classes: Sequence[str]) -> Iterator[Self]:
        rule.check_fitted()
        yield cls(rule.max_error, confidence=rule.confidence)

    @classmethod
    def alternatives(cls, rule: Escalation, rows: Calibrated) -> Iterator[tuple[Promise, Array]]:
        for limit in getattr(rule, "other_thresholds_", ()):
            yield cls(limit, confidence=rule.confidence), cls.decide(rule, rows, limit)

    def is_out_of_reach(self, rule: Escalation) -> bool:
        return not rule.reachable

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        return Tally(decided, rows.predicted != labels, decided)

    def least_price(self, confidence: Array, weights: Array) -> float:
        lowest = threshold_taking(confidence, 1 - confidence, weights, self.margin * self.limit)
        return float(np.average(confidence >= lowest, weights=weights))

    @classmethod
    def steer(cls, rule: Escalation, inputs: UpdateInputs) -> None:
        """Accept a row only if both the current probabilities and the recent labels allow it.

        No rule can foresee a shift, so the acceptance rate also grows only as labels arrive.
        """
        rows, weights = inputs.recent, inputs.weights
        if rows.answered.any():
            weights = weights * rows.answered
        [promise] = cls.made_by(rule, rows.classes)
        factor = min(promise.state_in(inputs).target_factor(cls.chooses_rows, cls.least_aim), 1)
        refused = 1 - rule.reach - _GROWTH * inputs.new_labels
        threshold = max(
            threshold_taking(rows.confidence, 1 - rows.confidence, weights, promise.target(inputs)),
            _lowest_on_record(inputs.record, factor * promise.limit, 1 - rule.confidence),
            float(weighted_quantiles(rows.confidence, weights, np.array(max(refused, 0)))),
        )
        share = float(np.average(rows.confidence >= threshold, weights=weights))
        if not promise._keeps_certified(rule, inputs, share):
            rule.move(threshold, share)

    def _keeps_certified(self, rule: Escalation, inputs: UpdateInputs, share: float) -> bool:
        """Whether to keep the certified threshold, which may rest on more labels than the record.

        It stays while it accepts more than `share`, and neither labels nor probabilities refute it.
        """
        accepted, state = self.decide(rule, inputs.recent), self.state_in(inputs)
        expected = self.expected_rate(accepted, inputs.recent, inputs.weights)
        standard_error = math.sqrt(self.limit * state.at_risk)
        return (
            not rule.is_steered
            and not state.is_broken
            and state.excess_errors <= standard_error
            and expected is not None
            and expected <= self.limit
            and np.average(accepted, weights=inputs.weights) > share
        )

    def expected(self, decided: Array, rows: Calibrated) -> tuple[Array, Array]:
        return decided, decided * (1 - rows.confidence)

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
    """The lowest confidence above which the record's upper bound on errors is at most `rate`."""
    levels = np.linspace(0, 1, _RECORD_THRESHOLDS)
    thresholds = np.unique(np.quantile(record.scores, levels, method="lower"))
    events, trials, _ = record.tally(thresholds)
    return float(thresholds[upper_bound(events, trials, risk) <= rate].min(initial=math.inf))


def _own_prediction(rule: Escalation, rows: Calibrated) -> Array:
    if not hasattr(rule, "model_correction_"):
        return rows.raw_predicted
    return rule.own_logits(rows.raw).argmax(axis=1)


def _can_be_corrected(evidence: Evidence) -> bool:
    """A scale and biases cannot stand in for features, nor reverse the model's ranking."""
    rows = evidence.fit.rows
    logs = log_softmax(rows.raw).clip(_LEAST_LOG)
    agreement = ((logs - logs.mean(axis=0)) * rows.probabilities).sum()
    return bool(agreement > 0) and not evidence.uses_features


def _correction_from_few(evidence: Evidence, seed: int) -> tuple[tuple[float, Array], Array]:
    """A scale and a bias for each class from a few of the rows, and which are left to test."""
    sampling, labels = evidence.sampling, evidence.both(lambda part: part.labels)
    units = np.arange(len(labels)) if sampling.groups is None else sampling.groups
    distinct, which = np.unique(units, return_inverse=True)
    ranks = np.random.default_rng(seed).permutation(len(distinct))[which]
    learns = ranks < min(
        _CORRECTING_SHARE * len(distinct), _ENOUGH_PER_CLASS * len(evidence.class_shares)
    )
    raw, weights = evidence.both(lambda part: part.rows.raw), sampling.weigh(np.ones(len(labels)))
    used = learns & (labels < raw.shape[1]) & evidence.both(lambda part: part.rows.answered)
    logs = log_softmax(raw).clip(_LEAST_LOG).astype(np.float64)
    centre, weights = np.average(logs, axis=0, weights=weights), weights / weights.mean()
    logs, truth, weights = logs[used] - centre, np.eye(raw.shape[1])[labels[used]], weights[used]

    def objective(point: Array) -> tuple[float, Array]:
        fitted, pull = log_softmax(np.exp(point[0]) * logs + point[1:]), point / _CORRECTION_SD**2
        residuals = weights[:, None] * (np.exp(fitted) - truth)
        gradient = np.append(np.exp(point[0]) * (residuals * logs).sum(), residuals.sum(axis=0))
        return -weights @ (truth * fitted).sum(axis=1) + point @ pull / 2, gradient + pull

    point = lbfgs(objective, np.zeros(1 + raw.shape[1]), 100, name=None)
    scale = float(np.exp(point[0]))
    return (scale, point[1:] - scale * centre), ~learns
