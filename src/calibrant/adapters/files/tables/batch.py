"""Some consecutive rows of a user's table, which know where in the file they came from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ....core.errors import InputError, RowError
from ....core.numerics import Array
from .. import cells
from ..cells import as_matrix, holds_lists

Converted = TypeVar("Converted")


class Chunk(NamedTuple):
    """What a file format delivers at a time."""

    size: int
    arrays: Mapping[str, Any]
    """An Arrow array for each column that was asked for."""
    locate: Callable[[int], str]
    """Names the file, and the line or row, of a position in this chunk."""


class Format(Protocol):
    """An open file of one format."""

    names: list[str]
    rows: int | None
    decimal: str | None

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """Read these columns from the first row to the last."""


@dataclass(frozen=True)
class Batch:
    """Consecutive rows. A cell that cannot be converted is an error that says where it is."""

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

    def where(self, index: int, column: str | None = None) -> str:
        """Say where a row of this batch is: "scores.csv, line 7, column 'label'"."""
        place = self._chunk.locate(int(index))
        return place if column is None else f"{place}, column {column!r}"

    def convert(self, name: str, conversion: Callable[[Any], Converted]) -> Converted:
        """Apply a conversion to a column, and give any `RowError` its place in the file."""
        try:
            return conversion(self.column(name))
        except RowError as error:
            raise InputError(f"{self.where(error.row, name)}: {error.problem}") from None

    def text(self, name: str) -> Array:
        """Strings with no spaces around them. A missing value is an empty string."""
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
        if len(names) == 1 and self.convert(names[0], holds_lists):
            values = self.convert(names[0], lambda column: as_matrix(column, width))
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
