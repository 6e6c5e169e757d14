"""What to do after a check."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from ...core.rows import Rows
from ...model.bundle.bundle import Bundle
from ...model.bundle.online_state import Steering
from ..config.params import Params
from ..evaluate.outcomes import Outcomes, observe, observe_in_parts
from ..fit.splitting import sample_rows
from ..gate.candidates import Candidate
from ..monitor.check import Check
from ..monitor.history import Arrival, History, Period, Production, joined, latest_rows
from ..monitor.labels import Labels, LabelValidation, lookback
from ..monitor.monitor import Monitor
from ..online import UpdateBatch, steer, unseen, with_shortest_half_life
from .refit import choose_window

_FEWEST_TO_STEER = 100  # new labels; fewer wait for the next turn, unless they show harm
_PLACING_ROWS = 2000


class Action(StrEnum):
    """The policy's answer, which `Watch.check` returns.

    `WAIT` means that the rows are too few to tell, and `KEEP` that nothing has done harm. It is
    `REFIT` when enough fair labels show harm. It is `ALERT` when they are too few or unfair, or
    when the rows have moved and no label can say whether that does harm.

    Example:
        >>> from calibrant.pipeline.watching import Action
        >>> Action("refit") is Action.REFIT
        True
    """

    WAIT = "wait"
    KEEP = "keep"
    REFIT = "refit"
    ALERT = "alert"


def decide(check: Check, labels: Labels, min_labels: int) -> Action:
    """Only harm leads to a refit, and only on enough labels, some new, that stand for all rows."""
    if check.broken:
        are_enough = labels.are_representative and len(labels.history or ()) >= min_labels
        return Action.REFIT if are_enough and labels.fresh else Action.ALERT
    if check.labels_are_at_fault or (check.alarms and not check.is_harmless):
        return Action.ALERT
    return Action.KEEP if check.drift else Action.WAIT


class Update(NamedTuple):
    """A steered version, and what it learned from."""

    bundle: Bundle
    lesson: UpdateBatch


@dataclass(frozen=True)
class Turn:
    """Checks what has come in, asks the policy what to do, and picks the rows to learn from."""

    champion: Bundle
    production: Production
    params: Params
    inherited: Steering | None = None
    """That of the champion's predecessor, if the champion has yet to take it over."""

    @cached_property
    def labels(self) -> Labels:
        """The labels to believe."""
        return LabelValidation(self.champion, self.production, self.params).labels()

    @cached_property
    def check(self) -> Check | None:
        """What the monitor saw, if anything is new. Labels may be new only in being mature."""
        is_new = self.production.new_rows or self.production.new_labels
        if not is_new and not (self.params.monitor.mature_after and self.labels.fresh):
            return None
        if not self._outcomes:
            return None
        return self._monitor.check(self._outcomes, self.labels, self.production.new_rows)

    @cached_property
    def action(self) -> Action:
        """What the policy says. Once steering is under way, a refit is for what it cannot mend."""
        if self.check is None:
            return Action.WAIT
        action = decide(self.check, self.labels, self.params.recalibrate.min_labels)
        if action is Action.REFIT and self.champion.steering and self._step:
            return Action.KEEP if self.is_mended_by(self._step.bundle) else action
        return action

    @cached_property
    def window(self) -> Rows:
        """The labelled rows that a refit learns from."""
        return choose_window(self._history(), self.champion, self.params)

    def step(self, refit: Bundle | None = None) -> Update | None:
        """Steer the champion, or the refit that has just replaced it, if there is cause.

        A refit is steered at once, to take over any accounts and the labels that it was spared.
        """
        if refit is None:
            return self._step
        has_more = self._earlier or self.window.later is not None
        return self._steered(refit, fewest=1) if has_more else None

    def recent(self, least: int | None = None) -> Iterator[Rows]:
        """All the new rows, and older ones up to about `monitor.rows` in all."""
        count = max(self.production.new_rows, least or self.params.monitor.rows)
        return latest_rows(self.production, self.champion, count)

    def is_mended_by(self, steered: Bundle) -> bool:
        """Whether the harm is of a kind that steering mends, so that a refit has nothing to add.

        A promise's account pays back its own failures. And if the quickest correction would mend
        the probabilities, the blend takes it up as soon as the harm proves to last.
        """
        for bundle in (steered, with_shortest_half_life(steered)):
            monitor = Monitor(bundle, self.params.monitor)
            found = [s for s in monitor.degradation(self.labels).signals if s.is_of_calibration]
            if not found or monitor.alarm(signal for signal in found if signal.is_local):
                return False
            if not monitor.alarm(found):
                return True
        return False

    def objection_to(self, waiting: Bundle) -> str | None:
        """The promise that a waiting version breaks, on new labels of rows like today's."""
        if not (self._outcomes and self.labels.are_representative and self.labels.fresh):
            return None
        rows = self._history().latest(max(self.labels.fresh, self.params.monitor.min_rows)).rows
        labelled = observe_in_parts(self.champion.as_fitted(), rows).as_population()
        if not self._monitor.look_alike(labelled, self._outcomes):
            return None
        for audit in Candidate(waiting, observe_in_parts(waiting, rows)).broken():
            return f"It breaks a promise on {len(rows):,} new labels. {audit.finding}"
        return None

    def _steered(self, bundle: Bundle, fewest: int) -> Update | None:
        if (
            not self.params.recalibrate.steer
            or not self.check
            or not self.labels.are_representative
        ):
            return None
        history = self._history().latest(lookback(bundle))
        if (is_new := unseen(history, self._earlier)).sum() < fewest:
            return None
        most, seed = max(lookback(bundle) // 2, _PLACING_ROWS), self.params.seed
        samples = [sample_rows([rows], most, seed) for rows in self.recent(_PLACING_ROWS)]
        lesson = UpdateBatch.of(
            history, is_new, sample_rows([joined(samples)], most, seed), self.champion
        )
        return Update(steer(bundle, lesson, self._earlier), lesson)

    @cached_property
    def _step(self) -> Update | None:
        is_urgent = self.check is not None and self.check.broken
        return self._steered(self.champion, fewest=1 if is_urgent else _FEWEST_TO_STEER)

    @property
    def _earlier(self) -> Steering | None:
        return self.champion.steering or self.inherited

    @cached_property
    def _monitor(self) -> Monitor:
        return Monitor(self.champion, self.params.monitor)

    @cached_property
    def _outcomes(self) -> Outcomes | None:
        fitted = self.champion.as_fitted()
        parts = [observe(fitted, rows) for rows in self.recent()]
        return Outcomes.join(parts) if parts else None

    def _history(self) -> History:
        if (history := self.labels.usable) is None:
            raise ValueError("There are no labels to learn from. Refit only when `check` says so.")
        return history


def check_once(
    bundle: Bundle, read: Callable[[], Iterable[Rows]], params: Params, arrived: float | None = None
) -> Check:
    """Check one period's rows, which `read` streams afresh at each call."""
    now, rows, labels = time.time(), 0, 0
    for batch in read():
        rows, labels = rows + len(batch), labels + len(batch.labelled())
    period = Period(
        read=lambda: (Arrival(batch, arrived or now) for batch in read()),
        rows=rows,
        labels=labels,
        new_labels=labels,
    )
    production = Production(periods=lambda: [period], new_rows=rows, new_labels=labels, now=now)
    turn = Turn(bundle, production, params)
    return turn.check or Check(0, 0, 0, (), ())
