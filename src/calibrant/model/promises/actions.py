"""Each row's cheapest action under a cost matrix, within any bounds on recall and precision."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...core.errors import ConfigError, unknown_name, warn
from ...core.estimator import FRACTION, NONE, NOT_NEGATIVE, Estimator, Rule, setting
from ...core.names import NameIndex, class_key
from ...core.numerics import Array

REVIEW = "review"

_TWO_CLASSES = {"miss", "false_alarm"}

SHARES = FRACTION | Rule(
    lambda value: (
        isinstance(value, dict) and bool(value) and all(map(FRACTION.allows, value.values()))
    ),
    "a mapping of classes to such numbers",
)
_CLEAR_MAJORITY = 0.7


def _are_costs(value: Any) -> bool:
    if not isinstance(value, dict) or not NOT_NEGATIVE.allows(value.get(REVIEW, 0)):
        return False
    rest = {key: cost for key, cost in value.items() if key != REVIEW}
    if rest.keys() == _TWO_CLASSES:
        return all(map(NOT_NEGATIVE.allows, rest.values()))
    rows = rest.values()
    return bool(value) and all(
        isinstance(r, dict) and all(map(NOT_NEGATIVE.allows, r.values())) for r in rows
    )


COSTS = Rule(
    _are_costs,
    "{miss: 20, false_alarm: 1} for two classes, or {TRUE_CLASS: {ACTION: cost}} for any number, "
    "with an optional cost of `review` and no cost below 0",
)


def find_class(name: Any, classes: Sequence[str], setting: str) -> int:
    """The position of a class that a setting names."""
    if (place := NameIndex(classes, class_key).find(str(name))) is None:
        raise ConfigError(f"{setting}: {unknown_name('class', str(name), classes)}")
    return place


def cost_matrix(costs: Mapping[Any, Any], classes: Sequence[str], positive: int | None) -> Array:
    """The cost of each action (column) for each true class (row). The last action is review.

    A mistake that is not listed costs 1, and review is out of the question unless it is listed.

    >>> cost_matrix({"miss": 20, "false_alarm": 1, "review": 0.4}, ["good", "bad"], positive=1)
    array([[ 0. ,  1. ,  0.4],
           [20. ,  0. ,  0.4]])
    """
    count = len(classes)
    matrix = 1 - np.eye(count, count + 1)
    matrix[:, count] = costs.get(REVIEW, math.inf)
    rest = {key: cost for key, cost in costs.items() if key != REVIEW}
    if rest.keys() == _TWO_CLASSES and not isinstance(rest["miss"], Mapping):
        if positive is None:
            raise ConfigError(
                f"costs: miss and false_alarm suit two classes, and there are {count}. Give each "
                f"mistake's cost as {{TRUE_CLASS: {{ACTION: cost}}}}, or --costs TRUE:ACTION=COST."
            )
        matrix[positive, 1 - positive], matrix[1 - positive, positive] = (
            rest["miss"],
            rest["false_alarm"],
        )
        return matrix
    for truth, row in rest.items():
        for action, cost in row.items():
            column = count if action == REVIEW else find_class(action, classes, "costs")
            matrix[find_class(truth, classes, "costs"), column] = cost
    if len(set(np.isinf(matrix[:, count]))) > 1:
        raise ConfigError(
            "costs: only some classes have a cost of review. Add `review` for the rest."
        )
    return matrix


def expected_costs(probabilities: Array, matrix: Array) -> Array:
    """Each action's expected cost for each row, (n, K + 1)."""
    offered = np.isfinite(matrix).all(axis=0)
    return np.where(offered, probabilities @ np.where(offered, matrix, 0), np.inf)


