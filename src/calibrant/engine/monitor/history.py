"""Production's rows in periods, from one check to the next, and samples of their history."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ...core.errors import InputError, warn
from ...core.hashing import uniform
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows, joined
from ...model.audit_sample import AuditShare
from ...model.bundle.bundle import Bundle

_SUBSAMPLING_SEED = 0x7A1  # makes subsampling independent of the split and of the audit
_MAX_PERIODS = 1000
_ENOUGH_WITHOUT_BACKFILL = 500  # labels
_UNLABELLED_PER_LABEL, _MIN_UNLABELLED = 4, 200
_EARLIEST_DATE, _YEAR = 1e8, 365 * 86_400
TIME_ZONES = 86_400
"""The seconds by which a local time that was read as UTC may be ahead."""


class Arrival(NamedTuple):
    """Some rows, and when they arrived, in seconds since 1970."""

    rows: Rows
    time: float


@dataclass(frozen=True, kw_only=True)
class Period:
    """The rows that arrived between two checks, with the labels that they have so far.

    Their order within it is not trusted, since a file may be sorted by anything.
    """

    read: Callable[[], Iterable[Arrival]]
    rows: int
    labels: int
    new_labels: int
    """How many of the labels arrived since the last check."""
    served_by: Callable[[], Bundle] | None = None
    """Loads the champion of that time, if it is not the current one."""
    fetch_version: Callable[[int], Bundle] | None = None
    """Loads a version, for rows that were logged with the number of the one that served them."""
    is_same_fit: bool = True
    """Whether the champion of that time differs from the current one only by online updates."""
    is_backfill: bool = False
    """Whether the rows arrived with or after others that are dated much later."""

    def as_served(self, rows: Rows, champion: Bundle) -> Iterator[tuple[Bundle, Rows]]:
        """Split some of this period's rows by the bundle that served them."""
        versions = np.zeros(len(rows), int) if rows.versions is None else rows.versions
        for version in np.unique(versions).tolist():
            if version and self.fetch_version:
                served = self.fetch_version(version)
            else:
                served = self.served_by() if self.served_by else champion
            yield served, rows[versions == version]


@dataclass(frozen=True, kw_only=True)
class Production:
    """All the rows so far, from the store, from a stream that is being replayed, or from a file."""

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
    """Each row's index among the `periods`, of which 0 is the newest."""
    sampling_weight: Array
    """Each row's sampling weight: how many of production's rows it represents."""
    times: Array
    is_fresh: Array
    """Whether each row has a label that no check has seen."""
    periods: dict[int, Period]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Array) -> Self:
        columns = self.rows, self.period, self.sampling_weight, self.times, self.is_fresh
        return type(self)(*(column[which] for column in columns), self.periods)  # type: ignore[call-arg, arg-type]

    @property
    def is_labelled(self) -> Array:
        """Which rows have a label."""
        return self.rows.labels != NO_LABEL

    @property
    def is_same_fit(self) -> Array:
        """Which rows were served by the current champion, or a version of the same fit."""
        return np.isin(self.period, [n for n, period in self.periods.items() if period.is_same_fit])

    def newest(self, rows: int) -> Array:
        """Which rows are in the newest periods, taking just enough periods to hold this many."""
        place = min(rows, len(self)) - 1
        return self.period <= np.partition(self.period, place)[place]

    def latest(self, labels: int) -> Self:
        """The newest periods, with the oldest of them subsampled to leave this many labels."""
        known = self.is_labelled
        if known.sum() <= labels:
            return self
        places = self.period + uniform(self.rows.identities, _SUBSAMPLING_SEED)
        return self[places < np.partition(places[known], labels)[labels]]


