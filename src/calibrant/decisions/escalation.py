"""The confidence above which predictions may be accepted without a person."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..arrays import as_labels, as_probabilities
from ..errors import caution
from ..estimator import FRACTION, Estimator, setting, whole
from ..metrics.intervals import upper_bound
from ..numerics import Array, row_max

_PLANNING_SHARE = 0.25
_CANDIDATES = 100
_MARGIN = 1e-9  # keeps a threshold clear of tied confidences, which rounding may move


@dataclass(eq=False, kw_only=True)
class Escalation(Estimator):
    """With probability `confidence`, at most `max_error` of the accepted rows are wrong.

    Thresholds are tested from high to low with exact binomial bounds, stopping at the first that
    fails (Angelopoulos et al. 2021, "Learn then Test"). Other rows plan that sequence, so that it
    starts where it is most likely to pass.

    If no threshold passes, `threshold_` is infinite, nothing is accepted, and `best_error_` is
    the target that these rows could have met.

    >>> rule = Escalation(max_error=0.05).fit([0.99] * 400 + [0.6] * 100, [1] * 450 + [0] * 50)
    >>> rule.accept([0.99, 0.6])
    array([ True, False])
    """

    name = "escalation"

    max_error: float = setting(0.02, FRACTION)
    confidence: float = setting(0.9, FRACTION)
    seed: int = setting(0, whole(0))

    def fit(self, probabilities: Any, labels: Any) -> Self:
        """Plan on a random quarter of the rows, and test on the rest."""
        matrix = as_probabilities(probabilities)
        top, wrong = row_max(matrix), matrix.argmax(axis=1) != as_labels(labels, *matrix.shape)
        order = np.random.default_rng(self.check_settings().seed).permutation(len(top))
        planning, testing = np.split(order, [int(_PLANNING_SHARE * len(top))])
        sequence = self.plan(top[planning], wrong[planning], len(testing))
        return self.certify(sequence, top[testing], wrong[testing])

    def plan(self, top: Array, wrong: Array, testing_rows: int) -> Array:
        """The falling thresholds to test, chosen on rows that `certify` will not see."""
        if not len(top):
            return np.zeros(1)
        levels = np.arange(1, _CANDIDATES) / _CANDIDATES
        quantiles = np.quantile(top.astype(np.float64), levels, method="lower")
        thresholds = np.unique(np.append(quantiles - _MARGIN, 0))[::-1]
        accepted, errors = _tally(thresholds, top, wrong)
        # Half an error is added, since a short run without any says little.
        rates, expected = (errors + 0.5) / (accepted + 1), accepted * testing_rows / len(top)
        spread = np.sqrt(self.max_error * (1 / accepted + 1 / expected))
        bounds = upper_bound(rates * expected, expected, 1 - self.confidence)
        return thresholds[np.argmax((self.max_error - bounds) / spread) :]

    def certify(self, sequence: Array, top: Array, wrong: Array) -> Self:
        """Test the thresholds in order, and keep the last before one fails."""
        accepted, errors = _tally(sequence, top, wrong)
        bounds = upper_bound(errors, accepted, 1 - self.confidence)
        passed = int(np.cumprod(bounds <= self.max_error).sum())
        self.threshold_ = float(sequence[passed - 1]) if passed else math.inf
        self.accepted_share_ = float(accepted[passed - 1] / len(top)) if passed else 0.0
        self.best_error_, self.best_share_ = float(bounds[0]), float(accepted[0] / len(top))
        if not passed:
            caution(self.explain())
        return self

    @property
    def reachable(self) -> bool:
        """Whether any threshold met the target."""
        self.check_fitted()
        return math.isfinite(self.threshold_)

    def accept(self, probabilities: Any) -> Array:
        """Which rows may be accepted."""
        self.check_fitted()
        return row_max(as_probabilities(probabilities)).astype(np.float64) >= self.threshold_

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
