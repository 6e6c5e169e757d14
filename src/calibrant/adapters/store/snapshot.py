"""The ledger as the loop reads it: in periods, less what a rollback has disowned."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.numerics import Array
from ...core.rows import NO_LABEL
from ...engine.loop.periods import Delivery, Group, in_periods
from ...engine.monitor.history import Arrival, Period, Production
from ...model.bundle.bundle import Bundle
from ..files.rows import stream_rows
from .database import DATABASE, rows_file, transaction
from .entries import read_facts


class Served(NamedTuple):
    """What the ledger must know of the versions that served its rows, by their numbers."""

    champion: int
    fetch: Callable[[int], Bundle]
    same_fit: Collection[int] = ()
    """Those that the champion was steered from."""
    rolled_back: Collection[int] = ()
    rolled_back_at: float = -math.inf
    """When the last of those was, in seconds since 1970."""


class Checked(NamedTuple):
    """What a check saw, and left as champion."""

    last_delivery: int
    at: float
    checked: int
    champion: int


@dataclass(frozen=True)
class Snapshot:
    """One base model's deliveries of rows, and the checks between them."""

    folder: Path
    deliveries: list[Delivery]
    checks: list[Checked]

    def backfills(self) -> list[Delivery]:
        """The deliveries since the last check whose rows are dated well before others."""
        late = (one for group in self._groups if group.is_backfill for one in group.members)
        return [delivery for delivery in late if delivery.number > self._checked]

    def production(self, served: Served, new_labels: int) -> Production:
        """A rollback disowns the labels that had come by then, with the rows of their time."""
        spent = max(
            (c.last_delivery for c in self.checks if c.champion in served.rolled_back), default=0
        )
        groups = [
            group
            for group in self._groups
            if all(max(one.number, one.first_label or math.inf) > spent for one in group.members)
        ]
        period = cache(lambda place: self._period(groups[place], served))
        places = range(len(groups))
        new = (
            p for p in places if groups[p].check == len(self.checks) and not groups[p].is_backfill
        )
        return Production(
            periods=lambda: (one for one in map(period, places) if one.rows),
            new_rows=sum(period(place).rows for place in new),
            new_labels=new_labels,
            now=time.time(),
            last_check=self.checks[-1].at if self.checks else -math.inf,
        )

    @cached_property
    def _groups(self) -> list[Group]:
        return in_periods(self.deliveries, [check.last_delivery for check in self.checks])

    @property
    def _checked(self) -> int:
        return self.checks[-1].last_delivery if self.checks else 0

    def _period(self, group: Group, served: Served) -> Period:
        is_new = group.check == len(self.checks)
        number = served.champion if is_new else self.checks[group.check].checked
        period = Period(
            read=partial(self._arrivals, group.members),
            rows=sum(one.rows for one in group.members),
            labels=sum(one.labelled for one in group.members),
            new_labels=sum(map(self._new_labels, group.members)),
            served_by=None if number == served.champion else partial(served.fetch, number),
            fetch_version=served.fetch,
            is_backfill=group.is_backfill,
            is_same_fit=number == served.champion or number in served.same_fit,
        )
        if not self._has_labels_from(served.rolled_back_at, group):
            return period
        later = partial(self._arrivals, group.members, served.rolled_back_at)
        sizes = [(len(rows), (rows.labels != NO_LABEL).sum()) for rows, _ in later()]
        rows, labels = np.sum(sizes, axis=0).tolist() if sizes else (0, 0)
        fresh = min(period.new_labels, labels)
        return replace(period, read=later, rows=rows, labels=labels, new_labels=fresh)

    def _has_labels_from(self, moment: float, group: Group) -> bool:
        """Any such were taken in by the first check after it."""
        last = next((c.last_delivery for c in self.checks if c.at > moment), math.inf)
        early = (one for one in group.members if one.first_label and one.first_label <= last)
        return moment > -math.inf and any(
            ((facts["at"] <= moment) & (facts["label"] != NO_LABEL)).any()
            for facts in map(self._facts, early)
        )

    def _new_labels(self, delivery: Delivery) -> int:
        if delivery.number > self._checked:
            return delivery.labelled
        if (delivery.last_label or 0) <= self._checked:
            return 0
        facts = self._facts(delivery)
        return int(((facts["since"] > self._checked) & (facts["label"] != NO_LABEL)).sum())

    def _arrivals(
        self, deliveries: list[Delivery], after: float | None = None
    ) -> Iterator[Arrival]:
        for delivery in deliveries:
            facts, end = self._facts(delivery), 0
            for rows in stream_rows(rows_file(self.folder, delivery.number)):
                own, end = facts[end : end + len(rows)], end + len(rows)
                rows = replace(rows, labels=own["label"].astype(np.int64))
                if after is not None:
                    came = delivery.at if rows.versions is None else np.asarray(rows.times)
                    rows = rows[(came > after) & ((own["at"] > after) | (own["label"] == NO_LABEL))]
                if len(rows):
                    yield Arrival(rows, delivery.at)

    def _facts(self, delivery: Delivery) -> Array:
        with transaction(self.folder / DATABASE) as database:
            return np.asarray(read_facts(database, delivery.number))
