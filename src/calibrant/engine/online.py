"""Online recalibration: a batch of labels corrects the probabilities, then the thresholds.

Several corrections are fitted with different half-lives, and blended by exponential weights on
their recent loss. Each is a scale and a bias per class, which for two classes is online Platt
scaling (Gupta and Ramdas 2023). The thresholds follow `model.promises.controller`.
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
from ..model.baseline import Baseline, Regime
from ..model.bundle.bundle import Bundle
from ..model.bundle.guard import drift_scores, state_on
from ..model.bundle.online_state import OnlineState, ServedRows, bounded, corrected
from ..model.calibrators.solvers import lbfgs
from ..model.promises.base import Promise, State
from ..model.promises.controller import ControllerState, UpdateInputs
from ..model.promises.evidence import Labelled
from ..model.promises.risk_control import Ranked
from .evaluate.outcomes import Outcomes, calibrate_rows, observe_in_parts, reference_of
from .fit.splitting import units
from .monitor.history import History

HALF_LIVES = (100, 500, 2000, 8000)
"""In labels. A further candidate, the first, makes no correction."""

_SCALE_SD, _BIAS_SD = 0.4, 0.7  # of the normal prior, which is centred on no correction
_MIN_SCALE = 0.05
_NEGLIGIBLE = 0.005  # a row whose weight has decayed below this is left out
_LOSS_HALF_LIFE, _LEARNING_RATE = 4000, 0.2
_HEAD_START = 5  # in nats, for the candidate that makes no correction
_CURRENT = 400  # a row is current until this many later labels have come

_RECORD_ROWS, _RECORD_ERRORS = 5000, 300
_MAX_OLDER_HASHES = 20_000
_HALVING_SEED = 0x4A1F


@dataclass(frozen=True)
class Observed:
    """Labelled rows under the fitted calibrator."""

    log_probabilities: Array
    labels: Array
    weights: Array
    """They sum to the effective sample size."""
    ages: Array
    """How many labels have come in later periods."""

    def __getitem__(self, rows: Array) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def loss(self, correction: Array) -> float:
        """The total log loss."""
        logits = corrected(self.log_probabilities, correction)
        return float(-self.weights @ at_labels(log_softmax(logits), self.labels))

    def recalibrated(self) -> Array:
        """Their logits under the one correction that suits all of them best."""
        start = np.zeros(self.log_probabilities.shape[1] + 1)
        return corrected(self.log_probabilities, _fit(self, np.inf, start, keep_prediction=False))


class Blend(NamedTuple):
    """The correction to serve, and what it was blended from."""

    correction: Array
    candidates: Array
    losses: Array


def update_blend(
    rows: Observed, is_new: Array, is_held: Array, before: Blend | None, keep_prediction: bool
) -> Blend:
    """Score the candidates on the new rows, and only then refit them on those (prequential loss).

    That alone would follow a sudden shift one batch late. So a large batch, or the first, also
    scores them on the `is_held` half of the newest rows, after fitting them on the rest. Late
    labels for older rows are used in fitting but not in scoring, which is about current rows.
    """
    is_current = rows.ages < _CURRENT
    new, is_held = rows[is_new & is_current], is_held & is_current
    candidates = np.zeros((len(HALF_LIVES) + 1, rows.log_probabilities.shape[1] + 1))
    losses = _HEAD_START * (np.arange(len(candidates)) > 0.0)
    if before is not None:
        candidates, fading = before.candidates, 0.5 ** (len(new.labels) / _LOSS_HALF_LIFE)
        losses = losses + fading * (before.losses - losses) + [new.loss(c) for c in candidates]
    scores = losses
    if before is None or is_new.sum() >= _CURRENT:
        halfway = _refitted(rows[~is_held], candidates, keep_prediction)
        scores = losses + [rows[is_held].loss(one) for one in halfway]
    candidates = _refitted(rows, candidates, keep_prediction)
    weights = np.exp(_LEARNING_RATE * (scores.min() - scores))
    return Blend(weights @ candidates / weights.sum(), candidates, losses - losses.min())


def _refitted(rows: Observed, candidates: Array, keep_prediction: bool) -> Array:
    fitted = [
        _fit(rows, half_life, start, keep_prediction)
        for half_life, start in zip(HALF_LIVES, candidates[1:], strict=True)
    ]
    return np.array([candidates[0], *fitted])


def _fit(rows: Observed, half_life: float, start: Array, keep_prediction: bool) -> Array:
    """The maximum a posteriori correction. A scale alone never changes the predicted class."""
    fading = 0.5 ** (rows.ages / half_life)
    rows, fading = rows[fading > _NEGLIGIBLE], fading[fading > _NEGLIGIBLE]
    logs, weights, classes = rows.log_probabilities, rows.weights * fading, len(start) - 1
    observed = np.append(
        weights @ at_labels(logs, rows.labels), np.bincount(rows.labels, weights, classes)
    )
    precision = np.append(_SCALE_SD, np.full(classes, _BIAS_SD)) ** -2.0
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

    lowest = np.append(_MIN_SCALE - 1, np.full(classes, -np.inf))
    return lbfgs(objective, start, 100, name=None, tolerance=1e-7, lowest=lowest)


@dataclass(frozen=True)
class UpdateBatch:
    """All that one update learns from. With the bundle before it, this reproduces the update."""

    labelled: Rows
    ages: Array
    is_new: Array
    recent: Rows
    """The latest rows, with or without labels, on which the thresholds are placed."""
    counts: dict[str, tuple[float, float]]
    """Each promise's failures and rows at risk among the new rows, as those were served."""
    record: ServedRows
    """The new rows, as they were served."""
    lag: int
    """How many periods have come since the newest of them."""
    is_harmless: Array
    """Which labelled rows have drifted without harm, and so become the baseline's later regime."""
    recalibrates: bool = True
    """Otherwise the update changes nothing else."""

    @property
    def new_labels(self) -> int:
        """How many of its labels no earlier update has used."""
        return int(self.is_new.sum())

    @classmethod
    def of(
        cls, history: History, is_new: Array, recent: Rows, champion: Bundle, is_harmless: Array
    ) -> Self:
        """Late labels count against the version that served their rows, not the champion."""
        counts, records, new = dict[str, tuple[float, float]](), [], history[is_new]
        for served, rows in chain.from_iterable(
            history.periods[number].as_served(new[new.period == number].rows, champion)
            for number in np.unique(new.period)[::-1]
        ):
            outcomes = observe_in_parts(served, rows)
            records.append(_record(outcomes, units(rows)))
            for test in outcomes.audits(one for one in served.promises if one.needs_labels):
                failures, at_risk = counts.get(test.promise.title, (0, 0))
                counts[test.promise.title] = failures + test.failures, at_risk + test.at_risk
        sizes = np.bincount(history.period)
        ages = (np.cumsum(sizes) - sizes)[history.period]
        labelled = _stripped(history.rows, champion.needs_features or bool(is_harmless.any()))
        recent = _stripped(recent, champion.needs_features)
        record, lag = reduce(ServedRows.then, records), int(new.period.min())
        return cls(labelled, ages, is_new, recent, counts, record, lag, is_harmless)


