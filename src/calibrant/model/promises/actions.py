"""Cost-sensitive decisions: each row's cheapest action, within recall, precision and capacity."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any, Self

import numpy as np

from ...core.errors import ConfigError, InputError, warn
from ...core.estimator import FRACTION, NONE, Estimator, Rule, setting
from ...core.numerics import Array
from .costs import COSTS, REVIEW, cost_table, find_class, is_about_positive

_CLEAR_MAJORITY = 0.7  # a positive class with a larger share of rows is probably a mistake
_NO_AMOUNTS: Mapping[str, Array] = {}

SHARES = FRACTION | Rule(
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
        SHARES | NONE,
        "Of the positive class's rows, the share to flag or review; or `{CLASS: share}`.",
    )
    min_precision: Any = setting(
        None,
        SHARES | NONE,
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
