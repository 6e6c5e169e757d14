"""What the monitor measures. Each signal compares new outcomes with the bundle's reference."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from ..bundle import Bundle
from ..core.numerics import Array
from ..evaluation.outcomes import NO_CLUSTER, Outcomes
from ..metrics.binning import Bins, equal_width
from ..promises import Audit
from . import statistics

FIXED_SIGNALS = 13
"""The most that a check has besides those of the promises, with the test of the labels."""
DISTANCES = ("confidence", "logit_gap", "set_size", "energy", "class_mix", "cluster_shares")
"""The signals whose effect is a distance between distributions."""
_MOST_CATEGORIES = 20  # more are pooled, since sparse counts only measure noise
_BINS = 10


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
        return self.p_value < level and self.effect >= self.least_effect


def without_labels(
    bundle: Bundle, old: Outcomes, new: Outcomes, min_shift: float, min_harm: float
) -> Iterator[Signal]:
    """The signals that predictions alone give."""
    spreads = {"confidence": "confidence", "logit_gap": "gap", "set_size": "size"}
    if bundle.novelty.has_energy_:
        spreads["energy"] = "energy"
    for name, column in spreads.items():
        yield _spread(name, getattr(old, column), getattr(new, column), min_shift)
    yield _mix("class_mix", old.predicted, new.predicted, bundle.classes, min_shift)
    if bundle.clustering is not None and NO_CLUSTER not in (old.cluster.min(), new.cluster.min()):
        clusters = [f"cluster {number}" for number in range(len(bundle.clustering.centres_))]
        yield _mix("cluster_shares", old.cluster, new.cluster, clusters, min_shift)

    before, now = float(old.confidence.mean()), float(new.confidence.mean())
    yield Signal(
        "estimated_accuracy",
        before,
        now,
        abs(now - before),
        min_harm,
        statistics.means_differ(old.confidence, new.confidence),
        f"Accuracy, as estimated from confidence, went from {before:.1%} to {now:.1%}.",
    )


def of_promises(audits: Iterable[Audit], min_harm: float) -> Iterator[Signal]:
    """One signal for each promise and limit, and one for its worst class, cluster or segment."""
    families: dict[object, list[Audit]] = defaultdict(list)
    for audit in audits:
        if audit.at_risk:
            families[audit.promise.family].append(audit)
    keys: dict[str, dict[object, int]] = defaultdict(dict)
    for family in families.values():
        promise = family[0].promise
        number = keys[promise.name].setdefault(promise.key, len(keys[promise.name]) + 1)
        name = promise.name + f"_{number}" * (number > 1)
        # A breach that is no wrong answer is one more sign of movement, and as large a one matters.
        least = min(min_harm, promise.limit / 5) if promise.needs_labels else min_harm
        signals = (_breach(name + "_in_scope" * bool(promise.scope.per), a, least) for a in family)
        yield min(signals, key=lambda signal: (signal.effect < least, signal.p_value))


def _breach(name: str, audit: Audit, least: float) -> Signal:
    promise, rate = audit.promise, audit.failures / audit.at_risk
    figures = promise.figure(promise.limit), promise.figure(rate)
    return Signal(name, *figures, rate - promise.limit, least, audit.shared_p_value, audit.finding)


def _spread(name: str, old: Array, new: Array, least: float) -> Signal:
    before, now = float(old.mean(dtype=np.float64)), float(new.mean(dtype=np.float64))
    distance, p_value = statistics.distributions_differ(old, new)
    message = (
        f"Mean {name.replace('_', ' ')} went from {before:.3g} to {now:.3g}. "
        f"At least {distance:.0%} of rows would have to change to undo that."
    )
    return Signal(name, before, now, distance, least, p_value, message)


def _mix(name: str, old: Array, new: Array, categories: Sequence[str], least: float) -> Signal:
    counts = [np.bincount(side, minlength=len(categories)) for side in (old, new)]
    pools = np.arange(len(categories)) % _MOST_CATEGORIES
    distance, p_value = statistics.shares_differ(*(np.bincount(pools, side) for side in counts))
    before, now = counts[0] / len(old), counts[1] / len(new)
    most = int(np.abs(now - before).argmax())
    message = (
        f"The {name.replace('_', ' ')} moved by {distance:.0%}; most of all {categories[most]}, "
        f"from {before[most]:.1%} to {now[most]:.1%} of rows."
    )
    return Signal(name, float(before[most]), float(now[most]), distance, least, p_value, message)


def calibration(old: Outcomes, new: Outcomes, least: float) -> Signal:
    """The calibration error beyond what the reference, or chance on this many rows, would show."""
    table = _bins(new)
    p_value = statistics.forecasts_miss(new.forecast, new.happened)
    before, usual = 0.0, table.chance_gap()
    if len(old):  # a flaw that the bundle had from the start is no shift
        reference = _bins(old)
        before = reference.mean_gap()
        usual = max(usual, before - reference.chance_gap())
        moved = statistics.residuals_differ(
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
