"""Layouts whose cells name their scores. Files and tables in memory are both read by these."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .conventions import Kind
from .layouts import Layout
from .mentions import NAME_LISTS, Mentions, mentions_in
from .names import NameIndex, column_key

FIRST_CELLS = 20

Peek = Callable[[str], Sequence[Any]]
"""Gives a column's first cells as Python's objects."""


def first_mentions(cells: Sequence[Any]) -> Mentions | None:
    """What the first of some cells names, if they name their scores. A call may have failed."""
    return next((found for cell in cells for found in mentions_in(cell)), None)


def in_cells(
    layout: Layout, declared: Kind | None, columns: Sequence[str], peek: Peek
) -> Layout | None:
    """The layout with its kind settled, if its cells name their scores or are answers."""
    own, found = layout.columns, None
    if len(own) == 1:
        own = _with_its_names(own[0], columns, peek)
        found = first_mentions(joined(own, list(map(peek, own)), None))
    if found is None and "answers" not in (layout.kind, declared):
        return None
    kind = layout.kind
    if found and (found.kind == "answers" or kind in (None, "confidence")):
        kind = found.kind
    elif found and kind == "answers":
        kind = found.kind or "votes"  # counts, by name
    if declared and (declared, kind) != ("votes", "answers"):
        kind = declared
    if found is None and kind != "answers":
        return None
    return replace(layout, columns=own, kind=kind, names=(), names_its_cells=True)


def joined(columns: Sequence[str], parts: Sequence[Sequence[Any]], kind: Kind | None) -> list[Any]:
    """One cell for each row, from the cells of a layout's columns."""
    if len(parts) == 1:
        return list(parts[0])
    rows = zip(*parts, strict=True)
    if kind == "answers":
        return list(rows)
    return [{"labels": names, columns[1].removeprefix("top_"): values} for names, values in rows]


def _with_its_names(column: str, columns: Sequence[str], peek: Peek) -> list[str]:
    """A column of lists, after the one that names their positions in each row if there is one."""
    places = map(NameIndex(columns, column_key).find, NAME_LISTS)
    for names in (columns[at] for at in places if at is not None and columns[at] != column):
        found, both = first_mentions(peek(names)), [names, column]
        if found and found.kind == "answers":
            cells = joined(both, list(map(peek, both)), None)
            if all(first_mentions([cell]) for cell in cells):
                return both
    return [column]
