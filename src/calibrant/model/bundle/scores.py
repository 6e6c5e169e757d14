"""Finding the scores in an array or a table, for a fit or for a bundle that has been fitted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core.errors import InputError, warn
from ...core.inputs.answers import ClassTotals
from ...core.inputs.arrays import Frame, as_numbers
from ...core.inputs.columns import Kind, Layout, column_order, layout_of, refuse_answers
from ...core.inputs.replies import FIRST_CELLS, in_cells, joined
from ...core.inputs.score_kinds import Sureness, look_like_probabilities, of_members, to_logits
from ...core.names import NameIndex, class_key, class_order
from ...core.numerics import Array
from .prediction import refuse_own_answer


def table_of(scores: Any) -> Frame | None:
    """The scores as a table, if they have names. So does a Series that is named `prob_<class>`."""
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


@dataclass(frozen=True)
class Scores:
    """A model's scores as they were given, with what is known of their columns."""

    values: Array
    kind: Kind
    names: tuple[str, ...] = ()
    """The class of each column, where the table names it."""
    columns: tuple[str, ...] = ()
    masks: bool = False
    """Whether a log-probability of -inf rules its class out."""

    @classmethod
    def of_cells(
        cls,
        cells: list[Any],
        kind: Kind,
        classes: Sequence[str],
        renames: Mapping[str, str] | None = None,
        masks: bool = False,
    ) -> "Scores":
        """Rows that name their scores."""
        values = (tally := ClassTotals(classes, kind, renames, masks)).scores(cells)
        for doubt in tally.doubts("If those stand for classes, name the classes after them."):
            warn(doubt)
        return cls(values, kind, tuple(classes), masks=masks)

    @classmethod
    def of_array(cls, scores: Any, kind: Kind) -> "Scores":
        """Scores whose columns have no names."""
        refuse_own_answer(scores)
        return cls(as_numbers(scores, "scores"), kind)

    @classmethod
    def of_table(cls, frame: Frame, layout: Layout, declared: Kind | None, usual: Kind) -> "Scores":
        """Some columns, of the `declared` kind, or the one that their names say, or the `usual`."""
        refuse_answers(layout, frame.columns, "The table")
        if layout.convention.of_answer and declared is None and usual == "logits":
            raise InputError(
                f"{layout.columns[0]!r} is the confidence in the model's own answer. Pass it with "
                'kind="confidence", and as labels whether each answer was right.'
            )
        values = frame.numbers(layout.columns)
        scores = cls(values, declared or layout.kind or usual, layout.names, tuple(layout.columns))
        # `np.log(table)` keeps the names of the probabilities that it was taken of.
        is_logged = scores.kind == "probabilities" and values.max(initial=0) <= 0
        if is_logged and declared is None and usual == "logits" and not scores.is_single:
            return replace(scores, kind="logits")
        return scores

    @property
    def is_single(self) -> bool:
        """Whether there is one score a row, which stands for one of two classes."""
        return self.values.ndim == 1 or self.values.shape[-1] == 1

    @property
    def members(self) -> int:
        """How many sets of scores each row has, if it has several."""
        return self.values.shape[1] if self.values.ndim == 3 and self.values.shape[1] > 1 else 0

    def disagreement(self) -> Array:
        """How far each row's members differ."""
        return of_members(self.values, self.kind)[1]

    def order(self, classes: Sequence[str]) -> list[int]:
        """The column of each class. A single score counts as two, its own class's being last."""
        if self.is_single or len(self.columns) < 2 or self.names == tuple(classes):
            return list(range(len(classes)))
        return class_order(self.names, classes) or column_order(self.columns, classes)

    def logits(self, classes: Sequence[str], positive: str | None) -> Array:
        """float32 logits, with a column for each of these classes in turn."""
        is_masked = self.masks and self.kind == "log_probabilities"
        logits = to_logits(self.values, "logits" if is_masked else self.kind)
        order = self.order(classes)
        if self.is_single and len(classes) != 2:
            raise InputError(
                f"One score a row suits two classes, and there are {len(classes)}. Give shape "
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

    def look_like_probabilities(self) -> Sureness:
        """Whether values that were given as logits or percentages belie that."""
        if self.kind not in ("logits", "percentages"):
            return "no"
        rows = self.values.reshape(-1, self.values.shape[-1])
        return look_like_probabilities(self.values.ravel() if self.is_single else rows)
