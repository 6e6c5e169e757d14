"""How rows were selected for labelling, and so which labels can be used. See docs/labels.md."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...core.durations import in_words, seconds_in
from ...core.errors import ConfigError
from ...core.inputs.plausibility import MultilabelPlausibility
from ...core.numerics import Array
from ...core.statistics.selection import BIAS_LEVEL, Difference
from ...model.bundle.bundle import Bundle
from ..config.multilabel import BY_SCORE
from ..config.params import Params
from ..estimates.sampling import covers
from ..evaluate.outcomes import calibrate_rows
from .check import LabelKind
from .history import History, HistorySampler, Production
from .label_bias import BiasTests, band_weights, find_bands

_MAX_LOOKBACK, _MAX_CELLS = 20_000, 4_000_000
_MAX_WINDOW_CELLS = 40_000_000
_COMPLETE = 0.98  # of a period's rows
_AUDIT_COMPLETE = 0.9
_OVERDUE = 7 * 86_400  # seconds, from which an audit that has stalled is an alert
_OLD = 3600  # seconds, from which the labels' age is reported

_ADVICE = (
    "If rows are labelled by their score or decision, set decisions.audit_rate and label the rows "
    "marked `audit` too, or set monitor.labels: by_score. If some outcomes are reported sooner "
    "than others, set monitor.mature_after, such as 60d."
)
_CONTRADICTED = "The labels are used, since monitor.labels is fair, but they appear to be biased."
_NO_AUDIT = "Set decisions.audit_rate, run `dvc repro`, and label the rows marked `audit`."


def lookback(bundle: Bundle) -> int:
    """How many of the latest labels online recalibration and the monitor use."""
    return min(_MAX_LOOKBACK, _MAX_CELLS // len(bundle.classes))


@dataclass(frozen=True)
class Labels:
    """The labels that represent production, or why there are none."""

    kind: LabelKind = LabelKind.NONE
    history: History | None = None
    """The labelled rows alone, weighted if need be. They are here even if they cannot be used."""
    remarks: tuple[str, ...] = ()
    p_value: float = 1
    """That of the test for selection bias."""
    untestable: frozenset[str] = frozenset()
    """The titles of the promises that depend on scores which are never labelled."""

    @property
    def usable(self) -> History | None:
        """The rows, if they can test anything."""
        return None if self.kind.is_in_doubt else self.history

    @property
    def are_representative(self) -> bool:
        """Whether they represent all rows, so that the loop may learn from them."""
        return self.usable is not None and not self.untestable

    @property
    def fresh(self) -> int:
        """How many no check has seen."""
        return int(self.history.is_fresh.sum()) if self.history else 0


@dataclass(frozen=True)
class LabelValidation:
    """Finds the representative labels, by `monitor.labels` and `monitor.mature_after`."""

    champion: Bundle
    production: Production
    params: Params

    def labels(self) -> Labels:
        """The labels, with their age if they are old."""
        labels = self._chosen()
        if labels.history is None:
            return labels
        age = self.production.now - labels.history.times.max()
        remarks = ["No label is new since the last check."] * (not labels.fresh)
        if age > _OLD or not labels.fresh:
            remarks.append(f"The newest labelled row is {in_words(age)} old.")
        return replace(labels, remarks=(*labels.remarks, *remarks))

    def _chosen(self) -> Labels:
        declared, audit = self.params.monitor.labels, self.champion.audit_share
        if (history := self._history_sampler.history(self.production)) is not None:
            is_sampled, is_chosen = _in_samples(history)
            if is_chosen[newest := history.newest(1)].any():
                chances = np.where(is_chosen, np.asarray(history.rows.inclusion), 1)
                weighted = replace(history, rows=history.rows.reweighted(1 / chances))
                return Labels(LabelKind.SAMPLE, weighted[is_chosen | _is_complete(history, 1)])
            history = history[~is_sampled | newest]  # a sample's labels are biased unless weighted
        if declared == "audit" and audit is None:
            remark = f"The champion marks no row for audit. {_NO_AUDIT}"
            return Labels(LabelKind.UNFAIR, remarks=(remark,), p_value=0)
        if declared == "audit":
            return self._audited() or self._none("marked `audit` ")
        if history is None:
            return self._none("")
        if declared == "by_score" and self.champion.schema.is_multilabel:
            raise ConfigError(BY_SCORE)
        if declared == "by_score":
            return self._by_score(history)
        labels = self._tested(history, LabelKind.FAIR)
        if declared == "fair":
            remarks = (_CONTRADICTED, labels.remarks[0]) if labels.kind is LabelKind.UNFAIR else ()
            return Labels(LabelKind.FAIR, labels.history, remarks)
        if labels.usable:
            return labels
        audited = self._audited() if audit else None
        if audited and audited.usable and audited.usable.period.min() <= history.period.min():
            remark = "Only the audited labels are representative, so only those are used."
            return replace(audited, remarks=(remark,))
        complete = _is_complete(history, _COMPLETE)
        if complete[history.newest(1)].all():  # the bias may be in the past
            return self._tested(history[complete], LabelKind.FAIR)
        return labels

    def _audited(self) -> Labels | None:
        """A period from before the audit began, or whose audit is under way, is incomplete."""
        gathering = replace(self._history_sampler, audit=self.champion.audit_share)
        if (history := gathering.history(self.production)) is None:
            return None
        if (labels := self._tested(history, LabelKind.AUDIT)).usable:
            return labels
        complete = _is_complete(history, _AUDIT_COMPLETE)
        if complete.any() and (finished := self._tested(history[complete], LabelKind.AUDIT)).usable:
            overdue = history.times.max() - history.times[complete].max()
            waiting = "The latest rows' audit is incomplete, so their labels are not used yet."
            if finished.fresh or overdue < _OVERDUE:
                return replace(
                    finished, remarks=(waiting,) * (not complete[history.newest(1)].all())
                )
        share = np.average(history.is_labelled, weights=history.sampling_weight)
        remark = (
            f"Only {share:.0%} of the rows marked `audit` have a label, and those are not "
            "representative. Label all of them, and log the ids that `predict` was given."
        )
        return replace(labels, remarks=(remark,))

    def _tested(self, history: History, kind: LabelKind) -> Labels:
        labelled, recent = history[history.is_labelled], history.latest(lookback(self.champion))
        if recent.rows.schema.is_multilabel:
            (plausibility := MultilabelPlausibility(recent.rows.schema)).add(recent.rows)
            if bias := plausibility.bias():
                return Labels(LabelKind.UNFAIR, labelled, (bias,), p_value=0)
        partial = recent[~_is_complete(recent, 1)]
        if not partial.is_labelled.any():
            return Labels(kind, labelled)
        tests = BiasTests(partial, calibrate_rows(self.champion.as_fitted(), partial.rows))
        if (difference := tests.difference()).p_value < BIAS_LEVEL:
            return Labels(LabelKind.UNFAIR, labelled, _bias_remarks(difference), difference.p_value)
        if (favoured := tests.favoured_class()) is None:
            return Labels(kind, labelled)
        return self._unproven(labelled, favoured)

    def _unproven(self, labelled: History, favoured: int) -> Labels:
        more = "more or less" if self.champion.schema.is_multilabel else "more"
        remark = (
            f"The labels hold {more} “{self.champion.classes[favoured]}” than was predicted. "
            "That may be label shift, or that class may be reported first, and the scores cannot "
            "tell which. If labels are drawn at random, set monitor.labels: fair. If they take "
            "time to be complete, set monitor.mature_after, such as 60d."
        )
        return Labels(LabelKind.UNPROVEN, labelled, (remark,))

    def _by_score(self, history: History) -> Labels:
        if history.is_labelled.all():
            return Labels(LabelKind.BY_SCORE, history)
        rows, known = calibrate_rows(self.champion.as_fitted(), history.rows), history.is_labelled
        bands, labelled = find_bands(history, rows), history[known]
        if (favoured := BiasTests(history, rows).favoured_class_given(bands)) is not None:
            return self._unproven(labelled, favoured)
        is_unlabelled = np.isinf(weights := band_weights(history, bands))
        labelled = replace(labelled, rows=labelled.rows.reweighted(weights[known]))
        if not (untestable := self._untestable(history, is_unlabelled)):
            return Labels(LabelKind.BY_SCORE, labelled)
        share = np.average(is_unlabelled, weights=history.sampling_weight)
        remark = (
            f"{share:.0%} of rows have scores that are never labelled. No promise about them can "
            "be tested, and nothing is refitted or updated online, since that would change their "
            f"answers untested. {_NO_AUDIT}"
        )
        return Labels(LabelKind.BY_SCORE, labelled, (remark,), untestable=untestable)

    def _untestable(self, history: History, is_unlabelled: Array) -> frozenset[str]:
        """The promises with enough rows in never-labelled bands to be broken undetected."""
        if not is_unlabelled.any():
            return frozenset()
        rows, titles = calibrate_rows(self.champion, history.rows), set()
        for promise, decided in self.champion.decisions(rows):
            if promise.needs_labels:
                chances = promise.expected(decided, rows)
                at_risk = history.sampling_weight * (1 if chances is None else chances[0])
                if at_risk[is_unlabelled].sum() > promise.limit / 5 * at_risk.sum():
                    titles.add(promise.title)
        return frozenset(titles)

    def _none(self, which: str) -> Labels:
        if not (mature_after := self.params.monitor.mature_after):
            return Labels(remarks=(f"No row {which}has a label.",) * bool(which))
        return Labels(remarks=(f"No row {which}that is over {mature_after} old has a label.",))

    @cached_property
    def _history_sampler(self) -> HistorySampler:
        params, champion = self.params, self.champion
        width = len(champion.classes) + (champion.contract.feature_count or 0)
        most = max(min(2 * params.fit.max_rows, _MAX_WINDOW_CELLS // width), params.monitor.rows)
        wanted = lookback(champion), params.monitor.rows, params.recalibrate.rows
        mature_after = seconds_in(params.monitor.mature_after or "0s")
        return HistorySampler(
            champion, min(max(self.production.new_labels, *wanted), most), most, mature_after
        )


def _is_complete(history: History, least: float) -> Array:
    """Which rows are in a period that has at least this share labelled."""
    period, weights = history.period, history.sampling_weight
    labelled = np.bincount(period, weights * history.is_labelled)
    return (labelled >= least * np.bincount(period, weights))[period]


def _bias_remarks(difference: Difference) -> tuple[str, ...]:
    finding = (
        f"The labelled rows are not representative: they differ in {difference.trait} from the "
        "unlabelled rows that came with them."
    )
    return finding, _ADVICE


def _in_samples(history: History) -> tuple[Array, Array]:
    """The rows of the periods that were sampled for labelling, and those samples' labelled rows.

    A sample counts only if it represents its whole period, and is not needed if that is complete.
    """
    inclusion = np.zeros(len(history)) if history.rows.inclusion is None else history.rows.inclusion
    sampled = np.isin(history.period, history.period[inclusion > 0]) & ~_is_complete(history, 1)
    chosen = sampled & history.is_labelled & (inclusion > 0)
    weights = history.sampling_weight * (
        1 if history.rows.weights is None else history.rows.weights
    )
    for number in np.unique(history.period[chosen]):
        inside = history.period == number
        drawn = weights[chosen & inside] / inclusion[chosen & inside]
        if not covers(drawn, weights[inside].sum(), _AUDIT_COMPLETE):
            chosen &= ~inside
    return sampled, chosen
