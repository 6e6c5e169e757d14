"""Online recalibration: a batch of labels corrects the probabilities, then the thresholds.

The corrections have short and long memories, and are blended by their recent loss. Each is a scale
and a bias per class, as Platt's is for two classes (Gupta and Ramdas 2023).
"""

import copy
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from ..core.hashing import uniform
from ..core.numerics import Array, at_labels, log_softmax, row_max, row_sum
from ..core.rows import Rows
from ..core.statistics.sampling import Sampling
from ..model.bundle.bundle import Bundle
from ..model.bundle.online_state import ServedRows, Steering, bounded, corrected
from ..model.calibrators.solvers import lbfgs
from ..model.promises.base import Promise
from ..model.promises.controller import ControllerState, UpdateInputs
from ..model.promises.risk_control import Ranked
from .evaluate.outcomes import Outcomes, calibrate_rows, observe_in_parts, reference_of
from .fit.splitting import units
from .monitor.history import History

HALF_LIVES = (100, 500, 2000, 8000)
"""In labels. A further candidate, the first, makes no correction."""

_SCALE_SPREAD, _BIAS_SPREAD = 0.4, 0.7  # of the prior, which is centred on no correction
_LEAST_SCALE = 0.05
_NEGLIGIBLE = 0.005
_LOSS_HALF_LIFE, _LEARNING_RATE = 4000, 0.2
_HEAD_START = 5  # nats, for making no correction
_CURRENT = 400  # labels

_RECORD_ROWS, _RECORD_ERRORS = 5000, 300
_MOST_FORGOTTEN = 20_000
_HALVING_SEED = 0x4A1F


@dataclass(frozen=True)
class Observed:
    """Labelled rows under the fitted calibrator."""

    log_probabilities: Array
    labels: Array
    weights: Array
    """They sum to the number of independent rows that these are worth."""
    ages: Array
    """How many labels have come in later periods."""

    def __getitem__(self, rows: Array) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def loss(self, correction: Array) -> float:
        """The total log loss."""
        logits = corrected(self.log_probabilities, correction)
        return float(-self.weights @ at_labels(log_softmax(logits), self.labels))


class Blend(NamedTuple):
    """The correction to serve, and what it was blended from."""

    correction: Array
    candidates: Array
    losses: Array


def relearned(
    rows: Observed, is_new: Array, is_held: Array, before: Blend | None, keep_prediction: bool
) -> Blend:
    """Score the candidates on the new rows, and only then let them learn from those.

    That alone would follow a sudden shift one batch late. So a large batch, or the first, also
    scores them on the `is_held` half of the newest rows, after they have learned from the rest.
    Late labels for older rows are learned from, but say nothing of which candidate suits today.
    """
    is_current = rows.ages < _CURRENT
    new, is_held = rows[is_new & is_current], is_held & is_current
    candidates = np.zeros((len(HALF_LIVES) + 1, rows.log_probabilities.shape[1] + 1))
    losses = _HEAD_START * (np.arange(len(candidates)) > 0.0)
    if before is not None:
        candidates, fading = before.candidates, 0.5 ** (len(new.labels) / _LOSS_HALF_LIFE)
        losses = losses + fading * (before.losses - losses) + [new.loss(c) for c in candidates]
    evidence = losses
    if before is None or is_new.sum() >= _CURRENT:
        halfway = _refitted(rows[~is_held], candidates, keep_prediction)
        evidence = losses + [rows[is_held].loss(one) for one in halfway]
    candidates = _refitted(rows, candidates, keep_prediction)
    trust = np.exp(_LEARNING_RATE * (evidence.min() - evidence))
    return Blend(trust @ candidates / trust.sum(), candidates, losses - losses.min())


def _refitted(rows: Observed, candidates: Array, keep_prediction: bool) -> Array:
    fitted = [
        _fit(rows, half_life, start, keep_prediction)
        for half_life, start in zip(HALF_LIVES, candidates[1:], strict=True)
    ]
    return np.array([candidates[0], *fitted])


