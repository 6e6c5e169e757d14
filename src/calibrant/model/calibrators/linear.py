"""Calibrators that are linear in their parameters: Platt, beta, vector, Dirichlet and the like."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...core.estimator import POSITIVE, setting, whole
from ...core.namespace import namespace_of
from ...core.numerics import WIDEST_GAP, Array, below_top, row_sum
from .base import Calibrator
from .sample import Sample
from .solvers import lbfgs
from .temperature import fit_temperature

MOST_MATRIX_CLASSES = 256

_SMALL = 150_000  # inputs, beyond which a fit works in float32
_LEAST_GAIN = 0.05  # in summed loss, for a step on many inputs; sampling noise is far larger
_NEGLIGIBLE = -60.0
_LOWEST_LOG = -100.0


class Prior(NamedTuple):
    """The penalty `Σ strength·(θ - centre)²`, which is added to the summed log loss."""

    centre: Array
    strength: Array | float


class Preconditioner(NamedTuple):
    """A change of variables that gives the loss a similar curvature in every direction."""

    size: Array
    means: Array | None = None
    """For a matrix over a row of biases: a step in a weight takes this much from its bias."""

    def to_parameters(self, steps: Array) -> Array:
        """How far the optimiser's steps move the parameters."""
        away = self.size * steps.reshape(self.size.shape)
        if self.means is not None:
            away[-1] -= (away[:-1] * self.means).sum(axis=0)
        return away

    def to_slopes(self, gradient: Array) -> Array:
        """Turn a gradient in the parameters into one in the steps."""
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
        """The parameters of the identity map, and how strongly each is shrunk towards it."""
        raise NotImplementedError

    def inputs(self, logits: Array) -> Array:
        """The map's inputs for each row, which are finite."""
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

    def preconditioner(
        self, curvatures: Array, inputs: Array, strength: Array | float
    ) -> Preconditioner:
        """The variables to optimise, given the loss's curvature in each new logit."""
        return Preconditioner(
            1 / np.sqrt(self.backward(curvatures, inputs**2) + 2 * strength + 1e-12)
        )

    def learn(self, sample: Sample) -> None:
        self.prepare(sample)
        prior = self.prior(sample.classes)
        self.parameters_ = self.solve(sample, self.inputs(sample.logits), prior)

    def transform(self, logits: Array, features: Array | None) -> Array:
        xp = namespace_of(logits)
        scores = self.forward(xp.asarray(self.parameters_), self.inputs(logits))
        return xp.keep_masks(scores, logits)

    def solve(self, sample: Sample, inputs: Array, prior: Prior, tolerance: float = 1e-11) -> Array:
        """Find the best parameters, by preconditioned L-BFGS."""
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
        curvatures = shares.astype(start.dtype)[:, None] * (start * (1 - start) + 1e-4)
        scaling = self.preconditioner(curvatures, inputs, strength)
        if inputs.size > _SMALL and scaling.means is not None:  # a small step is then near the end
            tolerance = max(tolerance, _LEAST_GAIN / max(sample.size, len(sample)))

        def objective(steps: Array) -> tuple[float, Array]:
            away = scaling.to_parameters(steps)
            loss, slopes = predict(prior.centre + away)
            slopes[true] -= 1
            slopes *= shares.astype(slopes.dtype)[:, None]
            gradient = scaling.to_slopes(self.backward(slopes, inputs) + 2 * strength * away)
            return loss + float(np.sum(strength * away**2)), gradient

        bound = self.lowest()
        steps = lbfgs(
            objective,
            np.zeros(prior.centre.size),
            self.max_steps,
            name=self.name,
            tolerance=tolerance,
            lowest=None if bound is None else ((bound - prior.centre) / scaling.size).ravel(),
        )
        return prior.centre + scaling.to_parameters(steps)


def log_odds(logits: Array) -> Array:
    """The log-odds of class 1, kept finite."""
    xp = namespace_of(logits)
    return xp.clip(xp.float64(logits[:, 1]) - logits[:, 0], -WIDEST_GAP, WIDEST_GAP)


