"""Matching the names of columns, classes and groups as people write them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from numbers import Number, Real
from typing import Any

import numpy as np

from .errors import listed
from .numerics import Array

MISSING = frozenset(["", "?", "na", "n/a", "#n/a", "nan", "none", "null", "<na>"])
NOT_LOGGED = "(not logged)"
"""A segment's value in rows that came without the column. It is not the same as a blank."""
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"

_NUMBER = re.compile(NUMBER, re.ASCII)
_WHOLE = re.compile(r"([-+]?\d{1,18})(\.0*|,00?)?", re.ASCII)
_TIMESTAMP = re.compile(r"(?P<day>\d{4}-\d\d-\d\d)(?:[T ](?P<time>\d\d:\d\d:\d\d)(?:\.0+)?)?")
_FLAGS = {"false": "0", "no": "0", "true": "1", "yes": "1"}


def as_text(value: Any) -> str:
    """A value as a file would spell it: blank if it is missing, and `3` for `3.0`."""
    if isinstance(value, str | bytes):
        return (value if isinstance(value, str) else value.decode(errors="replace")).strip()
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic):
        value = value.item()  # an element of a tensor
    text = str(value)
    if text in ("None", "nan", "<NA>", "NaT"):
        return ""
    return text.removesuffix(".0") if isinstance(value, Real) else text


def column_key(name: str) -> str:
    """A name without its letter case, spaces and underscores.

    >>> column_key(" Patient ID") == column_key("patient_id")
    True
    """
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name).casefold())


def whole_number(text: str) -> int | None:
    """The integer that a text spells, as in `1`, `1.0` or `1.000e+00`, if it spells one."""
    if match := _WHOLE.fullmatch(text):
        return int(match[1])
    if _NUMBER.fullmatch(text) and abs(float(text)) < 2**53 and float(text).is_integer():
        return int(float(text))
    return None


def class_key(name: str) -> str:
    """The canonical spelling of a class name.

    >>> [class_key(name) for name in ("1.0", "TRUE", "Café")]
    ['1', '1', 'café']
    """
    key = column_key(name)
    number = whole_number(name.strip().replace("−", "-"))
    return _FLAGS.get(key, key) if number is None else str(number)


def group_key(name: str) -> str:
    """The canonical spelling of a segment's flag, number or date. Other text is unchanged.

    >>> [group_key(name) for name in ("True", "1.0", "nan", "NO", "NA")]
    ['1', '1', '', 'NO', 'NA']
    >>> group_key("2026-01-31") == group_key("2026-01-31T00:00:00.000000")
    True
    """
    text = name.strip()
    if text in ("nan", "None", "<NA>"):
        return ""
    if text.casefold() in ("true", "false"):
        return _FLAGS[text.casefold()]
    if timestamp := _TIMESTAMP.fullmatch(text):
        return f"{timestamp['day']} {timestamp['time'] or '00:00:00'}"
    number = whole_number(text)
    return text if number is None else str(number)


def group_keys(values: Array) -> Array:
    """The `group_key` of each value."""
    distinct, which = np.unique(values, return_inverse=True)
    return np.array([group_key(str(name)) for name in distinct], np.str_)[which]


def by_number(names: Sequence[str]) -> list[str]:
    """Sort names that are all whole numbers, and leave any others in their order."""
    numbers = {name: number for name in names if (number := whole_number(name)) is not None}
    return sorted(names, key=numbers.__getitem__) if len(numbers) == len(names) else list(names)


def class_order(found: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """The position of each wanted class among those found, if they are the same classes."""
    index = NameIndex(found, class_key)
    order = [position for name in wanted if (position := index.find(name)) is not None]
    return order if len(set(order)) == len(found) == len(wanted) else None


def class_mismatch(found: Sequence[str], wanted: Sequence[str]) -> str:
    """Describe how two lists of classes differ, for an error message."""
    ours, theirs = NameIndex(wanted, class_key), NameIndex(found, class_key)
    missing = listed(name for name in wanted if theirs.find(name) is None)
    unknown = listed(name for name in found if ours.find(name) is None)
    return f"does not have the expected classes. Missing: {missing}. Unknown: {unknown}."


class NameIndex:
    """Finds a name's position: exactly, or else by a key that only one of the names has."""

    def __init__(self, names: Iterable[str], key: Callable[[str], str]) -> None:
        self._key = key
        self._exact = {name: position for position, name in enumerate(names)}
        self._alike = defaultdict(list)
        for name, position in self._exact.items():
            self._alike[key(name)].append(position)

    def find(self, name: str) -> int | None:
        """The position of the name, or None."""
        if name in self._exact:
            return self._exact[name]
        alike = self._alike.get(self._key(name), [])
        return alike[0] if len(alike) == 1 else None


class NameArray(np.ndarray):
    """Class names that compare equal to numbers, where plain strings would silently differ.

    >>> np.array(["0", "1", "review"], object).view(NameArray) == 1
    array([False,  True, False])
    """

    def __eq__(self, other: Any) -> Any:
        names, others = np.asarray(self), np.asarray(other)
        if isinstance(other, Number) or others.dtype.kind in "biuf":
            return _keys(names) == _keys(others)
        return names == other

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _keys(values: Any) -> Any:
    distinct, places = np.unique(values.astype(str), return_inverse=True)
    return np.array([class_key(name) for name in distinct.tolist()], str)[places].reshape(
        values.shape
    )
