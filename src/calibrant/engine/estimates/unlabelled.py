"""Estimates without labels, from calibrated probabilities (confidence-based estimation).

They hold while P(label | scores) is unchanged, or under label shift, which is corrected for. Only
labels can show that. So they are unreliable once the scores change in any other way, and withheld
if that trips the guard. Their intervals allow for the finite labels that the bundle had. With two
classes they cover both label shift and covariate shift, where the scores look like either.
"""

from collections.abc import Iterable

import numpy as np

from ...core.errors import captured_warnings
from ...core.numerics import Array, row_max, row_sum
from ...core.rows import Rows
from ...core.statistics.intervals import Interval, binomial_interval
from ...core.statistics.sampling import Sampling
from ...core.statistics.selection import bennett_bound
from ...model.baseline import Baseline
from ...model.bundle.bundle import Bundle
from ...model.label_shift import estimate_prior
from .figures import Estimate, Terms, figures_of
from .population import LEVEL, Population

_LEAST_DISTANCE = 0.05
_STEEPEST = 20  # the bound of the search for a tilt, within which its weights stay finite

_REMEDY = "Label the rows that `calibrant sample` picks, and estimate with those."
_OLD_BUNDLE = "An earlier Calibrant fitted this bundle, so drift cannot be measured. Fit it again."
_BIASED_FIT = "The bundle was fitted on labels that were not representative."
_MISCALIBRATED = "The probabilities were off even on the bundle's own labels, so these will be too."
_DRIFT = "The rows have drifted, so their probabilities may no longer be calibrated."
_UNEXPLAINED = "The scores have changed by more than label shift explains, so these may be far off."
_ASSUMPTION = "They assume that the probabilities are still calibrated, which only labels can show."
_LABEL_SHIFT = (
    "They are corrected for label shift, and assume that nothing but the classes' shares has "
    "changed, which only labels can show."
)
_EITHER_SHIFT = (
    "The scores have moved, and cannot tell covariate shift from label shift. The values assume "
    f"that the probabilities are still calibrated, and the intervals cover both. {_REMEDY}"
)


def estimate_from(bundle: Bundle, batches: Iterable[Rows], seed: int = 0) -> Estimate:
    """The figures that the probabilities imply, unless there is a reason to doubt those."""
    population = Population.of(bundle, batches, seed)
    if (baseline := bundle.baseline) is None:
        return population.estimate(False, _OLD_BUNDLE, {})
    if bundle.schema.label_bias or population.trips_guard:
        doubt = _BIASED_FIT if bundle.schema.label_bias else _DRIFT
        return population.estimate(False, f"{doubt} {_REMEDY}", {})
    reliable, reason, readings = _readings(population, baseline)
    if not baseline.is_calibrated_:
        reliable, reason = False, f"{_MISCALIBRATED} {_REMEDY}"
    figures = {}
    for name, terms in figures_of(bundle, population.capped(population.calibrated)):
        each = (_interval(population, terms, ratios, baseline.labels_) for ratios in readings)
        if found := list(filter(None, each)):
            values, lows, highs = zip(*found, strict=True)
            figures[name] = Interval(values[0], min(lows), max(highs))
    return population.estimate(reliable, reason, figures)


def _readings(population: Population, baseline: Baseline) -> tuple[bool, str, list[Array | None]]:
    """Whether the scores are explained, how, and the prior ratios that they leave possible.

    None stands for no correction, and the first gives the figures' values. Label shift stands
    alone only if it fits the scores clearly better than covariate shift does.
    """
    ratios = _prior_ratios(population, baseline)
    distance, critical = _label_shift_distance(population, baseline, ratios)
    if population.has_drifted or distance >= critical:
        return False, f"{_UNEXPLAINED} {_REMEDY}", [None]
    if ratios is None:
        return True, _ASSUMPTION, [None]
    if _covariate_shift_distance(population, baseline) < distance + critical:
        return True, _EITHER_SHIFT, [None, ratios]
    return True, _LABEL_SHIFT, [ratios]


