"""One check of new rows: whether they have drifted, and whether labels show any degradation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...core.numerics import Array
from ...core.rows import Rows
from ...model.bundle.bundle import Bundle
from ...model.bundle.multilabel import MultilabelBundle
from ...model.promises import significance
from ...model.promises.base import PromiseTest
from ..config.params import MonitorSettings
from ..estimates.figures import Estimate
from ..evaluate.findings import other_classes
from ..evaluate.outcomes import Outcomes, observe_in_parts, reference_of
from ..gate.candidates import requested_guarantees
from . import signals
from .check import Check
from .history import History
from .labels import Labels
from .signals import Signal

_MIN_EFFECTIVE_ROWS = 30
_MATCH_LEVEL = 0.01  # the significance level for rejecting "these samples match"
_MAX_PRECEDENTS = 30
_CONTRADICTED = "Labels show degradation, so the probabilities cannot be relied on to estimate it."
_UNWEIGHTED = "The fit had sampling weights. If these rows were sampled too, give their weights."


class Degradation(NamedTuple):
    """The tests of calibration and of the promises on some labelled rows."""

    signals: tuple[Signal, ...] = ()
    tests: tuple[PromiseTest, ...] = ()
    rows: int = 0
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Monitor:
    """With no shift, the chance of any alarm in `checks` checks is at most `false_alarm_rate`."""

    bundle: Bundle
    settings: MonitorSettings

    @cached_property
    def level(self) -> float:
        """The p-value below which one signal of one check is significant."""
        count = signals.FIXED_SIGNALS + len({promise.family for promise in self.bundle.promises})
        settings = self.settings
        return significance.monitor_level(settings.false_alarm_rate, settings.checks, count)

    def alarm(self, found: Iterable[Signal]) -> bool:
        """Whether any of some signals alarms."""
        return any(signal.alarms(self.level) for signal in found)

    def check(
        self, recent: Outcomes, labels: Labels, new_rows: int, estimate: Estimate | None
    ) -> Check:
        """Check `recent`, the outcomes of the new rows and then of older ones.

        Like the reference, they are those of the bundle as fitted, without online updates.
        """
        unlabelled = recent.audits(one for one in self.bundle.promises if not one.needs_labels)
        if drift := self._drift(self._reference, recent):
            drift += tuple(signals.of_promises(unlabelled, self.settings.min_harm))
        if trips_guard := bool(estimate and estimate.trips_guard):
            drift = tuple(signal for signal in drift if signal.name != "estimated_accuracy")
        found = self.degradation(labels)
        has_degraded, has_drifted = self.alarm(found.signals), self.alarm(drift)
        is_biased = labels.p_value < self.level or (has_degraded and labels.kind.is_in_doubt)
        if not labels.usable:
            found = Degradation(rows=found.rows)
        if estimate and estimate.reliable and self.alarm(found.signals):
            estimate = replace(estimate, reliable=False, reason=_CONTRADICTED)
        newest = recent[: max(new_rows, self.settings.min_rows)]
        lacks_weights = has_degraded and self._lacks_weights(labels)
        return Check(
            rows=len(recent),
            labelled_rows=found.rows,
            level=self.level,
            drift=drift,
            harm=found.signals,
            audits=self._for_every_promise([*unlabelled, *found.tests]),
            labels=labels.kind,
            remarks=(*labels.remarks, *found.remarks, *[_UNWEIGHTED] * lacks_weights),
            is_partly_blind=bool(labels.untestable),
            is_harmless=has_drifted and not has_degraded and self._has_precedent(newest, labels),
            labels_are_at_fault=is_biased,
            independent_rows=None if recent.sampling.is_simple else round(_effective_size(recent)),
            estimate=estimate if drift else None,
            trips_guard=self.bundle.is_guarded and trips_guard,
        )

    def degradation(self, labels: Labels) -> Degradation:
        """Test the latest labels for a sudden degradation, and all since the fit for a slow one.

        Online updates adapt a bundle to current rows. So older labels count against an updated
        bundle only within a cluster or segment, and only if it is calibrated on them overall.
        """
        if (history := labels.history) is None:
            return Degradation()
        if self.bundle.steering:
            latest = history[history.newest(max(labels.fresh, self.settings.min_rows))]
        else:
            latest = history.latest(max(labels.fresh, self.settings.rows))
        if labels.p_value < self.level:  # they are biased, whatever they would show
            return Degradation(rows=len(latest))
        sudden = self._test(latest.rows, labels)
        if history.is_same_fit.sum() < 2 * len(latest):
            return sudden
        slow = self._test(history[history.is_same_fit].rows, labels)
        sudden, slow = _as_one_of_two(sudden), _as_one_of_two(slow)
        overall = (signal for signal in slow.signals if not signal.is_local)
        is_stale = self.bundle.steering and self.alarm(overall)
        return sudden if is_stale or self.alarm(sudden.signals) else slow

    def look_alike(self, old: Outcomes, new: Outcomes) -> bool:
        """Whether no signal of drift alarms, even at a lenient significance level."""
        return not any(signal.alarms(_MATCH_LEVEL) for signal in self._drift(old, new))

    def explained_by_label_shift(self, recent: Outcomes, new_prior: Array) -> bool:
        """Whether the rows look like the reference would with these class priors."""
        reference = self._reference.labelled()
        reference = reference[reference.label < len(new_prior)]
        counts = np.bincount(reference.label, minlength=len(new_prior))
        wanted = new_prior[reference.label] / counts[reference.label]
        # Rejection sampling, so that no row is repeated. The largest weights are clipped, or the
        # rarest classes would thin the others to nothing.
        full = np.quantile(wanted, 0.99) if len(wanted) else 1
        resampled = reference[np.random.default_rng(0).random(len(wanted)) * full < wanted]
        return len(resampled) >= self.settings.min_rows / 2 and self.look_alike(resampled, recent)

    def _drift(self, old: Outcomes, new: Outcomes) -> tuple[Signal, ...]:
        if not self._are_enough(new):
            return ()
        least = self.settings.min_shift, self.settings.min_harm
        return tuple(signals.without_labels(self.bundle, old, new.as_representative(), *least))

    def _test(self, rows: Rows, labels: Labels) -> Degradation:
        """Test calibration, and the promises that the labels can test, on some of their rows."""
        outcomes, min_harm = observe_in_parts(self.bundle, rows), self.settings.min_harm
        if not self._are_enough(outcomes):
            return Degradation(rows=len(rows))
        promises = (one for one in self.bundle.promises if one.needs_labels)
        tests = outcomes.audits(one for one in promises if one.title not in labels.untestable)
        reference = self._reference.labelled()
        found = [
            *signals.of_promises(tests, min_harm),
            signals.calibration(reference, outcomes.as_representative(), min_harm),
        ]
        if len(reference):
            found += signals.by_scope(self.bundle, reference, outcomes, rows.segments, min_harm)
        if isinstance(self.bundle, MultilabelBundle):
            found.append(signals.by_label(self.bundle, rows, min_harm))
            return Degradation(tuple(found), tuple(tests), len(rows))
        remarks = other_classes(outcomes, self.bundle.classes)
        return Degradation(tuple(found), tuple(tests), len(rows), tuple(remarks))

    def _for_every_promise(self, tests: Iterable[PromiseTest]) -> tuple[PromiseTest, ...]:
        """Each promise's test, or an empty one, at the monitor's level.

        However lax its settings, the monitor calls nothing broken that a report would not.
        """
        tested, level = {test.promise: test for test in tests}, min(self.level, significance.REPORT)
        return tuple(
            tested.get(promise, PromiseTest(promise, 0, 0, 1, None)).at_level(level)
            for promise in self.bundle.promises
        )

    def _has_precedent(self, recent: Outcomes, labels: Labels) -> bool:
        """Whether similar rows have had labels before, and those show no degradation."""
        if labels.history is None or not labels.are_representative:
            return False
        for rows in _stretches(labels.history, self.settings.min_rows):
            then = observe_in_parts(self.bundle.as_fitted(), rows, with_drift=True)
            if self.look_alike(then.as_representative(), recent):
                found = self._test(rows, labels).signals
                return bool(found) and not self.alarm(found)
        return False

    def _lacks_weights(self, labels: Labels) -> bool:
        was_sampled = requested_guarantees(self.bundle)["weight_kind"] == "sampling"
        return was_sampled and labels.usable is not None and labels.usable.rows.weights is None

    def _are_enough(self, rows: Outcomes) -> bool:
        least = self.settings.min_rows
        return len(rows) >= least and _effective_size(rows) >= min(least, _MIN_EFFECTIVE_ROWS)

    @cached_property
    def _reference(self) -> Outcomes:
        return reference_of(self.bundle)


def _effective_size(rows: Outcomes) -> float:
    return rows.sampling.size(len(rows))


def _as_one_of_two(found: Degradation) -> Degradation:
    """Correct the signals' p-values for testing two windows."""
    doubled = (replace(one, p_value=significance.adjusted(one.p_value, 2)) for one in found.signals)
    return found._replace(signals=tuple(doubled))


def _stretches(history: History, least: int) -> Iterator[Rows]:
    """Runs of whole periods with at least so many labels each, the newest first."""
    for _ in range(_MAX_PRECEDENTS):
        if len(history) < least:
            return
        inside = history.newest(least)
        yield history[inside].rows
        history = history[~inside]
