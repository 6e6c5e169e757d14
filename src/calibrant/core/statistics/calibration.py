"""Calibration errors and the calibration line. Each takes probabilities (n, K) and labels (n,).

All are top-label unless named otherwise: they compare the confidence, the largest probability,
with the accuracy. None is a proper scoring rule, so do not select a model by one.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from ..errors import InputError
from ..estimator import whole
from ..inputs.arrays import as_logits, as_numbers, as_probabilities, as_weights
from ..inputs.columns import column_names, label_positions
from ..numerics import Array, at_labels, map_blocks, row_max, row_sum, weighted_quantiles
from .intervals import Interval
from .metrics import check_inputs
from .sampling import Sampling

_SOFT_WIDTH = 0.05
_EDGE = 5e-7  # a stated 0.6 stays on its edge after a round trip through float32 logits
_SMOOTHING_GRID = 2000
_MAX_LOG_ODDS = 40.0
_NEWTON_STEPS = 60


def ece(
    probabilities: Any,
    labels: Any,
    bins: int = 15,
    *,
    sample_weight: Any = None,
    from_logits: bool = False,
) -> float:
    """The expected calibration error, `Σ_b (n_b / n)·|accuracy_b - confidence_b|`.

    Bins have equal width and are closed on the right (Naeini et al. 2015, Guo et al. 2017).

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        bins: How many bins of equal width.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.
        from_logits: Whether the first argument holds logits, (n, K), which saves computing
            probabilities.

    Example:
        >>> from calibrant.metrics import ece
        >>> round(ece([0.3, 0.3, 0.7, 0.7], [0, 1, 1, 1], bins=2), 4)
        0.05
    """
    read = _top_label_of_logits if from_logits else _top_label
    return _equal_width_bins(*read(probabilities, labels, sample_weight), bins).mean_gap()


def positive_class_ece(
    probabilities: Any, labels: Any, bins: int = 15, *, sample_weight: Any = None
) -> float:
    """The ECE of the probability of class 1, for two classes.

    Args:
        probabilities: Shape (n, 2), or (n,) for class 1.
        labels: Shape (n,). Positions 0 and 1, or names if the scores are a DataFrame whose columns
            are named after the classes.
        bins: How many bins of equal width.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import positive_class_ece
        >>> round(positive_class_ece([0.3, 0.3, 0.7, 0.7], [0, 1, 1, 1], bins=2), 4)
        0.25
    """
    matrix, truth, weights = check_inputs(probabilities, labels, sample_weight)
    if matrix.shape[1] != 2:
        raise InputError(
            f"positive_class_ece needs two classes, not {matrix.shape[1]}. Use classwise_ece."
        )
    return _equal_width_bins(matrix[:, 1], truth == 1, weights, bins).mean_gap()


def classwise_ece(
    probabilities: Any, labels: Any, bins: int = 15, *, sample_weight: Any = None
) -> float:
    """The mean over classes of the ECE of that class's probability (Kull et al. 2019).

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        bins: How many bins of equal width.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import classwise_ece
        >>> round(classwise_ece([0.3, 0.3, 0.7, 0.7], [0, 1, 1, 1], bins=2), 4)
        0.25
    """
    return mean_class_gap(*check_inputs(probabilities, labels, sample_weight), bins)


def adaptive_ece(
    probabilities: Any, labels: Any, bins: int = 15, *, sample_weight: Any = None
) -> float:
    """The adaptive ECE, over bins of equal mass (Nguyen and O'Connor 2015).

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        bins: How many bins of equal mass. Tied rows share one.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import adaptive_ece
        >>> round(adaptive_ece([0.6, 0.6, 0.9, 0.9], [0, 1, 1, 1], bins=2), 4)
        0.1
    """
    return equal_mass_bins(*_top_label(probabilities, labels, sample_weight), bins).mean_gap()


def debiased_ece(
    probabilities: Any, labels: Any, bins: int = 15, *, sample_weight: Any = None
) -> float:
    """The root mean squared gap over equal-mass bins, less sampling noise (Kumar et al. 2019).

    `accuracy·(1 - accuracy) / (n_b - 1)` is subtracted from each bin's squared gap, and a bin of
    one row counts as zero.

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        bins: How many bins of equal mass. Tied rows share one.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import debiased_ece
        >>> round(debiased_ece([0.9] * 100, [1] * 70 + [0] * 30), 4)
        0.1946
    """
    table = equal_mass_bins(*_top_label(probabilities, labels, sample_weight), bins)
    noise = table.observed * (1 - table.observed) / np.maximum(table.weight - 1, 1)
    squares = np.where(table.weight > 1, table.gaps**2 - noise, 0)
    return float(np.sqrt(max(np.average(squares, weights=table.weight), 0)))


def max_calibration_error(
    probabilities: Any, labels: Any, bins: int = 15, *, sample_weight: Any = None
) -> float:
    """The maximum calibration error (MCE), `max_b |accuracy_b - confidence_b|`.

    Every bin that has rows counts, however few they are.

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        bins: How many bins of equal width.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import max_calibration_error
        >>> round(max_calibration_error([0.6, 0.6, 0.9, 0.9], [1, 1, 1, 1]), 4)
        0.4
    """
    return float(
        _equal_width_bins(*_top_label(probabilities, labels, sample_weight), bins).gaps.max()
    )


def soft_ece(
    probabilities: Any, labels: Any, bins: int = 15, *, sample_weight: Any = None
) -> float:
    """The ECE over overlapping Gaussian bins of width 0.05, which is SMART's loss.

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        bins: How many bins, with evenly spaced centres.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import soft_ece
        >>> round(soft_ece([0.9] * 100, [1] * 70 + [0] * 30), 4)
        0.2
    """
    confidence, correct, weights = _top_label(probabilities, labels, sample_weight)
    share, _ = soft_membership(confidence, bins)
    return float(np.abs(share @ (weights * (confidence - correct))).sum() / weights.sum())


def smooth_ece(probabilities: Any, labels: Any, *, sample_weight: Any = None) -> float:
    """The smooth ECE, which has no bins to choose (Błasiok and Nakkiran 2024).

    Residuals are smoothed by a Gaussian kernel that is reflected at 0 and 1. Its bandwidth is the
    fixed point at which bandwidth and error are equal.

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import smooth_ece
        >>> round(smooth_ece([0.9] * 100, [1] * 70 + [0] * 30), 4)
        0.2
    """
    confidence, correct, weights = _top_label(probabilities, labels, sample_weight)
    cells = equal_width(confidence, _SMOOTHING_GRID)
    residuals = np.bincount(cells, weights * (confidence - correct), _SMOOTHING_GRID)
    spectrum = np.fft.rfft(np.concatenate([residuals, residuals[::-1]]) / weights.sum())
    frequencies = np.pi * np.arange(len(spectrum))

    def error_at(width: float) -> float:
        smoothed = np.fft.irfft(spectrum * np.exp(-0.5 * (frequencies * width) ** 2))
        return float(np.abs(smoothed[:_SMOOTHING_GRID]).sum())

    low, high = 0.0, 1.0
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if error_at(middle) > middle else (low, middle)
    return error_at(high)


def cluster_ece(
    probabilities: Any, labels: Any, groups: Any, *, sample_weight: Any = None
) -> float:
    """`Σ_j (n_j / n)·|mean outcome - mean prediction|` over given groups (Lavi et al. 2025).

    The prediction is class 1's probability for two classes, and the confidence otherwise.
    Predicting each group's base rate makes this zero and ruins the ranking, so read it beside
    `auc`.

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        groups: Each row's group, (n,), as names or numbers.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Example:
        >>> from calibrant.metrics import cluster_ece
        >>> round(cluster_ece([0.7, 0.7, 0.7, 0.7], [1, 1, 1, 0], ["a", "a", "b", "b"]), 4)
        0.25
    """
    matrix, truth, weights = check_inputs(probabilities, labels, sample_weight)
    if np.shape(groups) != truth.shape:
        raise InputError(f"groups must have shape {truth.shape}, not {np.shape(groups)}.")
    event = np.ones_like(truth) if matrix.shape[1] == 2 else matrix.argmax(axis=1)
    _, numbers = np.unique(groups, return_inverse=True)
    return Bins.of(numbers, at_labels(matrix, event), truth == event, weights).mean_gap()


def ece_floor(probabilities: Any, bins: int = 15) -> float:
    """The ECE that a perfectly calibrated model would show, on average, on these rows.

    A measured ECE near this is sampling noise.

    Args:
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        bins: How many bins, as given to `ece`.

    Example:
        >>> from calibrant.metrics import ece_floor
        >>> round(ece_floor([0.5] * 100), 2)
        0.04
    """
    confidence = row_max(as_probabilities(probabilities))
    if not len(confidence):
        raise InputError("There are no rows. Give at least one.")
    return _equal_width_bins(confidence, confidence, np.ones(len(confidence)), bins).noise_floor()


@dataclass(frozen=True)
class Bins:
    """The total weight, mean forecast and observed rate of each group that has any rows."""

    weight: Array
    forecast: Array
    observed: Array

    @classmethod
    def of(cls, groups: Array, forecasts: Array, outcomes: Array, weights: Array) -> Self:
        """Summarise rows by their group numbers."""
        weight = np.bincount(groups, weights)
        used = weight > 0
        forecast = np.bincount(groups, weights * forecasts)[used] / weight[used]
        observed = np.bincount(groups, weights * outcomes)[used] / weight[used]
        return cls(weight[used], forecast, observed)

    @property
    def gaps(self) -> Array:
        """How far each group's forecast is from its observed rate."""
        return np.abs(self.forecast - self.observed)

    def mean_gap(self) -> float:
        """The expected calibration error over these groups."""
        return float(np.average(self.gaps, weights=self.weight))

    def noise_floor(self, trials: Array | None = None) -> float:
        """The expected `mean_gap` of perfectly calibrated forecasts, from sampling noise alone.

        `trials` is each group's effective sample size, if that is not its weight.
        """
        counts = np.maximum(np.rint(self.weight if trials is None else trials), 1).astype(np.int64)
        rates = np.clip(self.forecast, 0, 1)
        draws = np.random.default_rng(0).binomial(counts, rates, size=(4000, len(counts)))
        gaps = np.abs(draws / counts - rates).mean(axis=0)
        return float(np.average(gaps, weights=counts if trials is None else self.weight))


def equal_width(forecasts: Array, bins: int) -> Array:
    """Each forecast's bin, among equal-width bins that are closed on the right."""
    whole(1).check("bins", bins)
    edges = np.arange(1, bins) / bins + _EDGE
    return np.searchsorted(edges.astype(forecasts.dtype), forecasts)


def equal_mass_edges(forecasts: Array, weights: Array, bins: int) -> Array:
    """The inner edges of bins that hold equal weight. Ties share a bin."""
    whole(1).check("bins", bins)
    return np.unique(weighted_quantiles(forecasts, weights, np.arange(1, bins) / bins))


def soft_membership(forecasts: Array, bins: int) -> tuple[Array, Array]:
    """Each forecast's Gaussian share in each bin, (bins, n), and that share's derivative."""
    whole(1).check("bins", bins)
    distance = (forecasts - ((np.arange(bins) + 0.5) / bins)[:, None]) / _SOFT_WIDTH
    share = np.exp(-0.5 * distance**2)
    share /= share.sum(axis=0)
    return share, share * ((share * distance).sum(axis=0) - distance) / _SOFT_WIDTH


def _top_label(probabilities: Any, labels: Any, sample_weight: Any) -> tuple[Array, Array, Array]:
    matrix, truth, weights = check_inputs(probabilities, labels, sample_weight)
    predicted = matrix.argmax(axis=1)
    return at_labels(matrix, predicted), predicted == truth, weights


def _top_label_of_logits(values: Any, labels: Any, weights: Any) -> tuple[Array, Array, Array]:
    logits = as_numbers(values, "logits")
    if logits.dtype != np.float32 or logits.ndim != 2 or logits.shape[1] < 2:
        logits = as_logits(logits)
    truth, _ = label_positions(labels, column_names(values), logits.shape)

    def work(rows: slice) -> tuple[Array, Array]:
        predicted = logits[rows].argmax(axis=1)
        with np.errstate(invalid="ignore", over="ignore"):
            shifted = logits[rows] - at_labels(logits[rows], predicted)[:, None]
        return 1 / row_sum(np.exp(shifted, out=shifted)), predicted == truth[rows]

    confidence, correct = map(np.concatenate, zip(*map_blocks(work, logits.shape), strict=True))
    if np.isnan(confidence).any():  # any bad logit shows here, which saves a pass to look for one
        as_logits(logits)
    return confidence, correct, as_weights(weights, len(logits))


def _equal_width_bins(forecasts: Array, outcomes: Array, weights: Array, bins: int) -> Bins:
    return Bins.of(equal_width(forecasts, bins), forecasts, outcomes, weights)


def mean_class_gap(matrix: Array, truth: Array, weights: Array, bins: int) -> float:
    """`classwise_ece` of checked arrays. A label may be a class that has no column."""
    gaps = [
        _equal_width_bins(p, truth == k, weights, bins).mean_gap() for k, p in enumerate(matrix.T)
    ]
    return float(np.mean(gaps))


def equal_mass_bins(forecasts: Array, outcomes: Array, weights: Array, bins: int) -> Bins:
    """Summarise rows in bins that hold equal weight."""
    groups = np.searchsorted(equal_mass_edges(forecasts, weights, bins), forecasts)
    return Bins.of(groups, forecasts, outcomes, weights)


class CalibrationLine(NamedTuple):
    """The calibration slope and intercept, which are 1 and 0 for calibrated probabilities.

    Args:
        slope: With its 95% interval. Below 1, the probabilities are too extreme.
        intercept: With its 95% interval. Below 0 at a slope of 1, they are too high.

    Example:
        >>> from calibrant.metrics import calibration_line
        >>> slope, intercept = calibration_line([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
        >>> slope.low < slope.estimate < slope.high
        True
    """

    slope: Interval
    intercept: Interval


def calibration_line(
    probabilities: Any, labels: Any, *, sample_weight: Any = None
) -> CalibrationLine:
    """The slope and intercept of a logistic regression of the labels on the predicted log-odds.

    Args:
        probabilities: Shape (n, 2), or (n,) for class 1.
        labels: Shape (n,). 0 or 1, or names if the scores are a DataFrame.
        sample_weight: Shape (n,). A weight of 2 counts as two rows.

    Returns:
        A `CalibrationLine`, with a 95% Wald interval for each coefficient.

    Example:
        >>> from calibrant.metrics import calibration_line
        >>> line = calibration_line([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
        >>> round(line.slope.estimate, 3)
        0.5
    """
    matrix, truth, weights = check_inputs(probabilities, labels, sample_weight)
    logs = np.log(np.maximum(matrix.astype(np.float64), 1e-300))
    sampling = Sampling(weights, are_counts=True)
    if matrix.shape[1] != 2 or not (
        line := fit_line(logs[:, 1] - logs[:, 0], truth == 1, sampling)
    ):
        raise InputError("A calibration line needs two classes, whose scores overlap and vary.")
    return line


def fit_line(log_odds: Array, happened: Array, sampling: Sampling) -> CalibrationLine | None:
    """Fit by Newton's method. None if the classes are separable or the log-odds are constant."""
    from scipy.special import expit

    odds = np.clip(log_odds, -_MAX_LOG_ODDS, _MAX_LOG_ODDS).astype(np.float64)
    weights = sampling.weigh(np.ones(len(log_odds)))
    hits, others = odds[happened & (weights > 0)], odds[~happened & (weights > 0)]
    if not (len(hits) and len(others) and hits.min() < others.max() and others.min() < hits.max()):
        return None
    terms, rate = np.array([odds, np.ones(len(odds))]), sampling.mean(happened)

    def loss(line: Array) -> float:
        return float(weights @ np.logaddexp(0, np.where(happened, -1, 1) * (line @ terms)))

    line = np.array([0, np.log(rate / (1 - rate))])
    for _ in range(_NEWTON_STEPS):
        fitted, before = expit(line @ terms), loss(line)
        inverse = np.linalg.pinv((terms * (weights * fitted * (1 - fitted))) @ terms.T)
        step = inverse @ (terms @ (weights * (happened - fitted)))
        while np.abs(step).max() > 1e-7 and loss(line + step) > before:
            step /= 2
        line += step
        if np.abs(step).max() <= 1e-7:
            break
    if not sampling.is_simple:  # the sandwich estimate, over groups or weighted rows
        scores = np.array([sampling.unit_totals(term * (happened - fitted)) for term in terms])
        inverse = inverse @ scores @ scores.T @ inverse
    margins = NormalDist().inv_cdf(0.975) * np.sqrt(np.maximum(inverse.diagonal(), 0))
    return CalibrationLine(
        *map(Interval, line.tolist(), (line - margins).tolist(), (line + margins).tolist())
    )
