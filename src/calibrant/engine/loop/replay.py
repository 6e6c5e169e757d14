"""A backtest: the loop's steps, carried out in memory over rows in time order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ...core.errors import InputError, captured_warnings
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows
from ...core.statistics.sampling import Sampling
from ...model.bundle.bundle import Bundle
from ...model.bundle.guard import Cusum, drift_scores, require_baseline
from ...model.promises.base import Promise, PromiseTest, State
from ...model.promises.capacity import ReviewBudget
from ..config.params import Params
from ..evaluate.outcomes import Outcomes, calibrate_rows, join, observe
from ..fit.bundling import fit_bundle
from ..fit.splitting import sample_rows, split_rows
from ..gate.candidates import learned_hashes
from ..gate.gate import Champion, GateOutcome, judge
from ..monitor.history import Production, are_dates
from .periods import Checkpoint, Lineage, PredictionBatch, Snapshot
from .step import Action, decide

Labelling = Callable[[Rows, Outcomes, Bundle], Array]
"""For each row of a window as it was served, how many windows late its label is. It may be inf."""


def labelling(late: int = 0, only_escalated: bool = False) -> Labelling:
    """Labels that are some windows late, for all rows or for those reviewed or audited."""

    def delays(rows: Rows, outcomes: Outcomes, bundle: Bundle) -> Array:
        is_labelled = ~outcomes.automated(bundle) | (not only_escalated)
        if bundle.audit_share:
            is_labelled |= bundle.audit_share.marks(rows.ids)
        return np.where(is_labelled, late, np.inf)

    return delays


@dataclass(frozen=True)
class Served:
    """A bundle's promises, and its outcomes on a window."""

    promises: list[Promise]
    outcomes: Outcomes
    guarded: int = 0
    """How many rows came while the guard was tripped."""

    @classmethod
    def by(cls, bundle: Bundle, rows: Rows, guard: Cusum, budget: ReviewBudget) -> Self:
        """Apply a bundle to a window, under any guard and review capacity that it has."""
        calibrated, guarded = calibrate_rows(bundle, rows), np.zeros(len(rows), bool)
        if bundle.is_guarded:
            scores = drift_scores(bundle, calibrated, rows.features)
            times = np.arange(len(rows)) if rows.times is None else rows.times
            guarded = guard.update(require_baseline(bundle), scores, rows.groups, times)
        calibrated = bundle.within_capacity(calibrated.withheld(guarded), budget)
        return cls(bundle.promises, observe(bundle, rows, calibrated), int(guarded.sum()))


@dataclass(frozen=True)
class Iteration:
    """One window: how it was predicted before its labels were known, and what followed."""

    frozen: Served
    policy: Served
    action: Action
    promoted: bool
    steered: bool
    held: bool
    """Whether a refit passed the gate but needed approval, which a backtest never gives."""
    labels_unused: tuple[str, ...]
    """Why the loop could not learn from the labels, if it could not."""

    def __len__(self) -> int:
        return len(self.policy.outcomes)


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
    rows = replace(rows, versions=None)  # a service's logged versions are not this replay's
    fitted, _ = _fit(rows[:initial], params)
    log, delays = _Log([fitted.bundle]), delays or labelling()
    policy, frozen = ((Cusum(), ReviewBudget()) for _ in range(2))
    for start in range(initial, len(rows), window):
        new, champion = rows[start : start + window], log.versions[-1]
        served = Served.by(champion, new, *policy)
        production = log.production(new, delays(new, served.outcomes, champion))
        decision, refit, outcome = decide(champion, production, params), None, None
        if decision.action is Action.REFIT:
            challenger, (*learned, test) = _fit(decision.findings.window, params)
            serving = fitted._replace(bundle=champion)
            outcome = judge(challenger.bundle, serving, [test].copy, params, learned.copy).outcome()
            if outcome is GateOutcome.PASSED:
                fitted, refit = challenger, challenger.bundle
                log.promote(refit, is_refit=True)
        update, _ = decision.conclude(refit)
        if update:
            log.promote(update.bundle, is_refit=False)
        labels = decision.findings.labels
        yield Iteration(
            frozen=Served.by(log.versions[0], new, *frozen),
            policy=served,
            action=decision.action,
            promoted=refit is not None,
            steered=update is not None,
            held=outcome is GateOutcome.WAITING,
            labels_unused=labels.remarks
            if labels.history and not labels.are_representative
            else (),
        )


@dataclass
class _Log:
    """The windows, checks and versions so far, in place of the store and the registry."""

    versions: list[Bundle]
    """The champion is the last, and each one's number is its position."""
    fit: int = 0
    """The number of the champion's fit."""
    windows: list[tuple[Rows, Array]] = field(default_factory=list)
    """Each window's rows, and the number of the window after which each label arrives."""
    checks: list[Checkpoint] = field(default_factory=list)

    def production(self, rows: Rows, delays: Array) -> Production:
        """Add the next window and its check, and return the rows so far as the loop sees them."""
        latest, champion = len(self.windows), len(self.versions) - 1
        self.windows.append((rows, np.where(rows.labels == NO_LABEL, np.inf, latest + delays)))
        now = 0.0 if rows.times is None else float(rows.times.max())
        times = [*(check.at for check in self.checks), now]
        batches = [
            PredictionBatch(
                n + 1, len(due), times[n], int((due <= latest).sum()), int((due == latest).sum())
            )
            for n, (_, due) in enumerate(self.windows)
        ]

        def read(batch: PredictionBatch) -> list[tuple[Rows, Array]]:
            rows, due = self.windows[batch.number - 1]
            return [(rows.without_labels(due > latest), due)]

        snapshot = Snapshot(batches=batches, read=read, now=now, checks=self.checks.copy())
        self.checks.append(Checkpoint(latest + 1, now, champion, champion))
        same_fit = range(self.fit, champion)
        return snapshot.production(Lineage(champion, self.versions.__getitem__, same_fit))

    def promote(self, bundle: Bundle, is_refit: bool) -> None:
        """Make a bundle the champion."""
        self.fit = len(self.versions) if is_refit else self.fit
        self.versions.append(bundle)


