"""From a label, however it is written, to the position of its class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError, unknown_name, warn
from ..names import MISSING, NameIndex, class_key, whole_number
from ..numerics import Array
from ..rows import NO_LABEL
from .arrays import as_names

CONFIDENCE_CLASSES = ("wrong", "right")

_VERDICTS = {"0": 0, "n": 0, "f": 0, "incorrect": 0, "1": 1, "y": 1, "t": 1, "correct": 1}
_ROWS_TO_MEET_A_CLASS = 20  # per class


class LabelMatcher:
    """Takes a label as a class's name, or as its position where no name could be meant."""

    def __init__(self, classes: Sequence[str], first_label: int | None = None) -> None:
        self.classes, self._first_label = tuple(classes), first_label
        self.takes_positions = all(whole_number(name) is None for name in classes)
        self._index = NameIndex(classes, class_key)
        self._positions: set[int] = set()

    def position(self, label: str) -> int | None:
        """The class's position, NO_LABEL for a blank, or None if the label fits no class."""
        first, whole = self._first_label, whole_number(label)
        if first is not None and whole is not None:
            return whole - first if 0 <= whole - first < len(self.classes) else None
        named = self._index.find(label) if label else None
        if named is not None:
            self.takes_positions = False
            return None if self._positions else named
        if label.casefold() in MISSING:
            return NO_LABEL
        if self.classes == CONFIDENCE_CLASSES:
            return _VERDICTS.get(class_key(label))
        if self.takes_positions and whole is not None and 0 <= whole < len(self.classes):
            self._positions.add(whole)
            return whole
        return None

    def follows_positions(self, label: str) -> bool:
        """Whether the label is a class's name, where earlier ones were positions."""
        return bool(self._positions) and self._index.find(label) is not None

    def may_count_from_one(self, rows: int) -> bool:
        """Whether this many labels were positions, and yet none was 0."""
        enough = rows >= _ROWS_TO_MEET_A_CLASS * len(self.classes)
        return enough and bool(self._positions) and 0 not in self._positions


def _is_word(classes: Sequence[str], position: int) -> bool:
    return whole_number(classes[position]) is None


def match_labels(values: Any, classes: Sequence[str], rows: int, positions: bool = True) -> Array:
    """Each row's class position, from names or `positions`. None and NaN give NO_LABEL.

    >>> match_labels(["ham", None, "spam"], ["spam", "ham"], rows=3).tolist()
    [1, -1, 0]
    """
    names, which = np.unique(as_names(values, "labels", rows), return_inverse=True)
    matcher, found = LabelMatcher(classes), np.empty(len(names), np.int64)
    matcher.takes_positions &= positions
    for place, name in enumerate(names.tolist()):
        if (position := matcher.position(name)) is None:
            problem = unknown_name("label", name, classes)
            if matcher.follows_positions(name):
                problem = f"{name!r} is a class's name, but other labels are numbers."
            raise InputError(
                f"labels, row {np.argmax(which == place)}: {problem} Give each label as its "
                "class's name, or as None where there is none."
            )
        found[place] = position
        if (
            positions
            and name in ("0", "1")
            and position != int(name)
            and _is_word(classes, position)
        ):
            warn(
                f"The label {name} is read as {classes[position]!r}, and not as a position, which "
                f"would be {classes[int(name)]!r}. To be sure, give the labels by name."
            )
    if matcher.may_count_from_one(rows):
        warn(
            "The labels were read as positions that count from 0, yet none is 0. If they count "
            "from 1, subtract 1."
        )
    return found[which]
