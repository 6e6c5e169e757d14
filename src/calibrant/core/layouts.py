"""What the names of columns say about the scores in them. Values never decide it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from .errors import InputError
from .names import column_key

Kind = Literal["logits", "probabilities", "log_probabilities", "percentages", "confidence", "votes"]

# In order of preference, where a table has several. `score` does not say what it is.
_STEMS: tuple[tuple[str, Kind | None], ...] = (
    (r"logits?|margins?|log[\s_]?odds", "logits"),
    (r"log[\s_]?prob(?:s|a|ability|abilities)?", "log_probabilities"),
    (r"prob(?:s|a|ability|abilities)?", "probabilities"),
    (r"scores?", None),
)
_ANSWER_COLUMNS = {"predicted", "set", "sets", "accept"}


@dataclass(frozen=True)
class Layout:
    """Where the scores are: one list column, one binary score, or a column per class."""

    columns: list[str]
    kind: Kind | None
    names: tuple[str, ...] = ()
    """The class that each column's name gives, where it gives one."""
    width: int = 1
    """The number of scores in a row."""

    @property
    def has_every_class(self) -> bool:
        """Whether its names promise a score for each class, and not a single one."""
        return len(self.columns) > 1 or column_key(self.columns[0]).endswith("s")


def usual_layouts(columns: Sequence[str]) -> Iterator[Layout]:
    """Each set of columns whose names mark them as scores."""
    for stem, kind in _STEMS:
        pattern = re.compile(rf"\s*(?:{stem})(?:[\s_]+(?P<name>\S.*?))?\s*", re.IGNORECASE)
        found = [match for match in map(pattern.fullmatch, columns) if match]
        if named := [match for match in found if match["name"]]:
            layout = Layout([m.string for m in named], kind, tuple(m["name"] for m in named))
            if len(named) > 1 or len(found) == 1:
                yield layout
        yield from (Layout([match.string], kind) for match in found if not match["name"])
    yield from (
        Layout([name], "confidence") for name in columns if column_key(name) == "confidence"
    )


def best_usual_layout(columns: Sequence[str], wanted: Kind | None) -> Layout | None:
    """Prefer the kind that is wanted, then one that is known, then scores for every class."""
    flagged = "correct" in map(column_key, columns)

    def merit(layout: Layout) -> tuple[bool, ...]:
        is_wanted = wanted is not None and wanted == layout.kind
        if layout.kind == "confidence":
            return (is_wanted, flagged, False, True)
        return (is_wanted, bool(layout.kind), layout.has_every_class, False)

    return max(usual_layouts(columns), key=merit, default=None)


def layout_of(chosen: Sequence[str], columns: Sequence[str]) -> Layout:
    """What the names say of some columns that are known to be the scores."""
    for usual in usual_layouts(columns):
        if set(chosen) <= set(usual.columns):
            names = dict(zip(usual.columns, usual.names, strict=False))
            return Layout(list(chosen), usual.kind, tuple(names[c] for c in chosen if names))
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
    if is_marked and answered:
        raise InputError(
            f"{source} holds a bundle's own answers, as its columns {', '.join(marks)} show. "
            "They are calibrated already. Give the model's raw scores, as they were before "
            "`predict`. To judge the answers as they stand: calibrant evaluate --raw"
        )
