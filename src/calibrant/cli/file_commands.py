"""The commands that work on a predictions file, with or without a project."""

import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import typer

from ..bundle import Bundle
from ..config.loading import project_params
from ..config.params import Params
from ..core.errors import InputError
from ..core.files import write_bytes
from ..core.rows import Rows, concatenate
from ..evaluation import summary
from ..evaluation.figures import probability_figures
from ..evaluation.outcomes import Scored, score_raw
from ..evaluation.records import EvaluationRecord
from ..interface.one_step import REPORT, fit_to_folder
from ..interface.scoring import score_to_file
from ..io.predictions.contracts import id_prefix
from ..io.stored_rows import stream_rows, write_rows
from ..lifecycle import backtest
from ..lifecycle.backtest_results import Backtest
from ..lifecycle.loop import check_once
from ..reporting import words
from ..system.progress import with_progress
from .context import Labelled, applies, find_bundle, params_for, read, read_for, require_bundle
from .options import (
    File,
    Json,
    Model,
    Reading,
    parsed_costs,
    parsed_shares,
    show,
    with_reading_options,
)

Alphas = Annotated[
    list[float] | None, typer.Option("--alpha", help="The share of sets that may miss: 0.1.")
]
MaxError = Annotated[float | None, typer.Option(help="The most errors among accepted rows: 0.02.")]
Costs = Annotated[
    list[str] | None,
    typer.Option(help="What mistakes cost: miss=20,false_alarm=1,review=0.4, or TRUE:ACTION=COST."),
]
MinRecall = Annotated[
    list[str] | None,
    typer.Option(help="The share of positives to flag or review: 0.9, or CLASS=0.9."),
]
MinPrecision = Annotated[
    list[str] | None,
    typer.Option(help="The share of flagged rows to be right: 0.8, or CLASS=0.8."),
]
AuditRate = Annotated[
    float | None, typer.Option(help="The share of rows to mark `audit`, for labelling: 0.05.")
]
Labelling = Annotated[
    str | None,
    typer.Option(help="How rows got labels: fair, by_score or audit. By default it is checked."),
]
MatureAfter = Annotated[
    str | None, typer.Option(help="How long until a label is complete, by --time: 60d.")
]


def _decisions(
    max_error: float | None,
    costs: list[str] | None,
    recall: list[str] | None,
    precision: list[str] | None,
    audit_rate: float | None,
) -> dict[str, Any]:
    return {
        "max_error": max_error,
        "costs": parsed_costs(costs),
        "min_recall": parsed_shares("--min-recall", recall),
        "min_precision": parsed_shares("--min-precision", precision),
        "audit_rate": audit_rate,
    }


def _with_prefix(
    bundle: Bundle, batches: Iterator[Rows], params: Params
) -> tuple[Iterator[Rows], str]:
    """The same batches, and what goes before their ids when the audit is drawn."""
    if bundle.audit_share is None:
        return batches, ""
    first = next(batches)
    prefix = id_prefix(bundle.contract, Path(params.data.path), params.data, first)
    return chain([first], batches), prefix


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
    params = params_for(file, reading, evaluate={"bins": bins})
    bundle = None if raw else find_bundle(model, params)
    if bundle and model is None and not applies(bundle, params):
        bundle = None
    rows = Labelled(read_for(bundle, params) if bundle else read(params, answers_ok=True), file)
    if bundle is None:
        scored = Scored.join(map(score_raw, rows))
        place = rows.schema.positive(np.bincount(scored.label, scored.weight, 2))
        is_event = place is not None and rows.schema.scores != "confidence"
        positive = rows.schema.classes[place] if place is not None and is_event else None
        figures = probability_figures(scored.about(place), params.evaluate.bins, is_event)
        facts = {"positive": positive, "unlabelled": rows.unlabelled}
        show(as_json, {**figures, **facts}, words.describe_model(figures, positive))
        return
    evaluation = summary.evaluate(bundle, rows, params.evaluate.bins)
    lines = words.describe_figures(
        evaluation, "rows, which flatter the bundle if it learned from them"
    )
    show(
        as_json,
        {**evaluation["calibrated"], **_judged(evaluation), "unlabelled": rows.unlabelled},
        lines,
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
        bool | None, typer.Option("--logits-only", help="Need no features to predict.")
    ] = None,
    costs: Costs = None,
    min_recall: MinRecall = None,
    min_precision: MinPrecision = None,
    audit_rate: AuditRate = None,
    as_json: Json = False,
) -> None:
    """Fit the best bundle for a file, and write its report."""
    params = params_for(
        file,
        reading,
        fit={"methods": dict.fromkeys(method) if method else None},
        select={"keep_prediction": keep_prediction, "logits_only": logits_only},
        conformal={"alpha": alpha or None, "per": per},
        decisions=_decisions(max_error, costs, min_recall, min_precision, audit_rate),
    )
    rows = Labelled(read(params, keyed=True), file)
    evaluation = fit_to_folder(rows, output, params)
    places = {"bundle": str(output), "report": str(output / REPORT)}
    facts = {"method": evaluation["bundle"]["method"], "unlabelled": rows.unlabelled}
    lines = [*words.describe_figures(evaluation), f"Bundle: {output}", f"Report: {output / REPORT}"]
    show(
        as_json,
        {**_judged(evaluation), **facts, **places},
        lines,
    )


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
    params = params_for(file, reading, compute={"scheduler": scheduler})
    bundle = require_bundle(model, params)
    rows, prefix = _with_prefix(bundle, read_for(bundle, params, ("weight", "group")), params)
    counts = score_to_file(bundle, rows, output, alpha, params.compute.scheduler, prefix)
    line = "Wrote {rows:,} row(s) to {output}: {accepted:,} accepted, {unfamiliar:,} unfamiliar"
    line += ", {audited:,} to audit." if bundle.audit_share else "."
    show(as_json, counts | {"output": str(output)}, [line.format(output=output, **counts)])


