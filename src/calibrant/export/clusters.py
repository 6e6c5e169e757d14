"""The twin of `Clustering.distances`."""

import numpy as np

from ..clustering import FARTHEST, Clustering, Scaling
from ..core import hashing
from .arithmetic import scramble
from .graph import Value

_BITS = np.arange(64) ^ 7  # in the order in which NumPy unpacks them


def distances(clustering: Clustering, features: Value) -> Value:
    """Each row's squared distance to each centre."""
    points = _leaf_codes(features, clustering.n_features_) if clustering.categorical else features
    if clustering.scaling is not None:
        points = _scaled(clustering.scaling, features)
    points -= clustering.mean_
    points = points.is_nan().pick(0, points)
    if clustering.axes_ is not None:
        points @= clustering.axes_
    lengths = (points * points).sum() + (clustering.centres_**2).sum(axis=1)
    return (lengths - 2 * points @ clustering.centres_.T).at_least(0)


def _scaled(scaling: Scaling, features: Value) -> Value:
    values = features.columns(scaling.sources.tolist())
    scaled = values.is_nan().pick(0, (values - scaling.means) / scaling.deviations)
    flags = values.equals(scaling.codes).to(np.float64)
    return scaled.clip(-FARTHEST, FARTHEST) * np.isnan(scaling.codes) + flags


def _leaf_codes(features: Value, count: int) -> Value:
    codes = scramble(features.to(np.int64) ^ hashing.scramble(np.arange(count)).view(np.int64))
    shifted = (codes.to(np.uint64).shaped(0, count, 1) >> _BITS).to(np.int64)
    return shifted.op("BitwiseAnd", shifted.like(1)).to(np.float64).sum().flat()
