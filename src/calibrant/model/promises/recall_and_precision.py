"""A class's rows are flagged or reviewed, and the rows flagged as a class belong to it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...core.errors import warn
from ...core.numerics import Array, class_log_odds
from .actions import REVIEW, Actions
from .base import Promise, Tally, percent
from .controller import UpdateInputs, threshold_missing, threshold_taking
from .evidence import Calibrated, Evidence, Labelled
from .risk_control import (
    Planned,
    Ranked,
    Unplanned,
    about,
    are_few,
    highest_for_recall,
    trials_needed,
)


@dataclass(frozen=True)
class ActionPromise(Promise):
    """A promise about one class, its `subject`, which bounds the rule behind `action`."""

    name = "action"
    rule_type = Actions
    rule_name = "actions"
    output = "action"
    margin = 0.8

    subject: str = ""
    confidence: float = 0.9
    column: int = field(default=0, compare=False)
    """The subject's position among the classes."""

    @classmethod
    def new_rule(cls, settings: Mapping[str, Any]) -> Any:
        rule = super().new_rule(settings)
        return rule if rule.costs or rule.min_recall or rule.min_precision else None

    @classmethod
    def certify(cls, rule: Actions, evidence: Evidence) -> None:
        """Recall comes first, so that precision is tested on the rows that stay flagged."""
        rule.prepare(evidence.held.rows.classes, evidence.positive, evidence.class_shares)
        for subject, share in rule.recall_.items():
            rule.recall_thresholds_[subject] = _recall_threshold(rule, subject, share, evidence)
        rule.precision_thresholds_ = {
            subject: _precision_threshold(rule, subject, share, evidence)
            for subject, share in rule.precision_.items()
        }

    @classmethod
    def decide(cls, rule: Actions, rows: Calibrated, limit: float | None = None) -> Array:
        rule.check_fitted()
        return np.array([*rows.classes, REVIEW], object)[_choose(rule, rows)]

    @classmethod
    def steer(cls, rule: Actions, inputs: UpdateInputs) -> None:
        """A promise that the fit could not reach waits for a refit."""
        rows, weights = inputs.recent, inputs.weights
        for promise in cls.made_by(rule, rows.classes):
            subject = promise.column
            if promise.title not in inputs.expected_rates and promise.is_out_of_reach(rule):
                continue
            rule.on_model_ = [one for one in rule.on_model_ if one != (promise.name, subject)]
            scores, chance = class_log_odds(rows.logits, subject), rows.probabilities[:, subject]
            target = promise.target(inputs)
            if promise.chooses_rows:
                rule.precision_thresholds_[subject] = -math.inf
                flagged = weights * (_choose(rule, rows) == subject)
                lowest = threshold_taking(scores, 1 - chance, flagged, target)
                rule.precision_thresholds_[subject] = lowest
            else:
                lowest = -threshold_missing(-scores, weights * chance, target)
                rule.recall_thresholds_[subject] = lowest

    @classmethod
    def made_by(cls, rule: Actions, classes: Sequence[str]) -> Iterator[Any]:
        rule.check_fitted()
        for kind, shares in ((Recall, rule.recall_), (Precision, rule.precision_)):
            for subject, share in shares.items():
                limit, name = round(1 - share, 12), classes[subject]
                yield kind(limit, subject=name, confidence=rule.confidence, column=subject)

    def is_out_of_reach(self, rule: Actions) -> bool:
        return (self.name, self.column) in rule.out_of_reach()

    @property
    def key(self) -> tuple[object, ...]:
        return *super().key, self.subject

    def figure(self, rate: float) -> float:
        return 1 - rate


@dataclass(frozen=True)
class Recall(ActionPromise):
    """Few of a class's rows are neither flagged nor reviewed. Its price is how many rows are."""

    name = "recall"
    price_name = "flagged_or_reviewed"

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        caught = (decided == self.subject) | (decided == REVIEW)
        return Tally(labels == self.column, ~caught, caught)

    def expected(self, decided: Array, rows: Calibrated) -> tuple[Array, Array]:
        chance = rows.probabilities[:, self.column]
        return chance, chance * ((decided != self.subject) & (decided != REVIEW))

    def statement(self) -> str:
        return (
            f"at least {percent(1 - self.limit)} of “{self.subject}” rows are flagged or reviewed, "
            f"with {percent(self.confidence)} confidence"
        )

    def finding(self, rate: float | None, price: float) -> str:
        cost = f"{price:.1%} of all rows are flagged as “{self.subject}” or reviewed"
        if rate is None:
            return f"{cost}, and no row of that class is here to test its recall"
        return f"recall is {1 - rate:.1%} (target {percent(1 - self.limit)}), and {cost}"


