"""The clusters of the fit rows' features."""

from pathlib import Path

from ..bundle.saving import MANIFEST, load
from ..clustering import Clustering
from ..config.params import Params
from ..core.rows import Rows


def fit_clusters(rows: Rows, params: Params) -> Clustering | None:
    """Cluster the rows' features, if they have any."""
    if rows.features is None:
        return None
    categorical = rows.schema.feature_kind == "leaves"
    clustering = Clustering(
        categorical=categorical, seed=params.seed, **params.cluster.model_dump()
    )
    return clustering.fit(rows.features, rows.weights)


def load_clusters(folder: Path) -> Clustering | None:
    """The clustering that was saved in a folder, if one was."""
    return load(folder) if (folder / MANIFEST).exists() else None
