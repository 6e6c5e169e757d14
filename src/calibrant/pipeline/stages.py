"""Running a function as a DVC stage, and the files that the `evaluate` stage reads and writes."""

import argparse
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import get_type_hints

from ..adapters.files.params import load_params
from ..adapters.sources.extraction import extract
from ..adapters.system.console import plain_errors
from ..adapters.system.privacy import switch_off_telemetry
from ..core.persistence import write_json
from ..core.rows import Rows
from ..engine.config.params import Params
from ..model.bundle.evaluation import EvaluationRecord


def run_stage(function: Callable[..., None]) -> None:
    """Call `function(params, ...)` with the checked settings and the command line's arguments.

    Each argument is converted by its annotation, so paths need only appear in `dvc.yaml`.

    Args:
        function: Takes the settings, then one argument for each on the command line. Bad input ends
            it with one message and exit code 2.

    Example:
        >>> from pathlib import Path
        >>> from calibrant import pipeline
        >>> def main(params, rows: Path):
        ...     pipeline.say(f"There are {len(pipeline.read_sample(rows, params))} rows.")
        >>> pipeline.run_stage(main)  # doctest: +SKIP
    """
    _, *expected = inspect.signature(function).parameters.values()
    types = {one.name: str if one.annotation is one.empty else one.annotation for one in expected}
    # Postponed annotations are text. Only these are resolved, since the others may name what is
    # imported for the type checker alone, as `Path` often is too.
    names = {"Path": Path} | getattr(inspect.unwrap(function), "__globals__", {})
    parser = argparse.ArgumentParser(description=function.__doc__)
    for name, kind in get_type_hints(SimpleNamespace(__annotations__=types), names).items():
        parser.add_argument(name, type=kind)
    arguments = vars(parser.parse_args())
    switch_off_telemetry()
    with plain_errors():
        function(load_params(), **arguments)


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
    return _extract_unlabelled(params.evaluate.ood, params) if params.evaluate.ood else None


def _extract_unlabelled(path: str, params: Params) -> Iterator[Rows]:
    from ..adapters.files.predictions.production import where_present
    from ..adapters.files.rows import stream_rows

    is_table = Path(path).is_file() and params.data.segments
    present = where_present(Path(path), params.data).segments if is_table else []
    needed = [name for name in params.data.segments if name in (params.conformal.per, *present)]
    unread = dict.fromkeys(("id", "label", "weight", "group", "time", "fallback"))
    changes = unread | {"cost_columns": [], "segments": needed, "ignore_labels": True}
    data = params.data.model_copy(update={**changes, "path": path})
    Path(".calibrant").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=".calibrant") as folder:  # where Dask workers can reach it
        output = Path(folder, "rows.parquet")
        extract(data, params.model, params.compute, output, Path(folder, "shards"))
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
