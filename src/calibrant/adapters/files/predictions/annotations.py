"""A file's batches as a source of rows: ids, labels, weights and other per-row columns."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from ....core.errors import InputError, unknown_name, warn
from ....core.inputs.arrays import Origin
from ....core.inputs.features import is_mostly_text
from ....core.inputs.labels import CONFIDENCE_CLASSES, LabelMatcher, renamed
from ....core.inputs.multilabel import SEPARATOR, SET_TASK, MultilabelMatcher
from ....core.inputs.reader import Column, RowReader, Source
from ....core.names import whole_number
from ....core.numerics import Array
from ....core.rows import FALLBACK
from ....engine.config.data import DataSettings, option
from ..cells import LONGEST_SHOWN, as_strings, shown, to_numpy
from ..tables.batch import Batch
from ..tables.table import Table
from ..tables.times import TimeReader

_LONGEST_NAME = 1_000


class FileOrigin(Origin):
    """Locates errors in some columns of a batch, and advises in terms of the `data` settings."""

    kind_advice = f"Check {option('score_kind')}."
    range_advice = f"Write a percentage as 85%, or check {option('score_kind')}."
    answers_advice = f"set {option('score_kind')} to answers"

    def __init__(self, table: Table, batch: Batch, columns: Sequence[str]) -> None:
        super().__init__(str(table.path))
        self._batch, self._columns = batch, columns

    def where(self, row: int) -> str:
        return self._batch.where(row, self._columns[0] if len(self._columns) == 1 else None)

    def refuse(self, bad: Array, values: Array, problem: str) -> None:
        self._batch.refuse(bad, self._columns, problem)


class Annotator:
    """Finds a table's per-row columns, and offers each batch of them to a `RowReader`.

    Args:
        table: The table.
        settings: Which columns hold what.
        classes: The classes, in order.
        positions: Whether labels may be class positions even without `first_label`.
        extra: The names of the columns to read into `Rows.extra`.
        keyed: Whether rows without ids get keys from their contents.
    """

    def __init__(
        self,
        table: Table,
        settings: DataSettings,
        classes: tuple[str, ...],
        *,
        positions: bool = True,
        extra: Sequence[str] = (),
        keyed: bool = False,
    ) -> None:
        def named(setting: str) -> str | None:
            name = getattr(settings, setting)
            return table.require(name, setting) if name else None

        self.table, self.settings = table, settings
        self.id = named("id") or usual_id(table)
        self.label = label_column(table, settings, classes == CONFIDENCE_CLASSES)
        fields = {"ids": self.id, "labels": self.label, "weights": named("weight")}
        fields |= {"groups": named("group"), "times": named("time"), FALLBACK: named("fallback")}
        self._fields = {field: column for field, column in fields.items() if column}
        self._segments = {name: table.require(name, "segments") for name in settings.segments}
        self._extra = {
            name: _extra_column(table, name) for name in [*extra, *settings.cost_columns]
        }
        self.taken = [*self._fields.values(), *self._segments.values()]
        """The columns that a pattern of features skips. An extra column may also be a feature."""
        self.columns = list(dict.fromkeys([*self.taken, *self._extra.values()]))
        """The columns that a batch must have."""
        matcher: LabelMatcher = LabelReader(classes, settings, positions)
        if settings.is_multilabel:
            matcher = _MultilabelReader(
                classes, settings.first_label, positions, settings.label_map
            )
        self.reader = RowReader(matcher, extra, keyed, settings.cost_columns)

    @cached_property
    def times(self) -> TimeReader:
        """One for the whole file, whose dates all have one format."""
        return TimeReader(self.table, self._fields["times"], self.settings)

    def source(self, batch: Batch) -> Source:
        """A batch, as the reader takes it."""
        column = partial(_FileColumn, self, batch)
        return Source(
            len(batch),
            {field: column(name) for field, name in self._fields.items()},
            {segment: column(name) for segment, name in self._segments.items()},
            lambda name: column(self._extra[name]),
        )

    def read(self, batch: Batch) -> dict[str, Any]:
        """The keyword arguments of `Rows`, for a caller that has yet to compute the outputs."""
        return self.reader.annotations(self.source(batch))

    def finish(self) -> None:
        """Make the checks that span batches."""
        self.reader.finish(f"{self.table.path}: ")


class _FileColumn(FileOrigin, Column):
    def __init__(self, file: Annotator, batch: Batch, column: str) -> None:
        super().__init__(file.table, batch, [column])
        self._file, self._column = file, column

    def text(self) -> Array:
        texts = self._batch.text(self._column)
        if texts.dtype == object:
            too_long = np.array([len(text) > _LONGEST_NAME for text in texts])
            self.refuse(too_long, texts, f"the value is over {_LONGEST_NAME:,} characters long.")
        return texts.astype(np.str_, copy=False)

    def numbers(self) -> Array:
        return self._batch.numbers(self._column, missing_ok=True)

    def times(self) -> Array:
        return self._file.times.read(self._batch)

    def holds_text(self) -> bool:
        return holds_categories(self._batch, self._column)

    def labels(self) -> tuple[list[str], Array]:
        return distinct_labels(self._batch.column(self._column), self._file.settings)

    def cells(self) -> Any:
        column = self._batch.column(self._column)
        if pa.types.is_struct(column.type):
            fields = zip(column.type, column.flatten(), strict=True)
            return {field.name: as_strings(values).to_pylist() for field, values in fields}
        if pa.types.is_fixed_size_list(column.type) and not column.null_count:
            with suppress(InputError):  # which is a matrix, unless the lists are of names
                return self._batch.matrix([self._column], missing_ok=True)
        if pa.types.is_nested(column.type):
            return [
                dict(c) if c and pa.types.is_map(column.type) else c for c in column.to_pylist()
            ]
        return as_strings(column).to_pylist()

    def from_start(self) -> Iterator[Column]:
        batches = self._file.table.batches([self._column])
        return (_FileColumn(self._file, batch, self._column) for batch in batches)


class LabelReader(LabelMatcher):
    """Matches a file's labels, and names the setting that would fix one that fits no class."""

    def __init__(
        self, classes: tuple[str, ...], settings: DataSettings, positions: bool = True
    ) -> None:
        super().__init__(classes, settings.first_label, positions, settings.other_classes)
        self._settings = settings

    def read(self, column: Any) -> Array:
        """The class position of each cell of an Arrow column, or NO_LABEL."""
        return self.match(*distinct_labels(column, self._settings))

    def explain(self, label: str) -> str:
        if self.follows_positions(label):
            return (
                f"{shown(label)} is a class's name, but earlier labels are numbers. Set "
                f"{option('first_label')} if those are the classes' positions."
            )
        parts = SEPARATOR.split(label)
        if label.startswith("{") or (len(parts) > 1 and None not in map(self.index.find, parts)):
            return f"{shown(label)} is several labels. {SET_TASK}"
        problem = unknown_name("label", label[:LONGEST_SHOWN], self.classes)
        whole, count = whole_number(label), len(self.classes)
        if_real = (
            f"If it is a real class that the model lacks, list it in {option('other_classes')}."
        )
        if self.first_label is None and whole is not None and 0 <= whole <= count:
            return (
                f"{problem} If labels are positions in that list, set {option('first_label')}: "
                f"to 1 for labels 1 to {count}, or to 0 for labels 0 to {count - 1}. {if_real}"
            )
        return (
            f"{problem} Rename it with {option('label_map')}, or set {option('classes')}. {if_real}"
        )

    def finish(self) -> None:
        if self.may_count_from_one:
            warn(
                "The labels were read as positions that count from 0, yet none is 0. "
                f"Set {option('first_label')} to 1 if they count from 1, or else to 0."
            )


