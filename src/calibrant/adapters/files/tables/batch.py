"""A batch of a table's rows, and the interface of the file formats that supply them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ....core.errors import InputError, RowError
from ....core.numerics import Array
from .. import cells

Converted = TypeVar("Converted")


class Chunk(NamedTuple):
    """The rows that a file format reads in one step."""

    size: int
    arrays: Mapping[str, Any]
    """An Arrow array for each column that was asked for."""
    locate: Callable[[int], str]
    """Maps a row's index in this chunk to its file and its line or row, for messages."""


def locate_row(path: Path, start: int, index: int) -> str:
    """The location of a row, counting from 1, in a file that has no lines."""
    return f"{path}, row {start + index + 1}"


class Format(ABC):
    """An open file of one format. `Table` describes the attributes."""

    names: list[str]
    decimal: str | None
    rows: int | None = None
    members_first = False
    pandas_index: str | dict[str, Any] | None = None
    """A DataFrame's stored index: the name of its column, or pandas' description of a range."""

    @abstractmethod
    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """Read these columns from the first row to the last."""


@dataclass(frozen=True)
class Batch:
    """Consecutive rows. A cell that cannot be converted raises an error with its location."""

    start: int
    """The index of the first of these rows among the table's rows."""
    _chunk: Chunk
    _decimal: str | None

    def __len__(self) -> int:
        return self._chunk.size

    def column(self, name: str) -> Any:
        """The Arrow array, as it is stored. Every column of a CSV file is strings."""
        return self._chunk.arrays[name]

    def with_column(self, name: str, column: Any) -> "Batch":
        """The same rows, with one more Arrow array."""
        arrays = {**self._chunk.arrays, name: column}
        return Batch(self.start, self._chunk._replace(arrays=arrays), self._decimal)

    def taken(self, indexes: Array, start: int) -> "Batch":
        """Some of these rows, which keep their locations in the file."""
        arrays = {name: column.take(indexes) for name, column in self._chunk.arrays.items()}
        chunk = Chunk(len(indexes), arrays, lambda index: self.where(indexes[index]))
        return Batch(start, chunk, self._decimal)

    def where(self, index: int, column: str | None = None) -> str:
        """The location of one of these rows: "scores.csv, line 7, column 'label'"."""
        place = self._chunk.locate(int(index))
        return place if column is None else f"{place}, column {column!r}"

    def convert(self, name: str, conversion: Callable[[Any], Converted]) -> Converted:
        """Apply a conversion to a column, and add the location in the file to a `RowError`."""
        try:
            return conversion(self.column(name))
        except RowError as error:
            raise InputError(f"{self.where(error.row, name)}: {error.problem}") from None

    def text(self, name: str) -> Array:
        """Trimmed strings. A missing value is an empty string."""
        return self.convert(name, cells.as_text)

    def numbers(self, name: str, missing_ok: bool = False) -> Array:
        """float64 values. With `missing_ok`, a blank, `?` or NA is NaN, and not an error."""
        values = self.convert(name, lambda column: cells.as_floats(column, self._decimal))
        if not missing_ok:
            self.refuse(np.isnan(values), [name], "the number is missing or NaN.")
        return values.astype(np.float64)

    def matrix(
        self, names: Sequence[str], width: int | None = None, missing_ok: bool = False
    ) -> Array:
        """(n, width) floats, from one column of lists or from flat columns."""
        if len(names) == 1 and self.convert(names[0], cells.holds_lists):
            values = self.convert(names[0], lambda column: cells.as_matrix(column, width))
        else:
            values = np.array([self.numbers(name, missing_ok=True) for name in names]).T
        if not missing_ok:
            self.refuse(np.isnan(values), names, "a number is missing or NaN.")
        if width not in (None, values.shape[1]):
            raise InputError(f"{self.where(0, names[0])}: a list of {width} values is expected.")
        return values

    def refuse(self, bad: Array, names: Sequence[str], problem: str) -> None:
        """Raise for the first true entry of `bad`, a vector or a matrix over these columns."""
        if bad.any():
            row, position = divmod(int(bad.argmax()), bad.size // len(self))
            raise InputError(f"{self.where(row, names[min(position, len(names) - 1)])}: {problem}")
