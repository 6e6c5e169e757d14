"""The logistic regression of outcomes on forecast log-odds (Cox 1958)."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import InputError
from ..core.numerics import Array
from .intervals import Interval
from .probabilities import checked
from .sampling import Sampling

_FARTHEST = 40.0
_STEPS = 60


class CalibrationLine(NamedTuple):
    """The line that would recalibrate some log-odds. Calibrated ones have slope 1 and intercept 0.

    Args:
        slope: With its 95% interval. Below 1, the forecasts are too extreme.
        intercept: With its 95% interval. At a slope of 1, one below 0 means that they are too high.

    Example:
        >>> from calibrant.metrics import calibration_line
        >>> slope, intercept = calibration_line([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
        >>> slope.low < slope.estimate < slope.high
        True
    """

    slope: Interval
    intercept: Interval


def calibration_line(
    probabilities: Any, labels: Any, *, sample_weight: Any = None
) -> CalibrationLine:
    """The slope and intercept of a logistic regression of the labels on the forecast's log-odds.

    Args:
        probabilities: Shape (n, 2), or (n,) for class 1.
        labels: Shape (n,). 0 or 1, or names if the scores are a DataFrame.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import calibration_line
        >>> line = calibration_line([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
        >>> round(line.slope.estimate, 3)
        0.5
    """
    matrix, truth, weights = checked(probabilities, labels, sample_weight)
    logs = np.log(np.maximum(matrix.astype(np.float64), 1e-300))
    sampling = Sampling(weights, are_counts=True)
    if matrix.shape[1] != 2 or not (
        line := fit_line(logs[:, 1] - logs[:, 0], truth == 1, sampling)
    ):
        raise InputError("A calibration line needs two classes, whose forecasts overlap and vary.")
    return line


def fit_line(log_odds: Array, happened: Array, sampling: Sampling) -> CalibrationLine | None:
    """The line, unless the classes are separated or the forecasts are all alike."""
    from scipy.special import expit

    odds = np.clip(log_odds, -_FARTHEST, _FARTHEST).astype(np.float64)
    weights = sampling.weigh(np.ones(len(log_odds)))
    hits, others = odds[happened & (weights > 0)], odds[~happened & (weights > 0)]
    if not (len(hits) and len(others) and hits.min() < others.max() and others.min() < hits.max()):
        return None
    terms, rate = np.array([odds, np.ones(len(odds))]), sampling.mean(happened)

    def loss(line: Array) -> float:
        return float(weights @ np.logaddexp(0, np.where(happened, -1, 1) * (line @ terms)))

    line = np.array([0, np.log(rate / (1 - rate))])
    for _ in range(_STEPS):
        fitted, before = expit(line @ terms), loss(line)
        inverse = np.linalg.pinv((terms * (weights * fitted * (1 - fitted))) @ terms.T)
        step = inverse @ (terms @ (weights * (happened - fitted)))
        while np.abs(step).max() > 1e-7 and loss(line + step) > before:
            step /= 2
        line += step
        if np.abs(step).max() <= 1e-7:
            break
    if not sampling.is_simple:  # the sandwich estimate, over groups or weighted rows
        scores = np.array([sampling.unit_totals(term * (happened - fitted)) for term in terms])
        inverse = inverse @ scores @ scores.T @ inverse
    margins = NormalDist().inv_cdf(0.975) * np.sqrt(np.maximum(inverse.diagonal(), 0))
    return CalibrationLine(
        *map(Interval, line.tolist(), (line - margins).tolist(), (line + margins).tolist())
    )
