"""Checking a caller's arrays and in-memory tables. Nothing here changes its input."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import InputError, RowError, unknown_name
from ..names import NameIndex, as_text, column_key
from ..numerics import FEW_ROWS, Array, row_max, row_sum

LARGEST_LOGIT = 1e30  # leaves room to divide by a temperature in float32
ZERO_PROBABILITY = 1e-12
ROUNDING = 1e-3  # how far half precision leaves a probability outside 0 to 1
SUM_TOLERANCE = 0.0501  # ten classes, each rounded to two places


class Origin:
    """Where some values came from, so that an error can locate a row and suggest a fix.

    This one describes an array that a Python caller gave. A file's names its line and column.
    """

    kind_advice = "If they are of another kind, say which."
    range_advice = kind_advice
    answers_advice = 'give each as text, or pass kind="answers"'

    def __init__(self, name: str) -> None:
        self.name = name

    def where(self, row: int) -> str:
        """The place of a row, to begin a message with."""
        return f"{self.name}, row {row}"

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Give any `RowError` of the block its row's place."""
        try:
            yield
        except RowError as error:
            raise InputError(f"{self.where(error.row)}: {error.problem}") from None

    def refuse(self, bad: Array, values: Array, problem: str) -> None:
        """Raise for the first of the `values` that is `bad`."""
        if bad.any():
            place = np.unravel_index(np.argmax(bad), bad.shape)
            where = f"row {place[0]}" + (f", column {place[1]}" if len(place) > 1 else "")
            sentence = problem[0].upper() + problem[1:]
            raise InputError(f"{self.name} hold {values[place]} at {where}. {sentence}")


_LOGITS = Origin("logits")


def as_numbers(values: Any, name: str) -> Array:
    """Convert NumPy, lists, pandas or torch to a numeric array."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        values = tensor.float() if "bfloat16" in str(tensor.dtype) else tensor
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = np.array(array.tolist(), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers, in rows of equal length: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be numbers, but got values such as {array.flat[:1]}.")
    return array


def as_matrix(values: Any, name: str, columns: int | None) -> Array:
    """Check a matrix of floats, and that it has as many `columns` as a fit saw."""
    array = as_numbers(values, name)
    if array.ndim != 2:
        raise InputError(
            f"{name} must have one row per example, shape (n, K), but have shape {array.shape}. "
            "Wrap a single row in a list, and give a binary margin m as [0, m]. For "
            "probabilities, use calibrant.logits_from_probabilities."
        )
    if columns is not None and array.shape[1] != columns:
        raise InputError(f"{name} have {array.shape[1]} columns, but the fit saw {columns}.")
    narrow = array.dtype.char in "ef" and array.dtype.isnative
    return np.ascontiguousarray(array, dtype=np.float32 if narrow else np.float64)


def as_logits(values: Any, classes: int | None = None, origin: Origin = _LOGITS) -> Array:
    """Check logits of shape (n, K). A class may be masked with -inf."""
    logits = as_matrix(values, "logits", classes)
    if logits.shape[1] < 2:
        raise InputError("logits need a column per class. Give a binary margin m as [0, m].")
    if _squared_size(logits) <= LARGEST_LOGIT:  # one pass, which NaN and the infinities fail
        return logits
    origin.refuse(
        ~(logits < np.inf), logits, "a logit may be -inf, to mask a class, but not +inf or NaN."
    )
    top = row_max(logits)
    origin.refuse(top == -np.inf, top, "every score of the row is -inf. Keep at least one class.")
    shrink = np.maximum(np.abs(top) / LARGEST_LOGIT, 1)[:, None]
    return np.where(logits / shrink < -2 * LARGEST_LOGIT, -np.inf, logits / shrink)


def _squared_size(values: Array) -> float:
    """`vdot` has less overhead, but on many rows it would leave BLAS's threads spinning."""
    if len(values) <= FEW_ROWS:
        return float(np.vdot(values, values))
    return np.einsum("ij,ij->", values, values)


