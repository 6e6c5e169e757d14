"""Plots over time: the monitor's checks, and the backtest."""

from collections.abc import Sequence

import numpy as np

from ...engine.loop.records import RunRecord
from ...engine.loop.replay import Backtest
from ...engine.monitor.signals import DISTANCES, SignalRecord
from .plots import BLUE, GREY, GUIDE, ORANGE, as_png, canvas, columns, in_percent

_MATTERS = "Large enough to matter"
# For each signal: what is drawn, what it is compared with, and the names of the two.
_LEVELS = {
    "estimated_accuracy": ("current", "reference", "Estimated accuracy", "Reference"),
    "forecast_event_rate": ("current", "reference", "Forecast event rate", "Reference"),
    "action_share": ("effect", "least_effect", "Change in an action's share", _MATTERS),
    "outliers": ("current", "reference", "Share of outliers", "Reference"),
    "drift_score": ("effect", "least_effect", "Size of the drift score", _MATTERS),
    "calibration": ("current", "reference", "Calibration error", "Reference"),
}
_PROMISED = ("current", "reference", "Observed", "Promised")
_GAP = ("effect", "least_effect", "Calibration gap", _MATTERS)
_DISTANCE = ("effect", "least_effect", "Distance from the reference", _MATTERS)


def signal_plots(checks: Sequence[RunRecord]) -> dict[str, bytes]:
    """Each signal across some checks, as a PNG, by name."""
    series: dict[str, dict[int, SignalRecord]] = {}
    for number, check in enumerate(checks):
        for signal in check["signals"]:
            series.setdefault(signal["name"], {})[number] = signal
    promotions = [
        number
        for number, check in enumerate(checks)
        if check["champion"] != check["checked"] and not check.get("steered")
    ]
    times = [check["time"] for check in checks]
    return {name: _signal(name, points, promotions, times) for name, points in series.items()}


def _signal(
    name: str, points: dict[int, SignalRecord], promotions: list[int], times: list[str]
) -> bytes:
    usual = _GAP if name.startswith(("calibration_in", "event_rate")) else _PROMISED
    drawn, baseline, quantity, guide = _DISTANCE if name in DISTANCES else _LEVELS.get(name, usual)
    number = np.array(list(points))
    value, level, alarm = columns(points.values(), drawn, baseline, "alarm")
    [axes] = canvas(2.8)
    axes.hlines(level, number - 0.5, number + 0.5, **GUIDE, label=guide)
    axes.plot(number, value, color=BLUE, marker="o", markersize=4)
    axes.plot(number[alarm], value[alarm], "X", color=ORANGE, markersize=10, label="Alarm")
    for order, at in enumerate(promotions):
        axes.axvline(at + 0.5, color=GREY, linestyle=":", label=None if order else "Refitted")
    axes.set(ylabel=quantity, xlim=(-0.5, len(times) - 0.3))
    if level.max() < 0.5:  # a failure rate, whose axis should start at zero
        axes.set_ylim(0, 1.15 * max(value.max(), level.max()) or 1)
    ticks = np.unique(np.linspace(0, len(times) - 1, 4).round().astype(int))
    axes.set_xticks(ticks, [times[at].replace(" ", "\n", 1) for at in ticks], fontsize=8)
    axes.legend(
        loc="lower center",
        bbox_to_anchor=(0.45, 1),
        ncols=3,
        frameon=False,
        fontsize=8,
        columnspacing=0.8,
    )
    if name != "drift_score":
        in_percent(axes.yaxis)
    return as_png(axes)


def replay_plot(result: Backtest) -> bytes:
    """The policy against a frozen bundle, window by window: the loss, and then each promise."""
    end = np.array([window.end for window in result.windows])
    promoted = np.array([window.promoted for window in result.windows])
    loss, *others = panels = canvas(2.8, *[2.0] * len(result.promises), width=8)
    for axes, name in zip(panels, ["NLL", *(one.name for one in result.promises)], strict=True):
        frozen, policy = np.array(
            [
                [{"NLL": side.nll, **side.observed}.get(name) for side in (one.frozen, one.policy)]
                for one in result.windows
            ],
            float,
        ).T
        axes.plot(
            end, frozen, color=ORANGE, marker="s", markersize=3, linestyle="--", label="Frozen"
        )
        axes.plot(end, policy, color=BLUE, marker="o", markersize=3, label="Policy")
        axes.plot(end[promoted], policy[promoted], "^", color="black", label="Then refitted")
    for axes, promise in zip(others, result.promises, strict=True):
        axes.axhline(promise.figure(promise.limit), **GUIDE)
        axes.set(ylabel=promise.name.replace("_", " ").capitalize())
        in_percent(axes.yaxis)
    loss.set(ylabel="NLL", ylim=(0, None))
    loss.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    panels[-1].set(xlabel="Row")
    return as_png(loss)
