"""The commands that work on a predictions file, with or without a project."""

import math
import time
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import typer

from ..adapters.files.params import project_params
from ..adapters.files.predictions.production import where_present
from ..adapters.files.rows import stream_rows, write_rows
from ..adapters.late_labels import read_labelled_sample
from ..adapters.reports.text import (
    OF_TOP_LABEL,
    describe_backtest,
    describe_figures,
    describe_model,
)
from ..adapters.system.console import with_progress
from ..api.one_step import REPORT, fit_to_folder
from ..core.errors import ConfigError, InputError, counted, warn
from ..core.inputs.plausibility import plausibility_of
from ..core.persistence import write_bytes
from ..core.rows import MULTILABEL, Rows, concatenate
from ..engine.config.params import Params
from ..engine.evaluate import summary
from ..engine.evaluate.figures import probability_figures
from ..engine.evaluate.findings import allow_for_label_bias, amounts_as_weights
from ..engine.evaluate.outcomes import Scored, score_raw
from ..engine.loop import replay as backtest
from ..engine.loop.step import check_once
from ..model.baseline import UNLIKE
from ..model.bundle.evaluation import EvaluationRecord
from ..model.bundle.guard import UNGUARDED, require_baseline
from .context import (
    LabelledBatches,
    advising_on,
    base_model_of,
    bundle_to_evaluate,
    params_for,
    read,
    read_for,
    require_bundle,
    with_id_prefix,
)
from .options import (
    Alphas,
    AuditRate,
    Costs,
    File,
    Guarding,
    Json,
    Labelling,
    MatureAfter,
    MaxError,
    MaxTotalError,
    MinPrecision,
    MinRecall,
    Model,
    Output,
    Reading,
    ResultFile,
    ReviewCapacity,
    Sample,
    decision_settings,
    with_reading_options,
)
from .scoring import Scorer


@with_reading_options
def evaluate(
    file: File,
    reading: Reading,
    model: Model = None,
    raw: Annotated[bool, typer.Option("--raw", help="In a project, apply no bundle.")] = False,
    bins: Annotated[int | None, typer.Option(help="The bins of ECE: 15.")] = None,
    as_json: Json = False,
) -> None:
    """Measure how miscalibrated a file's scores are, before and after any bundle."""
    out = Output(as_json)
    params = params_for(file, reading, evaluate={"bins": bins})
    bundle = None if raw else bundle_to_evaluate(model, params)
    if bundle is None:
        rows = LabelledBatches(read(params, out, answers_ok=True), file)
        with advising_on(file, params.data):
            scored, doubts = _scored_as_given(rows)
        for note in amounts_as_weights(scored):
            warn(note)
        place = rows.schema.positive(np.bincount(scored.label, scored.weight, 2)[:2])
        is_event = place is not None and rows.schema.scores != "confidence"
        positive = rows.schema.classes[place] if place is not None and is_event else None
        figures = probability_figures(scored.about(place), params.evaluate.bins, is_event)
        facts = {"positive": positive, "unlabelled": rows.unlabelled, "label_bias": rows.bias}
        lines = [
            *describe_model(figures, positive, doubts),
            *[OF_TOP_LABEL] * params.data.is_multilabel,
        ]
        out.show({**figures, **facts, "doubts": doubts}, lines)
        return
    rows = LabelledBatches(read_for(bundle, params, out, needs_labels=True, watched=()), file)
    evaluation = summary.evaluate(bundle, rows, params.evaluate.bins)
    allow_for_label_bias(evaluation, rows.bias)
    caveat = "rows, which give optimistic results if the bundle was fitted on them"
    lines = describe_figures(evaluation, caveat)
    out.show(
        {**evaluation["calibrated"], **_evaluation_json(evaluation), "unlabelled": rows.unlabelled},
        lines,
    )


def _scored_as_given(batches: LabelledBatches) -> tuple[Scored, list[str]]:
    """The rows by their own scores, and any reasons to think that they were misread."""
    parts, plausibility = [], None
    for rows in batches:
        parts.append(
            score_raw(rows).of_known_labels() if rows.schema.is_multilabel else score_raw(rows)
        )
        (plausibility := plausibility or plausibility_of(rows.schema)).add(rows)
    return Scored.join(parts), list(plausibility.problems()) if plausibility else []


def _evaluation_json(evaluation: EvaluationRecord) -> dict[str, Any]:
    """The part of an evaluation that `--json` prints."""
    whole = {
        key: v
        for key, v in evaluation.items()
        if key in ("verdict", "findings", "promises", "bands")
    }
    return {**summary.headline(evaluation), **whole, "positive": evaluation["bundle"]["positive"]}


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
        bool | None, typer.Option(help="Correct the probabilities of miscalibrated segments.")
    ] = None,
    costs: Costs = None,
    min_recall: MinRecall = None,
    min_precision: MinPrecision = None,
    audit_rate: AuditRate = None,
    guard: Guarding = None,
    review_capacity: ReviewCapacity = None,
    max_total_error: MaxTotalError = None,
    sample: Sample = None,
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
        decisions=decision_settings(
            max_error,
            costs,
            min_recall,
            min_precision,
            audit_rate,
            guard,
            review_capacity,
            max_total_error,
        ),
    )
    if "fallback" in reading and not params.decisions.max_total_error:
        raise ConfigError("--fallback needs --max-total-error, the limit on the cascade's errors.")
    batches = [_sampled(params, out, sample)] if sample else read(params, out, keyed=True)
    rows = LabelledBatches(batches, file)
    with advising_on(file, params.data):
        evaluation = fit_to_folder(rows, lambda: rows.bias, output, params)
    places = {"bundle": str(output), "report": str(output / REPORT)}
    facts = {"method": evaluation["bundle"]["method"], "unlabelled": rows.unlabelled}
    lines = [*describe_figures(evaluation), f"Bundle: {output}", f"Report: {output / REPORT}"]
    out.show({**_evaluation_json(evaluation), **facts, **places}, lines)


