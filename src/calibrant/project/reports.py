"""The plots and the report, as files."""

from pathlib import Path

from ..config.params import Params
from ..core.files import write_bytes
from ..evaluation.records import EvaluationRecord
from ..lifecycle.records import VersionStatus
from ..reporting.pages import calibration_page, shown_settings


def draw_figures(evaluation: EvaluationRecord, folder: Path) -> None:
    """Write each of the report's plots as a PNG."""
    from ..reporting.plots import calibration_plots

    for name, image in calibration_plots(evaluation).items():
        write_bytes(folder / f"{name}.png", image)


def render_report(
    evaluation: EvaluationRecord, figures: Path, params: Params, standing: VersionStatus | None
) -> str:
    """The report's HTML. `standing` is the bundle's status in the registry, if it is there."""
    plots = {path.stem: path.read_bytes() for path in figures.glob("*.png")}
    subject = standing["name"] if standing else params.data.path
    return calibration_page(subject, evaluation, plots, shown_settings(params), standing)
