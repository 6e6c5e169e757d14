"""The promises of recall, precision and capacity, and how they set the thresholds of `Actions`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from ...core.errors import ConfigError, captured_warnings, warn
from ...core.numerics import Array, at_labels, class_log_odds
from .actions import Actions, action_names
from .base import Promise, Tally, percent
from .capacity import Queue
from .controller import UpdateInputs, threshold_missing, threshold_taking
from .costs import REVIEW
from .evidence import Calibrated, Evidence, Labelled
from .risk_control import (
    MARGIN,
    FixedSequence,
    Planned,
    Ranked,
    Unplanned,
    about,
    advice_on_labels,
    are_few,
    highest_for_recall,
    trials_needed,
)

_RECALL_STEP = 0.01
_ALWAYS = 1e300  # a priority above any other, which unlike infinity has quantiles


@dataclass(frozen=True)
class ActionPromise(Promise):
    """A promise about one class, its `subject`, which constrains the rule behind `action`."""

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
        is_asked = rule.costs or rule.min_recall or rule.min_precision or rule.review_capacity
        return rule if is_asked else None

    @classmethod
    def terms(cls, rule: Actions) -> dict[str, Any]:
        """With no capacity, they are as they were stored for earlier releases' bundles."""
        asked = super().terms(rule)
        return {key: value for key, value in asked.items() if value or key != "review_capacity"}

    @classmethod
    def certify(cls, rule: Actions, evidence: Evidence) -> None:
        """Recall comes first, so that precision is tested on the rows that stay flagged."""
        rule.prepare(evidence.held.rows.classes, evidence.positive, evidence.class_shares)
        _set_thresholds(rule, evidence)
        if rule.review_capacity and _forced_share(rule, evidence) > rule.review_capacity:
            _lower_recall_to_fit(rule, evidence)

    @classmethod
    def decide(cls, rule: Actions, rows: Calibrated, limit: float | None = None) -> Array:
        return cls.outputs(rule, rows)[cls.output]

    @classmethod
    def outputs(
        cls, rule: Actions, rows: Calibrated, limit: float | None = None
    ) -> dict[str, Array]:
        rule.check_fitted()
        actions, queue = _choose(rule, rows)
        names = action_names(tuple(rows.classes), rule.own_actions)[actions]
        return {cls.output: names} | ({"priority": queue.priority} if queue else {})

    @classmethod
    def steer(cls, rule: Actions, inputs: UpdateInputs) -> None:
        """A promise that the fit could not reach is left alone until a refit."""
        rows, weights = inputs.recent, inputs.weights
        for promise in cls.made_by(rule, rows.classes):
            subject = promise.column
            if isinstance(promise, ReviewShare):
                ranks = _ranks_for_review(rule, rows)
                rule.least_priority_ = _least_priority(
                    threshold_missing(ranks, weights, promise.limit)
                )
                continue
            if promise.title not in inputs.expected_rates and promise.is_out_of_reach(rule):
                continue
            rule.on_model_ = [one for one in rule.on_model_ if one != (promise.name, subject)]
            scores, chance = class_log_odds(rows.logits, subject), rows.probabilities[:, subject]
            target = promise.target(inputs)
            if promise.chooses_rows:
                rule.precision_thresholds_[subject] = -math.inf
                flagged = weights * (_choose(rule, rows)[0] == subject)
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
        if rule.review_capacity:
            yield ReviewShare(rule.review_capacity, confidence=rule.confidence)

    def is_out_of_reach(self, rule: Actions) -> bool:
        return (self.name, self.column) in rule.out_of_reach()

    @property
    def key(self) -> tuple[object, ...]:
        return *super().key, self.subject

    def figure(self, rate: float) -> float:
        return 1 - rate


@dataclass(frozen=True)
class Recall(ActionPromise):
    """Few of a class's rows are neither flagged nor reviewed. Flagging fewer is more efficient."""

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
        share = f"{price:.1%} of all rows are flagged as “{self.subject}” or reviewed"
        if rate is None:
            return f"{share}, and no row of that class is here to test its recall"
        return f"recall is {1 - rate:.1%} (target {percent(1 - self.limit)}), and {share}"


@dataclass(frozen=True)
class Precision(ActionPromise):
    """Few of the rows flagged as a class are of another. Flagging more is more efficient."""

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


