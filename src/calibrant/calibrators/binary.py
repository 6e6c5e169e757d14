"""Logistic regressions on the log-odds of a binary problem."""

from dataclasses import dataclass

import numpy as np

from ..core.estimator import POSITIVE, setting
from ..core.numerics import WIDEST_GAP, Array
from .linear import LinearCalibrator, Prior
from .sample import Sample


def log_odds(logits: Array) -> Array:
    """The log-odds of class 1, kept finite."""
    return np.clip(logits[:, 1].astype(np.float64) - logits[:, 0], -WIDEST_GAP, WIDEST_GAP)


@dataclass(eq=False, kw_only=True)
class BinaryCalibrator(LinearCalibrator):
    """The new log-odds are a weighted sum of terms. A light `penalty` keeps the weights finite."""

    penalty: float = setting(0.05, POSITIVE)

    def objection(self, sample: Sample) -> str | None:
        if sample.classes == 2:
            return None
        return f"{self.name} is for two classes, and this data has {sample.classes}."

    def forward(self, parameters: Array, inputs: Array) -> Array:
        scores = np.zeros((len(inputs), 2))
        scores[:, 1] = inputs @ parameters
        return scores

    def backward(self, slopes: Array, inputs: Array) -> Array:
        return slopes[:, 1] @ inputs


@dataclass(eq=False, kw_only=True)
class Platt(BinaryCalibrator):
    """A line in the log-odds m: `a·m + b` (Platt 1999)."""

    name = "platt"

    def prior(self, classes: int) -> Prior:
        return Prior(np.array([1.0, 0.0]), self.penalty)

    def inputs(self, logits: Array) -> Array:
        return np.column_stack([log_odds(logits), np.ones(len(logits))])


@dataclass(eq=False, kw_only=True)
class Quadratic(BinaryCalibrator):
    """A parabola in the log-odds m: `a·m + b + c·m²` (Berta et al., arXiv 2511.03685).

    Beyond the log-odds seen in the fit it stays level, so that it cannot turn back unseen.
    """

    name = "quadratic"

    def prepare(self, sample: Sample) -> None:
        odds = log_odds(sample.logits)
        self.span_ = [float(odds.min()), float(odds.max())]

    def prior(self, classes: int) -> Prior:
        return Prior(np.array([1.0, 0.0, 0.0]), self.penalty)

    def inputs(self, logits: Array) -> Array:
        odds = np.clip(log_odds(logits), self.span_[0], self.span_[1])
        return np.column_stack([odds, np.ones(len(logits)), odds**2])


@dataclass(eq=False, kw_only=True)
class Beta(BinaryCalibrator):
    """`a·log p - b·log(1 - p) + c`, with a and b at least 0 (Kull et al. 2017)."""

    name = "beta"

    def prior(self, classes: int) -> Prior:
        return Prior(np.array([1.0, 1.0, 0.0]), self.penalty)

    def inputs(self, logits: Array) -> Array:
        odds = log_odds(logits)
        terms = -np.logaddexp(0, -odds), np.logaddexp(0, odds), np.ones(len(logits))
        return np.column_stack(terms)

    def lowest(self) -> Array:
        return np.array([0, 0, -np.inf])
