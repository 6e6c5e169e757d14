"""What happened on each row, in a few numbers. Evaluation, the gate and the monitor read these.

Nothing here has a column per class, so the outcomes of a file fit in memory when it does not.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..bundle.bundle import Bundle, Prediction, predicted_labels
from ..metrics.probabilities import log_losses, squared_errors
from ..core.numerics import Array, at_labels, free_energy, logit_gap, softmax
from ..core.rows import NO_LABEL, Rows

NO_CLUSTER = -1


@dataclass(frozen=True)
class Scored:
    """How one set of probabilities did. Where there is no label, the losses mean nothing."""

    label: Array
    weight: Array
    predicted: Array
    confidence: Array
    forecast: Array
    """The probability of class 1 when there are two classes, and otherwise the confidence."""
    happened: Array
    """Whether what was forecast came true."""
    nll: Array
    brier: Array

    @property
    def correct(self) -> Array:
        """Whether the predicted class is the label."""
        return self.predicted == self.label

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, rows: slice | Array) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    def labelled(self) -> Self:
        """The rows that have a label."""
        known = self.label != NO_LABEL
        return self if known.all() else self[known]

    def mean(self, values: Array) -> float:
        """The weighted mean of one value per row."""
        return float(np.average(values, weights=self.weight))

    @classmethod
    def join(cls, batches: Iterable[Self]) -> Self:
        """Join one or more batches."""
        parts = [vars(batch) for batch in batches]
        return cls(**{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


@dataclass(frozen=True)
class Outcomes(Scored):
    """How a whole bundle did. Bundles store these fields by name, as their reference."""

    gap: Array
    energy: Array
    cluster: Array
    size: Array
    covered: Array
    accept: Array
    unfamiliar: Array


def score(probabilities: Array, rows: Rows) -> Scored:
    """Set some probabilities against the rows' labels."""
    predicted = predicted_labels(probabilities, rows.schema)
    event = np.ones_like(predicted) if probabilities.shape[1] == 2 else predicted
    return Scored(
        label=rows.labels.astype(np.int32),
        weight=np.ones(len(rows), np.float32) if rows.weights is None else rows.weights,
        predicted=predicted.astype(np.int32),
        confidence=at_labels(probabilities, predicted),
        forecast=at_labels(probabilities, event),
        happened=rows.labels == event,
        nll=log_losses(probabilities, rows.labels),
        brier=squared_errors(probabilities, rows.labels),
    )


def score_raw(rows: Rows) -> Scored:
    """Score the model's own probabilities."""
    return score(softmax(rows.logits), rows)


def predict_rows(bundle: Bundle, rows: Rows, alpha: float | None = None) -> Prediction:
    """Apply a bundle to rows, handing it whichever of their columns it needs."""
    return bundle.predict(
        rows.logits, rows.features, rows.segments.get(bundle.segment or ""), alpha
    )


def observe(bundle: Bundle, rows: Rows, prediction: Prediction | None = None) -> Outcomes:
    """Apply a bundle to rows, unless its prediction is given, and note how it did."""
    prediction = prediction or predict_rows(bundle, rows)
    cluster = np.full(len(rows), NO_CLUSTER)
    if bundle.clustering is not None and rows.features is not None:
        cluster = bundle.clustering.predict(rows.features)
    return Outcomes(
        **vars(score(prediction.probabilities, rows)),
        gap=logit_gap(rows.logits).astype(np.float32),
        energy=free_energy(rows.logits).astype(np.float32),
        cluster=cluster.astype(np.int16),
        size=prediction.sets.sum(axis=1, dtype=np.int32),
        covered=at_labels(prediction.sets, rows.labels),
        accept=prediction.accept,
        unfamiliar=prediction.unfamiliar,
    )
