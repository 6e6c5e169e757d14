"""The rows that an estimate is about, as a sample that fits in memory."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ...core.errors import InputError
from ...core.numerics import Array
from ...core.rows import Rows, joined
from ...core.statistics.intervals import Interval
from ...core.statistics.sampling import Sampling
from ...model.bundle.bundle import Bundle
from ...model.bundle.guard import Cusum, drift_scores, require_baseline
from ...model.promises.action_promises import queue_of
from ...model.promises.capacity import ReviewBudget
from ...model.promises.evidence import Calibrated
from ..evaluate.outcomes import calibrate_rows
from ..fit.splitting import sample_rows
from .figures import Estimate, subject_of

LEVEL = 0.01
"""The significance level for drift and for label shift."""

_LEAST_DRIFT = 0.15
_MOST_ROWS, _MOST_CELLS = 100_000, 4_000_000


@dataclass(frozen=True)
class Population:
    """Some rows, or a random sample of them, under a bundle."""

    bundle: Bundle
    rows: Rows
    size: int
    """How many there are in all."""

    @classmethod
    def of(cls, bundle: Bundle, batches: Iterable[Rows], seed: int = 0) -> Self:
        """Read one or more batches, which may differ in their columns."""
        if bundle.schema.is_multilabel:
            raise InputError(
                "`estimate` and `sample` do not take a multi-label bundle. Label a random share of "
                "the rows, and use `evaluate`."
            )
        most, kept, size = min(_MOST_ROWS, _MOST_CELLS // len(bundle.classes)), list[Rows](), 0
        for rows in (one if one.weights is None else one[one.weights > 0] for one in batches):
            kept, size = [*kept, rows], size + len(rows)
            if sum(map(len, kept)) > 2 * most:
                kept = [sample_rows([joined(kept)], most, seed)]
        return cls(bundle, sample_rows([joined(kept)], most, seed), size)

    @cached_property
    def calibrated(self) -> Calibrated:
        """The rows after the calibrator."""
        return calibrate_rows(self.bundle, self.rows)

    def capped(self, rows: Calibrated) -> Calibrated:
        """Some of its rows, without the reviews that it leaves no capacity for."""
        if (highest := self._highest_denied) is None or not (rule := self.bundle.actions):
            return rows
        return replace(rows, is_denied=queue_of(rule, rows).priority <= highest)

    @cached_property
    def _highest_denied(self) -> float | None:
        """The highest priority that gets no review, if the capacity binds."""
        rule, capacity = self.bundle.actions, self.bundle.review_capacity
        if not (rule and capacity):
            return None
        queue = queue_of(rule, self.calibrated)
        denied = ReviewBudget().deny(capacity, queue, self.shares)
        return queue.priority[denied].max() if denied.any() else None

    @cached_property
    def shares(self) -> Array:
        """Each row's weight. They sum to 1."""
        weights = np.ones(len(self.rows)) if self.rows.weights is None else self.rows.weights
        return weights / weights.sum()

    @cached_property
    def effective_size(self) -> float:
        """That of the rows in memory, given their groups and weights."""
        return Sampling(self.shares, Sampling.of(self.rows).groups).size(len(self.rows))

    def subsampling_variance(self, values: Array) -> float:
        """That of the mean of a value per row, from having only some of the rows in memory."""
        terms = self.shares * (values - self.shares @ values)
        return float(terms @ terms) * (1 - len(self.rows) / self.size)

    @property
    def has_drifted(self) -> bool:
        """Whether the rows' mean drift score is clearly not 0, in each regime."""
        means = np.abs(np.tensordot(self.shares, np.asarray(self._scores), 1)).max(axis=1)
        return all(
            mean >= _LEAST_DRIFT and regime.p_value(mean, self.effective_size) < LEVEL
            for mean, regime in zip(means, require_baseline(self.bundle).regimes_, strict=True)
        )

    @cached_property
    def trips_guard(self) -> bool:
        """Whether they do, as a whole."""
        baseline, scores = self.bundle.baseline, self._scores
        if baseline is None or scores is None:
            return False
        return bool(Cusum().update(baseline, scores, self.rows.groups).any())

    def estimate(
        self, reliable: bool, reason: str, figures: dict[str, Interval], labels: int = 0
    ) -> Estimate:
        """An estimate for these rows, which is withheld if it has no figures."""
        subject = subject_of(self.bundle)
        positive = None if subject is None else self.bundle.classes[subject]
        return Estimate(self.size, reliable, reason, figures, labels, positive, self.trips_guard)

    @cached_property
    def _scores(self) -> Array | None:
        if self.bundle.baseline is None:
            return None
        return drift_scores(self.bundle, self.calibrated, self.rows.features)
