"""The clusters of the fit rows' features."""

from pathlib import Path

from ..bundle.saving import MANIFEST, load
from ..clustering import Clustering
from ..config.params import Params
from ..core.rows import Rows


def fit_clusters(rows: Rows, params: Params) -> Clustering | None:
    """Cluster the rows' features, if they have any.

    Args:
        rows: The fit rows, from `read_sample`.
        params: The settings. It reads `cluster` and `seed`.

    Returns:
        The clustering, which `calibrant.save` can store, or None.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, pipeline
        >>> logits, labels = example_scores(500)
        >>> np.savez("scores.npz", logits=logits, labels=labels, features=logits)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> clustering = pipeline.fit_clusters(pipeline.read_sample(path, params), params)
        >>> clustering.predict(logits[:5]).shape
        (5,)
    """
    if rows.features is None:
        return None
    kind, asked = rows.schema.feature_kind, params.cluster.model_dump()
    clustering = Clustering(
        categorical=kind == "leaves", columns=kind == "columns", seed=params.seed, **asked
    )
    return clustering.fit(rows.features, rows.counts)


def load_clusters(folder: Path) -> Clustering | None:
    """The clustering that was saved in a folder, if one was.

    Args:
        folder: Where the result of `fit_clusters` would have been saved.

    Example:
        >>> from pathlib import Path
        >>> from calibrant import pipeline
        >>> pipeline.load_clusters(Path("build/clusters")) is None  # nothing was saved there
        True
    """
    return load(folder) if (folder / MANIFEST).exists() else None
