"""The one reader, which turns the named columns of any source into checked `Rows`.

A source finds its columns, converts their cells, and says where a row came from. What a valid id,
label or weight is, and what is checked across rows, is decided here.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, listed, warn
from ..hashing import hash_text
from ..numerics import Array
from ..rows import FALLBACK, NO_LABEL, RowKeys, Rows, Schema, multilabel_columns
from .arrays import Origin
from .labels import LabelMatcher
from .multilabel import MultilabelMatcher
from .plausibility import Plausibility, plausibility_of
from .wording import Vocabulary

_GROWTH_BETWEEN_CHECKS = 4
_FEW_ANSWERS = 10


class Column(Origin, ABC):
    """One column of a source, for some consecutive rows."""

    @abstractmethod
    def text(self) -> Array:
        """Trimmed strings. A missing value is blank."""

    @abstractmethod
    def numbers(self) -> Array:
        """float64. A missing value is NaN."""

    @abstractmethod
    def times(self) -> Array:
        """float64 seconds since 1970, or the column's own numbers. None is missing."""

    @abstractmethod
    def holds_text(self) -> bool:
        """Whether its type is categorical, or most of its values are not numbers."""

    def labels(self) -> tuple[list[str], Array]:
        """The distinct labels, and each row's position among them."""
        labels, which = np.unique(self.text(), return_inverse=True)
        return labels.tolist(), which

    @abstractmethod
    def cells(self) -> Any:
        """Its multi-label labels, in any form that `MultilabelMatcher.indicators` takes."""

    def from_start(self) -> Iterable["Column"]:
        """The whole column again, a batch at a time."""
        return [self]


class Source(NamedTuple):
    """Some consecutive rows: a caller's arguments, a request's body, or one batch of a file."""

    size: int
    columns: Mapping[str, Column]
    """The columns that it has, by their field of `Rows`."""
    segments: Mapping[str, Column]
    find: Callable[[str], Column]
    """Gives the extra column of this name, or raises an error that says how to supply it."""


class RowReader:
    """Reads each batch of a source in order. `finish` then makes the checks that span batches.

    Args:
        labels: Matches labels to classes.
        extra: The names of the columns to read into `Rows.extra`.
        keyed: Whether rows without ids get keys from their contents, which splitting needs.
        amounts: More extra columns, in which every row needs a finite number.
    """

    def __init__(
        self,
        labels: LabelMatcher,
        extra: Sequence[str] = (),
        keyed: bool = False,
        amounts: Sequence[str] = (),
    ) -> None:
        self._labels, self._extra, self._amounts = labels, extra, amounts
        self._keys = RowKeys() if keyed else None
        self._ids, self._count = _UniqueIds(), 0
        self._is_text: dict[str, bool] = {}
        self._plausibility: Plausibility | None = None

    def read(
        self, source: Source, schema: Schema, logits: Array, features: Array | None, **known: Array
    ) -> Rows:
        """The rows of one batch. `known` are fields that the caller made, which need no check."""
        rows = Rows(schema, logits=logits, features=features, **self.annotations(source, **known))
        if "labels" in source.columns:
            self._plausibility = self._plausibility or plausibility_of(schema)
            self._plausibility.add(rows)
        return self._keys.add_to(rows) if self._keys and "ids" not in source.columns else rows

    def annotations(self, source: Source, **known: Array) -> dict[str, Any]:
        """Every field of `Rows` but the model's outputs. With no ids, rows are numbered from 0."""
        readers: dict[str, Callable[[Column], Array]] = {
            "ids": self._ids.read,
            "weights": _read_weights,
            "groups": required_text,
            "times": lambda column: column.times(),
            FALLBACK: self._read_fallback,
        }
        found = dict(known)
        for field, column in source.columns.items():
            found |= (
                self._read_labels(column) if field == "labels" else {field: readers[field](column)}
            )
        start, end = self._count, self._count + source.size
        self._count = end
        if "ids" not in found:
            found["ids"] = np.arange(start, end).astype(f"U{len(str(end))}")
        if "labels" not in found and isinstance(self._labels, MultilabelMatcher):
            found["indicators"] = np.full((source.size, len(self._labels.classes)), NO_LABEL, "i1")
        if "labels" not in found:
            found["labels"] = np.full(source.size, NO_LABEL, np.int64)
        segments = {name: column.text() for name, column in source.segments.items()}
        extra = {name: self._read_extra(name, source.find(name)) for name in self._extra}
        extra |= {name: read_amounts(source.find(name)) for name in self._amounts}
        extra |= {FALLBACK: found.pop(FALLBACK)} if FALLBACK in found else {}
        return {**found, "segments": segments, "extra": extra}

    def finish(self, prefix: str = "") -> None:
        """Refuse a repeated id, and warn of implausible labels. `prefix` starts those warnings."""
        self._labels.finish()
        self._ids.check()
        for problem in self._plausibility.problems() if self._plausibility else ():
            warn(prefix + problem)

    def require_order(self, prefix: str, fix: str) -> None:
        """Refuse labels that were read as positions, if they suit another order far better."""
        checked = self._plausibility if self._labels.has_read_positions else None
        if checked and (problem := checked.other_order()):
            raise InputError(
                f"{prefix}The labels are numbers, so they were taken for positions among the "
                f"columns. {problem} {fix}"
            )

    def _read_labels(self, column: Column) -> dict[str, Array]:
        with column.locating():
            if isinstance(self._labels, MultilabelMatcher):
                return multilabel_columns(self._labels.indicators(column.cells()))
            return {"labels": self._labels.match(*column.labels())}

    def _read_fallback(self, column: Column) -> Array:
        """An answer is matched as a label is, or else as a language model's text is."""
        (answers, which), classes = column.labels(), self._labels.classes
        words, names = Vocabulary(classes), np.array([*classes, ""])
        places = list(map(copy.deepcopy(self._labels).position, answers))
        is_unknown = np.array([place is None for place in places])
        for at in np.flatnonzero(is_unknown):
            places[at] = words.answer_in(answers[at]).place
            is_unknown[at] = places[at] is None
        given = np.array(places, float)[which] != NO_LABEL
        if is_unknown[which].sum() > max(given.sum() / 2, _FEW_ANSWERS):
            row = int(is_unknown[which].argmax())
            raise InputError(
                f"{column.where(row)}: Most of the fallback's answers, such as "
                f"{answers[which[row]][:60]!r}, are none of {listed(classes)}. Spell them as the "
                "labels are."
            )
        return names[[-1 if at is None else min(at, len(classes)) for at in places]][which]

    def _read_extra(self, name: str, column: Column) -> Array:
        """The first batch decides between text and numbers, so that all batches agree."""
        if name not in self._is_text:
            self._is_text[name] = column.holds_text()
        return column.text() if self._is_text[name] else column.numbers()