def harmless_drift(bundle: Bundle, history: History) -> Array:
    """The latest run of periods that trip the guard, if their labels show that it need not.

    A period that breaks a promise by itself ends the run, so that no others can dilute it.
    """

    def labelled(rows: Rows) -> Labelled:
        return Labelled(calibrate_rows(bundle, rows), rows.labels, Sampling.of(rows))

    run = np.zeros(len(history), bool)
    if (baseline := bundle.baseline) is None:
        return run
    for number in np.unique(history.period):
        found = labelled(rows := history.rows[inside := history.period == number])
        scores = drift_scores(bundle, found.rows, rows.features)
        if (
            not baseline.have_drifted(scores, rows.weights)
            or state_on(bundle, found) is State.BROKEN
        ):
            break
        run |= inside
    return run & (run.any() and state_on(bundle, labelled(history.rows[run])) is State.KEPT)


def unseen(history: History, earlier: OnlineState | None) -> Array:
    """Which labels no update has used. The first one skips those checked under an earlier fit."""
    if earlier is None:
        return history.is_same_fit | history.is_fresh
    return ~np.isin(history.rows.identities, earlier.seen)


def steer(champion: Bundle, batch: UpdateBatch, earlier: OnlineState | None) -> Bundle:
    """The champion after one update. After a refit, `earlier` is its predecessor's state."""
    baseline = _moved_baseline(champion, batch.labelled[batch.is_harmless])
    if not batch.recalibrates:
        return replace(champion, baseline=baseline)
    fitted, is_refit = champion.as_fitted(), champion.steering is None
    blend = _blend(fitted, batch, _inherited(earlier, is_refit) if earlier else None)
    states = _controller_states(champion, batch, earlier.controllers if earlier else {})
    start = earlier.record if earlier else _record(reference_of(fitted).labelled())
    most = max(_RECORD_ROWS, round(_RECORD_ERRORS / champion.escalation.max_error))
    steering = OnlineState(
        **blend._asdict(),
        fitted_rules={kind.rule_name: rule for kind, rule in fitted.rules.items()},
        controllers=states,
        record=start.then(batch.record, most),
        seen=_seen(earlier, batch.labelled),
    )
    rules = {kind.rule_name: copy.deepcopy(rule) for kind, rule in champion.rules.items()}
    steered = champion.with_rules(rules, steering=steering, evaluation=None)
    inputs = UpdateInputs(
        calibrate_rows(steered, batch.recent),
        Sampling.of(batch.recent).weigh(np.ones(len(batch.recent))),
        states,
        champion.expected_rates,
        _ranked(steering.record, is_grouped=batch.labelled.groups is not None),
        batch.new_labels,
    )
    for kind, rule in steered.rules.items():
        kind.steer(rule, inputs)
    current = batch.labelled[batch.ages < _CURRENT]
    probabilities = calibrate_rows(steered, current).probabilities
    if baseline:
        baseline = baseline.with_probabilities(probabilities, current.labels, Sampling.of(current))
    return replace(steered, baseline=baseline)


