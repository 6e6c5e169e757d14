"""Reading features, with categories encoded the same way in every file, batch and process.

A category's code is a hash of its text, so no list of categories has to be stored with the rows,
and one that is new in production keeps its identity until a refit learns it.

Codes are float32 numbers in a range that no measurement reaches, so a matrix shows which of its
columns hold them.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, RowError, listed, warn
from ..hashing import hash_text
from ..names import MISSING, group_key
from ..numerics import Array
from .arrays import Frame, Origin, as_matrix, as_names, as_numbers

MOST_CATEGORIES = 1000
"""Of one column. Rarer ones have no name in the report, and count as unseen."""

_FIRST_BITS, _CODES = 0xF180_0000, 1 << 25  # from -2¹⁰⁰ to -2¹⁰⁴
_FEW_CATEGORIES = 12
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}")
_AMOUNT = re.compile(r"[-+−–]?([\d\s.,'’]*\d[.,]?(e[-+]?\d+)?\s*%?|inf(inity)?)|true|false", re.I)
_FEATURES = Origin("features")
_CATEGORY_TYPES = ("category", "Categorical", "Enum", "dictionary")  # pandas, Polars and Arrow
_FLAGS = {"true": "1", "false": "0"}


def codes_of(texts: Array) -> Array:
    """Each text's code, or NaN where it is blank or another spelling of a missing value.

    >>> codes = codes_of(np.array(["3", "3.0", "North", "NORTH", "?"]))
    >>> are_codes(codes).tolist(), len(set(codes[:4]))
    ([True, True, True, True, False], 2)
    """
    distinct, which = np.unique(texts, return_inverse=True)
    keys = np.array([_key(text) for text in distinct.tolist()], np.str_)
    codes = (hash_text(keys) % _CODES + _FIRST_BITS).astype(np.uint32).view(np.float32)
    codes[keys == ""] = np.nan
    return codes[which]


def _key(text: str) -> str:
    """Spellings merge freely: merging two categories costs less than splitting one in two."""
    key = group_key(unicodedata.normalize("NFKC", text)).casefold().replace("’", "'")
    return "" if key in MISSING else key


def name_of_each(texts: Sequence[str]) -> dict[float, str]:
    """Maps codes back to these texts. Any other code is "a new category"."""
    codes = codes_of(np.array(texts, np.str_)).tolist()
    return defaultdict(lambda: "a new category", zip(codes, texts, strict=True))


def are_codes(values: Array) -> Array:
    """Which values stand for categories."""
    return (values <= -(2.0**100)) & (values > -(2.0**104))


def check_kind(values: Array, is_category: bool, column: int) -> None:
    """Raise unless a feature holds what it did in the fit: categories, or else numbers."""
    if (are_codes(values) != is_category)[~np.isnan(values)].any():
        kinds = "categories" if is_category else "numbers"
        advice = " Give it as text or with the type `category`." * is_category
        raise InputError(f"Feature {column} held {kinds} in the fit.{advice}")


def count_categories(texts: Array) -> Counter[str]:
    """How often each text occurs."""
    distinct, counts = np.unique(texts, return_counts=True)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def _given(counts: Counter[str]) -> Counter[str]:
    return Counter({text: n for text, n in counts.items() if text.casefold() not in MISSING})


def merged_values(texts: Iterable[str], key: Callable[[str], str], column: str) -> Iterator[str]:
    """Warnings of values that the source keeps apart, but that share a key and so count as one."""
    alike = defaultdict[str, dict[str, str]](dict)
    for text in sorted(texts):
        alike[key(text)].setdefault(text.casefold().removesuffix(".0"), text)
    missing = alike.pop("", {})
    if len(missing) > 1 or "none" in missing:
        yield (
            f"In {column}, these count as missing: {listed(missing.values())}. If one is a "
            "category, rename it."
        )
    for same in [one for one in alike.values() if len(one) > 1 and min(one)[0].isdigit()][:1]:
        yield (
            f"In {column}, {listed(same.values())} count as one category or number. To keep them "
            "apart, begin each with a letter."
        )


def warn_of_padded_numbers(texts: Array, column: str) -> None:
    """Warn if codes such as 01234 and 1234 are read as one number."""
    numbers = np.unique(texts[np.strings.isdigit(texts)]).tolist()
    for problem in merged_values(
        numbers, lambda text: text.lstrip("0") or "0", f"the feature {column!r}"
    ):
        warn(problem)


def is_mostly_text(texts: Array) -> bool:
    """Whether a column holds categories. A few words among numbers are more likely mistakes."""
    counts = _given(count_categories(texts))
    return 2 * sum(n for text, n in counts.items() if not _AMOUNT.fullmatch(text)) > counts.total()


def category_names(counts: Counter[str], column: str) -> tuple[str, ...]:
    """A column's most common categories, for the report."""
    for problem in merged_values(counts, _key, f"the feature {column!r}"):
        warn(problem)
    counts = _given(counts)
    names = sorted(text for text, _ in counts.most_common(MOST_CATEGORIES))
    if len(counts) > MOST_CATEGORIES or (
        len(names) > _FEW_CATEGORIES and all(map(_DATE.match, names))
    ):
        warn(
            f"The feature {column!r} is read as {len(counts):,} categories, so little can be "
            "learned from it. If it holds amounts or dates, write them as plain numbers. If it "
            "holds ids, leave it out."
        )
    return tuple(names)


