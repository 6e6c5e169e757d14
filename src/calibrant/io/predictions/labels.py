"""Turning the labels in a file into the numbers of their classes."""

import re
from typing import Any

import numpy as np

from ...config.data import DataSettings, option
from ...core.errors import RowError, caution, unknown_name
from ...core.labels import LabelMatcher
from ...core.names import NameIndex, class_key, whole_number
from ...core.numerics import Array
from ..tables.cells import LONGEST_SHOWN, as_strings, shown, to_numpy


def distinct_labels(column: Any, settings: DataSettings) -> tuple[list[str], Array]:
    """The different labels of a column, after `label_map`, and which of them each row has."""
    encoded = as_strings(column).dictionary_encode()
    renamed, index = list(settings.label_map.values()), NameIndex(settings.label_map, class_key)
    labels = [
        label if (position := index.find(label)) is None else renamed[position]
        for label in encoded.dictionary.to_pylist()
    ]
    return labels, to_numpy(encoded.indices)


class LabelReader:
    """Reads a column of labels, and says which setting would mend one that fits no class."""

    def __init__(self, classes: tuple[str, ...], settings: DataSettings) -> None:
        self._classes, self._settings = classes, settings
        self._matcher = LabelMatcher(classes, settings.first_label)
        self._count = 0

    def refuse_positions(self) -> None:
        """Take positions only if `first_label` is set, since the file orders classes otherwise."""
        self._matcher.takes_positions = False

    def read(self, column: Any) -> Array:
        """The class number of each row, or NO_LABEL."""
        labels, which = distinct_labels(column, self._settings)
        numbers = np.empty(len(labels), np.int64)
        for position, label in enumerate(labels):
            number = self._matcher.position(label)
            if number is None:
                raise RowError(int(np.argmax(which == position)), self._explain(label))
            numbers[position] = number
        self._count += len(which)
        return numbers[which]

    def finish(self) -> None:
        """Warn when positions might count from 1, though none was too large."""
        if self._matcher.may_count_from_one(self._count):
            caution(
                "The labels were read as positions that count from 0, yet none is 0. "
                f"Set {option('first_label')} to 1 if they count from 1, or else to 0."
            )

    def _explain(self, label: str) -> str:
        if self._matcher.follows_positions(label):
            return (
                f"{shown(label)} is a class's name, but earlier labels are numbers. Set "
                f"{option('first_label')} if those are the classes' positions."
            )
        parts = re.split(r"\s*[|,;]\s*", label)
        if len(parts) > 1 and all(
            NameIndex(self._classes, class_key).find(p) is not None for p in parts
        ):
            return (
                f"{shown(label)} is several labels, so this is a multi-label file. Calibrate one "
                "label at a time, with its own score and a column of 0 and 1."
            )
        problem = unknown_name("label", label[:LONGEST_SHOWN], self._classes)
        whole, count = whole_number(label), len(self._classes)
        if self._settings.first_label is None and whole is not None and 0 <= whole <= count:
            return (
                f"{problem} If labels are positions in that list, set {option('first_label')}: "
                f"to 1 for labels 1 to {count}, or to 0 for labels 0 to {count - 1}."
            )
        return f"{problem} Rename it with {option('label_map')}, or set {option('classes')}."
