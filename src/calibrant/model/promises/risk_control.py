"""The lowest threshold above which few enough rows fail, by a fixed sequence of exact tests.

Thresholds are tested from high to low, stopping at the first that fails. That spends no confidence
on their number, so long as the labels that test them did not choose them (Angelopoulos et al.
2021, "Learn then Test").
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from ...core.numerics import Array
from ...core.statistics.intervals import upper_bound
from ...core.statistics.sampling import Sampling

_PLANNED_THRESHOLDS = 100
_MOST_THRESHOLDS = 400
_MARGIN = 1e-6  # keeps a threshold clear of tied scores, which rounding may move
_LATEST_START = 3  # failures that the first test may allow
_FEW = 10  # times the trials that a target needs with no failure


@dataclass(frozen=True)
class Ranked:
    """Rows with a score each, and whether each would be a failure if it were let through."""

    scores: Array
    failed: Array
    sampling: Sampling = field(default_factory=Sampling)
    doubt: Array | None = None
    """Each row's forecast chance of failure, where the scores have partly learned `failed`."""

    def __getitem__(self, rows: Array) -> "Ranked":
        doubt = None if self.doubt is None else self.doubt[rows]
        return Ranked(self.scores[rows], self.failed[rows], self.sampling[rows], doubt)

    def tally(self, thresholds: Array) -> tuple[Array, Array, Array]:
        """At each threshold: the events and trials above it, and the share of rows there."""
        if self.sampling.is_simple and len(self.scores):
            trials = len(self.scores) - np.searchsorted(np.sort(self.scores), thresholds)
            events = self.failed.sum() - np.searchsorted(
                np.sort(self.scores[self.failed]), thresholds
            )
            return events, trials, trials / len(self.scores)
        everyone = np.ones(len(self.scores), bool)
        tallies = [
            (*self.sampling.counts(above, self.failed, everyone), self.sampling.mean(above))
            for above in (self.scores >= threshold for threshold in thresholds)
        ]
        events, trials, shares = np.array(tallies).T
        return events, trials, shares

    def forecast_rates(self, thresholds: Array) -> Array:
        """At each threshold, the mean `doubt` above it, or 0 if there is none."""
        if self.doubt is None:
            return np.zeros(len(thresholds))
        above = (self.scores >= threshold for threshold in thresholds)
        mean = self.sampling.mean
        return np.array([mean(self.doubt * rows) / max(mean(rows), 1e-12) for rows in above])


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
    """The chance that is allowed of passing a threshold that misses its target."""

    def lowest(self, target: float) -> Passed:
        """The last threshold to pass before one fails."""
        tested = self.steps(target)
        bounds = upper_bound(self.events[tested], self.trials[tested], self.risk)
        if not (passed := np.cumprod(bounds <= target).sum()):
            return Passed(math.inf, 0.0)
        return Passed(
            float(self.thresholds[tested[passed - 1]]), float(self.shares[tested[passed - 1]])
        )

    def steps(self, target: float) -> Array:
        """Which thresholds to test, in order, chosen without the testing rows' labels."""
        raise NotImplementedError

    def growth_needed(self, target: float) -> float | None:
        """About how many times as many rows would pass some threshold, if any number would."""
        rates = (self.events + 0.5 * (self.events > 0)) / np.maximum(self.trials, 1e-9)
        hopeful = (rates < 0.9 * target) & (self.trials >= min(10, self.trials.max()))
        if not hopeful.any() or not self.trials.any():
            return None
        growth = 1.25 * 1.15 ** np.arange(60)[:, None]
        trials = growth * self.trials[hopeful]
        # A run with no failure may yet have had one, so expect some as it grows.
        events = trials * np.maximum(rates[hopeful], target / 4)
        enough = (upper_bound(events, trials, self.risk) <= target).any(axis=1)
        return float(growth[enough.argmax(), 0]) if enough.any() else None