@dataclass(eq=False, kw_only=True)
class BinaryCalibrator(LinearCalibrator):
    """The new log-odds are a weighted sum of terms. A light `penalty` keeps the weights finite."""

    penalty: float = setting(0.05, POSITIVE)

    def objection(self, sample: Sample) -> str | None:
        if sample.classes == 2:
            return None
        return f"{self.name} is for two classes, and this data has {sample.classes}."

    def forward(self, parameters: Array, inputs: Array) -> Array:
        xp = namespace_of(inputs)
        return xp.put(xp.zeros(inputs, 2), 1, inputs @ parameters)

    def backward(self, slopes: Array, inputs: Array) -> Array:
        return slopes[:, 1] @ inputs


@dataclass(eq=False, kw_only=True)
class Platt(BinaryCalibrator):
    """A line in the log-odds m: `a·m + b` (Platt 1999)."""

    name = "platt"

    def prior(self, classes: int) -> Prior:
        return Prior(np.array([1.0, 0.0]), self.penalty)

    def inputs(self, logits: Array) -> Array:
        xp = namespace_of(logits)
        return xp.column_stack([log_odds(logits), xp.full(logits, 1.0)])


@dataclass(eq=False, kw_only=True)
class Quadratic(BinaryCalibrator):
    """A parabola in the log-odds m: `a·m + b + c·m²` (Berta et al., arXiv 2511.03685).

    Beyond the log-odds seen in the fit it is constant, so that it cannot reverse direction there.
    """

    name = "quadratic"

    def prepare(self, sample: Sample) -> None:
        odds = log_odds(sample.logits)
        self.span_ = [float(odds.min()), float(odds.max())]

    def prior(self, classes: int) -> Prior:
        return Prior(np.array([1.0, 0.0, 0.0]), self.penalty)

    def inputs(self, logits: Array) -> Array:
        xp = namespace_of(logits)
        odds = xp.clip(log_odds(logits), self.span_[0], self.span_[1])
        return xp.column_stack([odds, xp.full(logits, 1.0), odds * odds])


@dataclass(eq=False, kw_only=True)
class Beta(BinaryCalibrator):
    """`a·log p - b·log(1 - p) + c`, with a and b at least 0 (Kull et al. 2017)."""

    name = "beta"

    def prior(self, classes: int) -> Prior:
        return Prior(np.array([1.0, 1.0, 0.0]), self.penalty)

    def inputs(self, logits: Array) -> Array:
        xp, odds = namespace_of(logits), log_odds(logits)
        terms = -xp.logaddexp(0, -odds), xp.logaddexp(0, odds), xp.full(logits, 1.0)
        return xp.column_stack(terms)

    def lowest(self) -> Array:
        return np.array([0, 0, -np.inf])


@dataclass(eq=False, kw_only=True)
class AfterTemperature(LinearCalibrator):
    """A map that its `penalty` shrinks towards plain temperature scaling."""

    penalty: float = setting(1.0, POSITIVE)

    def prepare(self, sample: Sample) -> None:
        self.temperature_ = fit_temperature(sample)

    def inputs(self, logits: Array) -> Array:
        xp = namespace_of(logits)
        x = xp.log_softmax(logits, self.temperature_)
        if (lowest := xp.lower_bound(x)) >= _LOWEST_LOG:
            return x
        if lowest == -np.inf:  # to the other classes, a masked one looks like the least likely
            masked = x == -np.inf
            x = xp.where(masked, -xp.row_max(xp.where(masked, 0, -x))[:, None], x)
        return xp.maximum(x, _LOWEST_LOG)


@dataclass(eq=False, kw_only=True)
class Scale(AfterTemperature):
    """`a·x`: temperature scaling in the linear form that `clustered` builds on."""

    name = "scale"

    @property
    def keeps_prediction(self) -> bool:
        return True

    def learn(self, sample: Sample) -> None:
        self.temperature_, self.parameters_ = fit_temperature(sample), np.ones(1)

    def prior(self, classes: int) -> Prior:
        return Prior(np.ones(1), self.penalty)

    def forward(self, parameters: Array, inputs: Array) -> Array:
        return inputs * parameters

    def backward(self, slopes: Array, inputs: Array) -> Array:
        return np.einsum("ij,ij", slopes, inputs)[None]

    def lowest(self) -> Array:
        return np.array([0.01])


