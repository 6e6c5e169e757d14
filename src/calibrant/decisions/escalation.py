"""The confidence above which predictions may be accepted without a person."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..core.arrays import as_probabilities
from ..core.errors import caution
from ..core.estimator import FRACTION, Estimator, setting, whole
from ..core.named_scores import column_names, label_positions
from ..core.numerics import Array, row_max
from ..metrics.intervals import upper_bound

Record = tuple[Array, Array]
"""Each row's confidence, and whether it was wrong."""

_PLANNING_SHARE = 0.25
_CANDIDATES = 100
_MARGIN = 1e-6  # keeps a threshold clear of tied confidences, which rounding may move


@dataclass(eq=False, kw_only=True)
class Escalation(Estimator):
    """With probability `confidence`, at most `max_error` of the accepted rows are wrong.

    Thresholds are tested from high to low with exact binomial bounds, stopping at the first that
    fails (Angelopoulos et al. 2021, "Learn then Test"). Other rows plan that sequence, so that it
    starts where it is most likely to pass.

    If no threshold passes, `threshold_` is infinite, nothing is accepted, and `best_error_` is
    the lowest target that these rows would have met.

    Args:
        max_error: The largest share of errors to allow among accepted rows.
        confidence: How sure it must be that `max_error` holds.
        seed: Seeds the choice of the rows that plan.

    Example:
        >>> from calibrant import Escalation
        >>> rule = Escalation(max_error=0.05).fit([0.99] * 400 + [0.6] * 100, [1] * 450 + [0] * 50)
        >>> rule.accept([0.99, 0.6])
        array([ True, False])
    """

    name = "escalation"

    max_error: float = setting(0.02, FRACTION, "The most errors to allow among accepted rows.")
    confidence: float = setting(0.9, FRACTION, "How sure it must be that `max_error` holds.")
    seed: int = setting(0, whole(0))

    def fit(self, probabilities: Any, labels: Any) -> Self:
        """Plan on a random quarter of the rows, and test on the rest.

        Args:
            probabilities: Shape (n, K), or (n,) for class 1 of two. The calibrator must not have
                learned from these rows.
            labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame
                whose columns are named after the classes.
        """
        matrix = as_probabilities(probabilities)
        truth, _ = label_positions(labels, column_names(probabilities), matrix.shape)
        top, wrong = row_max(matrix), matrix.argmax(axis=1) != truth
        order = np.random.default_rng(self.check_settings().seed).permutation(len(top))
        planning, testing = np.split(order, [int(_PLANNING_SHARE * len(top))])
        return self.certify((top[planning], wrong[planning]), (top[testing], wrong[testing]))

    def certify(self, planning: Record, testing: Record) -> Self:
        """Plan a sequence of thresholds on some rows, and test it on others.

        Args:
            planning: Two arrays: each row's confidence, and whether it was wrong.
            testing: The same for other rows, on which the guarantee rests.
        """
        self.threshold_, self.accepted_share_ = self._lowest(self.max_error, planning, testing)
        self.best_error_, self.best_share_ = float(self.max_error), self.accepted_share_
        while not self.best_share_ and self.best_error_ < 1:
            self.best_error_ = min(float(f"{1.1 * self.best_error_:.2g}"), 1.0)
            _, self.best_share_ = self._lowest(self.best_error_, planning, testing)
        if not self.reachable:
            caution(self.explain())
        return self

    def _lowest(self, target: float, planning: Record, testing: Record) -> tuple[float, float]:
        """The last threshold to pass before one fails, and the share of rows that it accepts."""
        sequence = self._plan(target, planning, len(testing[0]))
        accepted, errors = _tally(sequence, *testing)
        passed = np.cumprod(upper_bound(errors, accepted, 1 - self.confidence) <= target).sum()
        if not passed:
            return math.inf, 0.0
        return float(sequence[passed - 1]), float(accepted[passed - 1] / len(testing[0]))

    def _plan(self, target: float, planning: Record, testing_rows: int) -> Array:
        top, wrong = planning
        if not len(top):
            return np.zeros(1)
        levels = np.arange(1, _CANDIDATES) / _CANDIDATES
        quantiles = np.quantile(top.astype(np.float64), levels, method="lower")
        thresholds = np.unique(np.append(quantiles - _MARGIN, 0))[::-1]
        accepted, errors = _tally(thresholds, top, wrong)
        # Half an error is added, since a short run without any says little.
        rates, expected = (errors + 0.5) / (accepted + 1), accepted * testing_rows / len(top)
        spread = np.sqrt(1 / accepted + 1 / expected)
        bounds = upper_bound(rates * expected, expected, 1 - self.confidence)
        return thresholds[np.argmax((target - bounds) / spread) :]

    @property
    def reachable(self) -> bool:
        """Whether any threshold met the target."""
        self.check_fitted()
        return math.isfinite(self.threshold_)

    def accept(self, probabilities: Any) -> Array:
        """Which rows may be accepted, as (n,) booleans.

        Args:
            probabilities: Shape (n, K), or (n,) for class 1 of two.
        """
        return self.clears(row_max(as_probabilities(probabilities)))

    def clears(self, confidence: Array) -> Array:
        """Which confidences reach the threshold.

        Args:
            confidence: An array of each row's largest probability, (n,).
        """
        self.check_fitted()
        return confidence.astype(np.float64) >= self.threshold_

    def explain(self) -> str:
        """The outcome in plain words."""
        target = (
            f"at most {100 * self.max_error:g}% errors among accepted rows, "
            f"with {100 * self.confidence:g}% confidence"
        )
        if self.reachable:
            return (
                f"Accepting a confidence of {self.threshold_:.4f} or more gives {target}. "
                f"That accepts {self.accepted_share_:.0%} of rows."
            )
        return (
            f"The target of {target}, is out of reach, so no row is accepted. The best that these "
            f"rows support is {self.best_error_:.1%} errors, accepting {self.best_share_:.0%} of "
            "rows. Raise max_error, or give more rows."
        )


def _tally(thresholds: Array, top: Array, wrong: Array) -> tuple[Array, Array]:
    """How many rows each threshold accepts, and how many of those are wrong."""
    accepted = len(top) - np.searchsorted(np.sort(top), thresholds)
    return accepted, wrong.sum() - np.searchsorted(np.sort(top[wrong]), thresholds)
