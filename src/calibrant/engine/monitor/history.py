"""Production's rows as the loop sees them: in periods, from one check to the next."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ...core.errors import InputError, warn
from ...core.hashing import uniform
from ...core.names import NOT_LOGGED
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows, concatenate
from ...model.audit_sample import AuditShare
from ...model.bundle.bundle import Bundle

_THINNING_SEED = 0x7A1  # keeps the draw apart from the split's and the audit's
_MOST_PERIODS = 1000
_ENOUGH_WITHOUT_BACKFILL = 500  # labels
_UNLABELLED_PER_LABEL, _FEWEST_UNLABELLED = 4, 200
_EARLIEST_DATE, _YEAR = 1e8, 365 * 86_400
_WHERE_ABSENT: dict[str, Callable[[Rows], Any]] = {
    "groups": lambda rows: rows.ids,
    "weights": lambda rows: np.ones(len(rows)),
    "versions": lambda rows: np.zeros(len(rows), np.int32),
}


class Arrival(NamedTuple):
    """Some rows, and when they came, in seconds since 1970."""

    rows: Rows
    time: float


@dataclass(frozen=True, kw_only=True)
class Period:
    """The rows that came between two checks, with the labels that they have by now.

    Their order within it is not trusted, since a file may be sorted by anything.
    """

    read: Callable[[], Iterable[Arrival]]
    rows: int
    labels: int
    new_labels: int
    """Those that came since the last check."""
    served_by: Callable[[], Bundle] | None = None
    """What was champion when they came, if not today's."""
    fetch_version: Callable[[int], Bundle] | None = None
    """For rows that were logged with the version that answered them."""
    is_same_fit: bool = True
    """Whether that differs from today's by steering at most."""
    is_backfill: bool = False
    """Whether they came with or after much later rows."""

    def as_served(self, rows: Rows, champion: Bundle) -> Iterator[tuple[Bundle, Rows]]:
        """Some of its rows, in parts, each with the bundle that answered it."""
        versions = np.zeros(len(rows), int) if rows.versions is None else rows.versions
        for version in np.unique(versions).tolist():
            if version and self.fetch_version:
                served = self.fetch_version(version)
            else:
                served = self.served_by() if self.served_by else champion
            yield served, rows[versions == version]


@dataclass(frozen=True, kw_only=True)
class Production:
    """All that has come in: the ledger, a stream that is being replayed, or one file."""

    periods: Callable[[], Iterable[Period]]
    """The newest first."""
    new_rows: int
    new_labels: int
    now: float
    last_check: float = -np.inf


@dataclass(frozen=True)
class History:
    """The latest labelled rows, and a sample of the unlabelled ones of their periods."""

    rows: Rows
    """The oldest period first."""
    period: Array
    """Each row's place among the `periods`, of which 0 is the newest."""
    stands_for: Array
    """How many of production's rows each was sampled from."""
    times: Array
    is_fresh: Array
    """Whether it has a label that no check has seen."""
    periods: dict[int, Period]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Array) -> Self:
        columns = self.rows, self.period, self.stands_for, self.times, self.is_fresh
        return type(self)(*(column[which] for column in columns), self.periods)  # type: ignore[call-arg, arg-type]

    @property
    def is_labelled(self) -> Array:
        """Which rows have a label."""
        return self.rows.labels != NO_LABEL

    @property
    def is_same_fit(self) -> Array:
        """Which rows were served by today's champion, or a version of the same fit."""
        return np.isin(self.period, [n for n, period in self.periods.items() if period.is_same_fit])

    def newest(self, rows: int) -> Array:
        """Which rows are in the fewest of the newest periods that hold this many."""
        place = min(rows, len(self)) - 1
        return self.period <= np.partition(self.period, place)[place]

    def latest(self, labels: int) -> Self:
        """The newest periods, with the oldest of them thinned to leave this many labels."""
        known = self.is_labelled
        if known.sum() <= labels:
            return self
        places = self.period + uniform(self.rows.identities, _THINNING_SEED)
        return self[places < np.partition(places[known], labels)[labels]]


