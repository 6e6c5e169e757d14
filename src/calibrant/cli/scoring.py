"""Writing a file's predictions, under the guard and the review capacity."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..adapters.files.results import Results, results_of, write_results
from ..adapters.system.compute import map_ordered
from ..core.errors import captured_warnings
from ..core.numerics import Array
from ..core.rows import Rows
from ..engine.evaluate.outcomes import calibrate_rows, join
from ..model.bundle.bundle import Bundle
from ..model.bundle.guard import Cusum, decide_guarded, drift_scores
from ..model.promises.action_promises import queue_of
from ..model.promises.capacity import Queue, ReviewBudget

_COUNTED = {"guarded": "guarded", "accepted": "accept", "unfamiliar": "unfamiliar"}
_COUNTED |= {"audited": "audit", "reviewed": "review"}


class _Pending(NamedTuple):
    """What is needed of a batch to judge the file as a whole."""

    drift: tuple[Array, Array | None, Array | None] | None
    """The rows' drift scores, groups and times."""
    queue: Queue | None
    rows: int


class _Marks(NamedTuple):
    """What that judgement made of a batch's rows."""

    guarded: Array
    denied: Array


class _RewriteError(Exception):
    """Abandons a file that was written as if no row were guarded, or denied a review."""


@dataclass(frozen=True)
class Scorer:
    """Applies a bundle to a file's batches, locally or on Dask."""

    bundle: Bundle
    alpha: float | None = None
    holds_back: bool = False
    """Whether the guard is on. Otherwise it only marks the rows."""
    id_prefix: str = ""
    """The audit sample is drawn from the ids as the store will have them."""

    def write(
        self,
        batches: Iterable[Rows],
        again: Callable[[], Iterable[Rows]],
        output: Path,
        scheduler: str | None = None,
    ) -> dict[str, int]:
        """Write each row's prediction, and count the rows by decision.

        The guard takes the rows in the order of their times, or else all at once, as the capacity
        does. So they are judged only at the end, and read `again` if that changes any answer.
        """
        try:
            return self._write(((rows, None) for rows in batches), output, scheduler)
        except _RewriteError as error:
            [marks] = error.args
            with captured_warnings():  # the first reading gave them
                return self._write(zip(again(), marks, strict=True), output, scheduler)

    def __call__(self, batch: tuple[Rows, _Marks | None]) -> tuple[Results, _Pending | None]:
        """A batch's results, and what is needed to judge it, if that has yet to be done."""
        bundle, (rows, marks) = self.bundle, batch
        calibrated, ids = calibrate_rows(bundle, rows), rows.with_id_prefix(self.id_prefix).ids
        if marks:
            calibrated.is_denied, guarded = marks.denied, marks.guarded
            answer = decide_guarded(bundle, calibrated, guarded, self.holds_back, self.alpha, ids)
            return results_of(rows, answer), None
        drift = queue = None
        if bundle.baseline:
            drift = drift_scores(bundle, calibrated, rows.features), rows.groups, rows.times
        if bundle.actions and bundle.review_capacity:
            queue = queue_of(bundle.actions, calibrated)
        results = results_of(rows, bundle.decide(calibrated, self.alpha, ids))
        return results, _Pending(drift, queue, len(rows))

    def _judge(self, seen: list[_Pending]) -> None:
        ends = np.cumsum([one.rows for one in seen])
        guarded = denied = np.zeros(ends[-1], bool)
        if baseline := self.bundle.baseline:
            drifts = zip(*filter(None, (one.drift for one in seen)), strict=True)
            guarded = Cusum().update(baseline, *(join(list(column)) for column in drifts))
        if capacity := self.bundle.review_capacity:
            queues = zip(*filter(None, (one.queue for one in seen)), strict=True)
            queue = Queue(*map(np.concatenate, queues))
            asking = queue.is_asking | (guarded & self.holds_back)
            denied = ReviewBudget().deny(capacity, queue._replace(is_asking=asking))
        if guarded.any() or denied.any():
            raise _RewriteError(
                list(map(_Marks, *(np.split(v, ends[:-1]) for v in (guarded, denied))))
            )

    def _write(
        self, batches: Iterable[tuple[Rows, _Marks | None]], output: Path, scheduler: str | None
    ) -> dict[str, int]:
        counts, seen = Counter[str](), list[_Pending]()

        def counted() -> Iterator[Results]:
            for results, pending in map_ordered(self, batches, scheduler):
                counts.update(rows=len(results["id"]))
                counts.update(
                    {
                        n: sum(map(bool, results[k]))
                        if isinstance(results[k], list)
                        else int(results[k].sum())
                        for n, k in _COUNTED.items()
                        if k in results
                    }
                )
                seen.extend(filter(None, [pending]))
                yield results
            if seen:
                self._judge(seen)

        write_results(output, counted())
        return dict(counts)
