"""The points behind each plot."""

import numpy as np

from ..core.numerics import Array, at_labels
from ..metrics.binning import Bins, equal_mass_edges, equal_width
from ..metrics.intervals import binomial_interval
from .outcomes import Outcomes, Scored
from .records import RangeFigures, ReliabilityPoint, RiskPoint, TemperaturePoint

_RANGE_ENDS = np.array([0, 1, 2, 3, 4, 5, 10, 20, 50, 100, 300, 1000])
_RISK_POINTS = 100
_GAP_BINS = 12
_EVENT_BINS = 10


def reliability(scored: Scored, bins: int) -> list[ReliabilityPoint]:
    """Accuracy against confidence, in equal bins."""
    return _points(equal_width(scored.confidence, bins), scored.confidence, scored.correct, scored)


def event_reliability(scored: Scored) -> list[ReliabilityPoint]:
    """The positive class's rate against its forecast.

    Each bin has an equal share of the rows and the expected events together. Bins of equal rows
    would put nearly every rare event in the last one.
    """
    forecast, weight = scored.forecast, scored.weight.astype(np.float64)
    rarer = forecast if scored.mean(forecast) < 0.5 else 1 - forecast
    mass = weight * (1 + rarer / max(scored.mean(rarer), 1e-300))
    edges = equal_mass_edges(
        forecast,
        mass,
        int(np.clip(min(scored.happened.sum(), (~scored.happened).sum()) // 5, 4, _EVENT_BINS)),
    )
    return _points(np.searchsorted(edges, forecast), forecast, scored.happened, scored)


def _points(
    bins: Array, forecast: Array, happened: Array, scored: Scored
) -> list[ReliabilityPoint]:
    table, points = Bins.of(bins, forecast, happened, scored.weight), []
    used = np.bincount(bins, scored.weight) > 0
    rows = np.bincount(bins)[used] if scored.is_sampled else table.weight
    trials = scored.weighting.counts_by(bins, happened)[1][used]
    for count, worth, sure, rate in np.column_stack(
        [rows, trials, table.forecast, table.observed]
    ).tolist():
        _, low, high = binomial_interval(min(rate, 1) * worth, worth) if worth else (0, 0, 1)
        points.append(
            ReliabilityPoint(confidence=sure, accuracy=rate, rows=count, low=low, high=high)
        )
    return points


def risk_coverage(scored: Scored) -> list[RiskPoint]:
    """The error among accepted rows as the confidence threshold falls."""
    order, weights = np.argsort(-scored.confidence), scored.sampling.weigh(np.ones(len(scored)))
    falling, accepted = -scored.confidence[order], np.cumsum(weights[order])
    errors = np.cumsum((weights * ~scored.correct)[order])
    places = np.searchsorted(accepted, np.linspace(0, accepted[-1], _RISK_POINTS + 1)[1:])
    return [
        {
            "accepted": float(accepted[last] / accepted[-1]),
            "error": float(errors[last] / accepted[last]),
            "threshold": float(-falling[last]),
        }
        for last in np.unique(np.searchsorted(falling, falling[places], side="right") - 1)
    ]


def by_range(counts: Array, outcomes: Outcomes) -> list[RangeFigures]:
    """Coverage and set size in each range of a count: 0, 1, ..., 5, 6-10, 11-20 and so on."""
    ranges, records = np.searchsorted(_RANGE_ENDS, counts), []
    for number in np.flatnonzero(np.bincount(ranges)):
        inside = ranges == number
        low, high = counts[inside].min(), counts[inside].max()
        records.append(
            RangeFigures(
                range=f"{low}" if low == high else f"{low}–{high}",
                rows=int(inside.sum()),
                coverage=outcomes.sampling[inside].mean(outcomes.covered[inside]),
                mean_size=outcomes.sampling[inside].mean(outcomes.size[inside]),
            )
        )
    return records


def temperature_by_gap(logits: Array, calibrated: Array) -> list[TemperaturePoint]:
    """The temperature that the calibrator amounts to: the top two's gap before, over after."""
    first = logits.argmax(axis=1)
    second = np.where(np.arange(logits.shape[1]) == first[:, None], -np.inf, logits).argmax(axis=1)
    with np.errstate(invalid="ignore"):
        before, after = (at_labels(z, first) - at_labels(z, second) for z in (logits, calibrated))
    kept = np.isfinite(before) & (before > 0) & (after > 0)
    gaps, temperatures = before[kept], before[kept] / after[kept]
    points = []
    for rows in filter(len, np.array_split(np.argsort(gaps), _GAP_BINS)):
        low, middle, high = np.quantile(temperatures[rows], [0.25, 0.5, 0.75]).tolist()
        if low:
            gap = float(np.median(gaps[rows]))
            points.append(TemperaturePoint(gap=gap, low=low, temperature=middle, high=high))
    return points
