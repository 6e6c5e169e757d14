"""Finding the scores in an array or a table, for a fit or for a bundle that has been fitted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.arrays import as_numbers
from ..core.errors import InputError, caution
from ..core.frames import Frame
from ..core.layouts import Kind, Layout, layout_of, refuse_answers
from ..core.mentions import mentions_in
from ..core.named_scores import column_order
from ..core.names import NameIndex, class_key, class_order
from ..core.numerics import Array
from ..core.score_kinds import Sureness, look_like_probabilities, of_members, to_logits
from ..core.tokens import Tally
from .prediction import refuse_own_answer

_FIRST_CELLS = 20
_FEWEST_TO_JUDGE = 20


def table_of(scores: Any) -> Frame | None:
    """The scores as a table, if they have names. So does a Series that is named `prob_<class>`."""
    if isinstance(name := getattr(scores, "name", None), str) and layout_of([name], [name]).names:
        scores = {name: scores}
    frame = Frame.of(scores)
    return None if frame is None or frame.is_numbered else frame


def named_cells(scores: Any, frame: Frame | None, layout: Layout | None) -> list[Any] | None:
    """Each row's cell, if the rows name their scores: as mappings, pairs, or lists of answers."""
    if frame is not None:
        scores = frame.column(layout.columns[0]) if layout and len(layout.columns) == 1 else None
    if not isinstance(scores, list | tuple):
        is_text = getattr(getattr(scores, "dtype", None), "kind", "") in ("O", "U")
        scores = scores.tolist() if is_text else []
    cells = (cell for cell in scores[:_FIRST_CELLS] if not _are_numbers(cell))
    return list(scores) if any(next(mentions_in(cell), None) for cell in cells) else None


def kind_of(cells: list[Any], layout: Layout | None) -> Kind | None:
    """The kind that such cells' keys declare, or else their column's name."""
    own = next(found.kind for cell in cells for found in mentions_in(cell))
    named = layout.kind if layout else None
    return own if own == "answers" else named or own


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
    ) -> "Scores":
        """Rows that name their scores."""
        kind = "answers" if kind == "votes" and kind_of(cells, None) == "answers" else kind
        values = (tally := Tally(classes, kind, renames)).scores(cells)
        for doubt in tally.doubts() if len(cells) >= _FEWEST_TO_JUDGE else ():
            caution(f"{doubt} Name the classes as the model writes them.")
        return cls(values, kind, tuple(classes))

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
                f"(n, {len(classes)}), and wrap a single row in a list."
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
