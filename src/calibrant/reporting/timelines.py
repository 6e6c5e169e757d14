"""Plots over time: the monitor's checks, and the backtest."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator

from .canvas import BLUE, GREY, GUIDE, ORANGE, as_png, canvas, columns, in_percent

Records = Sequence[Mapping[str, Any]]

# For each signal: what is drawn, what it is held against, and the names of the two.
_LEVELS = {
    "estimated_accuracy": ("current", "reference", "Estimated accuracy", "Reference"),
    "calibration": ("current", "reference", "Calibration error", "Reference"),
    "coverage": ("current", "reference", "Coverage", "Target"),
    "accepted_error": ("current", "reference", "Errors among accepted rows", "Limit"),
}
_DISTANCE = ("effect", "least_effect", "Distance from the reference", "Large enough to matter")


def signal_plots(checks: Records, first_number: int) -> dict[str, bytes]:
    """Each signal across some checks, as a PNG, by name."""
    series: dict[str, list[dict[str, Any]]] = {}
    for number, check in enumerate(checks, first_number):
        for signal in check["signals"]:
            series.setdefault(signal["name"], []).append(signal | {"number": number})
    promotions = [n for n, c in enumerate(checks, first_number) if c["champion"] != c["checked"]]
    span = first_number - 0.5, first_number + len(checks) - 0.3
    return {name: _signal(name, points, promotions, span) for name, points in series.items()}


def _signal(name: str, points: Records, promotions: list[int], span: tuple[float, float]) -> bytes:
    drawn, held, quantity, guide = _LEVELS.get(name, _DISTANCE)
    number, value, level, alarm = columns(points, "number", drawn, held, "alarm")
    [axes] = canvas(2.8)
    axes.hlines(level, number - 0.5, number + 0.5, **GUIDE, label=guide)
    axes.plot(number, value, color=BLUE, marker="o", markersize=4)
    axes.plot(number[alarm], value[alarm], "X", color=ORANGE, markersize=10, label="Alarm")
    for order, at in enumerate(promotions):
        axes.axvline(at + 0.5, color=GREY, linestyle=":", label=None if order else "New champion")
    axes.set(xlabel="Check", ylabel=quantity, xlim=span)
    if name not in ("estimated_accuracy", "coverage"):
        axes.set_ylim(0, 1.15 * max(value.max(), level.max()))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(
        loc="lower center",
        bbox_to_anchor=(0.45, 1),
        ncols=3,
        frameon=False,
        fontsize=8,
        columnspacing=0.8,
    )
    in_percent(axes.yaxis)
    return as_png(axes)


def replay_plot(windows: Records, target: float) -> bytes:
    """The policy against a frozen bundle, window by window."""
    end, promoted = columns(windows, "end", "promoted")
    loss, coverage = canvas(2.8, 2.4, width=8)
    for axes, names in (
        (loss, ("frozen_nll", "policy_nll")),
        (coverage, ("frozen_coverage", "coverage")),
    ):
        frozen, policy = columns(windows, *names)
        axes.plot(
            end, frozen, color=ORANGE, marker="s", markersize=3, linestyle="--", label="Frozen"
        )
        axes.plot(end, policy, color=BLUE, marker="o", markersize=3, label="Policy")
        axes.plot(end[promoted], policy[promoted], "^", color="black", label="Then promoted")
    coverage.axhline(target, **GUIDE)
    loss.set(ylabel="NLL", ylim=(0, None))
    loss.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    coverage.set(xlabel="Row", ylabel="Coverage")
    in_percent(coverage.yaxis)
    return as_png(loss)