def _prior_ratios(population: Population, baseline: Baseline) -> Array | None:
    """Each class's share over its usual one, if the mean probabilities have clearly moved."""
    chances, shares = population.calibrated.probabilities, population.shares
    sizes, means = (population.effective_size, baseline.labels_), shares @ chances
    variances = (shares @ np.square(chances) - means**2) * sum(1 / size for size in sizes)
    gaps = np.abs(means - baseline.class_shares)
    p_values = (bennett_bound(*one, 1 / min(sizes)) for one in zip(gaps, variances, strict=True))
    if min(p_values) * (len(means) - 1) >= LEVEL:
        return None
    usual = np.maximum(baseline.class_shares, 1e-9)
    drawn = Sampling(shares).representative_sample(len(shares)) if np.ptp(shares) else slice(None)
    with captured_warnings():  # slow convergence means that the interval is wide
        return estimate_prior(chances[drawn], usual) / usual


def _label_shift_distance(
    population: Population, baseline: Baseline, ratios: Array | None
) -> tuple[float, float]:
    """Confidence's Kolmogorov-Smirnov distance from what label shift predicts, and its limit."""
    ratios = np.ones(len(baseline.class_shares)) if ratios is None else ratios
    distance = _distance(population, baseline, population.shares, baseline.masses_ @ ratios)
    variance = 1 / population.effective_size + baseline.class_shares @ ratios**2 / baseline.labels_
    return distance, max(_LEAST_DISTANCE, float(np.sqrt(variance * np.log(2 / LEVEL) / 2)))


def _covariate_shift_distance(population: Population, baseline: Baseline) -> float:
    """The distance that is left after undoing a rise or fall in all the scores of two classes.

    Rows are weighted by `exp(slope * log-odds)` until their mean probability is the usual one
    (exponential tilting). That moves normal scores by a constant, and also suits discrete ones.
    Each class is compared by itself, since confidence rises in one as it falls in the other.
    """
    from scipy.optimize import brentq

    chances = population.calibrated.probabilities
    if chances.shape[1] != 2:
        return np.inf
    odds = np.log(np.maximum(chances, 1e-9)) @ [-1, 1]

    def weights(slope: float) -> Array:
        tilted = population.shares * np.exp(slope * odds)
        return tilted / tilted.sum()

    def gap(slope: float) -> float:
        return float(weights(slope) @ chances[:, 1] - baseline.class_shares[1])

    if gap(-_STEEPEST) * gap(_STEEPEST) > 0:  # the scores no longer reach their usual mean
        return 0.0
    masses = chances.T * weights(brentq(gap, -_STEEPEST, _STEEPEST))
    pairs = zip(masses, baseline.masses_.T, strict=True)
    return max(_distance(population, baseline, found, usual) for found, usual in pairs)


def _distance(population: Population, baseline: Baseline, masses: Array, expected: Array) -> float:
    """Between two cumulative distributions of confidence, given by row and by the usual bins."""
    bins = baseline.edges_.searchsorted(row_max(population.calibrated.probabilities))
    return float(np.abs(np.cumsum(np.bincount(bins, masses, len(expected)) - expected)).max())


def _interval(
    population: Population, terms: Terms, ratios: Array | None, labels: float
) -> Interval | None:
    """By the delta method, on the scale of a binomial rate so that small rates are covered."""
    chances = population.calibrated.probabilities
    if ratios is not None:
        chances = chances * ratios / (chances @ ratios)[:, None]
    shares, own = population.shares, slice(0, chances.shape[1])
    if (denominator := shares @ row_sum(chances * terms.denominator[:, own])) <= 0:
        return None
    value = shares @ row_sum(chances * terms.numerator[:, own]) / denominator
    outcomes = terms.excess(value)[:, own] / denominator
    influence, weighted = row_sum(chances * outcomes), chances.T * shares
    if ratios is not None:  # each row also moves the figure through the estimated priors
        pull = row_sum(weighted * (outcomes.T - influence))
        influence = influence + chances @ np.linalg.lstsq(weighted @ chances, pull, rcond=1e-9)[0]
    by_class = row_sum(weighted * np.square(influence - outcomes.T))
    reliance = 1 / population.effective_size + (1 if ratios is None else ratios) / labels
    variance = (by_class * reliance).sum() + population.subsampling_variance(influence)

    least, most = terms.bounds
    rate = float(np.clip((value - least) / max(most - least, 1e-12), 1e-9, 1 - 1e-9))
    trials = max(rate * (1 - rate) * (most - least) ** 2 / max(variance, 1e-18), 1e-3)
    _, low, high = binomial_interval(rate * trials, trials)
    return Interval(value, least + low * (most - least), least + high * (most - least))
