"""A temperature that is piecewise linear in the gap between the top two logits."""

import math
from dataclasses import dataclass

import numpy as np

from ..core.estimator import POSITIVE, setting, whole
from ..core.numerics import Array, logit_gap, weighted_quantiles
from .adaptive import REACH, AdaptiveTemperature, Profile, PullBack
from .sample import Sample
from .solvers import Objective, lbfgs

LOG_LOSS_WEIGHT = 0.2
_PULL, _STIFFNESS = 0.3, 3.0


@dataclass(eq=False, kw_only=True)
class Margin(AdaptiveTemperature):
    """log T runs straight between knots at quantiles of the logit gap, and level beyond them.

    Knots are denser at small gaps, where the errors are. The loss is the Brier score plus a
    little log loss, since Brier alone hardly sees confident mistakes. The `penalty` holds each
    knot near its neighbours and near the global temperature.
    """

    name = "margin"

    knots: int = setting(8, whole(2))
    penalty: float = setting(1.0, POSITIVE)
    max_steps: int = setting(200, whole(1))

    def describe(self, sample: Sample) -> None:
        levels = np.linspace(0.05, 0.95, self.knots) ** 1.5
        self.gaps_ = np.unique(weighted_quantiles(logit_gap(sample.logits), sample.weights, levels))

    def inputs(self, logits: Array) -> Array:
        gaps, hats = logit_gap(logits), np.eye(len(self.gaps_))
        return np.column_stack([np.interp(gaps, self.gaps_, hat) for hat in hats])

    def temperatures(self, logits: Array) -> Array:
        offsets = np.interp(logit_gap(logits), self.gaps_, self.parameters_)
        return self.temperature_ * np.exp(np.minimum(np.maximum(offsets, -REACH), REACH))

    def forward(self, parameters: Array, inputs: Array) -> tuple[Array, PullBack]:
        return math.log(self.temperature_) + inputs @ parameters, lambda slopes: slopes @ inputs

    def loss(self, profile: Profile, log_t: Array) -> tuple[float, Array]:
        return profile.proper_loss(log_t, LOG_LOSS_WEIGHT)

    def search(self, objective: Objective, size: float) -> Array:
        knots = np.eye(len(self.gaps_))
        steps = np.diff(knots, axis=0)
        penalty = self.penalty / size * (_PULL * knots + _STIFFNESS * steps.T @ steps)

        def penalised(offsets: Array) -> tuple[float, Array]:
            loss, gradient = objective(offsets)
            return loss + float(offsets @ penalty @ offsets), gradient + 2 * penalty @ offsets

        return lbfgs(penalised, np.zeros(len(knots)), self.max_steps, name=self.name)