@dataclass(frozen=True)
class HistorySampler:
    """The settings for sampling a `History` from production's rows."""

    champion: Bundle
    labels: int
    """How many labels are wanted. The periods that hold them are taken whole."""
    most: int
    """The most labels to take from one period."""
    mature_after: float = 0
    audit: AuditShare | None = None
    """If given, only the rows in this audit sample are taken."""

    def history(self, production: Production) -> History | None:
        """The latest rows that are mature, if any of them has a label.

        A backfill is used only if later labels are too few, as when rows are logged once mature.
        """
        parts, found, timely = list[History](), 0, 0
        for number, period in enumerate(production.periods()):
            if period.is_backfill and timely >= _ENOUGH_WITHOUT_BACKFILL:
                continue
            if period.labels and (part := self._sample(number, period, production)):
                parts.insert(0, part)
                count = int(part.is_labelled.sum())
                found, timely = found + count, timely + count * (not period.is_backfill)
                if found >= self.labels or len(parts) >= _MAX_PERIODS:
                    break
        return _join(parts) if parts else None

    def _sample(self, number: int, period: Period, production: Production) -> History | None:
        """Subsample one period, with separate rates for its unlabelled and its labelled rows."""
        rate = (self.audit and self.audit.audit_rate) or 1
        labels = min(period.labels, rate * period.rows)
        others = min(max(_UNLABELLED_PER_LABEL * labels, _MIN_UNLABELLED), self.most / 2)
        shares = np.minimum(
            [others / max(rate * (period.rows - period.labels), 1), self.most / labels], 1
        )
        parts = []
        for rows, arrived in conforming(period.read(), self.champion):
            times = _dates(rows, arrived, production.now)
            share = shares[(rows.labels != NO_LABEL).astype(int)]
            kept = times + self.mature_after <= production.now if self.mature_after else share > 0
            if shares.min() < 1:
                kept &= uniform(rows.identities, _SUBSAMPLING_SEED + 1) < share
            if self.audit:
                kept &= self.audit.marks(rows.ids)
            is_due = times + self.mature_after > production.last_check
            columns = np.full(len(rows), number), 1 / share, times, is_due & (self.mature_after > 0)
            parts.append(History(rows, *columns, {number: period})[kept])
        if not parts or not (known := (part := _join(parts)).is_labelled).any():
            return None
        is_fresh = known & (part.is_fresh | (np.cumsum(known) <= period.new_labels))
        return _until_last_label(replace(part, is_fresh=is_fresh))


def latest_rows(production: Production, champion: Bundle, count: int) -> Iterator[Rows]:
    """Stream the newest periods, with the oldest of them subsampled to leave about `count` rows."""
    for period in production.periods():
        share = count / max(period.rows, 1)
        for rows, _ in conforming(period.read(), champion):
            yield rows if share >= 1 else rows[uniform(rows.identities, _SUBSAMPLING_SEED) < share]
        if (count := count - period.rows) <= 0:
            return


def are_dates(times: Array | None, now: float) -> bool:
    """Whether some times are seconds since 1970, and not other numbers such as a row counter."""
    return times is not None and bool(((times > _EARLIEST_DATE) & (times < now + _YEAR)).all())


def conforming(arrivals: Iterable[Arrival], champion: Bundle) -> Iterator[Arrival]:
    """The rows that meet the champion's input contract. Others are skipped with a warning."""
    contract = champion.contract
    for rows, time in arrivals:
        try:
            yield Arrival(contract.conform(rows, "an earlier file"), time)
        except InputError as error:
            warn(f"Some rows were stored for another champion, and are left out: {error}")


def _dates(rows: Rows, arrived: float, now: float) -> Array:
    if rows.times is not None and are_dates(rows.times, now):
        return rows.times
    return np.full(len(rows), arrived)


def _until_last_label(part: History) -> History:
    """Leave out the rows later than the last labelled one, since labelling has not reached them."""
    if (times := part.rows.times) is None:
        return part
    return part[times <= times[part.is_labelled].max()]


def _join(parts: list[History]) -> History:
    if len(parts) == 1:
        return parts[0]
    names = "period", "sampling_weight", "times", "is_fresh"
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    periods = {number: period for part in parts for number, period in part.periods.items()}
    return History(joined([part.rows for part in parts]), periods=periods, **columns)
