"""Calibrators that learn a temperature for each row: `margin`, `pts` and `smart`.

A row's confidence and losses depend on its temperature only through `logsumexp(logits / T)`.
That is tabulated once, so that each step of a search costs O(n) and not O(nK).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ...core.estimator import FLAG, NONE, NOT_NEGATIVE, POSITIVE, setting, whole
from ...core.namespace import namespace_of
from ...core.numerics import (
    Array,
    at_labels,
    below_top,
    by_blocks,
    logit_gap,
    row_max,
    row_sum,
    weighted_quantiles,
)
from ...core.statistics.calibration import soft_membership
from .sample import Sample
from .solvers import Objective, adam, lbfgs
from .temperature import RowTemperature, fit_temperature

LOG_LOSS_WEIGHT = 0.2
"""The weight of the log loss beside the Brier score, which alone hardly sees confident errors."""

_REACH = math.log(16)  # how far a row's log T may be from the global one
_STEP = math.log(2) / 2
_OFFSETS = np.arange(-10, 9) * _STEP  # the reach, and an octave below it for Σp²

_RIDGE, _ROUGHNESS = 0.3, 3.0  # the weights of margin's two penalties

_LEAST_TEMPERATURE = 0.1
_PTS_WIDTHS = (10, 5, 5, 1)
_PTS_DEPTH = 30.0  # in units of T; logits further below the top are clipped
_SMART_WIDTHS = (1, 16, 1)
_SOFT_ECE_BINS, _SOFT_ECE_SMOOTHING = 15, 0.001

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

    def prepare(self, sample: Sample) -> None:
        """Learn how to turn logits into the model's inputs."""
        raise NotImplementedError

    def inputs(self, logits: Array) -> Array:
        """The model's inputs for each row."""
        raise NotImplementedError

    def forward(self, parameters: Array, inputs: Array) -> tuple[Array, PullBack]:
        """Each row's log T, and the backward pass."""
        raise NotImplementedError

    def loss(self, profile: Profile, log_t: Array) -> tuple[float, Array]:
        """The mean loss, and its gradient in each row's log T."""
        return profile.proper_loss(log_t)

    def search(self, objective: Objective, size: float) -> Array:
        """Find the parameters, given the mean loss over `size` rows."""
        raise NotImplementedError

    def shrinkage_weight(self, size: float) -> float:
        """The weight, beside the mean loss, of log T's mean squared distance from the global."""
        return 0.0

    def learn(self, sample: Sample) -> None:
        sample = Sample(sample.logits, sample.labels, sample.weights).merged()
        self.temperature_ = fit_temperature(sample)
        self.prepare(sample)
        inputs, profile = self.inputs(sample.logits), Profile(sample, self.temperature_)
        centre, weight = math.log(self.temperature_), self.shrinkage_weight(sample.size)

        def objective(parameters: Array) -> tuple[float, Array]:
            log_t, pull_back = self.forward(parameters, inputs)
            away = log_t - centre
            loss, slopes = self.loss(profile, self._within_reach(log_t))
            slopes = slopes * (np.abs(away) < _REACH) + 2 * weight * profile.shares * away
            return loss + weight * float(profile.shares @ away**2), pull_back(slopes)

        self.parameters_ = self.search(objective, sample.size)

    def temperatures(self, logits: Array) -> Array | float:
        log_t, _ = self.forward(self.parameters_, self.inputs(logits))
        return namespace_of(logits).exp(self._within_reach(log_t))

    def _within_reach(self, log_t: Array) -> Array:
        centre = math.log(self.temperature_)
        return namespace_of(log_t).clip(log_t, centre - _REACH, centre + _REACH)


@dataclass(eq=False, kw_only=True)
class Margin(AdaptiveTemperature):
    """log T is piecewise linear in the logit gap, with knots at quantiles, and flat beyond them.

    Knots are denser at small gaps, where the errors are. The loss is the Brier score plus a
    little log loss, since Brier alone hardly sees confident mistakes. The `penalty` holds each
    knot near its neighbours and near the global temperature.
    """

    name = "margin"

    knots: int = setting(8, whole(2))
    penalty: float = setting(1.0, POSITIVE)
    max_steps: int = setting(200, whole(1))

    def prepare(self, sample: Sample) -> None:
        levels = np.linspace(0.05, 0.95, self.knots) ** 1.5
        self.gaps_ = np.unique(weighted_quantiles(logit_gap(sample.logits), sample.weights, levels))

    def inputs(self, logits: Array) -> Array:
        gaps, hats = logit_gap(logits), np.eye(len(self.gaps_))
        return np.column_stack([np.interp(gaps, self.gaps_, hat) for hat in hats])

    def temperatures(self, logits: Array) -> Array | float:
        xp = namespace_of(logits)
        offsets = xp.interp(xp.unboxed(xp.logit_gap(logits)), self.gaps_, self.parameters_)
        return self.temperature_ * xp.exp(xp.clip(offsets, -_REACH, _REACH))

    def forward(self, parameters: Array, inputs: Array) -> tuple[Array, PullBack]:
        return math.log(self.temperature_) + inputs @ parameters, lambda slopes: slopes @ inputs

    def loss(self, profile: Profile, log_t: Array) -> tuple[float, Array]:
        return profile.proper_loss(log_t, LOG_LOSS_WEIGHT)

    def search(self, objective: Objective, size: float) -> Array:
        knots = np.eye(len(self.gaps_))
        steps = np.diff(knots, axis=0)
        penalty = self.penalty / size * (_RIDGE * knots + _ROUGHNESS * steps.T @ steps)

        def penalised(offsets: Array) -> tuple[float, Array]:
            loss, gradient = objective(offsets)
            return loss + float(offsets @ penalty @ offsets), gradient + 2 * penalty @ offsets

        return lbfgs(penalised, np.zeros(len(knots)), self.max_steps, name=self.name)


