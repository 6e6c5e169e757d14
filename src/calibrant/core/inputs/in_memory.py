"""Arrays and tables in memory as a source: their scores, and their other columns."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, warn
from ..names import NameIndex, class_key, class_order
from ..numerics import Array
from .answers import ClassTotals
from .arrays import Frame, Origin, as_cells, as_names, as_numbers
from .columns import Kind, Layout, column_order, in_number_order, layout_of, refuse_answers
from .features import has_category_type, is_mostly_text, parse_numbers
from .multilabel import label_logits
from .reader import Column, Source
from .replies import FIRST_CELLS, in_cells, joined
from .score_kinds import (
    Certainty,
    average_members,
    look_like_probabilities,
    to_logits,
    warn_if_answers,
)
from .wording import Wording


class ArrayColumn(Column):
    """A list, array, Series or tensor with one value per row."""

    def __init__(self, values: Any, name: str, rows: int) -> None:
        super().__init__(name)
        self._values, self._rows = values, rows

    def text(self) -> Array:
        return as_names(self._values, self.name, self._rows)

    def numbers(self) -> Array:
        try:
            numbers = as_numbers(self._values, self.name)
        except InputError:
            with self.locating():
                return parse_numbers(self.text())
        return as_cells(numbers, self.name, self._rows).astype(np.float64)

    def times(self) -> Array:
        times = np.asarray(self._values)
        if times.dtype.kind in "UO" and times.size and "-" in str(times.flat[0])[1:]:
            with suppress(ValueError, TypeError):  # anything but ISO dates is refused below
                times = times.astype("datetime64[us]")
        if times.dtype.kind == "M":
            times = (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        times = as_numbers(times, self.name).astype(np.float64)
        if times.shape != (self._rows,) or not np.isfinite(times).all():
            raise InputError(
                f"{self.name} must be {self._rows} numbers or dates with no zone, none missing."
            )
        return times

    def cells(self) -> Any:
        values = self._values
        if hasattr(values, "detach"):
            values = as_numbers(values, self.name)
        elif hasattr(values, "toarray"):  # a sparse matrix, as `MultiLabelBinarizer` can give
            values = values.toarray()
        frame = Frame.of(values)
        if (count := len(frame.column(frame.columns[0]) if frame else values)) != self._rows:
            raise InputError(f"{self.name} have {count:,} rows, and the scores {self._rows:,}.")
        return values

    def holds_text(self) -> bool:
        is_numeric = as_cells(self._values, self.name, self._rows).dtype.kind in "biuf"
        return has_category_type(self._values) or (not is_numeric and is_mostly_text(self.text()))


def array_source(
    rows: int,
    columns: Mapping[str, Any],
    segments: Mapping[str, Any],
    tables: Sequence[Any],
    column_type: type[ArrayColumn] = ArrayColumn,
) -> Source:
    """A source of the `columns` that are not None. Extra columns are looked up in the `tables`."""
    if not rows:
        raise InputError("There are no rows. Give at least one.")

    def find(name: str) -> Column:
        for frame in filter(None, map(Frame.of, tables)):
            if frame.find(name):
                return column_type(frame.column(name), f"extra[{name!r}]", rows)
        raise InputError(
            f"extra: Each row's {name!r} is needed. Give extra={{{name!r}: ...}}, or a table of "
            "scores with that column."
        )

    return Source(
        rows,
        {field: column_type(v, field, rows) for field, v in columns.items() if v is not None},
        {name: column_type(v, f"segments[{name!r}]", rows) for name, v in segments.items()},
        find,
    )


class _CalibratedMemory(np.ndarray):
    """The exporter of the memory that a bundle's answers view."""


def mark_calibrated(values: Array) -> Array:
    """A plain array over the same memory, which `refuse_calibrated` recognises by its `base`.

    Slices keep the mark, and copies and arithmetic lose it. The memoryview stops NumPy from
    shortening the chain of bases.

    >>> marked = mark_calibrated(np.array([[0.2, 0.8]]))
    >>> type(marked) is np.ndarray, is_calibrated(marked[:, 1]), is_calibrated(marked.copy())
    (True, True, False)
    """
    return np.asarray(values.view(_CalibratedMemory).data)


def is_calibrated(values: Any) -> bool:
    """Whether an array is a view of one that `mark_calibrated` returned."""
    while isinstance(values, np.ndarray):
        values = values.base
    return isinstance(values, memoryview) and isinstance(values.obj, _CalibratedMemory)


def refuse_calibrated(scores: Any) -> None:
    """Raise if the scores are a `Prediction`, its probabilities or confidence, or a slice."""
    if is_calibrated(getattr(scores, "probabilities", scores)):
        raise InputError(
            "These scores are a bundle's own answers, so they are calibrated already. Give the "
            "model's raw scores. To judge the answers as they stand, use calibrant.metrics."
        )


def table_of(scores: Any) -> Frame | None:
    """The scores as a table, if they have column names. A Series named `prob_<class>` does."""
    if isinstance(name := getattr(scores, "name", None), str) and layout_of([name], [name]).names:
        scores = {name: scores}
    frame = Frame.of(scores)
    return None if frame is None or frame.is_numbered else frame