@with_reading_options
def monitor(
    file: File,
    reading: Reading,
    model: Model = None,
    labelling: Labelling = None,
    mature_after: MatureAfter = None,
    as_json: Json = False,
) -> None:
    """Say whether a file's rows have shifted, and whether any labels show harm."""
    params = params_for(file, reading, monitor={"labels": labelling, "mature_after": mature_after})
    bundle = require_bundle(model, params)
    unused = ["weight"] * (bundle.schema.weight_kind == "counts")
    batches, prefix = _with_prefix(bundle, read_for(bundle, params, unused), params)
    with TemporaryDirectory() as scratch:
        write_rows(
            stored := Path(scratch, "rows"), (rows.with_id_prefix(prefix) for rows in batches)
        )
        check = check_once(bundle, lambda: stream_rows(stored), params, file.stat().st_mtime)
    show(as_json, check.as_data(), check.describe())


@with_reading_options
def replay(
    file: File,
    reading: Reading,
    initial: Annotated[int, typer.Option(help="The rows that the first bundle is fitted on.")],
    window: Annotated[int, typer.Option(help="The rows between one check and the next.")],
    alpha: Alphas = None,
    max_error: MaxError = None,
    costs: Costs = None,
    min_recall: MinRecall = None,
    min_precision: MinPrecision = None,
    audit_rate: AuditRate = None,
    steer: Annotated[
        bool | None, typer.Option(help="Steer between refits, unless a project says not to.")
    ] = None,
    delay: Annotated[int, typer.Option(help="The rows by which labels are late.", min=0)] = 0,
    only_escalated: Annotated[
        bool, typer.Option("--only-escalated", help="Label only the rows reviewed or audited.")
    ] = False,
    labelling: Labelling = None,
    mature_after: MatureAfter = None,
    plot: Annotated[Path, typer.Option(help="Where to draw the result.")] = Path("replay.png"),
    as_json: Json = False,
) -> None:
    """Backtest the recalibration policy on a file in time order, against a frozen bundle."""
    from ..reporting.timelines import replay_plot

    params = params_for(
        file,
        reading,
        conformal={"alpha": alpha or None},
        decisions=_decisions(max_error, costs, min_recall, min_precision, audit_rate),
        monitor={"labels": labelling, "mature_after": mature_after},
        recalibrate={"steer": _steers_by_default() if steer is None else steer},
    )
    rows = concatenate(read(params, keyed=True))
    delays = backtest.labelling(math.ceil(delay / max(window, 1)), only_escalated)
    steps = backtest.replay(rows, initial, window, params, delays)
    result = Backtest.of(list(with_progress(steps, "Replaying", len(rows) - initial)), initial)
    write_bytes(plot, replay_plot(result))
    show(as_json, result.as_data(), [*words.describe_backtest(result), f"Plot: {plot}"])


def _steers_by_default() -> bool:
    settings = project_params().recalibrate
    return settings.steer or "steer" not in settings.model_fields_set
