"""Correcting the probabilities in each value of a named segment, with empirical Bayes shrinkage."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ...core.errors import listed, warn
from ...core.estimator import FLAG, Estimator, setting
from ...core.names import NOT_LOGGED, group_keys
from ...core.namespace import namespace_of
from ...core.numerics import LEAST_LOG, Array, row_sum, softmax
from .selection import HeldOut

_FEWEST_ROWS = 30
_MANY_NEW = 0.1
_MOST_CELLS = 2_000_000  # values times classes
_LEVEL = 0.01  # the significance level, over all the columns
_ROUNDS, _DAMPING = 16, 0.6
_SCALES = (-0.8, 3.0)  # so that no row's order of classes is reversed
_SPREADS = np.append(0, 2.0 ** np.arange(-6, 2.5, 0.5))


class _Derivatives(NamedTuple):
    """For each value and parameter: the log-likelihood's slope, its curvature and its variance."""

    slope: Array
    curvature: Array
    variance: Array

    def against_the_rest(self) -> Array:
        """How far each value differs from the others, in standard errors."""
        share = self.curvature / self.curvature.sum(axis=0)
        others = self.variance.sum(axis=0) - self.variance
        variance = (1 - share) ** 2 * self.variance + share**2 * others
        return (self.slope - share * self.slope.sum(axis=0)) / np.sqrt(variance + 1e-9)

    def shrunk(self, now: Array) -> Array:
        """The posterior means, under the mixture of normal priors that suits these values best.

        A single normal would shrink one value that is far off as much as the many that are not
        (Stephens 2017).
        """
        estimates = (now + np.clip(self.slope / self.curvature, -2, 2)).reshape(-1, 1)
        totals = (self.variance / self.curvature**2).reshape(-1, 1) + _SPREADS**2
        chances = softmax(-(estimates**2 / totals + np.log(totals)) / 2)
        mixture = np.full(len(_SPREADS), 1 / len(_SPREADS))
        for _ in range(20):
            mixture = mixture * ((1 / (chances @ mixture)) @ chances) / len(chances)
        posterior = chances * mixture / (chances @ mixture)[:, None]
        return (estimates[:, 0] * row_sum(posterior * _SPREADS**2 / totals)).reshape(now.shape)


class _Term:
    """A bias for each class, or one change of scale, in each of some groups of rows."""

    def __init__(
        self, held: HeldOut, logs: Array, places: Array, count: int, is_scale: bool
    ) -> None:
        self._held, self._logs, self._places, self.is_scale = held, logs, places, is_scale
        self._first = int(logs.shape[1] == 2)  # of two classes, one bias is enough
        self.table = np.zeros((count + 1, 1 if is_scale else logs.shape[1] - self._first))

    def derivatives(self, probabilities: Array) -> _Derivatives:
        """The last entry is for the rows in none of the groups."""
        held, errors = self._held, -probabilities
        errors[np.arange(len(errors)), held.labels] += 1
        if self.is_scale:
            centred = self._logs - row_sum(probabilities * self._logs)[:, None]
            slopes, curves = (
                row_sum(v)[:, None] for v in (errors * centred, probabilities * centred**2)
            )
        else:
            slopes, curves = (
                errors[:, self._first :],
                (probabilities * (1 - probabilities))[:, self._first :],
            )
        weights, count = held.weights[:, None], len(self.table)
        curvature = _sums(self._places, weights * curves, count) + 1e-6
        noise = _sums(self._places, weights * slopes**2, count)
        if held.groups is not None:
            units = np.unique(held.groups, return_inverse=True)[1] * count + self._places
            distinct, which = np.unique(units, return_inverse=True)
            noise = _sums(
                distinct % count, _sums(which, weights * slopes, len(distinct)) ** 2, count
            )
        return _Derivatives(
            _sums(self._places, weights * slopes, count), curvature, np.maximum(noise, curvature)
        )

    def step(self, logits: Array) -> None:
        """Move towards the posterior means, and the logits with them."""
        derivatives = _Derivatives(*(part[:-1] for part in self.derivatives(softmax(logits))))
        change = np.zeros_like(self.table)
        change[:-1] = _DAMPING * (derivatives.shrunk(self.table[:-1]) - self.table[:-1])
        self.table += change
        if self.is_scale:
            logits += change[self._places] * self._logs
        else:
            logits[:, self._first :] += change[self._places]


def _sums(places: Array, values: Array, count: int) -> Array:
    from scipy.sparse import csr_array

    rows = np.arange(len(places))
    return csr_array((np.ones(len(places)), (places, rows)), (count, len(places))) @ values


