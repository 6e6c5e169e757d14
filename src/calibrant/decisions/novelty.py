"""Rows that are unlike those the bundle was fitted on."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..conformal.threshold import conformal_threshold, rows_needed
from ..core.arrays import as_logits
from ..core.errors import caution
from ..core.estimator import FRACTION, Estimator, setting
from ..core.numerics import Array, carries_energy, free_energy
from ..metrics.sampling import Sampling


@dataclass(eq=False, kw_only=True)
class Novelty(Estimator):
    """Flags a row when the conformal p-value of its free energy is at most `false_alarm_rate`.

    Energy as a sign of unfamiliar input is from Liu et al. 2020. Scores that carry no energy
    flag nothing, and `has_energy_` says so.

    Args:
        false_alarm_rate: The largest share of ordinary rows to flag. A rate of 0.01 needs 99 fit
            rows.

    Example:
        >>> import calibrant
        >>> logits, _ = calibrant.example_scores()
        >>> rule = calibrant.Novelty(false_alarm_rate=0.01).fit(logits)
        >>> rule.unfamiliar([[9.0, 0.0, 0.0], [-30.0, -30.0, -30.0]])
        array([False,  True])
    """

    name = "novelty"

    false_alarm_rate: float = setting(
        0.01, FRACTION, "The share of ordinary rows flagged as unfamiliar."
    )

    def fit(self, logits: Any, labels: Any = None, sampling: Sampling | None = None) -> Self:
        """Set the threshold from the model's raw logits on familiar rows. Labels are ignored.

        Args:
            logits: Shape (n, K), before any calibration.
            labels: Accepted so that it can be called like the other estimators.
            sampling: How the rows were drawn, if in groups or with sampling weights.
        """
        matrix, rate = as_logits(logits), self.check_settings().false_alarm_rate
        self.n_classes_, self.has_energy_ = matrix.shape[1], carries_energy(matrix)
        self.rows_, self.threshold_ = round((sampling or Sampling()).size(len(matrix))), math.inf
        if self.has_energy_:
            self.threshold_ = conformal_threshold(free_energy(matrix), rate, sampling)
            if self.threshold_ == math.inf:
                caution(
                    f"A false-alarm rate of {rate:g} needs {rows_needed(rate)} independent rows "
                    f"and has {self.rows_}, so no row is flagged as unfamiliar."
                )
        return self

    def unfamiliar(self, logits: Any) -> Array:
        """Which rows are flagged, as (n,) booleans.

        Args:
            logits: The model's raw logits, (n, K).
        """
        self.check_fitted()
        matrix = as_logits(logits, self.n_classes_)
        if not self.has_energy_:
            return np.zeros(len(matrix), dtype=bool)
        return free_energy(matrix) > self.threshold_
