"""The report's plots, and their shared style. Series differ in shape as well as in colour."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from ...core.numerics import Array
from ...model.bundle.evaluation import (
    CascadePoint,
    DecisionFigures,
    EvaluationRecord,
    RangeFigures,
    ReliabilityPoint,
    RiskPoint,
    TemperaturePoint,
)
from ...model.calibrators.selection import Selection
from ...model.promises.base import PromiseRecord

BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#666666"  # Okabe and Ito's, for colour-blind readers
GUIDE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1}

_WIDTH = 4.4  # inches: legible when scaled to a phone
_RAREST = 5e-5
_ODDS_TICKS = (0.0001, 0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999)


def calibration_plots(evaluation: EvaluationRecord) -> dict[str, bytes]:
    """Each plot that applies, as a PNG, by name."""
    bundle, diagrams = evaluation["bundle"], evaluation["reliability"]
    lowest = min(point["confidence"] for points in diagrams.values() for point in points)
    plots = {
        "reliability_before": reliability(diagrams["uncalibrated"], lowest, ORANGE, "s"),
        "reliability_after": reliability(diagrams["calibrated"], lowest, BLUE, "o"),
        "set_sizes": set_sizes(evaluation["sizes"]),
    }
    if "max_error" in bundle:
        plots["risk_coverage"] = risk_coverage(
            evaluation["risk_coverage"], evaluation["decisions"], bundle["max_error"]
        )
    if "event_reliability" in evaluation:
        del plots["reliability_before"], plots["reliability_after"]
        plots["event_reliability"] = event_diagram(evaluation["event_reliability"])
    if evaluation.get("cascade"):
        tests = [test for test in evaluation["promises"] if test["name"] == "total_error"]
        plots["cascade"] = cascade(evaluation["cascade"], tests)
    if bundle["selection"] and bundle["selection"]["scores"]:
        plots["methods"] = methods(bundle["selection"])
    if evaluation["temperature"]:
        plots["temperature"] = temperature(evaluation["temperature"])
    return {name: as_png(axes) for name, axes in plots.items()}


def reliability(
    points: Sequence[ReliabilityPoint],
    lowest: float,
    colour: str,
    marker: str,
    name: str = "Observed",
) -> Axes:
    """Accuracy against confidence with its 95% band, above the rows in each bin."""
    confidence, accuracy, low, high, rows = columns(
        points, "confidence", "accuracy", "low", "high", "rows"
    )
    main, counts = canvas(3.2, 0.9)
    main.plot([0, 1], [0, 1], **GUIDE, label="Perfect")
    main.fill_between(
        confidence, low, high, color=colour, alpha=0.15, linewidth=0, label="95% band"
    )
    main.plot(confidence, accuracy, color=colour, marker=marker, markersize=4, label=name)
    main.set(xlim=(max(lowest - 0.06, 0), 1.03), ylim=(-0.02, 1.02), ylabel="Accuracy")
    main.legend(loc="lower right", frameon=False, fontsize=9)
    counts.bar(confidence, rows, width=0.025, color=colour)
    counts.set(xlabel="Confidence", ylabel="Rows", yscale="log", ylim=(0.7, None))
    counts.yaxis.set_major_formatter("{x:,.0f}")
    counts.yaxis.set_minor_formatter(NullFormatter())
    in_percent(counts.xaxis, main.yaxis)
    return main


def reliability_together(diagrams: Mapping[str, Sequence[ReliabilityPoint]]) -> Axes:
    """The `calibrated` diagram, over the `uncalibrated` one's curve if there is one."""
    lowest = min(point["confidence"] for points in diagrams.values() for point in points)
    axes = reliability(diagrams["calibrated"], lowest, BLUE, "o", "Calibrated")
    if before := diagrams.get("uncalibrated"):
        confidence, accuracy = columns(before, "confidence", "accuracy")
        axes.plot(confidence, accuracy, "s--", color=ORANGE, markersize=3, label="Uncalibrated")
        axes.legend(loc="best", frameon=False, fontsize=9)
    return axes


def event_diagram(diagrams: Mapping[str, Sequence[ReliabilityPoint]]) -> Axes:
    """The positive class's rate against its predicted probability, on logit axes for rare ones."""
    [axes] = canvas(4.2)
    seen = [
        p[key] for points in diagrams.values() for p in points for key in ("confidence", "accuracy")
    ]
    inner = [value for value in seen if 0 < value < 1] or [0.5]
    lowest, highest = max(min(inner) / 2, _RAREST), min(1 - (1 - max(inner)) / 2, 1 - _RAREST)
    axes.plot([lowest, highest], [lowest, highest], **GUIDE, label="Perfect")
    for name, points in diagrams.items():
        colour, marker = (BLUE, "o") if name == "calibrated" else (ORANGE, "s")
        forecast, rate, low, high = (
            column.clip(lowest, highest)
            for column in columns(points, "confidence", "accuracy", "low", "high")
        )
        shown = (rate > lowest) & (rate < highest)  # a bin with no event has only its interval
        axes.vlines(forecast, low, high, color=colour, alpha=0.35, linewidth=2)
        axes.plot(
            forecast[shown],
            rate[shown],
            color=colour,
            marker=marker,
            markersize=4,
            label=name.capitalize(),
        )
    axes.set(xscale="logit", yscale="logit", xlim=(lowest, highest), ylim=(lowest, highest))
    ticks = [tick for tick in _ODDS_TICKS if lowest <= tick <= highest]
    if len(ticks) <= 2:
        ticks = [tick / 10 for tick in range(1, 10) if lowest <= tick / 10 <= highest]
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, [f"{100 * tick:g}%" for tick in ticks], fontsize=8)
        axis.set_ticks([], minor=True)
    axes.tick_params(axis="x", labelrotation=45 if len(ticks) > 6 else 0)
    axes.set(xlabel="Predicted probability", ylabel="Observed rate")
    axes.legend(loc="upper left", frameon=False, fontsize=9)
    return axes


