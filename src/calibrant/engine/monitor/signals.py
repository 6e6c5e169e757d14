"""What the monitor measures. Each signal compares new outcomes with the bundle's reference."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypedDict

import numpy as np

from ...core.hashing import find_hashes, hash_text
from ...core.names import group_keys
from ...core.numerics import Array
from ...core.rows import Rows
from ...core.statistics import two_sample
from ...core.statistics.calibration import Bins, equal_width
from ...core.statistics.intervals import binomial_tail
from ...model.bundle.bundle import Bundle
from ...model.bundle.multilabel import LabelRates, MultilabelBundle
from ...model.promises import significance
from ...model.promises.base import PromiseTest
from ..evaluate.findings import share
from ..evaluate.outcomes import NO_CLUSTER, Outcomes, label_rates

FIXED_SIGNALS = 17
"""The most signals that a check has besides those of the promises, counting the label-bias test."""
DISTANCES = ("confidence", "logit_gap", "set_size", "energy", "class_mix", "cluster_shares")
"""The signals whose effect is a distance between distributions."""
_MAX_CATEGORIES = 20  # more are pooled, since sparse counts only measure noise
_SHARES = {"class_mix": "shares of the predicted classes", "cluster_shares": "cluster shares"}
_BINS = 10

_MIN_RELATIVE_GAP = 0.25  # a small rate must be off by this share of itself to matter
_COMMON_RATE = 0.4  # below this, the change in a rate that counts as a shift is relative to it
_SCORE_UNIT = 2.5  # so that the default `min_shift` is the drift score that the guard tolerates
_FAR = 2  # the drift score of an outlier, which about one usual row in twenty is
_GROWTH_LEVEL = 0.02  # two-sided, for a cell's gap having grown since the reference


class SignalRecord(TypedDict):
    """A signal as JSON."""

    name: str
    reference: float
    current: float
    effect: float
    least_effect: float
    p_value: float
    message: str
    alarm: bool


@dataclass(frozen=True)
class Signal:
    """One measurement. It alarms only if it is both significant and large."""

    name: str
    reference: float
    current: float
    effect: float
    least_effect: float
    p_value: float
    message: str

    @property
    def is_of_calibration(self) -> bool:
        """Whether it is about the probabilities, and not a promise or the scores."""
        return self.name.startswith(("calibration", "event_rate"))

    @property
    def is_local(self) -> bool:
        """Whether it is about the calibration of one cluster or segment value."""
        return self.name.startswith(("calibration_in_cluster", "calibration_in_segment"))

    def alarms(self, level: float) -> bool:
        """Whether it is significant at this level, and large enough to matter."""
        return significance.rejects(self.p_value, level) and self.effect >= self.least_effect


def without_labels(
    bundle: Bundle, old: Outcomes, new: Outcomes, min_shift: float, min_harm: float
) -> Iterator[Signal]:
    """The signals of drift, which need only predictions."""
    columns = {"confidence": "confidence", "logit_gap": "gap", "set_size": "size"}
    if bundle.contract.uses_energy:
        columns["energy"] = "energy"
    for name, column in columns.items():
        yield _distribution_drift(name, getattr(old, column), getattr(new, column), min_shift)
    yield _share_drift("class_mix", old.predicted, new.predicted, bundle.classes, min_shift)
    if bundle.clustering is not None and NO_CLUSTER not in (old.cluster.min(), new.cluster.min()):
        clusters = [f"cluster {number}" for number in range(len(bundle.clustering.centres_))]
        yield _share_drift("cluster_shares", old.cluster, new.cluster, clusters, min_shift)
    if old.drift is not None and new.drift is not None:
        yield from _drift_scores(old.drift, new.drift, min_shift)
    if bundle.positive and bundle.schema.scores != "confidence":
        yield _forecast_event_rate(bundle, old, new, min_shift)
    if old.assigned is not None and new.assigned is not None:
        yield _label_shares(bundle.classes, old.assigned, new.assigned, min_shift)
    if old.action is not None and new.action is not None:
        yield _action_shares(bundle.action_names, old.action, new.action, min_shift)

    before, now = float(old.confidence.mean()), float(new.confidence.mean())
    accuracy = "The top label's accuracy" if bundle.schema.is_multilabel else "Accuracy"
    yield Signal(
        "estimated_accuracy",
        before,
        now,
        abs(now - before),
        min_harm,
        two_sample.mean_difference_test(old.confidence, new.confidence),
        f"{accuracy}, as estimated from confidence, went from {before:.1%} to {now:.1%}.",
    )


def of_promises(tests: Iterable[PromiseTest], min_harm: float) -> Iterator[Signal]:
    """One signal for each promise and limit, and one for its worst class, cluster or segment."""
    families: dict[object, list[PromiseTest]] = defaultdict(list)
    for test in tests:
        if test.at_risk:
            families[test.promise.family].append(test)
    keys: dict[str, dict[object, int]] = defaultdict(dict)
    for family in families.values():
        promise = family[0].promise
        number = keys[promise.name].setdefault(promise.key, len(keys[promise.name]) + 1)
        name = promise.name + f"_{number}" * (number > 1)
        # A violation that needs no labels is one more sign of drift, so it must be as large.
        least = min(min_harm, promise.limit / 5) if promise.needs_labels else min_harm
        name += "_in_scope" * bool(promise.scope.per)
        signals = (_violation(name, test, least) for test in family)
        yield min(signals, key=lambda signal: (signal.effect < least, signal.p_value))


def _violation(name: str, test: PromiseTest, least: float) -> Signal:
    promise, rate = test.promise, test.failures / test.at_risk
    figures = promise.figure(promise.limit), promise.figure(rate)
    return Signal(name, *figures, rate - promise.limit, least, test.shared_p_value, test.finding)


def _distribution_drift(name: str, old: Array, new: Array, least: float) -> Signal:
    before, now = float(old.mean(dtype=np.float64)), float(new.mean(dtype=np.float64))
    distance, p_value = two_sample.ks_test(old, new)
    message = (
        f"Mean {name.replace('_', ' ')} went from {before:.3g} to {now:.3g}. "
        f"At least {distance:.0%} of rows would have to change to undo that."
    )
    return Signal(name, before, now, distance, least, p_value, message)


def _share_drift(
    name: str, old: Array, new: Array, categories: Sequence[str], least: float
) -> Signal:
    counts = [np.bincount(side, minlength=len(categories)) for side in (old, new)]
    pools = np.arange(len(categories)) % _MAX_CATEGORIES
    distance, p_value = two_sample.g_test(*(np.bincount(pools, side) for side in counts))
    before, now = counts[0] / len(old), counts[1] / len(new)
    most, what = int(np.abs(now - before).argmax()), _SHARES[name]
    message = (
        f"The {what} moved by {distance:.0%}; most of all {categories[most]}, "
        f"from {before[most]:.1%} to {now[most]:.1%} of rows."
    )
    return Signal(name, float(before[most]), float(now[most]), distance, least, p_value, message)


def _drift_scores(old: Array, new: Array, least: float) -> Iterator[Signal]:
    """The mean that the guard watches, and the share of outliers, which a few bad rows raise."""
    means, outliers = [], []
    for what, before, now in zip(("scores", "features"), old.T, new.T, strict=False):
        mean = f"The drift score of the rows' {what} went from {{:z.2f}} to {{:z.2f}}."
        means.append(_mean_drift("drift_score", mean.format, before, now, _SCORE_UNIT * least))
        words = partial(_went, f"The share of rows whose {what} are outliers")
        outliers.append(_mean_drift("outliers", words, before > _FAR, now > _FAR, least / 2))
    yield from map(_most_significant, (means, outliers))


def _forecast_event_rate(bundle: Bundle, old: Outcomes, new: Outcomes, least: float) -> Signal:
    positive = bundle.schema.positive(bundle.class_prior)
    what = f"The forecast event rate, which is the mean probability of “{bundle.positive}”,"
    forecasts = old.about(positive).forecast, new.about(positive).forecast
    return _rate_drift("forecast_event_rate", what, *forecasts, least)


def _action_shares(actions: Sequence[str], old: Array, new: Array, least: float) -> Signal:
    """The share of the action that has changed most."""
    return _most_significant(
        [
            _rate_drift(
                "action_share", f"The share of the action “{actions[n]}”", old == n, new == n, least
            )
            for n in np.union1d(old, new).tolist()
        ]
    )


def _label_shares(labels: Sequence[str], old: Array, new: Array, least: float) -> Signal:
    """The share of rows that are assigned the label for which that has changed most."""
    return _most_significant(
        [
            _rate_drift(
                "action_share",
                f"The share of rows that are assigned “{name}”",
                old[:, at // 8] & (128 >> at % 8) > 0,
                new[:, at // 8] & (128 >> at % 8) > 0,
                least,
            )
            for at, name in enumerate(labels)
        ]
    )


def _rate_drift(name: str, what: str, old: Array, new: Array, least: float) -> Signal:
    rate = float(old.mean(dtype=np.float64))
    least *= min(rate, 1 - rate, _COMMON_RATE) / _COMMON_RATE
    return _mean_drift(name, partial(_went, what), old, new, least)


def _mean_drift(
    name: str, words: Callable[[float, float], str], old: Array, new: Array, least: float
) -> Signal:
    before, now = float(old.mean(dtype=np.float64)), float(new.mean(dtype=np.float64))
    p_value = two_sample.skewed_mean_test(old, new)
    return Signal(name, before, now, abs(now - before), least, p_value, words(before, now))


def _went(what: str, before: float, now: float) -> str:
    return f"{what} went from {share(before)} to {share(now)}."


def _most_significant(found: Sequence[Signal]) -> Signal:
    """Of those that are large enough, if any is, with a Bonferroni correction."""
    worst = min(found, key=lambda signal: (signal.effect < signal.least_effect, signal.p_value))
    return replace(worst, p_value=significance.adjusted(worst.p_value, len(found)))


def calibration(old: Outcomes, new: Outcomes, least: float) -> Signal:
    """The calibration error in excess of the reference's, or of sampling noise on these rows."""
    table = _bins(new)
    p_value = two_sample.calibration_test(new.forecast, new.happened)
    before, usual = 0.0, table.noise_floor()
    if len(old):  # miscalibration that the bundle had from the start is not a shift
        reference = _bins(old)
        before = reference.mean_gap()
        usual = max(usual, before - reference.noise_floor())
        moved = two_sample.residual_drift_test(
            (old.forecast, old.happened), (new.forecast, new.happened)
        )
        p_value = max(p_value, moved)
    now = table.mean_gap()
    message = f"Probabilities are off by {100 * now:.1f} points on average"
    message += f", against {100 * before:.1f} at the reference." if len(old) else "."
    return Signal("calibration", before, now, now - usual, least, p_value, message)


