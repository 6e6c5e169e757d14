"""Converting a column of dates and times to seconds since 1970 in UTC.

Arrow parses ISO 8601, and dateutil the rest. The order of day and month is decided here, once for
the whole column, since dateutil would swap them row by row.
"""

from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....core.errors import InputError, RowError
from ....core.numerics import Array
from ....engine.config.data import DataSettings, option
from ..cells import as_strings, matches, shown, to_numpy
from .batch import Batch
from .table import Table

_YEAR_LAST = r"^(?:\pL+,? )?(?P<first>\d\d?)[-/. ]+(?P<second>\d\d?)[-/. ]+(?P<year>\d{4}|\d\d)\b"
_PLAIN_NUMBER = r"^[-+]?[\d,]*\.?[\d,]+([eE][-+]?\d+)?$"
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class TimeReader:
    """Reads one column. A time without a zone is in UTC, and plain numbers stay as they are."""

    def __init__(self, table: Table, column: str, settings: DataSettings) -> None:
        self.column = column
        self._table, self._date_order = table, settings.date_order
        self._numeric: bool | None = None

    def read(self, batch: Batch) -> Array:
        """float64 times, none of them missing."""
        if self._numeric is None:
            first = batch.convert(self.column, lambda column: as_strings(column.slice(0, 1)))
            self._numeric = bool(matches(first, _PLAIN_NUMBER)[0])
        if self._numeric:
            times = batch.numbers(self.column)
        else:
            times = batch.convert(self.column, self._seconds)
        batch.refuse(~np.isfinite(times), [self.column], "the time is missing.")
        return times

    def _seconds(self, column: Any) -> Array:
        if pa.types.is_timestamp(column.type):
            return _timestamp_seconds(column)
        written = strings = as_strings(column)
        if matches(strings, _YEAR_LAST).any():
            strings = _year_first(strings, self._day_first)
        for zone in (None, "UTC"):
            try:
                return _timestamp_seconds(strings.cast(pa.timestamp("us", zone)))
            except pa.ArrowInvalid:
                continue
        encoded = strings.dictionary_encode()
        which = to_numpy(encoded.indices)
        seconds = np.empty(len(encoded.dictionary))
        for position, text in enumerate(encoded.dictionary.to_pylist()):
            try:
                seconds[position] = _parse(text) if text else np.nan
            except (ValueError, ArithmeticError):
                index = int(np.argmax(which == position))
                raise RowError(
                    index,
                    f"{shown(written[index].as_py())} is not a valid date. Write it like "
                    f"2024-01-31 14:00:00+01:00, or check {option('date_order')}.",
                ) from None
        return seconds[which]

    @cached_property
    def _day_first(self) -> bool:
        """Follow the setting, or the first date in the whole column that has a number over 12."""
        if self._date_order:
            return self._date_order == "day_first"
        example, dotted = "", True
        for batch in self._table.batches([self.column]):
            strings = batch.convert(self.column, as_strings)
            parts = pc.extract_regex(strings, _YEAR_LAST)
            first, second = (to_numpy(part.cast(pa.float64())) for part in parts.flatten()[:2])
            if (first > 12).any() or (second > 12).any():
                return bool((first > 12).any())
            dated = ~np.isnan(first)
            dotted &= bool(matches(strings, r"^\D*\d+\.")[dated].all())
            if dated.any() and not example:
                index = int(dated.argmax())
                example = f"{batch.where(index, self.column)}: {shown(strings[index].as_py())}"
        if dotted:  # locales that write 01.02.2024 put the day first
            return True
        raise InputError(
            f"{example} may have the day or the month first. Set {option('date_order')} to "
            "day_first or month_first."
        )


def _timestamp_seconds(column: Any) -> Array:
    ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
    return to_numpy(ticks) / _TICKS_PER_SECOND[column.type.unit]


def _year_first(strings: Any, day_first: bool) -> Any:
    """Rewrite 31/1/24 as 2024-01-31, with two-digit years in 1970 to 2069.

    Arrow's `strptime` is no substitute: it reads 31/2/2024 as the 2nd of March.
    """
    for pattern, replacement in (
        (_YEAR_LAST, r"\3-\2-\1" if day_first else r"\3-\1-\2"),
        (r"^([0-6]\d-\d)", r"20\1"),
        (r"^([7-9]\d-\d)", r"19\1"),
        (r"^(\d{4})-(\d)-", r"\1-0\2-"),
        (r"^(\d{4}-\d\d)-(\d)\b", r"\1-0\2"),
    ):
        strings = pc.replace_substring_regex(strings, pattern, replacement, max_replacements=1)
    return strings


def _parse(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        from dateutil import parser  # type: ignore[import-untyped, unused-ignore]

        if text[:4].isdigit() and text[4:5] in "-/." and int(text[5:7].strip("-/.") or 1) > 12:
            raise  # dateutil would swap the month and the day
        moment = parser.parse(text, default=datetime.min, tzinfos=_offset)
        if moment.year == datetime.min.year:
            raise ValueError("it has no year") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _offset(zone: str | None, seconds: int | None) -> int:
    if zone and seconds is None:
        raise ValueError("names such as CST stand for several zones")
    return seconds or 0