@dataclass(frozen=True)
class Precision(ActionPromise):
    """Few of the rows flagged as a class are of another. Its price is how few are flagged."""

    name = "precision"
    price_name = "flagged"
    chooses_rows = True
    least_aim = 0.6

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        flagged = decided == self.subject
        return Tally(flagged, labels != self.column, flagged)

    def expected(self, decided: Array, rows: Calibrated) -> tuple[Array, Array]:
        flagged = decided == self.subject
        return flagged, flagged * (1 - rows.probabilities[:, self.column])

    def statement(self) -> str:
        return (
            f"at least {percent(1 - self.limit)} of rows flagged as “{self.subject}” are right, "
            f"with {percent(self.confidence)} confidence"
        )

    def finding(self, rate: float | None, price: float) -> str:
        if rate is None:
            return f"no row is flagged as “{self.subject}”"
        return (
            f"precision is {1 - rate:.1%} (target {percent(1 - self.limit)}), and {price:.2%} "
            f"of all rows are flagged as “{self.subject}”"
        )


def _scores(rule: Actions, promise: str, subject: int, rows: Calibrated) -> Array:
    return class_log_odds(
        rows.raw if (promise, subject) in rule.on_model_ else rows.logits, subject
    )


def _choose(rule: Actions, rows: Calibrated) -> Array:
    actions = rule.choose(
        rows.probabilities,
        {k: _scores(rule, Recall.name, k, rows) for k in rule.recall_thresholds_},
        {k: _scores(rule, Precision.name, k, rows) for k in rule.precision_thresholds_},
    )
    if rows.is_blank is not None and rule.may_review:
        actions[rows.is_blank] = len(rows.classes)
    return actions


def _runs_forwards(evidence: Evidence, subject: int) -> bool:
    """Whether the calibrator agrees with the model on which end of the scores is the class's."""
    rows = evidence.fit.rows
    own = class_log_odds(rows.raw, subject)
    return bool((own - own.mean()) @ rows.probabilities[:, subject] > -1e-6 * len(own))


def _recall_threshold(rule: Actions, subject: int, share: float, evidence: Evidence) -> float:
    """Of two classes, a calibrator without features only rescales the model's own ranking."""
    held, classes = evidence.held, evidence.held.rows.classes
    ranks_alike = len(classes) == 2 and not evidence.uses_features
    is_scarce = are_few(held.size(held.labels == subject), 1 - share, rule.confidence)
    if (ranks_alike or is_scarce) and _runs_forwards(evidence, subject):
        rule.on_model_.append((Recall.name, subject))
        scores = evidence.both(lambda part: _scores(rule, Recall.name, subject, part.rows))
        own, sampling = evidence.both(lambda part: part.labels == subject), evidence.sampling
    else:
        scores = _scores(rule, Recall.name, subject, held.rows)
        own, sampling = held.labels == subject, held.sampling
    threshold = highest_for_recall(scores[own], sampling[own], 1 - share, 1 - rule.confidence)
    if threshold == -math.inf:
        _, have = sampling.counts(own, np.zeros(len(own), bool))
        needed = trials_needed(1 - share, rule.confidence)
        in_all = (
            f": {about(2 * needed / have * evidence.labels_in_all)} in all would leave some room"
        )
        warn(
            f"A recall of {percent(share)} for {classes[subject]!r} is out of reach, so every "
            f"row is flagged or reviewed. It takes {needed} independent rows of that class, and "
            f"there are {have:.0f}{in_all if have else ''}. Give more, or lower min_recall."
        )
    return threshold


def _precision_threshold(rule: Actions, subject: int, share: float, evidence: Evidence) -> float:
    held, risk, target = evidence.held, 1 - rule.confidence, 1 - share
    is_fixed = not rule.costs and len(rule.precision_) == 1 and rule.recall_.keys() <= {subject}

    def ranked(part: Labelled) -> Ranked:
        flagged = _choose(rule, part.rows) == subject
        scores = _scores(rule, Precision.name, subject, part.rows)
        doubt = 1 - part.rows.probabilities[flagged, subject] if evidence.uses_features else None
        return Ranked(
            scores[flagged], part.labels[flagged] != subject, part.sampling[flagged], doubt
        )

    is_fixed = is_fixed and _runs_forwards(evidence, subject)
    if is_fixed and are_few(held.size(held.labels == subject), target, rule.confidence):
        rule.on_model_.append((Precision.name, subject))
        scores = evidence.both(lambda part: _scores(rule, Precision.name, subject, part.rows))
        wrong = evidence.both(lambda part: part.labels != subject)
        first = evidence.class_shares[subject] / 4
        answered = evidence.both(lambda part: part.rows.answered)
        sequence: Planned | Unplanned = Unplanned.of(
            Ranked(scores, wrong, evidence.sampling)[answered], risk, first
        )
    else:
        sequence = Planned.of(ranked(evidence.fit), ranked(held), risk)
    if (threshold := sequence.lowest(target).threshold) == math.inf:
        growth = sequence.growth_needed(target)
        remedy = "Lower min_precision: these rows give no sign of how many more would do."
        if growth:
            remedy = (
                f"Lower min_precision, or give {about(growth * evidence.labels_in_all)} in all."
            )
        if rule.costs:
            flagged = np.mean(_choose(rule, held.rows) == subject)
            remedy += f" Only the rows that the costs flag, {flagged:.2%} of all, can test it."
        warn(
            f"A precision of {percent(share)} for {held.rows.classes[subject]!r} is out of reach, "
            f"so no row is flagged as that class. {remedy}"
        )
    return threshold
