"""Columns whose cells name their scores: mappings, a pipeline's lists, an API's tokens, answers."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from ...config.data import DataSettings, option
from ...core.conventions import Kind
from ...core.errors import InputError, RowError, caution, listed
from ...core.layouts import Layout
from ...core.mentions import NAME_LISTS, Mentions, mentions_in
from ...core.numerics import Array
from ...core.tokens import Tally, classes_among
from ..tables import lists
from ..tables.table import Batch, Table
from .annotations import label_column
from .labels import distinct_labels

_FIRST_CELLS, _MOST_COLUMNS = 20, 200


def first_mentions(table: Table, columns: list[str], batch: Batch | None = None) -> Mentions | None:
    """What one of the first cells names, if they name their scores. A call may have failed."""
    batch = batch or next(table.batches(columns))
    for row in range(min(len(batch), _FIRST_CELLS)):
        with suppress(InputError):
            if found := next(mentions_in(_cells(batch, columns, slice(row, row + 1))[0]), None):
                return found
    return None


def with_its_names(table: Table, column: str) -> list[str]:
    """A column of lists, after the one that names their positions in each row if there is one."""
    for names in (name for name in map(table.find, NAME_LISTS) if name and name != column):
        batch = next(table.batches([names, column]))
        found = first_mentions(table, [names], batch)
        if found and found.kind == "answers":
            cells = _cells(batch, [names, column], slice(_FIRST_CELLS))
            if all(next(mentions_in(cell), None) for cell in cells):
                return [names, column]
    return [column]


def nested_layout(table: Table) -> Layout | None:
    """A column of any name whose cells say that they hold scores."""
    columns = [name for name in table.columns[:_MOST_COLUMNS] if table.columns.count(name) == 1]
    batch = next(table.batches(columns))
    for column in columns:
        found = first_mentions(table, [column], batch)
        if found and found.kind not in (None, "answers"):
            return Layout([column], found.kind)
    return None


def _cells(batch: Batch, columns: list[str], rows: slice = slice(None)) -> list[Any]:
    parts = [batch.convert(name, lambda cells: lists.as_objects(cells[rows])) for name in columns]
    if len(parts) == 1:
        return parts[0]
    keys = "labels", columns[1].removeprefix("top_")
    return [dict(zip(keys, pair, strict=True)) for pair in zip(*parts, strict=True)]


class NamedCells:
    """Reads such a column as a score for each class. The classes may take a pass over the file."""

    def __init__(
        self, table: Table, columns: list[str], kind: Kind, settings: DataSettings
    ) -> None:
        self._path, self.columns, self._kind = table.path, columns, kind
        self.classes = tuple(settings.classes or self._survey(table, settings))
        self._is_surveyed = not settings.classes
        if len(self.classes) < 2:
            raise InputError(
                f"{table.path} shows fewer than two classes ({listed(self.classes)}). List them "
                f"with {option('classes')}."
            )
        self._tally = Tally(self.classes, kind, settings.label_map)
        self._advice = (
            f"Set {option('classes')} to the model's words, or rename those with "
            f"{option('label_map')}."
        )

    def read(self, batch: Batch) -> Array:
        """Shape (n, K)."""
        try:
            return self._tally.scores(self._cells(batch))
        except RowError as error:
            raise InputError(
                f"{batch.where(error.row, self.columns[-1])}: {error.problem}"
            ) from None

    def finish(self) -> None:
        """Warn if the model's answers are often of no class, and raise if they never are of one."""
        doubts, unmet = list(self._tally.doubts()), self._tally.unmet
        if unmet and self._is_surveyed and not doubts:
            doubts = [f"The labels have {listed(unmet)}, which the model never names."]
        for doubt in doubts:
            if len(unmet) == len(self.classes):
                raise InputError(f"{self._path}: {doubt} {self._advice}")
            caution(f"{self._path}: {doubt} {self._advice}")

    def _cells(self, batch: Batch) -> list[Any]:
        if self._kind == "answers" and len(self.columns) > 1:
            return list(zip(*(batch.text(name).tolist() for name in self.columns), strict=True))
        return _cells(batch, self.columns)

    def _survey(self, table: Table, settings: DataSettings) -> list[str]:
        def labels_in(column: str) -> Iterator[str]:
            for batch in table.batches([column]):
                yield from batch.convert(column, lambda cells: distinct_labels(cells, settings))[0]

        label = label_column(table, settings)
        cells = chain.from_iterable(map(self._cells, table.batches(self.columns)))
        return classes_among(cells, self._kind, list(set(labels_in(label))) if label else [])
