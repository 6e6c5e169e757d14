"""Cells that hold more than one value: lists, lists of lists, Spark's vectors and objects."""

import ast
import json
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import RowError
from ...core.numerics import Array
from .cells import as_floats, as_strings, matches, shown, string_array, to_numpy

_SPARSE = r"^(SparseVector)?\(\d+, ?[\[{]|^\{\s*.type.: ?[01],"
_BETWEEN_LISTS = r"\]\s*,?\s*\["
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_WIDEST_VECTOR = 100_000


def holds_lists(column: Any) -> bool:
    """Whether each cell is a list or an object, or text such as `[0.1, 0.9]`."""
    if pa.types.is_nested(column.type):
        return True
    return bool(matches(as_strings(column.slice(0, 1)), r"^([\[({]|(Dense|Sparse)Vector\()").any())


def holds_spark_vectors(column: Any) -> bool:
    """Whether any cell is one of Spark's vectors, other than as a plain list."""
    if pa.types.is_struct(column.type):
        return {"type", "values"} <= {field.name for field in column.type}
    return not pa.types.is_nested(column.type) and bool(matches(as_strings(column), _SPARSE).any())


def as_objects(column: Any) -> list[Any]:
    """Each cell as Python's lists and dicts. Text may be JSON, or as Python prints them."""
    if pa.types.is_nested(column.type):
        return column.to_pylist()
    return [_parsed(text, row) for row, text in enumerate(as_strings(column).to_pylist())]


def _parsed(text: str, row: int) -> Any:
    try:
        try:
            return json.loads(text) if text else None
        except json.JSONDecodeError:
            spelt = re.sub(r"(?<=[:,\[] )-inf\b", "-1e999", _NUMPY_SCALAR.sub(r"\1", text))
            spaced = re.sub(r"(?<=[^\s\[,:{(]')\s+(?='\S)", ", ", spelt)  # as NumPy prints texts
            return ast.literal_eval(spaced.removeprefix("SparseVector"))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise RowError(row, f"{shown(text)} is not a list or an object, or is cut short.") from None


def as_matrix(column: Any, width: int | None) -> Array:
    """A column of lists as (n, width) floats. With no width, the first list sets it."""
    if holds_spark_vectors(column):
        column = string_array([_dense(cell, row) for row, cell in enumerate(as_objects(column))])
    if not hasattr(column, "value_lengths"):
        text = pc.replace_substring_regex(as_strings(column), r"^DenseVector\(", "")
        column = pc.split_pattern_regex(pc.utf8_trim(text, "[](){} \n"), r"\s*,\s*|\s+")
    width = _common_length(column, width, "values")
    try:
        return as_floats(column.flatten(), ".").reshape(len(column), width)
    except RowError as error:
        raise RowError(error.row // width, error.problem) from None


def as_members(column: Any) -> Array | None:
    """A column of lists of lists as (n, members, K), or None if its lists are flat."""
    if not hasattr(column, "value_lengths"):
        first = column.slice(0, 1)
        if pa.types.is_nested(column.type) or not matches(as_strings(first), r"^\[\s*\[").any():
            return None
        column = pc.split_pattern_regex(as_strings(column), _BETWEEN_LISTS)
    elif not hasattr(column.flatten(), "value_lengths"):
        return None
    count = _common_length(column, None, "members")
    try:
        return as_matrix(column.flatten(), None).reshape(len(column), count, -1)
    except RowError as error:
        raise RowError(error.row // count, error.problem) from None


def _common_length(column: Any, length: int | None, what: str) -> int:
    lengths = np.nan_to_num(to_numpy(column.value_lengths())).astype(np.int64)
    if not (length := length or int(lengths[0])):
        raise RowError(0, "the list is empty.")
    if (lengths != length).any():
        row = int((lengths != length).argmax())
        raise RowError(row, f"the list has {lengths[row]} {what}, but {length} are expected.")
    return length


def _dense(cell: Any, row: int) -> str:
    try:
        if isinstance(cell, dict):
            is_sparse = cell["type"] == 0
            cell = (cell["size"], cell["indices"], cell["values"]) if is_sparse else cell["values"]
        if isinstance(cell, tuple):
            size, *parts = cell
            given = parts[0] if len(parts) == 1 else dict(zip(*parts, strict=True))
            cell = [given.get(at, 0.0) for at in range(min(size, _WIDEST_VECTOR + 1))]
        return json.dumps(list(cell))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise RowError(row, f"{shown(cell)} is not one of Spark's vectors.") from None
