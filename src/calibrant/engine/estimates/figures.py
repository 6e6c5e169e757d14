"""The figures that are estimated. Each is the ratio of two means, over rows and their labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from ...core.errors import counted
from ...core.numerics import Array
from ...core.statistics.intervals import Interval
from ...model.bundle.bundle import Bundle
from ...model.promises.evidence import Calibrated
from ..evaluate.findings import share
from ..evaluate.outcomes import action_numbers

NAMES = ("accuracy", "event_rate", "accepted_error", "recall", "precision", "cost")
Z = 1.959964
"""The standard errors on each side of a 95% interval."""


class Terms(NamedTuple):
    """What each row would add to a figure's two means, for each label that it might have.

    Both are (n, K + 1), where the last column stands for any class that the model lacks.
    """

    numerator: Array
    denominator: Array
    bounds: tuple[float, float] = (0, 1)

    def excess(self, ratio: float) -> Array:
        """Terms whose mean, at the true labels, is 0 if the figure has this value."""
        return self.numerator - np.float32(ratio) * self.denominator


def figures_of(bundle: Bundle, rows: Calibrated) -> Iterator[tuple[str, Terms]]:
    """Each figure that applies to a bundle, for its decisions without the guard."""
    answer, count = bundle.decide(rows, ids=np.zeros(len(rows.raw), str)), len(bundle.classes)
    labels, rule = np.arange(count + 1), bundle.actions
    is_right, accept = answer.label[:, None] == labels, answer.accept[:, None]

    def terms(numerator: Array, denominator: Array | bool = True) -> Terms:
        shape = is_right.shape
        return Terms(np.broadcast_to(numerator, shape), np.broadcast_to(denominator, shape))

    yield "accuracy", terms(is_right)
    yield "accepted_error", terms(accept & ~is_right, accept)
    action = (action_numbers(bundle, answer) if rule else answer.label)[:, None]
    if (subject := subject_of(bundle)) is not None:
        is_event, is_flagged = labels == subject, action == subject
        yield "event_rate", terms(is_event)
        yield "recall", terms(is_event & (is_flagged | (action == count)), is_event)
        yield "precision", terms(is_event & is_flagged, is_flagged)
    if rule and rule.costs:
        costs = rule.cost_of(labels, action, rows.extra)
        yield "cost", terms(costs)._replace(bounds=(min(float(costs.min()), 0), float(costs.max())))


def subject_of(bundle: Bundle) -> int | None:
    """The class whose rate, recall and precision are given: a promise's, or the positive one."""
    if (rule := bundle.actions) and (promised := [*rule.recall_, *rule.precision_]):
        return promised[0]
    is_event = bundle.schema.scores != "confidence"
    return bundle.schema.positive(bundle.class_prior) if is_event else None


class FigureRecord(TypedDict):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


class EstimateRecord(TypedDict):
    """An estimate as JSON. A figure is null if it is withheld, or does not apply."""

    reliable: bool
    reason: str
    rows: int
    labels: int
    positive: str | None
    accuracy: FigureRecord | None
    event_rate: FigureRecord | None
    accepted_error: FigureRecord | None
    recall: FigureRecord | None
    precision: FigureRecord | None
    cost: FigureRecord | None


@dataclass(frozen=True, repr=False, eq=False)
class Estimate(Mapping[str, Any]):
    """A bundle's estimated performance on some rows. Printing it gives a summary.

    It is also a mapping, with the keys of `calibrant estimate --json`. There, each figure has a
    `value` and a 95% interval from `low` to `high`, or is None if it is withheld or does not apply.

    Args:
        rows: How many rows it is about.
        reliable: Whether the figures can be trusted.
        reason: What they rest on, or why they cannot be trusted.
        figures: Those that are given, by name.
        labels: How many labels it used.
        positive: The class whose event rate, recall and precision are given.
        trips_guard: Whether the rows, as a whole, would trip the guard.

    Example:
        >>> import calibrant
        >>> bundle = calibrant.fit(*calibrant.example_scores())
        >>> result = calibrant.estimate(bundle, calibrant.example_scores(seed=1)[0])
        >>> result.reliable, sorted(result["accuracy"])
        (True, ['high', 'low', 'value'])
    """

    rows: int
    reliable: bool
    reason: str
    figures: Mapping[str, Interval] = field(default_factory=dict)
    labels: int = 0
    positive: str | None = None
    trips_guard: bool = False

    def as_data(self) -> EstimateRecord:
        """All of it, as JSON."""
        facts = {key: getattr(self, key) for key in ("reliable", "reason", "rows", "labels")}
        figures = {
            name: dict(zip(("value", "low", "high"), map(float, interval), strict=True))
            for name, interval in self.figures.items()
        }
        record = facts | {"positive": self.positive} | dict.fromkeys(NAMES) | figures
        return cast(EstimateRecord, record)

    def describe(self) -> list[str]:
        """A line for each figure, and what they rest on."""
        if not self.figures:
            return [self.in_brief()]
        labels = counted(self.labels, "label") if self.labels else "no labels"
        kind = "Estimates" if self.reliable else "Unreliable estimates"
        head = f"{kind} for {counted(self.rows, 'row')} from {labels}, with 95% intervals:"
        return [head, *(f"  {text}" for text in self._in_words()), self.reason]

    def in_brief(self) -> str:
        """The same in one line."""
        if not self.figures:
            return f"No estimate of performance can be given. {self.reason}"
        kind = "Estimated" if self.reliable else "Unreliable estimates"
        return f"{kind} without labels: {'; '.join(self._in_words())}. {self.reason}"

    def _in_words(self) -> Iterator[str]:
        for name in filter(self.figures.__contains__, NAMES):
            value, low, high = map("{:.4g}".format if name == "cost" else share, self.figures[name])
            titles = {"event_rate": f"rate of “{self.positive}”", "cost": "cost per row"}
            yield f"{titles.get(name, name.replace('_', ' '))} {value} ({low} to {high})"

    def __getitem__(self, key: str) -> Any:
        return dict(self.as_data())[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.as_data())

    def __len__(self) -> int:
        return len(self.as_data())

    def __repr__(self) -> str:
        return "\n".join(self.describe())