def _sampled(params: Params, out: Output, sample: Path) -> Rows:
    """The rows of the command's file that are in a labelled sample, with sampling weights."""
    data = params.data
    if data.label and not where_present(Path(data.path), data).label:  # it names the sample's
        params = params.model_copy(update={"data": data.model_copy(update={"label": None})})
    first = next(batches := read(params, out, keyed=True, needs_labels=False))
    labelled = read_labelled_sample(sample, data, first.schema)
    return labelled.weighted_rows(chain([first], batches))


@with_reading_options
def predict(
    file: File,
    reading: Reading,
    output: ResultFile,
    model: Model = None,
    alpha: Annotated[float | None, typer.Option(help="Which of the bundle's α to use.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="A Dask scheduler's address.")] = None,
    guard: Annotated[
        bool | None, typer.Option(help="Accept nothing while rows drift. By default, as fitted.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write each row's calibrated probabilities, prediction set and decision."""
    if output.resolve() == file.resolve():
        raise InputError(f"{output} is the input. Name another file, so that the scores are kept.")
    out = Output(as_json)
    params = params_for(file, reading, compute={"scheduler": scheduler})
    bundle = require_bundle(model, params, base_model_of(params))
    if guard := bundle.is_guarded if guard is None else guard:
        require_baseline(bundle)
    unused, watched = (["weight"], ["features", "time"]) if guard else (["weight", "group"], [])
    stream = partial(read_for, bundle, params, unused=unused, watched=watched)
    rows, prefix = with_id_prefix(bundle, stream(out), params)
    again = partial(stream, Output(as_json=True))
    scorer = Scorer(bundle, alpha, bool(guard), prefix)
    counts = scorer.write(rows, again, output, params.compute.scheduler)
    if counts.get("guarded") and guard:
        text = (
            f"The guard held back {counted(counts['guarded'], 'row')} of {file}. They are {UNLIKE}."
        )
        warn(text)
        if model is None:
            from ..adapters.webhook import GUARD_TRIPPED, Webhook, about_model

            Webhook.of(params).post(GUARD_TRIPPED, [about_model(bundle.model_version) + text])
    elif counts.get("guarded"):
        warn(f"{UNGUARDED} To switch it on, add --guard.")
    line = f"Wrote {counted(counts['rows'], 'row')} to {{output}}: "
    if bundle.schema.is_multilabel:
        line += "{reviewed:,} with a label to review"
    else:
        line += "{accepted:,} accepted, {unfamiliar:,} unfamiliar"
    line += ", {guarded:,} guarded" * bool(counts.get("guarded"))
    line += ", {audited:,} to audit." if bundle.audit_share else "."
    out.show(counts | {"output": str(output)}, [line.format(output=output, **counts)])


@with_reading_options
def monitor(
    file: File,
    reading: Reading,
    model: Model = None,
    labelling: Labelling = None,
    mature_after: MatureAfter = None,
    as_json: Json = False,
) -> None:
    """Test a file's rows for drift, and any labels for harm (degradation)."""
    out = Output(as_json)
    params = params_for(file, reading, monitor={"labels": labelling, "mature_after": mature_after})
    bundle = require_bundle(model, params, base_model_of(params))
    unused = ["weight"] * (bundle.schema.weight_kind == "counts")
    batches, prefix = with_id_prefix(bundle, read_for(bundle, params, out, unused), params)
    with TemporaryDirectory() as scratch:
        write_rows(
            stored := Path(scratch, "rows"), (rows.with_id_prefix(prefix) for rows in batches)
        )
        check = check_once(
            bundle, lambda: stream_rows(stored), params, time.time(), file.stat().st_mtime
        )
    out.show(check.as_data(), check.describe())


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
    guard: Guarding = None,
    review_capacity: ReviewCapacity = None,
    max_total_error: MaxTotalError = None,
    steer: Annotated[
        bool | None,
        typer.Option(help="Recalibrate online between refits. A project may switch it off."),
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
    from ..adapters.reports.backtests import replay_plot

    out = Output(as_json)
    params = params_for(
        file,
        reading,
        conformal={"alpha": alpha or None},
        decisions=decision_settings(
            max_error,
            costs,
            min_recall,
            min_precision,
            audit_rate,
            guard,
            review_capacity,
            max_total_error,
        ),
        monitor={"labels": labelling, "mature_after": mature_after},
        recalibrate={"steer": _steers_by_default(reading) if steer is None else steer},
    )
    with advising_on(file, params.data):
        rows = concatenate(read(params, out, keyed=True))
    delays = backtest.labelling(math.ceil(delay / max(window, 1)), only_escalated)
    steps = backtest.replay(rows, initial, window, params, delays)
    windows = list(with_progress(steps, "Replaying", len(rows) - initial))
    result = backtest.Backtest.of(windows, initial)
    write_bytes(plot, replay_plot(result))
    out.show(result.as_data(), [*describe_backtest(result), f"Plot: {plot}"])


def _steers_by_default(reading: Reading) -> bool:
    settings = (params := project_params()).recalibrate
    if reading.get("task", params.data.task) == MULTILABEL:
        return False
    return settings.steer or "steer" not in settings.model_fields_set