class _MultilabelReader(MultilabelMatcher):
    name_advice = (
        f"Check {option('label')} and {option('classes')}. To drop a label that the model lacks, "
        f"rename it to a blank with {option('label_map')}."
    )
    blank_advice = f"write [] in its place, or rename it to that with {option('label_map')}: '=[]'"


def distinct_labels(column: Any, settings: DataSettings) -> tuple[list[str], Array]:
    """The distinct labels of an Arrow column, after `label_map`, and each row's index in them."""
    encoded = as_strings(column).dictionary_encode()
    return renamed(encoded.dictionary.to_pylist(), settings.label_map), to_numpy(encoded.indices)


def holds_categories(batch: Batch, column: str) -> bool:
    """Whether a column's type is categorical, or most of its values are not numbers."""
    if hasattr(batch.column(column), "dictionary"):  # Parquet's categorical type
        return True
    try:
        batch.numbers(column, missing_ok=True)
    except InputError:
        return is_mostly_text(batch.text(column))
    return False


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
    return is_resampled or batch_key(table) or table.find("id") or table.find("ids")


def batch_key(table: Table) -> str | None:
    """The caller's own key in a batch API's output, whose rows come in any order."""
    key = table.find("custom_id") or (table.find("key") if not table.find("id") else None)
    return key if table.find("response") else None


def _extra_column(table: Table, name: str) -> str:
    if (found := table.find(name)) is None:
        raise InputError(
            f"{table.path}: {unknown_name('column', name, table.columns)} The costs need it."
        )
    return found
