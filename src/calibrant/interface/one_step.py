"""The stages from `split` to `report` in one process, for scores with no project."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from ..bundle import Bundle
from ..bundle.saving import MANIFEST, save
from ..config.params import Params
from ..core.errors import InputError
from ..core.files import write_text
from ..core.rows import Rows
from ..evaluation.records import EvaluationRecord
from ..evaluation.summary import evaluate
from ..fitting.bundling import fit_bundle
from ..fitting.splitting import sample_rows, split_rows
from ..reporting.pages import calibration_page, shown_settings

REPORT = "report.html"


def fit_and_test(
    read: Callable[[str], Iterable[Rows]], params: Params, progress: bool = False
) -> Bundle:
    """A bundle that carries its test figures. `read` streams a part's rows, given its name."""
    fit, held = (
        sample_rows(read(p), params.fit.max_rows, params.seed) for p in ("fit", "conformal")
    )
    bundle = fit_bundle(fit, held, params, progress)
    settings = {key: value for key, value in shown_settings(params).items() if key != "data"}
    evaluation = evaluate(bundle, read("test"), params.evaluate.bins)
    return replace(bundle, evaluation=evaluation, settings=settings)


def fit_to_folder(batches: Iterable[Rows], output: Path, params: Params) -> EvaluationRecord:
    """Write the bundle and its report, once both are ready. The rows need not fit in memory."""
    from ..fitting.parts import write_parts
    from ..io.stored_rows import stream_rows, write_rows
    from ..reporting.plots import calibration_plots

    if output.is_file() or ((output / REPORT).exists() and not (output / MANIFEST).exists()):
        raise InputError(f"{output} holds something that is not a bundle. Name another folder.")
    with TemporaryDirectory() as name:
        scratch = Path(name)
        write_rows(scratch / "rows.parquet", batches)
        parts = split_rows(lambda: stream_rows(scratch / "rows.parquet"), params, params.data.path)
        write_parts(parts, scratch)
        bundle = fit_and_test(
            lambda p: stream_rows(scratch / f"{p}.parquet"), params, progress=True
        )
    evaluation = cast(EvaluationRecord, bundle.evaluation)
    plots = calibration_plots(evaluation)
    page = calibration_page(params.data.path, evaluation, plots, shown_settings(params))
    save(bundle, output)
    write_text(output / REPORT, page)
    return evaluation
