"""The commands that fit, judge and apply a bundle on a file, with or without a project."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ..core.errors import InputError
from ..evaluation import summary
from ..evaluation.figures import probability_figures
from ..evaluation.outcomes import Scored, score_raw
from ..evaluation.records import EvaluationRecord
from ..interface.one_step import REPORT, fit_to_folder
from ..interface.scoring import score_to_file
from ..reporting import words
from .context import (
    Labelled,
    advising_on,
    applies,
    find_bundle,
    params_for,
    read,
    read_for,
    require_bundle,
    with_id_prefix,
)
from .decision_options import Alphas, AuditRate, Costs, MaxError, MinPrecision, MinRecall, decisions
from .options import (
    File,
    Json,
    Model,
    Output,
    Reading,
    with_reading_options,
)


def _judged(evaluation: EvaluationRecord) -> dict[str, Any]:
    """The JSON of a bundle's figures."""
    whole = {
        key: v
        for key, v in evaluation.items()
        if key in ("verdict", "findings", "promises", "bands")
    }
    return {**summary.headline(evaluation), **whole, "positive": evaluation["bundle"]["positive"]}


@with_reading_options
def evaluate(
    file: File,
    reading: Reading,
    model: Model = None,
    raw: Annotated[bool, typer.Option("--raw", help="In a project, apply no bundle.")] = False,
    bins: Annotated[int | None, typer.Option(help="The bins of ECE: 15.")] = None,
    as_json: Json = False,
) -> None:
    """Say how miscalibrated a file's scores are, and what a bundle makes of them."""
    out = Output(as_json)
    params = params_for(file, reading, evaluate={"bins": bins})
    bundle = None if raw else find_bundle(model, params)
    if bundle and model is None and not applies(bundle, params):
        bundle = None
    if bundle is None:
        rows = Labelled(read(params, out, answers_ok=True), file)
        with advising_on(file, params.data):
            scored = Scored.join(map(score_raw, rows))
        place = rows.schema.positive(np.bincount(scored.label, scored.weight, 2))
        is_event = place is not None and rows.schema.scores != "confidence"
        positive = rows.schema.classes[place] if place is not None and is_event else None
        figures = probability_figures(scored.about(place), params.evaluate.bins, is_event)
        facts = {"positive": positive, "unlabelled": rows.unlabelled}
        out.show({**figures, **facts}, words.describe_model(figures, positive))
        return
    rows = Labelled(read_for(bundle, params, out, needs_labels=True), file)
    evaluation = summary.evaluate(bundle, rows, params.evaluate.bins)
    lines = words.describe_figures(
        evaluation, "rows, which flatter the bundle if it learned from them"
    )
    out.show(
        {**evaluation["calibrated"], **_judged(evaluation), "unlabelled": rows.unlabelled}, lines
    )


@with_reading_options
def fit(
    file: File,
    reading: Reading,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the bundle.")],
    method: Annotated[
        list[str] | None, typer.Option(help="A calibrator to compare, in place of the usual ones.")
    ] = None,
    alpha: Alphas = None,
    per: Annotated[str | None, typer.Option(help="Cover each class, cluster or segment.")] = None,
    max_error: MaxError = None,
    keep_prediction: Annotated[
        bool | None, typer.Option("--keep-prediction", help="Never change the predicted class.")
    ] = None,
    logits_only: Annotated[
        bool | None, typer.Option("--logits-only", help="Need no features or segments to predict.")
    ] = None,
    correct_segments: Annotated[
        bool | None, typer.Option(help="Correct the probabilities by segments that show a need.")
    ] = None,
    costs: Costs = None,
    min_recall: MinRecall = None,
    min_precision: MinPrecision = None,
    audit_rate: AuditRate = None,
    as_json: Json = False,
) -> None:
    """Fit the best bundle for a file, and write its report."""
    out = Output(as_json)
    params = params_for(
        file,
        reading,
        fit={"methods": dict.fromkeys(method) if method else None},
        select={
            "keep_prediction": keep_prediction,
            "logits_only": logits_only,
            "correct_segments": correct_segments,
        },
        conformal={"alpha": alpha or None, "per": per},
        decisions=decisions(max_error, costs, min_recall, min_precision, audit_rate),
    )
    rows = Labelled(read(params, out, keyed=True), file)
    with advising_on(file, params.data):
        evaluation = fit_to_folder(rows, output, params)
    places = {"bundle": str(output), "report": str(output / REPORT)}
    facts = {"method": evaluation["bundle"]["method"], "unlabelled": rows.unlabelled}
    lines = [*words.describe_figures(evaluation), f"Bundle: {output}", f"Report: {output / REPORT}"]
    out.show({**_judged(evaluation), **facts, **places}, lines)


@with_reading_options
def predict(
    file: File,
    reading: Reading,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .csv, .parquet or .jsonl file.")
    ],
    model: Model = None,
    alpha: Annotated[float | None, typer.Option(help="Which of the bundle's α to use.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="A Dask scheduler's address.")] = None,
    as_json: Json = False,
) -> None:
    """Write each row's calibrated probabilities, prediction set and decision."""
    if output.resolve() == file.resolve():
        raise InputError(f"{output} is the input. Name another file, so that the scores are kept.")
    out = Output(as_json)
    params = params_for(file, reading, compute={"scheduler": scheduler})
    bundle = require_bundle(model, params)
    rows, prefix = with_id_prefix(
        bundle, read_for(bundle, params, out, ("weight", "group")), params
    )
    counts = score_to_file(bundle, rows, output, alpha, params.compute.scheduler, prefix)
    line = "Wrote {rows:,} row(s) to {output}: {accepted:,} accepted, {unfamiliar:,} unfamiliar"
    line += ", {audited:,} to audit." if bundle.audit_share else "."
    out.show(counts | {"output": str(output)}, [line.format(output=output, **counts)])
