"""Clusters of rows whose features are similar."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..core.errors import warn
from ..core.estimator import FLAG, NONE, Estimator, one_of, setting, whole
from ..core.inputs.arrays import as_weights
from ..core.inputs.features import as_features, check_kind
from ..core.inputs.plausibility import FeatureProfile
from ..core.namespace import namespace_of
from ..core.numerics import Array

ALGORITHMS = one_of("kmeans", "agglomerative")

_ELBOW_COUNTS = (5, 7, 10, 14, 20, 30, 45, 70, 100)
_ROWS_PER_CLUSTER = 20
_MOST_ROWS = {"kmeans": 20_000, "agglomerative": 3_000}  # Ward's method is quadratic in rows
_FLAGGED_CATEGORIES = 16
_MOST_DEVIATIONS = 4.0  # an outlier must not get a cluster to itself


@dataclass(frozen=True, eq=False)
class Scaling:
    """Puts a table's columns on one scale: numbers are standardised, and categories one-hot."""

    sources: Array
    """The input column of each output."""
    codes: Array
    """The category that each output indicates, or NaN for a number."""
    means: Array
    deviations: Array

    @classmethod
    def of(cls, features: Array, weights: Array, categories: dict[int, Array]) -> Self:
        """Fit it, with an indicator for each of a column's most common `categories`."""
        pairs = [
            (at, code)
            for at in range(features.shape[1])
            for code in categories.get(at, [np.nan])[:_FLAGGED_CATEGORIES]
        ]
        sources, codes = map(np.array, zip(*pairs, strict=True))
        values = features[:, sources].astype(np.float64)
        totals = np.maximum(weights @ ~np.isnan(values), 1e-300)
        means = weights @ np.nan_to_num(values) / totals
        deviations = np.sqrt(weights @ np.nan_to_num(values - means) ** 2 / totals)
        return cls(sources, codes.astype(np.float64), means, np.where(deviations, deviations, 1))

    def apply(self, features: Array) -> Array:
        """The scaled columns. A missing number counts as the mean."""
        xp, values = namespace_of(features), features[:, self.sources]
        scaled = xp.zero_nans((values - xp.asarray(self.means)) / xp.asarray(self.deviations))
        scaled = xp.clip(scaled, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        indicators = xp.float64(values == xp.asarray(self.codes))
        return xp.where(xp.asarray(np.isnan(self.codes)), scaled, indicators)


@dataclass(eq=False, kw_only=True)
class Clustering(Estimator):
    """Centres in feature space, after wide features are cut to their principal components.

    Features are not rescaled, since the sizes of SHAP values and activations carry meaning,
    unless they are a table's `columns`, as they are if any is a category or has missing values.
    `categorical` is for leaf indices, whose values are labels and not quantities. With no number of
    `clusters`, the elbow rule picks one from 5 to 100.
    """

    name = "clustering"

    clusters: int | None = setting(
        None, whole(1) | NONE, "How many clusters; null uses the elbow rule."
    )
    algorithm: str = setting(
        "kmeans", ALGORITHMS, "How rows are grouped: `kmeans` or `agglomerative`."
    )
    dimensions: int = setting(32, whole(1), "Wider features are first cut to this many components.")
    categorical: bool = setting(False, FLAG)
    columns: bool = setting(False, FLAG)
    seed: int = setting(0, whole(0))

    def fit(self, features: Any, sample_weight: Any = None) -> Self:
        """Find the centres of features (n, D)."""
        matrix = as_features(features)
        weights = as_weights(sample_weight, len(matrix))
        most = _MOST_ROWS[self.check_settings().algorithm]
        profile = FeatureProfile.of(matrix, weights)
        is_table = self.columns or bool(profile.categories) or profile.missing.any()
        self.profile_ = profile if is_table else None
        if len(matrix) > most:
            chosen = np.random.default_rng(self.seed).choice(len(matrix), most, replace=False)
            matrix, weights = matrix[chosen], weights[chosen]
        self.n_features_ = matrix.shape[1]
        self.scaling_ = Scaling.of(matrix, weights, profile.categories) if is_table else None
        self._learn_axes(self._encoded(matrix), weights)
        points = self.reduce(matrix)
        count = self.clusters or self._elbow(points, weights)
        self.centres_ = self._centres(points, weights, count)
        return self

    @property
    def scaling(self) -> Scaling | None:
        """How it rescales a table's columns, if it was fitted on such."""
        return getattr(self, "scaling_", None)

    @property
    def profile(self) -> FeatureProfile | None:
        """The ranges, categories and missing shares of those columns in the fit."""
        return getattr(self, "profile_", None)

    def predict(self, features: Any) -> Array:
        """Each row's nearest centre. Cluster 0 was the largest in the fit."""
        return self.distances(features).argmin(axis=1)

    def distances(self, features: Any) -> Array:
        """Each row's squared distance to each centre, (n, k)."""
        return self.transform(self.checked(features))

    def checked(self, features: Any) -> Array:
        """The features as a matrix, once they are known to match the fit's columns."""
        self.check_fitted()
        matrix = as_features(features, columns=self.n_features_)
        for column in self.profile.categories if self.profile else ():
            check_kind(matrix[:, column], True, column)
        if self.scaling is None and np.isnan(matrix).any():
            warn("Some features are missing, though none was in the fit. Each counts as its mean.")
        return matrix

    def transform(self, features: Array) -> Array:
        """`distances` for checked features, in any array namespace."""
        return namespace_of(features).by_blocks(
            lambda rows: _squared_distances(self.reduce(features[rows]), self.centres_),
            features.shape,
        )

    def reduce(self, features: Array) -> Array:
        """The rows as points in the space of the centres."""
        xp = namespace_of(features)
        centred = xp.zero_nans(self._encoded(features) - xp.asarray(self.mean_))
        return centred if self.axes_ is None else centred @ xp.asarray(self.axes_)

    def _encoded(self, features: Array) -> Array:
        """The features as float64 quantities, between which distances make sense."""
        if self.scaling is not None:
            return self.scaling.apply(features)
        xp = namespace_of(features)
        return xp.hashed_projection(features) if self.categorical else xp.float64(features)

    def _learn_axes(self, encoded: Array, weights: Array) -> None:
        self.mean_ = np.average(encoded, axis=0, weights=weights)
        self.axes_: Array | None = None
        if encoded.shape[1] > self.dimensions:
            from sklearn.utils.extmath import randomized_svd

            spread = (encoded - self.mean_) * np.sqrt(weights)[:, None]
            *_, axes = randomized_svd(spread, self.dimensions, n_iter=3, random_state=self.seed)
            self.axes_ = np.ascontiguousarray(axes.T)

    def _centres(self, points: Array, weights: Array, count: int) -> Array:
        points, copies = np.unique(points, axis=0, return_inverse=True)
        weights = np.bincount(copies, weights)
        groups = self._groups(points, weights, count)
        sizes = np.bincount(groups, weights)
        sums = np.column_stack([np.bincount(groups, weights * axis) for axis in points.T])
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        return sums[order] / sizes[order, None]

    def _groups(self, points: Array, weights: Array, count: int) -> Array:
        if count >= len(points):
            return np.arange(len(points))
        from sklearn.cluster import AgglomerativeClustering, KMeans
        from threadpoolctl import threadpool_limits

        if self.algorithm == "agglomerative":
            return AgglomerativeClustering(count).fit_predict(points)
        means = KMeans(count, n_init=1, max_iter=50, tol=1e-3, random_state=self.seed)
        with threadpool_limits(1, "openmp"):  # threads sum in no fixed order
            return means.fit_predict(points, sample_weight=weights)

    def _elbow(self, points: Array, weights: Array) -> int:
        """The count whose inertia lies furthest below the line from the first to the last."""
        counts = np.array([k for k in _ELBOW_COUNTS if k * _ROWS_PER_CLUSTER <= len(points)])
        if len(counts) < 3:
            return max(1, min(_ELBOW_COUNTS[0], len(points) // 2))
        spreads = [
            weights @ _squared_distances(points, self._centres(points, weights, k)).min(axis=1)
            for k in counts
        ]
        line = np.interp(counts, counts[[0, -1]], [spreads[0], spreads[-1]])
        return int(counts[np.argmax(line - spreads)])


def _squared_distances(points: Array, centres: Array) -> Array:
    xp = namespace_of(points)
    lengths = xp.squared_norms(points)[:, None] + xp.asarray((centres**2).sum(axis=1))
    return xp.maximum(lengths - 2 * points @ xp.asarray(centres.T), 0)
