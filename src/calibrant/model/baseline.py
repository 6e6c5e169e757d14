"""What a bundle's usual rows look like, by which drift is measured without labels.

Each row gets its Mahalanobis distance from the mean of its predicted class (Lee et al. 2018), and
from that a conformal p-value among held-out rows. Its *drift score* is `-log p`, less what its
probabilities predict of that. So the score's mean is 0 on usual rows, with a deviation near 1.

The mean stays 0 under label shift. That reweights rows by a linear function of their calibrated
probabilities, and the residual of a regression is uncorrelated with every such function.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ..core.estimator import FLAG, Estimator, setting
from ..core.numerics import Array, at_labels, by_blocks, row_max, row_sum, row_tops
from ..core.statistics.sampling import Sampling
from ..core.statistics.selection import bennett_bound

UNLIKE = "unlike those that the error limit was certified on"
"""How messages describe rows that trip the guard."""

_AXES = 32  # principal axes with a variance of their own; any others share one
_RIDGE = 1e-3  # of a column's variance
_WIDEST_GAP = 100  # between logits, so that a masked class is at a finite distance
_PRIOR_ROWS = 20  # with which a class's usual distance leans towards that of all rows
_SHRINKAGE = 0.3  # rows, for the regression on the probabilities
_BINS = 20
_CLEAR_GAP = 3.5  # in standard errors, between the probabilities and the labels
_ROUNDING = 1e-4  # relative, within which two distances are tied

_TOLERATED = 0.25
"""The mean drift score up to which the guard goes on accepting, given unlimited held-out rows."""


class Views(NamedTuple):
    """Some rows, as the baseline sees them."""

    points: Sequence[Array]
    """Their logits, and then their reduced features if they have any."""
    predicted: Array
    probabilities: Array
    """The calibrator's own, before any correction."""

    @classmethod
    def of(
        cls, logits: Array, has_energy: bool, features: Array | None, probabilities: Array
    ) -> Self:
        """Without energy, the logits' level is arbitrary and is removed."""
        points = np.maximum(logits, row_tops(logits) - _WIDEST_GAP, dtype=np.float64)
        if not has_energy:
            points -= row_sum(points)[:, None] / points.shape[1]
        both = [points] if features is None else [points, features]
        return cls(both, logits.argmax(axis=1), probabilities)

    def where(self, rows: slice | Array) -> Self:
        """Some of the rows."""
        points = [one[rows] for one in self.points]
        return type(self)(points, self.predicted[rows], self.probabilities[rows])


@dataclass(frozen=True, eq=False)
class Gaussians:
    """One Gaussian for each class. They share a covariance, which few rows can estimate."""

    means: Array
    scales: Array
    axes: Array
    precisions: Array
    """Along each of the axes, less the `rest`."""
    rest: float
    """The precision in every other direction."""

    @classmethod
    def of(cls, points: Array, predicted: Array, classes: int, weights: Array) -> Self:
        """Fit them, with one row at the overall mean added to each class."""
        sums = np.tile(np.average(points, axis=0, weights=weights), (classes, 1))
        np.add.at(sums, predicted, points * weights[:, None])
        means = sums / (np.bincount(predicted, weights, classes) + 1)[:, None]
        residuals = (points - means[predicted]) * np.sqrt(weights / weights.sum())[:, None]
        variances = np.einsum("ij,ij->j", residuals, residuals)
        scales = 1 / np.sqrt(variances + 1e-12 * variances.max() + 1e-12)
        spreads, axes = np.linalg.eigh((residuals * scales).T @ (residuals * scales))
        spreads = np.maximum(spreads, 0) + _RIDGE
        rest = 1 / spreads[:-_AXES].mean() if len(spreads) > _AXES else 0.0
        precisions = 1 / spreads[-_AXES:] - rest
        return cls(means.astype(np.float32), scales, axes[:, -_AXES:].copy(), precisions, rest)

    def distances(self, points: Array, predicted: Array) -> Array:
        """Each row's squared Mahalanobis distance from its class's mean."""

        def work(rows: slice) -> Array:
            residuals = (points[rows] - self.means[predicted[rows]]) * self.scales
            along = np.square(residuals @ self.axes) @ self.precisions
            return along + self.rest * row_sum(np.square(residuals)) if self.rest else along

        return by_blocks(work, points.shape)