def _bins(rows: Outcomes) -> Bins:
    groups = equal_width(rows.forecast, _BINS)
    return Bins.of(groups, rows.forecast, rows.happened, np.ones(len(rows)))


@dataclass(frozen=True)
class _Cells:
    """Rows sorted into numbered cells, here and in the reference."""

    old: Array
    """Negative for a row in none of them."""
    new: Array
    names: Sequence[str]
    """Each cell's rows, in words."""
    is_new: Array | bool = False
    """Whether the reference has never had such rows."""


def by_scope(
    bundle: Bundle, old: Outcomes, new: Outcomes, segments: Mapping[str, Array], min_harm: float
) -> Iterator[Signal]:
    """One calibration signal for each partition of the rows, about its worst cell."""
    positive = bundle.schema.positive(bundle.class_prior)
    old, new = old.about(positive), new.about(positive)
    measures = "confidence", "accuracy"
    if positive is not None:
        measures = f"probability of “{bundle.classes[positive]}”", "its observed rate"
    predicted = [f"rows predicted as “{name}”" for name in bundle.classes]
    if bundle.schema.is_multilabel:
        measures = "probability of the top label", "its observed rate"
        predicted = [f"rows whose top label is “{name}”" for name in bundle.classes]

    def worst(name: str, cells: _Cells, tests: int = 1) -> Signal:
        sides = ((old, cells.old), (new, cells.new))
        before, now = (_rates(rows, numbers, len(cells.names)) for rows, numbers in sides)
        return _worst(name, before, now, cells.names, measures, min_harm, tests, cells.is_new)

    def divided(cells: _Cells) -> _Cells:
        """With two classes, split each cell by prediction, or opposite errors would cancel."""
        if positive is None:
            return cells
        names = [name.replace("rows", side, 1) for name in cells.names for side in predicted]
        is_new = np.broadcast_to(cells.is_new, len(cells.names)).repeat(2)
        return _Cells(2 * cells.old + old.predicted, 2 * cells.new + new.predicted, names, is_new)

    if positive is not None:
        yield worst("event_rate", _Cells(0 * old.label, 0 * new.label, ["all rows"]))
    if positive is None or np.ptp(new.predicted):
        yield worst("calibration_in_class", _Cells(old.predicted, new.predicted, predicted))
    if bundle.clustering is not None and NO_CLUSTER not in (old.cluster.min(), new.cluster.min()):
        names = [f"rows in cluster {n}" for n in range(len(bundle.clustering.centres_))]
        yield worst("calibration_in_cluster", divided(_Cells(old.cluster, new.cluster, names)))
    for name, values in segments.items():
        cells = _segment(name, values, old.segments.get(name), len(old))
        yield worst(f"calibration_in_segment:{name}", divided(cells), len(segments))