def initial_parameters(widths: tuple[int, ...], seed: int, temperature: float | None) -> Array:
    """Uniform within `±1/√inputs`. With a temperature, the network starts out as that constant."""
    random = np.random.default_rng(seed)
    layers = [random.uniform(-1, 1, (m + 1, n)) / np.sqrt(m) for m, n in pairwise(widths)]
    if temperature is not None:
        softplus = max(temperature - _LEAST_TEMPERATURE, 0.01)
        layers[-1][:-1] = 0
        layers[-1][-1] = softplus + np.log(-np.expm1(-softplus))
    return np.concatenate([layer.ravel() for layer in layers])


def _layers(widths: tuple[int, ...], parameters: Array) -> list[Array]:
    """Each layer's weights, with its biases as a last row."""
    sizes = [(m + 1) * n for m, n in pairwise(widths)]
    pieces = np.split(parameters, np.cumsum(sizes)[:-1])
    return [piece.reshape(-1, n) for piece, n in zip(pieces, widths[1:], strict=True)]


def log_temperature(
    widths: tuple[int, ...], parameters: Array, inputs: Array
) -> tuple[Array, PullBack]:
    """`log(softplus(network(inputs)) + 0.1)` for each row of inputs."""
    xp = namespace_of(inputs)
    layers, seen = list(map(xp.asarray, _layers(widths, parameters))), [inputs]
    for layer in layers[:-1]:
        seen.append(xp.maximum(xp.dense(seen[-1], layer[:-1], layer[-1]), 0))
    output = seen[-1] @ layers[-1][:-1, 0] + layers[-1][-1]
    softplus = xp.logaddexp(0, output)
    temperature = softplus + _LEAST_TEMPERATURE

    def pull_back(slopes: Array) -> Array:
        error = (slopes * np.exp(output - softplus) / temperature)[None]
        gradients: list[Array] = []
        for depth in reversed(range(len(layers))):
            gradients[:0] = [(seen[depth].T @ error.T).ravel(), error.sum(axis=1)]
            if depth:
                error = np.dot(layers[depth][:-1], error) * (seen[depth].T > 0)
        return np.concatenate(gradients)

    return xp.log(temperature), pull_back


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
        """The largest logits in units of T, padded with zeros if there are few classes."""
        xp, width = namespace_of(logits), _PTS_WIDTHS[0]
        top = xp.maximum(xp.largest(logits, width) / self.temperature_, -_PTS_DEPTH)
        return top if top.shape[1] == width else top @ xp.asarray(np.eye(top.shape[1], width))

    def prepare(self, sample: Sample) -> None:
        top = self._top(sample.logits)
        self.means_ = np.average(top, axis=0, weights=sample.weights)
        variances = np.average((top - self.means_) ** 2, axis=0, weights=sample.weights)
        self.deviations_ = np.sqrt(np.where(variances > 1e-12, variances, 1))

    def inputs(self, logits: Array) -> Array:
        xp = namespace_of(logits)
        return (self._top(logits) - xp.asarray(self.means_)) / xp.asarray(self.deviations_)

    def forward(self, parameters: Array, inputs: Array) -> tuple[Array, PullBack]:
        return log_temperature(_PTS_WIDTHS, parameters, inputs)

    def shrinkage_weight(self, size: float) -> float:
        return self.shrinkage / size

    def search(self, objective: Objective, size: float) -> Array:
        start = initial_parameters(_PTS_WIDTHS, self.seed, self.temperature_)
        return lbfgs(objective, start, self.steps, name=None)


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

    def prepare(self, sample: Sample) -> None:
        gaps = logit_gap(sample.logits)
        self.gap_mean_ = float(np.average(gaps, weights=sample.weights))
        variance = np.average((gaps - self.gap_mean_) ** 2, weights=sample.weights)
        self.gap_deviation_ = float(np.sqrt(variance)) if variance > 1e-12 else 1.0

    def inputs(self, logits: Array) -> Array:
        gaps = namespace_of(logits).logit_gap(logits)
        return ((gaps - self.gap_mean_) / self.gap_deviation_)[:, None]

    def forward(self, parameters: Array, inputs: Array) -> tuple[Array, PullBack]:
        return log_temperature(_SMART_WIDTHS, parameters, inputs)

    def loss(self, profile: Profile, log_t: Array) -> tuple[float, Array]:
        confidence, slope = profile.confidence(log_t)
        share, share_slope = soft_membership(confidence, _SOFT_ECE_BINS)
        residuals = profile.shares * (confidence - profile.correct)
        gaps = share @ residuals
        sizes = np.hypot(gaps, _SOFT_ECE_SMOOTHING)
        signs = gaps / sizes
        gradient = (signs @ share) * profile.shares + (signs @ share_slope) * residuals
        return float(sizes.sum()), gradient * slope

    def shrinkage_weight(self, size: float) -> float:
        return 0.0 if self.plain else self.shrinkage / size

    def search(self, objective: Objective, size: float) -> Array:
        if self.plain:
            start = initial_parameters(_SMART_WIDTHS, self.seed, None)
            return adam(objective, start, self.steps or 2000, rate=0.005)
        start = initial_parameters(_SMART_WIDTHS, self.seed, self.temperature_)
        return lbfgs(objective, start, self.steps or 100, name=None, tolerance=1e-7)
