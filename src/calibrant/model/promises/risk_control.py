"""Risk control: the lowest threshold above which few enough rows fail, by exact tests.

Thresholds are tested from high to low, stopping at the first that fails. Such fixed-sequence
testing needs no correction for their number, so long as the labels that test them did not choose
them (Angelopoulos et al. 2021, "Learn then Test").
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from ...core.numerics import Array
from ...core.statistics.intervals import upper_bound
from ...core.statistics.sampling import Sampling

_PLANNED_THRESHOLDS = 100
_MAX_THRESHOLDS = 400
MARGIN = 1e-6  # keeps a threshold clear of tied scores, which rounding may move
_LATEST_START = 3  # the most failures that the first test may allow
_SIMULATIONS = 1000
_FEW = 10  # labels are few below this many times what a target needs with no failure


@dataclass(frozen=True)
class Ranked:
    """Rows with a score each, and whether each would be a failure if it were let through."""

    scores: Array
    failed: Array
    sampling: Sampling = field(default_factory=Sampling)
    predicted_failure: Array | None = None
    """Each row's probability of failure, if the scores were fitted on these same labels."""

    def __getitem__(self, rows: Array) -> "Ranked":
        predicted = None if self.predicted_failure is None else self.predicted_failure[rows]
        return Ranked(self.scores[rows], self.failed[rows], self.sampling[rows], predicted)

    def tally(self, thresholds: Array) -> tuple[Array, Array, Array]:
        """At each threshold: the events and trials above it, and the share of rows there."""
        if self.sampling.is_simple and len(self.scores):
            trials = len(self.scores) - np.searchsorted(np.sort(self.scores), thresholds)
            failed_below = np.searchsorted(np.sort(self.scores[self.failed]), thresholds)
            events = self.failed.sum() - failed_below
            return events, trials, trials / len(self.scores)
        everyone = np.ones(len(self.scores), bool)
        tallies = [
            (*self.sampling.counts(above, self.failed, everyone), self.sampling.mean(above))
            for above in (self.scores >= threshold for threshold in thresholds)
        ]
        events, trials, shares = np.array(tallies).T
        return events, trials, shares

    def predicted_rates(self, thresholds: Array) -> Array:
        """At each threshold, the mean `predicted_failure` above it, or 0 if there is none."""
        if (predicted := self.predicted_failure) is None:
            return np.zeros(len(thresholds))
        above = (self.scores >= threshold for threshold in thresholds)
        mean = self.sampling.mean
        return np.array([mean(predicted * rows) / max(mean(rows), 1e-12) for rows in above])


class Passed(NamedTuple):
    """A threshold, and the share of the rows that reach it. None does if it is infinite."""

    threshold: float
    share: float


@dataclass(frozen=True)
class FixedSequence:
    """Thresholds from high to low, with what the testing rows show at each."""

    thresholds: Array
    events: Array
    trials: Array
    shares: Array
    risk: float
    """The allowed probability of passing a threshold that misses its target."""

    def lowest(self, target: float) -> Passed:
        """The last threshold to pass before one fails."""
        tested = self.steps(target)
        bounds = upper_bound(self.events[tested], self.trials[tested], self.risk)
        if not (passed := np.cumprod(bounds <= target).sum()):
            return Passed(math.inf, 0.0)
        last = tested[passed - 1]
        return Passed(float(self.thresholds[last]), float(self.shares[last]))

    def steps(self, target: float) -> Array:
        """Which thresholds to test, in order, chosen without the testing rows' labels."""
        raise NotImplementedError

    def growth_needed(self, target: float) -> float | None:
        """About how many times more rows it would take for a threshold to pass, if any would."""
        rates = (self.events + 0.5 * (self.events > 0)) / np.maximum(self.trials, 1e-9)
        promising = (rates < 0.9 * target) & (self.trials >= min(10, self.trials.max()))
        if not promising.any() or not self.trials.any():
            return None
        growth = 1.25 * 1.15 ** np.arange(60)[:, None]
        trials = growth * self.trials[promising]
        # A sample with no failure does not show a rate of zero, so expect some as it grows.
        events = trials * np.maximum(rates[promising], target / 4)
        enough = (upper_bound(events, trials, self.risk) <= target).any(axis=1)
        return float(growth[enough.argmax(), 0]) if enough.any() else None


@dataclass(frozen=True)
class Planned(FixedSequence):
    """Other rows choose the thresholds, and start where a test is most likely to pass."""

    planned_rates: Array
    planned_trials: Array
    expected_trials: Array

    @classmethod
    def of(cls, planning: Ranked, testing: Ranked, risk: float, floor: float = -math.inf) -> Self:
        """`floor` is the lowest threshold, which every score reaches."""
        thresholds = np.array([floor])
        if len(planning.scores):
            scores = planning.scores
            levels = np.arange(1, _PLANNED_THRESHOLDS) / _PLANNED_THRESHOLDS
            quantiles = np.quantile(scores.astype(np.float64), levels, method="lower")
            if planning.failed.mean() > 0.5:  # the few that pass are all in the top percents
                successes = scores[~planning.failed] if not planning.failed.all() else scores
                quantiles = np.quantile(successes.astype(np.float64), levels, method="lower")
            thresholds = np.unique(np.append(quantiles - MARGIN, floor))[::-1]
        events, trials, _ = planning.tally(thresholds)
        sizes = [rows.sampling.size(len(rows.scores)) for rows in (planning, testing)]
        # Half a failure is added, since a small sample without any says little.
        rates, expected = (events + 0.5) / (trials + 1), trials * sizes[1] / (sizes[0] or 1)
        rates = np.maximum(rates, planning.predicted_rates(thresholds))
        return cls(thresholds, *testing.tally(thresholds), risk, rates, trials, expected)

    def steps(self, target: float) -> Array:
        expected = np.maximum(self.expected_trials, 1e-9)
        spread = np.sqrt(1 / np.maximum(self.planned_trials, 1e-9) + 1 / expected)
        room = (target - upper_bound(self.planned_rates * expected, expected, self.risk)) / spread
        return np.arange(np.argmax(np.where(self.planned_trials > 0, room, -np.inf)), len(room))