def by_label(bundle: MultilabelBundle, rows: Rows, min_harm: float) -> Signal:
    """The calibration of the worst label of some multi-label rows."""
    before, now = LabelRates(*np.asarray(bundle.label_rates)), label_rates(bundle, rows)
    names = [f"the label “{name}”" for name in bundle.classes]
    return _worst("event_rate", before, now, names, ("probability", "its observed rate"), min_harm)


def _segment(name: str, values: Array, reference: Array | None, rows: int) -> _Cells:
    hashes, first, which = np.unique(hash_text(group_keys(values)), True, True)
    old = np.full(rows, -1) if reference is None else find_hashes(reference, hashes)
    names = [f"rows in {name} {value or '(blank)'}" for value in values[first]]
    return _Cells(old, which, names, ~np.isin(np.arange(len(names)), old))


def _rates(rows: Outcomes, cells: Array, count: int) -> tuple[Array, Array, Array]:
    """Each cell's forecast rate, its observed rate, and its effective sample size."""
    inside = cells >= 0
    cells, sampling = cells[inside].astype(np.int64), rows.sampling[inside]
    events, trials = sampling.counts_by(cells, rows.happened[inside], count)
    total = np.bincount(cells, sampling.weigh(np.ones(len(cells))), count)
    forecast = np.bincount(cells, sampling.weigh(rows.forecast[inside]), count)
    forecast = np.clip(forecast / np.maximum(total, 1e-300), 1e-6, 1 - 1e-6)
    return forecast, events / np.maximum(trials, 1e-9), trials


