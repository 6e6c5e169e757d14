"""Out-of-distribution detection: ordinary rows are seldom flagged as unfamiliar."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...core.errors import warn
from ...core.estimator import FRACTION, Estimator, setting
from ...core.inputs.arrays import as_logits
from ...core.numerics import Array, carries_energy, energy_exceeds, free_energy
from ...core.statistics.sampling import Sampling
from ..conformal.thresholds import conformal_threshold, rows_needed, shortfall_p_value
from .base import Promise, Tally, percent
from .evidence import Calibrated, Evidence

_FEW_ALARMS = 10  # expected among the conformal rows; with fewer, the fit rows are used too


@dataclass(eq=False, kw_only=True)
class Novelty(Estimator):
    """Flags a row when the conformal p-value of its free energy is at most `false_alarm_rate`.

    This is energy-based out-of-distribution detection (Liu et al. 2020). Scores that carry no
    energy flag nothing, and `has_energy_` says so.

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
                warn(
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
        return self._flags(as_logits(logits, self.n_classes_))

    def _flags(self, checked_logits: Array) -> Array:
        if self.threshold_ == math.inf:
            return np.zeros(len(checked_logits), dtype=bool)
        return energy_exceeds(checked_logits, self.threshold_)


@dataclass(frozen=True)
class FalseAlarms(Promise):
    """At most `false_alarm_rate` of ordinary rows are flagged. Scores without energy flag none."""

    name = "false_alarm_rate"
    price_name = "unfamiliar"
    rule_type = Novelty
    rule_name = "novelty"
    output = "unfamiliar"
    needs_labels = False

    held_rows: int = 0

    @classmethod
    def certify(cls, rule: Novelty, evidence: Evidence) -> None:
        """The rule uses the model's own logits, so the fit rows may help where rows are few."""
        if evidence.held.size() * rule.false_alarm_rate < _FEW_ALARMS:
            rule.fit(evidence.both(lambda part: part.rows.raw), sampling=evidence.sampling)
        else:
            rule.fit(evidence.held.rows.raw, sampling=evidence.held.sampling)

    @classmethod
    def decide(cls, rule: Novelty, rows: Calibrated, limit: float | None = None) -> Array:
        rule.check_fitted()
        return rule._flags(rows.raw)

    @classmethod
    def made_by(cls, rule: Novelty, classes: Sequence[str]) -> Iterator[Self]:
        rule.check_fitted()
        if math.isfinite(rule.threshold_):
            yield cls(rule.false_alarm_rate, held_rows=rule.rows_)

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        return Tally(np.ones(len(decided), bool), decided, decided)

    def p_value(self, failures: float, at_risk: float, share: float) -> float:
        return shortfall_p_value(failures, at_risk, self.held_rows, self.limit)

    def statement(self) -> str:
        return f"at most {percent(self.limit)} of ordinary rows are flagged as unfamiliar"

    def finding(self, rate: float | None, price: float) -> str:
        return f"{price:.1%} of rows are flagged as unfamiliar (limit {percent(self.limit)})"
