"""One turn of the loop, which the scheduled flow and the backtest both take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from ..bundle import Bundle
from ..config.params import Params
from ..core.errors import InputError, caution
from ..core.rows import Rows, concatenate
from ..evaluation.outcomes import Outcomes, observe
from .monitor import Check, Monitor
from .policy import Action, decide

_MOST_WINDOW_CELLS = 40_000_000


class Production(Protocol):
    """The rows that have come in: the ledger, or a stream that is being replayed."""

    def unchecked(self) -> tuple[int, int]:
        """How many rows, and labels, have arrived since the last check."""

    def latest(self, count: int, labelled: bool = False) -> Iterator[Rows]:
        """Stream the last `count` rows, or labelled rows, in their order of arrival."""


@dataclass(frozen=True)
class Turn:
    """Checks what has come in, asks the policy what to do, and picks the rows for a refit."""

    champion: Bundle
    production: Production
    params: Params

    @cached_property
    def check(self) -> Check | None:
        """What the monitor saw, if anything is new."""
        rows, labels = self.production.unchecked()
        recent = self._observe(self.recent()) if rows or labels else None
        if recent is None:
            return None
        labelled = self._observe(self._latest(max(labels, self.params.monitor.rows), labelled=True))
        return Monitor(self.params.monitor).check(self.champion, recent, labelled or recent[:0])

    @cached_property
    def action(self) -> Action:
        """What the policy says."""
        if self.check is None:
            return Action.WAIT
        labels = sum(map(len, self._window)) if self.check.alarms else 0
        return decide(self.check, labels, self.params.recalibrate.min_labels)

    def recent(self) -> Iterator[Rows]:
        """All the new rows, and older ones up to `monitor.rows` in all."""
        return self._latest(max(self.production.unchecked()[0], self.params.monitor.rows))

    def window(self) -> Rows:
        """The labelled rows that a refit learns from."""
        window = _joined(self._window)
        if self.params.split.by == "time" and window.times is None:
            window = replace(window, times=np.arange(len(window), dtype=np.float64))
        if (segment := self.champion.segment) is not None:  # files may spell a value differently
            spelt = {segment: self.champion.sets.as_fitted(window.segments[segment])}
            window = replace(window, segments={**window.segments, **spelt})
        return window

    @cached_property
    def _window(self) -> list[Rows]:
        """All new labels and older ones up to `recalibrate.rows`, but no more than a fit uses."""
        wanted = max(self.production.unchecked()[1], self.params.recalibrate.rows)
        most = min(2 * self.params.fit.max_rows, _MOST_WINDOW_CELLS // len(self.champion.classes))
        return list(self._latest(min(wanted, most), labelled=True))

    def _latest(self, count: int, labelled: bool = False) -> Iterator[Rows]:
        contract = self.champion.contract
        for rows in self.production.latest(count, labelled):
            try:
                yield contract.conform(rows, "an earlier file")
            except InputError as error:
                caution(f"Some rows were taken in for another champion, and are left out: {error}")

    def _observe(self, batches: Iterator[Rows]) -> Outcomes | None:
        parts = [observe(self.champion, rows) for rows in batches]
        return Outcomes.join(parts) if parts else None


def _joined(batches: list[Rows]) -> Rows:
    """Join production's batches, though some may lack columns that others have."""
    if any(rows.groups is not None for rows in batches):
        batches = [replace(r, groups=r.ids) if r.groups is None else r for r in batches]
    if any(rows.weights is not None for rows in batches):
        batches = [replace(r, weights=np.ones(len(r))) if r.weights is None else r for r in batches]
    joined = concatenate(batches)
    offered = {name for rows in batches for name in (*rows.present(), *rows.segments)}
    if lost := offered - {*joined.present(), *joined.segments}:
        caution(f"Some recent files lack {', '.join(sorted(lost))}, so the refit does without.")
    return joined
