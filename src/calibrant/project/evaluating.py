"""What the `evaluate` stage needs besides its test rows, and the files that it writes."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from .. import sources
from ..config.params import Params
from ..core.files import write_json
from ..core.rows import Rows
from ..evaluation.records import EvaluationRecord


def out_of_distribution(params: Params) -> Iterator[Rows] | None:
    """The model's outputs on `evaluate.ood`, if it is set.

    Args:
        params: The settings. The file is read as `data` and `model` say, without its labels.

    Returns:
        Batches for `pipeline.evaluate`, or None.

    Example:
        >>> import numpy as np
        >>> from calibrant import config, example_scores, pipeline
        >>> np.savez("odd.npz", logits=example_scores(50)[0] - 20)
        >>> params = config.Params(evaluate={"ood": "odd.npz"})
        >>> [len(rows) for rows in pipeline.out_of_distribution(params)]
        [50]
    """
    return _extracted(params.evaluate.ood, params) if params.evaluate.ood else None


def _extracted(path: str, params: Params) -> Iterator[Rows]:
    from ..io.predictions.contracts import where_present
    from ..io.stored_rows import stream_rows

    is_table = Path(path).is_file() and params.data.segments
    present = where_present(Path(path), params.data).segments if is_table else []
    needed = [name for name in params.data.segments if name in (params.conformal.per, *present)]
    unread = dict.fromkeys(("id", "label", "weight", "group", "time"))
    bare = unread | {"segments": needed, "ignore_labels": True}
    data = params.data.model_copy(update={**bare, "path": path})
    Path(".calibrant").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=".calibrant") as folder:  # where Dask workers can reach it
        output = Path(folder, "rows.parquet")
        sources.extract(data, params.model, params.compute, output, Path(folder, "shards"))
        yield from stream_rows(output)


def write_plot_data(evaluation: EvaluationRecord, folder: Path) -> None:
    """Write the points that `dvc plots show` draws.

    Args:
        evaluation: What `pipeline.evaluate` returned.
        folder: Where to write a JSON file for each curve.

    Example:
        >>> from pathlib import Path
        >>> import calibrant
        >>> from calibrant import pipeline
        >>> bundle = calibrant.fit(*calibrant.example_scores(), methods=["temperature"])
        >>> pipeline.write_plot_data(bundle.evaluation, Path("plots"))
        >>> sorted(path.name for path in Path("plots").iterdir())
        ['calibrated.json', 'risk_coverage.json', 'uncalibrated.json']
    """
    for name, points in evaluation["reliability"].items():
        write_json(folder / f"{name}.json", points)
    write_json(folder / "risk_coverage.json", evaluation["risk_coverage"])
