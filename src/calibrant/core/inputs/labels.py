"""From a label, however it is written, to the position of its class."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ..errors import InputError, RowError, unknown_name, warn
from ..names import MISSING, NameIndex, class_key, whole_number
from ..numerics import Array
from ..rows import NO_LABEL
from .arrays import Origin, as_names

Model = TypeVar("Model")
Result = TypeVar("Result")

CONFIDENCE_CLASSES = ("wrong", "right")

_CORRECTNESS = {"0": 0, "n": 0, "f": 0, "incorrect": 0, "1": 1, "y": 1, "t": 1, "correct": 1}
_ROWS_PER_CLASS = 20  # enough to expect every class among the labels


class LabelMatcher:
    """Takes a label as a class's name, or as its position where it cannot be a name.

    Its advice is for a Python caller. A file and a service override `explain` and `finish`.

    Args:
        classes: The classes, in order.
        first_label: If given, whole numbers are positions that count from it.
        positions: Whether other whole numbers may be positions that count from 0.
        others: Real classes that the model lacks. Their positions follow those of its own.
    """

    def __init__(
        self,
        classes: Sequence[str],
        first_label: int | None = None,
        positions: bool = True,
        others: Sequence[str] = (),
    ) -> None:
        self.classes, self.first_label = tuple(classes), first_label
        self._others = NameIndex(others, class_key) if others else None
        self._allows_positions = positions
        self._names_seen: dict[str, int] = {}
        self._positions_seen: set[int] = set()
        self._count = 0

    @cached_property
    def index(self) -> NameIndex:
        """Finds a class by its name."""
        return NameIndex(self.classes, class_key)

    @cached_property
    def _has_numeric_name(self) -> bool:
        return any(whole_number(name) is not None for name in self.classes)

    def match(self, labels: Sequence[str], which: Array) -> Array:
        """Each row's class position or NO_LABEL, from the distinct labels and each row's index."""
        positions = np.empty(len(labels), np.int64)
        for at, label in enumerate(labels):
            if (position := self.position(label)) is None:
                raise RowError(int(np.argmax(which == at)), self.explain(label))
            positions[at] = position
        self._count += len(which)
        return positions[which]

    def position(self, label: str) -> int | None:
        """The class's position, NO_LABEL for a blank, or None if the label fits no class."""
        own = self._own_position(label)
        if own is None and self._others and (other := self._others.find(label)) is not None:
            return len(self.classes) + other
        return own

    def _own_position(self, label: str) -> int | None:
        first, whole = self.first_label, whole_number(label)
        if first is not None and whole is not None:
            return whole - first if 0 <= whole - first < len(self.classes) else None
        if label and (named := self.index.find(label)) is not None:
            self._names_seen[label] = named
            return None if self._positions_seen else named
        if label.casefold() in MISSING:
            return NO_LABEL
        if self.classes == CONFIDENCE_CLASSES:
            return _CORRECTNESS.get(class_key(label))
        if not self._allows_positions or self._names_seen or self._has_numeric_name:
            return None
        if whole is None or not 0 <= whole < len(self.classes):
            return None
        self._positions_seen.add(whole)
        return whole

    def follows_positions(self, label: str) -> bool:
        """Whether the label is a class's name, though earlier ones were positions."""
        return bool(self._positions_seen) and self.index.find(label) is not None

    @property
    def has_read_positions(self) -> bool:
        """Whether any label was taken for a position, though no setting said that it is one."""
        return bool(self._positions_seen)

    @property
    def may_count_from_one(self) -> bool:
        """Whether many labels were positions, and yet none was 0."""
        enough = self._count >= _ROWS_PER_CLASS * len(self.classes)
        return enough and bool(self._positions_seen) and 0 not in self._positions_seen

    def explain(self, label: str) -> str:
        """Why a label fits no class, and the fix."""
        problem = unknown_name("label", label, self.classes)
        if self.follows_positions(label):
            problem = f"{label!r} is a class's name, but other labels are numbers."
        return (
            f"{problem} Give each label as its class's name, or as None where there is none. If it "
            "is a real class that the model lacks, list it in other_classes=, to count as an error."
        )

    def finish(self) -> None:
        """Warn of labels that were read in one way and could have been meant in another."""
        for label, position in self._names_seen.items() if self._allows_positions else ():
            name = self.classes[position]
            if label in ("0", "1") and position != int(label) and whole_number(name) is None:
                warn(
                    f"The label {label} is read as {name!r}, and not as a position, which would "
                    f"be {self.classes[int(label)]!r}. To be sure, give the labels by name."
                )
        if self.may_count_from_one:
            warn(
                "The labels were read as positions that count from 0, yet none is 0. If they count "
                "from 1, subtract 1."
            )


def renamed(labels: Sequence[str], renames: Mapping[str, str]) -> list[str]:
    """The labels after a `label_map`, whose keys match as class names do.

    >>> renamed(["1.0", "Spam", "ham"], {"1": "ham", "spam": ""})
    ['ham', '', 'ham']
    """
    index, new = NameIndex(renames, class_key), list(renames.values())
    return [label if (at := index.find(label)) is None else new[at] for label in labels]


def match_labels(values: Any, classes: Sequence[str], rows: int, positions: bool = True) -> Array:
    """Each row's class position, from names or `positions`. None and NaN give NO_LABEL.

    >>> match_labels(["ham", None, "spam"], ["spam", "ham"], rows=3).tolist()
    [1, -1, 0]
    """
    labels, which = np.unique(as_names(values, "labels", rows), return_inverse=True)
    matcher = LabelMatcher(classes, positions=positions)
    with Origin("labels").locating():
        found = matcher.match(labels.tolist(), which)
    matcher.finish()
    return found


def valid_readings(
    models: Iterable[Model], read: Callable[[Model], Result]
) -> list[tuple[Model, Result]]:
    """Some labels as each base model reads them. If none can, raise the first one's error."""
    readings, errors = [], []
    for model in models:
        try:
            readings.append((model, read(model)))
        except InputError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    return readings


def require_agreement(readings: Sequence[Array], source: object) -> None:
    """Refuse labels that mean other classes to one base model than to another."""
    for other in readings[1:]:
        differ = other != readings[0]
        for pair in sorted(
            set(zip(readings[0][differ].tolist(), other[differ].tolist(), strict=True))
        ):
            if class_key(pair[0]) != class_key(pair[1]):
                raise InputError(
                    f"{source}: A label means {pair[0]!r} to one live base model, and {pair[1]!r} "
                    "to another. Give each label as its class's name."
                )


def require_owner(classes: tuple[str, ...], live: int, source: object) -> None:
    """Refuse labels that name no base model, if they only say whether one of several was right."""
    if classes == CONFIDENCE_CLASSES and live > 1:
        raise InputError(
            f"{source}: These labels say whether a base model was right, and several are live. "
            "Give the model_version that they are about."
        )
