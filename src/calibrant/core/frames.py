"""Tables in memory, read by column name: pandas, Polars, Arrow, mappings and structured arrays."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from .arrays import as_numbers
from .errors import InputError, unknown_name
from .names import NameIndex, column_key
from .numerics import Array


class Frame:
    """Any table with named columns. No table library is imported."""

    def __init__(self, table: Any, keys: Sequence[Any]) -> None:
        self.columns = [str(key) for key in keys]
        self._table, self._keys = table, list(keys)
        self._index = NameIndex(self.columns, column_key)

    @classmethod
    def of(cls, value: Any) -> "Frame | None":
        """The value as a frame, or None if it has no column names."""
        if isinstance(value, np.ndarray):
            keys = value.dtype.names
        elif isinstance(value, Mapping):
            keys = tuple(value)
        else:
            keys = getattr(value, "column_names", getattr(value, "columns", None))
        return None if keys is None else cls(value, list(keys))

    @property
    def is_numbered(self) -> bool:
        """Whether the columns are 0, 1, 2 and so on, as in a table made from a bare array."""
        return self._keys == list(range(len(self._keys)))

    def find(self, name: str) -> str | None:
        """The column with this name, or else the only one like it but for case and spaces."""
        position = self._index.find(name)
        return None if position is None else self.columns[position]

    def column(self, name: str) -> Any:
        """One column, as the table holds it."""
        if (position := self._index.find(name)) is None:
            raise InputError(unknown_name("column", name, self.columns))
        if self.columns.count(self.columns[position]) > 1:
            raise InputError(f"There are several columns called {name!r}. Keep one.")
        return self._table[self._keys[position]]

    def some(self, names: Sequence[str]) -> Any:
        """A table of just these columns, in this order."""
        return self._table if self.columns == list(names) else {n: self.column(n) for n in names}

    def numbers(self, names: Sequence[str]) -> Array:
        """Some columns side by side, or one column of lists, as a matrix."""
        if self.columns == list(names) and len(names) > 1 and hasattr(self._table, "to_numpy"):
            return as_numbers(self._table.to_numpy(), "The table's columns")
        columns = [as_numbers(self.column(name), f"The column {name!r}") for name in names]
        if len({len(np.atleast_1d(column)) for column in columns}) > 1:
            raise InputError("The columns differ in length. Give each one a value for every row.")
        return columns[0] if len(columns) == 1 and columns[0].ndim > 1 else np.column_stack(columns)


def as_names(values: Any, name: str, rows: int) -> Array:
    """One text per row, as a file would give it: blank if missing, and `3` for `3.0`.

    >>> as_names([3.0, None, "a", float("nan")], "segments", rows=4).tolist()
    ['3', '', 'a', '']
    """
    if hasattr(values, "detach"):
        values = as_numbers(values, name)
    column = np.array(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if column.shape not in ((rows,), (rows, 1)):
        raise InputError(f"{name} must have one value per row, ({rows},), not {column.shape}.")
    if column.dtype == object:
        return np.array([_as_name(value) for value in column.ravel()], np.str_)
    distinct, which = np.unique(column.ravel(), return_inverse=True)
    return np.array([_as_name(value) for value in distinct], np.str_)[which]


def _as_name(value: Any) -> str:
    if isinstance(value, str | bytes):
        return (value if isinstance(value, str) else value.decode(errors="replace")).strip()
    text = str(value)
    if text in ("None", "nan", "<NA>", "NaT"):
        return ""
    return text.removesuffix(".0") if isinstance(value, Real) else text