def _worst(
    name: str,
    old: tuple[Array, Array, Array],
    new: tuple[Array, Array, Array],
    names: Sequence[str],
    measures: tuple[str, str],
    min_harm: float,
    tests: int = 1,
    is_new: Array | bool = False,
) -> Signal:
    """A cell counts if it is significantly miscalibrated, and more so than in the reference.

    The reference is small and estimates a rare event's rate poorly, so that second test has a
    lenient level. `tests` is the number of such partitions, for the Bonferroni correction.
    """
    from scipy.special import ndtr

    (forecast, observed, trials), (was_forecast, was_observed, old_trials) = new, old
    gap, tests = observed - forecast, tests * int(np.count_nonzero(trials))
    p_values = 2 * np.minimum(
        binomial_tail(observed * trials, trials, forecast),
        binomial_tail((1 - observed) * trials, trials, 1 - forecast),
    )
    growth = np.sign(gap) * (gap - (was_observed - was_forecast))
    variance = _variance(forecast, observed, trials) + _variance(
        was_forecast, was_observed, old_trials
    )
    least = np.minimum(min_harm, _MIN_RELATIVE_GAP * np.minimum(forecast, 1 - forecast))
    has_grown = ndtr(-growth / np.sqrt(variance)) * tests < _GROWTH_LEVEL / 2
    has_grown = (has_grown & (growth >= least / 2)) | is_new
    p_values = np.where(has_grown, np.minimum(p_values * tests, 1), 1)

    at = np.lexsort((-trials, p_values, np.abs(gap) < least, trials == 0))[0]
    message = (
        f"Mean {measures[0]} is {share(forecast[at])} on {names[at]}, and {measures[1]} is "
        f"{share(observed[at])}."
    )
    return Signal(
        name,
        reference=float(forecast[at]),
        current=float(observed[at]),
        effect=float(abs(gap[at])),
        least_effect=float(least[at]),
        p_value=float(p_values[at]),
        message=message,
    )


def _variance(forecast: Array, observed: Array, trials: Array) -> Array:
    per_trial = np.maximum(forecast * (1 - forecast), observed * (1 - observed))
    return per_trial / np.maximum(trials, 1e-9)
