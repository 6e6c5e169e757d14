"""SMART: a temperature from the gap between the top two logits."""

from dataclasses import dataclass

import numpy as np

from ..core.estimator import FLAG, NONE, NOT_NEGATIVE, setting, whole
from ..core.numerics import Array, logit_gap
from ..metrics.binning import soft_membership
from .adaptive import AdaptiveTemperature, Profile, PullBack
from .network import initial_parameters, log_temperature
from .sample import Sample
from .solvers import Objective, adam, lbfgs

WIDTHS = (1, 16, 1)
_BINS = 15
_SMOOTHING = 0.001


@dataclass(eq=False, kw_only=True)
class Smart(AdaptiveTemperature):
    """A network of 49 parameters maps the logit gap to T, trained on SoftECE (arXiv 2506.23492).

    By default it starts from the fitted temperature and is shrunk towards it, which the paper
    does not do. `plain=True` trains as the paper does: a random start, no shrinkage, and Adam.
    """

    name = "smart"

    shrinkage: float = setting(100.0, NOT_NEGATIVE)
    plain: bool = setting(False, FLAG)
    steps: int | None = setting(None, whole(1) | NONE)
    seed: int = setting(0, whole(0))

    def describe(self, sample: Sample) -> None:
        gaps = logit_gap(sample.logits)
        self.gap_mean_ = float(np.average(gaps, weights=sample.weights))
        variance = np.average((gaps - self.gap_mean_) ** 2, weights=sample.weights)
        self.gap_deviation_ = float(np.sqrt(variance)) if variance > 1e-12 else 1.0

    def inputs(self, logits: Array) -> Array:
        return ((logit_gap(logits) - self.gap_mean_) / self.gap_deviation_)[:, None]

    def forward(self, parameters: Array, inputs: Array) -> tuple[Array, PullBack]:
        return log_temperature(WIDTHS, parameters, inputs)

    def loss(self, profile: Profile, log_t: Array) -> tuple[float, Array]:
        confidence, slope = profile.confidence(log_t)
        share, share_slope = soft_membership(confidence, _BINS)
        residuals = profile.shares * (confidence - profile.correct)
        gaps = share @ residuals
        sizes = np.hypot(gaps, _SMOOTHING)
        signs = gaps / sizes
        gradient = (signs @ share) * profile.shares + (signs @ share_slope) * residuals
        return float(sizes.sum()), gradient * slope

    def pull(self, size: float) -> float:
        return 0.0 if self.plain else self.shrinkage / size

    def search(self, objective: Objective, size: float) -> Array:
        if self.plain:
            start = initial_parameters(WIDTHS, self.seed, None)
            return adam(objective, start, self.steps or 2000, rate=0.005)
        start = initial_parameters(WIDTHS, self.seed, self.temperature_)
        return lbfgs(objective, start, self.steps or 100, name=None, tolerance=1e-7)
