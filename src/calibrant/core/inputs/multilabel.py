"""Multi-label input: a score for each label, and for each row the labels that apply to it."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, RowError, counted, listed, unknown_name, warn
from ..names import MISSING, NameIndex, as_text, class_key
from ..numerics import Array, row_blocks
from ..rows import NO_LABEL, Rows
from .arrays import ROUNDING, ZERO_PROBABILITY, Frame, Origin
from .columns import Kind, distinguishing_parts
from .labels import LabelMatcher, renamed

SET_TASK = 'If a row can have several labels, set `task` (--task) to "multilabel".'
SURE = -np.log(ZERO_PROBABILITY)
"""The log-odds that stand for a probability of 1, and for an infinite logit."""
SEPARATOR = re.compile(r"\s*[|,;]\s*")

_INDICATORS = {"1": 1, "0": 0} | dict.fromkeys(MISSING, NO_LABEL)
_NUMPY_GAP = re.compile(r"(?<=['\d.])\s+(?=['\d])(?=(?:[^']*'[^']*')*[^']*$)")  # as in ['a' 'b']
_ENOUGH_ROWS = 20


def label_logits(scores: Array, kind: Kind, origin: Origin) -> Array:
    """Check a score for each label, and convert them to float32 log-odds, (n, K).

    >>> label_logits(np.array([[0.5, 0.75]]), "probabilities", Origin("scores")).round(2)
    array([[0. , 1.1]], dtype=float32)
    """
    if kind not in ("logits", "probabilities", "percentages"):
        raise InputError(f"{origin.name}: Multi-label scores are logits or probabilities.")
    if scores.ndim != 2 or scores.shape[1] < 2:
        raise InputError(
            f"{origin.name}: Multi-label scores have a column for each of two or more labels, but "
            f"the shape is {scores.shape}. Wrap a single row in a list, and average an ensemble."
        )
    if kind == "logits":
        logits = np.ascontiguousarray(scores, np.float32)
        if np.isfinite(logits.sum(dtype=np.float64)):
            return logits
        origin.refuse(np.isnan(logits), logits, "a number is missing. Fill it in, or drop the row.")
        return np.nan_to_num(logits, posinf=SURE, neginf=-SURE)
    whole, logits = 100 if kind == "percentages" else 1, np.empty(scores.shape, np.float32)
    is_inside = (scores >= -ROUNDING * whole) & (scores <= (1 + ROUNDING) * whole)
    origin.refuse(~is_inside, scores, f"{kind} lie between 0 and {whole}. {origin.range_advice}")
    for block in row_blocks(scores.shape):
        shares = (scores[block].astype(np.float64) / whole).clip(ZERO_PROBABILITY)
        logits[block] = np.log(shares / np.maximum(1 - shares, ZERO_PROBABILITY))
    return logits


class MultilabelMatcher(LabelMatcher):
    """Reads labels as an indicator matrix: 1 where one applies, 0 where not, or NO_LABEL.

    Args:
        classes: The labels' names, in order.
        first_label: If given, whole numbers in a list are positions that count from it.
        positions: Whether the order of `classes` is that of the source's own scores.
        renames: A `label_map`. A name that becomes a blank is dropped from its list.
    """

    name_advice = "If the scores' columns have no names, pass classes=."
    blank_advice = "write [] in its place"

    def __init__(
        self,
        classes: Sequence[str],
        first_label: int | None = None,
        positions: bool = True,
        renames: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(classes, first_label, positions)
        self._renames, self._is_matrix = renames or {}, False
        self._rows = self._blank = self._empty = self._absent = self._unknown = 0
        self._is_ever_known = np.zeros(len(classes), bool)

    def indicators(self, given: Any) -> Array:
        """From a matrix of 0, 1 and NaN, a table with a column for each label, or a list of cells.

        A cell lists the labels that apply, or maps some labels to whether they do, or is a row of
        that matrix. As text it is JSON, or names with `|`, `,` or `;` between them.

        >>> MultilabelMatcher("abc").indicators([["a", "c"], "b", [], {"a": False}, None]).tolist()
        [[1, 0, 1], [0, 1, 0], [0, 0, 0], [0, -1, -1], [-1, -1, -1]]
        """
        if np.ma.isMaskedArray(given):
            given = np.ma.filled(given.astype(np.float32), np.nan)
        if (frame := Frame.of(given)) is not None and not frame.is_numbered:
            found = self._of_columns(frame)
        elif (matrix := np.asarray(given) if hasattr(given, "shape") else None) is None:
            found = self._of_cells(list(given))
        elif matrix.ndim == 2 and matrix.dtype.kind in "biuf":
            found = self._of_matrix(matrix)
        else:
            found = self._of_cells(matrix.tolist())
        is_labelled = (found != NO_LABEL).any(axis=1)
        self._rows += int(is_labelled.sum())
        self._is_ever_known |= (found != NO_LABEL).any(axis=0)
        self._empty += int((is_labelled & ~(found == 1).any(axis=1)).sum())
        self._absent += int(np.count_nonzero(found == 0))
        self._unknown += int((is_labelled & (found == NO_LABEL).any(axis=1)).sum())
        return found

    def explain(self, label: str) -> str:
        return (
            f"{unknown_name('label', label[:100], self.classes)} Give each label by the name of "
            f"its score. {self.name_advice}"
        )

    def finish(self) -> None:
        """A blank may have been meant as "does not apply", and is read as "unknown"."""
        if self._unknown >= _ENOUGH_ROWS and not self._absent:
            raise InputError(
                "No label is ever marked as not applying, and a blank is read as unknown. Write 0 "
                "where a label does not apply."
            )
        unseen = [self.classes[at] for at in np.flatnonzero(~self._is_ever_known)]
        if unseen and self._rows >= _ENOUGH_ROWS:
            warn(f"No row says whether {listed(unseen, 5)} applies. Check that it has its column.")
        if self._blank and self._rows and not self._empty:
            warn(
                f"The labels are blank or `none` in {counted(self._blank, 'row')}, which counts as "
                f"unlabelled. If that means that no label applies, {self.blank_advice}."
            )
        super().finish()

    def _of_matrix(self, matrix: Array) -> Array:
        if matrix.shape[1] != len(self.classes):
            raise InputError(
                f"The labels have {matrix.shape[1]} columns, and the scores {len(self.classes)}. "
                "Give a 0 or 1 for each label, or each row's list of names."
            )
        if not self._allows_positions:
            raise InputError(
                "The labels are a list of 0 and 1, but the order of the scores is not that of the "
                "classes, so which label each stands for is unclear. Give the labels by name, or "
                "list their order in `classes`."
            )
        return _as_indicators(matrix)

    def _of_columns(self, frame: Frame) -> Array:
        """A label that has no column is unknown."""
        names = frame.columns
        if None in map(self.index.find, renamed(names, self._renames)) and names[1:]:
            names = list(distinguishing_parts(names))
        columns = [np.asarray(frame.column(column)) for column in frame.columns]
        found = np.full((len(columns[0]), len(self.classes)), NO_LABEL, np.int8)
        for name, values in zip(renamed(names, self._renames), columns, strict=True):
            if name and (place := self.index.find(name)) is None:
                raise InputError(self.explain(name))
            if name:
                found[:, place] = _as_indicators(values[:, None])[:, 0]
        return found

    def _of_cells(self, cells: list[Any]) -> Array:
        self._blank += sum(isinstance(cell, str) and self.is_missing(cell) for cell in cells)
        cells, count = (
            [self._parsed(row, cell) for row, cell in enumerate(cells)],
            len(self.classes),
        )
        lists = [cell for cell in cells if isinstance(cell, list)]
        if lists and all(len(cell) == count and _are_indicators(cell) for cell in lists):
            self._is_matrix |= count > 2 or any(_cannot_be_positions(cell) for cell in lists)
            if not self._is_matrix:
                raise InputError(
                    "With two labels, [0, 1] may mean the second alone, or both by position. "
                    "Give the labels by name, or as true and false."
                )
            matrix = [cell if isinstance(cell, list) else [None] * count for cell in cells]
            found = self._of_matrix(np.array(matrix, float))
            cells = [None if isinstance(cell, list) else cell for cell in cells]
        else:
            found = np.full((len(cells), count), NO_LABEL, np.int8)
            found[[isinstance(cell, list) for cell in cells]] = 0
        if pairs := [one for row, cell in enumerate(cells) for one in _mentions(row, cell)]:
            rows, names, values = map(np.array, zip(*pairs, strict=True))
            distinct, which = np.unique(names, return_inverse=True)
            try:
                places = self.match(renamed(distinct.tolist(), self._renames), which)
            except RowError as error:
                raise RowError(int(rows[error.row]), error.problem) from None
            found[rows[places >= 0], places[places >= 0]] = values[places >= 0]
        return found

    def is_missing(self, text: str) -> bool:
        """Whether a cell's text says that its row is unlabelled."""
        [text] = renamed([text.strip()], self._renames)
        return text.casefold() in MISSING and self.index.find(text) is None

    def _parsed(self, row: int, cell: Any) -> Any:
        """A list, a mapping or None."""
        if isinstance(cell, list | Mapping):
            return cell
        if isinstance(cell, tuple | set | frozenset) or getattr(cell, "shape", None):
            return cell.tolist() if hasattr(cell, "tolist") else list(cell)
        if cell is None or self.is_missing(text := as_text(cell)):
            return None
        if not (own := renamed([text], self._renames)[0]).startswith(("[", "{", "(")):
            return [text] if self.index.find(own) is not None else SEPARATOR.split(text)
        if self.index.find(own) is not None:
            return [text]
        own = _NUMPY_GAP.sub(",", own) if "," not in own else own
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(parsed := parse(own), list | tuple | set | dict):
                    return self._parsed(row, parsed)
        raise RowError(row, f'{text[:100]!r} is not a list of labels. Write one as ["a", "b"].')


