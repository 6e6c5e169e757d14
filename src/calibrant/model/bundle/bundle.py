"""Everything that was fitted for one model, applied in one call.

A prediction passes the model's logits through the bundle's `transforms` in order, and then applies
each of its `rules` to the result. ONNX export walks the same transforms.
"""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import is_
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, cast

import numpy as np

from ...core.errors import InputError, warn
from ...core.estimator import Estimator
from ...core.namespace import namespace_of
from ...core.numerics import Array, at_labels, softmax
from ...core.rows import Schema
from ..audit_sample import AuditShare
from ..baseline import UNLIKE, Baseline, Views
from ..calibrators.base import Calibrator
from ..calibrators.boosted import Subgroups
from ..calibrators.segments import SegmentCorrection
from ..clustering import Clustering
from ..conformal.predictor import SetPredictor
from ..promises import PROMISES
from ..promises.accepted_error import AcceptedError, Escalation
from ..promises.action_promises import queue_of
from ..promises.actions import Actions, action_names
from ..promises.base import PER_CLASS, PER_CLUSTER, Promise
from ..promises.capacity import ReviewBudget
from ..promises.cascade import Cascade
from ..promises.costs import REVIEW, columns_in
from ..promises.evidence import Calibrated
from ..promises.false_alarms import Novelty
from .common_scores import snapped
from .contract import Contract
from .evaluation import EvaluationRecord
from .online_state import OnlineState
from .prediction import Prediction
from .saving import load, register_stored, save

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ALL = slice(None)
_SPOT_CHECK = 100, 500  # the fewest rows that `predict` checks for drift, and about the most


class Covariates(NamedTuple):
    """What a transform may use beside the logits, as arrays of the same namespace."""

    features: Array | None
    segments: Mapping[str, Array]
    """For each segment that corrects, every row's position among its fitted values."""


Transform = Callable[[Array, Covariates], Array]
"""One step from a model's logits towards calibrated ones, in any array namespace."""


