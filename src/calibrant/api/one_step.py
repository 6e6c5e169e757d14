"""The stages from `split` to `report` in one process, for scores with no project."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from ..adapters.reports.pages import calibration_page, shown_settings
from ..adapters.system.console import with_progress
from ..core.errors import InputError
from ..core.persistence import write_text
from ..core.rows import Rows
from ..engine.config.data import DataSettings
from ..engine.config.params import Params
from ..engine.evaluate.summary import evaluate
from ..engine.fit.bundling import fit_bundle
from ..engine.fit.cross_fitting import (
    MAX_CROSS_FIT_ROWS,
    Unfamiliar,
    cross_fit,
    needs_cross_fitting,
)
from ..engine.fit.splitting import sample_rows, split_rows
from ..engine.fit.trials import Progress
from ..model.bundle.bundle import Bundle
from ..model.bundle.evaluation import EvaluationRecord
from ..model.bundle.saving import MANIFEST, save

REPORT = "report.html"


def fit_and_test(rows: Rows, params: Params, source: object) -> Bundle:
    """Fit a bundle on labelled rows in memory, and attach its evaluation."""
    unfamiliar = partial(_out_of_distribution, params)
    if needs_cross_fitting(rows, params):
        return _with_evaluation(*cross_fit(rows, params, unfamiliar), params)
    [parts] = split_rows(lambda: [rows], params, source)
    return _fit_parts(lambda part: [parts[part]], params, unfamiliar=unfamiliar)


def _out_of_distribution(params: Params, bundle: Bundle) -> Iterable[Rows] | None:
    if params.evaluate.ood is None:
        return None
    from ..adapters.files.predictions.production import rows_for

    return rows_for(
        replace(bundle.contract, cost_columns=()),
        Path(params.evaluate.ood),
        DataSettings(ignore_labels=True),
    )


def fit_to_folder(
    batches: Iterable[Rows], bias: Callable[[], str | None], output: Path, params: Params
) -> EvaluationRecord:
    """Write the bundle and its report, once both are ready. The rows need not fit in memory.

    Once they have been read, `bias` says why they are not representative, if they are not.
    """
    from ..adapters.reports.plots import calibration_plots

    if output.is_file() or ((output / REPORT).exists() and not (output / MANIFEST).exists()):
        raise InputError(f"{output} holds something that is not a bundle. Name another folder.")
    bundle = _fit_stream(batches, bias, params)
    evaluation = cast(EvaluationRecord, bundle.evaluation)
    plots = calibration_plots(evaluation)
    page = calibration_page(params.data.path, evaluation, plots, shown_settings(params))
    save(bundle, output)
    write_text(output / REPORT, page)
    return evaluation


def _fit_stream(batches: Iterable[Rows], bias: Callable[[], str | None], params: Params) -> Bundle:
    from ..adapters.files.parts import write_parts
    from ..adapters.files.rows import read_rows, stream_rows, write_rows

    with TemporaryDirectory() as name:
        scratch, all_rows = Path(name), Path(name, "rows.parquet")
        if write_rows(all_rows, batches) <= MAX_CROSS_FIT_ROWS:
            rows = read_rows(all_rows).with_label_bias(bias())
            if needs_cross_fitting(rows, params):
                return _with_evaluation(*cross_fit(rows, params), params)
            del rows

        def read() -> Iterable[Rows]:
            return (rows.with_label_bias(bias()) for rows in stream_rows(all_rows))

        write_parts(split_rows(read, params, params.data.path), scratch)
        return _fit_parts(
            lambda part: stream_rows(scratch / f"{part}.parquet"), params, _progress_bar
        )


def _fit_parts(
    read: Callable[[str], Iterable[Rows]],
    params: Params,
    progress: Progress = iter,
    unfamiliar: Unfamiliar = lambda _: None,
) -> Bundle:
    fit, held = (
        sample_rows(read(p), params.fit.max_rows, params.seed) for p in ("fit", "conformal")
    )
    bundle = fit_bundle(fit, held, params, progress)
    evaluation = evaluate(bundle, read("test"), params.evaluate.bins, unfamiliar(bundle))
    return _with_evaluation(bundle, evaluation, params)


def _with_evaluation(bundle: Bundle, evaluation: EvaluationRecord, params: Params) -> Bundle:
    settings = {key: value for key, value in shown_settings(params).items() if key != "data"}
    return replace(bundle, evaluation=evaluation, settings=settings)


def _progress_bar(methods: Collection[str]) -> Iterable[str]:
    return with_progress(methods, "Fitting", len(methods), lambda _: 1)
