"""The backtest's plot over time."""

import numpy as np

from ...engine.loop.replay import Backtest
from .plots import BLUE, GUIDE, ORANGE, as_png, canvas, in_percent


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