def named_cells(
    scores: Any, frame: Frame | None, layout: Layout | None, declared: Kind | None
) -> tuple[list[Any], Kind | None] | None:
    """Each row's cell and their kind, if the rows name their scores or are lists of answers."""
    if isinstance(scores, np.ndarray) and scores.dtype.kind == "f" and declared != "answers":
        return None
    if frame is None:
        frame, layout = Frame({"": scores}, [""]), Layout([""], None)
    if layout is None:
        return None

    def cells_of(column: str, rows: slice = slice(FIRST_CELLS)) -> list[Any]:
        values = frame.column(column)
        is_numeric = getattr(getattr(values, "dtype", None), "kind", "") not in ("O", "U")
        if isinstance(values, list | tuple):
            return list(values[rows])
        if hasattr(values, "to_pylist"):
            return values[rows].to_pylist()
        if is_numeric and "answers" not in (declared, layout.kind):
            return []
        return np.asarray(values)[rows].tolist()

    def peek(column: str) -> list[Any]:
        cells = cells_of(column)
        return [] if not layout.columns[0] and all(map(_are_numbers, cells)) else cells

    if (found := in_cells(layout, declared, frame.columns, peek)) is None:
        return None
    parts = [cells_of(column, slice(None)) for column in found.columns]
    return joined(found.columns, parts, found.kind), found.kind


def _are_numbers(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], float | int)


class Scores(NamedTuple):
    """A model's scores as they were given, with what is known of their columns."""

    values: Array
    kind: Kind
    names: tuple[str, ...] = ()
    """The class of each column, where the table names it."""
    columns: tuple[str, ...] = ()
    masks: bool = False
    """Whether a log-probability of -inf rules its class out."""
    is_multilabel: bool = False

    @classmethod
    def of_cells(
        cls,
        cells: list[Any],
        kind: Kind,
        classes: Sequence[str],
        wording: Wording,
        masks: bool = False,
        needs_answers: bool = False,
    ) -> "Scores":
        """Rows that name their scores."""
        values = (totals := ClassTotals(classes, kind, wording, masks)).scores(cells)
        problems = list(totals.problems("If those stand for classes, name the classes after them."))
        if needs_answers and problems and len(totals.unseen) == len(classes):
            raise InputError(" ".join(problems))
        for problem in problems:
            warn(problem)
        return cls(values, kind, tuple(classes), masks=masks)

    @classmethod
    def of_array(cls, scores: Any, kind: Kind) -> "Scores":
        """Scores whose columns have no names."""
        refuse_calibrated(scores)
        return cls(as_numbers(scores, "scores"), kind)

    @classmethod
    def of_table(cls, frame: Frame, layout: Layout, declared: Kind | None, usual: Kind) -> "Scores":
        """A table's scores. Their kind is as `declared`, or as their names say, or the `usual`."""
        refuse_answers(layout, frame.columns, "The table")
        if layout.convention.of_answer and declared is None and usual == "logits":
            raise InputError(
                f"{layout.columns[0]!r} is the confidence in the model's own answer. Pass it with "
                'kind="confidence", and as labels whether each answer was right.'
            )
        values = frame.numbers(layout.columns)
        scores = cls(values, declared or layout.kind or usual, layout.names, tuple(layout.columns))
        # `np.log(table)` keeps the names of the probabilities that it was taken of.
        is_logged = scores.kind == "probabilities" and values.max(initial=0) <= 0 and values.any()
        if is_logged and declared is None and usual == "logits" and not scores.is_single:
            return scores._replace(kind="logits")
        return scores

    @property
    def is_single(self) -> bool:
        """Whether there is one score per row, which stands for one of two classes."""
        return self.values.ndim == 1 or self.values.shape[-1] == 1

    @property
    def members(self) -> int:
        """The number of ensemble members, or 0 for a single model."""
        return self.values.shape[1] if self.values.ndim == 3 and self.values.shape[1] > 1 else 0

    def disagreement(self) -> Array:
        """The members' mutual information for each row."""
        return average_members(self.values, self.kind)[1]

    def order(self, classes: Sequence[str]) -> list[int]:
        """The column of each class. A single score counts as two columns, and is the second."""
        if self.is_single or len(self.columns) < 2 or self.names == tuple(classes):
            return list(range(len(classes)))
        return class_order(self.names, classes) or column_order(self.columns, classes)

    def is_in_order(self, classes: Sequence[str]) -> bool:
        """Whether the columns' own order, or that of their numbers, is that of these classes."""
        own = [classes[at] for at in np.argsort(self.order(classes))]
        return list(classes) == (in_number_order(own) if len(self.columns) > 1 else own)

    def logits(self, classes: Sequence[str], positive: str | None) -> Array:
        """float32 logits, with their columns in the order of these classes."""
        is_masked = self.masks and self.kind == "log_probabilities"
        if self.is_multilabel:
            logits = label_logits(self.values, self.kind, Origin("scores"))
        else:
            logits = to_logits(self.values, "logits" if is_masked else self.kind)
        if self.kind == "votes":
            warn_if_answers(self.values.reshape(-1, self.values.shape[-1]))
        order = self.order(classes)
        if self.is_single and len(classes) != 2:
            raise InputError(
                f"One score per row suits two classes, and there are {len(classes)}. Give shape "
                f"(n, {len(classes)}), and wrap a single row in a list, or use table.iloc[[0]]."
            )
        if logits.shape[1] != len(classes):
            raise InputError(
                f"scores have {logits.shape[1]} columns, but the fit saw {len(classes)}."
            )
        if self.is_single and (stands_for := next(iter(self.names), positive)) is not None:
            if (place := NameIndex(classes, class_key).find(stands_for)) is None:
                raise InputError(f"The score is of {stands_for!r}, which is not one of {classes}.")
            order = [0, 1] if place else [1, 0]
        return logits if order == sorted(order) else logits.take(order, axis=1)

    def look_like_probabilities(self) -> Certainty:
        """Whether values that were given as logits or percentages look like probabilities."""
        if self.kind not in ("logits", "percentages"):
            return "no"
        rows = self.values.reshape(-1, self.values.shape[-1])
        are_separate = self.is_single or self.is_multilabel
        return look_like_probabilities(self.values.ravel() if are_separate else rows)
