"""Where forecasts miss: for the event, and in each predicted class, cluster and segment."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..bundle import Bundle
from ..core.hashing import find_hashes, hash_text
from ..core.names import group_keys
from ..core.numerics import Array
from ..evaluation.findings import share
from ..evaluation.outcomes import NO_CLUSTER, Outcomes
from ..metrics.intervals import rate_exceeds
from .signals import Signal

_LEAST_SHARE = 0.25  # of a small rate, by which it must be off to matter
_UNLIKE_REFERENCE = 0.02


@dataclass(frozen=True)
class _Cells:
    """Rows sorted into numbered cells, here and in the reference."""

    old: Array
    """Negative for a row in none of them."""
    new: Array
    names: Sequence[str]
    """Each cell's rows, in words."""
    is_new: Array | bool = False
    """Whether the reference has never had such rows."""


def by_scope(
    bundle: Bundle, old: Outcomes, new: Outcomes, segments: Mapping[str, Array], min_harm: float
) -> Iterator[Signal]:
    """One signal for each way to divide the rows, about its worst part."""
    positive = bundle.schema.positive(bundle.class_prior)
    old, new = old.about(positive), new.about(positive)
    event = "The predicted class" if positive is None else f"“{bundle.classes[positive]}”"
    predicted = [f"rows predicted as “{name}”" for name in bundle.classes]

    def worst(name: str, cells: _Cells, tries: int = 1) -> Signal:
        return _worst(name, old, new, cells, event, min_harm, tries)

    def divided(cells: _Cells) -> _Cells:
        """Of two classes, errors on the two sides of a half would cancel."""
        if positive is None:
            return cells
        names = [name.replace("rows", side, 1) for name in cells.names for side in predicted]
        is_new = np.broadcast_to(cells.is_new, len(cells.names)).repeat(2)
        return _Cells(2 * cells.old + old.predicted, 2 * cells.new + new.predicted, names, is_new)

    if positive is not None:
        yield worst("event_rate", _Cells(0 * old.label, 0 * new.label, ["all rows"]))
    if positive is None or np.ptp(new.predicted):
        yield worst("calibration_in_class", _Cells(old.predicted, new.predicted, predicted))
    if bundle.clustering is not None and NO_CLUSTER not in (old.cluster.min(), new.cluster.min()):
        names = [f"rows in cluster {n}" for n in range(len(bundle.clustering.centres_))]
        yield worst("calibration_in_cluster", divided(_Cells(old.cluster, new.cluster, names)))
    for name, values in segments.items():
        cells = _segment(name, values, old.segments.get(name), len(old))
        yield worst(f"calibration_in_segment:{name}", divided(cells), len(segments))


def _segment(name: str, values: Array, reference: Array | None, rows: int) -> _Cells:
    hashes, first, which = np.unique(hash_text(group_keys(values)), True, True)
    old = np.full(rows, -1) if reference is None else find_hashes(reference, hashes)
    names = [f"rows in {name} {value or '(blank)'}" for value in values[first]]
    return _Cells(old, which, names, ~np.isin(np.arange(len(names)), old))


def _rates(rows: Outcomes, cells: Array, count: int) -> tuple[Array, Array, Array]:
    """Each cell's forecast rate, its observed rate, and the trials that it is worth."""
    inside = cells >= 0
    cells, sampling = cells[inside].astype(np.int64), rows.sampling[inside]
    events, trials = sampling.counts_by(cells, rows.happened[inside], count)
    total = np.bincount(cells, sampling.weigh(np.ones(len(cells))), count)
    forecast = np.bincount(cells, sampling.weigh(rows.forecast[inside]), count)
    forecast = np.clip(forecast / np.maximum(total, 1e-300), 1e-6, 1 - 1e-6)
    return forecast, events / np.maximum(trials, 1e-9), trials


def _worst(
    name: str, old: Outcomes, new: Outcomes, cells: _Cells, event: str, min_harm: float, tries: int
) -> Signal:
    """A cell counts if its forecast clearly misses, and by more than it did in the reference.

    The reference is small, and can only hint at a rare event's rate. So it is asked leniently.
    """
    from scipy.special import ndtr

    forecast, observed, trials = _rates(new, cells.new, len(cells.names))
    was_forecast, was_observed, old_trials = _rates(old, cells.old, len(cells.names))
    gap, tries = observed - forecast, tries * int(np.count_nonzero(trials))
    chance = 2 * np.minimum(
        rate_exceeds(observed * trials, trials, forecast),
        rate_exceeds((1 - observed) * trials, trials, 1 - forecast),
    )
    growth = np.sign(gap) * (gap - (was_observed - was_forecast))
    variance = _variance(forecast, observed, trials) + _variance(
        was_forecast, was_observed, old_trials
    )
    least = np.minimum(min_harm, _LEAST_SHARE * np.minimum(forecast, 1 - forecast))
    has_grown = ndtr(-growth / np.sqrt(variance)) * tries < _UNLIKE_REFERENCE / 2
    has_grown = (has_grown & (growth >= least / 2)) | cells.is_new
    chance = np.where(has_grown, np.minimum(chance * tries, 1), 1)

    at = np.lexsort((-trials, chance, np.abs(gap) < least, trials == 0))[0]
    message = (
        f"{event} was forecast for {share(forecast[at])} of {cells.names[at]}, and came true in "
        f"{share(observed[at])}."
    )
    figures = forecast[at], observed[at], abs(gap[at]), least[at], chance[at]
    return Signal(name, *map(float, figures), message)  # type: ignore[call-arg, arg-type]


def _variance(forecast: Array, observed: Array, trials: Array) -> Array:
    return np.maximum(forecast * (1 - forecast), observed * (1 - observed)) / np.maximum(
        trials, 1e-9
    )