@dataclass(frozen=True)
class Planned(FixedSequence):
    """Other rows choose the thresholds, and where among them a test is likeliest to pass."""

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
            thresholds = np.unique(np.append(quantiles - _MARGIN, floor))[::-1]
        events, trials, _ = planning.tally(thresholds)
        sizes = [rows.sampling.size(len(rows.scores)) for rows in (planning, testing)]
        # Half a failure is added, since a short run without any says little.
        rates, expected = (events + 0.5) / (trials + 1), trials * sizes[1] / (sizes[0] or 1)
        rates = np.maximum(rates, planning.forecast_rates(thresholds))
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
    is so sure that its highest scores rank nothing.
    """

    least_trials: Array
    """What the rows above each threshold are worth, whatever their labels."""
    claimed_rates: Array
    """The rate of failure there, by the model's own account."""
    first_share: float

    @classmethod
    def of(cls, rows: Ranked, risk: float, first_share: float = 0.0) -> Self:
        """The scores are log-odds of success. No test is on under `first_share` of the rows."""
        levels = np.unique(rows.scores)[::-1]
        spacings = (
            space(1, len(levels), _MOST_THRESHOLDS) for space in (np.linspace, np.geomspace)
        )
        places = np.unique(np.concatenate([*spacings]).round().astype(int))
        below = np.append(levels, -np.inf)[places]
        thresholds = np.minimum(below + _MARGIN, (below + levels[places - 1]) / 2)
        _, least, shares = replace(rows, failed=np.zeros(len(rows.scores), bool)).tally(thresholds)
        doubt = np.exp(-np.logaddexp(0, rows.scores))
        claimed = np.array([rows.sampling.mean(doubt * (rows.scores >= one)) for one in thresholds])
        rates = claimed / np.maximum(shares, 1e-12)
        return cls(thresholds, *rows.tally(thresholds), risk, least, rates, first_share)

    def steps(self, target: float) -> Array:
        from scipy.special import bdtrik

        trials = np.maximum(self.least_trials, 1)
        allowed = np.floor(np.nan_to_num(bdtrik(self.risk, trials, target)))
        allowed[upper_bound(allowed, trials, self.risk) > target] -= 1
        is_sure = (self.claimed_rates < target / 20) & (self.shares <= 0.5)
        first = np.clip(allowed[is_sure].max(initial=1), 1, _LATEST_START)
        is_step = (np.diff(allowed, prepend=-1) > 0) & (allowed >= first)
        is_step[-1] = True
        return np.flatnonzero(is_step & (self.shares >= min(self.first_share, self.shares[-1])))


def highest_for_recall(scores: Array, sampling: Sampling, target: float, risk: float) -> float:
    """The highest threshold that, but for this `risk`, at most `target` of such scores fall below.

    It is an order statistic of the scores, and -inf if they are too few for even the lowest.
    """
    farthest = np.quantile(scores, min(3 * target, 1)) if len(scores) else -math.inf
    lowest = np.unique(scores)
    lowest = lowest[: np.searchsorted(lowest, farthest) + 1]
    passed = -math.inf
    for score in lowest[:: max(len(lowest) // _MOST_THRESHOLDS, 1)]:
        missed, trials = sampling.counts(np.ones(len(scores), bool), scores < score)
        if upper_bound(np.asarray(missed), np.asarray(trials), risk) > target:
            break
        passed = float(score) - _MARGIN
    return passed


def trials_needed(target: float, confidence: float) -> int:
    """The fewest trials that certify a rate of failure, if none of them fails.

    >>> trials_needed(0.05, confidence=0.9)
    45
    """
    return math.ceil(math.log(1 - confidence) / math.log(1 - target))


def are_few(trials: float, target: float, confidence: float) -> bool:
    """Whether more labels are worth more here than a ranking that was fitted to some."""
    return trials < _FEW * trials_needed(target, confidence)


def about(labels: float) -> str:
    """A number of labels, rounded up to two digits.

    >>> about(1234)
    'about 1,300 labels'
    """
    unit = 10 ** max(len(str(int(labels))) - 2, 0)
    return f"about {math.ceil(labels / unit) * unit:,} labels"
