"""The stages from `split` to `report` in one process, for a file with no project."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..config.params import Params
from ..core.errors import InputError
from ..evaluation import evaluate
from ..core.files import write_text
from ..bundle.saving import MANIFEST, save
from ..core.rows import Rows
from ..io.stored_rows import stream_rows, write_rows
from ..fitting.steps import fit_bundle, read_sample, split_rows, write_parts
from ..project.reports import draw_figures, render_report

REPORT = "report.html"


def fit_to_folder(batches: Iterable[Rows], output: Path, params: Params) -> dict[str, Any]:
    """Write the bundle and its report, once both are ready, and return the evaluation."""
    if output.is_file() or ((output / REPORT).exists() and not (output / MANIFEST).exists()):
        raise InputError(f"{output} holds something that is not a bundle. Name another folder.")
    with TemporaryDirectory() as name:
        scratch = Path(name)
        write_rows(scratch / "rows.parquet", batches)
        parts = split_rows(lambda: stream_rows(scratch / "rows.parquet"), params, params.data.path)
        write_parts(parts, scratch)
        fit, held = (read_sample(scratch / f"{n}.parquet", params) for n in ("fit", "conformal"))
        bundle = fit_bundle(fit, held, params, progress=True)
        evaluation = evaluate(bundle, stream_rows(scratch / "test.parquet"), params.evaluate.bins)
        draw_figures(evaluation, scratch)
        page = render_report(evaluation, scratch, params, None)
    save(bundle, output)
    write_text(output / REPORT, page)
    return evaluation
