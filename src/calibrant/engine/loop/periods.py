"""Sorting deliveries into periods: by the check that followed them, and by their rows' dates."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

_GAP = 7 * 86_400  # between dates, beyond which rows are of another time


class Delivery(NamedTuple):
    """What one reading of one file added."""

    number: int
    file: str
    digest: str
    model: str
    rows: int
    labels: int
    at: float
    """When the file was last written, in seconds since 1970."""
    taken: float
    first_date: float | None
    last_date: float | None
    labelled: int
    """How many of its rows have a label by now."""
    first_label: int | None
    last_label: int | None
    """The numbers of the deliveries that brought those."""

    @property
    def dates(self) -> list[float]:
        """Those between which most of its new rows lie, if they have any."""
        return [date for date in (self.first_date, self.last_date) if date is not None]


class Group(NamedTuple):
    """The deliveries of one period."""

    check: int
    """The place of the check that followed them."""
    members: list[Delivery]
    is_backfill: bool = False

    @property
    def dates(self) -> tuple[float, float]:
        """The first and the last."""
        dates = [date for member in self.members for date in member.dates]
        return min(dates), max(dates)


def in_periods(deliveries: Sequence[Delivery], ends: Sequence[int]) -> list[Group]:
    """The newest first. `ends` are the numbers of the last deliveries that each check saw.

    Rows that come with or after much later ones are a backfill, and go where their dates put them.
    """
    runs = groupby(deliveries, lambda delivery: bisect_left(ends, delivery.number))
    placed, latest = list[tuple[float, Group]](), float("-inf")
    for run in (Group(check, list(members)) for check, members in runs):
        if not all(member.dates for member in run.members):
            placed.append((latest, run))
            continue
        for part in reversed(list(_split_at_gaps(run))):
            is_backfill, latest = part.dates[1] + _GAP < latest, max(latest, part.dates[1])
            place = part.dates[1] if is_backfill else latest
            placed.append((place, part._replace(is_backfill=is_backfill)))
    return [group for _, group in sorted(placed, key=lambda pair: pair[0])][::-1]


def _split_at_gaps(run: Group) -> Iterator[Group]:
    first, *others = sorted(run.members, key=lambda member: member.dates)
    part = Group(run.check, [first])
    for member in others:
        if Group(run.check, [member]).dates[0] > part.dates[1] + _GAP:
            yield part
            part = Group(run.check, [])
        part.members.append(member)
    yield part
