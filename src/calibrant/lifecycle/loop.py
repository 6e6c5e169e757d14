"""One turn of the loop, which the scheduled flow, the backtest and a single check all take."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..bundle import Bundle
from ..config.params import Params
from ..core.errors import caution
from ..core.numerics import Array
from ..core.rows import Rows
from ..evaluation.outcomes import Outcomes, observe, observe_in_parts, reference_of
from ..fitting.splitting import sample_rows
from .check import Check
from .contestants import TestedBundle
from .history import Arrival, History, Period, Production, joined, latest_rows
from .labels import Labels, Vetting, remembered
from .monitor import Monitor
from .policy import Action, decide
from .steering import Lesson, steer, unseen

FEWEST_TO_STEER = 100
"""New labels. Fewer wait for the next turn."""

_PLACING_ROWS = 2000
_MOST_LATER = 1 / 3  # of a window


@dataclass(frozen=True)
class Turn:
    """Checks what has come in, asks the policy what to do, and picks the rows to learn from."""

    champion: Bundle
    production: Production
    params: Params

    @cached_property
    def labels(self) -> Labels:
        """The labels to believe."""
        return Vetting(self.champion, self.production, self.params).labels()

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
        action = decide(self.check, self.params.recalibrate.min_labels)
        if action is Action.REFIT and self.champion.steering and (steered := self.steered):
            return Action.KEEP if self.is_mended_by(steered) else action
        return action

    @cached_property
    def steered(self) -> Bundle | None:
        """The champion's next version, if it is not refitted."""
        lesson = self.lesson(has_refitted=False)
        return steer(self.champion, lesson, self.champion.steering) if lesson else None

    def recent(self, least: int | None = None) -> Iterator[Rows]:
        """All the new rows, and older ones up to about `monitor.rows` in all."""
        count = max(self.production.new_rows, least or self.params.monitor.rows)
        return latest_rows(self.production, self.champion, count)

    def window(self) -> Rows:
        """The labelled rows that a refit learns from: all since the shift, and a few at least."""
        history = self._history()
        latest = history.latest(max(self.labels.fresh, self.params.recalibrate.rows))
        since = history.period <= _start_of_shift(history, latest, self.champion.as_fitted())
        chosen = history[since] if since.sum() > len(latest) else latest
        window = replace(chosen.rows, later=self._later(chosen))
        if self.champion.clustering is not None and window.features is None:
            caution("Some recent files lack features, so the refit does without.")
        if self.params.split.by == "time" and window.times is None:
            window = replace(window, times=np.arange(len(window), dtype=np.float64))
        if (segment := self.champion.segment) is not None:  # files may spell a value differently
            spelt = {segment: self.champion.sets.as_fitted(window.segments[segment])}
            window = replace(window, segments={**window.segments, **spelt})
        return window

    def lesson(self, has_refitted: bool) -> Lesson | None:
        """What to steer by, if steering is on and has enough new labels that stand for all rows.

        A refit is steered at once, to take over any accounts and the labels that it was spared.
        """
        earlier = self.champion.steering
        if not self.params.recalibrate.steer or not self.check or not self.labels.stand_for_all:
            return None
        history = self._history().latest(remembered(self.champion))
        is_new = unseen(history, earlier)
        has_all = has_refitted and not earlier and self.window().later is None
        if has_all or is_new.sum() < (1 if has_refitted else FEWEST_TO_STEER):
            return None
        most = max(remembered(self.champion) // 2, _PLACING_ROWS)
        samples = [
            sample_rows([rows], most, self.params.seed) for rows in self.recent(_PLACING_ROWS)
        ]
        recent = sample_rows([joined(samples)], most, self.params.seed)
        return Lesson.of(history, is_new, recent, self.champion)

    def is_mended_by(self, bundle: Bundle) -> bool:
        """Whether the newest labels, if they are enough, show no harm under another bundle."""
        monitor = Monitor(bundle, self.params.monitor)
        latest = self._history().latest(max(self.labels.fresh, self.params.monitor.min_rows))
        found = monitor.harm(latest.rows, self.labels).signals
        return bool(found) and not monitor.alarm(found)

    def objection_to(self, waiting: Bundle) -> str | None:
        """The promise that a waiting version breaks, on new labels of rows like today's."""
        if not (self._outcomes and self.labels.stand_for_all and self.labels.fresh):
            return None
        rows = self._history().latest(max(self.labels.fresh, self.params.monitor.min_rows)).rows
        labelled = observe_in_parts(self.champion.as_fitted(), rows).as_population()
        if not self._monitor.look_alike(labelled, self._outcomes):
            return None
        for audit in TestedBundle(waiting, observe_in_parts(waiting, rows)).broken():
            return f"It breaks a promise on {len(rows):,} new labels. {audit.finding}"
        return None

    def _later(self, window: History) -> Array | None:
        """Neighbouring rows are alike, so testing on rows among its own flatters a challenger.

        It may do without the newest labels only because steering will then learn from them.
        """
        least = max(self.params.monitor.min_rows, len(window) // 10)
        if (
            not self.params.recalibrate.steer
            or window.rows.groups is not None
            or len(window) <= least
        ):
            return None
        is_later = window.period <= np.partition(window.period, least - 1)[least - 1]
        return is_later.astype(np.uint8) if is_later.mean() <= _MOST_LATER else None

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


def _start_of_shift(history: History, latest: History, bundle: Bundle) -> int:
    """The period from which rows are most like the latest, and unlike the reference (Page 1954)."""
    if len(history) == len(latest) or not len(reference := reference_of(bundle).labelled()):
        return 0
    outcomes = observe_in_parts(bundle, history.rows)
    traits, old = _traits(outcomes), _traits(reference).mean(axis=0)
    is_latest = history.period < max(latest.period.max(), latest.period.min() + 1)
    new = np.average(traits[is_latest], axis=0, weights=outcomes.weight[is_latest])
    likeness = (traits - (old + new) / 2) @ ((new - old) / (traits.var(axis=0) + 1e-12))
    return int(np.cumsum(np.bincount(history.period, likeness * outcomes.weight)).argmax())


def _traits(rows: Outcomes) -> Array:
    misses = rows.correct - rows.confidence, rows.happened - rows.forecast
    return np.column_stack([*misses, rows.covered, rows.confidence, rows.forecast])
