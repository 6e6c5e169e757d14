"""A tree gives a few scores to many rows. Rounding must not move such a block past a threshold."""

import numpy as np

from ..core.hashing import hash_rows
from ..core.numerics import Array

_LEAST_SHARE, _FEWEST_ROWS = 0.01, 5
TOLERANCE = 1e-3  # in a logit


def common_scores(logits: Array) -> Array | None:
    """The rows of logits that recur most, if together they are most rows."""
    _, first, counts = np.unique(hash_rows(logits), return_index=True, return_counts=True)
    is_common = counts >= max(_LEAST_SHARE * len(logits), _FEWEST_ROWS)
    if counts[is_common].sum() <= len(logits) / 2:
        return None
    common = logits[first[is_common]].astype(np.float32)
    return common[np.argsort(place_of(common))]


def snapped(logits: Array, common: Array) -> Array:
    """The logits, with each row that all but equals a common one replaced by it.

    >>> snapped(np.array([[0, 2.0001], [0, 2.1]]), np.array([[0, 1.0], [0, 2.0]]))
    array([[0. , 2. ],
           [0. , 2.1]])
    """
    places = place_of(common)
    nearest = common[np.searchsorted((places[1:] + places[:-1]) / 2, place_of(logits))]
    is_same = np.isclose(logits, nearest, rtol=0, atol=TOLERANCE).all(axis=1, keepdims=True)
    return np.where(is_same, nearest, logits)


def place_of(logits: Array) -> Array:
    """One number for each row, which differs between rows that do."""
    return np.maximum(logits, -1e3) @ np.sqrt(np.arange(2, logits.shape[1] + 2))
