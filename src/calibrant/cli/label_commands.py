"""The commands for rows whose labels are yet to come: `sample` and `estimate`."""

from typing import Annotated

import typer

from ..adapters.files.results import write_results
from ..adapters.late_labels import read_labelled_sample
from ..core.errors import InputError, counted, warn
from ..engine.estimates.sampling import INCLUSION, choose, estimate_with
from ..engine.estimates.unlabelled import estimate_from
from .context import base_model_of, params_for, read_for, require_bundle
from .options import File, Json, Model, Output, Reading, ResultFile, Sample, with_reading_options


@with_reading_options
def sample(
    file: File,
    reading: Reading,
    output: ResultFile,
    count: Annotated[int, typer.Option("--rows", "-n", help="How many rows to pick.")] = 200,
    model: Model = None,
    seed: Annotated[int | None, typer.Option(help="Another gives another draw.", min=0)] = None,
    as_json: Json = False,
) -> None:
    """Pick the rows that are most worth labelling, for `estimate`, `fit` or the loop."""
    if output.exists():
        raise InputError(f"{output} exists, and may hold labels. Name another file, or delete it.")
    out, params = Output(as_json), params_for(file, reading)
    bundle = require_bundle(model, params, base_model_of(params))
    rows = read_for(bundle, params, out)
    chosen = choose(bundle, rows, count, params.seed if seed is None else seed)
    if (chosen.ids == chosen.positions.astype(str)).all():
        warn(
            f"The ids are {file}'s row numbers, from 0, so use the sample with that file alone. "
            "The loop can match it only if the file has a column of ids."
        )
    write_results(output, [{"id": chosen.ids.tolist(), INCLUSION: chosen.inclusion}])
    line = (
        f"Wrote {counted(len(chosen.ids), 'row')} to {output}. "
        "Add a `label` column for all of them, and "
        "give the file to `calibrant estimate` as --sample."
    )
    out.show({"rows": len(chosen.ids), "output": str(output)}, [line])


@with_reading_options
def estimate(
    file: File, reading: Reading, model: Model = None, sample: Sample = None, as_json: Json = False
) -> None:
    """Estimate a bundle's accuracy, errors and cost with no labels, or a labelled sample."""
    out, params = Output(as_json), params_for(file, reading)
    bundle = require_bundle(model, params, base_model_of(params))
    rows = read_for(bundle, params, out)
    if sample is None:
        result = estimate_from(bundle, rows, params.seed)
    else:
        labelled = read_labelled_sample(sample, params.data, bundle.schema)
        result = estimate_with(bundle, rows, labelled, params.seed)
    out.show(result.as_data(), result.describe())
