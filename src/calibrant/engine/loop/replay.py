"""A backtest: the loop's turns, the fit, the gate and steering, run over rows in time order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ...core.errors import InputError, captured_warnings
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows
from ...core.statistics.sampling import Sampling
from ...model.bundle.bundle import Bundle
from ...model.promises.base import Promise, PromiseTest, State
from ..config.params import Params
from ..evaluate.outcomes import Outcomes, join, observe
from ..fit.bundling import fit_bundle
from ..fit.splitting import sample_rows, split_rows
from ..gate.candidates import learned_hashes
from ..gate.gate import Champion, judge
from ..monitor.history import Arrival, Period, Production, are_dates
from .step import Action, Turn

Labelling = Callable[[Rows, Outcomes, Bundle], Array]
"""For each row of a window as it was served, how many windows late its label is. It may be inf."""


def labelling(late: int = 0, only_escalated: bool = False) -> Labelling:
    """Labels that are some windows late, for all rows or for those reviewed or audited."""

    def delays(rows: Rows, outcomes: Outcomes, bundle: Bundle) -> Array:
        is_labelled = (outcomes.action == len(bundle.classes)) | (not only_escalated)
        if bundle.audit_share:
            is_labelled |= bundle.audit_share.marks(rows.ids)
        return np.where(is_labelled, late, np.inf)

    return delays


@dataclass(frozen=True)
class Served:
    """What one bundle promised, and how it did on a window."""

    promises: list[Promise]
    outcomes: Outcomes

    @classmethod
    def by(cls, bundle: Bundle, rows: Rows) -> "Served":
        """Apply a bundle to a window."""
        return cls(bundle.promises, observe(bundle, rows))


@dataclass(frozen=True)
class Iteration:
    """One window: how it was predicted before its labels were known, and what followed."""

    frozen: Served
    policy: Served
    action: Action
    promoted: bool
    steered: bool
    held: bool
    """Whether a refit passed but would have waited for a person, whom a backtest lacks."""
    labels_unused: tuple[str, ...]
    """Why the loop could not learn from the labels, if it could not."""

    def __len__(self) -> int:
        return len(self.policy.outcomes)


@dataclass
class _Stream:
    """The windows so far, in place of the ledger."""

    windows: list[tuple[Rows, Array, Bundle]] = field(default_factory=list)
    """Each one's rows, the turn at which each label comes, and what served it."""
    times: list[float] = field(default_factory=list)

    def add(self, rows: Rows, delays: Array, champion: Bundle) -> Production:
        due = np.where(rows.labels == NO_LABEL, np.inf, len(self.windows) + delays)
        self.windows.append((rows, due, champion))
        self.times.append(0.0 if rows.times is None else float(rows.times.max()))
        turn = len(self.windows) - 1
        periods = [self._period(number, turn, champion) for number in range(turn, -1, -1)]
        return Production(
            periods=lambda: periods,
            new_rows=len(rows),
            new_labels=sum(period.new_labels for period in periods),
            now=self.times[-1],
            last_check=self.times[-2] if turn else -np.inf,
        )

    def _period(self, number: int, turn: int, champion: Bundle) -> Period:
        (rows, due, served), time = self.windows[number], self.times[number]
        return Period(
            read=lambda: [
                Arrival(replace(rows, labels=np.where(due <= turn, rows.labels, NO_LABEL)), time)
            ],
            rows=len(rows),
            labels=int((due <= turn).sum()),
            new_labels=int((due == turn).sum()),
            served_by=None if served is champion else lambda: served,
            is_same_fit=served.calibrator is champion.calibrator,
        )


def replay(
    rows: Rows, initial: int, window: int, params: Params, delays: Labelling | None = None
) -> Iterator[Iteration]:
    """Fit on the first rows. Then predict each window, and only afterwards learn from it."""
    if not 0 < initial < len(rows) or window < 1:
        raise InputError(
            f"There are {len(rows):,} rows. --initial must leave some to replay, and both it and "
            "--window must be at least 1."
        )
    if params.monitor.mature_after and not are_dates(rows.times, np.inf):
        raise InputError("To replay with mature_after, name a column of dates with --time.")
    if rows.times is not None:
        rows = rows[np.argsort(rows.times, kind="stable")]
    champion, _ = _fit(rows[:initial], params)
    frozen, stream, delays = champion.bundle, _Stream(), delays or labelling()
    for start in range(initial, len(rows), window):
        new, bundle = rows[start : start + window], champion.bundle
        served = Served.by(bundle, new)
        turn = Turn(bundle, stream.add(new, delays(new, served.outcomes, bundle), bundle), params)
        refit, held = None, False
        if turn.action is Action.REFIT:
            challenger, (*learned, test) = _fit(turn.window, params)
            verdict = judge(challenger.bundle, champion, [test].copy, params, learned.copy)
            if not (held := verdict.waits) and verdict.passed:
                champion, refit = challenger, challenger.bundle
        if step := turn.step(refit):
            champion = champion._replace(bundle=step.bundle)
        unused = (
            turn.labels.remarks
            if turn.labels.history and not turn.labels.are_representative
            else ()
        )
        yield Iteration(
            Served.by(frozen, new), served, turn.action, bool(refit), bool(step), held, unused
        )


def _fit(rows: Rows, params: Params) -> tuple[Champion, list[Rows]]:
    """What the stages do for the flow. It returns the fit, conformal and test rows too."""
    [parts] = split_rows(lambda: [rows], params, "The window")
    learned = parts["fit"], parts["conformal"]
    fit, held = (sample_rows([part], params.fit.max_rows, params.seed) for part in learned)
    with captured_warnings():  # dozens of fits would repeat them
        return Champion(fit_bundle(fit, held, params), learned_hashes(learned)), [*parts.values()]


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
            audit = PromiseTest.of(
                promise, tally, np.ones(len(tally.price), bool), sampling=sampling
            )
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
    def of(cls, steps: Sequence[Iteration], initial: int) -> Self:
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
