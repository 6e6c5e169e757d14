"""Temperature scaling, and its special case, the identity."""

import math
from dataclasses import dataclass

import numpy as np

from ...core.errors import warn
from ...core.estimator import NOT_NEGATIVE, setting
from ...core.namespace import namespace_of
from ...core.numerics import Array, at_labels, below_top, map_blocks, row_sum
from .base import Calibrator
from .sample import Sample

LOWEST, HIGHEST = 1e-3, 1e4
GENTLE_SHRINKAGE = 2.0
"""Enough to keep T reasonable on 50 rows, and too little to matter on 1,000."""

_PRIOR_TEMPERATURE = 1.5
_WARM_UP_CELLS = 1 << 21
_START_FROM = 1000  # rows, a tenth of which then give the start
_FINE_STEP, _COARSE_STEP = 1e-3, 0.02
_FLOOR = -1e10  # stands in for -inf, whose product with a probability of 0 is NaN


@dataclass(eq=False, kw_only=True)
class RowTemperature(Calibrator):
    """The family `softmax(logits / T)`, where T may differ from row to row."""

    @property
    def keeps_prediction(self) -> bool:
        return True

    def temperatures(self, logits: Array) -> Array | float:
        """Each row's T, or one for all rows."""
        raise NotImplementedError

    def transform(self, logits: Array, features: Array | None) -> Array:
        xp = namespace_of(logits)
        shifted = xp.below_top(logits)
        shifted /= xp.per_row(self.temperatures(logits))
        return shifted


@dataclass(eq=False, kw_only=True)
class Identity(RowTemperature):
    """The model's own probabilities."""

    name = "identity"

    def learn(self, sample: Sample) -> None:
        pass

    def temperatures(self, logits: Array) -> float:
        return 1.0


@dataclass(eq=False, kw_only=True)
class Temperature(RowTemperature):
    """Temperature scaling: one T, by maximum likelihood (Guo et al. 2017).

    `shrinkage` adds that multiple of `(log(T / 1.5))²` to the summed loss, for very few rows.
    It pulls towards 1.5 and not 1 because too much confidence costs more than too little.

    >>> round(Temperature().fit([[0, 10]] * 4, [1, 1, 1, 0]).temperature_, 4)
    9.1024
    """

    name = "temperature"

    shrinkage: float = setting(0.0, NOT_NEGATIVE)

    def learn(self, sample: Sample) -> None:
        self.temperature_ = fit_temperature(sample, self.shrinkage)
        if self.temperature_ == HIGHEST:
            warn(
                f"The temperature stopped at its bound of {HIGHEST:g}: the logits do no better "
                "than chance on these labels. Check that the labels follow the columns' order."
            )
        elif not self.shrinkage and _all_right(sample[:100]) and _all_right(sample):
            warn(
                "The temperature tends to 0, as it does when every fit row is right. Give more "
                f"rows, or set shrinkage={GENTLE_SHRINKAGE:g}."
            )
        elif self.temperature_ == LOWEST:
            warn(f"The temperature stopped at its bound of {LOWEST:g}. Scale the logits up.")

    def temperatures(self, logits: Array) -> float:
        return float(self.temperature_)


def _all_right(sample: Sample) -> bool:
    return bool((sample.logits.argmax(axis=1) == sample.labels).all())


def fit_temperature(sample: Sample, shrinkage: float = GENTLE_SHRINKAGE) -> float:
    """The T, within the bounds, with the least summed log loss and shrinkage.

    On many rows, searches on subsamples give a warm start.
    """
    stride = sample.logits.size // _WARM_UP_CELLS
    if stride <= 2:
        needs_warm_start = len(sample) >= _START_FROM and sample.logits.size > _WARM_UP_CELLS / 16
        start = (
            _search(sample[::10], GENTLE_SHRINKAGE, 1.0, _COARSE_STEP) if needs_warm_start else 1
        )
        return _search(sample, shrinkage, start, _FINE_STEP)
    start = _search(sample[:: 12 * stride], shrinkage, 1.0, _COARSE_STEP)
    start = _search(sample[::stride], shrinkage, start, _COARSE_STEP)
    return _search(sample, shrinkage, start, _COARSE_STEP)  # usually a single pass


def _search(sample: Sample, shrinkage: float, start: float, last_step: float) -> float:
    """Newton's method on u = log T, with bisection whenever a step leaves the known bracket.

    The last step is corrected by the third derivative, which leaves an error of about its cube.
    """
    low, high = math.log(LOWEST) - 1, math.log(HIGHEST) + 1
    u = math.log(start)
    for _ in range(100):  # far more than bisection alone would take
        slope, curvature, skew = _derivatives(sample, math.exp(-u))
        slope += 2 * shrinkage * (u - math.log(_PRIOR_TEMPERATURE))
        curvature, skew = curvature + 2 * shrinkage, skew - 2 * shrinkage
        if slope == 0 and curvature == 0 and u == 0:
            return 1.0  # T changes nothing
        step = -slope / curvature if curvature > 0 else math.inf
        if abs(step) < last_step and abs(skew * step) < curvature / 4:
            u -= math.log1p(-step - skew / curvature * step**2 / 2)
            break
        low, high = (low, u) if slope >= 0 else (u, high)
        if high - low < 1e-7:
            break
        u = u + step if low < u + step < high and abs(step) < 2 else (low + high) / 2
    return min(max(math.exp(u), LOWEST), HIGHEST)


def _derivatives(sample: Sample, inverse: float) -> list[float]:
    """The summed loss's slope in log T, and its next two derivatives in 1/T, in units of 1/T."""

    def work(rows: slice) -> Array:
        scaled = below_top(sample.logits[rows], sample.logits.dtype.type)
        scaled *= inverse
        if scaled.min() < _FLOOR:
            np.maximum(scaled, _FLOOR, out=scaled)
        mass = np.exp(scaled)
        total, moments = row_sum(mass).astype(np.float64), []
        for _ in range(3):
            mass *= scaled
            moments.append(row_sum(mass) / total)
        mean, square, cube = moments
        true = at_labels(scaled, sample.labels[rows])
        central = true - mean, square - mean**2, cube - 3 * mean * square + 2 * mean**3
        return np.array(central) @ sample.weights[rows]

    return np.sum(map_blocks(work, sample.logits.shape), axis=0).tolist()