@dataclass(frozen=True, eq=False)
class DriftScore:
    """The drift score of one view of the rows."""

    gaussians: Gaussians
    class_scales: Array
    """One over each class's usual distance."""
    distances: Array
    """Those of the held-out rows, in order."""
    log_p_values: Array
    """For a distance up to each of those, and then for a greater one."""
    slopes: Array
    """Of `-log p` on the probabilities."""

    @classmethod
    def of(cls, view: int, fit: Views, held: Views, weights: tuple[Array, Array]) -> Self:
        """Fit the Gaussians on some rows, and the p-values on others. Weights are in rows."""
        classes, weight = fit.probabilities.shape[1], weights[1]
        gaussians = Gaussians.of(fit.points[view], fit.predicted, classes, weights[0])
        found = gaussians.distances(held.points[view], held.predicted)
        roots = np.cbrt(found)  # which are nearly normal, so no outlier sets a class's scale
        totals = np.bincount(held.predicted, weight * roots, classes)
        totals += _PRIOR_ROWS * np.average(roots, weights=weight) + 1e-6
        scales = ((np.bincount(held.predicted, weight, classes) + _PRIOR_ROWS) / totals) ** 3
        found *= scales[held.predicted]
        order = np.argsort(found, kind="stable")
        beyond = np.append(np.cumsum(weight[order][::-1])[::-1], 0) + 1
        limits = found[order] * (1 + _ROUNDING) + _ROUNDING**2
        limits, logs = limits.astype(np.float32), np.log(beyond / beyond[0]).astype(np.float32)

        scores, chances = -logs[np.searchsorted(limits, found)], held.probabilities
        mean, weighted = np.average(scores, weights=weight), chances.T * weight
        gram = weighted @ chances + _SHRINKAGE * np.eye(classes)
        slopes = mean + np.linalg.solve(gram, weighted @ (scores - mean))
        return cls(gaussians, scales, limits.astype(np.float64), logs, slopes)

    def __call__(self, points: Array, rows: Views) -> Array:
        found = self.gaussians.distances(points, rows.predicted) * self.class_scales[rows.predicted]
        logs = self.log_p_values[self.distances.searchsorted(found)]
        return -logs - rows.probabilities @ self.slopes


@dataclass(frozen=True, eq=False)
class Regime:
    """Rows on which the bundle's limit is known to hold."""

    scores: list[DriftScore]
    """One for each view."""
    rows: float
    """The effective number of held-out rows."""

    @classmethod
    def of_halves(cls, rows: Views, sampling: Sampling) -> Self:
        """Describe some rows, in two or more groups if they have any, by splitting them."""
        units = np.arange(len(rows.predicted))
        if sampling.groups is not None:
            units = np.unique(sampling.groups, return_inverse=True)[1]
        held = np.random.default_rng(0).permutation(units.max() + 1)[units] % 2 == 0
        return cls.of(rows.where(~held), rows.where(held), (sampling[~held], sampling[held]))

    @classmethod
    def of(cls, fit: Views, held: Views, samplings: tuple[Sampling, Sampling]) -> Self:
        """Describe some rows, which come in two parts."""
        first, second = (
            _in_rows(sampling, len(part.predicted))
            for sampling, part in zip(samplings, (fit, held), strict=True)
        )
        scores = [DriftScore.of(at, fit, held, (first, second)) for at in range(len(held.points))]
        return cls(scores, samplings[1].size(len(second)))

    @property
    def tolerance(self) -> float:
        """The mean score that the guard tolerates, with two standard errors of the regime's own."""
        return _TOLERATED + 2 / max(self.rows, 1) ** 0.5

    def p_value(self, mean: float, rows: float) -> float:
        """The chance that so many usual rows have a mean score this far from 0, in any view."""
        sizes = max(rows, 1), max(self.rows, 1)
        variance, largest = sum(1 / size for size in sizes), np.log1p(self.rows) / min(sizes)
        return len(self.scores) * bennett_bound(abs(mean), variance, largest)


