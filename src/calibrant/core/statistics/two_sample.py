"""Significance tests of drift and of miscalibration. Their p-values are conservative."""

import math

import numpy as np

from ..numerics import Array
from .calibration import equal_mass_edges
from .selection import bennett_bound

_RESIDUAL_BINS = 5
_TIE_TOLERANCE = 0.005  # of a standard deviation


def ks_test(old: Array, new: Array) -> tuple[float, float]:
    """The two-sample Kolmogorov-Smirnov statistic, and its p-value.

    Nearly equal values count as ties, or rounding would move whole blocks of tied values.
    """
    old, new = np.sort(old), np.sort(new)
    tolerance = _TIE_TOLERANCE * old.std(dtype=np.float64) + 1e-6
    distance = max(
        (
            np.searchsorted(one, one, "right") / len(one)
            - np.searchsorted(other, one + tolerance, "right") / len(other)
        ).max(initial=0)
        for one, other in ((old, new), (new, old))
    )
    rows = 1 / (1 / len(old) + 1 / len(new))
    return float(distance), min(2 * math.exp(-2 * rows * distance**2), 1.0)


def g_test(old: Array, new: Array) -> tuple[float, float]:
    """The total variation distance between two vectors of counts, and its G-test p-value."""
    counts = np.array([old, new], np.float64)[:, old + new > 0]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    statistic = 2 * np.sum(counts * np.log(np.maximum(counts, 1e-9) / expected))
    distance = np.abs(old / old.sum() - new / new.sum()).sum() / 2
    return float(distance), _chi_square_tail(statistic, counts.shape[1] - 1)


def mean_difference_test(old: Array, new: Array) -> float:
    """The p-value of a z-test that two samples of probabilities have the same mean."""
    return _chi_square_tail(_squared_z(old, new), 1)


def skewed_mean_test(old: Array, new: Array) -> float:
    """The same for rare events and other skewed values, on which a z-test would alarm too often."""
    pooled = np.concatenate([old, new], dtype=np.float64)
    centred, scale = pooled - pooled.mean(), 1 / len(old) + 1 / len(new)
    largest = np.abs(centred).max() / min(len(old), len(new))
    difference = centred[len(old) :].mean() - centred[: len(old)].mean()
    return bennett_bound(abs(difference), float(centred.var()) * scale, largest)


def residual_drift_test(old: tuple[Array, Array], new: tuple[Array, Array]) -> float:
    """The p-value that mean residuals are unchanged in each quintile of the new forecasts."""
    (old_forecast, old_outcome), (new_forecast, new_outcome) = old, new
    edges = equal_mass_edges(new_forecast, np.ones(len(new_forecast)), _RESIDUAL_BINS)
    old_bin, new_bin = np.searchsorted(edges, old_forecast), np.searchsorted(edges, new_forecast)
    old_residual, new_residual = old_outcome - old_forecast, new_outcome - new_forecast
    statistic = sum(
        _squared_z(old_residual[old_bin == number], new_residual[new_bin == number])
        for number in range(len(edges) + 1)
    )
    return _chi_square_tail(statistic, len(edges) + 1)


def calibration_test(forecast: Array, outcome: Array) -> float:
    """The p-value of a Hosmer-Lemeshow-style test of calibration, over quintiles."""
    bins = np.searchsorted(
        equal_mass_edges(forecast, np.ones(len(forecast)), _RESIDUAL_BINS), forecast
    )
    surplus = np.bincount(bins, outcome - forecast)
    variance = np.bincount(bins, np.maximum(forecast * (1 - forecast), 0)) + 1
    return _chi_square_tail(float(np.sum(surplus**2 / variance)), len(surplus))


def _chi_square_tail(statistic: float, degrees: int) -> float:
    from scipy.special import chdtrc

    return float(chdtrc(degrees, max(statistic, 0))) if degrees else 1.0


def _squared_z(old: Array, new: Array) -> float:
    """The squared z-score of a difference in the means of values between -1 and 1.

    Each side's variance allows for one more extreme value than was seen, since a rare error at
    high confidence is far from Gaussian.
    """
    if not len(old) or not len(new):
        return 0.0
    spread = max(np.concatenate([old, new]).var(), old.var())
    variance = sum(spread / len(side) + 1 / len(side) ** 2 for side in (old, new))
    return float((new.mean() - old.mean()) ** 2 / variance)
