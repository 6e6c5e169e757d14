"""What may replace the champion: the rows for a refit, or without labels a prior correction."""

from dataclasses import replace

import numpy as np

from ...core.errors import warn
from ...core.numerics import Array
from ...core.rows import Rows
from ...core.statistics.sampling import Sampling
from ...model.bundle.bundle import Bundle
from ...model.label_shift import estimate_prior
from ..config.params import Params
from ..evaluate.outcomes import Outcomes, calibrate_rows, observe, observe_in_parts, reference_of
from ..monitor.history import History
from ..monitor.monitor import Monitor

_MOST_LATER = 1 / 3  # of a window

CAVEAT = (
    "It is corrected for label shift without labels. Its promises need new labels before they "
    "hold again."
)


def choose_window(history: History, champion: Bundle, params: Params) -> Rows:
    """All labels since the shift began, and at least the new ones and `recalibrate.rows`."""
    latest = history.latest(max(history.is_fresh.sum(), params.recalibrate.rows))
    since = history.period <= _start_of_shift(history, latest, champion.as_fitted())
    chosen = history[since] if since.sum() > len(latest) else latest
    window = replace(chosen.rows, later=_later(chosen, params))
    if champion.clustering is not None and window.features is None:
        warn("Some recent files lack features, so the refit does without.")
    if params.split.by == "time" and window.times is None:
        window = replace(window, times=np.arange(len(window), dtype=np.float64))
    if (segment := champion.segment) is not None:  # files may spell a value differently
        spelt = {segment: champion.sets.as_fitted(window.segments[segment])}
        window = replace(window, segments={**window.segments, **spelt})
    return window


def _later(window: History, params: Params) -> Array | None:
    """Neighbouring rows are alike, so a challenger is tested on rows later than its own.

    It can spare the newest labels only because an online update then learns from them.
    """
    if not params.recalibrate.steer or window.rows.groups is not None:
        return None
    is_later = window.newest(max(params.monitor.min_rows, len(window) // 10))
    return is_later.astype(np.uint8) if is_later.mean() <= _MOST_LATER else None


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


def corrected_for_priors(bundle: Bundle, rows: Rows, params: Params) -> Bundle | None:
    """The bundle under the rows' class priors, if label shift explains all of the drift.

    One that sees features or segments already follows a change in those, and would count it twice.
    """
    if bundle.calibrator.needs_features or bundle.correction or bundle.schema.is_multilabel:
        return None
    bundle = bundle.as_fitted()  # whose class priors are known
    calibrated = calibrate_rows(bundle, rows)
    prior = estimate_prior(calibrated.probabilities, bundle.class_prior)
    if prior_distance(prior, bundle.class_prior) < params.monitor.min_shift / 2:
        return None
    if not Monitor(bundle, params.monitor).explained_by_label_shift(
        observe(bundle, rows, calibrated, with_drift=True), prior
    ):
        return None
    earlier = 0 if bundle.prior_shift is None else bundle.prior_shift
    shift, notes = earlier + np.log(prior / bundle.class_prior), (*bundle.notes, CAVEAT)
    corrected = replace(bundle, class_prior=prior, prior_shift=shift, notes=notes, evaluation=None)
    calibrated = calibrate_rows(corrected, rows)
    reference = (
        observe(corrected, rows, calibrated, with_drift=True).by_segment(rows).as_reference()
    )
    baseline = bundle.baseline and bundle.baseline.with_probabilities(
        calibrated.probabilities, None, Sampling.of(rows)
    )
    return replace(corrected, reference=reference, baseline=baseline)


def prior_distance(one: Array, other: Array) -> float:
    """The share of rows that would have to change class to turn one prior into the other."""
    return float(np.abs(one - other).sum() / 2)