class _Mention(NamedTuple):
    row: int
    name: str
    indicator: int


def _mentions(row: int, cell: Any) -> Iterator[_Mention]:
    if isinstance(cell, Mapping):
        for name, value in cell.items():
            yield _Mention(row, as_text(name), _indicator(row, value))
    elif cell:
        names = list(map(as_text, cell))
        if len(set(names)) < len(names) and _are_indicators(cell):
            raise RowError(row, f"it has {len(cell)} values of 0 and 1. Give one for each label.")
        yield from (_Mention(row, name, 1) for name in names)


def _cannot_be_positions(pair: list[Any]) -> bool:
    return set(map(repr, pair)) != {"0", "1"}


def _are_indicators(cell: list[Any]) -> bool:
    return all(one is None or one in (0, 1) or one != one for one in cell)


def _indicator(row: int, value: Any) -> int:
    if (found := _INDICATORS.get(class_key(as_text(value)))) is None:
        raise RowError(
            row,
            f"{as_text(value)[:100]!r} is not 0 or 1. Write 1 where a label applies, 0 where it "
            "does not, and a blank or NaN where that is unknown.",
        )
    return found


def _as_indicators(values: Array) -> Array:
    if values.dtype.kind in "biuf":
        found = np.where(values == 1, np.int8(1), np.where(values == 0, np.int8(0), NO_LABEL))
        odd = (found == NO_LABEL) & (values == values)
    else:
        found, odd = np.empty(values.shape, np.int8), np.ones(values.shape, bool)
    for row, column in np.argwhere(odd).tolist():
        found[row, column] = _indicator(row, values[row, column])
    return found


