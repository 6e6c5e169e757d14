"""The engine for calibrators whose new logits are linear in their parameters."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.estimator import setting, whole
from ..core.numerics import Array, below_top, row_sum
from .base import Calibrator
from .sample import Sample
from .solvers import lbfgs

_SMALL = 150_000
_LEAST_GAIN = 0.05  # in summed loss, for a step on many inputs. Luck alone is worth far more
_NEGLIGIBLE = -60.0


class Prior(NamedTuple):
    """The penalty `Σ strength·(θ - centre)²`, which is added to the summed log loss."""

    centre: Array
    strength: Array | float


class Units(NamedTuple):
    """A change of variables under which the loss curves about alike in every direction."""

    size: Array
    means: Array | None = None
    """For a matrix over a row of biases: a step in a weight takes this much from its bias."""

    def to_parameters(self, steps: Array) -> Array:
        """How far a search's steps move the parameters."""
        away = self.size * steps.reshape(self.size.shape)
        if self.means is not None:
            away[-1] -= (away[:-1] * self.means).sum(axis=0)
        return away

    def to_slopes(self, gradient: Array) -> Array:
        """From a gradient in the parameters, one in the steps."""
        if self.means is not None:
            gradient[:-1] -= gradient[-1] * self.means
        return (self.size * gradient).ravel()


@dataclass(eq=False, kw_only=True)
class LinearCalibrator(Calibrator):
    """Fitted by penalised maximum likelihood, which is convex."""

    max_steps: int = setting(1000, whole(1))

    def prepare(self, sample: Sample) -> None:
        """Learn whatever `inputs` needs."""

    def prior(self, classes: int) -> Prior:
        """The parameters that change nothing, and how strongly each is held there."""
        raise NotImplementedError

    def inputs(self, logits: Array) -> Array:
        """What the map sees of each row. It is finite."""
        raise NotImplementedError

    def forward(self, parameters: Array, inputs: Array) -> Array:
        """The new logits, (n, K)."""
        raise NotImplementedError

    def backward(self, slopes: Array, inputs: Array) -> Array:
        """Turn a gradient in the new logits into one in the parameters."""
        raise NotImplementedError

    def lowest(self) -> Array | None:
        """The parameters' lower bounds, if they have any."""
        return None

    def units(self, bends: Array, inputs: Array, strength: Array | float) -> Units:
        """What to search in, given the loss's curvature in each new logit."""
        return Units(1 / np.sqrt(self.backward(bends, inputs**2) + 2 * strength + 1e-12))

    def learn(self, sample: Sample) -> None:
        self.prepare(sample)
        prior = self.prior(sample.classes)
        self.parameters_ = self.solve(sample, self.inputs(sample.logits), prior)

    def transform(self, logits: Array, features: Array | None) -> Array:
        return np.where(
            logits == -np.inf, -np.inf, self.forward(self.parameters_, self.inputs(logits))
        )

    def solve(self, sample: Sample, inputs: Array, prior: Prior, tolerance: float = 1e-11) -> Array:
        """Find the best parameters, searching in units in which the loss curves alike."""
        if inputs.size > _SMALL:  # float32 passes with float64 sums
            inputs, tolerance = inputs.astype(np.float32), max(tolerance, 1e-8)
        masked = np.nonzero(sample.logits == -np.inf)
        true = np.arange(len(sample)), sample.labels
        shares, strength = sample.weights / sample.size, prior.strength / sample.size

        def predict(parameters: Array) -> tuple[float, Array]:
            scores = self.forward(parameters.astype(inputs.dtype), inputs)
            scores[masked] = -np.inf
            scores = below_top(scores, scores.dtype.type)
            log_true = scores[true]
            if scores.min() < _NEGLIGIBLE:  # subnormal numbers are slow
                scores[scores < _NEGLIGIBLE] = -np.inf
            total = row_sum(np.exp(scores, out=scores))
            scores /= total[:, None]
            return float(shares @ (np.log(total) - log_true)), scores

        _, start = predict(prior.centre)
        bends = shares.astype(start.dtype)[:, None] * (start * (1 - start) + 1e-4)
        units = self.units(bends, inputs, strength)
        if inputs.size > _SMALL and units.means is not None:  # a small step is then near the end
            tolerance = max(tolerance, _LEAST_GAIN / max(sample.size, len(sample)))

        def objective(steps: Array) -> tuple[float, Array]:
            away = units.to_parameters(steps)
            loss, slopes = predict(prior.centre + away)
            slopes[true] -= 1
            slopes *= shares.astype(slopes.dtype)[:, None]
            gradient = units.to_slopes(self.backward(slopes, inputs) + 2 * strength * away)
            return loss + float(np.sum(strength * away**2)), gradient

        bound = self.lowest()
        steps = lbfgs(
            objective,
            np.zeros(prior.centre.size),
            self.max_steps,
            name=self.name,
            tolerance=tolerance,
            lowest=None if bound is None else ((bound - prior.centre) / units.size).ravel(),
        )
        return prior.centre + units.to_parameters(steps)
