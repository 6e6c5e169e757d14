"""Columns whose cells name their scores: mappings, a pipeline's lists, an API's tokens, answers."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from ...config.data import DataSettings, option
from ...core.cell_layouts import FIRST_CELLS, first_mentions, joined
from ...core.conventions import Kind
from ...core.errors import InputError, RowError, caution, listed
from ...core.layouts import Layout
from ...core.numerics import Array
from ...core.tokens import Tally, classes_among
from ..tables import lists
from ..tables.table import Batch, Table
from .annotations import label_column
from .labels import distinct_labels

_MOST_COLUMNS = 200


def peek(table: Table, column: str, batch: Batch | None = None) -> list[Any]:
    """A column's first cells as Python's objects, with None for any that is plain text."""
    batch, cells = batch or next(table.batches([column])), []
    for row in range(min(len(batch), FIRST_CELLS)):
        try:
            cells += lists.as_objects(batch.column(column)[row : row + 1])
        except InputError:
            cells.append(None)
    return cells


def nested_layout(table: Table) -> Layout | None:
    """A column of any name whose cells say that they hold scores."""
    columns = [name for name in table.columns[:_MOST_COLUMNS] if table.columns.count(name) == 1]
    batch = next(table.batches(columns))
    for column in columns:
        found = first_mentions(peek(table, column, batch))
        if found and found.kind not in (None, "answers"):
            return Layout([column], found.kind)
    return None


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
        self._tally = Tally(self.classes, kind, settings.label_map, settings.masks)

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
        advice = (
            f"If the model's words stand for classes, set {option('classes')} to them, or rename "
            f"them with {option('label_map')}."
        )
        doubts, unmet = list(self._tally.doubts(advice)), self._tally.unmet
        if len(unmet) == len(self.classes):
            raise InputError(f"{self._path}: {' '.join(doubts) or advice}")
        if unmet and self._is_surveyed:
            doubts.append(f"The labels have {listed(unmet)}, which the model never names. {advice}")
        for doubt in doubts:
            caution(f"{self._path}: {doubt}")

    def _cells(self, batch: Batch) -> list[Any]:
        are_texts = self._kind == "answers" and len(self.columns) > 1
        parts = [
            batch.text(name).tolist() if are_texts else batch.convert(name, lists.as_objects)
            for name in self.columns
        ]
        return joined(self.columns, parts, self._kind)

    def _survey(self, table: Table, settings: DataSettings) -> list[str]:
        def labels_in(column: str) -> Iterator[str]:
            for batch in table.batches([column]):
                yield from batch.convert(column, lambda cells: distinct_labels(cells, settings))[0]

        label = label_column(table, settings)
        cells = chain.from_iterable(map(self._cells, table.batches(self.columns)))
        return classes_among(cells, self._kind, list(set(labels_in(label))) if label else [])