def _fit(rows: Observed, half_life: float, start: Array, keep_prediction: bool) -> Array:
    """The most probable correction. A scale alone never changes the predicted class."""
    fading = 0.5 ** (rows.ages / half_life)
    rows, fading = rows[fading > _NEGLIGIBLE], fading[fading > _NEGLIGIBLE]
    logs, weights, classes = rows.log_probabilities, rows.weights * fading, len(start) - 1
    observed = np.append(
        weights @ at_labels(logs, rows.labels), np.bincount(rows.labels, weights, classes)
    )
    precision = np.append(_SCALE_SPREAD, np.full(classes, _BIAS_SPREAD)) ** -2.0
    is_free, total = np.append(True, np.full(classes, not keep_prediction)), weights.sum() + 1

    def objective(correction: Array) -> tuple[float, Array]:
        logits = corrected(logs, correction)
        top = row_max(logits)
        mass = np.exp(logits - top[:, None])
        sums = row_sum(mass)
        shares = weights / sums
        expected = np.append(shares @ row_sum(mass * logs), shares @ mass)
        loss = weights @ (top + np.log(sums)) - observed @ correction - observed[0]
        gradient = expected - observed + precision * correction
        return (loss + precision @ correction**2 / 2) / total, is_free * gradient / total

    lowest = np.append(_LEAST_SCALE - 1, np.full(classes, -np.inf))
    return lbfgs(objective, start, 100, name=None, tolerance=1e-7, lowest=lowest)


@dataclass(frozen=True)
class UpdateBatch:
    """All that a step learns from. With the bundle before it, that gives the same bytes again."""

    labelled: Rows
    ages: Array
    is_new: Array
    recent: Rows
    """The latest rows, with or without labels, on which the thresholds are placed."""
    counts: dict[str, tuple[float, float]]
    """Each promise's failures and rows at risk among the new rows, as those were served."""
    record: ServedRows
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
            reduce(ServedRows.then, records),
            int(new.period.min()),
        )


def unseen(history: History, earlier: Steering | None) -> Array:
    """Which labels steering has yet to learn from. At first, older champions' are passed over."""
    if earlier is None:
        return history.is_same_fit | history.is_fresh
    return ~np.isin(history.rows.identities, earlier.seen)


def steer(champion: Bundle, lesson: UpdateBatch, earlier: Steering | None) -> Bundle:
    """The champion's next version. After a refit, `earlier` is its predecessor's steering."""
    fitted, is_refit = champion.as_fitted(), champion.steering is None
    blend = _blend(fitted, lesson, _handed_on(earlier, is_refit) if earlier else None)

    accounts, new_labels = {}, int(lesson.is_new.sum())
    for promise in (one for one in champion.promises if one.needs_labels):
        account = (earlier.accounts if earlier else {}).get(promise.title, ControllerState())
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
    course = UpdateInputs(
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
        if promise.chooses_rows and accounts.get(promise.title, ControllerState()).is_broken
    ]


def _handed_on(earlier: Steering, is_refit: bool) -> Blend:
    """A refit needs none of the old corrections, but how fast the data moves is still known."""
    if not is_refit:
        return Blend(earlier.correction, earlier.candidates, earlier.losses)
    return Blend(0 * earlier.correction, 0 * earlier.candidates, np.append(0, earlier.losses[1:]))


def _blend(fitted: Bundle, lesson: UpdateBatch, before: Blend | None) -> Blend:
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


def _record(outcomes: Outcomes, unit: Array | None = None) -> ServedRows:
    weights = outcomes.sampling.weigh(np.ones(len(outcomes)))
    weights = (weights / (weights.mean() if weights.any() else 1)).astype(np.float32)
    unit = np.arange(len(outcomes), dtype=np.uint64) if unit is None else unit
    return ServedRows(outcomes.confidence, ~outcomes.correct, weights, unit)


def _ranked(record: ServedRows, is_grouped: bool) -> Ranked:
    weights = record.weight.astype(np.float64) if np.ptp(record.weight) else None
    sampling = Sampling(weights, record.unit if is_grouped else None)
    return Ranked(record.confidence, record.wrong, sampling)


def _seen(earlier: Steering | None, rows: Rows) -> Array:
    """More is kept than these rows, since an audit may stand in for the other labels a while."""
    now = rows.identities
    before = np.empty(0, np.uint64) if earlier is None else earlier.seen
    return np.concatenate([before[~np.isin(before, now)][-_MOST_FORGOTTEN:], now])
