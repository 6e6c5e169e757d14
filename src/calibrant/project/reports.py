"""The plots and the report, as files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.params import Params
from ..core.files import write_bytes, write_json
from ..reporting.pages import calibration_page
from .provenance import software

Data = Mapping[str, Any]


def write_plot_data(evaluation: Data, folder: Path) -> None:
    """Write the points that `dvc plots show` draws."""
    for name, points in evaluation["reliability"].items():
        write_json(folder / f"{name}.json", points)
    write_json(folder / "risk_coverage.json", evaluation["risk_coverage"])


def draw_figures(evaluation: Data, folder: Path) -> None:
    """Write each of the report's plots as a PNG."""
    from ..reporting.plots import calibration_plots

    for name, image in calibration_plots(evaluation).items():
        write_bytes(folder / f"{name}.png", image)


def render_report(evaluation: Data, figures: Path, params: Params, standing: Data | None) -> str:
    """The report's HTML. `standing` is where the bundle stands in the registry, if it is there."""
    settings = params.model_dump(exclude={"compute", "monitor", "recalibrate", "registry"})
    for section in ("data", "model"):
        settings[section] = getattr(params, section).model_dump(exclude_defaults=True)
    plots = {path.stem: path.read_bytes() for path in figures.glob("*.png")}
    return calibration_page(evaluation, plots, standing, settings, software())
