"""The online controller of a promise's threshold (adaptive conformal inference)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...core.numerics import Array
from ...core.statistics.intervals import rate_exceeds
from .evidence import Calibrated
from .risk_control import Ranked

# These count failures, so that they suit any limit.
MOST_DEBT = 300
"""At this debt a promise about every row aims at no failure at all."""
_MOST_BURST = 25
_SLOW_DEBT = 60  # lowers the aim of a promise about chosen rows by a factor of e
_OWN_EVIDENCE = 100  # is worth as much as what the fit knew of the promise

_FORGIVEN_AFTER = 10_000  # labels, by half
_MOST_RELIEF = 1.25
_LEAST_AFTER_BURST = 0.25  # so that one bad batch does not fill every set of a large one
_BROKEN_BELOW = 0.002


@dataclass(frozen=True)
class ControllerState:
    """How a promise has fared on the rows as they were served.

    A rule cannot foresee a shift, but it can pay back what one cost, by aiming under its limit
    while it is in debt (Gibbs and Candès 2021; Angelopoulos, Candès and Tibshirani 2023).

    >>> ControllerState().after(failures=50, at_risk=250, limit=0.1).debt
    25.0
    """

    at_risk: float = 0
    failures: float = 0
    debt: float = 0
    """Failures beyond the limit. Credit is capped, so a good year cannot excuse a bad month."""
    burst: float = 0
    """The recent part of that debt, which is paid back faster."""
    streak: tuple[float, float] = (0, 0)
    """The failures and the rows at risk since it was last within its limit."""
    pace: float = 1
    """How much more gently to steer, because batches are large or their labels late."""
    is_broken: bool = False
    """Whether luck cannot explain the latest batch, or the streak that it ended."""

    def after(self, failures: float, at_risk: float, limit: float, lag: int = 0) -> Self:
        """Enter a batch. Some `lag` further batches were served before its labels came."""
        allowed = limit * at_risk
        earlier = self.pace * 0.5 ** (allowed / _most_debt(self.pace))
        excess, pace = failures - allowed, max(allowed * (1 + lag) / _MOST_BURST, earlier, 1)
        most_credit = (_MOST_RELIEF - 1) * _most_debt(pace)
        fading = 0.5 ** (allowed / (2 * _MOST_BURST * pace))
        streak = self.streak[0] + failures, self.streak[1] + at_risk
        luck = min(rate_exceeds(failures, at_risk, limit), rate_exceeds(*streak, limit))
        is_broken = bool(luck < _BROKEN_BELOW)
        return type(self)(
            at_risk=self.at_risk + at_risk,
            failures=self.failures + failures,
            debt=max(self.debt + excess, -most_credit),
            burst=max(fading * self.burst + excess, 0),
            streak=(0, 0) if is_broken or streak[0] <= limit * streak[1] else streak,
            pace=pace,
            is_broken=is_broken,
        )

    def forgiven(self, labels: int) -> Self:
        """For a rule that chooses its rows, and so might choose too few ever to pay its debt."""
        return replace(self, debt=min(self.debt, self.debt * 0.5 ** (labels / _FORGIVEN_AFTER)))

    @property
    def room(self) -> float:
        """From 1 with no debt, to 0 at the most."""
        return min(max(1 - self.debt / _most_debt(self.pace), 0), 1)

    def aim(self, chooses_rows: bool, least: float = 0) -> float:
        """The share of its limit that the rule should now aim at.

        A rule that chooses its rows has to keep some to pay its debt with. So it aims at
        `least` or more, and stops only for as long as it is broken.
        """
        if not chooses_rows:
            gentlest = _LEAST_AFTER_BURST * (1 - 1 / self.pace)
            haste = max(1 - self.burst / (_MOST_BURST * self.pace), gentlest)
            return haste * max(1 - self.debt / _most_debt(self.pace), 0)
        if self.is_broken:
            return 0
        aim = math.exp(-self.debt / max(_SLOW_DEBT, _MOST_BURST * self.pace))
        return min(max(aim, least), _MOST_RELIEF)

    def trust_in_fit(self, limit: float) -> float:
        """From 1 down to 0, as its own labels come to outweigh those of the fit."""
        return _OWN_EVIDENCE / (_OWN_EVIDENCE + limit * self.at_risk)


def _most_debt(pace: float) -> float:
    return max(MOST_DEBT, 4 * _MOST_BURST * pace)


@dataclass(frozen=True)
class UpdateInputs:
    """Thresholds go where today's probabilities expect the aim to be met, on today's rows.

    A quantile of past scores would not do, since the probabilities move under it.
    """

    recent: Calibrated
    """The latest rows, with or without labels, under the corrected probabilities."""
    weights: Array
    accounts: Mapping[str, ControllerState]
    expected_rates: Mapping[str, float]
    """What the probabilities expected of each certified threshold, at the fit."""
    record: Ranked
    """The confidence that each of the latest labelled rows was served with, and if it was wrong."""
    new_labels: int


def threshold_missing(scores: Array, mass: Array, share: float) -> float:
    """The lowest score above which lies at most this share of the mass.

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
