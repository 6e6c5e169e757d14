"""Additive smoothing, for models that give probabilities of exactly zero."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ...core.errors import captured_warnings
from ...core.estimator import FRACTION, NONE, setting
from ...core.inputs.arrays import ZERO_PROBABILITY
from ...core.namespace import namespace_of
from ...core.numerics import Array, log_softmax, softmax
from ...core.statistics.metrics import log_losses
from .base import Calibrator
from .linear import Platt, Vector
from .sample import Sample

_ZERO_LOG, _ZERO_TOLERANCE = math.log(ZERO_PROBABILITY), 1e-5
_UNDERFLOW_LOG = -750.0  # below the log of every positive float64
_TIE_BREAK = 1e-4

_CLIPPED_LOG, _FEWEST_CLIPPED = math.log(1.01e-6), 5
_DEPTHS = (1.0, 100.0)  # the bounds of -log(floor)
_PRIOR_DEVIATION = 0.15  # in the logarithm of that depth
_MOST_CELLS = 500_000


@dataclass(eq=False, kw_only=True)
class Floor(Calibrator):
    """Adds a `floor` to every probability, since a forest's or a vote's zero only means "rare".

    It is a first step, as in `floor+platt`. By default the floor is the one under which Platt
    scaling, or with more classes vector scaling, fits best. A prior holds it near a quarter of the
    smallest probability above zero, since few rows may show no mistake at a zero.
    """

    name = "floor"

    floor: float | None = setting(None, FRACTION | NONE)

    @property
    def keeps_prediction(self) -> bool:
        return True

    def learn(self, sample: Sample) -> None:
        self.floor_ = self.floor or _best_floor(sample.merged()[: _MOST_CELLS // sample.classes])

    def transform(self, logits: Array, features: Array | None) -> Array:
        return _floored(logits, self.floor_)


def has_zeros(sample: Sample) -> bool:
    """Whether the logits are logs of probabilities with zeros, clipped by us or by the caller."""
    logits = sample.logits
    if logits.max() > _ZERO_TOLERANCE or np.abs(np.exp(logits[:100]).sum(axis=1) - 1).max() > 0.1:
        return False
    lowest = logits.min(where=logits > -np.inf, initial=0)
    is_shared = sample.weights @ (logits == lowest).any(axis=1) >= _FEWEST_CLIPPED
    return bool((lowest <= _CLIPPED_LOG and is_shared) or _are_zeros(logits).any())


def _are_zeros(logits: Array) -> Array:
    return abs(namespace_of(logits).float64(logits) - _ZERO_LOG) < _ZERO_TOLERANCE


def _floored(logits: Array, floor: float) -> Array:
    """`log(p + floor)`. Rows far below the floor keep their order, which a curve can still use."""
    xp = namespace_of(logits)
    logs = xp.maximum(xp.log_softmax(logits), _UNDERFLOW_LOG)
    logs = xp.where(_are_zeros(logits), _UNDERFLOW_LOG, logs)
    return xp.keep_masks(xp.logaddexp(logs, math.log(floor)) + _TIE_BREAK * logs, logits)


def _best_floor(sample: Sample) -> float:
    from scipy.optimize import minimize_scalar

    logs = log_softmax(sample.logits)
    is_given = (logs > -np.inf) & ~_are_zeros(sample.logits)
    if (lowest := logs.min(where=is_given, initial=0)) <= _CLIPPED_LOG:
        is_given &= logs > lowest + 1  # it may be where a caller clipped the zeros
    usual = np.log(np.clip(math.log(4) - logs.min(where=is_given, initial=0), *_DEPTHS))
    line = Platt() if sample.classes == 2 else Vector()

    def loss(depth: float) -> float:
        floored = replace(sample, logits=_floored(sample.logits, math.exp(-math.exp(depth))))
        mapped = softmax(line.fit_sample(floored).transform(floored.logits, None))
        return float(
            sample.weights @ log_losses(mapped, sample.labels)
            + ((depth - usual) / _PRIOR_DEVIATION) ** 2 / 2
        )

    with captured_warnings():  # trial fits should not warn
        best = minimize_scalar(loss, bounds=np.log(_DEPTHS), options={"xatol": 0.02})
    return math.exp(-math.exp(best.x))
