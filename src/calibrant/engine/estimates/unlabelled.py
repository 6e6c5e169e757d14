"""Estimates without labels, from calibrated probabilities (confidence-based estimation).

They hold while P(label | scores) is unchanged, or under label shift, which is corrected for. Only
labels can show that. So they are unreliable once the scores change in any other way, and withheld
if that trips the guard. Their intervals allow for the finite labels that the bundle had.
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


def estimate_from(bundle: Bundle, batches: Iterable[Rows], seed: int = 0) -> Estimate:
    """The figures that the probabilities imply, unless there is a reason to doubt those."""
    population = Population.of(bundle, batches, seed)
    if (baseline := bundle.baseline) is None:
        return population.estimate(False, _OLD_BUNDLE, {})
    if bundle.schema.label_bias or population.trips_guard:
        doubt = _BIASED_FIT if bundle.schema.label_bias else _DRIFT
        return population.estimate(False, f"{doubt} {_REMEDY}", {})
    chances, ratios = population.calibrated.probabilities, _prior_ratios(population, baseline)
    reason = _ASSUMPTION if ratios is None else _LABEL_SHIFT
    if not (reliable := not population.has_drifted and _is_explained(population, baseline, ratios)):
        ratios, reason = None, f"{_UNEXPLAINED} {_REMEDY}"
    if not baseline.is_calibrated_:
        reliable, reason = False, f"{_MISCALIBRATED} {_REMEDY}"
    if ratios is not None:
        chances = chances * ratios / (chances @ ratios)[:, None]
    figures = {
        name: interval
        for name, terms in figures_of(bundle, population.capped(population.calibrated))
        if (interval := _interval(population, chances, terms, ratios, baseline.labels_))
    }
    return population.estimate(reliable, reason, figures)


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


def _is_explained(population: Population, baseline: Baseline, ratios: Array | None) -> bool:
    """Whether confidence is spread as usual, given any label shift (a Kolmogorov-Smirnov test)."""
    ratios = np.ones(len(baseline.class_shares)) if ratios is None else ratios
    bins = baseline.edges_.searchsorted(row_max(population.calibrated.probabilities))
    found = np.bincount(bins, population.shares, len(baseline.masses_))
    distance = np.abs(np.cumsum(found - baseline.masses_ @ ratios)).max()
    variance = 1 / population.effective_size + baseline.class_shares @ ratios**2 / baseline.labels_
    return bool(distance < _LEAST_DISTANCE or 2 * np.exp(-2 * distance**2 / variance) >= LEVEL)


def _interval(
    population: Population, chances: Array, terms: Terms, ratios: Array | None, labels: float
) -> Interval | None:
    """By the delta method, on the scale of a binomial rate so that small rates are covered."""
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
