"""The online controller of a promise's threshold (adaptive conformal inference)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ...core.numerics import Array
from ...core.statistics.intervals import binomial_tail
from . import significance
from .evidence import Calibrated
from .risk_control import Ranked

# These four are counts of failures, so that they suit any limit.
MAX_EXCESS = 300
"""With this many excess errors, a promise about every row targets no failure at all."""
_MAX_RECENT_EXCESS = 25
_EXCESS_SCALE = 60  # lowers the target of a promise about chosen rows by a factor of e
_FIT_EVIDENCE = 100  # allowed failures, at which new labels weigh as much as those of the fit

_EXCESS_HALF_LIFE = 10_000  # in labels, for a rule that chooses its rows
_MAX_FACTOR = 1.25  # by which the target may rise when errors are under the limit
_MIN_RECENT_FACTOR = 0.25  # so that one bad batch does not fill every set of a large one


@dataclass(frozen=True)
class ControllerState:
    """A promise's running totals on the rows as they were served.

    A rule cannot foresee a shift, but it can make up for the errors that one caused, by targeting
    a rate under its limit while the cumulative excess is positive (Gibbs and Candès 2021;
    Angelopoulos, Candès and Tibshirani 2023).

    >>> ControllerState().after(failures=50, at_risk=250, limit=0.1).excess_errors
    25.0
    """

    at_risk: float = 0
    failures: float = 0
    excess_errors: float = field(default=0, metadata={"stored_as": "debt"})
    """Cumulative failures beyond the limit. It has a negative floor, so that a good year cannot
    offset a bad month."""
    recent_excess: float = field(default=0, metadata={"stored_as": "burst"})
    """The recent part of that excess, which is corrected faster."""
    streak: tuple[float, float] = (0, 0)
    """The failures and the rows at risk since it was last within its limit."""
    damping: float = field(default=1, metadata={"stored_as": "pace"})
    """What the step size is divided by, because batches are large or their labels late."""
    is_broken: bool = False
    """Whether the latest batch, or the streak that it ended, significantly exceeded the limit."""

    def after(self, failures: float, at_risk: float, limit: float, lag: int = 0) -> Self:
        """The state after a batch. `lag` further batches were served before its labels came."""
        allowed = limit * at_risk
        excess = failures - allowed
        decayed = self.damping * 0.5 ** (allowed / _max_excess(self.damping))
        damping = max(allowed * (1 + lag) / _MAX_RECENT_EXCESS, decayed, 1)
        floor = -(_MAX_FACTOR - 1) * _max_excess(damping)
        fading = 0.5 ** (allowed / (2 * _MAX_RECENT_EXCESS * damping))
        streak = self.streak[0] + failures, self.streak[1] + at_risk
        p_value = min(binomial_tail(failures, at_risk, limit), binomial_tail(*streak, limit))
        is_broken = significance.rejects(p_value, significance.CONTROLLER)
        return type(self)(
            at_risk=self.at_risk + at_risk,
            failures=self.failures + failures,
            excess_errors=max(self.excess_errors + excess, floor),
            recent_excess=max(fading * self.recent_excess + excess, 0),
            streak=(0, 0) if is_broken or streak[0] <= limit * streak[1] else streak,
            damping=damping,
            is_broken=is_broken,
        )

    def decayed(self, labels: int) -> Self:
        """Let a positive excess decay, for a rule that may choose too few rows to offset it."""
        decayed = self.excess_errors * 0.5 ** (labels / _EXCESS_HALF_LIFE)
        return replace(self, excess_errors=min(self.excess_errors, decayed))

    @property
    def headroom(self) -> float:
        """From 1 with no excess errors, to 0 at their maximum."""
        return min(self._cumulative_factor, 1)

    def target_factor(self, chooses_rows: bool, least: float = 0) -> float:
        """The share of its limit that the rule should target next.

        A rule that chooses its rows needs to keep some in order to offset its excess. So its
        factor is `least` or more, and is 0 only for as long as the promise is broken.
        """
        if not chooses_rows:
            floor = _MIN_RECENT_FACTOR * (1 - 1 / self.damping)
            recent = max(1 - self.recent_excess / (_MAX_RECENT_EXCESS * self.damping), floor)
            return recent * self._cumulative_factor
        if self.is_broken:
            return 0
        scale = max(_EXCESS_SCALE, _MAX_RECENT_EXCESS * self.damping)
        return min(max(math.exp(-self.excess_errors / scale), least), _MAX_FACTOR)

    def weight_of_fit(self, limit: float) -> float:
        """From 1 down to 0, as new labels come to outweigh those of the fit."""
        return _FIT_EVIDENCE / (_FIT_EVIDENCE + limit * self.at_risk)

    @property
    def _cumulative_factor(self) -> float:
        return max(1 - self.excess_errors / _max_excess(self.damping), 0)


def _max_excess(damping: float) -> float:
    return max(MAX_EXCESS, 4 * _MAX_RECENT_EXCESS * damping)


@dataclass(frozen=True)
class UpdateInputs:
    """What a rule needs to move its thresholds.

    A threshold is placed where the current probabilities predict that the target is met on recent
    rows. A quantile of past scores would not do, since each update changes the probabilities.
    """

    recent: Calibrated
    """The latest rows, with or without labels, under the corrected probabilities."""
    weights: Array
    states: Mapping[str, ControllerState]
    """By each promise's `title`."""
    expected_rates: Mapping[str, float]
    """The failure rate that the probabilities predicted at each certified threshold, at the fit."""
    record: Ranked
    """The confidence that each of the latest labelled rows was served with, and if it was wrong."""
    new_labels: int


def threshold_missing(scores: Array, mass: Array, share: float) -> float:
    """The lowest score above which lies at most this share of the probability mass.

    >>> threshold_missing(np.array([1.0, 2.0, 3.0]), np.array([0.6, 0.3, 0.1]), 0.15)
    2.0
    """
    if share <= 0 or not mass.sum():
        return np.inf
    order = np.argsort(scores)
    running = np.cumsum(mass[order])
    return float(scores[order[np.searchsorted(running, (1 - min(share, 1)) * running[-1])]])


def threshold_taking(scores: Array, risks: Array, weights: Array, rate: float) -> float:
    """The lowest score from which the rows' mean risk is at most `rate`. Ties go together.

    >>> threshold_taking(np.array([3.0, 2.0, 1.0]), np.array([0.0, 0.2, 0.4]), np.ones(3), 0.1)
    2.0
    """
    levels, which = np.unique(-scores, return_inverse=True)
    surplus = np.cumsum(np.bincount(which, weights * (risks - rate)))
    within = np.flatnonzero(surplus <= 0) if rate > 0 else np.empty(0, int)
    return float(-levels[within[-1]]) if len(within) else np.inf
