"""Forecasts of an event, set against how often it happened."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..core.estimator import whole
from ..core.numerics import Array, weighted_quantiles

_SOFT_WIDTH = 0.05
_EDGE = 5e-7  # a stated 0.6 stays on its edge after a round trip through float32 logits


@dataclass(frozen=True)
class Bins:
    """The total weight, mean forecast and observed rate of each group that has any rows."""

    weight: Array
    forecast: Array
    observed: Array

    @classmethod
    def of(cls, groups: Array, forecasts: Array, outcomes: Array, weights: Array) -> Self:
        """Summarise rows by their group numbers."""
        weight = np.bincount(groups, weights)
        used = weight > 0
        forecast = np.bincount(groups, weights * forecasts)[used] / weight[used]
        observed = np.bincount(groups, weights * outcomes)[used] / weight[used]
        return cls(weight[used], forecast, observed)

    @property
    def gaps(self) -> Array:
        """How far each group's forecast is from its observed rate."""
        return np.abs(self.forecast - self.observed)

    def mean_gap(self) -> float:
        """The expected calibration error over these groups."""
        return float(np.average(self.gaps, weights=self.weight))

    def chance_gap(self, trials: Array | None = None) -> float:
        """The mean gap that these forecasts would show if they were exactly right.

        `trials` is what each group is worth as evidence, if that is not its weight.
        """
        counts = np.maximum(np.rint(self.weight if trials is None else trials), 1).astype(np.int64)
        rates = np.clip(self.forecast, 0, 1)
        draws = np.random.default_rng(0).binomial(counts, rates, size=(4000, len(counts)))
        gaps = np.abs(draws / counts - rates).mean(axis=0)
        return float(np.average(gaps, weights=counts if trials is None else self.weight))


def equal_width(forecasts: Array, bins: int) -> Array:
    """Each forecast's bin, among equal ones that are closed on the right."""
    whole(1).check("bins", bins)
    edges = np.arange(1, bins) / bins + _EDGE
    return np.searchsorted(edges.astype(forecasts.dtype), forecasts)


def equal_mass_edges(forecasts: Array, weights: Array, bins: int) -> Array:
    """The right edges, but for the last, of bins that hold equal weight. Ties share a bin."""
    whole(1).check("bins", bins)
    return np.unique(weighted_quantiles(forecasts, weights, np.arange(1, bins) / bins))


def soft_membership(forecasts: Array, bins: int) -> tuple[Array, Array]:
    """Each forecast's Gaussian share in each bin, (bins, n), and that share's derivative."""
    whole(1).check("bins", bins)
    distance = (forecasts - ((np.arange(bins) + 0.5) / bins)[:, None]) / _SOFT_WIDTH
    share = np.exp(-0.5 * distance**2)
    share /= share.sum(axis=0)
    return share, share * ((share * distance).sum(axis=0) - distance) / _SOFT_WIDTH