def _fit(rows: Rows, params: Params) -> tuple[Champion, list[Rows]]:
    """Split and fit as the DVC stages do. It returns the fit, conformal and test rows too."""
    [parts] = split_rows(lambda: [rows], params, "The window")
    learned = parts["fit"], parts["conformal"]
    fit, held = (sample_rows([part], params.fit.max_rows, params.seed) for part in learned)
    with captured_warnings():  # dozens of fits would repeat them
        return Champion(fit_bundle(fit, held, params), learned_hashes(learned)), [*parts.values()]


@dataclass(frozen=True)
class Figures:
    """The metrics of the bundles that served some windows, on their labelled rows."""

    rows: int
    nll: float
    observed: dict[str, float | None]
    """Each promise's figure by its name, or None if no row was at risk."""
    prices: dict[str, float]
    """Each promise's efficiency, such as the mean set size, and any `cost` of a row."""
    broken: list[str]
    """The finding for each promise that these rows break."""
    guarded: float
    """The share of all rows that came while the guard was tripped."""

    @classmethod
    def of(cls, windows: Sequence[Served]) -> Self:
        """Pool the windows, of which at least one has a label."""
        labelled = [Served(one.promises, one.outcomes.labelled()) for one in windows]
        observed, prices, broken = {}, {}, []
        per_label = list(dict.fromkeys(p for w in windows for p in w.promises if p.is_per_label))
        for promise in (*_default_promises(windows), *per_label):
            tallied = [one.outcomes for one in labelled if promise.key in one.outcomes.tallies]
            tally = join([outcomes.tally(promise) for outcomes in tallied])
            sampling = Sampling.join([outcomes.sampling for outcomes in tallied])
            test = PromiseTest.of(
                promise, tally, np.ones(len(tally.price), bool), sampling=sampling
            )
            if promise.is_per_label:  # which are too many for a figure each
                broken += [test.finding] * replace(test, scopes=len(per_label)).is_broken
                continue
            observed[promise.name] = test.as_data()["observed"]
            broken += [test.finding] * (test.state is State.BROKEN)
            if test.price is not None:
                prices[promise.price_name] = test.price
        weight, nll = (
            np.concatenate([getattr(w.outcomes, n) for w in labelled]) for n in ("weight", "nll")
        )
        if (costs := join([one.outcomes.cost for one in labelled])) is not None:
            prices["cost"] = float(np.average(costs, weights=weight))
        guarded = sum(one.guarded for one in windows) / sum(len(one.outcomes) for one in windows)
        loss = float(np.average(nll, weights=weight))
        return cls(len(nll), loss, observed, prices, broken, guarded)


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
    """The loop's results, beside those of the first bundle if it is never updated."""

    promises: list[Promise]
    frozen: Figures
    policy: Figures
    windows: list[Window]
    refits: int
    promotions: int
    held: int
    steps: int
    """How many online updates it made."""
    iterations_without_labels: int
    why_labels_unused: tuple[str, ...]
    """Why the last of those iterations could not use its labels."""

    @classmethod
    def of(cls, steps: Sequence[Iteration], initial: int) -> Self:
        """Summarise the iterations that followed the `initial` rows."""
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
            _default_promises(policy),
            Figures.of(frozen),
            Figures.of(policy),
            windows,
            refits=sum(step.action is Action.REFIT for step in steps),
            promotions=sum(step.promoted for step in steps),
            held=sum(step.held for step in steps),
            steps=sum(step.steered for step in steps),
            iterations_without_labels=len(unused),
            why_labels_unused=unused[-1] if unused else (),
        )

    def as_data(self) -> dict[str, Any]:
        """As JSON, where each promise's figure and efficiency go under its own names."""
        windows = [
            _flat(one.frozen, one.policy)
            | {"end": one.end, "action": str(one.action), "promoted": one.promoted}
            for one in self.windows
        ]
        counts = {"refits": self.refits, "promotions": self.promotions, "held": self.held}
        counts |= {"steered": self.steps, "labels_unused": self.iterations_without_labels}
        return (
            _flat(self.frozen, self.policy)
            | counts
            | {"broken": self.policy.broken, "windows": windows}
        )


def _default_promises(windows: Sequence[Served]) -> list[Promise]:
    """Each kind of promise at its default limit, for all rows."""
    first: dict[str, Promise] = {}
    for promise in (promise for window in windows for promise in window.promises):
        if not promise.is_per_label:
            first.setdefault(promise.name, promise)
    return list(first.values())


def _flat(frozen: Figures, policy: Figures) -> dict[str, Any]:
    before = {
        f"frozen_{name}": value for name, value in {**frozen.observed, **frozen.prices}.items()
    }
    losses = {"rows": policy.rows, "frozen_nll": frozen.nll, "policy_nll": policy.nll}
    guarded = {"frozen_guarded": frozen.guarded, "guarded": policy.guarded}
    return {**losses, **guarded, **before, **policy.observed, **policy.prices}
