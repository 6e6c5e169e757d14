"""What a table says about each example besides its scores: id, label, weight, group and time."""

import re
from typing import Any

import numpy as np

from ....core.errors import InputError, RowError, unknown_name, warn
from ....core.hashing import hash_text
from ....core.inputs.labels import CONFIDENCE_CLASSES, LabelMatcher
from ....core.names import NameIndex, class_key, whole_number
from ....core.numerics import Array
from ....core.rows import NO_LABEL
from ....engine.config.data import DataSettings, option
from ..cells import LONGEST_SHOWN, as_strings, shown, to_numpy
from ..tables.batch import Batch
from ..tables.table import Table
from ..tables.times import TimeReader

LONGEST_NAME = 1_000

_GROWTH_BETWEEN_CHECKS = 4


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
            warn(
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


def label_column(table: Table, settings: DataSettings, confidence: bool = False) -> str | None:
    """The column of labels, or of right-or-wrong flags for a confidence, if there is one."""
    if settings.ignore_labels:
        return None
    if settings.label:
        return table.require(settings.label, "label")
    return (confidence and table.find("correct")) or table.find("label") or table.find("labels")


def usual_id(table: Table) -> str | None:
    """The column of ids, if it has a usual name. In tidymodels' resamples, `id` is the fold."""
    is_resampled = (table.find(".config") or table.find(".pred_class")) and table.find(".row")
    return is_resampled or table.find("id") or table.find("ids")


class Annotator:
    """Reads every batch of a table in turn, and then checks the whole with `finish`."""

    def __init__(self, table: Table, settings: DataSettings, classes: tuple[str, ...]) -> None:
        def named(setting: str) -> str | None:
            name = getattr(settings, setting)
            return table.require(name, setting) if name else None

        self._table = table
        self.id = named("id") or usual_id(table)
        self.label = label_column(table, settings, classes == CONFIDENCE_CLASSES)
        self.label_reader = LabelReader(classes, settings)
        self._weight, self._group, time = named("weight"), named("group"), named("time")
        self._times = TimeReader(table, time, settings) if time else None
        self._segments = {name: table.require(name, "segments") for name in settings.segments}
        self._hashes: list[Array] = []
        self._checked = 0
        used = (self.id, self.label, self._weight, self._group, time, *self._segments.values())
        self.columns = [name for name in dict.fromkeys(used) if name]
        """The table's columns that a batch must have."""

    def read(self, batch: Batch) -> dict[str, Any]:
        """The keyword arguments of `Rows`, all but the schema, logits and features."""
        return {
            "ids": self._read_ids(batch),
            "labels": (
                batch.convert(self.label, self.label_reader.read)
                if self.label
                else np.full(len(batch), NO_LABEL, np.int64)
            ),
            "weights": _weights(batch, self._weight) if self._weight else None,
            "groups": _filled_names(batch, self._group) if self._group else None,
            "times": self._times.read(batch) if self._times else None,
            "segments": {name: _names(batch, column) for name, column in self._segments.items()},
        }

    def finish(self) -> None:
        """Refuse an id that came twice."""
        self.label_reader.finish()
        self._check_ids()

    def _check_ids(self) -> None:
        """Only a hash of each is kept, so one that is repeated is looked up again."""
        if not (self.id and self._hashes):
            return
        self._hashes = [hashes := np.concatenate(self._hashes)]
        hashes.sort()
        self._checked = len(hashes)
        if len(repeated := hashes[1:][hashes[1:] == hashes[:-1]]):
            self._refuse_repeat(self.id, np.unique(repeated))

    def _read_ids(self, batch: Batch) -> Array:
        if not self.id:
            end = batch.start + len(batch)
            return np.arange(batch.start, end).astype(f"U{len(str(end))}")
        ids = _filled_names(batch, self.id)
        self._hashes.append(hash_text(ids))
        if batch.start + len(batch) > _GROWTH_BETWEEN_CHECKS * self._checked:
            self._check_ids()
        return ids

    def _refuse_repeat(self, column: str, hashes: Array) -> None:
        first_rows: dict[str, int] = {}
        for batch in self._table.batches([column]):
            ids = batch.text(column)
            for index in np.flatnonzero(np.isin(hash_text(ids), hashes)).tolist():
                first = first_rows.setdefault(ids[index], batch.start + index)
                if first != batch.start + index:
                    raise InputError(
                        f"{batch.where(index, column)}: the id {shown(ids[index])} is already "
                        f"at {self._where(first, column)}. Give each row its own id."
                    )

    def _where(self, row: int, column: str) -> str:
        batches = self._table.batches([column])
        batch = next(batch for batch in batches if row < batch.start + len(batch))
        return batch.where(row - batch.start)


def _names(batch: Batch, column: str) -> Array:
    names = batch.text(column)
    if names.dtype == object:
        too_long = np.array([len(name) > LONGEST_NAME for name in names])
        batch.refuse(too_long, [column], f"the value is over {LONGEST_NAME:,} characters long.")
    return names.astype(np.str_, copy=False)


def _filled_names(batch: Batch, column: str) -> Array:
    names = _names(batch, column)
    batch.refuse(names == "", [column], "the value is missing.")
    return names


def _weights(batch: Batch, column: str) -> Array:
    weights = batch.numbers(column)
    bad = np.isinf(weights) | (weights < 0)
    batch.refuse(bad, [column], "a weight must be finite and not negative.")
    return weights
