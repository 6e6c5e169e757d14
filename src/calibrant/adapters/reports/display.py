"""Writing the diagram or the report of a bundle or an evaluation, outside any project."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...core.errors import InputError
from ...core.persistence import replacing, write_text
from ...engine.evaluate.figures import event_reliability, probability_figures, reliability
from ...engine.evaluate.outcomes import reference_of
from ...model.bundle.bundle import Bundle
from ...model.bundle.evaluation import EvaluationRecord
from .pages import calibration_page, untested_page
from .plots import as_png, calibration_plots, event_diagram, reliability_together

_BINS = 15


def evaluation_reliability(
    evaluation: EvaluationRecord, path: str | os.PathLike[str] | None
) -> Figure:
    """The diagram of the positive class if there is one, and otherwise of the confidence."""
    if "event_reliability" in evaluation:
        return _saved(event_diagram(evaluation["event_reliability"]), path)
    return _saved(reliability_together(evaluation["reliability"]), path)


def bundle_reliability(bundle: Bundle, path: str | os.PathLike[str] | None) -> Figure:
    """The diagram of a bundle's test rows, or else of its reference rows."""
    if bundle.evaluation:
        return evaluation_reliability(bundle.evaluation, path)
    if not len(reference := reference_of(bundle).labelled()):
        raise InputError(
            "This bundle has seen no labels since it was corrected for label shift. Plot "
            "calibrant.evaluate(bundle, scores, labels) instead."
        )
    if bundle.positive is None or bundle.schema.scores == "confidence":
        return _saved(reliability_together({"calibrated": reliability(reference, _BINS)}), path)
    events = reference.about(bundle.classes.index(bundle.positive))
    return _saved(event_diagram({"calibrated": event_reliability(events)}), path)


def write_report(
    evaluation: EvaluationRecord, settings: Mapping[str, Any], path: Path, held_out: bool
) -> Path:
    """Write the report on an evaluation."""
    plots = calibration_plots(evaluation)
    write_text(path, calibration_page("", evaluation, plots, settings, held_out=held_out))
    return path


def write_bundle_report(bundle: Bundle, path: Path) -> Path:
    """Write the report on a bundle's test rows, or else a short one on its reference rows."""
    if bundle.evaluation:
        return write_report(bundle.evaluation, bundle.settings, path, held_out=True)
    figures, plots = None, {}
    if len(reference := reference_of(bundle).labelled()):
        figures = probability_figures(reference, _BINS)
        plots["reliability_after"] = as_png(bundle_reliability(bundle, None).axes[0])
    write_text(path, untested_page(bundle, figures, plots))
    return path


def _saved(axes: Axes, path: str | os.PathLike[str] | None) -> Figure:
    figure = cast(Figure, axes.figure)
    if path is not None:
        with replacing(Path(path)) as temporary:
            figure.savefig(temporary, format=Path(path).suffix[1:] or "png", dpi=180)
    return figure
