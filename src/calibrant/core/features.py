"""A caller's features as one matrix: numbers, codes for categories, and NaN for missing values."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .arrays import as_matrix, as_numbers, refuse
from .categories import are_codes, category_names, codes_of, count_categories, is_mostly_text
from .errors import InputError
from .frames import Frame, as_names
from .names import MISSING
from .numerics import Array

NONE_WAS_MISSING = (
    "None was missing in the fit. Fill it in, or fit with `feature_kind` set to columns."
)

_CATEGORY_TYPES = ("category", "Categorical", "Enum", "dictionary")  # pandas, Polars and Arrow
_FLAGS = {"true": 1.0, "false": 0.0}


class Features(NamedTuple):
    """Checked features, (n, D), with the texts of each column of categories by its position."""

    matrix: Array
    texts: Mapping[int, Array]

    def categories(self, names: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        """What a schema records of them."""
        return {
            names[at]: category_names(count_categories(texts), names[at])
            for at, texts in self.texts.items()
        }


def as_features(values: Any, rows: int | None = None, columns: int | None = None) -> Array:
    """Check features of shape (n, D). A flat array is one feature."""
    return read_features(values, rows, columns).matrix


def as_float32(features: Array) -> Array:
    """As rows hold them. What float32 cannot hold is refused as infinite."""
    with np.errstate(over="ignore"):
        return as_features(features.astype(np.float32, copy=False))


def read_features(
    values: Any,
    rows: int | None = None,
    columns: int | None = None,
    categorical: Collection[int] | None = None,
) -> Features:
    """The same. A fit finds which columns are `categorical`, by their type or their text.

    >>> found = read_features({"age": [31, None], "plan": ["monthly", "yearly"]})
    >>> found.matrix[:, 0].tolist(), list(found.texts)
    ([31.0, nan], [1])
    """
    named, texts = _by_column(values, bool(categorical)), dict[int, Array]()
    if named is None:
        array = as_numbers(values, "features")
    else:
        if len({len(column) for column in named.values()}) > 1:
            raise InputError("The features differ in length. Give each a value for every row.")
        vectors = []
        for at, (name, column) in enumerate(named.items()):
            vector, text = _read_column(
                column, name, None if categorical is None else at in categorical
            )
            vectors.append(vector)
            texts |= {} if text is None else {at: text}
        array = np.column_stack(vectors)
    matrix = as_matrix(array[:, None] if array.ndim == 1 else array, "features", columns)
    if rows is not None and len(matrix) != rows:
        raise InputError(f"features have {len(matrix)} rows, but the logits have {rows}.")
    if not matrix.shape[1]:
        raise InputError("features have no columns. Pass None when there are no features.")
    refuse(np.isinf(matrix), matrix, "features", "Give finite numbers, or NaN for a missing one.")
    return Features(matrix, texts)


def _by_column(values: Any, has_categories: bool) -> dict[str, Any] | None:
    """Each column by its name, or None for a plain matrix of numbers."""
    if (frame := Frame.of(values)) is not None and frame.columns:
        named = {name: frame.column(name) for name in frame.columns}
        if len(named) > 1 or _cells(first := named[frame.columns[0]]).ndim == 1:
            return named
        return _by_column(first, has_categories) or dict(_numbered(as_numbers(first, "features")))
    if hasattr(values, "detach"):
        return None
    if _has_category_type(values):
        return {"0": values}
    cells = _cells(values)
    is_plain = cells.dtype.kind in "biuf" and not has_categories
    return None if is_plain or cells.ndim not in (1, 2) or not cells.size else _numbered(cells)


def _numbered(cells: Array) -> dict[str, Array]:
    return {str(at): column for at, column in enumerate(cells.reshape(len(cells), -1).T)}


def _cells(values: Any) -> Array:
    try:
        cells = np.asarray(values)
        if cells.dtype == object and cells.ndim == 1 and cells.size and np.ndim(cells[0]):
            return _cells(cells.tolist())
    except ValueError as error:
        raise InputError(f"features must be in rows of equal length: {error}") from error
    return np.array(values, object) if cells.dtype.kind == "U" else cells


def _has_category_type(column: Any) -> bool:
    return str(getattr(column, "dtype", getattr(column, "type", ""))).startswith(_CATEGORY_TYPES)


def _read_column(column: Any, name: str, is_category: bool | None) -> tuple[Array, Array | None]:
    cells = _cells(column)
    if cells.ndim != 1 or (cells.dtype.kind in "Mm" and not is_category):
        raise InputError(
            f"The feature {name!r} must hold one number or category in each row. Give a date or a "
            "duration as a number, such as of days."
        )
    if is_category is None and _has_category_type(column):
        is_category = True
    if cells.dtype.kind in "biuf" and (not is_category or are_codes(cells.astype(float)).any()):
        return cells, None
    texts = as_names(cells, name, len(cells))
    if is_category or (is_category is None and is_mostly_text(texts)):
        return codes_of(texts), texts
    return _as_amounts(texts, name, is_fit=is_category is None), None


def _as_amounts(texts: Array, name: str, is_fit: bool) -> Array:
    distinct, which = np.unique(np.strings.lower(texts), return_inverse=True)
    amounts = np.full(len(distinct), np.nan)
    for at, text in enumerate(distinct.tolist()):
        with suppress(ValueError):
            amounts[at] = (
                np.nan if text in MISSING else _FLAGS[text] if text in _FLAGS else float(text)
            )
            continue
        row = int(np.argmax(which == at))
        advice = ", or give the column the type `category`" if is_fit else ": the fit saw numbers"
        raise InputError(
            f"The feature {name!r} holds {str(texts[row])!r} at row {row}, which is not a number. "
            f"Correct it{advice}."
        )
    return amounts[which]
