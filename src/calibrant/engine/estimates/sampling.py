"""Choosing the rows that are most worth labelling, and estimates from those labels.

An estimate is the one from the probabilities, plus the weighted mean of its errors on the labelled
rows. That is prediction-powered inference (Angelopoulos et al. 2023), and it is valid however wrong
the probabilities are. The rows are drawn as in active inference (Zrnic and Candès 2024).
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ...core.errors import InputError, counted, listed, warn
from ...core.hashing import hash_text, uniform
from ...core.numerics import Array, at_labels, row_sum
from ...core.rows import NO_LABEL, Rows, joined
from ...core.statistics.intervals import Interval
from ...model.bundle.bundle import Bundle
from ..evaluate.outcomes import calibrate_rows
from .figures import Estimate, Terms, Z, figures_of
from .population import Population

INCLUSION = "inclusion"

_UNIFORM = 0.2  # of each row's chance, so that no weight is over five times the mean
_PER_STRATUM = 5
_DRAW_SEED = 0x5E1E  # makes the draw independent of the split and of the audit
_LEAST_LABELLED = 0.9
_UNSEEN = 0.5  # of the variance that errors which the sample missed would bring; set by simulation
_HALVINGS = 30
_FEWEST_TO_MATCH, _LEAST_CORRELATION = 30, 0.3


class Chosen(NamedTuple):
    """Some of a file's rows, in its order."""

    positions: Array
    ids: Array
    inclusion: Array
    """Each one's chance of being chosen."""


