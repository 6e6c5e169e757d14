"""The rows of a comparison, and the fit and test rows that each seed draws from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ...core.errors import InputError, counted
from ...core.hashing import hash_text, uniform
from ...core.inputs.plausibility import Plausibility
from ...core.numerics import Array
from ...core.rows import RowKeys, Rows, outcome_hashes
from ..fit.splitting import spaced_ranks, units

_FIT_ROWS = "`fit_rows` (--fit-rows)"


@dataclass(frozen=True)
class Dataset:
    """Labelled rows to fit on. Without separate `test` rows, each seed splits them."""

    name: str
    rows: Rows
    test: Rows | None
    notes: tuple[str, ...]

    @classmethod
    def of(cls, name: str, rows: Rows, test: Rows | None = None) -> Self:
        """Leave out rows of weight 0, and note whatever puts the figures in doubt."""
        if rows.schema.is_multilabel:
            raise InputError(f"{name} is multi-label, and `compare` takes one class for each row.")
        notes = [text for part in (rows, test) if part is not None for text in _doubts(part)]
        if test is not None and rows.features is not None and test.features is None:
            rows = replace(rows, features=None)
            notes.append("The test rows lack the fit rows' features, so no method is given any.")
        if test is None and rows.times is not None:
            notes.append(
                "The split is random, and ignores the rows' times. To test on later rows, give "
                "them as `test` (--test)."
            )
        test = None if test is None else _weighing(test, name)
        return cls(name, _weighing(rows, name), test, tuple(dict.fromkeys(notes)))

    def split(self, seed: int, fit_rows: int | None) -> tuple[Rows, Rows]:
        """The fit rows and the test rows, which share no row and no group."""
        rows, ranks = self.rows, spaced_ranks(self.rows, seed)
        if fit_rows is None:
            fits = ranks < (0.5 if self.test is None else 1)
        elif fit_rows <= len(rows):
            fits = np.lexsort((uniform(rows.identities, seed), ranks)).argsort() < fit_rows
        else:
            raise InputError(
                f"{self.name} has {len(rows):,} labelled rows to fit on, and {_FIT_ROWS} is "
                f"{fit_rows:,}. Lower it."
            )
        test = rows if self.test is None else self.test
        seen = np.zeros(len(test), bool)
        for ours, theirs in self._links:
            seen |= np.isin(theirs, ours[fits])
        if seen.all() and self.test is not None:
            raise InputError(
                f"{self.name}: Every test row has the id, the group or the scores of a fit row. "
                f"Test on other rows, or set {_FIT_ROWS} to fit on fewer."
            )
        if seen.all() or not fits.any():
            raise InputError(
                f"{self.name} has {counted(len(rows), 'labelled row')}, and the split leaves none "
                f"to {'test' if fits.any() else 'fit'} on. Give more rows or more distinct groups"
                + f", or lower {_FIT_ROWS}" * (fit_rows is not None)
                + "."
            )
        return rows[fits], test[~seen]

    @cached_property
    def _links(self) -> list[tuple[Array, Array]]:
        """Pairs of hashes, of the rows and of the test rows. A match is the same row or group."""
        rows, test = self.rows, self.test
        if test is None:
            return [(hashes := units(rows), hashes)]
        links = []
        if rows.groups is not None and test.groups is not None:
            links.append((hash_text(rows.groups), hash_text(test.groups)))
        if rows.keys is None and test.keys is None:  # their ids are not mere row numbers
            links.append((rows.identities, test.identities))
        if _has_copies(outcome_hashes(rows), outcome_hashes(test)):
            links.append((_content_keys(rows), _content_keys(test)))
        return links


def _content_keys(rows: Rows) -> Array:
    """Equal rows are numbered, so that a fit row rules out one copy and not all that look alike."""
    return RowKeys().add_to(replace(rows, features=None, times=None, segments={})).identities


def _has_copies(ours: Array, theirs: Array) -> bool:
    """Whether two sets of rows have more contents in common than coarse scores would explain.

    Votes and rounded scores repeat by chance, and leaving those rows out would bias the test. So
    this counts the values that we have once and they have too. By Good and Turing's estimate,
    independent rows match those about as often as our own rows come in pairs.
    """
    values, counts = np.unique(ours, return_counts=True)
    expected = 2 * (counts == 2).sum() * len(theirs) / len(ours)
    shared = np.isin(values[counts == 1], theirs).sum()
    is_same = np.array_equal(np.sort(ours), np.sort(theirs))
    return is_same or bool(shared > 2 * expected + 4 * np.sqrt(expected))


def _weighing(rows: Rows, name: str) -> Rows:
    if rows.weights is None:
        return rows
    if not rows.weights.any():
        raise InputError(f"{name}: Every labelled row has a weight of 0. Give some a weight.")
    return rows[rows.weights > 0]


def _doubts(rows: Rows) -> list[str]:
    (plausibility := Plausibility(rows.schema)).add(rows)
    return [*filter(None, [rows.schema.label_bias]), *plausibility.problems()]