@dataclass(frozen=True)
class ReviewShare(ActionPromise):
    """Few rows are sent to review. Under drift, a `ReviewBudget` holds them to the same share."""

    name = "review_share"
    price_name = "reviewed"
    needs_labels = False

    def figure(self, rate: float) -> float:
        return rate

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        return Tally(np.ones(len(decided), bool), decided == REVIEW, decided == REVIEW)

    def statement(self) -> str:
        return f"at most {percent(self.limit)} of rows are reviewed"

    def finding(self, rate: float | None, price: float) -> str:
        return f"{price:.1%} of rows qualify for review (capacity {percent(self.limit)})"


def _scores(rule: Actions, promise: str, subject: int, rows: Calibrated) -> Array:
    return class_log_odds(
        rows.raw if (promise, subject) in rule.on_model_ else rows.logits, subject
    )


def _choose(rule: Actions, rows: Calibrated) -> tuple[Array, Queue | None]:
    """Each row's action by its number, and its place in the queue if the rule ranks rows."""
    costs, review = rule.expected_costs(rows.probabilities, rows.extra), len(rows.classes)
    given = (
        costs,
        rows.probabilities,
        {k: _scores(rule, Recall.name, k, rows) for k in rule.recall_thresholds_},
        {k: _scores(rule, Precision.name, k, rows) for k in rule.precision_thresholds_},
    )
    actions = rule.choose(*given)
    if rule.has_priority:
        otherwise = rule.choose(*given, avoids_review=True)
        automatic = np.delete(costs, review, axis=1).min(axis=1)
        priority = np.where(otherwise == review, automatic, at_labels(costs, otherwise))
        priority -= costs[:, review]
        is_too_low = priority <= getattr(rule, "least_priority_", -math.inf)
        actions = np.where((actions == review) & is_too_low, otherwise, actions)
    if rows.is_blank is not None and rule.may_review:
        actions[rows.is_blank] = review
    if not rule.has_priority:
        return actions, None
    if rows.is_blank is not None:  # with no answer, any other action would be a guess
        otherwise[
            rows.is_blank if rows.is_withheld is None else rows.is_blank & ~rows.is_withheld
        ] = review
    queue = Queue(actions == review, otherwise == review, priority)
    if rows.is_denied is not None:
        actions = np.where(rows.is_denied, otherwise, actions)
    return actions, queue


def queue_of(rule: Actions, rows: Calibrated) -> Queue:
    """Which rows ask for a review, under a rule that has a capacity."""
    return cast(Queue, _choose(rule, rows)[1])


def _set_thresholds(rule: Actions, evidence: Evidence) -> None:
    """The capacity's is set again last, since precision may force some more reviews."""
    rule.on_model_, rule.precision_thresholds_ = [], {}
    for subject, share in rule.recall_.items():
        rule.recall_thresholds_[subject] = _recall_threshold(rule, subject, share, evidence)
    _set_least_priority(rule, evidence)
    if rule.precision_:
        rule.precision_thresholds_ = {
            subject: _precision_threshold(rule, subject, share, evidence)
            for subject, share in rule.precision_.items()
        }
        _set_least_priority(rule, evidence)


def _ranks_for_review(rule: Actions, rows: Calibrated) -> Array:
    """The priority of each row that asks for a review. One that must have it ranks above all."""
    rule.least_priority_ = -math.inf
    asks, is_forced, priority = queue_of(rule, rows)
    return np.where(asks, np.where(is_forced, _ALWAYS, priority), -_ALWAYS)


def _least_priority(rank: float) -> float:
    """A little above a rank, so that rounding cannot let in the rows that tie with it."""
    return rank + MARGIN * max(abs(rank), 1)


def _set_least_priority(rule: Actions, evidence: Evidence) -> None:
    """A quantile with a binomial bound. It needs no labels, so the fit rows count too."""
    if rule.review_capacity:
        ranks = evidence.both(lambda part: _ranks_for_review(rule, part.rows))
        limits = rule.review_capacity, 1 - rule.confidence
        rule.least_priority_ = _least_priority(
            -highest_for_recall(-ranks, evidence.sampling, *limits)
        )


def _forced_share(rule: Actions, evidence: Evidence) -> float:
    queues = [queue_of(rule, part.rows) for part in (evidence.fit, evidence.held)]
    return evidence.sampling.mean(np.concatenate([q.is_asking & q.is_forced for q in queues]))


