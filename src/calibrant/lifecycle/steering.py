"""One step of steering: a batch of fair labels corrects the probabilities, then the thresholds."""

import copy
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from typing import Self

import numpy as np

from ..bundle import Bundle
from ..bundle.steering import Record, Steering, bounded
from ..core.hashing import uniform
from ..core.numerics import Array
from ..core.rows import Rows
from ..decisions.sequences import Ranked
from ..evaluation.outcomes import Outcomes, calibrate_rows, observe_in_parts, reference_of
from ..fitting.splitting import units
from ..metrics.sampling import Sampling
from ..promises import Course, Promise
from ..promises.accounts import Account
from .corrections import Blend, Observed, relearned
from .history import History

_RECORD_ROWS, _RECORD_ERRORS = 5000, 300
_MOST_FORGOTTEN = 20_000
_HALVING_SEED = 0x4A1F


@dataclass(frozen=True)
class Lesson:
    """All that a step learns from. With the bundle before it, that gives the same bytes again."""

    labelled: Rows
    ages: Array
    is_new: Array
    recent: Rows
    """The latest rows, with or without labels, on which the thresholds are placed."""
    counts: dict[str, tuple[float, float]]
    """Each promise's failures and rows at risk among the new rows, as those were served."""
    record: Record
    """The new rows, likewise."""
    lag: int
    """How many periods have come since the newest of them."""

    @classmethod
    def of(cls, history: History, is_new: Array, recent: Rows, champion: Bundle) -> Self:
        """Late labels are set against the version that served their rows, not today's."""
        counts, records, new = dict[str, tuple[float, float]](), [], history[is_new]
        for served, rows in chain.from_iterable(
            history.periods[number].as_served(new[new.period == number].rows, champion)
            for number in np.unique(new.period)[::-1]
        ):
            outcomes = observe_in_parts(served, rows)
            records.append(_record(outcomes, units(rows)))
            for audit in outcomes.audits(one for one in served.promises if one.needs_labels):
                failures, at_risk = counts.get(audit.promise.title, (0, 0))
                counts[audit.promise.title] = failures + audit.failures, at_risk + audit.at_risk
        sizes = np.bincount(history.period)
        ages = (np.cumsum(sizes) - sizes)[history.period]
        labelled, recent = (_bare(rows, champion) for rows in (history.rows, recent))
        return cls(
            labelled,
            ages,
            is_new,
            recent,
            counts,
            reduce(Record.then, records),
            int(new.period.min()),
        )


def unseen(history: History, earlier: Steering | None) -> Array:
    """Which labels steering has yet to learn from. At first, older champions' are passed over."""
    if earlier is None:
        return history.is_same_fit | history.is_fresh
    return ~np.isin(history.rows.identities, earlier.seen)


def steer(champion: Bundle, lesson: Lesson, earlier: Steering | None) -> Bundle:
    """The champion's next version. After a refit, `earlier` is its predecessor's steering."""
    fitted, is_refit = champion.as_fitted(), champion.steering is None
    blend = _blend(fitted, lesson, _handed_on(earlier, is_refit) if earlier else None)

    accounts, new_labels = {}, int(lesson.is_new.sum())
    for promise in (one for one in champion.promises if one.needs_labels):
        account = (earlier.accounts if earlier else {}).get(promise.title, Account())
        account = account.forgiven(new_labels) if promise.chooses_rows else account
        failures, at_risk = lesson.counts.get(promise.title, (0, 0))
        accounts[promise.title] = account.after(failures, at_risk, promise.limit, lesson.lag)

    start = earlier.record if earlier else _record(reference_of(fitted).labelled())
    most = max(_RECORD_ROWS, round(_RECORD_ERRORS / champion.escalation.max_error))
    steering = Steering(
        **blend._asdict(),
        fitted_rules={kind.rule_name: rule for kind, rule in fitted.rules.items()},
        accounts=accounts,
        record=start.then(lesson.record, most),
        seen=_seen(earlier, lesson.labelled),
    )
    rules = {kind.rule_name: copy.deepcopy(rule) for kind, rule in champion.rules.items()}
    steered = champion.with_rules(rules, steering=steering, evaluation=None)
    course = Course(
        calibrate_rows(steered, lesson.recent),
        Sampling.of(lesson.recent).weigh(np.ones(len(lesson.recent))),
        accounts,
        champion.expected_rates,
        _ranked(steering.record, is_grouped=lesson.labelled.groups is not None),
        new_labels,
    )
    for kind, rule in steered.rules.items():
        kind.steer(rule, course)
    return steered


def at_its_quickest(bundle: Bundle) -> Bundle:
    """The bundle with only the correction that has the shortest memory."""
    if (steering := bundle.steering) is None:
        return bundle
    return replace(bundle, steering=replace(steering, correction=steering.candidates[1]))


def stopped(bundle: Bundle) -> list[Promise]:
    """The promises whose rule takes no row for now, because labels showed them broken."""
    accounts = bundle.steering.accounts if bundle.steering else {}
    return [
        promise
        for promise in bundle.promises
        if promise.chooses_rows and accounts.get(promise.title, Account()).is_broken
    ]


def _handed_on(earlier: Steering, is_refit: bool) -> Blend:
    """A refit needs none of the old corrections, but how fast the data moves is still known."""
    if not is_refit:
        return Blend(earlier.correction, earlier.candidates, earlier.losses)
    return Blend(0 * earlier.correction, 0 * earlier.candidates, np.append(0, earlier.losses[1:]))


def _blend(fitted: Bundle, lesson: Lesson, before: Blend | None) -> Blend:
    rows = lesson.labelled
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    weights = weights * Sampling.of(rows).size(len(rows)) / weights.sum()
    logs = bounded(fitted.calibrated_logits(rows.logits, rows.features, rows.segments))
    keep_prediction = bool(fitted.calibrator.get_params().get("keep_prediction"))
    is_held = uniform(units(rows), _HALVING_SEED) < 0.5
    observed = Observed(logs, rows.labels, weights, lesson.ages)
    return relearned(observed, lesson.is_new, is_held, before, keep_prediction)


def _bare(rows: Rows, bundle: Bundle) -> Rows:
    """Without the columns that steering never reads, since a lesson is stored."""
    features = rows.features if bundle.needs_features else None
    return replace(rows, times=None, versions=None, features=features)


def _record(outcomes: Outcomes, unit: Array | None = None) -> Record:
    weights = outcomes.sampling.weigh(np.ones(len(outcomes)))
    weights = (weights / (weights.mean() if weights.any() else 1)).astype(np.float32)
    unit = np.arange(len(outcomes), dtype=np.uint64) if unit is None else unit
    return Record(outcomes.confidence, ~outcomes.correct, weights, unit)


def _ranked(record: Record, is_grouped: bool) -> Ranked:
    weights = record.weight.astype(np.float64) if np.ptp(record.weight) else None
    sampling = Sampling(weights, record.unit if is_grouped else None)
    return Ranked(record.confidence, record.wrong, sampling)


def _seen(earlier: Steering | None, rows: Rows) -> Array:
    """More is kept than these rows, since an audit may stand in for the other labels a while."""
    now = rows.identities
    before = np.empty(0, np.uint64) if earlier is None else earlier.seen
    return np.concatenate([before[~np.isin(before, now)][-_MOST_FORGOTTEN:], now])