def as_probabilities(values: Any) -> Array:
    """Check probabilities of shape (n, K). A flat array is the probability of class 1."""
    array = as_numbers(values, "probabilities")
    if array.ndim == 1:
        array = np.column_stack([1 - array.astype(np.float64), array])
    array = as_matrix(array, "probabilities", None)
    if array.shape[1] < 2:
        raise InputError("probabilities need a column per class, or a flat array for class 1.")
    advice = "Probabilities lie in [0, 1] and sum to 1 in each row; apply a softmax to logits."
    if not array.min(initial=0) >= 0:
        Origin("probabilities").refuse(~(array >= -ROUNDING), array, advice)
        array = array.clip(0, 1)
    sums = row_sum(array)
    Origin("The sums of the probabilities").refuse(np.abs(sums - 1) > SUM_TOLERANCE, sums, advice)
    return array


def as_labels(values: Any, rows: int, classes: int) -> Array:
    """Check one class number, from 0 to K - 1, per row."""
    try:
        numbers = as_numbers(values, "labels")
    except InputError as error:
        raise InputError(
            f"{error} For labels by name, give the scores as a DataFrame whose columns are named "
            "after the classes, or use calibrant.fit with classes=."
        ) from None
    labels = _as_column(numbers, "labels", rows)
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.int64)
    bad = (whole != labels) | (whole < 0) | (whole >= classes)
    Origin("labels").refuse(bad, labels, f"Labels are column numbers, from 0 to {classes - 1}.")
    return whole


def as_weights(values: Any, rows: int) -> Array:
    """Check sample weights, where a weight of 2 counts as two rows. None gives equal weights."""
    if values is None:
        return np.ones(rows)
    weights = _as_column(values, "sample weights", rows).astype(np.float64)
    bad = ~(np.isfinite(weights) & (weights >= 0))
    Origin("sample weights").refuse(bad, weights, "Weights must be finite and not negative.")
    if not weights.any():
        raise InputError("Every sample weight is zero. Give at least one row some weight.")
    return weights


def _as_column(values: Any, name: str, rows: int) -> Array:
    column = _one_per_row(as_numbers(values, name), name, rows)
    if not rows:
        raise InputError("There are no rows. Give at least one.")
    return column


def _one_per_row(column: Array, name: str, rows: int) -> Array:
    if column.shape not in ((rows,), (rows, 1)):
        raise InputError(f"{name} must have one value per row, ({rows},), not {column.shape}.")
    return column.reshape(rows)


def logits_from_probabilities(probabilities: Any) -> Array:
    """Turn probabilities into logits, of shape (n, K). A flat array is class 1 of two.

    An exact zero is usually a rounded number, so it becomes 1e-12 (or the row's smallest other
    value, if that is less) so that a calibrator can still raise it.

    Args:
        probabilities: Shape (n, K), with rows that sum to 1, or (n,).

    Example:
        >>> from calibrant import logits_from_probabilities
        >>> logits_from_probabilities([[0.5, 0.5], [1.0, 0.0]]).round(2)
        array([[ -0.69,  -0.69],
               [  0.  , -27.63]])
    """
    return floored_log(as_probabilities(probabilities).astype(np.float64))


def floored_log(probabilities: Array) -> Array:
    """`logits_from_probabilities` for a float64 matrix that has been checked."""
    is_positive = probabilities > 0
    floor = probabilities.min(axis=1, where=is_positive, initial=ZERO_PROBABILITY, keepdims=True)
    return np.log(np.maximum(probabilities, floor))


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
        """The column with this name, or else the only one that differs in case or spaces."""
        position = self._index.find(name)
        return None if position is None else self.columns[position]

    def column(self, name: str) -> Any:
        """One column, as the table holds it."""
        if (position := self._index.find(name)) is None:
            raise InputError(unknown_name("column", name, self.columns))
        if self.columns.count(self.columns[position]) > 1:
            raise InputError(f"There are several columns called {name!r}. Keep one.")
        return self._table[self._keys[position]]

    def select(self, names: Sequence[str]) -> Any:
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
    cells = as_cells(values, name, rows)
    if cells.dtype == object:
        return np.array([as_text(value) for value in cells], np.str_)
    distinct, which = np.unique(cells, return_inverse=True)
    return np.array([as_text(value) for value in distinct], np.str_)[which]


def as_cells(values: Any, name: str, rows: int) -> Array:
    """One value of any type per row. A list's items keep their own types."""
    if hasattr(values, "detach"):
        values = as_numbers(values, name)
    cells = np.array(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    return _one_per_row(cells, name, rows)
