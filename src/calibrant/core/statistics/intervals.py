"""Confidence intervals: the bootstrap for any metric, and exact bounds for a binomial rate."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..estimator import FRACTION, whole
from ..inputs.arrays import as_names
from ..inputs.columns import column_names, in_fitted_order
from ..numerics import Array
from .metrics import check_inputs

Metric = Callable[[Array, Array], float]

_MOST_TRIES = 10


class Interval(NamedTuple):
    """An estimate and its bounds, as a named tuple.

    Args:
        estimate: The point estimate.
        low: The lower bound.
        high: The upper bound.

    Example:
        >>> from calibrant.metrics import binomial_interval
        >>> rate = binomial_interval(90, 100)
        >>> rate.estimate, round(rate.low, 2), round(rate.high, 2)
        (0.9, 0.82, 0.95)
    """

    estimate: float
    low: float
    high: float


def interval(
    metric: Metric,
    probabilities: Any,
    labels: Any,
    *,
    level: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
    groups: Any = None,
) -> Interval:
    """A percentile bootstrap confidence interval for any metric.

    A binned calibration error is biased upwards, and its interval more so: compare it with
    `ece_floor`.

    Args:
        metric: A function of probabilities and labels, such as `nll`.
        probabilities: Shape (n, K), or (n,) for class 1 of two.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        level: The confidence level.
        resamples: How many times to resample the rows.
        seed: Seeds the resampling.
        groups: Shape (n,). Rows with the same value, such as a patient's, are resampled together.

    Returns:
        An `Interval`, whose `estimate` is the metric on all rows.

    Example:
        >>> from calibrant.metrics import accuracy, interval
        >>> interval(accuracy, [0.9] * 100, [1] * 90 + [0] * 10).estimate
        0.9
    """
    matrix, truth, _ = check_inputs(probabilities, labels, None)
    return _bootstrap(
        lambda rows: metric(matrix[rows], truth[rows]), len(truth), level, resamples, seed, groups
    )


def paired_interval(
    metric: Metric,
    first: Any,
    second: Any,
    labels: Any,
    *,
    level: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
    groups: Any = None,
) -> Interval:
    """A paired bootstrap confidence interval for `metric(first) - metric(second)`.

    Args:
        metric: A function of probabilities and labels, such as `nll`.
        first: Probabilities, (n, K), or (n,) for class 1 of two.
        second: Other probabilities for the same rows.
        labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame whose
            columns are named after the classes.
        level: The confidence level.
        resamples: How many times to resample the rows.
        seed: Seeds the resampling.
        groups: Shape (n,). Rows with the same value, such as a patient's, are resampled together.

    Returns:
        An `Interval`. If it excludes 0, the difference is statistically significant.

    Example:
        >>> from calibrant.metrics import nll, paired_interval
        >>> labels = [1] * 70 + [0] * 30
        >>> paired_interval(nll, [0.7] * 100, [0.99] * 100, labels).high < 0  # the first is better
        True
    """
    one, truth, _ = check_inputs(first, labels, None)
    other, _, _ = check_inputs(in_fitted_order(second, column_names(first)), truth, None)

    def difference(rows: Array) -> float:
        return metric(one[rows], truth[rows]) - metric(other[rows], truth[rows])

    return _bootstrap(difference, len(truth), level, resamples, seed, groups)


def _bootstrap(
    statistic: Callable[[Array], float],
    rows: int,
    level: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
    groups: Any = None,
) -> Interval:
    """The percentile interval of a statistic, which takes the row indices of a resample.

    A resample on which it is undefined, as AUC is without a rare class, is drawn again.
    """
    FRACTION.check("level", level)
    whole(1).check("resamples", resamples)
    estimate, random, draws = statistic(np.arange(rows)), np.random.default_rng(seed), list[float]()
    units = np.arange(rows)
    if groups is not None:
        units = np.unique(as_names(groups, "groups", rows), return_inverse=True)[1]
    for _ in range(_MOST_TRIES * resamples):
        drawn = random.integers(units.max() + 1, size=units.max() + 1)
        if groups is not None:
            drawn = np.repeat(np.arange(rows), np.bincount(drawn, minlength=len(drawn))[units])
        with suppress(InputError):
            draws.append(statistic(drawn))
        if len(draws) == resamples:
            low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2])
            return Interval(estimate, float(low), float(high))
    raise InputError("The metric is undefined on most resamples of these rows. Give more rows.")


def binomial_interval(successes: float, trials: float, level: float = 0.95) -> Interval:
    """The exact confidence interval for a binomial rate (Clopper and Pearson 1934).

    Args:
        successes: The number of successes.
        trials: The number of trials.
        level: The confidence level.

    Returns:
        An `Interval`, whose `estimate` is `successes / trials`.

    Example:
        >>> from calibrant.metrics import binomial_interval
        >>> [round(bound, 3) for bound in binomial_interval(1, 1)]
        [1.0, 0.025, 1.0]
    """
    FRACTION.check("level", level)
    if not 0 <= successes <= trials or trials == 0:
        raise InputError(f"{successes} successes in {trials} trials is not a rate.")
    tail = (1 - level) / 2
    low = 1 - upper_bound(np.asarray(trials - successes), np.asarray(trials), tail)
    high = upper_bound(np.asarray(successes), np.asarray(trials), tail)
    return Interval(float(successes / trials), float(low), float(high))


def upper_bound(events: Array, trials: Array, risk: float) -> Array:
    """The one-sided Clopper-Pearson upper bound on a rate, at confidence `1 - risk`."""
    from scipy.special import betaincinv

    others = trials - events
    return np.where(others > 0, betaincinv(events + 1, np.maximum(others, 1e-9), 1 - risk), 1.0)


def binomial_tail(events: Any, trials: Any, rate: Any) -> Any:
    """The binomial probability of at least this many events. Counts may be fractional."""
    from scipy.special import betainc

    tail = betainc(np.maximum(events, 1e-9), np.maximum(trials - events, 0) + 1, rate)
    return np.where(np.asarray(events) > 0, tail, 1.0)[()]
