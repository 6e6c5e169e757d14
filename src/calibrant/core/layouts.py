"""What the names of columns say about the scores in them. Values never decide it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from .conventions import CONVENTIONS, FLAGS, Convention, Kind, matching, named_like
from .errors import InputError
from .names import column_key

__all__ = ["Kind", "Layout"]

_ANSWER_COLUMNS = {"predicted", "set", "sets", "accept"}
_UNNAMED = Convention("", None)


@dataclass(frozen=True)
class Layout:
    """Where the scores are: one list column, one binary score, or a column per class."""

    columns: list[str]
    kind: Kind | None
    names: tuple[str, ...] = ()
    """The class that each column's name gives, where it gives one."""
    width: int = 1
    """The number of scores in a row."""
    convention: Convention = _UNNAMED
    is_confidence: bool = False
    """Whether its one score is that of the model's own answer, in whichever unit `kind` says."""
    names_its_cells: bool = False
    """Whether each cell says which class or token its scores are of."""

    @property
    def has_every_class(self) -> bool:
        """Whether its names promise a score for each class, and not a single one."""
        return len(self.columns) > 1 or column_key(self.columns[0]).endswith("s")


def usual_layouts(columns: Sequence[str]) -> Iterator[Layout]:
    """Each set of columns whose names mark them as scores. The first convention to fit has them."""
    free = list(columns)
    for one in CONVENTIONS:
        if not all(matching(other, columns) for other in one.beside):
            continue
        found = {m.string: m.groupdict().get("name") for m in matching(one.pattern, free)}
        named = {column: name for column, name in found.items() if name}
        if len(named) > 1 or (named and len(found) == 1 and one.kind not in ("votes", "answers")):
            yield Layout(list(named), one.kind, _unpadded(list(named.values())), convention=one)
        yield from (Layout([c], one.kind, convention=one) for c in found if c not in named)
        free = [column for column in free if column not in found]


def _unpadded(names: list[str]) -> tuple[str, ...]:
    """`prob__cat` has a long separator, unless other columns show that its class is `_cat`."""
    while all(name[0] in "_ " and len(name) > 1 for name in names):
        names = [name[1:] for name in names]
    return tuple(names)


def best_usual_layout(columns: Sequence[str], wanted: Kind | None) -> Layout | None:
    """Prefer the kind that is wanted, then one that is known, then scores for every class."""
    flagged = bool(named_like(FLAGS, columns))

    def merit(layout: Layout) -> tuple[bool, ...]:
        is_plain, is_confidence = layout.convention.is_plain, layout.kind == "confidence"
        is_known = flagged if is_confidence else bool(layout.kind)
        is_wanted = wanted is not None and wanted == layout.kind
        is_counted = layout.kind in ("votes", "answers")
        return (
            is_wanted and (is_plain or is_counted),
            is_plain and (is_known or wanted is not None),
            is_wanted,
            is_known and not is_counted,
            is_known,
            layout.has_every_class,
            is_confidence,
        )

    return max(usual_layouts(columns), key=merit, default=None)


def layout_of(chosen: Sequence[str], columns: Sequence[str]) -> Layout:
    """What the names say of some columns that are known to be the scores."""
    for usual in usual_layouts(columns):
        if set(chosen) <= set(usual.columns):
            names = dict(zip(usual.columns, usual.names, strict=False))
            own = tuple(names[column] for column in chosen if names)
            return Layout(list(chosen), usual.kind, own, convention=usual.convention)
    return Layout(list(chosen), None, distinguishing_parts(chosen) if len(chosen) > 1 else ())


def distinguishing_parts(columns: Sequence[str]) -> tuple[str, ...]:
    """Drop the words that all the names start or end with.

    >>> distinguishing_parts(["p_cat", "p_cow"]), distinguishing_parts(["out0", "out1"])
    (('cat', 'cow'), ('0', '1'))
    """
    start = _shared_start(columns).rstrip("0123456789")
    if not all(name[len(start) :].isdigit() for name in columns):
        start = re.sub(r"[^\W_]*$", "", start)
    end = re.sub(r"^[^\W_]*", "", _shared_start([name[::-1] for name in columns])[::-1])
    parts = tuple(name.removeprefix(start).removesuffix(end) for name in columns)
    return parts if all(parts) else tuple(columns)


def _shared_start(names: Sequence[str]) -> str:
    pairs = zip(min(names), max(names), strict=False)
    return "".join(letter for letter, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def refuse_answers(layout: Layout, columns: Sequence[str], source: object) -> None:
    """Raise if the scores are a bundle's answers, which its decisions beside them give away.

    A model's own logits, or single score, may stand beside those decisions.
    """
    keys = set(map(column_key, columns))
    marks = sorted(keys & {*_ANSWER_COLUMNS, "unfamiliar"})
    is_marked = len(marks) >= (2 if "unfamiliar" in keys else 3)
    named = layout_of(layout.columns, columns)
    answered = named.kind == "confidence" or (
        named.kind == "probabilities" and (named.has_every_class or bool(named.names))
    )
    if is_marked and answered and named.convention.is_plain:
        raise InputError(
            f"{source} holds a bundle's own answers, as its columns {', '.join(marks)} show. "
            "They are calibrated already. Give the model's raw scores, as they were before "
            "`predict`. To judge the answers as they stand: calibrant evaluate --raw"
        )
