"""Cost-sensitive decisions: each row's cheapest action, within recall, precision and capacity.

The rule `Actions` comes first, and then its promises and how they are certified.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import Any, Self, cast

import numpy as np

from ...core.errors import ConfigError, InputError, captured_warnings, warn
from ...core.estimator import FRACTION, NONE, Estimator, Rule, setting
from ...core.numerics import Array, at_labels, class_log_odds
from .base import Promise, Tally, percent
from .capacity import Queue
from .controller import UpdateInputs, threshold_missing, threshold_taking
from .costs import COSTS, REVIEW, cost_table, find_class, is_about_positive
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

_CLEAR_MAJORITY = 0.7  # a positive class with a larger share of rows is probably a mistake
_RECALL_STEP = 0.01
_ALWAYS = 1e300  # a priority above any other, which unlike infinity has quantiles
_NO_AMOUNTS: Mapping[str, Array] = {}

_SHARES = FRACTION | Rule(
    lambda value: (
        isinstance(value, dict) and bool(value) and all(map(FRACTION.allows, value.values()))
    ),
    "a mapping of classes to such numbers",
)


def _by_class(
    name: str, value: Any, classes: Sequence[str], positive: int | None
) -> dict[int, float]:
    """A setting's target for each class, by position. A bare number is about the positive one."""
    if value is None or isinstance(value, dict):
        return {
            find_class(key, classes, name): float(share) for key, share in (value or {}).items()
        }
    if positive is None:
        raise ConfigError(
            f"{name} must name its class when there are {len(classes)}, as in {name}: "
            f"{{{classes[0]}: {value}}} or --{name.replace('_', '-')} {classes[0]}={value}."
        )
    return {positive: float(value)}


def by_name(classes: Sequence[str], subject: int) -> str:
    """How to ask for costs and recall on a class that is not the positive one."""
    own, other = classes[subject], classes[1 - subject]
    return f"as in --costs {own}:{other}=20,{other}:{own}=1 --min-recall {own}=0.8"


@lru_cache(maxsize=16)
def action_names(classes: tuple[str, ...], own: tuple[str, ...] = ()) -> Array:
    """The name of each action by its number. The array is shared, so it is read-only."""
    names = np.array([*classes, REVIEW, *own], object)
    names.flags.writeable = False
    return names


