"""Parsing the durations in settings, and formatting durations and times for messages."""

import re
from datetime import UTC, datetime

TIME_FORMAT = "%Y-%m-%d %H:%M UTC"

_UNITS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}


def seconds_in(text: str) -> float:
    """Parse a duration, given as a number and a unit.

    >>> seconds_in("60d"), seconds_in("1.5 hours")
    (5184000.0, 5400.0)
    """
    if parts := re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]+)", text.strip()):
        for name, seconds in _UNITS.items():
            # A bare "m" could be months.
            if parts[2] != "m" and f"{name}s".startswith(parts[2]):
                return float(parts[1]) * seconds
    raise ValueError(
        f"It must be a number and a unit (w, d, h, min or s), such as 60d, not {text!r}."
    )


def in_words(seconds: float) -> str:
    """Format a duration, rounded down to whole days, hours or minutes.

    >>> in_words(200_000), in_words(3600), in_words(20)
    ('2 days', '1 hour', 'under a minute')
    """
    for name in ("day", "hour", "minute"):
        if (count := int(seconds // _UNITS[name])) > 0:
            return f"{count:,} {name}{'s' * (count > 1)}"
    return "under a minute"


def as_date(seconds: float) -> str:
    """Format a Unix timestamp.

    >>> as_date(90_000)
    '1970-01-02 01:00 UTC'
    """
    return datetime.fromtimestamp(seconds, UTC).strftime(TIME_FORMAT)
