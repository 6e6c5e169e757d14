"""What each action costs for each true class: a number, a column, or their product."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import ConfigError, nearest_name, unknown_name
from ...core.estimator import Rule
from ...core.names import NameIndex, class_key
from ...core.numerics import Array

REVIEW = "review"

_TWO_CLASSES = ("miss", "false_alarm")


class Cost(NamedTuple):
    """A factor, which multiplies a row's value in a column if there is one."""

    factor: float
    column: str | None = None


def parse_cost(value: Any) -> Cost | None:
    """None if it is no cost. Nothing is evaluated.

    >>> [parse_cost(one) for one in (-2, "0.3 * amount", "-fee", "a*b")]
    [Cost(factor=-2.0, column=None), Cost(factor=0.3, column='amount'), Cost(factor=-1.0, \
column='fee'), None]
    """
    if isinstance(value, bool) or not isinstance(value, str | Real):
        return None
    factor, columns = 1.0, list[str]()
    for part in map(str.strip, str(value).split("*")):
        try:
            factor *= float(part)
        except ValueError:
            factor *= -1 if part.startswith("-") else 1
            columns.append(part.removeprefix("-").strip())
    is_valid = math.isfinite(factor) and len(columns) < 2 and all(columns)
    return Cost(factor, *columns) if is_valid else None


def _entries(costs: Mapping[Any, Any]) -> Iterator[Any]:
    for value in costs.values():
        yield from value.values() if isinstance(value, dict) else [value]


def _are_costs(value: Any) -> bool:
    if not (isinstance(value, dict) and value):
        return False
    bare = {key for key, cost in value.items() if not isinstance(cost, dict)} - {REVIEW}
    return bare in (set(), set(_TWO_CLASSES)) and all(map(parse_cost, _entries(value)))


COSTS = Rule(
    _are_costs,
    "{miss: 20, false_alarm: 1} for two classes, or {TRUE_CLASS: {ACTION: cost}} for any number, "
    "with an optional cost of `review`, where a cost is a number, a column, or a number times "
    "a column, such as 0.3*amount",
)


def columns_in(costs: Mapping[Any, Any] | None) -> list[str]:
    """The columns that some costs name."""
    parsed = filter(None, map(parse_cost, _entries(costs or {})))
    return list(dict.fromkeys(cost.column for cost in parsed if cost.column))


def is_about_positive(costs: Mapping[Any, Any] | None) -> bool:
    """Whether they have a `miss` and a `false_alarm`."""
    return not isinstance((costs or {}).get("miss", {}), dict)


class CostTable(NamedTuple):
    """The cost of each action (column) for each true class (row)."""

    fixed: Array
    """The actions are the classes, then review, and then the user's own. Review may be infinite."""
    by_column: dict[str, Array]
    """What each of a row's amounts is multiplied by, and added to that."""
    own_actions: tuple[str, ...]


def cost_table(
    costs: Mapping[Any, Any], classes: Sequence[str], positive: int | None, review: float = math.inf
) -> CostTable:
    """A mistake that is not listed costs 1, and a review costs `review`.

    >>> cost_table({"miss": 20, "false_alarm": 1, "review": 0.4}, ["good", "bad"], 1).fixed
    array([[ 0. ,  1. ,  0.4],
           [20. ,  0. ,  0.4]])
    """
    count, index = len(classes), NameIndex(classes, class_key)
    listed = {(truth, count): costs[REVIEW] for truth in range(count) if REVIEW in costs}
    if is_about_positive(costs):
        if positive is None:
            raise ConfigError(
                f"costs: miss and false_alarm suit two classes, and there are {count}. Give each "
                f"mistake's cost as {{TRUE_CLASS: {{ACTION: cost}}}}, or --costs TRUE:ACTION=COST."
            )
        listed[positive, 1 - positive] = costs["miss"]
        listed[1 - positive, positive] = costs["false_alarm"]
    beyond = {REVIEW: count}
    for truth, row in costs.items():
        for action, cost in row.items() if isinstance(row, dict) else ():
            if (place := index.find(str(action))) is None:
                place = beyond.setdefault(str(action), count + len(beyond))
            listed[find_class(truth, classes, "costs"), place] = cost
    _require_every_class(listed, beyond, classes)
    if len(beyond) > 1 and not any(truth != place < count for truth, place in listed):
        raise ConfigError(
            f"costs: each class is an action too, beside {tuple(beyond)[1]!r}, and no mistake of "
            "that kind has a cost. Name an action by the class that it treats a row as: approving "
            "a fraud is {fraud: {good: 50}}. Keep your own names for any further actions."
        )

    fixed = 1 - np.eye(count, count + len(beyond))
    fixed[:, count] = review
    by_column = {name: np.zeros_like(fixed) for name in columns_in(costs)}
    for cell, value in listed.items():
        factor, column = parse_cost(value) or Cost(0)
        fixed[cell] = 0
        (by_column[column] if column else fixed)[cell] = factor
    return CostTable(fixed, by_column, tuple(beyond)[1:])


def _require_every_class(
    listed: Mapping[tuple[int, int], Any], actions: Mapping[str, int], classes: Sequence[str]
) -> None:
    """An action that is no class has no default cost, so a misspelt class cannot become one."""
    for name, place in actions.items():
        absent = [one for truth, one in enumerate(classes) if (truth, place) not in listed]
        if name == REVIEW and 0 < len(absent) < len(classes):
            raise ConfigError(
                "costs: only some classes have a cost of review. Add `review` for the rest."
            )
        if absent and name != REVIEW:
            raise ConfigError(
                f"costs: Unknown class {name!r}.{nearest_name(name, classes)} If it is an action "
                f"of your own, give its cost for every true class, {absent[0]!r} too."
            )


def find_class(name: Any, classes: Sequence[str], setting: str) -> int:
    """The position of a class that a setting names."""
    if (place := NameIndex(classes, class_key).find(str(name))) is None:
        raise ConfigError(f"{setting}: {unknown_name('class', str(name), classes)}")
    return place