def methods(selection: Selection) -> Axes:
    """Each method's cross-validated loss minus the selected one's, with its paired 95% interval."""
    scores = dict(sorted(selection["scores"].items(), key=lambda item: -item[1]["excess"]))
    [axes] = canvas(max(1 + 0.3 * len(scores), 3.2))
    for place, (name, score) in enumerate(scores.items()):
        colour, marker = (BLUE, "o") if name in selection["weights"] else (GREY, "s")
        axes.errorbar(
            score["excess"],
            place,
            xerr=1.96 * score["error"],
            color=colour,
            marker=marker,
            capsize=3,
        )
    weights = selection["weights"]
    names = [f"{name} ({weights[name]:.0%})" if name in weights else name for name in scores]
    axes.set_yticks(range(len(scores)), names, parse_math=False)
    axes.axvline(0, **GUIDE)
    axes.locator_params(axis="x", nbins=4)
    axes.set(xlabel="Loss above the selected method's", ylim=(-0.6, len(scores) - 0.4))
    return axes


def temperature(points: Sequence[TemperaturePoint]) -> Axes:
    """The median temperature by logit gap, with its interquartile range."""
    gap, low, middle, high = columns(points, "gap", "low", "temperature", "high")
    [axes] = canvas(3.2)
    axes.axhline(1, **GUIDE, label="Unchanged")
    axes.fill_between(gap, low, high, color=BLUE, alpha=0.15, linewidth=0, label="Quartiles")
    axes.plot(gap, middle, color=BLUE, marker="o", markersize=4, label="Median")
    axes.set(
        xlabel="Gap between the top two logits",
        ylabel="Temperature",
        ylim=(0, 1.35 * max(high.max(), 1)),
    )
    axes.legend(loc="upper center", ncols=3, frameon=False, fontsize=8, columnspacing=1)
    return axes


def set_sizes(ranges: Sequence[RangeFigures]) -> Axes:
    """The share of rows at each set size."""
    names, rows = columns(ranges, "range", "rows")
    [axes] = canvas(3.2)
    bars = axes.bar(names, rows / rows.sum(), color=BLUE, width=0.7)
    axes.bar_label(bars, [f"{count:,}" for count in rows], fontsize=8)
    axes.set(
        xlabel="Labels in the set", ylabel="Share of rows", xlim=(-0.7, max(len(rows), 2) - 0.3)
    )
    axes.tick_params(axis="x", labelrotation=45 if len(rows) > 7 else 0)
    axes.grid(False, axis="x")
    in_percent(axes.yaxis)
    return axes


def risk_coverage(
    points: Sequence[RiskPoint], decisions: DecisionFigures, max_error: float
) -> Axes:
    """The error among accepted rows against their share, with the chosen threshold."""
    accepted, error = columns(points, "accepted", "error")
    [axes] = canvas(3.2)
    axes.plot(
        accepted, error, color=BLUE, marker="." if len(points) < 10 else None, label="Test rows"
    )
    axes.axhline(max_error, **GUIDE, label="Target")
    if "accepted_error" in decisions:
        chosen = decisions["accepted_rate"], decisions["accepted_error"]
        axes.plot(*chosen, "D", color=ORANGE, label="Chosen threshold", clip_on=False)
    axes.set(
        xlabel="Share of rows accepted", ylabel="Error rate among them", xlim=(0, 1), ylim=(0, None)
    )
    axes.legend(loc="upper left", frameon=False, fontsize=9)
    in_percent(axes.xaxis, axes.yaxis)
    return axes


def cascade(points: Sequence[CascadePoint], tests: Sequence[PromiseRecord]) -> Axes:
    """The total error against the share deferred, from the first model alone to the second."""
    [axes] = canvas(3.2)
    axes.plot(*columns(points, "deferred", "error"), color=BLUE, label="Test rows")
    for test in (test for test in tests if test["observed"] is not None):
        axes.axhline(test["target"], **GUIDE, label="Limit")
        axes.plot(
            *columns([test], "price", "observed"), "D", color=ORANGE, label="Chosen threshold"
        )
    axes.set(xlabel="Share of rows deferred", ylabel="Total error", xlim=(0, 1))
    axes.legend(loc="best", frameon=False, fontsize=9)
    in_percent(axes.xaxis, axes.yaxis)
    return axes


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
