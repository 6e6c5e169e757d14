"""The command that makes a paper's tables: `compare`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from ..adapters.files.params import project_params
from ..adapters.files.predictions.pairs import Pair, pair_files, stream_test_rows
from ..adapters.reports.comparison import check_output
from ..adapters.system.console import with_progress
from ..api.comparison import run_comparison
from ..core.rows import Rows, concatenate
from ..engine.compare.plan import DEFAULT_METHODS, Plan
from ..engine.compare.splits import Dataset
from .context import LabelledBatches, advising_on, params_for, read
from .options import Alphas, Json, Output, Reading, with_reading_options


@with_reading_options
def compare(
    files: Annotated[
        list[Path],
        typer.Argument(help="Predictions files, or .npz files with fit_ and test_ arrays."),
    ],
    reading: Reading,
    method: Annotated[
        list[str] | None,
        typer.Option(
            help="A calibrator, with any options as in smart:plain=true. By default: "
            f"{', '.join(DEFAULT_METHODS)}."
        ),
    ] = None,
    score: Annotated[
        list[str] | None,
        typer.Option(
            help="A conformal score, with any options as in raps:penalty=0.2. By default: lac, "
            "aps, raps, saps."
        ),
    ] = None,
    energy: Annotated[
        bool | None, typer.Option(help="Reweight the scores by energy. By default, both ways.")
    ] = None,
    alpha: Alphas = None,
    seeds: Annotated[int, typer.Option(help="How many splits to draw.")] = 5,
    fit_rows: Annotated[
        int | None,
        typer.Option(help="The rows to fit on: half, or all if the test rows are apart."),
    ] = None,
    test: Annotated[
        list[Path] | None,
        typer.Option(help="A file to test on, such as a shifted one. Give one for each file."),
    ] = None,
    bins: Annotated[int, typer.Option(help="The bins of each ECE.")] = 15,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .md, .csv or .tex file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare calibrators and conformal scores, as mean ± standard deviation over seeds."""
    project_params()  # imports a project's plugins, which a method may name
    plan = Plan.of(method or None, score or None, energy, alpha or None, seeds, fit_rows, bins)
    if output:
        label_files = [Path(reading["label_file"])] if "label_file" in reading else []
        check_output(output, [*files, *(test or ()), *label_files])
    out = Output(as_json)
    pairs = pair_files(files, test or [])
    datasets = [_dataset(name, pair, reading, out) for name, pair in pairs.items()]
    comparison = run_comparison(datasets, plan, output)
    lines = [str(comparison), *[f"\nTables: {output}"] * bool(output)]
    out.show({**comparison.as_data(), "output": output and str(output)}, lines)


def _dataset(name: str, pair: Pair, reading: Reading, out: Output) -> Dataset:
    params = params_for(pair.fit, reading)
    with advising_on(pair.fit, params.data):
        fit = _labelled(read(params, out, keyed=True), pair.fit)
    if pair.test is None:
        return Dataset.of(name, fit)
    batches = stream_test_rows(pair.test, fit, params.data, out.tell)
    test = _labelled(with_progress(batches, f"Reading {pair.test.name}"), pair.test)
    return Dataset.of(name, fit, test)


def _labelled(batches: Iterable[Rows], path: Path) -> Rows:
    return concatenate(labelled := LabelledBatches(batches, path)).with_label_bias(labelled.bias)
