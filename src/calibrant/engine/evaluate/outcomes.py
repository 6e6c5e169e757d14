"""Each row's outcome, as a few numbers. Evaluation, the gate and the monitor read these.

Nothing here has a column per class, so the outcomes of a file fit in memory when it does not.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ...core.errors import InputError
from ...core.hashing import hash_text
from ...core.names import group_keys
from ...core.numerics import (
    Array,
    at_labels,
    at_own_labels,
    class_log_odds,
    free_energy,
    logit_gap,
    row_blocks,
)
from ...core.rows import NO_LABEL, Rows
from ...core.statistics.metrics import label_losses, log_losses, squared_errors
from ...core.statistics.sampling import Sampling
from ...model.bundle.bundle import Bundle, predicted_labels
from ...model.bundle.guard import drift_scores
from ...model.bundle.multilabel import LabelRates
from ...model.bundle.prediction import MultilabelPrediction, Prediction
from ...model.promises.base import PER_CLASS, Promise, PromiseTest, Tally
from ...model.promises.capacity import ReviewBudget
from ...model.promises.evidence import Calibrated
from ...model.promises.multilabel import imputed, missed_shares

NO_CLUSTER = -1

_SEGMENT = "segment:"
_MOST_CELLS = 4_000_000
_LARGEST_MEAN_COUNT = 20
_LOSS_OF_OTHER_CLASS = -np.log(1e-6)  # it is truly infinite, which would hide all the rest


@dataclass(frozen=True, kw_only=True)
class Scored:
    """Each row's prediction and losses. The losses of an unlabelled row are meaningless.

    A multi-label row's prediction is its top label, and its `label` is that if it applies, or else
    K. Its losses are summed over its known labels.
    """

    label: Array
    """K stands for any class that the model lacks."""
    weight: Array
    predicted: Array
    confidence: Array
    forecast: Array
    """The probability of class 1 when there are two classes, and otherwise the confidence. In a
    labelled multi-label row, that of the top label among those that are known."""
    happened: Array
    """Whether the class that `forecast` refers to is the label."""
    nll: Array
    brier: Array
    odds: Array | None = None
    """The forecast's log-odds, which still rank rows where it has rounded to 0 or 1."""
    group: Array | None = None
    stratum: Array | None = None
    """The rows' `strata`, if those are not their labels."""
    is_sampled: bool = False
    """Whether the weights are sampling weights, and not counts."""

    @cached_property
    def sampling(self) -> Sampling:
        """The sampling design for promises, which ignore frequency weights."""
        strata = self.label if self.stratum is None else self.stratum
        return Sampling.of_classes(strata, self.weight if self.is_sampled else None, self.group)

    @cached_property
    def weighting(self) -> Sampling:
        """The sampling design for probability metrics, which use either kind of weights."""
        are_counts = not (self.is_sampled or self.has_amounts)
        return Sampling(self.weight.astype(np.float64), self.group, are_counts=are_counts)

    @property
    def has_amounts(self) -> bool:
        """Whether weights that were given as counts are fractions, or too large to be believed."""
        is_large = self.weight.sum() > _LARGEST_MEAN_COUNT * len(self)
        return not self.is_sampled and bool(is_large or (self.weight % 1).any())

    @property
    def correct(self) -> Array:
        """Whether the predicted class is the label."""
        return self.predicted == self.label

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, rows: slice | Array) -> Self:
        return _each_column(lambda columns: columns[0][rows], [self])

    def labelled(self) -> Self:
        """The rows that have a label."""
        known = self.label != NO_LABEL
        return self if known.all() else self[known]

    def mean(self, values: Array) -> float:
        """The weighted mean of one value per row."""
        return float(np.average(values, weights=self.weight))

    def about(self, positive: int | None) -> Self:
        """The same rows, with `forecast` referring to this one of two classes."""
        if positive != 0:
            return self
        odds = None if self.odds is None else -self.odds
        return replace(self, forecast=1 - self.forecast, happened=self.label == 0, odds=odds)

    def of_known_labels(self) -> Self:
        """The same multi-label rows, with the confidence in the top label that is known."""
        return replace(self, confidence=self.forecast)

    def as_representative(self) -> Self:
        """Subsample grouped or weighted rows, to get independent and representative ones."""
        if self.sampling.is_simple or not len(self):
            return self
        kept = self[self.sampling.representative_sample(len(self))]
        weight = np.ones(len(kept), np.float32) if self.is_sampled else kept.weight
        return replace(kept, weight=weight, is_sampled=False, group=None)

    @classmethod
    def join(cls, batches: Iterable[Self]) -> Self:
        """Join one or more batches."""
        return join(list(batches))


