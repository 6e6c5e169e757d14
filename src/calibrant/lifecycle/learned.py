"""Remembering which rows a bundle has learned from, so that the gate never tests it on them."""

from collections.abc import Iterable

import numpy as np

from ..core.hashing import find_hashes, hash_text, scramble
from ..core.numerics import Array
from ..core.row_keys import outcome_hashes
from ..core.rows import Rows
from ..fitting.splitting import units


def learned_hashes(batches: Iterable[Rows]) -> Array:
    """The sorted hashes by which these rows, and their groups, can be known again.

    A row with no id is also known by its scores and label, if no other has them. Its key would
    change with the columns that the settings name.
    """
    identities, groups, outcomes = [], [], [np.empty(0, np.uint64)]
    for rows in batches:
        identities.append(rows.identities)
        if rows.groups is not None:
            groups.append(np.unique(_group_hashes(rows)))
        if rows.keys is not None:
            outcomes.append(outcome_hashes(rows))
    distinct, counts = np.unique(np.concatenate(outcomes), return_counts=True)
    return np.sort(np.concatenate([*identities, *groups, distinct[counts == 1]]))


def was_learned(rows: Rows, learned: Array) -> Array:
    """Which rows have a hash among the sorted `learned`. Older versions hashed row numbers."""
    hashes = [
        hash_text(rows.ids),
        *([] if rows.keys is None else [rows.keys, outcome_hashes(rows)]),
    ]
    hashes += [] if rows.groups is None else [_group_hashes(rows)]
    return np.any([find_hashes(each, learned) >= 0 for each in hashes], axis=0)


def _group_hashes(rows: Rows) -> Array:
    return scramble(units(rows))  # again, so that a group is not taken for an id of the same name