def _lower_recall_to_fit(rule: Actions, evidence: Evidence) -> None:
    """Reviewers cannot do more than their capacity, so it is the recall that gives way."""
    capacity, needed = rule.review_capacity or 0, _forced_share(rule, evidence)
    blank = evidence.sampling.mean(evidence.both(lambda part: ~part.rows.answered))
    if blank > capacity:
        raise ConfigError(
            f"{blank:.1%} of rows have no answer, and so need a review, and the capacity is "
            f"{percent(capacity)}. Raise review_capacity."
        )
    with captured_warnings():  # the first attempt has raised them
        while (
            _forced_share(rule, evidence) > capacity
            and min(rule.recall_.values(), default=0) > _RECALL_STEP
        ):
            rule.recall_ = {k: round(share - _RECALL_STEP, 6) for k, share in rule.recall_.items()}
            _set_thresholds(rule, evidence)
    conflict = (
        f"The targets of recall and precision need {needed:.1%} of rows reviewed, and the capacity "
        f"is {percent(capacity)}."
    )
    if _forced_share(rule, evidence) > capacity:
        raise ConfigError(f"{conflict} Raise review_capacity, or drop one of those targets.")
    classes = evidence.held.rows.classes
    had = ", ".join(f"{percent(share)} for {classes[k]!r}" for k, share in rule.recall_.items())
    warn(
        f"{conflict} Within it, the recall that can be had is {had}, and only that is promised. "
        "Raise review_capacity, or lower min_recall or min_precision."
    )


def _ranks_like_model(evidence: Evidence, subject: int) -> bool:
    """Whether the calibrator agrees with the model on which end of the scores is the class's."""
    rows = evidence.fit.rows
    own = class_log_odds(rows.raw, subject)
    return bool((own - own.mean()) @ rows.probabilities[:, subject] > -1e-6 * len(own))


def _recall_threshold(rule: Actions, subject: int, share: float, evidence: Evidence) -> float:
    """An order statistic of the class's scores (Tong et al. 2018).

    The model's own scores let the fit rows count too. They are used when labels are few, and with
    two classes, where a calibrator without features leaves the ranking unchanged.
    """
    held, classes = evidence.held, evidence.held.rows.classes
    ranks_alike = len(classes) == 2 and not evidence.uses_features
    is_scarce = are_few(held.size(held.labels == subject), 1 - share, rule.confidence)
    if (ranks_alike or is_scarce) and _ranks_like_model(evidence, subject):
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
        in_all = ""
        if have:
            labels = about(2 * needed / have * evidence.labels_in_all)
            in_all = f": {labels} in all would leave some room"
        warn(
            f"A recall of {percent(share)} for {classes[subject]!r} is out of reach, so every "
            f"row is flagged or reviewed. It takes {needed} independent rows of that class, and "
            f"there are {have:.0f}{in_all}. Give more, or lower min_recall."
        )
    return threshold


def _precision_threshold(rule: Actions, subject: int, share: float, evidence: Evidence) -> float:
    """Learn then Test. With few labels and no other rule to interfere, on the model's scores."""
    held, risk, target = evidence.held, 1 - rule.confidence, 1 - share
    is_fixed = not rule.costs and len(rule.precision_) == 1 and rule.recall_.keys() <= {subject}

    def ranked(part: Labelled) -> Ranked:
        flagged = _choose(rule, part.rows)[0] == subject
        scores = _scores(rule, Precision.name, subject, part.rows)
        predicted = 1 - part.rows.probabilities[:, subject] if evidence.uses_features else None
        return Ranked(scores, part.labels != subject, part.sampling, predicted)[flagged]

    is_fixed = is_fixed and _ranks_like_model(evidence, subject)
    if is_fixed and are_few(held.size(held.labels == subject), target, rule.confidence):
        rule.on_model_.append((Precision.name, subject))
        scores = evidence.both(lambda part: _scores(rule, Precision.name, subject, part.rows))
        wrong = evidence.both(lambda part: part.labels != subject)
        first = evidence.class_shares[subject] / 4
        answered = evidence.both(lambda part: part.rows.answered)
        sequence: FixedSequence = Unplanned.of(
            Ranked(scores, wrong, evidence.sampling)[answered], risk, first
        )
    else:
        sequence = Planned.of(ranked(evidence.fit), ranked(held), risk)
    if (threshold := sequence.lowest(target).threshold) == math.inf:
        growth = sequence.growth_needed(target)
        remedy = advice_on_labels("Lower min_precision", growth and growth * evidence.labels_in_all)
        if rule.costs:
            flagged = np.mean(_choose(rule, held.rows)[0] == subject)
            remedy += f" Only the rows that the costs flag, {flagged:.2%} of all, can test it."
        warn(
            f"A precision of {percent(share)} for {held.rows.classes[subject]!r} is out of reach, "
            f"so no row is flagged as that class. {remedy}"
        )
    return threshold