@dataclass(frozen=True)
class Unplanned(FixedSequence):
    """The scores alone choose the thresholds, so every label can test them.

    A test between two that allow the same number of failures could only stop the sequence early,
    so there is one for each number. The first allows one failure, or up to three where the model
    is so confident that the order of its highest scores carries no information.
    """

    effective_trials: Array
    """The effective sample size above each threshold, whatever the labels."""
    model_rates: Array
    """The failure rate there that the model's own probabilities predict."""
    first_share: float
    is_calibrated: bool = False
    """Whether those rates can be believed, so that they choose where to start."""

    @classmethod
    def of(cls, rows: Ranked, risk: float, first_share: float = 0.0) -> Self:
        """The scores are log-odds of success. No test is on under `first_share` of the rows."""
        levels = np.unique(rows.scores)[::-1]
        spacings = (space(1, len(levels), _MAX_THRESHOLDS) for space in (np.linspace, np.geomspace))
        places = np.unique(np.concatenate([*spacings]).round().astype(int))
        below = np.append(levels, -np.inf)[places]
        thresholds = np.minimum(below + MARGIN, (below + levels[places - 1]) / 2)
        _, sizes, shares = replace(rows, failed=np.zeros(len(rows.scores), bool)).tally(thresholds)
        failure = np.exp(-np.logaddexp(0, rows.scores))
        mass = np.array([rows.sampling.mean(failure * (rows.scores >= one)) for one in thresholds])
        rates = mass / np.maximum(shares, 1e-12)
        return cls(thresholds, *rows.tally(thresholds), risk, sizes, rates, first_share)

    def steps(self, target: float) -> Array:
        from scipy.special import bdtrik

        trials = np.maximum(self.effective_trials, 1)
        allowed = np.floor(np.nan_to_num(bdtrik(self.risk, trials, target)))
        allowed[upper_bound(allowed, trials, self.risk) > target] -= 1
        if self.is_calibrated:
            return self._from_best_start(np.flatnonzero(np.diff(allowed, prepend=-1) > 0), allowed)
        is_confident = (self.model_rates < target / 20) & (self.shares <= 0.5)
        first = np.clip(allowed[is_confident].max(initial=1), 1, _LATEST_START)
        is_step = (np.diff(allowed, prepend=-1) > 0) & (allowed >= first)
        is_step[-1] = True
        return np.flatnonzero(is_step & (self.shares >= min(self.first_share, self.shares[-1])))

    def _from_best_start(self, steps: Array, allowed: Array) -> Array:
        """The start that takes most rows on average, if failures come at the predicted rates."""
        steps = np.union1d(steps, [len(allowed) - 1])
        expected = np.diff((self.model_rates * self.effective_trials)[steps], prepend=0).clip(0)
        failures = np.random.default_rng(0).poisson(expected, (_SIMULATIONS, len(steps)))
        passes, taken, means = failures.cumsum(axis=1) <= allowed[steps], np.zeros(_SIMULATIONS), []
        for passed, share in zip(passes.T[::-1], self.shares[steps][::-1], strict=True):
            means.append((taken := passed * np.maximum(taken, share)).mean())
        return steps[np.argmax(means[::-1]) :]


def highest_for_recall(scores: Array, sampling: Sampling, target: float, risk: float) -> float:
    """The highest threshold with at most `target` of such scores below it, at confidence 1 - risk.

    It is an order statistic of the scores, and -inf if they are too few for even the lowest.
    """
    farthest = np.quantile(scores, min(3 * target, 1)) if len(scores) else -math.inf
    lowest = np.unique(scores)
    lowest = lowest[: np.searchsorted(lowest, farthest) + 1]
    passed = -math.inf
    for score in lowest[:: max(len(lowest) // _MAX_THRESHOLDS, 1)]:
        missed, trials = sampling.counts(np.ones(len(scores), bool), scores < score)
        if upper_bound(np.asarray(missed), np.asarray(trials), risk) > target:
            break
        passed = float(score) - MARGIN
    return passed


def trials_needed(target: float, confidence: float) -> int:
    """The fewest trials that certify a failure rate, if none of them fails.

    >>> trials_needed(0.05, confidence=0.9)
    45
    """
    return math.ceil(math.log(1 - confidence) / math.log(1 - target))


def are_few(trials: float, target: float, confidence: float) -> bool:
    """Whether labels are so few that testing on all of them beats fitting a ranking on some."""
    return trials < _FEW * trials_needed(target, confidence)


def about(labels: float) -> str:
    """A number of labels, rounded up to two digits.

    >>> about(1234)
    'about 1,300 labels'
    """
    unit = 10 ** max(len(str(int(labels))) - 2, 0)
    return f"about {math.ceil(labels / unit) * unit:,} labels"


def advice_on_labels(remedy: str, labels: float | None) -> str:
    """What to do about a target that is out of reach, given the labels that it would take.

    >>> advice_on_labels("Raise max_error", 1234)
    'Raise max_error, or give about 1,300 labels in all.'
    """
    if labels:
        return f"{remedy}, or give {about(labels)} in all."
    return (
        f"{remedy}. Either no number of labels would be enough, or there are too few to estimate "
        "how many more are needed."
    )