@dataclass(frozen=True, kw_only=True)
class Outcomes(Scored):
    """`Scored`, with each row's prediction set, decisions and results under the promises."""

    gap: Array
    energy: Array
    cluster: Array
    size: Array
    covered: Array
    """Whether the set holds the label, or the share of a multi-label row's that it holds."""
    accept: Array
    """For a multi-label row, whether no label goes to review."""
    unfamiliar: Array
    action: Array | None = None
    """The class's position, or K for review, or more for an action that the costs add."""
    cost: Array | None = None
    """What that action cost, if the bundle has costs."""
    drift: Array | None = None
    """The drift scores against the fit's regime, (n, views), if they were asked for."""
    assigned: Array | None = None
    """The labels that a multi-label row is assigned, as packed bits."""
    tallies: dict[tuple[object, ...], Tally] = field(default_factory=dict)
    """Each row's result under each promise, by the promise's key."""
    scopes: dict[str, Array] = field(default_factory=dict)
    """A hash of each row's class, cluster or segment value, where a promise is made in each."""
    segments: dict[str, Array] = field(default_factory=dict)
    """A hash of each row's value in every named segment, if `by_segment` added them."""

    def by_segment(self, rows: Rows) -> Self:
        """The same outcomes, with the segments of their rows."""
        hashes = {name: hash_text(group_keys(values)) for name, values in rows.segments.items()}
        return replace(self, segments=hashes)

    def as_reference(self) -> dict[str, Array]:
        """The columns that a bundle stores by name, for the monitor to compare new rows with."""
        sample = self.as_representative()
        stored = (item for item in fields(self) if item.default is item.default_factory is MISSING)
        segments = {_SEGMENT + name: values for name, values in sample.segments.items()}
        optional = (
            name for name in ("action", "drift", "assigned") if getattr(self, name) is not None
        )
        names = *(item.name for item in stored), *optional
        return {name: getattr(sample, name) for name in names} | segments

    def tally(self, promise: Promise) -> Tally:
        """Each row's result under a promise, whether or not the row is in its scope."""
        return promise.own_part(self.tallies[promise.key])

    def automated(self, bundle: Bundle) -> Array:
        """Which of a bundle's rows need no person."""
        return self.accept if self.action is None else self.action != len(bundle.classes)

    def audits(self, promises: Iterable[Promise]) -> list[PromiseTest]:
        """Test some of the bundle's promises, each on the rows in its scope."""
        promises = [promise for promise in promises if promise.key in self.tallies]
        families, tests = Counter(promise.family for promise in promises), []
        labelled, everyone = self.label != NO_LABEL, np.ones(len(self), bool)
        for promise in promises:
            inside, scope = labelled if promise.needs_labels else everyone, promise.scope
            if (
                scope.per and not promise.is_per_label
            ):  # rows without that column are in none of its scopes
                inside = inside & (
                    self.scopes.get(scope.per) == hash_text(np.array([scope.name]))[0]
                )
            scopes = families[promise.family]
            tests.append(
                PromiseTest.of(promise, self.tally(promise), inside, scopes, self.sampling)
            )
        return tests


def reference_of(bundle: Bundle) -> Outcomes:
    """The bundle's outcomes on the rows that set its thresholds."""
    if not bundle.reference:
        raise InputError("This bundle has no reference rows. Make one with calibrant.fit.")
    columns: dict[str, Any] = dict(bundle.reference)
    named = [key for key in columns if key.startswith(_SEGMENT)]
    segments = {key.removeprefix(_SEGMENT): columns.pop(key) for key in named}
    return Outcomes(**columns, segments=segments)


