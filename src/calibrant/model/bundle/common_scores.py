"""The few rows of logits that a model such as a tree gives, to which rounded copies are snapped.

Many rows tie at each, so rounding could otherwise move a whole block across a threshold.
"""

import numpy as np

from ...core.hashing import hash_rows
from ...core.namespace import namespace_of
from ...core.numerics import Array

_TOLERANCE = 1e-3  # logits this near to a common row count as equal to it
_LEAST_SHARE, _FEWEST_ROWS = 0.01, 5  # for a row of logits to count as common


def common_scores(logits: Array) -> Array | None:
    """The rows of logits that recur most, in order of `_sort_key`, if they are most of the rows."""
    _, first, counts = np.unique(hash_rows(logits), return_index=True, return_counts=True)
    is_common = counts >= max(_LEAST_SHARE * len(logits), _FEWEST_ROWS)
    if counts[is_common].sum() <= len(logits) / 2:
        return None
    common = logits[first[is_common]].astype(np.float32)
    return common[np.argsort(_sort_key(common))]


def _sort_key(logits: Array) -> Array:
    """A projection of each row to one number, by which the nearest common row is found."""
    weights = np.sqrt(np.arange(2, logits.shape[1] + 2))
    xp = namespace_of(logits)
    return xp.maximum(logits, -1e3) @ xp.asarray(weights)


def _nearest(logits: Array, common: Array) -> Array:
    """For each row, the common row with the nearest `_sort_key`."""
    xp, keys = namespace_of(logits), _sort_key(common)
    return xp.take(common, xp.searchsorted((keys[1:] + keys[:-1]) / 2, _sort_key(logits)))


def snapped(logits: Array, common: Array) -> Array:
    """The logits, with each row that almost equals a common one replaced by it.

    >>> snapped(np.array([[0, 2.0001], [0, 2.1]]), np.array([[0, 1.0], [0, 2.0]]))
    array([[0. , 2. ],
           [0. , 2.1]])
    """
    xp, nearest = namespace_of(logits), _nearest(logits, common)
    with np.errstate(invalid="ignore"):  # both may mask a class
        is_near = (logits == nearest) | (abs(logits - nearest) <= _TOLERANCE)
    return xp.where((xp.sum(xp.where(is_near, 0.0, 1.0)) > 0)[:, None], logits, nearest)
