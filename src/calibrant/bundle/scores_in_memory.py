"""Finding the scores in an array or a table, for a fit or for a bundle that has been fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.arrays import as_numbers
from ..core.errors import InputError
from ..core.frames import Frame
from ..core.layouts import Kind, Layout, layout_of, refuse_answers
from ..core.named_scores import column_order
from ..core.names import NameIndex, class_key, class_order
from ..core.numerics import Array
from ..core.score_kinds import Sureness, look_like_probabilities, to_logits
from .prediction import refuse_own_answer


def table_of(scores: Any) -> Frame | None:
    """The scores as a table, if they have names. So does a Series that is named `prob_<class>`."""
    if isinstance(name := getattr(scores, "name", None), str) and layout_of([name], [name]).names:
        scores = {name: scores}
    frame = Frame.of(scores)
    return None if frame is None or frame.is_numbered else frame


@dataclass(frozen=True)
class Scores:
    """A model's scores as they were given, with what is known of their columns."""

    values: Array
    kind: Kind
    names: tuple[str, ...] = ()
    """The class of each column, where the table names it."""
    columns: tuple[str, ...] = ()

    @classmethod
    def of_array(cls, scores: Any, kind: Kind) -> "Scores":
        """Scores whose columns have no names."""
        refuse_own_answer(scores)
        return cls(as_numbers(scores, "scores"), kind)

    @classmethod
    def of_table(cls, frame: Frame, layout: Layout, declared: Kind | None, usual: Kind) -> "Scores":
        """Some columns, of the `declared` kind, or the one that their names say, or the `usual`."""
        refuse_answers(layout, frame.columns, "The table")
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
        return self.values.ndim == 1 or self.values.shape[1:] == (1,)

    def order(self, classes: Sequence[str]) -> list[int]:
        """The column of each class. A single score counts as two, its own class's being last."""
        if self.is_single or len(self.columns) < 2 or self.names == tuple(classes):
            return list(range(len(classes)))
        return class_order(self.names, classes) or column_order(self.columns, classes)

    def logits(self, classes: Sequence[str], positive: str | None) -> Array:
        """float32 logits, with a column for each of these classes in turn."""
        logits, order = to_logits(self.values, self.kind), self.order(classes)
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
        return look_like_probabilities(self.values.ravel() if self.is_single else self.values)
