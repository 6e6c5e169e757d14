"""What each action costs when each class is the truth."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import ConfigError, unknown_name
from ..core.estimator import NOT_NEGATIVE, Rule
from ..core.names import NameIndex, class_key
from ..core.numerics import Array

REVIEW = "review"

_TWO_CLASSES = {"miss", "false_alarm"}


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