def categories_in(features: Array, weights: Array) -> dict[int, Array]:
    """The codes in each column of categories, by its position, with the most common first."""
    found = {}
    for column in np.flatnonzero(are_codes(np.fmax.reduce(features, axis=0))).tolist():
        given = ~np.isnan(features[:, column])
        codes, which = np.unique(features[given, column], return_inverse=True)
        order = np.argsort(-np.bincount(which, weights[given]), kind="stable")
        found[column] = codes[order[:MOST_CATEGORIES]].astype(np.float32)
    return found


class Features(NamedTuple):
    """Checked features, (n, D), with the texts of each column of categories by its position."""

    matrix: Array
    texts: Mapping[int, Array]

    def categories(self, names: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        """The most common categories of each column, as a schema records them."""
        return {
            names[at]: category_names(count_categories(texts), names[at])
            for at, texts in self.texts.items()
        }


def as_features(values: Any, rows: int | None = None, columns: int | None = None) -> Array:
    """Check features of shape (n, D). A flat array is one feature."""
    return read_features(values, rows, columns).matrix


def as_float32(features: Array, if_missing: str | None, origin: Origin = _FEATURES) -> Array:
    """Features as `Rows` hold them. A value too large for float32 is refused as infinite.

    `if_missing` is the error for a missing value, or None to allow those.
    """
    with np.errstate(over="ignore"):
        narrow = np.ascontiguousarray(features, np.float32)
    if not np.isfinite(narrow).all():
        if if_missing:
            origin.refuse(np.isnan(narrow), narrow, if_missing)
        origin.refuse(np.isinf(narrow), narrow, "a feature must be finite.")
    return narrow


def read_features(
    values: Any,
    rows: int | None = None,
    columns: int | None = None,
    categorical: Collection[int] | None = None,
) -> Features:
    """Check features. If the `categorical` columns are not given, their type or text decides.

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
    _FEATURES.refuse(np.isinf(matrix), matrix, "Give finite numbers, or NaN for a missing one.")
    return Features(matrix, texts)


def _by_column(values: Any, has_categories: bool) -> dict[str, Any] | None:
    """Each column by its name, or None for a plain matrix of numbers."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "f" and not has_categories:
        return None
    if (frame := Frame.of(values)) is not None and frame.columns:
        named = {name: frame.column(name) for name in frame.columns}
        if len(named) > 1 or _cells(first := named[frame.columns[0]]).ndim == 1:
            return named
        return _by_column(first, has_categories) or dict(_numbered(as_numbers(first, "features")))
    if hasattr(values, "detach"):
        return None
    if has_category_type(values):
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


def has_category_type(column: Any) -> bool:
    """Whether a column is typed as categorical."""
    return str(getattr(column, "dtype", getattr(column, "type", ""))).startswith(_CATEGORY_TYPES)


def _read_column(column: Any, name: str, is_category: bool | None) -> tuple[Array, Array | None]:
    cells = _cells(column)
    if cells.ndim != 1 or (cells.dtype.kind in "Mm" and not is_category):
        raise InputError(
            f"The feature {name!r} must hold one number or category in each row. Give a date or a "
            "duration as a number, such as of days."
        )
    if is_category is None and has_category_type(column):
        is_category = True
    if cells.dtype.kind in "biuf" and (not is_category or are_codes(cells.astype(float)).any()):
        return cells, None
    texts = as_names(cells, name, len(cells))
    if is_category or (is_category is None and is_mostly_text(texts)):
        return codes_of(texts), texts
    if is_category is None:
        warn_of_padded_numbers(texts, name)
    try:
        return parse_numbers(texts), None
    except RowError as error:
        is_fit = is_category is None
        advice = ", or give the column the type `category`" if is_fit else ": the fit saw numbers"
        raise InputError(
            f"The feature {name!r} holds {str(texts[error.row])!r} at row {error.row}, which is "
            f"not a number. Correct it{advice}."
        ) from None


def parse_numbers(texts: Array) -> Array:
    """The number that each text spells, with NaN for a missing value."""
    distinct, which = np.unique(np.strings.lower(texts), return_inverse=True)
    numbers = np.empty(len(distinct))
    for at, text in enumerate(distinct.tolist()):
        try:
            numbers[at] = np.nan if text in MISSING else float(_FLAGS.get(text, text))
        except ValueError:
            row = int(np.argmax(which == at))
            raise RowError(row, f"{str(texts[row])!r} is not a number.") from None
    return numbers[which]