@dataclass(eq=False, kw_only=True)
class Actions(Estimator):
    """Gives each row a class's number, or K for review, or more for an action of the user's own.

    A row takes its cheapest action, or with no costs its likeliest class. Then:

    1. A row that a class needs for its recall gets that class, or review if that is cheaper or
       another promise also applies.
    2. A row that falls short of its class's threshold for precision gets the next best action.
    3. Under a capacity, a review goes only to the rows where it saves most.

    With precision and no costs, a class takes every row that its precision allows.
    """

    name = "actions"

    costs: Any = setting(
        None,
        COSTS | NONE,
        "What mistakes cost, as `{miss: 20, false_alarm: 1}` or `{TRUE_CLASS: {ACTION: cost}}`, "
        "with an optional `review`. A cost is a number, a column, or a product: `0.3*amount`.",
    )
    min_recall: Any = setting(
        None,
        _SHARES | NONE,
        "Of the positive class's rows, the share to flag or review; or `{CLASS: share}`.",
    )
    min_precision: Any = setting(
        None,
        _SHARES | NONE,
        "Of the rows flagged as the positive class, the share to be right; or `{CLASS: share}`.",
    )
    confidence: float = setting(0.9, FRACTION)
    review_capacity: float | None = setting(
        None, FRACTION | NONE, "The largest share of rows to review.", omit_none=True
    )

    def prepare(self, classes: Sequence[str], positive: int | None, class_shares: Array) -> Self:
        """Match the settings to the classes. No promise holds until its threshold is set."""
        self.check_settings()
        if REVIEW in classes:
            raise ConfigError(f"A class is called {REVIEW!r}, as an action is. Rename the class.")
        is_implied = is_about_positive(self.costs)
        is_implied |= any(map(FRACTION.allows, (self.min_recall, self.min_precision)))
        if is_implied and len(classes) == 2 and positive is None:
            raise ConfigError(
                f"Misses, recall and precision are about the positive class, and neither "
                f"{classes[0]!r} nor {classes[1]!r} is rare. Name one as `positive` (--positive)."
            )
        review = 0 if self.review_capacity else math.inf
        self.matrix_, by_column, own = cost_table(self.costs or {}, classes, positive, review)
        if by_column or own:
            self.by_column_, self.own_actions_ = by_column, own
        if self.review_capacity:
            self.least_priority_ = -math.inf
            """A review needs a higher priority than this."""
        vars(self).pop("_finite_costs", None)
        self.recall_ = _by_class("min_recall", self.min_recall, classes, positive)
        self.precision_ = _by_class("min_precision", self.min_precision, classes, positive)
        self.recall_thresholds_: dict[int, float] = {}
        self.precision_thresholds_: dict[int, float] = {}
        self.on_model_: list[tuple[str, int]] = []
        """The promises whose thresholds are on the model's own log-odds, not the calibrated."""
        if self.costs and len(self.recall_) + len(self.precision_) > 1 and not self.offers_review:
            raise ConfigError(
                "Rows on which two promises disagree go to review, so review needs a cost. "
                "Add `review` to the costs."
            )
        if is_implied and positive is not None and class_shares[positive] > _CLEAR_MAJORITY:
            warn(
                f"The positive class is {classes[positive]!r}, which is "
                f"{class_shares[positive]:.0%} of rows. If misses, recall and precision are about "
                f"{classes[1 - positive]!r}, name it in each, {by_name(classes, 1 - positive)}."
            )
        return self

    @property
    def by_column(self) -> dict[str, Array]:
        """For each column that the costs name, what its amounts multiply, shaped as `matrix_`."""
        return getattr(self, "by_column_", {})

    @property
    def own_actions(self) -> tuple[str, ...]:
        """The actions that are neither a class nor review."""
        return getattr(self, "own_actions_", ())

    @property
    def has_priority(self) -> bool:
        """Whether it ranks rows for review, as it does under a capacity or with amounts."""
        return bool(self.review_capacity or (self.by_column and self.offers_review))

    @property
    def offers_review(self) -> bool:
        """Whether review has a cost, and so is an available action."""
        return bool(np.isfinite(self.matrix_[0, len(self.matrix_)]))

    @property
    def may_review(self) -> bool:
        """Whether any row may be reviewed. Costs that omit review mean that nobody can do it."""
        return self.offers_review or not self.costs

    def out_of_reach(self) -> list[tuple[str, int]]:
        """The promises, with their classes, that are kept only by flagging every row or none."""
        recall = [("recall", k) for k, at in self.recall_thresholds_.items() if at == -np.inf]
        return recall + [
            ("precision", k) for k, at in self.precision_thresholds_.items() if at == np.inf
        ]

    def cost_of(
        self, labels: Array, actions: Any, amounts: Mapping[str, Array] = _NO_AMOUNTS
    ) -> Array:
        """What each row's action cost. For a class that the model lacks, the most that it can."""
        count, shape = len(self.matrix_), (-1, *[1] * (np.ndim(actions) - 1))

        def cost_if(truth: Any) -> Array:
            terms = (
                m[truth, actions] * amounts[c].reshape(shape) for c, m in self.by_column.items()
            )
            return sum(terms, self.matrix_[truth, actions])

        costs = cost_if(np.minimum(labels, count - 1))
        if np.all(labels < count):
            return costs
        return np.where(labels < count, costs, reduce(np.maximum, map(cost_if, range(count))))

    def cheapest(self, probabilities: Array, amounts: Mapping[str, Array] = _NO_AMOUNTS) -> Array:
        """Each row's action by the costs alone, and under a capacity by its rank among these."""
        costs, review = self.expected_costs(probabilities, amounts), len(self.matrix_)
        if self.review_capacity:
            saving = np.delete(costs, review, axis=1).min(axis=1) - costs[:, review]
            least = np.quantile(saving, 1 - self.review_capacity, method="higher")
            costs[saving <= least, review] = np.inf
        return costs.argmin(axis=1)

    def choose(
        self,
        costs: Array,
        probabilities: Array,
        for_recall: Mapping[int, Array],
        for_precision: Mapping[int, Array],
        avoids_review: bool = False,
    ) -> Array:
        """Each row's action, from its expected costs and the scores that the thresholds are on.

        If it `avoids_review`, a row gets one only where the promises allow nothing else.
        """
        review, strict = len(self.matrix_), list(self.precision_)
        if avoids_review or strict:
            costs = costs.copy()
            costs[:, review] += np.inf if avoids_review else 0
        cheapest = costs.argmin(axis=1)
        actions = cheapest.copy()
        if strict and not self.costs:
            actions = np.array(strict)[probabilities[:, strict].argmax(axis=1)]

        needed = {k: for_recall[k] >= at for k, at in self.recall_thresholds_.items()}
        claims = sum(needed.values(), np.zeros(len(actions), int))
        for k, rows in needed.items():
            is_unmet = rows & (actions != k) & (actions != review)
            is_reviewed = (claims > 1) | (k in strict) | (costs[:, review] < costs[:, k])
            actions[is_unmet] = np.where(is_reviewed, review, k)[is_unmet]

        if strict:
            costs[:, strict] = np.inf
            fallback = np.where(np.isinf(costs).all(axis=1), review, costs.argmin(axis=1))
            if not (self.costs or avoids_review) and review > 2:
                fallback[np.isin(cheapest, strict)] = review  # the runner-up is a poor guess
            for k, at in self.precision_thresholds_.items():
                falls_short = (actions == k) & (for_precision[k] < at)
                actions[falls_short] = np.where(claims > 0, review, fallback)[falls_short]
        return actions

    def expected_costs(self, probabilities: Array, amounts: Mapping[str, Array]) -> Array:
        """Each action's expected cost for each row, (n, actions)."""
        matrix, is_unavailable = self._finite_costs
        costs = probabilities @ matrix
        for column, factors in self.by_column.items():
            if column not in amounts:
                raise InputError(
                    f"The costs need each row's {column!r}, and these rows have no such column."
                )
            if (amounts[column] < 0).any() and factors[:, : len(factors)][
                ~np.eye(len(factors), dtype=bool)
            ].any():
                warn(
                    f"Some rows have a negative {column!r}, which reverses the cost of a mistake. "
                    "If the sign only marks a refund or a debit, give the amount without it."
                )
            costs += amounts[column][:, None] * (probabilities @ factors)
        costs[:, is_unavailable] = np.inf
        return costs

    @cached_property
    def _finite_costs(self) -> tuple[Array, Array]:
        """The matrix with zeros for the actions that are not available, and which those are."""
        is_infinite = np.isinf(self.matrix_)  # in a whole column, or not at all
        return np.where(is_infinite, 0, self.matrix_), is_infinite[0]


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