def score(logits: Array, probabilities: Array, rows: Rows) -> Scored:
    """Score some logits, and their probabilities, against the rows' labels."""
    if rows.indicators is not None:
        return _score_labels(logits, probabilities, rows)
    predicted = predicted_labels(probabilities, rows.schema)
    event = np.ones_like(predicted) if probabilities.shape[1] == 2 else predicted
    count = probabilities.shape[1]
    is_own, own = rows.labels < count, np.where(rows.labels < count, rows.labels, 0)
    # The squared error of a class that has no column lacks the term in its probability.
    brier = squared_errors(probabilities, own) + 2 * probabilities[:, 0] * ~is_own
    return Scored(
        label=np.minimum(rows.labels, count).astype(np.int32),
        predicted=predicted.astype(np.int32),
        confidence=at_labels(probabilities, predicted),
        forecast=at_labels(probabilities, event),
        happened=rows.labels == event,
        nll=np.where(is_own, log_losses(probabilities, own), _LOSS_OF_OTHER_CLASS),
        brier=brier,
        odds=class_log_odds(logits, event).astype(np.float32),
        **_design(rows),
    )


def _score_labels(logits: Array, probabilities: Array, rows: Rows) -> Scored:
    truth, predicted = rows.truth, logits.argmax(axis=1)
    is_known = truth != NO_LABEL
    event = np.where(is_known | (rows.labels == NO_LABEL)[:, None], logits, -np.inf).argmax(axis=1)
    happened = at_labels(truth, event) == 1
    return Scored(
        label=np.where(happened, predicted, rows.labels).astype(np.int32),
        predicted=predicted.astype(np.int32),
        confidence=at_labels(probabilities, predicted),
        forecast=at_labels(probabilities, event),
        happened=happened,
        nll=label_losses(logits, truth),
        brier=np.square(probabilities - truth).sum(axis=1, where=is_known),
        odds=at_labels(logits, event).astype(np.float32),
        stratum=rows.strata,
        **_design(rows),
    )


def _design(rows: Rows) -> dict[str, Any]:
    return {
        "weight": np.ones(len(rows), np.float32) if rows.weights is None else rows.weights,
        "group": None if rows.groups is None else hash_text(rows.groups),
        "is_sampled": rows.weights is not None and rows.schema.weight_kind == "sampling",
    }


def score_raw(rows: Rows) -> Scored:
    """Score the model's own probabilities."""
    return score(rows.logits, rows.probabilities, rows)


def calibrate_rows(bundle: Bundle, rows: Rows) -> Calibrated:
    """Apply a bundle's calibrator, passing it the rows' features and segments."""
    return bundle.calibrate(rows.logits, rows.features, rows.segments, rows.extra)


def observe(
    bundle: Bundle,
    rows: Rows,
    calibrated: Calibrated | None = None,
    with_drift: bool = False,
    is_capped: bool = False,
) -> Outcomes:
    """Apply a bundle to rows, and record the outcomes. Pass `calibrated` if it is computed.

    If it `is_capped`, the rows share any review capacity, as they would in `predict`. The
    capacity's own tally still counts those that qualify, which shows when it binds.
    """
    calibrated = uncapped = calibrated or calibrate_rows(bundle, rows)
    if is_capped:
        calibrated = bundle.within_capacity(uncapped, ReviewBudget(), rows.weights)
    prediction, cluster = bundle.decide(calibrated, ids=rows.ids), np.full(len(rows), NO_CLUSTER)
    if bundle.clustering is not None and rows.features is not None:
        cluster = bundle.clustering.predict(rows.features)
    scored = score(calibrated.logits, prediction.probabilities, rows)
    drift = None
    if with_drift and bundle.baseline:
        drift = drift_scores(bundle, calibrated, rows.features)[:, 0]
    pers = {promise.scope.per for promise in bundle.promises}
    scopes = {per: hash_text(names) for per, names in calibrated.groups.items() if per in pers}
    if PER_CLASS in pers:
        scopes[PER_CLASS] = np.append(hash_text(np.array(bundle.classes)), np.uint64(0))[
            scored.label
        ]
    tallies = _tallies(bundle, calibrated, prediction, rows.truth)
    if calibrated is not uncapped:
        tallies |= {
            promise.key: promise.tally(decided, uncapped, rows.labels)
            for promise, decided in bundle.decisions(uncapped)
            if not promise.needs_labels
        }
    return Outcomes(
        **vars(scored),
        gap=logit_gap(rows.logits).astype(np.float32),
        energy=free_energy(rows.logits).astype(np.float32),
        cluster=cluster.astype(np.int32),
        size=prediction.sets.sum(axis=1, dtype=np.int32),
        drift=drift,
        tallies=tallies,
        scopes=scopes,
        **_decisions(bundle, prediction, rows, calibrated.logits),
    )