def choose(bundle: Bundle, batches: Iterable[Rows], count: int, seed: int = 0) -> Chosen:
    """Draw exactly so many rows, with a greater chance where the bundle is unsure.

    Once rows have drifted, its confidence says little, so all have the same chance. The draw is
    systematic, through strata of confidence whose rows are shuffled.
    """
    if count < 1:
        raise InputError(f"The sample needs at least one row, but n is {count}.")
    parts = []

    def noting() -> Iterator[Rows]:
        for rows in batches:
            weights = np.ones(len(rows)) if rows.weights is None else rows.weights
            parts.append((rows.ids, calibrate_rows(bundle, rows).confidence, weights))
            yield rows

    population = Population.of(bundle, noting(), seed)
    ids, confidence, weights = map(np.concatenate, zip(*parts, strict=True))
    doubt = _doubt(confidence)
    even = 1 if population.trips_guard else _UNIFORM
    sizes = weights * (even + (1 - even) * doubt / np.average(doubt, weights=weights))
    inclusion = _inclusion(sizes, count)
    draws = uniform(hash_text(ids), seed + _DRAW_SEED)
    order = np.lexsort((draws, confidence))
    order = order[np.lexsort((draws[order], np.cumsum(inclusion[order]) // _PER_STRATUM))]
    ends = np.cumsum(inclusion[order])
    points = np.random.default_rng(seed).random() + np.arange(round(ends[-1]))
    positions = np.unique(order[np.minimum(np.searchsorted(ends, points), len(order) - 1)])
    return Chosen(positions, ids[positions], inclusion[positions])


def _doubt(confidence: Array) -> Array:
    """The standard deviation of whether each row is right."""
    return np.sqrt(np.maximum(confidence * (1.0 - confidence), 0)) + 1e-12


def _inclusion(sizes: Array, count: int) -> Array:
    """Chances in proportion to some sizes, which sum to `count` with none over 1."""
    if count >= np.count_nonzero(sizes):
        return (sizes > 0).astype(np.float64)
    falling = np.sort(sizes)[::-1][:count]
    scales = (count - np.arange(count)) / (sizes.sum() - np.cumsum(falling) + falling)
    return np.minimum(sizes * scales[np.argmax(falling * scales <= 1 + 1e-12)], 1)


def covers(weights: Array, total: float, least: float = 0.99) -> bool:
    """Whether a sample stands for this share of all rows, give or take its heaviest row or two.

    A stratified sample's weights add up that closely, unless some of its rows are missing.
    """
    return bool(weights.sum() >= total * (least - 1.5 / (_UNIFORM * len(weights))))


@dataclass(frozen=True)
class LabelledSample:
    """The rows that `choose` drew, with their labels."""

    ids: Array
    inclusion: Array
    labels: Array
    source: object
    """What errors call it."""

    @classmethod
    def of(cls, ids: Array, inclusion: Array, labels: Array, source: object) -> Self:
        """Check a sample as it was given."""
        is_valid = inclusion.dtype.kind == "f" and (inclusion > 0) & (inclusion <= 1)
        if not np.all(is_valid):
            raise InputError(
                f"{source}: The `{INCLUSION}` of id {str(ids[np.argmin(is_valid)])!r} must be a "
                "number above 0 and at most 1. Keep those that `calibrant sample` gave."
            )
        if len(np.unique(ids)) < len(ids):
            raise InputError(f"{source} has an id twice. Keep one row for each.")
        if (known := labels != NO_LABEL).mean() < _LEAST_LABELLED:
            raise InputError(
                f"{source} has labels for {known.sum():,} of its {len(ids):,} rows. Label the "
                "rest, since those that are done first are seldom representative."
            )
        return cls(ids, inclusion, labels, source)

    def picked(self, batches: Iterable[Rows], found: list[Rows]) -> Iterator[Rows]:
        """Pass a file's batches through, and add the sample's own rows to `found`."""
        order, total = np.argsort(self.ids), 0.0
        for rows in batches:
            own = rows[np.isin(rows.ids, self.ids)]
            total += len(rows) if rows.weights is None else rows.weights.sum()
            at = order[np.searchsorted(self.ids, own.ids, sorter=order)]
            found.append(replace(own, labels=self.labels[at], inclusion=self.inclusion[at]))
            yield rows
        if len(absent := np.setdiff1d(self.ids, np.concatenate([own.ids for own in found]))):
            raise InputError(
                f"{self.source} has ids that the scores lack: {listed(absent.tolist(), 3)}. Give "
                "the rows that it was drawn from, and name their column of ids if it is not `id`. "
                "Keep the ids as they were written, with any leading zeros."
            )
        if not covers(weights := _weights(joined(found)), total):
            raise InputError(
                f"{self.source} stands for only {weights.sum() / total:.0%} of the rows. Give "
                "those that it was drawn from, and keep all of its own, even any with no label."
            )

    def weighted_rows(self, batches: Iterable[Rows]) -> Rows:
        """Its labelled rows from among a file's, with sampling weights, for a fit."""
        for _ in self.picked(batches, found := list[Rows]()):
            pass
        rows = joined(found).labelled()
        return rows.reweighted(1 / np.asarray(rows.inclusion))


def estimate_with(
    bundle: Bundle, batches: Iterable[Rows], sample: LabelledSample, seed: int = 0
) -> Estimate:
    """The figures of the rows that a sample was drawn from. They are valid under any shift."""
    population = Population.of(bundle, sample.picked(batches, found := list[Rows]()), seed)
    rows = joined(found)
    calibrated, inclusion = calibrate_rows(bundle, rows), np.asarray(rows.inclusion)
    weights = _weights(rows)
    _refuse_another_files(sample, weights, calibrated.confidence, population)
    shares, own = weights / weights.sum(), dict(figures_of(bundle, population.capped(calibrated)))
    labels = np.minimum(rows.labels, len(bundle.classes))
    drawn = _Drawn(calibrated.probabilities, labels, shares, inclusion)
    figures = {
        name: interval
        for name, terms in figures_of(bundle, population.capped(population.calibrated))
        if (interval := drawn.interval(population, terms, own[name]))
    }
    reason = "They hold under any shift."
    if missing := int((rows.labels == NO_LABEL).sum()):
        reason += f" The intervals allow for the worst in {counted(missing, 'unlabelled row')}."
    expected = population.shares @ population.calibrated.confidence
    if figures["accuracy"].high < expected / 2 and not population.trips_guard:
        warn(
            f"The labels of {sample.source} give under half of the usual accuracy, though the "
            "scores have not drifted. Check that each label is beside its own row's id."
        )
    return population.estimate(True, reason, figures, len(rows) - missing)


def _weights(drawn: Rows) -> Array:
    return np.asarray(drawn.reweighted(1 / np.asarray(drawn.inclusion)).weights)


def _refuse_another_files(
    sample: LabelledSample, weights: Array, confidence: Array, population: Population
) -> None:
    """Row numbers match any file, but only in its own do a sample's chances follow the doubt."""
    ids, doubt = population.rows.ids, _doubt(confidence)
    are_numbered = np.strings.isdecimal(ids).all() and ids.astype(float).max() <= population.size
    varies = (
        len(weights) >= _FEWEST_TO_MATCH and weights.max() > 2 * weights.min() and np.ptp(doubt)
    )
    if are_numbered and varies and np.corrcoef(1 / weights, doubt)[0, 1] < _LEAST_CORRELATION:
        raise InputError(
            f"{sample.source} seems to be drawn from other rows, or from these in another order: "
            "its ids are row numbers, and its chances do not follow these rows' scores. Give the "
            "rows and the bundle that it was drawn with."
        )


class _Drawn(NamedTuple):
    """The sample's rows."""

    probabilities: Array
    labels: Array
    shares: Array
    """Of the population, by Hájek's normalised weights."""
    inclusion: Array

    def interval(self, population: Population, everyone: Terms, own: Terms) -> Interval | None:
        """The values that the sample does not reject, as in Fieller's interval for a ratio."""
        chances = population.calibrated.probabilities
        expected = [row_sum(chances * part[:, :-1]) for part in everyone[:2]]
        if (means := [population.shares @ part for part in expected])[1] <= 0:
            return None
        if not own.denominator.any():  # as when no accepted row was drawn
            return None
        noise = population.subsampling_variance(expected[0] - means[0] / means[1] * expected[1])

        def excess(ratio: float, side: int) -> float:
            return means[0] - ratio * means[1] + self._correction(own.excess(ratio), side, noise)

        low, value, high = (
            _last_positive(lambda ratio, side=side: excess(ratio, side), *everyone.bounds)  # type: ignore[misc]
            for side in (-1, 0, 1)
        )
        return Interval(value, min(low, value), max(high, value))

    def _correction(self, outcomes: Array, side: int, noise: float) -> float:
        """The mean error of the expected outcomes, or on either `side` a bound on it.

        Rare errors may be absent from the sample, and then so is their variance. So the variance
        grows with the distance from the estimate, as in Wilson's interval.
        """
        errors = outcomes - row_sum(self.probabilities * outcomes[:, :-1])[:, None]
        room = np.maximum(side * errors, 0).max(axis=1)
        seen = np.where(self.labels == NO_LABEL, side * room, at_labels(errors, self.labels))
        mean, spreads = self.shares @ seen, self.shares**2 * (1 - self.inclusion)
        variance = spreads @ np.square(seen - mean) + noise
        growth = _UNSEEN * Z**2 / 2 * (spreads @ room**2) / max(self.shares @ room, 1e-300)
        return float(mean + side * (growth + np.sqrt(growth**2 + Z**2 * variance)))


def _last_positive(function: Callable[[float], float], low: float, high: float) -> float:
    """Where a falling function reaches 0, by bisection, or else the nearer end of its range."""
    if function(high) >= 0 or function(low) <= 0:
        return high if function(high) >= 0 else low
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if function(middle) > 0 else (low, middle)
    return low
