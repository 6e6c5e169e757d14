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
    plots = {path.stem: path.read_bytes() for path in figures.glob("*.png")}
    settings, subject = shown_settings(params), params.data.path
    if Path(subject).exists() and (window := current_window(params)):
        settings["data"]["path"], subject = str(window), f"recent production rows ({window})"
    return calibration_page(subject, evaluation, plots, settings, standing)
