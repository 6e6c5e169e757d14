"""The look that every plot shares. Series differ in shape as well as in colour."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..core.numerics import Array

BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#666666"  # Okabe and Ito's, for colour-blind readers
GUIDE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1}

_WIDTH = 4.4  # inches: legible when scaled to a phone


class _NotebookFigure(Figure):
    """A notebook shows a plain figure only once pyplot is in use."""

    def _repr_png_(self) -> bytes:
        return as_png(self.axes[0], dpi=110)


def canvas(*heights: float, width: float = _WIDTH) -> list[Axes]:
    """Panels of these heights, one above another, that share their x axis."""
    figure = _NotebookFigure(figsize=(width, sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8e8e8")
        axes.set_axisbelow(True)
    return list(panels)


def in_percent(*axes: Any) -> None:
    """Label some x or y axes in percent."""
    for axis in axes:
        axis.set_major_formatter(PercentFormatter(1))


def columns(records: Iterable[Mapping[str, Any]], *names: str) -> list[Array]:
    """Some fields of a list of records, as arrays."""
    listed = list(records)
    return [np.array([record[name] for record in listed]) for name in names]


def as_png(axes: Axes, dpi: int = 180) -> bytes:
    """The whole figure that some axes are in."""
    image = io.BytesIO()
    axes.get_figure(root=True).savefig(image, format="png", dpi=dpi, metadata={"Software": None})  # type: ignore[union-attr]
    return image.getvalue()
