"""The state of a bundle's online recalibration, which `engine/online.py` updates."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ...core.namespace import namespace_of
from ...core.numerics import Array
from ..promises.controller import ControllerState

_LEAST_LOG_PROBABILITY = -40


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
        """Append rows and keep the last `most`, but all of `later`, since it may be sorted."""
        start = 0 if most is None else -max(most, len(later))
        pairs = zip(vars(self).values(), vars(later).values(), strict=True)
        return type(self)(*(np.concatenate(pair)[start:] for pair in pairs))


@dataclass(frozen=True, eq=False, kw_only=True)
class OnlineState:
    """A correction to the calibrator's logits, and the state that the next update needs."""

    correction: Array
    """The change in their scale, and then a bias for each class."""
    fitted_rules: dict[str, Any]
    """The rules as they were certified, by name."""
    controllers: dict[str, ControllerState] = field(metadata={"stored_as": "accounts"})
    """Each promise's controller state, by its `title`."""
    candidates: Array
    """The corrections that `correction` is a blend of, one in each row."""
    losses: Array
    """Each candidate's recent loss, on labels that it had not yet learned from."""
    record: ServedRows
    """The latest labelled rows, which bound the threshold for accepting a row."""
    seen: Array
    """Hashes of the latest rows that it has learned from, the oldest first."""

    def apply(self, logits: Array) -> Array:
        """The corrected logits, in any array namespace. A masked class stays masked."""
        xp = namespace_of(logits)
        return xp.keep_masks(corrected(bounded(logits), xp.asarray(self.correction)), logits)


def bounded(logits: Array) -> Array:
    """Log-probabilities with a floor, so that no single row can dominate a correction."""
    xp = namespace_of(logits)
    return xp.maximum(xp.log_softmax(logits), _LEAST_LOG_PROBABILITY)


def corrected(log_probabilities: Array, correction: Array) -> Array:
    """Logits after a correction. A correction of zeros changes nothing.

    >>> corrected(np.array([[-2.0, -1.0]]), np.array([0.5, 1.0, 0.0]))
    array([[-2. , -1.5]])
    """
    return log_probabilities * (1 + correction[0]) + correction[1:]