@dataclass(eq=False, kw_only=True)
class Actions(Estimator):
    """Gives each row a class's number, or K for review.

    A row takes its cheapest action, or with no costs its likeliest class. Then:

    1. A row that a class needs for its recall gets that class, or review if that is cheaper or
       another promise is at stake.
    2. A row that falls short of its class's threshold for precision gets the next best action.

    With precision and no costs, a class takes every row that its precision allows.
    """

    name = "actions"

    costs: Any = setting(
        None,
        COSTS | NONE,
        "What mistakes cost, as `{miss: 20, false_alarm: 1}` or `{TRUE_CLASS: {ACTION: cost}}`, "
        "with an optional `review`.",
    )
    min_recall: Any = setting(
        None,
        SHARES | NONE,
        "Of the positive class's rows, the share to flag or review; or `{CLASS: share}`.",
    )
    min_precision: Any = setting(
        None,
        SHARES | NONE,
        "Of the rows flagged as the positive class, the share to be right; or `{CLASS: share}`.",
    )
    confidence: float = setting(0.9, FRACTION)

    def prepare(self, classes: Sequence[str], positive: int | None, class_shares: Array) -> Self:
        """Match the settings to the classes. No promise holds until its threshold is set."""
        self.check_settings()
        if REVIEW in classes:
            raise ConfigError(f"A class is called {REVIEW!r}, as an action is. Rename the class.")
        is_implied = "miss" in (self.costs or ()) and "miss" not in classes
        is_implied |= any(map(FRACTION.allows, (self.min_recall, self.min_precision)))
        if is_implied and len(classes) == 2 and positive is None:
            raise ConfigError(
                f"Misses, recall and precision are about the positive class, and neither "
                f"{classes[0]!r} nor {classes[1]!r} is rare. Name one as `positive` (--positive)."
            )
        self.matrix_ = cost_matrix(self.costs or {}, classes, positive)
        self.recall_ = _by_class("min_recall", self.min_recall, classes, positive)
        self.precision_ = _by_class("min_precision", self.min_precision, classes, positive)
        self.recall_thresholds_: dict[int, float] = {}
        self.precision_thresholds_: dict[int, float] = {}
        self.on_model_: list[tuple[str, int]] = []
        """The promises whose thresholds are on the model's own log-odds, not the calibrated."""
        if self.costs and len(self.recall_) + len(self.precision_) > 1 and not self.offers_review:
            raise ConfigError(
                "Rows on which two promises disagree go to review, so costs must give its price. "
                "Add `review` to them."
            )
        if is_implied and positive is not None and class_shares[positive] > _CLEAR_MAJORITY:
            warn(
                f"The positive class is {classes[positive]!r}, which is "
                f"{class_shares[positive]:.0%} of rows. If misses, recall and precision are about "
                f"{classes[1 - positive]!r}, name it in each, {by_name(classes, 1 - positive)}."
            )
        return self

    @property
    def offers_review(self) -> bool:
        """Whether the costs put a price on review."""
        return bool(np.isfinite(self.matrix_[0, -1]))

    @property
    def may_review(self) -> bool:
        """Costs with no price for review say that nobody is there to do it."""
        return self.offers_review or not self.costs

    def out_of_reach(self) -> list[tuple[str, int]]:
        """The promises, with their classes, that are kept only by flagging every row or none."""
        recall = [("recall", k) for k, at in self.recall_thresholds_.items() if at == -np.inf]
        return recall + [
            ("precision", k) for k, at in self.precision_thresholds_.items() if at == np.inf
        ]

    def cheapest(self, probabilities: Array) -> Array:
        """Each row's action by the costs alone."""
        return expected_costs(probabilities, self.matrix_).argmin(axis=1)

    def choose(
        self,
        probabilities: Array,
        for_recall: Mapping[int, Array],
        for_precision: Mapping[int, Array],
    ) -> Array:
        """Each row's action, given the scores that each class's thresholds are on."""
        costs, review = expected_costs(probabilities, self.matrix_), len(self.matrix_)
        cheapest = costs.argmin(axis=1)
        actions, strict = cheapest.copy(), list(self.precision_)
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
            if not self.costs and review > 2:  # the runner-up among many classes is a poor guess
                fallback[np.isin(cheapest, strict)] = review
            for k, at in self.precision_thresholds_.items():
                falls_short = (actions == k) & (for_precision[k] < at)
                actions[falls_short] = np.where(claims > 0, review, fallback)[falls_short]
        return actions


def by_name(classes: Sequence[str], subject: int) -> str:
    """How to ask for costs and recall on a class that is not the positive one."""
    own, other = classes[subject], classes[1 - subject]
    return f"as in --costs {own}:{other}=20,{other}:{own}=1 --min-recall {own}=0.8"


def _by_class(
    name: str, value: Any, classes: Sequence[str], positive: int | None
) -> dict[int, float]:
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