class Display(Protocol):
    """Describes, draws and exports a bundle. A higher layer implements it, in `api/results.py`."""

    def summary(self, bundle: "Bundle") -> str: ...

    def reliability(self, bundle: "Bundle", path: str | os.PathLike[str] | None) -> "Figure": ...

    def report(self, bundle: "Bundle", path: Path) -> Path: ...

    def onnx(self, bundle: "Bundle", path: Path) -> None: ...


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Bundle:
    """Turns a model's scores into probabilities, prediction sets and decisions.

    `calibrant.fit` makes one and `calibrant.load` reads one. Printing it gives a summary.

    Args:
        schema: What it was fitted on, and how that was read.
        calibrator: Maps the model's logits to calibrated ones.
        sets: The conformal predictor, behind the promise (guarantee) of coverage.
        escalation: The rule behind the promise on accepted errors (selective classification).
        novelty: The rule behind the promise on false alarms.
        other_rules: The rules behind any further promises, by name.
        clustering: The clusters of the features, if there were any.
        sets_per: Another name for `per`, where that is a cluster or a segment.
        class_prior: The class priors of the fit rows.
        prior_shift: Added to the calibrated logits, to correct them for label shift.
        reference: The outcomes on the conformal rows, which the monitor compares new rows with.
        notes: What the fit warned of.
        evaluation: Its figures on test rows, if it was fitted and tested in one step.
        settings: The settings of that step, for its report.
        audit_share: The rule behind `audit`, if it was given an `audit_rate`.
        expected_rates: Each promise's failure rate as its probabilities forecast it, on the
            conformal rows.
        steering: The state of online recalibration, if labels have corrected it since the fit.
        common_scores: The few rows of logits that the model gives, if it gives few, as a tree does.
        subgroups: The groups that a global calibrator would leave miscalibrated, for the report.
        baseline: What its usual rows look like, for the guard, the monitor and estimates. Bundles
            of earlier releases have none.

    Example:
        >>> import calibrant
        >>> bundle = calibrant.fit(*calibrant.example_scores(), classes=["cat", "dog", "fox"])
        >>> bundle.classes
        ('cat', 'dog', 'fox')
        >>> print(bundle.promises[0])
        Sets hold the true label in at least 90% of rows.
    """

    # A slot keeps the cache out of `vars(bundle)`, which holds just the constructor's arguments.
    __slots__ = ("__dict__", "__weakref__", "_cached_contract")
    _display: ClassVar[Display]
    kinds: ClassVar[tuple[type[Promise], ...]] = ()
    """The kinds of promise that a subclass makes, in place of `PROMISES`."""

    schema: Schema
    calibrator: Calibrator
    sets: SetPredictor
    escalation: Escalation
    novelty: Novelty
    other_rules: dict[str, Estimator] = field(default_factory=dict)
    clustering: Clustering | None = None
    sets_per: str | None = None
    class_prior: Array
    prior_shift: Array | None = None
    reference: dict[str, Array] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    evaluation: EvaluationRecord | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    audit_share: AuditShare | None = None
    expected_rates: dict[str, float] = field(default_factory=dict)
    steering: OnlineState | None = None
    common_scores: Array | None = None
    subgroups: Subgroups | None = None
    baseline: Baseline | None = field(default=None, metadata={"omit_none": True})

    def __post_init__(self) -> None:
        if self.sets_per and self.sets.by == "group" and self.sets.per != self.sets_per:
            renamed = copy.copy(self.sets)
            vars(renamed)["group_name"] = self.sets_per  # only the name changes, so no refit
            object.__setattr__(self, "sets", renamed)
        object.__setattr__(self, "sets_per", self.sets.per if self.sets.by == "group" else None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    @classmethod
    def of_rules(cls, rules: dict[str, Any], **parts: Any) -> Self:
        """Make a bundle from its promises' rules, by their names, and its other parts."""
        return cls(**cls._as_fields(rules), **parts)

    def with_rules(self, rules: dict[str, Any], **parts: Any) -> Self:
        """A copy with these rules, by their names, and any other parts. Its other rules stay."""
        return replace(self, **self._as_fields(self.other_rules | rules), **parts)

    @classmethod
    def _as_fields(cls, rules: dict[str, Any]) -> dict[str, Any]:
        """Some rules have a field of their own, and the rest go in `other_rules`."""
        own = {name: rule for name, rule in rules.items() if name in cls.__dataclass_fields__}
        return own | {"other_rules": {name: rules[name] for name in rules if name not in own}}

    def as_fitted(self) -> Self:
        """The bundle before any online recalibration."""
        if self.steering is None:
            return self
        return self.with_rules(self.steering.fitted_rules, steering=None)

    def of_model(self, name: str | None) -> Self:
        """A copy that is for the base model with this name, if any."""
        return replace(self, schema=self.schema.of_model(name))

    @property
    def classes(self) -> tuple[str, ...]:
        """The class of each logit column."""
        return self.schema.classes

    @property
    def model_version(self) -> str | None:
        """The name of the base model that it was fitted for, if the fit was given one."""
        return self.schema.model_version

    @property
    def positive(self) -> str | None:
        """Of two classes, the one that was named as positive, or else `1`, or else the rarer."""
        place = self.schema.positive(self.class_prior)
        return None if place is None else self.classes[place]

    @property
    def actions(self) -> Actions | None:
        """The rule behind `action`, if it was given costs, a recall, a precision or a capacity."""
        return cast(Actions | None, self.other_rules.get(Actions.name))

    @property
    def cascade(self) -> Cascade | None:
        """The rule behind `defer`, if it was given a fallback model and `max_total_error`."""
        return cast(Cascade | None, self.other_rules.get(Cascade.name))

    @property
    def action_names(self) -> tuple[str, ...]:
        """Each action that a row can get: the classes, `review`, and any that the costs add."""
        return *self.classes, REVIEW, *(self.actions.own_actions if self.actions else ())

    @property
    def review_capacity(self) -> float | None:
        """The largest share of rows that it sends to review, if it was given one."""
        return self.actions.review_capacity if self.actions else None

    @property
    def is_guarded(self) -> bool:
        """Whether it was fitted with `guard`, so that the service and the commands run one."""
        return bool(self.baseline and self.baseline.guard)

    @property
    def per(self) -> str | None:
        """`class`, `cluster` or a segment's name, if coverage is promised in each."""
        return self.sets.per

    @property
    def needs_features(self) -> bool:
        """Whether `predict` needs features."""
        return self.calibrator.needs_features or self.per == PER_CLUSTER

    @property
    def segment(self) -> str | None:
        """The segment column that `predict` needs, if any."""
        return None if self.per in (PER_CLASS, PER_CLUSTER) else self.per

    @property
    def correction(self) -> SegmentCorrection | None:
        """How named segments correct the calibrator's probabilities, if any needed it."""
        return getattr(self.calibrator, "correction_", None)

    @property
    def method(self) -> str:
        """The calibrator, in a few words."""
        by = f", corrected by {' and '.join(self.correction.columns)}" if self.correction else ""
        return str(getattr(self.calibrator, "chosen", self.calibrator.name)) + by

    @property
    def contract(self) -> Contract:
        """What it must be given."""
        # A part may be refitted in place, so the cache holds only while its key is the same.
        clustering, correction = self.clustering, self.correction
        uses_energy = getattr(self.novelty, "has_energy_", False)
        count, profile = (
            (clustering.n_features_, clustering.profile) if clustering else (None, None)
        )
        key = self.sets.per, self.calibrator.needs_features, uses_energy, count, correction, profile
        cached = getattr(self, "_cached_contract", None)
        if cached is None or not all(map(is_, key, cached[0])):
            contract = Contract(
                self.schema,
                uses_energy=uses_energy,
                needs_features=self.needs_features,
                feature_count=count,
                segment=self.segment,
                correction=correction,
                profile=profile,
                cost_columns=tuple(columns_in(self.actions.costs if self.actions else None)),
            )
            object.__setattr__(self, "_cached_contract", cached := (key, contract))
        return cached[1]

    @property
    def transforms(self) -> list[Transform]:
        """The steps from the model's logits to calibrated ones, in order, the calibrator first."""
        steps: list[Transform] = [lambda z, given: self.calibrator.transform(z, given.features)]
        if correction := self.correction:
            steps.append(lambda z, given: correction.apply(z, given.segments))
        if (shift := self.prior_shift) is not None:
            steps.append(lambda z, _: z + namespace_of(z).asarray(shift))
        if online := self.steering:
            steps.append(lambda z, _: online.apply(z))
        return steps

    @property
    def rules(self) -> dict[type[Promise], Any]:
        """The rule behind each kind of promise that it makes."""
        named = vars(self) | self.other_rules
        kinds = self.kinds or PROMISES
        return {kind: named[kind.rule_name] for kind in kinds if kind.rule_name in named}

    @property
    def promises(self) -> list[Promise]:
        """All that it guarantees, in every scope."""
        return [
            one for kind, rule in self.rules.items() for one in kind.made_by(rule, self.classes)
        ]

    def predict(
        self,
        logits: Any = None,
        features: Any = None,
        segment: Any = None,
        alpha: float | None = None,
        *,
        probabilities: Any = None,
        logprobs: Any = None,
        votes: Any = None,
        segments: Any = None,
        ids: Any = None,
        model_version: str | None = None,
        extra: Any = None,
    ) -> Prediction:
        """Apply the bundle to a model's scores. Give them once, under the name of their kind.

        Each row's answer depends on that row alone, unless the rows exceed a `review_capacity`.
        To stop accepting under drift, or to hold that capacity over many calls, use a `Guard`.

        Args:
            logits: Raw logits or log-probabilities, (n, K), in the order of `classes`. A DataFrame
                is matched by column name, and may hold the features and the segment too. An
                ensemble's scores, of any kind, have the shape (n, members, K).
            features: Shape (n, D), or a table with the fit's columns, if `needs_features`.
            segment: Each row's value of the bundle's `segment`, or of its fit's only one.
            alpha: One of those that were fitted; the default is the first.
            probabilities: Shape (n, K), or (n,) for the positive class of two.
            logprobs: Log-probabilities, in either of those shapes. NaN or -inf is a class outside
                the top k. Each row may also be an API's `top_logprobs`, or its whole answer.
            votes: Counts from repeated samples, (n, K), or each row's list of answers.
            segments: In place of `segment`, a table or mapping that holds them, as `fit` takes.
            ids: Each row's id, which decides its `audit`. The default is a table's own id column.
            model_version: The base model that made the scores. Another's than the bundle's are
                refused. The default is a table's own `model_version` column.
            extra: The columns that its costs name, as in `{"amount": ...}`, if no table has them.

        Example:
            >>> import calibrant
            >>> bundle = calibrant.fit(*calibrant.example_scores())
            >>> bundle.predict([[0.0, 9.0, 0.0]]).label_names
            ['1']
        """
        contract = self.contract
        scores, kind = contract.one_kind(logits, probabilities, logprobs, votes)
        contract.check_model(contract.declared_model(model_version, scores))
        raw = contract.logits(scores, kind)
        needed = contract.needs_features
        features = contract.features(features, scores, len(raw), kind) if needed else None
        segments = contract.segments(segments if segment is None else segment, scores, len(raw))
        rows = self._calibrate(raw, features, segments, contract)
        if self.other_rules:
            rows.extra = contract.amounts(extra, scores, len(raw))
            rows = self.within_capacity(rows, ReviewBudget())
        ids = contract.ids(ids, scores, len(raw)) if self.audit_share else None
        if len(raw) >= _SPOT_CHECK[0] and self.baseline and self.baseline.guard:
            some = self.views(rows, features, slice(0, None, len(raw) // _SPOT_CHECK[1] + 1))
            if self.baseline.have_drifted(self.baseline.scores(some)):
                warn(f"These rows are {UNLIKE}. To hold them back, use calibrant.Guard(bundle).")
        return self.decide(rows, alpha, ids)

    def calibrate(
        self,
        raw: Array,
        features: Array | None,
        segments: Any,
        extra: Mapping[str, Array] | None = None,
    ) -> Calibrated:
        """The first half of `predict`, for rows that have met the contract."""
        rows = self._calibrate(raw, features, segments, self.contract)
        rows.extra = extra or {}
        return rows

    def within_capacity(
        self, rows: Calibrated, budget: ReviewBudget, weights: Array | None = None
    ) -> Calibrated:
        """The same rows, with any that a budget cannot afford to review marked as denied."""
        if not (self.actions and (capacity := self.review_capacity)):
            return rows
        denied = budget.deny(capacity, queue_of(self.actions, rows), weights)
        return replace(rows, is_denied=denied) if denied.any() else rows

    def _calibrate(
        self, raw: Array, features: Array | None, segments: Any, contract: Contract
    ) -> Calibrated:
        # Thresholds were set on float32 rows, and whole blocks of tied rows may sit exactly on one.
        raw = np.ascontiguousarray(raw, np.float32)
        if self.common_scores is not None:
            raw = snapped(raw, self.common_scores)
        if features is not None:
            features = features.astype(np.float32, copy=False)
        if contract.needs_features:
            first = self.calibrator.predict_logits(raw, features)
        else:  # the logits have been checked, and doing so again would slow one row
            self.calibrator.check_fitted()
            first = self.calibrator.transform(raw, None)
        logits = self._corrected(first, features, segments)
        probabilities = softmax(logits)
        predicted = predicted_labels(probabilities, self.schema)
        groups = dict(segments)
        per = self.sets.per
        if per and (names := self.groups(features, segments.get(contract.segment))) is not None:
            groups[per] = self.sets.as_fitted(np.asarray(names).astype(np.str_))
        confidence = at_labels(probabilities, predicted)
        own = predicted_labels(raw, self.schema)
        blank = contract.blank_rows(raw)
        columns = raw, logits, probabilities, predicted, confidence, own
        return Calibrated(*columns, self.classes, groups, blank, None if first is logits else first)

    def views(self, rows: Calibrated, features: Array | None, which: slice = _ALL) -> Views:
        """Calibrated rows as the baseline sees them, with their features if those are given."""
        if features is not None:
            features = self.clustering.reduce(features[which]) if self.clustering else None
        first = rows.uncorrected
        own = rows.probabilities[which] if first is None else softmax(first[which])
        return Views.of(rows.raw[which], self.novelty.has_energy_, features, own)

    def decide(
        self, rows: Calibrated, alpha: float | None = None, ids: Array | None = None
    ) -> Prediction:
        """The second half of `predict`: apply every promise's rule."""
        decided = dict[str, Array]()
        for kind, rule in self.rules.items():
            decided |= kind.outputs(rule, rows, alpha if rule is self.sets else None)
        if "defer" in decided:
            decided["action"] = action_names(self.classes)[
                np.where(decided["defer"], -1, rows.predicted)
            ]
        if share := self.audit_share:
            count = len(rows.predicted)
            decided["audit"] = share.marks_by_chance(count) if ids is None else share.marks(ids)
        return self._answer(rows, decided)

    def _answer(self, rows: Calibrated, decided: dict[str, Array]) -> Prediction:
        return Prediction.of(self.classes, rows, decided)

    def decisions(self, rows: Calibrated) -> Iterator[tuple[Promise, Array]]:
        """Each promise, with what its rule decides at its limit."""
        for kind, rule in self.rules.items():
            by_limit: dict[float, Array] = {}
            for promise in kind.made_by(rule, self.classes):
                if promise.limit not in by_limit:
                    by_limit[promise.limit] = kind.decide(rule, rows, promise.limit)
                yield promise, by_limit[promise.limit]

    def calibrated_logits(
        self, logits: Any, features: Any = None, segments: Mapping[str, Array] | None = None
    ) -> Array:
        """The logits whose softmax is the calibrated probabilities."""
        return self._corrected(self.calibrator.predict_logits(logits, features), features, segments)

    def _corrected(self, logits: Array, features: Any, segments: Any) -> Array:
        """Apply the transforms that follow the calibrator."""
        if corrections := self.transforms[1:]:
            places = self.correction.places(segments or {}) if self.correction else {}
            for transform in corrections:
                logits = transform(logits, Covariates(features, places))
        return logits

    def groups(self, features: Any, segment: Any) -> Any:
        """Each row's group, when coverage is per cluster or per segment."""
        if self.per == PER_CLUSTER and self.clustering is not None:
            return self.clustering.predict(features)
        if self.segment and segment is None:
            raise InputError(f"This bundle's sets are per {self.segment!r}: give each row's value.")
        return segment if self.segment else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save it in a folder, for `calibrant.load`.

        Args:
            path: The folder, which is made if need be.
        """
        save(self, path)

    def plot_reliability(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw its reliability diagram: observed rates against forecast probabilities.

        A bundle that carries no test figures is drawn on the rows that set its thresholds.

        Args:
            path: Where to save the figure too, such as `plot.png` or `plot.svg`.
        """
        return self._display.reliability(self, path)

    def write_report(self, path: str | os.PathLike[str] = "report.html") -> Path:
        """Write its report, as one HTML file. For new rows, see `calibrant.evaluate`.

        Args:
            path: The file to write.
        """
        return self._display.report(self, Path(path))

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write it as an ONNX model, as `calibrant export` does.

        Args:
            path: The file to write.
        """
        self._display.onnx(self, Path(path))

    def __repr__(self) -> str:
        return self._display.summary(self)


register_stored("bundle", Bundle)


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Load a folder that has to hold a whole bundle."""
    loaded = load(path)
    if not isinstance(loaded, Bundle):
        raise InputError(
            f"{path} holds a {loaded.name}, not a bundle. Make one with calibrant fit."
        )
    return loaded


def predicted_labels(probabilities: Array, schema: Schema) -> Array:
    """The most probable class. A bare confidence always claims "right", however low it is."""
    if schema.scores == "confidence":
        return np.ones(len(probabilities), np.int64)
    return probabilities.argmax(axis=1)


def has_default_limit(bundle: Bundle) -> bool:
    """Whether `max_error` has its default value."""
    return bool(bundle.escalation) and bundle.escalation.max_error == Escalation.max_error


def is_incidental(bundle: Bundle, kind: type[Promise]) -> bool:
    """Whether a bundle makes this kind of promise only by default, and acts by another rule."""
    has_own_rule = bool(bundle.actions or bundle.cascade)
    return issubclass(kind, AcceptedError) and has_own_rule and has_default_limit(bundle)


def out_of_reach(bundle: Bundle) -> list[Promise]:
    """The promises that a bundle keeps only trivially, as by accepting no row."""
    return [
        promise
        for kind, rule in bundle.rules.items()
        for promise in kind.made_by(rule, bundle.classes)
        if promise.is_out_of_reach(rule)
    ]
