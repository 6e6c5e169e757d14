"""Knowing a row that has no id by its contents, since its number changes as a file grows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .hashing import find_hashes, hash_rows, hash_text, scramble
from .numerics import Array
from .rows import Rows


class RowKeys:
    """Gives keys to the rows of one file, a batch at a time.

    Rows that are alike in every column are counted off, so that ties spread over the splits.
    Which of them has which key cannot matter, as nothing tells them apart. Weights are left out,
    since they are often worked out again as a file grows.
    """

    def __init__(self) -> None:
        self._seen, self._counts = np.empty(0, np.uint64), np.empty(0, np.uint32)

    def add_to(self, rows: Rows, inputs: Array | None = None) -> Rows:
        """The rows with keys. A hash of each one's `inputs` outlasts a change of model."""
        if inputs is None:
            outputs = [values for values in (rows.logits, rows.features) if values is not None]
            inputs = combined([hash_rows(values) for values in outputs])
        texts = [hash_text(rows.segments[name]) for name in sorted(rows.segments)]
        times = [] if rows.times is None else [(rows.times + 0.0).view(np.uint64)]
        contents = combined([inputs, rows.labels, *texts, *times])
        return replace(rows, keys=combined([contents, self._earlier_copies(contents)]))

    def _earlier_copies(self, contents: Array) -> Array:
        order = np.argsort(contents, kind="stable")
        distinct, starts, counts = np.unique(contents[order], True, False, True)
        places = find_hashes(distinct, self._seen)
        known, before = places >= 0, np.zeros(len(distinct), np.int64)
        before[known] = self._counts[places[known]]
        copies = np.empty(len(contents), np.int64)
        copies[order] = np.arange(len(contents)) + np.repeat(before - starts, counts)

        self._counts[places[known]] += counts[known].astype(np.uint32)
        gaps = np.searchsorted(self._seen, distinct[~known])
        self._seen = np.insert(self._seen, gaps, distinct[~known])
        self._counts = np.insert(self._counts, gaps, counts[~known])
        return copies


def combined(columns: Sequence[Array]) -> Array:
    """One hash for each row, of several columns of 64-bit integers."""
    total = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        total = scramble(total ^ scramble(column))
    return total


def outcome_hashes(rows: Rows) -> Array:
    """A hash of each row's scores and label alone, which naming another column leaves as it is."""
    return combined([hash_rows(rows.logits), rows.labels])
