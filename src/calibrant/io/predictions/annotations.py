"""What a table says about each example besides its scores: id, label, weight, group and time."""

from typing import Any

import numpy as np

from ...config.data import DataSettings
from ...core.errors import InputError
from ...core.hashing import hash_text
from ...core.labels import CONFIDENCE_CLASSES, NO_LABEL
from ...core.numerics import Array
from ..tables.cells import shown
from ..tables.table import Batch, Table
from ..tables.times import TimeReader
from .labels import LabelReader

LONGEST_NAME = 1_000

_GROWTH_BETWEEN_CHECKS = 4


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
