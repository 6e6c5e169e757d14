"""One step of the loop, as a pure function. The flow and `replay` both carry it out like this:

    decision = decide(champion, production, params)
    refit = fit_and_gate(decision.findings.window) if decision.action is Action.REFIT else None
    update, alert = decision.conclude(refit)

The flow refits through DVC and publishes to the registry, and `replay` does both in memory.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...core.rows import Rows, joined
from ...model.bundle.bundle import Bundle
from ...model.bundle.online_state import OnlineState
from ..config.params import Params
from ..estimates.unlabelled import estimate_from
from ..evaluate.outcomes import Outcomes, observe, observe_in_parts
from ..fit.bundling import REFERENCE_ROWS
from ..fit.splitting import sample_rows
from ..gate.candidates import Candidate, efficiency_losses
from ..gate.gate import Champion, why_incomparable
from ..monitor.automation import Automation, automation_of
from ..monitor.check import Check
from ..monitor.history import Arrival, History, Period, Production, latest_rows
from ..monitor.labels import Labels, LabelValidation, lookback
from ..monitor.monitor import Monitor
from ..online import UpdateBatch, harmless_drift, steer, stopped, unseen, with_shortest_half_life
from .refit import choose_window, corrected_for_priors

_FEWEST_TO_UPDATE = 100  # new labels; fewer wait for the next step, unless they show degradation
_AUTOMATION_ROWS = 5000  # the most on which the automated share is measured
_THRESHOLD_ROWS = 2000  # the fewest recent rows on which an update places its thresholds


class Action(StrEnum):
    """What the loop decides to do, which `Watch.check` returns.

    `WAIT` means that the rows are too few to tell, and `KEEP` that no refit is needed, though the
    champion may be updated online. It is `REFIT` when enough representative labels show
    degradation. It is `ALERT` when those are too few or biased, or when the rows have drifted and
    no label can say whether that matters.

    Example:
        >>> from calibrant.pipeline.watching import Action
        >>> Action("refit") is Action.REFIT
        True
    """

    WAIT = "wait"
    KEEP = "keep"
    REFIT = "refit"
    ALERT = "alert"


class Alert(NamedTuple):
    """Why a person is needed."""

    event: str
    """What the webhook calls it."""
    text: str


class Update(NamedTuple):
    """A bundle after one step of online recalibration, and what it was made from."""

    bundle: Bundle
    parent: Bundle
    batch: UpdateBatch

    def efficiency_losses(self, most: float) -> list[str]:
        """Any large loss in this one step, or else one that many small steps have just reached."""
        new = self.batch.labelled[self.batch.is_new]
        after, before, fitted = (
            Candidate(one, observe_in_parts(one, new))
            for one in (self.bundle, self.parent, self.parent.as_fitted())
        )
        if sudden := [loss.text for loss in efficiency_losses(after, before, most)]:
            return sudden
        if any(efficiency_losses(before, fitted, most)):
            return []
        return [f"Since the fit: {loss.text}" for loss in efficiency_losses(after, fitted, most)]


@dataclass(frozen=True)
class Findings:
    """What production's rows and labels show of the champion. Each part is found when asked for."""

    champion: Bundle
    production: Production
    params: Params

    @cached_property
    def labels(self) -> Labels:
        """The labels that can be used, or why none can."""
        return LabelValidation(self.champion, self.production, self.params).labels()

    @cached_property
    def check(self) -> Check | None:
        """What the monitor saw, if anything is new. Labels may be new only in being mature."""
        is_new = self.production.new_rows or self.production.new_labels
        if not is_new and not (self.params.monitor.mature_after and self.labels.fresh):
            return None
        if not self._outcomes:
            return None
        estimate = None
        if not self.champion.schema.is_multilabel:
            estimate = estimate_from(self.champion, self._recent(), self.params.seed)
        return self._monitor.check(self._outcomes, self.labels, self.production.new_rows, estimate)

    @cached_property
    def window(self) -> Rows:
        """The labelled rows that a refit learns from."""
        return choose_window(self._history, self.champion, self.params)

    @property
    def labels_needed(self) -> int:
        """How many more usable labels a refit needs."""
        return max(self.params.recalibrate.min_labels - len(self.labels.usable or ()), 0)

    def automation(self, bundle: Bundle) -> Automation | None:
        """What the champion, or its successor, does with the latest rows, if they are enough."""
        rows = self._latest
        is_known = rows is not None and len(rows) >= self.params.monitor.min_rows / 2
        return automation_of(bundle, rows) if rows and is_known else None

    def update(self, bundle: Bundle, controller: OnlineState | None, fewest: int) -> Update | None:
        """Recalibrate a bundle online, if at least so many labels are new to its controller.

        Without online recalibration, an update only tells the guard of drift that is harmless.
        """
        if not (self.check and self.labels.are_representative) or bundle.schema.is_multilabel:
            return None
        recalibrates = self.params.recalibrate.steer
        if not (
            recalibrates or (bundle.is_guarded and self.labels.fresh and not self.check.broken)
        ):
            return None
        history = self._history.latest(lookback(bundle))
        if (is_new := unseen(history, controller)).sum() < fewest:
            return None
        if not ((is_harmless := harmless_drift(bundle, history)).any() or recalibrates):
            return None
        most, seed = max(lookback(bundle) // 2, _THRESHOLD_ROWS), self.params.seed
        samples = [sample_rows([rows], most, seed) for rows in self._recent(_THRESHOLD_ROWS)]
        recent = sample_rows([joined(samples)], most, seed)
        batch = UpdateBatch.of(history, is_new, recent, self.champion, is_harmless)
        batch = replace(batch, recalibrates=recalibrates)
        return Update(steer(bundle, batch, controller), bundle, batch)

    def are_fixed_by(self, updated: Bundle) -> bool:
        """Whether online updates fix the degradation, so that a refit has nothing to add.

        Each promise's controller makes up for its own failures. And if the correction with the
        shortest memory fixes the probabilities, the blend moves to it once the drift persists.
        """
        if any(
            t.is_broken and not t.promise.has_controller
            for t in (self.check.audits if self.check else ())
        ):
            return False
        for bundle in (updated, with_shortest_half_life(updated)):
            monitor = Monitor(bundle, self.params.monitor)
            found = [s for s in monitor.degradation(self.labels).signals if s.is_of_calibration]
            if not found or monitor.alarm(signal for signal in found if signal.is_local):
                return False
            if not monitor.alarm(found):
                return True
        return False

    def prior_correction(self) -> Bundle | None:
        """The champion under new class priors, if label shift explains all of the drift."""
        recent = sample_rows(self._recent(), REFERENCE_ROWS, self.params.seed)
        corrected = corrected_for_priors(self.champion, recent, self.params)
        return None if corrected is None or self.objection_to(corrected) else corrected

    def objection_to(self, waiting: Bundle) -> str | None:
        """The promise that a waiting version breaks, on new labels of rows like today's."""
        if not (self._outcomes and self.labels.are_representative and self.labels.fresh):
            return None
        if why_incomparable(waiting, Champion(self.champion, np.empty(0, np.uint64))):
            return None
        rows = self._history.latest(max(self.labels.fresh, self.params.monitor.min_rows)).rows
        labelled = observe_in_parts(self.champion.as_fitted(), rows, with_drift=True)
        if not self._monitor.look_alike(labelled.as_representative(), self._outcomes):
            return None
        for test in Candidate(waiting, observe_in_parts(waiting, rows)).broken():
            return f"It breaks a promise on {len(rows):,} new labels. {test.finding}"
        return None

    def rows_to_compare(self) -> tuple[Rows | None, tuple[str, ...]]:
        """The latest labelled rows, or else the latest of all, with any caveat about them."""
        most = lookback(self.champion)
        if (history := self.labels.history) is None:
            recent = list(self._recent(most))
            return (sample_rows([joined(recent)], most, self.params.seed) if recent else None), ()
        caveat = "The labelled rows may not be representative, so neither may these figures."
        return history.latest(most).rows, (caveat,) * (not self.labels.are_representative)

    def _recent(self, least: int | None = None) -> Iterator[Rows]:
        """All the new rows, and older ones up to about `monitor.rows` in all."""
        count = max(self.production.new_rows, least or self.params.monitor.rows)
        return latest_rows(self.production, self.champion, count)

    @cached_property
    def _latest(self) -> Rows | None:
        """A sample of the new rows, with older ones only if those are few."""
        most, seed = min(lookback(self.champion), _AUTOMATION_ROWS), self.params.seed
        kept = list[Rows]()
        for rows in self._recent(self.params.monitor.min_rows):
            kept.append(rows)
            if sum(map(len, kept)) > 2 * most:
                kept = [sample_rows([joined(kept)], most, seed)]
        return sample_rows([joined(kept)], most, seed) if kept else None

    @cached_property
    def _monitor(self) -> Monitor:
        return Monitor(self.champion, self.params.monitor)

    @cached_property
    def _outcomes(self) -> Outcomes | None:
        fitted = self.champion.as_fitted()
        parts = [observe(fitted, rows, with_drift=True) for rows in self._recent()]
        return Outcomes.join(parts) if parts else None

    @property
    def _history(self) -> History:
        if (history := self.labels.usable) is None:
            raise ValueError("There are no labels to learn from. Refit only when `check` says so.")
        return history


@dataclass(frozen=True)
class Decision:
    """What to do about some findings."""

    action: Action
    findings: Findings
    controller: OnlineState | None
    """The state from which online recalibration goes on."""
    update: Update | None = None
    """The champion's online update, which applies unless a refit replaces the champion."""
    is_fixed: bool = False
    """Whether there is degradation, and that update fixes it."""

    def conclude(
        self, refit: Bundle | None = None, waiting: int | None = None, is_overruled: bool = False
    ) -> tuple[Update | None, Alert | None]:
        """The online update to publish and the alert to raise, once any refit has been judged.

        Args:
            refit: The refit, if it has become champion. It is updated at once, to take over the
                controller and to learn from the labels that were held out to test it.
            waiting: The number of the refit's version, if it waits for approval.
            is_overruled: Whether a person has changed the champion since the decision.
        """
        update = None if is_overruled or refit else self.update
        if refit and (self.controller or self.findings.window.later is not None):
            update = self.findings.update(refit, self.controller, fewest=1)
        return update, self._alert(refit, update, waiting)

    def _alert(
        self, refit: Bundle | None, update: Update | None, waiting: int | None
    ) -> Alert | None:
        if (check := self.findings.check) is None:
            return None
        is_automatic = self.findings.params.registry.approval == "auto"
        if halted := stopped(update.bundle if update else refit or self.findings.champion):
            when = "" if is_automatic else ", once you promote the updated version"
            text = (
                "New labels show a promise broken, so for now no row is accepted or flagged by it"
            )
            return Alert("stopped", f"{text}{when}: {halted[0]}")
        if waiting:
            return Alert(
                "shift", f"The data has shifted, and version {waiting} waits for approval."
            )
        if check.labels_are_at_fault:
            text = "The labels cannot be trusted, so the loop cannot learn from them."
            return Alert("labels", text)
        is_fixed = refit or (update and is_automatic and self.is_fixed)
        is_cleared = refit or (update and is_automatic and update.batch.is_harmless.any())
        if check.trips_guard and not is_cleared:
            text = "The guard holds rows back until they recover, or labels bring a new champion."
            return Alert("shift", f"The data has shifted. {text}")
        if (check.broken or self.action is Action.ALERT) and not is_fixed:
            return Alert("shift", "The data has shifted, and no new champion has fixed it.")
        return None


def decide(
    champion: Bundle, production: Production, params: Params, inherited: OnlineState | None = None
) -> Decision:
    """Check what has come in, and decide to wait, keep, refit or alert.

    Only degradation leads to a refit, and only on enough representative labels, some of them new.
    Once online recalibration is under way, a refit is for what that cannot fix. `inherited` is the
    controller of the champion's predecessor, if the champion has yet to take it over.
    """
    findings, controller = Findings(champion, production, params), champion.steering or inherited
    if (check := findings.check) is None:
        return Decision(Action.WAIT, findings, controller)

    update = findings.update(champion, controller, fewest=1 if check.broken else _FEWEST_TO_UPDATE)
    is_fixed = bool(check.broken and update and findings.are_fixed_by(update.bundle))
    if check.broken:
        labels = findings.labels
        are_enough = len(labels.history or ()) >= params.recalibrate.min_labels
        if not (labels.are_representative and are_enough and labels.fresh):
            action = Action.ALERT
        else:
            action = Action.KEEP if champion.steering and is_fixed else Action.REFIT
    elif check.labels_are_at_fault or (check.alarms and not check.is_harmless):
        action = Action.ALERT
    else:
        action = Action.KEEP if check.drift else Action.WAIT
    return Decision(action, findings, controller, update, is_fixed)


def check_once(
    bundle: Bundle,
    read: Callable[[], Iterable[Rows]],
    params: Params,
    now: float,
    arrived: float | None = None,
) -> Check:
    """Check one period's rows, which `read` streams afresh at each call."""
    rows, labels = 0, 0
    for batch in read():
        rows, labels = rows + len(batch), labels + len(batch.labelled())
    period = Period(
        read=lambda: (Arrival(batch, arrived or now) for batch in read()),
        rows=rows,
        labels=labels,
        new_labels=labels,
    )
    production = Production(periods=lambda: [period], new_rows=rows, new_labels=labels, now=now)
    return Findings(bundle, production, params).check or Check(0, 0, 0, (), ())
