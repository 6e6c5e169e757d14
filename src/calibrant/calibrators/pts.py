"""Parameterised temperature scaling."""

from dataclasses import dataclass

import numpy as np

from ..core.estimator import NOT_NEGATIVE, setting, whole
from ..core.numerics import Array, largest
from .adaptive import AdaptiveTemperature, PullBack
from .network import initial_parameters, log_temperature
from .sample import Sample
from .solvers import Objective, lbfgs

WIDTHS = (10, 5, 5, 1)
FARTHEST = 30.0  # in units of T; a class further below the top has no say


@dataclass(eq=False, kw_only=True)
class Pts(AdaptiveTemperature):
    """A network of 91 parameters maps the ten largest logits to T (Tomani et al. 2022).

    It is trained on squared error, as in the paper. Unlike there, the logits are measured from
    the largest and standardised, and T starts from the fitted temperature and is shrunk to it.
    """

    name = "pts"

    shrinkage: float = setting(150.0, NOT_NEGATIVE)
    steps: int = setting(100, whole(1))
    seed: int = setting(0, whole(0))

    def _top(self, logits: Array) -> Array:
        top = np.maximum(largest(logits, WIDTHS[0]) / self.temperature_, -FARTHEST)
        return np.pad(top, ((0, 0), (0, WIDTHS[0] - top.shape[1])))

    def describe(self, sample: Sample) -> None:
        top = self._top(sample.logits)
        self.means_ = np.average(top, axis=0, weights=sample.weights)
        variances = np.average((top - self.means_) ** 2, axis=0, weights=sample.weights)
        self.deviations_ = np.sqrt(np.where(variances > 1e-12, variances, 1))

    def inputs(self, logits: Array) -> Array:
        return (self._top(logits) - self.means_) / self.deviations_

    def forward(self, parameters: Array, inputs: Array) -> tuple[Array, PullBack]:
        return log_temperature(WIDTHS, parameters, inputs)

    def pull(self, size: float) -> float:
        return self.shrinkage / size

    def search(self, objective: Objective, size: float) -> Array:
        start = initial_parameters(WIDTHS, self.seed, self.temperature_)
        return lbfgs(objective, start, self.steps, name=None)
