"""Remembering which rows a bundle has learned from, so that the gate never tests it on them."""

from collections.abc import Iterable

import numpy as np

from ..core.hashing import find_hashes, hash_text
from ..core.numerics import Array
from ..core.row_keys import outcome_hashes
from ..core.rows import Rows


def learned_hashes(batches: Iterable[Rows]) -> Array:
    """The sorted hashes by which these rows can be known again.

    A row with no id is also known by its scores and label, if no other has them. Its key would
    change with the columns that the settings name.
    """
    identities, outcomes = [], [np.empty(0, np.uint64)]
    for rows in batches:
        identities.append(rows.identities)
        if rows.keys is not None:
            outcomes.append(outcome_hashes(rows))
    distinct, counts = np.unique(np.concatenate(outcomes), return_counts=True)
    return np.sort(np.concatenate([*identities, distinct[counts == 1]]))


def was_learned(rows: Rows, learned: Array) -> Array:
    """Which rows have a hash among the sorted `learned`. Older versions hashed row numbers."""
    hashes = [
        hash_text(rows.ids),
        *([] if rows.keys is None else [rows.keys, outcome_hashes(rows)]),
    ]
    return np.any([find_hashes(each, learned) >= 0 for each in hashes], axis=0)