@dataclass(eq=False, kw_only=True)
class Baseline(Estimator):
    """The fit's regime, any later one that labels have cleared, and the usual probabilities.

    `masses_` has the share of rows in each bin of confidence and each true class, as the
    probabilities give it, and `edges_` bounds those bins. `labels_` is the effective number of
    labels that tested the probabilities, and `is_calibrated_` says if they passed.
    """

    name = "baseline"

    guard: bool = setting(
        False,
        FLAG,
        "Stop accepting while recent rows are unlike those that the limit was certified on. New "
        "projects set it.",
    )

    def fit(self, regime: Regime, probabilities: Array, labels: Array, sampling: Sampling) -> Self:
        """Take the fit's regime, and the bundle's probabilities on its held-out rows."""
        self.regimes_ = [regime]
        return self._describe(probabilities, labels, sampling)

    def with_regime(self, regime: Regime) -> Self:
        """A copy with this regime beside the fit's, in place of any other."""
        (moved := copy.copy(self)).regimes_ = [self.regimes_[0], regime]
        return moved

    def with_probabilities(
        self, probabilities: Array, labels: Array | None, sampling: Sampling
    ) -> Self:
        """A copy for a bundle whose probabilities suit these rows, which may lack labels."""
        return copy.copy(self)._describe(probabilities, labels, sampling)

    @property
    def views(self) -> int:
        """2 if the fit had features, and otherwise 1."""
        return len(self.regimes_[0].scores)

    @property
    def class_shares(self) -> Array:
        """The mean probabilities, against which label shift is measured."""
        return self.masses_.sum(axis=0)

    def scores(self, rows: Views) -> Array:
        """Drift scores, (n, regimes, views). Without features, the logits' stand in for those."""
        found = np.empty((len(rows.predicted), len(self.regimes_), self.views), np.float32)
        for at, regime in enumerate(self.regimes_):
            for view, (score, points) in enumerate(zip(regime.scores, rows.points, strict=False)):
                found[:, at, view:] = score(points, rows)[:, None]
        return found

    def have_drifted(self, scores: Array, weights: Array | None = None) -> bool:
        """Whether rows with these `scores`, taken as a whole, are beyond every regime."""
        means = np.average(scores, axis=0, weights=weights).max(axis=1)
        return all(means > [regime.tolerance for regime in self.regimes_])

    def _describe(self, probabilities: Array, labels: Array | None, sampling: Sampling) -> Self:
        weights, confidence = _in_rows(sampling, len(probabilities)), row_max(probabilities)
        self.edges_ = np.quantile(confidence, np.arange(1, _BINS) / _BINS) + _ROUNDING**2
        self.masses_ = np.zeros((_BINS, probabilities.shape[1]))
        mass = probabilities * (weights / len(weights))[:, None]
        np.add.at(self.masses_, self.edges_.searchsorted(confidence), mass)
        if labels is not None:
            self.labels_ = sampling.size(len(labels))
            self.is_calibrated_ = _is_calibrated(probabilities, labels, sampling)
        return self


def _is_calibrated(probabilities: Array, labels: Array, sampling: Sampling) -> bool:
    """Whether they give the right accuracy on average, and with two classes the right rates."""
    events = [probabilities.argmax(axis=1), *[np.ones_like(labels)] * (probabilities.shape[1] == 2)]
    for event in events:
        chances = at_labels(probabilities, event)
        gap, error = sampling.mean_and_error((labels == event) - chances)
        expected = (sampling.mean(chances * (1 - chances)) / sampling.size(len(labels))) ** 0.5
        if abs(gap) > _CLEAR_GAP * max(error, expected):
            return False
    return True


def _in_rows(sampling: Sampling, count: int) -> Array:
    """Weights whose mean is 1."""
    weights = sampling.weigh(np.ones(count))
    return weights / weights.mean()
