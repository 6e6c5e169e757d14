"""The report stage's outputs: the plots as files, and the HTML page."""

from pathlib import Path

from ...core.persistence import write_bytes
from ...engine.config.params import Params
from ...engine.loop.records import VersionStatus
from ...model.bundle.evaluation import EvaluationRecord
from ..reports.pages import calibration_page, shown_settings
from .fingerprints import current_window


def draw_figures(evaluation: EvaluationRecord, folder: Path) -> None:
    """Write each of the report's plots as a PNG.

    Args:
        evaluation: What `pipeline.evaluate` returned.
        folder: Where to write them.

    Example:
        >>> from pathlib import Path
        >>> import calibrant
        >>> from calibrant import pipeline
        >>> bundle = calibrant.fit(*calibrant.example_scores(), methods=["temperature"])
        >>> pipeline.draw_figures(bundle.evaluation, Path("figures"))
        >>> Path("figures/reliability_after.png").exists()
        True
    """
    from ..reports.plots import calibration_plots  # imports matplotlib

    for name, image in calibration_plots(evaluation).items():
        write_bytes(folder / f"{name}.png", image)


def render_report(
    evaluation: EvaluationRecord, figures: Path, params: Params, standing: VersionStatus | None
) -> str:
    """The report's HTML, with its plots inside it.

    Args:
        evaluation: What `pipeline.evaluate` returned.
        figures: The folder that `draw_figures` wrote.
        params: The settings, which the report lists.
        standing: The bundle's status, as `register` returned it, or None if it is not registered.

    Example:
        >>> from pathlib import Path
        >>> import calibrant
        >>> from calibrant import config, pipeline
        >>> bundle = calibrant.fit(*calibrant.example_scores(), methods=["temperature"])
        >>> page = pipeline.render_report(bundle.evaluation, Path("figures"), config.Params(), None)
        >>> pipeline.write_text(Path("report.html"), page)
    """
    return fit_report(evaluation, figures, params, standing, window_of_stages(params))


def window_of_stages(params: Params) -> Path | None:
    """The production rows that the stages were given, if they ran on a project's data."""
    return current_window(params) if Path(params.data.path).exists() else None


def fit_report(
    evaluation: EvaluationRecord,
    figures: Path,
    params: Params,
    status: VersionStatus | None,
    window: Path | None,
) -> str:
    """The report on a fit of `data.path`, or of a window of production rows."""
    plots = {path.stem: path.read_bytes() for path in figures.glob("*.png")}
    settings, subject = shown_settings(params), params.data.path
    if window:
        shown = window.name if window.is_absolute() else str(window)
        settings["data"]["path"], subject = shown, f"recent production rows ({shown})"
    return calibration_page(subject, evaluation, plots, settings, status)
