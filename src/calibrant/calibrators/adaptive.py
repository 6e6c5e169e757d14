"""The engine for calibrators that learn a temperature for each row.

A row's confidence and losses depend on its temperature only through `logsumexp(logits / T)`.
That is tabulated once, so that each step of a search costs O(n) and not O(nK).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..core.numerics import Array, at_labels, below_top, by_blocks, row_max, row_sum
from .sample import Sample
from .solvers import Objective
from .temperature import RowTemperature, fit_temperature

REACH = math.log(16)
"""How far a row's log T may stray from the global one."""

_STEP = math.log(2) / 2
_OFFSETS = np.arange(-10, 9) * _STEP  # the reach, and an octave below it for Σp²

PullBack = Callable[[Array], Array]
"""Turns a gradient in each row's log T into one in the parameters."""


class Profile:
    """Each row's confidence and losses, with their slopes, as functions of its log T."""

    def __init__(self, sample: Sample, temperature: float) -> None:
        self.shares = sample.weights / sample.size
        self.correct = sample.logits.argmax(axis=1) == sample.labels
        self._true = at_labels(sample.logits, sample.labels) - row_max(sample.logits).astype(float)
        self._grid = math.log(temperature) + _OFFSETS
        table = by_blocks(lambda rows: self._tabulate(sample.logits[rows]), sample.logits.shape)
        self._table = table.reshape(-1, 2)
        self._starts = np.arange(len(sample)) * len(self._grid)

    def _tabulate(self, logits: Array) -> Array:
        shifted = np.maximum(below_top(logits, logits.dtype.type), -1e15).astype(np.float32)
        table = np.empty((len(logits), len(self._grid), 2))
        mass = np.empty_like(shifted)
        for point, inverse in enumerate(np.exp(-self._grid).astype(np.float32)):
            # The floor keeps clear of subnormal numbers, which are slow.
            np.exp(np.maximum(np.multiply(shifted, inverse, out=mass), -60, out=mass), out=mass)
            total = row_sum(mass).astype(np.float64)
            table[:, point, 0] = np.log(total)
            table[:, point, 1] = -inverse * np.einsum("ij,ij->i", mass, shifted) / total * _STEP
        return table

    def _log_total(self, log_t: Array) -> tuple[Array, Array]:
        """`logsumexp((logits - top) / T)` and its slope, by cubic Hermite interpolation."""
        place = (log_t - self._grid[0]) / _STEP
        cell = np.clip(place.astype(np.int64), 0, len(self._grid) - 2)
        t = place - cell
        left, left_slope = self._table.take(self._starts + cell, axis=0).T
        right, right_slope = self._table.take(self._starts + cell + 1, axis=0).T
        cubic = 2 * (left - right) + left_slope + right_slope
        square = right - left - left_slope - cubic
        value = left + t * (left_slope + t * (square + t * cubic))
        return value, (left_slope + t * (2 * square + 3 * t * cubic)) / _STEP

    def confidence(self, log_t: Array) -> tuple[Array, Array]:
        """Each row's top probability, and its slope."""
        log_total, slope = self._log_total(log_t)
        confidence = np.exp(-log_total)
        return confidence, -confidence * slope

    def proper_loss(self, log_t: Array, log_weight: float = 0.0) -> tuple[float, Array]:
        """The mean of Brier score + `log_weight`·log loss, and its gradient."""
        log_total, slope = self._log_total(log_t)
        doubled, doubled_slope = self._log_total(log_t - math.log(2))
        scaled = np.maximum(self._true * np.exp(-log_t), -1e6)
        log_true, log_true_slope = scaled - log_total, -scaled - slope
        true, squares = np.exp(log_true), np.exp(doubled - 2 * log_total)
        losses = squares - 2 * true + 1 - log_weight * log_true
        slopes = squares * (doubled_slope - 2 * slope) - (2 * true + log_weight) * log_true_slope
        return float(self.shares @ losses), self.shares * slopes


@dataclass(eq=False, kw_only=True)
class AdaptiveTemperature(RowTemperature):
    """A small model of log T, shrunk towards one fitted temperature."""

    def describe(self, sample: Sample) -> None:
        """Learn how to turn logits into the model's inputs."""
        raise NotImplementedError

    def inputs(self, logits: Array) -> Array:
        """What the model sees of each row."""
        raise NotImplementedError

    def forward(self, parameters: Array, inputs: Array) -> tuple[Array, PullBack]:
        """Each row's log T."""
        raise NotImplementedError

    def loss(self, profile: Profile, log_t: Array) -> tuple[float, Array]:
        """The mean loss, and its gradient in each row's log T."""
        return profile.proper_loss(log_t)

    def search(self, objective: Objective, size: float) -> Array:
        """Find the parameters, given the mean loss over `size` rows."""
        raise NotImplementedError

    def pull(self, size: float) -> float:
        """The weight, beside the mean loss, of log T's mean squared distance from the global."""
        return 0.0

    def learn(self, sample: Sample) -> None:
        sample = Sample(sample.logits, sample.labels, sample.weights).merged()
        self.temperature_ = fit_temperature(sample)
        self.describe(sample)
        inputs, profile = self.inputs(sample.logits), Profile(sample, self.temperature_)
        centre, pull = math.log(self.temperature_), self.pull(sample.size)

        def objective(parameters: Array) -> tuple[float, Array]:
            log_t, pull_back = self.forward(parameters, inputs)
            away = log_t - centre
            loss, slopes = self.loss(profile, self._within_reach(log_t))
            slopes = slopes * (np.abs(away) < REACH) + 2 * pull * profile.shares * away
            return loss + pull * float(profile.shares @ away**2), pull_back(slopes)

        self.parameters_ = self.search(objective, sample.size)

    def temperatures(self, logits: Array) -> Array:
        log_t, _ = self.forward(self.parameters_, self.inputs(logits))
        return np.exp(self._within_reach(log_t))

    def _within_reach(self, log_t: Array) -> Array:
        centre = math.log(self.temperature_)
        return np.clip(log_t, centre - REACH, centre + REACH)