@dataclass(eq=False, kw_only=True)
class SegmentCorrection(Estimator):
    """In each value of a segment, `(1 + s)·log p + b`, with s and b shrunk towards zero.

    A column is used only if its values differ significantly. A value with few rows, or a new one,
    gets no correction. With `keep_prediction` there is no b.
    """

    name = "segment correction"

    keep_prediction: bool = setting(False, FLAG)

    def learn(self, held: HeldOut) -> Self:
        """Fit on a calibrator's held-out predictions, since its in-sample errors are too small."""
        logs = np.log(np.maximum(held.probabilities, np.exp(LEAST_LOG), dtype=np.float64))
        kinds = [True] if self.keep_prediction else [False, True]
        terms: dict[str, list[_Term]] = {}
        self.values_: dict[str, Array] = {}
        self.spellings_: dict[str, list[str]] = {}
        self.left_out_: dict[str, float] = {}
        self.offered_ = tuple(held.segments)
        for column, texts in held.segments.items():
            values = _large_values(texts, held.weights, _MOST_CELLS // logs.shape[1])
            places = _places_among(values, texts)
            own = [_Term(held, logs, places, len(values), is_scale) for is_scale in kinds]
            if len(values) and _p_value(own, softmax(logs)) * len(held.segments) < _LEVEL:
                # A term shared by all values undoes the bias that one gave the global calibrator.
                shared = (
                    _Term(held, logs, places // len(values), 1, is_scale) for is_scale in kinds
                )
                self.values_[column], terms[column] = values, [*own, *shared]
                self.spellings_[column] = np.unique(texts[places < len(values)]).tolist()
                self.left_out_[column] = float(
                    np.average(places == len(values), weights=held.weights)
                )
        logits = logs.copy()
        for _ in range(_ROUNDS):
            for term in (term for own in terms.values() for term in own):
                term.step(logits)
        self.tables_ = {
            c: _table(own, len(self.values_[c]), logs.shape[1]) for c, own in terms.items()
        }
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        """The segments that it corrects by."""
        return tuple(self.values_)

    def warn_of_new_values(self, segments: Mapping[str, Array]) -> None:
        """Warn if more rows go uncorrected than did in the fit, as when a value is renamed."""
        for name in segments.keys() & self.columns:
            is_new = _places_among(self.values_[name], segments[name]) == len(self.values_[name])
            if is_new.sum() > (self.left_out_[name] + _MANY_NEW) * len(is_new):
                example = str(segments[name][is_new][0])
                warn(
                    f"The fit saw few rows or none whose {name} is {example!r}, "
                    "so such rows get the global calibrator. It corrects "
                    f"{listed(self.spellings_[name], 5)}."
                )

    def places(self, segments: Mapping[str, Array]) -> dict[str, Array]:
        """Each row's position among the fitted values, for those `columns` that are given."""
        if absent := [column for column in self.columns if column not in segments]:
            warn(
                f"This bundle corrects its probabilities by {listed(absent)}, which these rows "
                "lack. They get the global calibrator, and its promises may not hold for them. "
                "Give each row's value, or fit with `correct_segments` off (--no-correct-segments)."
            )
        given = (column for column in self.columns if column in segments)
        return {column: _places_among(self.values_[column], segments[column]) for column in given}

    def apply(self, logits: Array, places: Mapping[str, Array]) -> Array:
        """Correct a calibrator's logits, given the rows' `places`, in any array namespace."""
        xp = namespace_of(logits)
        total = xp.zeros(logits, 1 + logits.shape[1])
        for column, rows in places.items():
            total += xp.take(self.tables_[column], rows)
        scales = xp.clip(total[:, :1], *_SCALES)
        return logits + scales * xp.maximum(xp.log_softmax(logits), LEAST_LOG) + total[:, 1:]


def _places_among(values: Array, texts: Array) -> Array:
    """Each text's position among some sorted values, or their count if it is none of them."""
    keys = group_keys(np.asarray(texts))
    places = np.searchsorted(values, keys)
    return np.where(np.isin(keys, values), places, len(values))


def _large_values(texts: Array, weights: Array, most: int) -> Array:
    values, which = np.unique(group_keys(texts), return_inverse=True)
    sizes = np.bincount(which, weights) * (values != NOT_LOGGED)
    return values[
        np.sort(np.argsort(-sizes, kind="stable")[: min(most, np.sum(sizes >= _FEWEST_ROWS))])
    ]


def _p_value(terms: list[_Term], probabilities: Array) -> float:
    """The p-value of the most extreme value or of all together, with a Bonferroni correction."""
    from scipy.special import chdtrc

    tests = []
    for term in terms:
        squares = term.derivatives(probabilities).against_the_rest()[:-1] ** 2
        # Halved, since the values' and the classes' errors are not independent.
        tests += [
            chdtrc(1, squares.max()) * squares.size,
            chdtrc(squares.size / 2, squares.sum() / 2),
        ]
    return float(min(tests) * len(tests))


def _table(terms: list[_Term], count: int, classes: int) -> Array:
    """A row for each value, of s and then b, and a last one of zeros."""
    table = np.zeros((count + 1, 1 + classes))
    for term in terms:
        part = table[:-1, :1] if term.is_scale else table[:-1, -term.table.shape[1] :]
        part += term.table[:-1]
    return table
