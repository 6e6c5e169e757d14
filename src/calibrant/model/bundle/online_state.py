"""What steering has made of a fitted bundle. `lifecycle/steering.py` works it out."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...core.numerics import Array, log_softmax
from ..promises.controller import ControllerState

LEAST_LOG_PROBABILITY = -40


@dataclass(frozen=True, eq=False)
class ServedRows:
    """Some labelled rows as they were served, the oldest first."""

    confidence: Array
    wrong: Array
    weight: Array
    unit: Array
    """A hash of the row's group, or of the row."""

    def __len__(self) -> int:
        return len(self.wrong)

    def then(self, later: Self, most: int | None = None) -> Self:
        """Add rows, and keep the last `most`. The later are never cut, as they may be sorted."""
        start = 0 if most is None else -max(most, len(later))
        pairs = zip(vars(self).values(), vars(later).values(), strict=True)
        return type(self)(*(np.concatenate(pair)[start:] for pair in pairs))


@dataclass(frozen=True, eq=False, kw_only=True)
class Steering:
    """A correction to the calibrator's logits, and all that the next step starts from."""

    correction: Array
    """The change in their scale, and then a bias for each class."""
    fitted_rules: dict[str, Any]
    """The rules as they were certified, by name."""
    accounts: dict[str, ControllerState]
    """By each promise's `title`."""
    candidates: Array
    """The corrections that `correction` is a blend of, a row each."""
    losses: Array
    """How each has done lately, on labels that it had not seen."""
    record: ServedRows
    seen: Array
    """Hashes of the latest rows that it has learned from, the oldest first."""

    def apply(self, logits: Array) -> Array:
        """The corrected logits. A class that was ruled out stays so."""
        return np.where(logits == -np.inf, -np.inf, corrected(bounded(logits), self.correction))


def bounded(logits: Array) -> Array:
    """Log-probabilities with a floor, so that no one row can sway a correction."""
    return np.maximum(log_softmax(logits), LEAST_LOG_PROBABILITY)


def corrected(log_probabilities: Array, correction: Array) -> Array:
    """Logits after a correction. One of zeros changes nothing.

    >>> corrected(np.array([[-2.0, -1.0]]), np.array([0.5, 1.0, 0.0]))
    array([[-2. , -1.5]])
    """
    return log_probabilities * (1 + correction[0]) + correction[1:]
