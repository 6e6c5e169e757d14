"""Production's batches, sorted into periods: from one check to the next, and by their dates.

The store and `replay` each hand the loop a `Snapshot`, so both are read by these rules.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows
from ...model.bundle.bundle import Bundle
from ..monitor.history import Arrival, Period, Production

_GAP = 7 * 86_400  # seconds between dates, beyond which rows belong to another period
Resemblances = Mapping[int, str | None]
"""By their numbers, the other base model whose scores some batches seem to hold, or None."""


class PredictionBatch(NamedTuple):
    """Predictions that arrived together. Batches of labels are numbered in the same sequence."""

    number: int
    rows: int
    received: float
    """In seconds since 1970, like every time here."""
    labelled: int
    """How many of its rows have a label by now."""
    new_labels: int
    """How many of those came after the last check."""
    first_label: int | None = None
    """The number of the batch that brought the earliest."""
    dates: tuple[float, float] | None = None
    """The dates between which most of its rows lie, if they have any."""
    source: str = ""
    is_named: bool = True
    """Whether its sender said which base model made the scores."""
    resembles: str | None = None
    """The other base model whose scores it seems to hold, in which case it is set aside."""


class Checkpoint(NamedTuple):
    """Where a past check stands in that sequence."""

    last_batch: int
    at: float
    checked: int
    """The version whose rows it checked."""
    champion: int
    """The champion afterwards."""


class Lineage(NamedTuple):
    """The versions that have served, by their numbers."""

    champion: int
    fetch: Callable[[int], Bundle]
    same_fit: Collection[int] = ()
    """Those from which online updates led to the champion."""
    rolled_back: Collection[int] = ()
    rolled_back_at: float = -math.inf
    """When the last of those was rolled back."""


class _Group(NamedTuple):
    """The batches of one period."""

    check: int
    """The index of the check that followed them."""
    batches: list[PredictionBatch]
    is_backfill: bool = False

    @property
    def end(self) -> float:
        return max(batch.dates[1] for batch in self.batches if batch.dates)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """One base model's predictions and labels at one moment, with the checks so far."""

    batches: Sequence[PredictionBatch]
    read: Callable[[PredictionBatch], Iterable[tuple[Rows, Array]]]
    """Streams a batch's rows with their labels, and the time at which each label was given."""
    now: float
    checks: Sequence[Checkpoint] = ()

    @property
    def new_labels(self) -> int:
        """How many of its rows have had a label since the last check, unless they are set aside."""
        return sum(batch.new_labels for batch in self.batches if not batch.resembles)

    def screened(self, resembles: Resemblances) -> Self:
        """The same, with some batches set aside or cleared."""
        batches = [b._replace(resembles=resembles.get(b.number, b.resembles)) for b in self.batches]
        return replace(self, batches=batches)

    def unnamed(self) -> list[list[PredictionBatch]]:
        """The batches that named no base model, for each period in which something is new."""
        found = ((check, [b for b in run if not b.is_named]) for check, run in self._by_check())
        return [
            batches
            for check, batches in found
            if any(check == len(self.checks) or batch.new_labels for batch in batches)
        ]

    def backfills(self) -> list[PredictionBatch]:
        """The batches since the last check whose rows are dated well before others."""
        late = (group for group in self._groups if group.is_backfill and self._is_new(group))
        return [batch for group in late for batch in group.batches]

    def production(self, lineage: Lineage) -> Production:
        """The rows by period. A rollback discards the labels that had come, with their rows."""
        undone = (one.last_batch for one in self.checks if one.champion in lineage.rolled_back)
        discarded = max(undone, default=0)
        groups = [
            group
            for group in self._groups
            if all(max(b.number, b.first_label or math.inf) > discarded for b in group.batches)
        ]
        period = cache(lambda index: self._period(groups[index], lineage))
        new = (i for i, group in enumerate(groups) if self._is_new(group) and not group.is_backfill)
        return Production(
            periods=lambda: (one for one in map(period, range(len(groups))) if one.rows),
            new_rows=sum(period(index).rows for index in new),
            new_labels=self.new_labels,
            now=self.now,
            last_check=self.checks[-1].at if self.checks else -math.inf,
        )

    @cached_property
    def _groups(self) -> list[_Group]:
        """The newest first. Rows that come with or after much later ones go by their dates."""
        placed, latest = list[tuple[float, _Group]](), -math.inf
        for check, run in self._by_check():
            group = _Group(check, [batch for batch in run if not batch.resembles])
            if not all(batch.dates for batch in group.batches):
                placed.append((latest, group))
                continue
            for part in reversed(_split_at_gaps(group)):
                is_backfill, latest = part.end + _GAP < latest, max(latest, part.end)
                place = part.end if is_backfill else latest
                placed.append((place, part._replace(is_backfill=is_backfill)))
        return [group for _, group in sorted(placed, key=lambda pair: pair[0])][::-1]

    def _by_check(self) -> Iterator[tuple[int, Iterator[PredictionBatch]]]:
        ends = [check.last_batch for check in self.checks]
        return groupby(self.batches, lambda batch: bisect_left(ends, batch.number))

    def _is_new(self, group: _Group) -> bool:
        return group.check == len(self.checks)

    def _period(self, group: _Group, lineage: Lineage) -> Period:
        served = lineage.champion if self._is_new(group) else self.checks[group.check].checked
        period = Period(
            read=partial(self._arrivals, group),
            rows=sum(batch.rows for batch in group.batches),
            labels=sum(batch.labelled for batch in group.batches),
            new_labels=sum(batch.new_labels for batch in group.batches),
            served_by=None if served == lineage.champion else partial(lineage.fetch, served),
            fetch_version=lineage.fetch,
            is_backfill=group.is_backfill,
            is_same_fit=served == lineage.champion or served in lineage.same_fit,
        )
        if not self._had_labels_by(lineage.rolled_back_at, group):
            return period
        later = partial(self._arrivals, group, lineage.rolled_back_at)
        sizes = [(len(rows), (rows.labels != NO_LABEL).sum()) for rows, _ in later()]
        rows, labels = np.sum(sizes, axis=0).tolist() if sizes else (0, 0)
        new_labels = min(period.new_labels, labels)
        return replace(period, read=later, rows=rows, labels=labels, new_labels=new_labels)

    def _had_labels_by(self, moment: float, group: _Group) -> bool:
        """Any such label was stored before the first check after that moment."""
        if moment == -math.inf:
            return False
        last = next((check.last_batch for check in self.checks if check.at > moment), math.inf)
        early = (one for one in group.batches if one.first_label and one.first_label <= last)
        return any(
            ((labelled_at <= moment) & (rows.labels != NO_LABEL)).any()
            for batch in early
            for rows, labelled_at in self.read(batch)
        )

    def _arrivals(self, group: _Group, after: float | None = None) -> Iterator[Arrival]:
        for batch in group.batches:
            for rows, labelled_at in self.read(batch):
                if after is not None:
                    came = batch.received if rows.versions is None else np.asarray(rows.times)
                    rows = rows[
                        (came > after) & ((labelled_at > after) | (rows.labels == NO_LABEL))
                    ]
                if len(rows):
                    yield Arrival(rows, batch.received)


def _split_at_gaps(group: _Group) -> list[_Group]:
    parts = list[_Group]()
    for batch in sorted(group.batches, key=lambda batch: batch.dates or ()):
        if not parts or (batch.dates and batch.dates[0] > parts[-1].end + _GAP):
            parts.append(_Group(group.check, []))
        parts[-1].batches.append(batch)
    return parts
