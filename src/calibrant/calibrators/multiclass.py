"""Linear maps of the log-probabilities x that temperature scaling gives."""

from dataclasses import dataclass

import numpy as np

from ..core.estimator import POSITIVE, setting
from ..core.numerics import Array, log_softmax
from .linear import LinearCalibrator, Prior, Units
from .sample import Sample
from .temperature import fit_temperature

MOST_MATRIX_CLASSES = 256
LOWEST_LOG = -100.0


@dataclass(eq=False, kw_only=True)
class AfterTemperature(LinearCalibrator):
    """A map that its `penalty` shrinks towards plain temperature scaling."""

    penalty: float = setting(1.0, POSITIVE)

    def prepare(self, sample: Sample) -> None:
        self.temperature_ = fit_temperature(sample)

    def inputs(self, logits: Array) -> Array:
        x = log_softmax(logits, self.temperature_)
        if np.minimum.reduce(x, None, initial=0) >= LOWEST_LOG:
            return x
        masked = x == -np.inf
        if masked.any():  # to the other classes, a masked one looks like the least likely
            x = np.where(masked, x.min(axis=1, where=~masked, initial=0, keepdims=True), x)
        return np.maximum(x, LOWEST_LOG, out=x)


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
        if inputs.flags.c_contiguous:
            scores = inputs @ parameters[:-1]
        else:  # one of many blocks, whose threads BLAS's own would spin against
            scores = np.einsum("ij,jk->ik", inputs, parameters[:-1], order="F")
        scores += parameters[-1]
        return scores

    def backward(self, slopes: Array, inputs: Array) -> Array:
        return np.vstack([inputs.T @ slopes, slopes.sum(axis=0)])

    def units(self, bends: Array, inputs: Array, strength: Array | float) -> Units:
        """Log-probabilities are all far below 0, so uncentred, every weight would act as a bias."""
        curvature = self.backward(bends, inputs**2) + 2 * strength + 1e-12
        means = (inputs.T @ bends) / curvature[-1]
        curvature[:-1] -= np.minimum(means**2 * curvature[-1], 0.999 * curvature[:-1])
        return Units(1 / np.sqrt(curvature), means)


@dataclass(eq=False, kw_only=True)
class Dirichlet(Matrix):
    """A full matrix with its off-diagonal and bias penalised (Kull et al. 2019).

    The diagonal is all but free: its slight penalty keeps it finite for a class with no errors.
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