def _moved_baseline(bundle: Bundle, harmless: Rows) -> Baseline | None:
    if not (bundle.baseline and len(harmless)):
        return bundle.baseline
    views = bundle.views(calibrate_rows(bundle, harmless), harmless.features)
    return bundle.baseline.with_regime(Regime.of_halves(views, Sampling.of(harmless)))


def with_shortest_half_life(bundle: Bundle) -> Bundle:
    """The bundle with only the correction that adapts fastest."""
    if (steering := bundle.steering) is None:
        return bundle
    return replace(bundle, steering=replace(steering, correction=steering.candidates[1]))


def stopped(bundle: Bundle) -> list[Promise]:
    """The promises whose rule selects no row for now, because labels showed them broken."""
    states = bundle.steering.controllers if bundle.steering else {}
    return [
        promise
        for promise in bundle.promises
        if promise.chooses_rows and states.get(promise.title, ControllerState()).is_broken
    ]


def _controller_states(
    bundle: Bundle, batch: UpdateBatch, before: dict[str, ControllerState]
) -> dict[str, ControllerState]:
    states = {}
    for promise in (one for one in bundle.promises if one.needs_labels):
        state = before.get(promise.title, ControllerState())
        if promise.chooses_rows:
            state = state.decayed(batch.new_labels)
        failures, at_risk = batch.counts.get(promise.title, (0, 0))
        states[promise.title] = state.after(failures, at_risk, promise.limit, batch.lag)
    return states


def _inherited(earlier: OnlineState, is_refit: bool) -> Blend:
    """A refit drops the old corrections, but keeps their losses, which show the speed of drift."""
    if not is_refit:
        return Blend(earlier.correction, earlier.candidates, earlier.losses)
    return Blend(0 * earlier.correction, 0 * earlier.candidates, np.append(0, earlier.losses[1:]))


def _blend(fitted: Bundle, batch: UpdateBatch, before: Blend | None) -> Blend:
    rows = batch.labelled
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    weights = weights * Sampling.of(rows).size(len(rows)) / weights.sum()
    logs = bounded(fitted.calibrated_logits(rows.logits, rows.features, rows.segments))
    keep_prediction = bool(fitted.calibrator.get_params().get("keep_prediction"))
    is_held = uniform(units(rows), _HALVING_SEED) < 0.5
    own = rows.labels < len(fitted.classes)
    observed = Observed(logs, rows.labels, weights, batch.ages)[own]
    return update_blend(observed, batch.is_new[own], is_held[own], before, keep_prediction)


def _stripped(rows: Rows, with_features: bool) -> Rows:
    """Drop the columns that an update never reads, since its batch is stored."""
    features = rows.features if with_features else None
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


def _seen(earlier: OnlineState | None, rows: Rows) -> Array:
    """Older hashes are kept too, since for a while a batch may hold only the audited rows."""
    now = rows.identities
    before = np.empty(0, np.uint64) if earlier is None else earlier.seen
    return np.concatenate([before[~np.isin(before, now)][-_MAX_OLDER_HASHES:], now])