@dataclass(eq=False, kw_only=True)
class Classwise(AfterTemperature):
    """`a_k·x_k`: a temperature per class (Frenkel and Goldberger 2021)."""

    name = "classwise"

    def prior(self, classes: int) -> Prior:
        return Prior(np.ones(classes), 20 * self.penalty)

    def forward(self, parameters: Array, inputs: Array) -> Array:
        return inputs * parameters

    def backward(self, slopes: Array, inputs: Array) -> Array:
        return np.einsum("ij,ij->j", slopes, inputs)


@dataclass(eq=False, kw_only=True)
class Vector(AfterTemperature):
    """`a_k·x_k + b_k`: a scale and a bias per class (Guo et al. 2017)."""

    name = "vector"

    def prior(self, classes: int) -> Prior:
        unchanged = np.array([np.ones(classes), np.zeros(classes)])
        return Prior(unchanged, self.penalty * np.array([[20.0], [2.0]]))

    def forward(self, parameters: Array, inputs: Array) -> Array:
        return inputs * parameters[0] + parameters[1]

    def backward(self, slopes: Array, inputs: Array) -> Array:
        return np.array([np.einsum("ij,ij->j", slopes, inputs), slopes.sum(axis=0)])


@dataclass(eq=False, kw_only=True)
class Matrix(AfterTemperature):
    """`x·W + b`. The parameters are the K rows of W, then b."""

    def strengths(self, classes: int) -> tuple[float, float, float]:
        """The penalties on W's diagonal, on the rest of W, and on b."""
        raise NotImplementedError

    def objection(self, sample: Sample) -> str | None:
        if sample.classes <= MOST_MATRIX_CLASSES:
            return None
        return (
            f"{self.name} fits a matrix over at most {MOST_MATRIX_CLASSES} classes, and this data "
            f"has {sample.classes}. Use vector."
        )

    def prior(self, classes: int) -> Prior:
        diagonal, elsewhere, bias = self.strengths(classes)
        identity = np.eye(classes + 1, classes)
        strength = np.where(identity == 1, diagonal, elsewhere)
        strength[-1] = bias
        return Prior(identity, self.penalty * strength)

    def forward(self, parameters: Array, inputs: Array) -> Array:
        return namespace_of(inputs).affine(inputs, parameters[:-1], parameters[-1])

    def backward(self, slopes: Array, inputs: Array) -> Array:
        return np.vstack([inputs.T @ slopes, slopes.sum(axis=0)])

    def preconditioner(
        self, curvatures: Array, inputs: Array, strength: Array | float
    ) -> Preconditioner:
        """It centres the inputs: they are all far below 0, so each weight would act as a bias."""
        curvature = self.backward(curvatures, inputs**2) + 2 * strength + 1e-12
        means = (inputs.T @ curvatures) / curvature[-1]
        curvature[:-1] -= np.minimum(means**2 * curvature[-1], 0.999 * curvature[:-1])
        return Preconditioner(1 / np.sqrt(curvature), means)


@dataclass(eq=False, kw_only=True)
class Dirichlet(Matrix):
    """A full matrix with its off-diagonal and bias penalised (Kull et al. 2019).

    The diagonal is almost free: its slight penalty keeps it finite for a class with no errors.
    """

    name = "dirichlet"

    def strengths(self, classes: int) -> tuple[float, float, float]:
        return 1.0, classes * (classes - 1.0), 1.0


@dataclass(eq=False, kw_only=True)
class Structured(Matrix):
    """Structured matrix scaling: each part's penalty is its number of parameters.

    After Berta et al., arXiv 2511.03685.
    """

    name = "structured"

    def strengths(self, classes: int) -> tuple[float, float, float]:
        return float(classes), classes * (classes - 1.0), float(classes)
