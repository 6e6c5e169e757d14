"""Converting Arrow columns to text, numbers and matrices, whatever their type or notation.

pyarrow's `array`, `scalar` and `to_numpy` import pandas, which takes a second, so none is used.
"""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import RowError
from ...core.names import MISSING, NUMBER
from ...core.numerics import Array
from ...engine.config.data import option

LONGEST_SHOWN = 60

_MISSING = "^(" + "|".join(sorted(MISSING)).replace("?", r"\?") + ")$"
_NOTATIONS = (
    (_MISSING, "nan"),
    ("^true$", "1"),
    ("^false$", "0"),
    ("^[−–]", "-"),
    (r"^\+", ""),
    (r"\pZ*%$", "e-2"),
)
_WIDEST_FIXED_TEXT = 256  # beyond it, one long cell would set the size of every cell

# One number in round brackets is no tuple: an accountant writes a negative so.
_LIST = r"^([\[{]|\(\s*[^\s,)]+(,|\s+[^\s)])|(Dense|Sparse)Vector\()"
_SPARSE = r"^(SparseVector)?\(\d+, ?[\[{]|^\{\s*.type.: ?[01],"
_BETWEEN_LISTS = r"\]\s*,?\s*\["
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_WIDEST_VECTOR = 100_000


def shown(value: object) -> str:
    """Quote a cell for a message, cutting it short if it is long."""
    text = str(value)
    return repr(text if len(text) <= LONGEST_SHOWN else text[:LONGEST_SHOWN] + "…")


def string_array(texts: Sequence[str]) -> Any:
    """Make an Arrow column of strings."""
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def to_numpy(column: Any) -> Array:
    """A read-only view of numbers or booleans. A missing number is NaN."""
    if pa.types.is_boolean(column.type):
        return to_numpy(column.cast(pa.uint8())).view(np.bool_)
    if column.null_count:
        nan = string_array(["nan"]).cast(pa.float64())[0]
        column = pc.coalesce(column.cast(pa.float64(), safe=False), nan)
    return column.to_tensor().to_numpy()


def matches(strings: Any, pattern: str) -> Array:
    """Whether each string matches a regular expression."""
    return to_numpy(pc.match_substring_regex(strings, pattern))


def refuse(bad: Array, strings: Any, problem: str) -> None:
    """Raise for the first bad cell, quoting it ahead of the problem."""
    if bad.any():
        index = int(bad.argmax())
        raise RowError(index, f"{shown(strings[index].as_py())} {problem}")


def _as_written(column: Any) -> Any:
    """Format UUIDs and whole floats as ids: in hexadecimal, and without an exponent."""
    stored = getattr(column, "storage", column)
    if stored.type == pa.binary(16):
        return string_array([str(UUID(bytes=cell)) if cell else "" for cell in stored.to_pylist()])
    if pa.types.is_float64(column.type):
        is_whole = pc.equal(column, pc.floor(column))
        whole = column.cast(pa.int64(), safe=False)
        is_exact = pc.and_(is_whole, pc.equal(whole.cast(pa.float64(), safe=False), column))
        return pc.if_else(is_exact, whole.cast(pa.string()), column.cast(pa.string()))
    return column


def as_strings(column: Any) -> Any:
    """Any flat column as trimmed Arrow strings, with an empty one for a missing value."""
    column = _as_written(column)
    try:
        strings = column.cast(pa.string())
        strings.validate(full=True)
    except pa.ArrowException as error:
        raise RowError(0, f"values of type {column.type} cannot be read as text.") from error
    if strings.null_count:
        strings = pc.coalesce(strings, string_array([""])[0])
    return pc.utf8_trim_whitespace(strings)


def as_text(column: Any) -> Array:
    """Any flat column as NumPy strings."""
    strings = as_strings(column)
    width = pc.max(pc.utf8_length(strings)).as_py() or 1
    if width > _WIDEST_FIXED_TEXT:
        return np.array(strings.to_pylist(), dtype=object)
    if not pc.all(pc.string_is_ascii(strings)).as_py():
        return np.array(strings.to_pylist(), dtype=f"U{width}")
    padded = pc.ascii_rpad(strings, width, "\0").buffers()[2]  # makes no Python object per cell
    return np.frombuffer(padded, np.uint8, len(strings) * width).astype(np.uint32).view(f"U{width}")


