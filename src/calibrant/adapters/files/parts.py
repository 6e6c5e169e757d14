"""The fit, conformal and test rows as Parquet files."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from ...core.rows import Rows
from ...engine.config.params import Params
from ...engine.fit.splitting import PARTS, sample_rows
from .rows import stream_rows, writing_rows


def write_parts(batches: Iterable[dict[str, Rows]], folder: Path) -> dict[str, int]:
    """Stream each part into its own file in a folder, and count its rows.

    Args:
        batches: What `split_rows` yields.
        folder: Where to write `fit.parquet`, `conformal.parquet` and `test.parquet`.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, pipeline
        >>> logits, labels = example_scores(500)
        >>> np.savez("scores.npz", logits=logits, labels=labels)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> batches = pipeline.split_rows(lambda: pipeline.stream_rows(path), params, path)
        >>> counts = pipeline.write_parts(batches, Path("split"))
        >>> list(counts), sum(counts.values())
        (['fit', 'conformal', 'test'], 500)
    """
    with ExitStack() as stack:
        writers = {n: stack.enter_context(writing_rows(folder / f"{n}.parquet")) for n in PARTS}
        for parts in batches:
            for name, rows in parts.items():
                writers[name].add(rows)
    return {name: writer.count for name, writer in writers.items()}


def read_sample(path: Path, params: Params) -> Rows:
    """The rows of one part, or a seeded sample of them if there are more than a fit needs.

    Args:
        path: A file of rows, such as `build/split/fit.parquet`.
        params: The settings. It reads `fit.max_rows` and `seed`.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, pipeline
        >>> logits, labels = example_scores(500)
        >>> np.savez("scores.npz", logits=logits, labels=labels)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> pipeline.read_sample(path, params).logits.shape
        (500, 3)
    """
    return sample_rows(stream_rows(path), params.fit.max_rows, params.seed)
