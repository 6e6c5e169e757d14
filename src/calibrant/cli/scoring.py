"""Writing a file's predictions, under the guard."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..adapters.files.results import Results, results_of, write_results
from ..adapters.system.compute import map_ordered
from ..core.errors import captured_warnings
from ..core.numerics import Array
from ..core.rows import Rows
from ..engine.evaluate.outcomes import calibrate_rows, join
from ..model.bundle.bundle import Bundle
from ..model.bundle.guard import Cusum, decide_guarded, drift_scores

_COUNTED = {"accepted": "accept", "unfamiliar": "unfamiliar", "audited": "audit"}
_Drift = tuple[Array, Array | None, Array | None]
"""Some rows' drift scores, groups and times."""


class _TrippedError(Exception):
    """Abandons a file that was written as if the guard had not tripped."""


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

        The guard takes the rows in the order of their times, or else all at once. So it can judge
        them only at the end, and if it trips they are read `again`.
        """
        try:
            return self._write(((rows, None) for rows in batches), output, scheduler)
        except _TrippedError as tripped:
            with captured_warnings():  # the first reading gave them
                return self._write(zip(again(), *tripped.args, strict=True), output, scheduler)

    def __call__(self, batch: tuple[Rows, Array | None]) -> tuple[Results, _Drift | None]:
        """A batch's results, and what the guard needs if it has yet to say which are `guarded`."""
        bundle, (rows, guarded) = self.bundle, batch
        calibrated, ids = calibrate_rows(bundle, rows), rows.with_id_prefix(self.id_prefix).ids
        if guarded is not None:
            answer = decide_guarded(bundle, calibrated, guarded, self.holds_back, self.alpha, ids)
            return results_of(rows, answer), None
        results = results_of(rows, bundle.decide(calibrated, self.alpha, ids))
        if bundle.baseline is None:
            return results, None
        return results, (drift_scores(bundle, calibrated, rows.features), rows.groups, rows.times)

    def _write(
        self, batches: Iterable[tuple[Rows, Array | None]], output: Path, scheduler: str | None
    ) -> dict[str, int]:
        counts, seen = Counter[str](), list[_Drift]()

        def counted() -> Iterator[Results]:
            for results, drift in map_ordered(self, batches, scheduler):
                counts.update(rows=len(results["id"]), guarded=int(results["guarded"].sum()))
                counts.update({name: int(results[key].sum()) for name, key in _COUNTED.items()})
                seen.extend(filter(None, [drift]))
                yield results
            if seen and self.bundle.baseline:
                scores, groups, times = (join(list(column)) for column in zip(*seen, strict=True))
                if (guarded := Cusum().update(self.bundle.baseline, scores, groups, times)).any():
                    ends = np.cumsum([len(part) for part, *_ in seen])
                    raise _TrippedError(np.split(guarded, ends[:-1]))

        write_results(output, counted())
        return dict(counts)
