"""Everything that was fitted for one model, applied in one call."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.arrays import as_features, as_logits
from ..calibrators import Calibrator
from ..clustering import Clustering
from ..conformal import SetPredictor
from ..decisions import Escalation, Novelty
from ..core.errors import InputError
from ..core.numerics import Array, at_labels, softmax
from ..core.rows import Schema

BY_CLUSTER = "cluster"


@dataclass(frozen=True)
class Prediction:
    """A bundle's answer for n rows."""

    classes: tuple[str, ...]
    probabilities: Array
    """Calibrated, (n, K), in the order of `classes`."""
    label: Array
    """The predicted class's column number."""
    confidence: Array
    """The predicted class's probability."""
    sets: Array
    """Which classes are in the prediction set, (n, K)."""
    accept: Array
    """Whether the confidence is high enough to act on without a person."""
    unfamiliar: Array
    """Whether the row is unlike those that the bundle was fitted on."""

    @property
    def label_names(self) -> list[str]:
        """The predicted classes by name."""
        return [self.classes[label] for label in self.label]

    @property
    def set_names(self) -> list[list[str]]:
        """Each prediction set by name, the most probable class first."""
        rows, columns = np.nonzero(self.sets)
        order = np.lexsort((-self.probabilities[rows, columns], rows))
        names = np.array(self.classes, dtype=object)[columns[order]].tolist()
        bounds = np.searchsorted(rows, np.arange(len(self.sets) + 1)).tolist()
        return [names[bounds[row] : bounds[row + 1]] for row in range(len(self.sets))]


@dataclass(frozen=True, eq=False, kw_only=True)
class Bundle:
    """Turns a model's logits into probabilities, prediction sets and decisions."""

    schema: Schema
    calibrator: Calibrator
    sets: SetPredictor
    escalation: Escalation
    novelty: Novelty
    clustering: Clustering | None = None
    sets_per: str | None = None
    """With coverage per group: "cluster", or the name of the segment column."""
    class_prior: Array = field(repr=False)
    """The class mix of the fit rows."""
    prior_shift: Array | None = field(default=None, repr=False)
    """Added to the calibrated logits, to correct them for another class mix."""
    reference: dict[str, Array] = field(default_factory=dict, repr=False)
    """The outcomes on the conformal rows, which the monitor compares new rows with."""
    notes: tuple[str, ...] = ()
    """What the fit warned of."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The class of each logit column."""
        return self.schema.classes

    @property
    def needs_features(self) -> bool:
        """Whether `predict` needs features."""
        return self.calibrator.needs_features or self.sets_per == BY_CLUSTER

    @property
    def segment(self) -> str | None:
        """The segment column that `predict` needs, if any."""
        return None if self.sets_per == BY_CLUSTER else self.sets_per

    def calibrated_logits(self, logits: Any, features: Any = None) -> Array:
        """The logits whose softmax is the calibrated probabilities."""
        calibrated = self.calibrator.predict_logits(logits, features)
        return calibrated if self.prior_shift is None else calibrated + self.prior_shift

    def groups(self, features: Any, segment: Any) -> Any:
        """Each row's group, when coverage is per group."""
        if self.sets_per == BY_CLUSTER and self.clustering is not None:
            return self.clustering.predict(features)
        if self.segment and segment is None:
            raise InputError(f"This bundle's sets are per {self.segment!r}: give each row's value.")
        return segment if self.segment else None

    def predict(
        self, logits: Any, features: Any = None, segment: Any = None, alpha: float | None = None
    ) -> Prediction:
        """Apply the bundle to the model's raw logits, (n, K).

        `alpha` picks among those that were fitted; the default is the first.
        """
        # Thresholds were set on float32 rows, and whole blocks of tied rows may sit exactly on one.
        raw = as_logits(logits, len(self.classes)).astype(np.float32, copy=False)
        if self.needs_features and features is not None:
            features = as_features(features, len(raw)).astype(np.float32, copy=False)
        elif self.needs_features:
            raise InputError(
                "This bundle needs each row's features as well as its logits. Pass them, or "
                "build one that needs logits only: set select.logits_only (--logits-only), and "
                "do not ask for coverage per cluster."
            )
        calibrated = self.calibrated_logits(raw, features)
        probabilities = softmax(calibrated)
        label = predicted_labels(probabilities, self.schema)
        confidence = at_labels(probabilities, label)
        return Prediction(
            classes=self.classes,
            probabilities=probabilities,
            label=label,
            confidence=confidence,
            sets=self.sets.predict_set(calibrated, alpha, self.groups(features, segment), raw),
            accept=self.escalation.clears(confidence),
            unfamiliar=self.novelty.unfamiliar(raw),
        )


def predicted_labels(probabilities: Array, schema: Schema) -> Array:
    """The most probable class. A bare confidence always claims "right", however low it is."""
    if schema.scores == "confidence":
        return np.ones(len(probabilities), np.int64)
    return probabilities.argmax(axis=1)
