"""Nonparametric calibrators of one score: isotonic regression, histogram binning and splines."""

from dataclasses import dataclass

import numpy as np

from ...core.estimator import setting, whole
from ...core.namespace import namespace_of
from ...core.numerics import WIDEST_GAP, Array
from ...core.statistics.calibration import Bins, equal_mass_edges
from .base import Calibrator, as_masked_logits
from .sample import Sample

_SPLINE_POINTS = 1000
_TIE_BREAK = 1e-9


def _against_the_rest(logits: Array) -> tuple[Array, Array, Array]:
    """The class that the curve is about, its log-odds, and how the others share the rest."""
    xp = namespace_of(logits)
    event = xp.full(logits, 1) if logits.shape[1] == 2 else xp.argmax(logits)
    logs = xp.maximum(xp.log_softmax(logits), -WIDEST_GAP)
    own, others = xp.at_labels(logs, event), xp.put(logs, event, -np.inf)
    top = xp.row_max(others)
    shares = xp.exp(others - top[:, None])
    total = xp.row_sum(shares)
    return event, own - top - xp.log(total), shares / total[:, None]


@dataclass(eq=False, kw_only=True)
class Curve(Calibrator):
    """Maps class 1's probability, or with more classes the top one's, to an observed rate.

    The other classes share what is left in their old proportions. No rate is exactly 0 or 1,
    and where the curve is flat the rows keep their order.
    """

    def trace(self, table: Bins) -> tuple[Array, Array]:
        """The curve's log-odds and rates, from one bin per distinct log-odds, in order."""
        raise NotImplementedError

    def rate_at(self, odds: Array) -> Array:
        """The curve's value at some log-odds."""
        return namespace_of(odds).interp(odds, self.odds_, self.rates_)

    def learn(self, sample: Sample) -> None:
        event, odds, _ = _against_the_rest(sample.logits)
        distinct, group = np.unique(odds, return_inverse=True)
        table = Bins.of(group, odds, sample.labels == event, sample.weights)
        self.odds_, rates = self.trace(Bins(table.weight, distinct, table.observed))
        least = 0.5 / (sample.size + 1)
        self.rates_, self.tie_break_ = np.clip(rates, least, 1 - least), _TIE_BREAK

    def transform(self, logits: Array, features: Array | None) -> Array:
        xp = namespace_of(logits)
        event, odds, shares = _against_the_rest(logits)
        rates = self.rate_at(odds)
        if tie_break := getattr(self, "tie_break_", 0):  # a flat stretch would tie its rows
            rates = rates + tie_break * rates * (1 - rates) * xp.arcsinh(odds)
        shares *= (1 - rates)[:, None]
        return as_masked_logits(xp.put(shares, event, rates), logits)


@dataclass(eq=False, kw_only=True)
class Isotonic(Curve):
    """Isotonic regression (Zadrozny and Elkan 2002), interpolated between its steps' centres.

    Pseudo-counts smooth its ends: half a positive at the lowest score, and half a negative at the
    highest.
    """

    name = "isotonic"

    def trace(self, table: Bins) -> tuple[Array, Array]:
        from scipy.optimize import isotonic_regression

        weight, hits = table.weight.copy(), table.weight * table.observed
        hits[0] += 0.5
        np.add.at(weight, [0, -1], 0.5)
        fit = isotonic_regression(hits / weight, weights=weight)
        steps = np.concatenate([[0], np.cumsum(np.diff(fit.x) > 1e-12)])
        pooled = Bins.of(steps, table.forecast, fit.x, table.weight)
        return pooled.forecast, pooled.observed


@dataclass(eq=False, kw_only=True)
class Histogram(Curve):
    """The observed rate in bins that hold equally many rows (Zadrozny and Elkan 2001)."""

    name = "histogram"

    bins: int = setting(15, whole(1))

    def trace(self, table: Bins) -> tuple[Array, Array]:
        edges = equal_mass_edges(table.forecast, table.weight, self.bins)
        edges = edges[edges < table.forecast[-1]]
        groups = np.searchsorted(edges, table.forecast)
        pooled = Bins.of(groups, table.forecast, table.observed, table.weight)
        # Edges lie midway between fit rows, where rounding cannot move a row across one.
        following = table.forecast[np.searchsorted(table.forecast, edges, side="right")]
        rates = (pooled.observed * pooled.weight + 0.5) / (pooled.weight + 1)
        return (edges + following) / 2, rates

    def rate_at(self, odds: Array) -> Array:
        xp = namespace_of(odds)
        return xp.take(self.rates_, xp.searchsorted(self.odds_, odds))


@dataclass(eq=False, kw_only=True)
class Spline(Curve):
    """The slope of a spline through cumulative accuracy, by quantile of score (Gupta et al. 2021).

    The spline is fitted to cumulative accuracy less cumulative score, and corrects the score.
    Isotonic regression then flattens any stretch where the curve would fall.
    """

    name = "spline"

    knots: int = setting(6, whole(3))

    def trace(self, table: Bins) -> tuple[Array, Array]:
        from scipy.interpolate import CubicSpline
        from scipy.optimize import isotonic_regression
        from scipy.special import expit

        share = table.weight / table.weight.sum()
        quantiles = np.concatenate([[0], np.cumsum(share)])
        surplus = np.concatenate([[0], np.cumsum(share * (table.observed - expit(table.forecast)))])
        grid = np.linspace(0, 1, _SPLINE_POINTS)
        basis = CubicSpline(np.linspace(0, 1, self.knots), np.eye(self.knots), bc_type="natural")
        heights, *_ = np.linalg.lstsq(basis(grid), np.interp(grid, quantiles, surplus))
        kept = np.unique(np.searchsorted(quantiles[1:-1], grid))
        middles = quantiles[kept] + share[kept] / 2
        rates = expit(table.forecast[kept]) + basis(middles, 1) @ heights
        return table.forecast[kept], isotonic_regression(rates).x
