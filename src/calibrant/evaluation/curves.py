"""The points behind each plot."""

import numpy as np

from ..core.numerics import Array, at_labels
from ..metrics.intervals import binomial_interval
from .figures import confidence_bins
from .outcomes import Outcomes, Scored
from .records import RangeFigures, ReliabilityPoint, RiskPoint, TemperaturePoint

_RANGE_ENDS = np.array([0, 1, 2, 3, 4, 5, 10, 20, 50, 100, 300, 1000])
_RISK_POINTS = 100
_GAP_BINS = 12


def reliability(scored: Scored, bins: int) -> list[ReliabilityPoint]:
    """Accuracy against confidence, with each bin's rows and its exact 95% interval."""
    table, points = confidence_bins(scored, bins), []
    for rows, sure, right in np.column_stack(
        [table.weight, table.forecast, table.observed]
    ).tolist():
        _, low, high = binomial_interval(min(right, 1) * rows, rows)
        points.append(
            ReliabilityPoint(confidence=sure, accuracy=right, rows=rows, low=low, high=high)
        )
    return points


def risk_coverage(scored: Scored) -> list[RiskPoint]:
    """The error among accepted rows as the confidence threshold falls."""
    order = np.argsort(-scored.confidence)
    falling, errors = -scored.confidence[order], np.cumsum(~scored.correct[order])
    places = np.linspace(0, len(order) - 1, _RISK_POINTS + 1)[1:].astype(np.int64)
    return [
        {
            "accepted": count / len(order),
            "error": float(errors[count - 1] / count),
            "threshold": float(-falling[count - 1]),
        }
        for count in np.unique(np.searchsorted(falling, falling[places], side="right")).tolist()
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
                coverage=float(outcomes.covered[inside].mean()),
                mean_size=float(outcomes.size[inside].mean()),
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
