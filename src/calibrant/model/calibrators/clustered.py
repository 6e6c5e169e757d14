"""A calibrator for each cluster of the model's own representation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from ...core.estimator import FLAG, INFINITE, NONE, NOT_NEGATIVE, POSITIVE, one_of, setting, whole
from ...core.namespace import NUMPY, namespace_of
from ...core.numerics import Array, weighted_quantiles
from ...core.statistics.metrics import log_losses
from ..clustering import ALGORITHMS, Clustering
from .base import Calibrator, as_masked_logits
from .linear import Beta, Dirichlet, LinearCalibrator, Platt, Prior, Scale, Vector
from .sample import Sample

BASES: dict[str, type[LinearCalibrator]] = {
    "temperature": Scale,
    "platt": Platt,
    "beta": Beta,
    "vector": Vector,
    "dirichlet": Dirichlet,
}

_COUNTS = (4, 12, 32, 80)
_SHRINKAGES = (1.0, 5.0, 30.0)
_FOLDS = 3
_ROWS_PER_CLUSTER = 20
_LEAST_SHARE = 0.01  # a row with a smaller membership is left out of a cluster's fit
_MOST_TUNING_ROWS, _MOST_TUNING_CELLS = 20_000, 1_000_000


class _Choice(NamedTuple):
    loss: float
    clusters: int | None
    shrinkage: float


@dataclass(eq=False, kw_only=True)
class Clustered(Calibrator):
    """Fits a `base` map per cluster of the features, after Lavi et al., arXiv 2510.19328.

    A row belongs to cluster j with share `r_j = softmax(-‖h - centre_j‖² / s)`, where s is
    `softness` times the median squared distance to the nearest centre. Cluster j's parameters
    minimise `Σ r_j·NLL + shrinkage·‖θ_j - θ_global‖²`, and the prediction is `Σ_j r_j·p_j`.
    These equations are ours, and not the paper's.

    Cross-validation chooses whichever of `clusters` and `shrinkage` is None, with one cluster as
    a candidate. With `assignment="hard"` a row has one cluster, and the elbow rule counts them.
    The default `base` is Platt for two classes and a temperature for more.
    """

    name = "clustered"

    base: str | None = setting(None, one_of(*BASES) | NONE)
    clusters: int | None = setting(None, whole(1) | NONE)
    shrinkage: float | None = setting(None, NOT_NEGATIVE | INFINITE | NONE)
    assignment: str = setting("soft", one_of("soft", "hard"))
    softness: float = setting(0.7, POSITIVE)
    algorithm: str = setting("kmeans", ALGORITHMS)
    dimensions: int = setting(32, whole(1))
    categorical: bool = setting(False, FLAG)
    scale_columns: bool = setting(False, FLAG)
    seed: int = setting(0, whole(0))

    @property
    def keeps_prediction(self) -> bool:
        return self.base == "temperature"

    @property
    def needs_features(self) -> bool:
        return True

    def objection(self, sample: Sample) -> str | None:
        if sample.features is None:
            return "clustered needs features (activations, SHAP values or leaves), and got none."
        return self._make_base(sample).objection(sample)

    def tuned(self, sample: Sample) -> Self:
        _, clusters, shrinkage = self._choose(sample)
        return self.clone().set_params(clusters=clusters, shrinkage=shrinkage)

    def learn(self, sample: Sample) -> None:
        sample = sample.merged()
        _, clusters, self.shrinkage_ = self._choose(sample)
        self._learn_shared(sample, clusters)
        self.parameters_ = self._solve(sample, self.memberships(sample.features), self.shrinkage_)

    def transform(self, logits: Array, features: Array | None) -> Array:
        mixture = self._mix(self.parameters_, logits, self.memberships(features))
        return as_masked_logits(mixture, logits)

    def memberships(self, features: Any) -> Array:
        """Each row's share in each cluster, (n, k)."""
        if (xp := namespace_of(features)) is NUMPY:
            features = self.clustering_.checked(features)
        nearness = -self.clustering_.transform(features)
        if self.assignment == "hard":
            return xp.take(np.eye(nearness.shape[1]), xp.argmax(nearness))
        return xp.softmax(nearness, self.softness * self.spread_)

    def _make_base(self, sample: Sample) -> LinearCalibrator:
        return BASES[self.base or ("platt" if sample.classes == 2 else "temperature")]()

    def _learn_shared(self, sample: Sample, clusters: int | None) -> None:
        """Learn all that does not depend on the shrinkage."""
        self.base_ = self._make_base(sample).fit_sample(sample)
        self.clustering_ = Clustering(
            clusters=clusters,
            algorithm=self.algorithm,
            dimensions=self.dimensions,
            categorical=self.categorical,
            columns=self.scale_columns,
            seed=self.seed,
        ).fit(sample.features, sample.weights)
        distances = self.clustering_.distances(sample.features)
        median = weighted_quantiles(distances.min(axis=1), sample.weights, np.array(0.5))
        self.spread_ = max(float(median), 1e-6 * float(distances.mean()), 1e-30)

    def _solve(self, sample: Sample, shares: Array, shrinkage: float) -> Array:
        parameters = np.stack([self.base_.parameters_] * shares.shape[1])
        if shares.shape[1] == 1 or shrinkage == math.inf:
            return parameters
        inputs = self.base_.inputs(sample.logits)
        # Never less than the base's own penalty, which keeps a one-class cluster finite.
        strength = np.maximum(self.base_.prior(sample.classes).strength, shrinkage)
        prior = Prior(self.base_.parameters_, strength)
        for cluster, share in enumerate(shares.T):
            rows = np.flatnonzero(share > _LEAST_SHARE)
            if len(rows):
                weights = sample.weights[rows] * share[rows]
                members = Sample(sample.logits[rows], sample.labels[rows], weights)
                parameters[cluster] = self.base_.solve(members, inputs[rows], prior, 1e-6)
        return parameters

    def _mix(self, parameters: Array, logits: Array, shares: Array) -> Array:
        """The clusters' probabilities, averaged by each row's memberships."""
        xp, inputs = namespace_of(logits), self.base_.inputs(logits)

        def weighted(own: Array, share: Array, rows: Array | slice) -> Array:
            scores = xp.keep_masks(self.base_.forward(own, inputs[rows]), logits[rows])
            return share[rows][:, None] * xp.softmax(scores)

        mixture = xp.zeros(logits, logits.shape[1])
        for cluster, own in enumerate(xp.asarray(parameters)):
            share = shares[:, cluster]
            mixture = xp.add_where(mixture, share > 1e-9, partial(weighted, own, share))
        return mixture

    def _choose(self, sample: Sample) -> _Choice:
        """Try ever more clusters, until two counts in a row bring no gain."""
        counts: list[int | None] = [self.clusters]
        if self.clusters is None and self.assignment == "soft":
            counts = [1, *(k for k in _COUNTS if k * _ROWS_PER_CLUSTER <= sample.size)]
        shrinkages = _SHRINKAGES if self.shrinkage is None else (self.shrinkage,)
        if len(counts) == len(shrinkages) == 1:
            return _Choice(0, counts[0], shrinkages[0])

        most = min(_MOST_TUNING_ROWS, _MOST_TUNING_CELLS // sample.classes)
        folds = list(sample[:most].folds(_FOLDS, self.seed))  # merging has shuffled the rows
        tried: list[_Choice] = []
        for count in counts:
            losses = np.zeros(len(shrinkages))
            for train, held in folds:
                losses += self.clone()._held_out_losses(train, held, count, shrinkages)
            tried.append(_Choice(losses.min(), count, shrinkages[losses.argmin()]))
            if len(tried) > 3 and min(tried[-2:]) > min(tried[:-2]):
                break
        return min(tried)

    def _held_out_losses(
        self, train: Sample, held: Sample, clusters: int | None, shrinkages: Sequence[float]
    ) -> list[float]:
        self._learn_shared(train, clusters)
        train_shares, held_shares = map(self.memberships, (train.features, held.features))
        fits = [self._solve(train, train_shares, shrinkage) for shrinkage in shrinkages]
        mixtures = (self._mix(parameters, held.logits, held_shares) for parameters in fits)
        return [float(held.weights @ log_losses(mixture, held.labels)) for mixture in mixtures]
