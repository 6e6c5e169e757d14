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
from .sequences import FixedSequence, Planned, Ranked, about

Record = tuple[Array, Array]
"""Each row's confidence, and whether it was wrong."""

_PLANNING_SHARE = 0.25
_OTHER_LIMITS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)


@dataclass(eq=False, kw_only=True)
class Escalation(Estimator):
    """With probability `confidence`, at most `max_error` of the accepted rows are wrong.

    Thresholds are tested from high to low with exact binomial bounds, stopping at the first that
    fails (Angelopoulos et al. 2021, "Learn then Test"). Other rows plan that sequence, so that it
    starts where it is most likely to pass.

    If no threshold passes, `threshold_` is infinite, nothing is accepted, and `best_error_` is
    the lowest target that these rows would have met. `labels_needed_` estimates how many labels
    the target would take, unless no number would do.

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
        sequence = Planned.of(Ranked(*planning), Ranked(*testing), 1 - self.confidence, floor=0)
        return self.adopt(sequence, len(planning[0]) + len(testing[0]))

    def adopt(
        self, sequence: FixedSequence, labels: float, on_model: FixedSequence | None = None
    ) -> Self:
        """Take the threshold that a sequence certifies, and those for some other limits.

        Args:
            sequence: The thresholds, with what the testing rows showed.
            labels: How many labels there were in all, to say how many a target would take.
            on_model: A sequence on the log-odds of the model's own confidence, for a bundle to use
                instead. `threshold_` and `accept` stay those of `sequence`, which are valid too.
        """
        self.threshold_ = sequence.lowest(self.max_error).threshold
        sequence = on_model or sequence
        threshold, self.accepted_share_ = sequence.lowest(self.max_error)
        self.model_threshold_ = threshold if on_model else None
        others = (limit for limit in _OTHER_LIMITS if limit != self.max_error)
        self.other_thresholds_ = {limit: sequence.lowest(limit).threshold for limit in others}
        self.best_error_, self.best_share_ = float(self.max_error), self.accepted_share_
        while not self.best_share_ and self.best_error_ < 1:
            self.best_error_ = min(float(f"{1.1 * self.best_error_:.2g}"), 1.0)
            self.best_share_ = sequence.lowest(min(self.best_error_, 1 - 1e-9)).share
        growth = None if self.reachable else sequence.growth_needed(self.max_error)
        self.labels_needed_ = growth and growth * labels
        if not self.reachable:
            caution(self.explain())
        return self

    def move(self, threshold: float, share: float) -> None:
        """Take a threshold that steering chose, in place of the certified one.

        Args:
            threshold: The least confidence to accept, which may be infinite.
            share: The share of recent rows that reach it.
        """
        self.reach_ = max(share, self.reach / 2)
        self.threshold_, self.accepted_share_ = threshold, share
        self.model_threshold_, self.labels_needed_, self.other_thresholds_ = None, None, {}
        self.best_error_, self.best_share_ = float(self.max_error) if share else 1.0, share

    @property
    def is_steered(self) -> bool:
        """Whether steering has moved the certified threshold."""
        return hasattr(self, "reach_")

    @property
    def reach(self) -> float:
        """The share of rows that it has lately been trusted with. A stop halves it."""
        return getattr(self, "reach_", self.accepted_share_)

    @property
    def reachable(self) -> bool:
        """Whether any threshold met the target."""
        self.check_fitted()
        own = getattr(self, "model_threshold_", None)
        return (self.threshold_ if own is None else own) < math.inf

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
        if self.is_steered:
            taken = f"{self._threshold_in_words()} or more" if self.reachable else "no row for now"
            return (
                f"Steering accepts {taken}, to hold errors to {100 * self.max_error:g}% over time."
            )
        if self.reachable:
            return f"Accepting {self._threshold_in_words()} or more gives {target}."
        remedy = "Raise max_error: these rows give no sign of how many more would do."
        if needed := getattr(self, "labels_needed_", None):
            remedy = f"Raise max_error, or give {about(needed)} in all."
        best = f" The best that these rows support is {self.best_error_:.1%} errors."
        return (
            f"The target of {target}, is out of reach, so no row is accepted."
            f"{best * (self.best_error_ < 1)} {remedy}"
        )

    def _threshold_in_words(self) -> str:
        if (own := getattr(self, "model_threshold_", None)) is None:
            return f"a confidence of {self.threshold_:.4f}"
        return f"an uncalibrated confidence of {np.exp(-np.logaddexp(0, -own)):.6g}"
