"""Summing up a backtest, overall and by window."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..core.errors import InputError
from ..evaluation.outcomes import join
from ..metrics.sampling import Sampling
from ..promises import Audit, Promise, State
from .backtest import Served, Step
from .policy import Action


@dataclass(frozen=True)
class Figures:
    """How the bundles that served some windows did on their labelled rows."""

    rows: int
    nll: float
    observed: dict[str, float | None]
    """Each promise's figure by its name, or None if no row was at risk."""
    prices: dict[str, float]
    broken: list[str]
    """What was found of each promise that these rows break."""

    @classmethod
    def of(cls, windows: Sequence[Served]) -> Self:
        """Pool the windows, of which at least one has a label."""
        labelled = [Served(one.promises, one.outcomes.labelled()) for one in windows]
        observed, prices, broken = {}, {}, []
        for promise in _defaults(windows):
            making = [one.outcomes for one in labelled if _makes(one, promise)]
            tally = join([outcomes.tally(promise) for outcomes in making])
            sampling = Sampling.join([outcomes.sampling for outcomes in making])
            audit = Audit.of(promise, tally, np.ones(len(tally.price), bool), sampling=sampling)
            observed[promise.name] = audit.as_data()["observed"]
            broken += [audit.finding] * (audit.state is State.BROKEN)
            if audit.price is not None:
                prices[promise.price_name] = audit.price
        weight, nll = (
            np.concatenate([getattr(w.outcomes, n) for w in labelled]) for n in ("weight", "nll")
        )
        return cls(len(nll), float(np.average(nll, weights=weight)), observed, prices, broken)


@dataclass(frozen=True)
class Window:
    """One window's figures, and what the loop then did."""

    end: int
    frozen: Figures
    policy: Figures
    action: Action
    promoted: bool


@dataclass(frozen=True)
class Backtest:
    """The loop against a bundle that is never touched."""

    promises: list[Promise]
    frozen: Figures
    policy: Figures
    windows: list[Window]
    refits: int
    promotions: int
    held: int
    steps: int
    """How many times it steered."""
    turns_without_labels: int
    why_without: tuple[str, ...]
    """Why the last of those could not use its labels."""

    @classmethod
    def of(cls, steps: Sequence[Step], initial: int) -> Self:
        """Sum up the steps that followed the `initial` rows."""
        ends = (initial + np.cumsum([len(step) for step in steps])).tolist()
        windows = [
            Window(
                end, Figures.of([one.frozen]), Figures.of([one.policy]), one.action, one.promoted
            )
            for one, end in zip(steps, ends, strict=True)
            if len(one.policy.outcomes.labelled())
        ]
        if not windows:
            raise InputError("No row after --initial has a label, so there is nothing to score.")
        frozen, policy = [step.frozen for step in steps], [step.policy for step in steps]
        unused = [step.labels_unused for step in steps if step.labels_unused]
        return cls(
            _defaults(policy),
            Figures.of(frozen),
            Figures.of(policy),
            windows,
            refits=sum(step.action is Action.REFIT for step in steps),
            promotions=sum(step.promoted for step in steps),
            held=sum(step.held for step in steps),
            steps=sum(step.steered for step in steps),
            turns_without_labels=len(unused),
            why_without=unused[-1] if unused else (),
        )

    def as_data(self) -> dict[str, Any]:
        """As JSON, where each promise's figure and price go under its own names."""
        windows = [
            _flat(one.frozen, one.policy)
            | {"end": one.end, "action": str(one.action), "promoted": one.promoted}
            for one in self.windows
        ]
        counts = {"refits": self.refits, "promotions": self.promotions, "held": self.held}
        counts |= {"steered": self.steps, "labels_unused": self.turns_without_labels}
        return (
            _flat(self.frozen, self.policy)
            | counts
            | {"broken": self.policy.broken, "windows": windows}
        )


def _defaults(windows: Sequence[Served]) -> list[Promise]:
    """Each kind of promise at its default limit, for all rows."""
    first: dict[str, Promise] = {}
    for promise in (promise for window in windows for promise in window.promises):
        first.setdefault(promise.name, promise)
    return list(first.values())


def _makes(window: Served, promise: Promise) -> bool:
    return promise.key in window.outcomes.tallies


def _flat(frozen: Figures, policy: Figures) -> dict[str, Any]:
    before = {
        f"frozen_{name}": value for name, value in {**frozen.observed, **frozen.prices}.items()
    }
    losses = {"rows": policy.rows, "frozen_nll": frozen.nll, "policy_nll": policy.nll}
    return {**losses, **before, **policy.observed, **policy.prices}