def _decisions(
    bundle: Bundle, prediction: Prediction | MultilabelPrediction, rows: Rows, logits: Array
) -> dict[str, Any]:
    if isinstance(prediction, MultilabelPrediction):
        return {
            "covered": 1 - missed_shares(prediction.sets, imputed(rows.truth, logits)),
            "assigned": np.packbits(prediction.label, axis=1),
            "accept": ~prediction.review.any(axis=1),
            "unfamiliar": np.zeros(len(rows), bool),
        }
    action, rule = action_numbers(bundle, prediction), bundle.actions
    labels = np.minimum(rows.labels, len(bundle.classes))
    return {
        "covered": at_own_labels(prediction.sets, rows.labels, False),
        "accept": prediction.accept,
        "unfamiliar": prediction.unfamiliar,
        "action": action,
        "cost": rule.cost_of(labels, action, rows.extra) if rule and rule.costs else None,
    }


def label_rates(bundle: Bundle, rows: Rows) -> LabelRates:
    """Each label's mean calibrated probability on some multi-label rows, and its observed rate."""
    parts = (rows[block] for block in row_blocks(rows.logits.shape))
    blocks = ((calibrate_rows(bundle, part).probabilities, part.truth) for part in parts)
    return LabelRates.of(blocks, Sampling.of(rows))


def action_numbers(bundle: Bundle, prediction: Prediction) -> Array:
    """Each row's action as its position among the bundle's."""
    numbers = {name: place for place, name in enumerate(bundle.action_names)}
    return np.fromiter(map(numbers.get, prediction.action), np.int32, len(prediction.label))


def observe_in_parts(bundle: Bundle, rows: Rows, with_drift: bool = False) -> Outcomes:
    """`observe` in chunks, which bounds the memory that the probabilities take."""
    step = _MOST_CELLS // len(bundle.classes)
    parts = (rows[start : start + step] for start in range(0, max(len(rows), 1), step))
    return Outcomes.join(observe(bundle, part, with_drift=with_drift) for part in parts)


def _tallies(
    bundle: Bundle, rows: Calibrated, prediction: Prediction, labels: Array
) -> dict[tuple[object, ...], Tally]:
    tallies, outputs = {}, vars(prediction)
    for kind, rule in bundle.rules.items():
        distinct = {promise.key: promise for promise in kind.made_by(rule, bundle.classes)}
        for place, promise in enumerate(distinct.values()):
            decided = None if place else outputs.get(kind.output)
            decided = kind.decide(rule, rows, promise.limit) if decided is None else decided
            tallies[promise.key] = promise.tally(decided, rows, labels)
    return tallies


def join(records: list[Any]) -> Any:
    """Join records of columns, keeping those that all of them have."""
    return _each_column(np.concatenate, records)


def _each_column(make: Callable[[list[Array]], Array], records: list[Any]) -> Any:
    """Combine records into one, by applying `make` to each column, at any depth of nesting."""
    first = records[0]
    if any(record is None for record in records):
        return None
    if isinstance(first, np.ndarray):
        return make(records)
    if isinstance(first, dict):
        shared = (key for key in first if all(key in record for record in records))
        return {key: _each_column(make, [record[key] for record in records]) for key in shared}
    if isinstance(first, bool):
        return any(records)
    names = (item.name for item in fields(first))
    return type(first)(**{n: _each_column(make, [getattr(r, n) for r in records]) for n in names})
