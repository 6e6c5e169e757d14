"""Tests of selection bias: whether some chosen rows are a random sample of all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..numerics import Array, row_max

BIAS_LEVEL = 0.01
"""The significance level for rejecting "the labelled rows are a random sample"."""

_MIN_GAP = 0.03  # in standard deviations, between the chosen rows and all rows
_MAX_VALUES = 20  # of a segment or the predicted class; the most common are tested


class Difference(NamedTuple):
    """The trait in which the chosen rows differ most significantly from the others."""

    p_value: float
    trait: str


@dataclass(frozen=True)
class Selection:
    """Which rows were chosen. They are compared with the others of their own stratum."""

    chosen: Array
    strata: Array
    """Whole numbers from 0."""
    groups: Array | None = None

    def difference(
        self, probabilities: Array, segments: Mapping[str, Array], spans: Sequence[Array]
    ) -> Difference:
        """Selection by score, by segment or by outcome shows as a difference in some trait.

        Each trait is tested on each of the `spans`, which are masks of the rows.
        """
        found = []
        for trait, values in _traits(probabilities, segments):
            centred = self.centred(values)
            for span in spans:
                surplus, variance = self.surplus(centred, span)
                spread = max(float(centred[span].std()), 1e-12)
                gap = abs(surplus) / max(self.chosen[span].sum(), 1) / spread
                p_value = bennett_bound(abs(surplus), variance, np.abs(centred[span]).max())
                found.append(Difference(p_value if gap >= _MIN_GAP else 1, trait))
        p_value, trait = min(found)
        return Difference(min(p_value * len(found), 1.0), trait)

    def surplus(self, centred: Array, span: Array) -> tuple[float, float]:
        """The chosen rows' total, and its variance if they were drawn at random."""
        terms = (self.chosen - self.share) * centred * span
        variance = float((self.share * (1 - self.share)) @ (centred**2 * span))
        if self._units is not None:
            variance = max(variance, float((np.bincount(self._units, terms) ** 2).sum()))
        return float(terms.sum()), variance

    def centred(self, values: Array) -> Array:
        """Each value, less its stratum's mean."""
        return values - self.stratum_mean(values)

    def stratum_mean(self, values: Array) -> Array:
        """For each row, the mean of its stratum's values."""
        strata = self.strata
        return (np.bincount(strata, values) / np.maximum(np.bincount(strata), 1))[strata]

    @cached_property
    def share(self) -> Array:
        """For each row, the share of its stratum that was chosen."""
        return self.stratum_mean(self.chosen)

    @cached_property
    def _units(self) -> Array | None:
        return None if self.groups is None else np.unique(self.groups, return_inverse=True)[1]


def bennett_bound(excess: float, variance: float, largest: float) -> float:
    """Bennett's two-sided bound on the chance that a sum of bounded terms deviates this far."""
    if variance <= 0 or largest <= 0:
        return 1.0
    ratio = largest * excess / variance
    exponent = variance / largest**2 * ((1 + ratio) * np.log1p(ratio) - ratio)
    return min(2 * float(np.exp(-exponent)), 1.0)


def _traits(probabilities: Array, segments: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    confidence = row_max(probabilities)
    ranks = np.searchsorted(np.sort(confidence), confidence) / len(confidence)
    yield "confidence", ranks
    yield "confidence", confidence
    for low, high in ((0, 0.1), (0.3, 0.7), (0.9, 1)):
        yield "confidence", (low <= ranks) & (ranks <= high)
    if probabilities.shape[1] == 2:
        yield "forecast", probabilities[:, 1]
    for trait, values in {"predicted class": probabilities.argmax(axis=1), **segments}.items():
        names, counts = np.unique(values, return_counts=True)
        for name in names[np.argsort(-counts)[:_MAX_VALUES]]:
            yield trait, values == name
