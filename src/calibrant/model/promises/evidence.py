"""The rows that a rule sees, and the labelled ones that certify it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ...core.numerics import Array
from ...core.statistics.sampling import Sampling


@dataclass(slots=True)  # and not frozen, which is slow to make for one row
class Calibrated:
    """Rows after the calibrator, which is all that a rule sees."""

    raw: Array
    """The model's own logits, (n, K)."""
    logits: Array
    probabilities: Array
    predicted: Array
    confidence: Array
    raw_predicted: Array
    """The class that the model itself predicts."""
    classes: Sequence[str]
    groups: Mapping[str, Array] = field(default_factory=dict)
    """Each row's cluster or segment value, as text, under `cluster` or the segment's name."""
    is_blank: Array | None = None
    """Which rows had no answer from a language model. Every rule sends those to a person."""
    uncorrected: Array | None = None
    """The calibrator's own logits, if a later transform changed them."""
    extra: Mapping[str, Array] = field(default_factory=dict)
    """The amounts that costs refer to, and any answers of a fallback model."""
    is_denied: Array | None = None
    """Which rows cannot be reviewed, since the capacity is used up."""
    is_withheld: Array | None = None
    """Which of the blank rows do have an answer, which a guard holds back."""

    @property
    def answered(self) -> Array:
        """Which rows are not blank."""
        return np.ones(len(self.raw), bool) if self.is_blank is None else ~self.is_blank

    def withheld(self, rows: Array) -> Self:
        """The same rows, with some more to be sent to a person as if they had no answer."""
        if not rows.any():
            return self
        return replace(self, is_blank=rows | ~self.answered, is_withheld=rows & self.answered)


@dataclass(frozen=True)
class Labelled:
    """Calibrated rows with their labels, and how they were drawn."""

    rows: Calibrated
    labels: Array
    sampling: Sampling

    def size(self, among: Array | None = None) -> float:
        """The effective sample size of these rows, or of some of them."""
        if among is None:
            return self.sampling.size(len(self.labels))
        return self.sampling[among].size(int(among.sum()))


@dataclass(frozen=True)
class Evidence:
    """The labelled rows on which a promise is certified.

    The calibrator learned from the `fit` rows, so only the `held` ones can test a rule that uses
    it. A rule on the model's own scores was fixed before any label was seen, and may use `both`.
    """

    fit: Labelled
    held: Labelled
    labels_in_all: float
    """The number of labels that the user gave, with any test rows, for advice on giving more."""
    positive: int | None
    class_shares: Array
    uses_features: bool
    """Whether the calibrator ranks rows by more than the model's scores."""

    def both(self, column: Callable[[Labelled], Array]) -> Array:
        """A value for each fit row, and then for each held one."""
        return np.concatenate([column(self.fit), column(self.held)])

    @property
    def sampling(self) -> Sampling:
        """How the rows of `both` were drawn."""
        return Sampling.join([self.fit.sampling, self.held.sampling])
