"""Effective sample sizes and standard errors, for rows that are grouped or have weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ..hashing import hash_text
from ..numerics import Array
from ..rows import Rows

_MOST_CLIPPED = 0.03  # of the total weight


@dataclass(frozen=True)
class Sampling:
    """The sampling design of some rows. The default is independent rows of equal weight.

    The sampling units are the groups, or else the rows. A rate is converted to the effective
    events and trials of a binomial sample with the same variance, so that exact binomial bounds
    apply (after Korn and Graubard 1998). That variance includes one extra unit of the largest
    weight, since a sample can easily miss a heavy unit that fails.

    >>> copies = Sampling(groups=np.arange(100) // 10)
    >>> copies.counts(np.ones(100, bool), np.arange(100) < 20)
    (2.0, 10.0)
    """

    weights: Array | None = None
    groups: Array | None = None
    """Integers."""
    are_counts: bool = False
    """Whether they are frequency weights. Otherwise they are sampling weights, of any scale."""
    max_ratio: float = 1
    """The largest ratio of two weights within a class, in the full sample that these are from."""
    max_weight: float = 0
    """The largest weight in the full sample."""

    @classmethod
    def of(cls, rows: Rows) -> Self:
        """The design that a guarantee on these rows assumes. Frequency weights are ignored."""
        weights = rows.weights if rows.schema.weight_kind == "sampling" else None
        groups = None if rows.groups is None else hash_text(rows.groups)
        return (
            cls(None, groups) if weights is None else cls.of_classes(rows.strata, weights, groups)
        )

    @classmethod
    def of_classes(cls, labels: Array, weights: Array | None, groups: Array | None) -> Self:
        """Record how much weights vary within a class: a rare class may lack its heavy rows."""
        if weights is None or not (drawn := weights > 0).any():
            return cls(weights, groups)
        names, which = np.unique(labels[drawn], return_inverse=True)
        least, most = np.full(len(names), np.inf), np.zeros(len(names))
        np.minimum.at(least, which, weights[drawn])
        np.maximum.at(most, which, weights[drawn])
        max_ratio = float((most / least).max())
        return cls(weights, groups, max_ratio=max_ratio, max_weight=float(most.max()))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the designs of several parts of one sample."""

        def joined(columns: list[Array | None]) -> Array | None:
            return None if columns[0] is None else np.concatenate(columns)  # type: ignore[arg-type]

        weights, groups = joined([p.weights for p in parts]), joined([p.groups for p in parts])
        max_ratio, max_weight = max(p.max_ratio for p in parts), max(p.max_weight for p in parts)
        return cls(weights, groups, parts[0].are_counts, max_ratio, max_weight)

    def __getitem__(self, rows: slice | Array) -> Self:
        weights, groups = (None if v is None else v[rows] for v in (self.weights, self.groups))
        return replace(self, weights=weights, groups=groups)

    @property
    def is_simple(self) -> bool:
        """Whether this is a simple random sample, perhaps with frequency weights."""
        return self.groups is None and (self.weights is None or self.are_counts)

    def weigh(self, values: Array) -> Array:
        """Each row's value times its weight."""
        return values * (1.0 if self.weights is None else self.weights)

    def mean(self, values: Array) -> float:
        """The weighted mean of one value per row."""
        total = len(values) if self.weights is None else self.weights.sum()
        return float(self.weigh(values).sum() / total) if total else 0.0

    def unit_totals(self, values: Array) -> Array:
        """The weighted sum of some values in each unit."""
        weighted = self.weigh(values)
        return weighted if self.groups is None else np.bincount(self._units, weighted)

    def size(self, rows: int) -> float:
        """The effective sample size (Kish 1965), taking a group's rows as fully correlated."""
        totals = self.unit_totals(np.ones(rows))
        if self.is_simple or not totals.any():
            return float(totals.sum())
        return round(float(totals.sum() ** 2 / (totals @ totals)), 6)

    def heaviest(self, among: Array) -> float:
        """The largest plausible weight of one more unit like the marked rows."""
        seen = float(self.unit_totals(among).max(initial=0))
        if self.weights is None or not seen:
            return seen
        lightest = self.weights[self.weigh(among) > 0].min()
        return max(seen, min(float(lightest) * self.max_ratio, self.max_weight))

    def mean_and_error(self, values: Array) -> tuple[float, float]:
        """The mean and its standard error."""
        mean, total = self.mean(values), float(self.weigh(np.ones(len(values))).sum())
        size = self.size(len(values))
        if self.is_simple:
            return mean, float(np.sqrt(self.mean((values - mean) ** 2) / max(size - 1, 1)))
        spread = np.linalg.norm(self.unit_totals(values - mean)) / (total or 1)
        return mean, float(spread * np.sqrt(size / max(size - 1, 1e-6)))

    def counts(
        self, at_risk: Array, failed: Array, could_fail: Array | None = None
    ) -> tuple[float, float]:
        """The effective events and trials, for the rate of failure among the rows at risk.

        `could_fail` marks any other rows that might as easily have been at risk. A row of several
        trials has their number as `at_risk`, and the share of them that `failed`.
        """
        failed = failed * at_risk
        if self.is_simple and failed.dtype == bool:
            return float(self.weigh(failed).sum()), float(self.weigh(at_risk).sum())
        sizes, events = self.unit_totals(at_risk), self.unit_totals(failed)
        heaviest = self.heaviest(at_risk if could_fail is None else could_fail)
        found = _effective_counts(np.zeros(len(sizes), np.int64), sizes, events, 1, heaviest)
        return float(found[0][0]), float(found[1][0])

    def counts_by(self, bins: Array, happened: Array, count: int = 0) -> tuple[Array, Array]:
        """The effective events and trials in each numbered bin of rows."""
        sizes, events = self.weigh(np.ones(len(bins))), self.weigh(happened)
        count = max(count, bins.max(initial=-1) + 1)
        if self.is_simple:
            return np.bincount(bins, events, count), np.bincount(bins, sizes, count)
        if self.groups is not None:
            pairs, units = np.unique(self._units * count + bins, return_inverse=True)
            bins = pairs % count
            sizes = np.bincount(units, sizes)
            events = np.bincount(units, events)
        heaviest = np.zeros(count)
        np.maximum.at(heaviest, bins, sizes)
        return _effective_counts(bins, sizes, events, count, heaviest)

    def representative_sample(self, rows: int) -> Array:
        """The positions of at most one row from each unit, drawn in proportion to their weights.

        The largest weights are clipped a little, or almost no other unit would be drawn.
        """
        random, weights = np.random.default_rng(0), self.weigh(np.ones(rows))
        units = np.arange(rows) if self.groups is None else self._units
        totals = self.unit_totals(np.ones(rows))
        falling = np.sort(totals)[::-1]
        excess = np.cumsum(falling) - falling * np.arange(1, len(falling) + 1)
        full = falling[excess <= _MOST_CLIPPED * totals.sum()][-1]
        order = np.argsort(-weights / random.exponential(size=rows))
        drawn = order[np.unique(units[order], return_index=True)[1]]
        return np.sort(drawn[random.random(len(totals)) * full < totals])

    @cached_property
    def _units(self) -> Array:
        return np.unique(np.asarray(self.groups), return_inverse=True)[1]


def _effective_counts(
    bins: Array, sizes: Array, events: Array, count: int, heaviest: Array | float
) -> tuple[Array, Array]:
    total = np.bincount(bins, sizes, count)
    rate = np.minimum(np.bincount(bins, events, count) / np.where(total > 0, total, 1), 1)
    squares = np.bincount(bins, (events - rate[bins] * sizes) ** 2, count)
    with np.errstate(invalid="ignore", divide="ignore"):
        trial = (squares + heaviest**2) / (total * rate * (1 - rate) + heaviest)
        trials = np.where(total > 0, total / trial, 0)
    return (rate * trials).round(6), trials.round(6)
