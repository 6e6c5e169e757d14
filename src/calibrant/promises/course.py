"""What a rule is steered by, between one fit and the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..core.numerics import Array
from ..decisions.sequences import Ranked
from .accounts import Account
from .evidence import Calibrated

if TYPE_CHECKING:
    from .base import Promise

_FARTHEST_FROM_LIMIT = 2


@dataclass(frozen=True)
class Course:
    """Thresholds go where today's probabilities expect the aim to be met, on today's rows.

    A quantile of past scores would not do, since the probabilities move under it.
    """

    recent: Calibrated
    """The latest rows, with or without labels, under the corrected probabilities."""
    weights: Array
    accounts: Mapping[str, Account]
    expected_rates: Mapping[str, float]
    """What the probabilities expected of each certified threshold, at the fit."""
    record: Ranked
    """The confidence that each of the latest labelled rows was served with, and if it was wrong."""
    new_labels: int

    def account(self, promise: "Promise") -> Account:
        """The promise's account, which is blank at first."""
        return self.accounts.get(promise.title, Account())

    def target(self, promise: "Promise") -> float:
        """The rate of failure that the probabilities should expect of the new threshold.

        It starts from what they expected of the certified one, so with no shift little moves.
        """
        account, usual = self.account(promise), promise.margin * promise.limit
        fitted = self.expected_rates.get(promise.title, usual)
        fitted = np.clip(fitted, usual / _FARTHEST_FROM_LIMIT, usual * _FARTHEST_FROM_LIMIT)
        rate = usual + account.trust_in_fit(promise.limit) * (fitted - usual)
        return float(rate * account.aim(promise.chooses_rows, promise.least_aim))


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
