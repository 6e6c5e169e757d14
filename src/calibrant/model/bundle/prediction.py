"""What a bundle predicts for some rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

from ...core.inputs.in_memory import mark_calibrated
from ...core.names import NameArray
from ...core.numerics import Array
from ..promises.costs import REVIEW
from ..promises.evidence import Calibrated


@dataclass(frozen=True)
class Prediction:
    """A bundle's answer for n rows.

    Under a review capacity, or with a cost for each row, it also has `priority`: what a review of
    the row is expected to save. In a cascade it has `defer`: whether the second model is to answer.

    Args:
        classes: The class of each column.
        probabilities: Calibrated, (n, K).
        label: The predicted class's column number.
        confidence: The predicted class's probability.
        sets: Which classes are in the prediction set, (n, K).
        accept: Whether the confidence is high enough to act on without a person.
        unfamiliar: Whether the row is unlike those that the bundle was fitted on.
        action: What to do with the row: a class's name, `review`, or an action that the costs add.
            Without costs or such targets, it is the predicted class where that is accepted, or in
            a cascade where it is not deferred.
        audit: Whether to have the row labelled, whatever was decided. See `audit_rate`.
        guarded: Whether the guard was tripped, so that it held the row back or would have. Only a
            `Guard`, the service and the commands set it.

    Example:
        >>> import calibrant
        >>> bundle = calibrant.fit(*calibrant.example_scores(), classes=["cat", "dog", "fox"])
        >>> answer = bundle.predict([[9.0, 0.0, 0.0]])
        >>> answer.label_names, answer.set_names
        (['cat'], [['cat']])
    """

    classes: tuple[str, ...]
    probabilities: Array
    label: Array
    confidence: Array
    sets: Array
    accept: Array
    unfamiliar: Array
    action: Array = None  # type: ignore[assignment]
    audit: Array = None  # type: ignore[assignment]
    guarded: Array = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        own = vars(self)  # which, unlike attributes, a frozen dataclass may set
        if self.audit is None:
            own["audit"] = np.zeros(len(self.label), bool)
        if self.guarded is None:
            own["guarded"] = np.zeros(len(self.label), bool)
        if self.action is None:
            chosen = np.where(self.accept, self.label, -1)
            own["action"] = _actions(tuple(self.classes)).take(chosen)
        own["action"] = np.asarray(self.action).view(NameArray)
        for name in ("probabilities", "confidence"):  # so that they are refused as raw scores
            if isinstance(own[name], np.ndarray):
                own[name] = mark_calibrated(own[name])

    @classmethod
    def of(cls, classes: tuple[str, ...], rows: Calibrated, decided: Mapping[str, Array]) -> Self:
        """The answer for some rows. Any further promise's decision is an attribute too."""
        own = {name: value for name, value in decided.items() if name in cls.__dataclass_fields__}
        answer = cls(classes, rows.probabilities, rows.predicted, rows.confidence, **own)
        if len(own) < len(decided):
            vars(answer).update({name: decided[name] for name in decided if name not in own})
        return answer

    @property
    def others(self) -> dict[str, Array]:
        """What any further promises decided, by name."""
        return {k: value for k, value in vars(self).items() if k not in self.__dataclass_fields__}

    def by_name(self) -> dict[str, Any]:
        """Every field, as a service answers: `label` and `sets` hold the classes' names."""
        named = {"classes": list(self.classes), "label": self.label_names, "sets": self.set_names}
        return vars(self) | named | {"action": self.action.tolist()}

    @property
    def label_names(self) -> list[str]:
        """The predicted classes by name."""
        return [self.classes[label] for label in self.label]

    @property
    def set_names(self) -> list[list[str]]:
        """Each prediction set by name, the most probable class first."""
        return _names(self, self.sets)

    def as_columns(self) -> dict[str, Any]:
        """The columns that `calibrant predict` writes, other than those of its input."""
        return {
            "predicted": np.array(self.classes, object)[self.label].tolist(),
            "confidence": self.confidence,
            "set": self.set_names,
            "accept": self.accept,
            "unfamiliar": self.unfamiliar,
            **_probability_columns(self),
            "action": self.action.tolist(),
            "audit": self.audit,
            "guarded": self.guarded,
            **self.others,
        }

    def to_frame(self) -> Any:
        """A pandas DataFrame of `as_columns`, with a row for each row."""
        return _as_frame(self.as_columns())


@dataclass(frozen=True)
class MultilabelPrediction:
    """A multi-label bundle's answer for n rows. Each matrix has a column for each label.

    Args:
        classes: The label of each column.
        probabilities: Calibrated, (n, K). A row's need not sum to 1.
        label: Which labels are assigned, (n, K): those that are more likely than not, or as
            `min_recall` and `min_precision` have it.
        sets: Which labels are in the prediction set, (n, K).
        review: Which labels a person must decide, (n, K), for `min_recall` to hold.
        audit: Whether to have the row labelled, whatever was decided. See `audit_rate`.

    Example:
        >>> import calibrant
        >>> logits = calibrant.example_scores()[0]
        >>> labels = logits + calibrant.example_scores(seed=1)[0] / 4 > 0
        >>> bundle = calibrant.fit(logits, labels, task="multilabel", classes=["a", "b", "c"])
        >>> bundle.predict([[20.0, -20.0, 10.0]]).label_names
        [['a', 'c']]
    """

    classes: tuple[str, ...]
    probabilities: Array
    label: Array
    sets: Array
    review: Array
    audit: Array

    def __post_init__(self) -> None:
        vars(self)["probabilities"] = mark_calibrated(self.probabilities)

    @property
    def label_names(self) -> list[list[str]]:
        """Each row's assigned labels by name, the most probable first."""
        return _names(self, self.label)

    @property
    def set_names(self) -> list[list[str]]:
        """Each prediction set by name, the most probable label first."""
        return _names(self, self.sets)

    def by_name(self) -> dict[str, Any]:
        """Every field, as a service answers: `label`, `sets` and `review` hold lists of names."""
        named = {name: _names(self, getattr(self, name)) for name in ("label", "sets", "review")}
        return vars(self) | named | {"classes": list(self.classes)}

    def as_columns(self) -> dict[str, Any]:
        """The columns that `calibrant predict` writes, other than those of its input."""
        named = self.by_name()
        lists = {"predicted": named["label"], "set": named["sets"], "review": named["review"]}
        return lists | _probability_columns(self) | {"audit": self.audit}

    def to_frame(self) -> Any:
        """A pandas DataFrame of `as_columns`, with a row for each row."""
        return _as_frame(self.as_columns())


def _names(answer: Prediction | MultilabelPrediction, which: Array) -> list[list[str]]:
    rows, columns = np.nonzero(which)
    order = np.lexsort((-answer.probabilities[rows, columns], rows))
    names = np.array(answer.classes, dtype=object)[columns[order]].tolist()
    bounds = np.searchsorted(rows, np.arange(len(which) + 1)).tolist()
    return [names[bounds[row] : bounds[row + 1]] for row in range(len(which))]


def _probability_columns(answer: Prediction | MultilabelPrediction) -> dict[str, Any]:
    columns = np.ascontiguousarray(answer.probabilities.T)
    return {f"prob_{name}": p for name, p in zip(answer.classes, columns, strict=True)}


def _as_frame(columns: dict[str, Any]) -> Any:
    import pandas as pd

    return pd.DataFrame(columns)


@lru_cache(8)
def _actions(classes: tuple[str, ...]) -> Array:
    return np.array([*classes, REVIEW], object)
