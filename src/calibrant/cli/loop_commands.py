"""The commands that take the loop's turns on a file: one check, or a whole history."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from ..config.loading import project_params
from ..core.files import write_bytes
from ..core.rows import concatenate
from ..io.stored_rows import stream_rows, write_rows
from ..lifecycle import backtest
from ..lifecycle.backtest_results import Backtest
from ..lifecycle.loop import check_once
from ..reporting import words
from ..system.progress import with_progress
from .context import (
    advising_on,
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

Labelling = Annotated[
    str | None,
    typer.Option(help="How rows got labels: fair, by_score or audit. By default it is checked."),
]
MatureAfter = Annotated[
    str | None, typer.Option(help="How long until a label is complete, by --time: 60d.")
]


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
    out = Output(as_json)
    params = params_for(file, reading, monitor={"labels": labelling, "mature_after": mature_after})
    bundle = require_bundle(model, params)
    unused = ["weight"] * (bundle.schema.weight_kind == "counts")
    batches, prefix = with_id_prefix(bundle, read_for(bundle, params, out, unused), params)
    with TemporaryDirectory() as scratch:
        write_rows(
            stored := Path(scratch, "rows"), (rows.with_id_prefix(prefix) for rows in batches)
        )
        check = check_once(bundle, lambda: stream_rows(stored), params, file.stat().st_mtime)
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

    out = Output(as_json)
    params = params_for(
        file,
        reading,
        conformal={"alpha": alpha or None},
        decisions=decisions(max_error, costs, min_recall, min_precision, audit_rate),
        monitor={"labels": labelling, "mature_after": mature_after},
        recalibrate={"steer": _steers_by_default() if steer is None else steer},
    )
    with advising_on(file, params.data):
        rows = concatenate(read(params, out, keyed=True))
    delays = backtest.labelling(math.ceil(delay / max(window, 1)), only_escalated)
    steps = backtest.replay(rows, initial, window, params, delays)
    result = Backtest.of(list(with_progress(steps, "Replaying", len(rows) - initial)), initial)
    write_bytes(plot, replay_plot(result))
    out.show(result.as_data(), [*words.describe_backtest(result), f"Plot: {plot}"])


def _steers_by_default() -> bool:
    settings = project_params().recalibrate
    return settings.steer or "steer" not in settings.model_fields_set