def as_floats(column: Any, decimal: str | None) -> Array:
    """Any flat column as floats, with NaN for a missing value. float32 stays as it is."""
    kind = column.type
    if pa.types.is_float32(kind):
        return to_numpy(column)
    if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return to_numpy(column.cast(pa.float64(), safe=False))
    strings = column if pa.types.is_string(kind) else as_strings(column)
    try:
        return to_numpy(_swap_marks(strings, decimal).cast(pa.float64()))
    except pa.ArrowInvalid:
        return _parse_formatted(as_strings(strings), decimal)


def _swap_marks(strings: Any, decimal: str | None) -> Any:
    """Make the point the decimal mark, and the comma the thousands separator."""
    if decimal == ",":
        for old, new in ((".", "\0"), (",", "."), ("\0", ",")):
            strings = pc.replace_substring(strings, old, new)
    return strings


def _parse_formatted(written: Any, decimal: str | None) -> Array:
    """Parse what Arrow rejects, such as `85%`, `1 234,5`, `true` and `NA`."""
    strings = _swap_marks(pc.utf8_lower(written), decimal)
    for pattern, replacement in _NOTATIONS:
        strings = pc.replace_substring_regex(strings, pattern, replacement)
    if decimal is None:
        problem = f"may have a decimal comma or a thousands comma. Set {option('decimal')}."
        refuse(matches(strings, r"^-?[1-9]\d{0,2},\d{3}(e-2)?$"), written, problem)
        strings = pc.replace_substring_regex(strings, r"^(-?\d*),(\d+(e.*)?)$", r"\1.\2")
    grouped = pc.match_substring_regex(strings, r"^-?[1-9]\d{0,2}([,'’\pZ]\d{3})+([.e]|$)")
    strings = pc.if_else(grouped, pc.replace_substring_regex(strings, r"[,'’\pZ]", ""), strings)
    advice = f" with the decimal mark ','. Correct it, or set {option('decimal')}"
    problem = f"is not a number{advice if decimal == ',' else ''}."
    refuse(~matches(strings, f"^({NUMBER}|nan|-?inf(inity)?)$"), written, problem)
    return to_numpy(pc.replace_substring_regex(strings, r"^\+", "").cast(pa.float64()))


def has_padded_numbers(column: Any) -> bool:
    """Whether a column is text with a number such as 01234."""
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    return is_text and bool(pc.any(pc.match_substring_regex(column, r"^0\d+$")).as_py())


def holds_lists(column: Any) -> bool:
    """Whether each cell is a list or an object, or text such as `[0.1, 0.9]`."""
    if pa.types.is_nested(column.type):
        return True
    return bool(matches(as_strings(column.slice(0, 1)), _LIST).any())


def holds_spark_vectors(column: Any) -> bool:
    """Whether any cell is one of Spark's vectors, other than as a plain list."""
    if pa.types.is_struct(column.type):
        return {"type", "values"} <= {field.name for field in column.type}
    return not pa.types.is_nested(column.type) and bool(matches(as_strings(column), _SPARSE).any())


def as_objects(column: Any) -> list[Any]:
    """Each cell as Python lists and dicts. Text may be JSON or a Python repr."""
    if pa.types.is_nested(column.type):
        return column.to_pylist()
    return [_parse_object(text, row) for row, text in enumerate(as_strings(column).to_pylist())]


def as_objects_or_none(column: Any) -> list[Any]:
    """The same, with None for a cell of other text, such as a failed call's error message."""
    try:
        return as_objects(column)
    except RowError:
        half = len(column) // 2
        return (
            [*as_objects_or_none(column[:half]), *as_objects_or_none(column[half:])]
            if half
            else [None]
        )


def _parse_object(text: str, row: int) -> Any:
    try:
        try:
            return json.loads(text) if text else None
        except json.JSONDecodeError:
            literal = re.sub(r"(?<=[:,\[] )-inf\b", "-1e999", _NUMPY_SCALAR.sub(r"\1", text))
            spaced = re.sub(r"(?<=[^\s\[,:{(]')\s+(?='\S)", ", ", literal)  # NumPy prints no commas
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