@dataclass(frozen=True)
class Gathering:
    """Which of production's rows to gather."""

    champion: Bundle
    labels: int
    """How many are wanted. The periods that hold them are taken whole."""
    most: int
    """The most labels to take from one period."""
    mature_after: float = 0
    audit: AuditShare | None = None
    """If given, only the rows that it marks are gathered."""

    def history(self, production: Production) -> History | None:
        """The latest rows that are mature, if any of them has a label.

        A backfill counts only for want of later labels, as when rows are logged once mature.
        """
        parts, found, timely = list[History](), 0, 0
        for number, period in enumerate(production.periods()):
            if period.is_backfill and timely >= _ENOUGH_WITHOUT_BACKFILL:
                continue
            if period.labels and (part := self._sample(number, period, production)):
                parts.insert(0, part)
                count = int(part.is_labelled.sum())
                found, timely = found + count, timely + count * (not period.is_backfill)
                if found >= self.labels or len(parts) >= _MOST_PERIODS:
                    break
        return _join(parts) if parts else None

    def _sample(self, number: int, period: Period, production: Production) -> History | None:
        rate = (self.audit and self.audit.audit_rate) or 1
        labels = min(period.labels, rate * period.rows)
        others = min(max(_UNLABELLED_PER_LABEL * labels, _FEWEST_UNLABELLED), self.most / 2)
        shares = np.minimum(
            [others / max(rate * (period.rows - period.labels), 1), self.most / labels], 1
        )
        parts = []
        for rows, arrived in conformed(period.read(), self.champion):
            times = _dates(rows, arrived, production.now)
            share = shares[(rows.labels != NO_LABEL).astype(int)]
            kept = times + self.mature_after <= production.now if self.mature_after else share > 0
            if shares.min() < 1:
                kept &= uniform(rows.identities, _THINNING_SEED + 1) < share
            if self.audit:
                kept &= self.audit.marks(rows.ids)
            is_due = times + self.mature_after > production.last_check
            columns = np.full(len(rows), number), 1 / share, times, is_due & (self.mature_after > 0)
            parts.append(History(rows, *columns, {number: period})[kept])
        if not parts or not (known := (part := _join(parts)).is_labelled).any():
            return None
        is_fresh = known & (part.is_fresh | (np.cumsum(known) <= period.new_labels))
        return _while_labelling(replace(part, is_fresh=is_fresh))


def conformed(arrivals: Iterable[Arrival], champion: Bundle) -> Iterator[Arrival]:
    """The rows that the champion can score."""
    contract = champion.contract
    for rows, time in arrivals:
        try:
            yield Arrival(contract.conform(rows, "an earlier file"), time)
        except InputError as error:
            warn(f"Some rows were taken in for another champion, and are left out: {error}")


def latest_rows(production: Production, champion: Bundle, count: int) -> Iterator[Rows]:
    """Stream the newest periods, with the oldest of them thinned to leave about `count` rows."""
    for period in production.periods():
        share = count / max(period.rows, 1)
        for rows, _ in conformed(period.read(), champion):
            yield rows if share >= 1 else rows[uniform(rows.identities, _THINNING_SEED) < share]
        if (count := count - period.rows) <= 0:
            return


def joined(batches: list[Rows]) -> Rows:
    """Join production's batches, though some may lack groups, weights, versions or a segment."""
    for name, fill in _WHERE_ABSENT.items():
        if any(name in rows.present() for rows in batches):
            batches = [r if name in r.present() else replace(r, **{name: fill(r)}) for r in batches]
    names = dict.fromkeys(name for rows in batches for name in rows.segments)
    if any(len(rows.segments) < len(names) for rows in batches):
        batches = [
            replace(r, segments={n: r.segments.get(n, np.full(len(r), NOT_LOGGED)) for n in names})
            for r in batches
        ]
    return concatenate(batches)


def are_dates(times: Array | None, now: float) -> bool:
    """Whether some times are seconds since 1970, and not a source's own numbers."""
    return times is not None and bool(((times > _EARLIEST_DATE) & (times < now + _YEAR)).all())


def _dates(rows: Rows, arrived: float, now: float) -> Array:
    if rows.times is not None and are_dates(rows.times, now):
        return rows.times
    return np.full(len(rows), arrived)


def _while_labelling(part: History) -> History:
    """Leave out the rows from after the last label's time, whose turn has not come."""
    if (times := part.rows.times) is None:
        return part
    return part[times <= times[part.is_labelled].max()]


def _join(parts: list[History]) -> History:
    if len(parts) == 1:
        return parts[0]
    names = "period", "stands_for", "times", "is_fresh"
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    periods = {number: period for part in parts for number, period in part.periods.items()}
    return History(joined([part.rows for part in parts]), periods=periods, **columns)