def required_text(column: Column) -> Array:
    """A column's text, which no row may lack."""
    texts = column.text()
    if (is_blank := texts == "").any():
        row = int(is_blank.argmax())
        raise InputError(f"{column.where(row)}: the value is missing. Give one, or drop the row.")
    return texts


def read_amounts(column: Column) -> Array:
    """A column that costs refer to."""
    amounts = column.numbers()
    if (is_bad := ~np.isfinite(amounts)).any():
        raise InputError(
            f"{column.where(int(is_bad.argmax()))}: the costs need a finite number here. Fill it "
            "in, or drop the row."
        )
    return amounts


def _read_weights(column: Column) -> Array:
    weights = column.numbers()
    is_valid = np.isfinite(weights) & (weights >= 0)
    column.refuse(~is_valid, weights, "every row needs a weight that is finite and not negative.")
    return weights


class _UniqueIds:
    """Keeps only a hash of each id, and looks up again any whose hash repeats.

    It also checks each time the count has quadrupled, so that a huge bad file fails early.
    """

    def __init__(self) -> None:
        self._hashes: list[Array] = []
        self._unhashed: list[Array] = []
        self._count = self._checked = 0

    def read(self, column: Column) -> Array:
        self._column, ids = column, required_text(column)
        self._unhashed.append(ids)
        self._count += len(ids)
        if self._count > 1:  # hashing would be much of the time of a request of one row
            self._hashes += map(hash_text, self._unhashed)
            self._unhashed.clear()
        if self._count > _GROWTH_BETWEEN_CHECKS * self._checked:
            self.check()
        return ids

    def check(self) -> None:
        if self._checked == self._count or not self._hashes:
            return
        self._hashes, self._checked = [hashes := np.concatenate(self._hashes)], self._count
        hashes.sort()
        if len(repeated := hashes[1:][hashes[1:] == hashes[:-1]]):
            self._refuse_repeats(np.unique(repeated))

    def _refuse_repeats(self, hashes: Array) -> None:
        first_seen: dict[str, tuple[Column, int]] = {}
        for column in self._column.from_start():
            ids = column.text()
            for row in np.flatnonzero(np.isin(hash_text(ids), hashes)).tolist():
                if (text := str(ids[row])) in first_seen:
                    earlier, its_row = first_seen[text]
                    raise InputError(
                        f"{column.where(row)}: the id {text!r} is already at "
                        f"{earlier.where(its_row)}. Give each row its own id. A value that "
                        "several rows share is their group."
                    )
                first_seen[text] = column, row