def named_labels(rows: Rows) -> tuple[Array, tuple[str, ...]]:
    """Each row's label as a position among some texts, which is how a store or a log holds it."""
    if rows.indicators is None:
        return rows.labels, rows.schema.label_names
    return label_texts(rows.indicators, rows.schema.classes)


def label_texts(
    indicators: Array, classes: Sequence[str], as_lists: bool = True
) -> tuple[Array, tuple[str, ...]]:
    """As a JSON mapping of the known labels or, where all are known, a list of those that apply.

    A list says that the others do not apply, so a hash of all the labels' names follows it.

    >>> label_texts(np.array([[1, 0], [-1, 0], [-1, -1]]), ["b", "a"])
    (array([ 0,  1, -1]), ('["b"] d26dae36', '{"a": false}'))
    """
    order, texts, mark = np.argsort(classes), dict[str, int](), _hash_of(classes)
    names, positions = np.array(classes, object)[order], np.full(len(indicators), NO_LABEL)
    for row in np.flatnonzero((indicators != NO_LABEL).any(axis=1)).tolist():
        is_known, applies = indicators[row, order] != NO_LABEL, indicators[row, order] == 1
        if as_lists and is_known.all():
            text = f"{json.dumps(names[applies].tolist(), ensure_ascii=False)} {mark}"
        else:
            flags = zip(names[is_known], applies[is_known].tolist(), strict=True)
            text = json.dumps(dict(flags), ensure_ascii=False)
        positions[row] = texts.setdefault(text, len(texts))
    return positions, tuple(texts)


def as_json(text: str) -> str:
    """One of `label_texts`, without any hash."""
    return text if text.endswith("}") else text.rpartition(" ")[0]


def from_texts(texts: Sequence[str | None], classes: Sequence[str]) -> Array:
    """The indicators in some `label_texts`, for a model that may have other labels."""
    index, mark, skipped = NameIndex(classes, class_key), f"] {_hash_of(classes)}", 0
    found = np.full((len(texts), len(classes)), NO_LABEL, np.int8)
    for row, text in enumerate(texts):
        if text and text.endswith(mark):
            found[row], cell = 0, dict.fromkeys(json.loads(as_json(text)), True)
        elif text and text.startswith('{"'):
            cell = json.loads(text)
        else:
            skipped, cell = skipped + bool(text), {}
        for name, applies in cell.items():
            if (place := index.find(name)) is not None:
                found[row, place] = applies
    if skipped:
        warn(
            f"The labels of {counted(skipped, 'row')} are left out, since they were given for a "
            "model with other labels. Send them again, now that this one is live."
        )
    return found


def merged_texts(
    readings: Sequence[tuple[Sequence[str], Array]], source: object
) -> tuple[Array, tuple[str, ...]]:
    """The `label_texts` that serve several base models, from each one's labels and rows' texts."""
    spelt = {class_key(name): name for classes, _ in readings for name in classes}
    index = NameIndex(every := list(spelt.values()), class_key)
    found = np.full((len(readings[0][1]), len(every)), NO_LABEL, np.int8)
    for classes, texts in readings:
        own, places = from_texts(texts.tolist(), classes), np.array(list(map(index.find, classes)))
        if (own + found[:, places] == 1).any():
            raise InputError(
                f"{source}: The live base models read these labels differently. Give them by name."
            )
        found[:, places] = np.maximum(found[:, places], own)
    return label_texts(found, every, as_lists=len({_hash_of(one) for one, _ in readings}) == 1)


def _hash_of(classes: Sequence[str]) -> str:
    return sha256(ascii(sorted(map(class_key, classes))).encode()).hexdigest()[:8]
