"""One look at new rows: whether they have moved, and whether labels show any harm."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...core.numerics import Array
from ...core.rows import Rows
from ...model.bundle.bundle import Bundle
from ...model.promises.base import PromiseTest
from ..evaluate.outcomes import Outcomes, observe_in_parts, reference_of
from ..gate.candidates import requested_guarantees
from . import signals
from .check import Check
from .history import History
from .labels import Labels
from .signals import Signal, by_scope

if TYPE_CHECKING:
    from ..config.params import MonitorSettings

_FEWEST_UNITS = 30  # independent rows, however many rows they come as
_LENIENT = 0.01  # for when doubt should count against an explanation
_MOST_PRECEDENTS = 30
_UNWEIGHTED = "The fit had sampling weights. If these rows were sampled too, give their weights."


class Harm(NamedTuple):
    """What some labelled rows show."""

    signals: tuple[Signal, ...] = ()
    audits: tuple[PromiseTest, ...] = ()
    rows: int = 0


@dataclass(frozen=True)
class Monitor:
    """With no shift, the chance of any alarm in `checks` checks is at most `false_alarm_rate`.

    That rate is shared equally among the checks and their signals, which holds however much
    they overlap.
    """

    bundle: Bundle
    settings: "MonitorSettings"

    @cached_property
    def level(self) -> float:
        """The p-value below which one signal of one check is significant."""
        count = signals.FIXED_SIGNALS + len({promise.family for promise in self.bundle.promises})
        return self.settings.false_alarm_rate / (self.settings.checks * count)

    def check(self, recent: Outcomes, labels: Labels, new_rows: int) -> Check:
        """`recent` start with the new rows. Like the reference, they are unsteered."""
        unlabelled = recent.audits(one for one in self.bundle.promises if not one.needs_labels)
        drift = self._drift(self._reference, recent)
        drift += tuple(signals.of_promises(unlabelled if drift else (), self.settings.min_harm))
        harm = self.harm_so_far(labels)
        is_harmed, has_moved = self.alarm(harm.signals), self.alarm(drift)
        is_unfair = labels.p_value < self.level or (is_harmed and labels.kind.is_in_doubt)
        if not labels.usable:
            harm = Harm(rows=harm.rows)
        newest = recent[: max(new_rows, self.settings.min_rows)]
        tested = {audit.promise: audit for audit in (*unlabelled, *harm.audits)}
        return Check(
            rows=len(recent),
            labelled_rows=harm.rows,
            level=self.level,
            drift=drift,
            harm=harm.signals,
            audits=tuple(
                tested.get(one, PromiseTest(one, 0, 0, 1, None)) for one in self.bundle.promises
            ),
            labels=labels.kind,
            remarks=(*labels.remarks, *[_UNWEIGHTED] * (is_harmed and self._lacks_weights(labels))),
            is_partly_blind=bool(labels.untestable),
            is_harmless=has_moved and not is_harmed and self._has_precedent(newest, labels),
            labels_are_at_fault=is_unfair,
            independent_rows=None if recent.sampling.is_simple else round(_worth(recent)),
        )

    def harm(self, rows: Rows, labels: Labels) -> Harm:
        """Test calibration, and the promises that the labels can test, on some of their rows."""
        outcomes, min_harm = observe_in_parts(self.bundle, rows), self.settings.min_harm
        if not self._are_enough(outcomes):
            return Harm(rows=len(rows))
        promises = (one for one in self.bundle.promises if one.needs_labels)
        audits = outcomes.audits(one for one in promises if one.title not in labels.untestable)
        found = (
            *signals.of_promises(audits, min_harm),
            signals.calibration(self._reference.labelled(), outcomes.as_population(), min_harm),
        )
        if len(reference := self._reference.labelled()):
            scoped = by_scope(self.bundle, reference, outcomes, rows.segments, min_harm)
            found += tuple(scoped)
        return Harm(found, tuple(audits), len(rows))

    def alarm(self, found: Iterable[Signal]) -> bool:
        """Whether any of some signals alarms."""
        return any(signal.alarms(self.level) for signal in found)

    def explained_by_mix(self, recent: Outcomes, new_prior: Array) -> bool:
        """Whether the rows look like the reference would with this mix of classes."""
        reference = self._reference.labelled()
        counts = np.bincount(reference.label, minlength=len(new_prior))
        wanted = new_prior[reference.label] / counts[reference.label]
        # Keep each row with a chance in proportion to its weight, so that none is repeated. The
        # rarest classes may fall short, or they would thin the others to nothing.
        full = np.quantile(wanted, 0.99) if len(wanted) else 1
        remixed = reference[np.random.default_rng(0).random(len(wanted)) * full < wanted]
        return len(remixed) >= self.settings.min_rows / 2 and self.look_alike(remixed, recent)

    def harm_so_far(self, labels: Labels) -> Harm:
        """The latest labels show a sudden harm, and all since the fit a small or rare one.

        A steered version is meant for today's rows. So older ones count only where it suits them
        as a whole, for harm within some part of them.
        """
        if (history := labels.history) is None:
            return Harm()
        if self.bundle.steering:
            latest = history[history.newest(max(labels.fresh, self.settings.min_rows))]
        else:
            latest = history.latest(max(labels.fresh, self.settings.rows))
        if labels.p_value < self.level:  # nothing that they show could add to that
            return Harm(rows=len(latest))
        sudden = self.harm(latest.rows, labels)
        if history.is_same_fit.sum() < 2 * len(latest):
            return sudden
        sudden, slow = (
            harm._replace(signals=tuple(map(_of_two, harm.signals)))
            for harm in (sudden, self.harm(history[history.is_same_fit].rows, labels))
        )
        is_stale = self.bundle.steering and self.alarm(
            one for one in slow.signals if not one.is_local
        )
        return sudden if is_stale or self.alarm(sudden.signals) else slow

    def _lacks_weights(self, labels: Labels) -> bool:
        was_sampled = requested_guarantees(self.bundle)["weight_kind"] == "sampling"
        return was_sampled and labels.usable is not None and labels.usable.rows.weights is None

    def _has_precedent(self, recent: Outcomes, labels: Labels) -> bool:
        """Whether rows like these have had labels, and those show no harm."""
        if labels.history is None or not labels.stand_for_all:
            return False
        for rows in _stretches(labels.history, self.settings.min_rows):
            then = observe_in_parts(self.bundle.as_fitted(), rows).as_population()
            if self.look_alike(then, recent):
                found = self.harm(rows, labels).signals
                return bool(found) and not self.alarm(found)
        return False

    def look_alike(self, old: Outcomes, new: Outcomes) -> bool:
        """Whether no signal of drift so much as hints at a difference."""
        return not any(signal.alarms(_LENIENT) for signal in self._drift(old, new))

    def _drift(self, old: Outcomes, new: Outcomes) -> tuple[Signal, ...]:
        if not self._are_enough(new):
            return ()
        least = self.settings.min_shift, self.settings.min_harm
        return tuple(signals.without_labels(self.bundle, old, new.as_population(), *least))

    def _are_enough(self, rows: Outcomes) -> bool:
        least = self.settings.min_rows
        return len(rows) >= least and _worth(rows) >= min(least, _FEWEST_UNITS)

    @cached_property
    def _reference(self) -> Outcomes:
        return reference_of(self.bundle)


def _worth(rows: Outcomes) -> float:
    return rows.sampling.size(len(rows))


def _of_two(signal: Signal) -> Signal:
    return replace(signal, p_value=min(2 * signal.p_value, 1.0))


def _stretches(history: History, least: int) -> Iterator[Rows]:
    """Runs of whole periods with at least so many labels each, the newest first."""
    for _ in range(_MOST_PRECEDENTS):
        if len(history) < least:
            return
        inside = history.newest(least)
        yield history[inside].rows
        history = history[~inside]
