"""Finding which columns hold the scores, and of what kind. Values never decide it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from ...config.data import DataSettings, option
from ...core.errors import InputError
from .annotations import label_column
from ..tables.cells import as_matrix, holds_lists
from .labels import CONFIDENCE_CLASSES
from ...core.names import column_key
from ..tables.table import Table

Kind = Literal["logits", "probabilities", "log_probabilities", "percentages", "confidence"]

MOST_CLASSES = 100_000

# In order of preference, where a file has several. `score` does not say what it is.
_STEMS: tuple[tuple[str, Kind | None], ...] = (
    (r"logits?|margins?|log[\s_]?odds", "logits"),
    (r"log[\s_]?prob(?:s|a|ability|abilities)?", "log_probabilities"),
    (r"prob(?:s|a|ability|abilities)?", "probabilities"),
    (r"scores?", None),
)


@dataclass(frozen=True)
class Layout:
    """Where the scores are: one list column, one binary score, or a column per class."""

    columns: list[str]
    kind: Kind | None
    names: tuple[str, ...] = ()
    """The class that each column's name gives, where it gives one."""
    width: int = 1
    """The number of scores in a row."""


def list_width(table: Table, column: str) -> int | None:
    """The length of a column's first list, or None when it holds single values."""
    batch = next(table.batches([column]))
    if not batch.convert(column, holds_lists):
        return None
    return batch.convert(column, lambda lists: as_matrix(lists.slice(0, 1), None)).shape[1]


def has_scores(table: Table, settings: DataSettings) -> bool:
    """Whether the table has any of the columns that the settings, or the defaults, call scores."""
    if settings.score_columns:
        return any(table.glob(pattern) for pattern in settings.score_columns)
    return any(_usual_layouts(table))


def find_layout(table: Table, settings: DataSettings) -> Layout:
    """The layout that the settings name, or else the best of those that the column names show."""
    layout = _named(table, settings) if settings.score_columns else _best_usual(table, settings)
    kind = settings.score_kind or layout.kind
    if kind is None:
        raise InputError(
            f"{table.path}: the name {layout.columns[0]!r} does not say what the scores are. Set "
            f"{option('score_kind')} to logits, probabilities, log_probabilities, percentages, "
            "or confidence (the chance that the model's own answer is right)."
        )
    width = len(layout.columns)
    if width == 1:
        width = list_width(table, layout.columns[0]) or 1
    if width > MOST_CLASSES:
        raise InputError(f"{table.path} has {width:,} classes, and the limit is {MOST_CLASSES:,}.")
    if kind == "confidence":
        _check_confidence(table, settings, width)
    names = layout.names if len(layout.names) == width else ()
    return replace(layout, kind=kind, width=width, names=names)


def _usual_layouts(table: Table) -> Iterator[Layout]:
    for stem, kind in _STEMS:
        pattern = re.compile(rf"\s*(?:{stem})(?:[\s_]+(?P<name>\S.*?))?\s*", re.IGNORECASE)
        found = [match for match in map(pattern.fullmatch, table.columns) if match]
        if named := [match for match in found if match["name"]]:
            layout = Layout([m.string for m in named], kind, tuple(m["name"] for m in named))
            if len(named) > 1 or len(found) == 1:
                yield layout
        yield from (Layout([match.string], kind) for match in found if not match["name"])
    if confidence := table.find("confidence"):
        yield Layout([confidence], "confidence")


def _best_usual(table: Table, settings: DataSettings) -> Layout:
    wanted = settings.score_kind
    if settings.classes == list(CONFIDENCE_CLASSES):
        wanted = wanted or "confidence"
    flagged = table.find("correct") is not None

    def merit(layout: Layout) -> tuple[bool, ...]:
        """A kind that is asked for, then one that is known, then scores for every class."""
        if layout.kind == "confidence":
            return (wanted == "confidence", flagged, False, True)
        several = len(layout.columns) > 1 or column_key(layout.columns[0]).endswith("s")
        return (wanted is not None and wanted == layout.kind, bool(layout.kind), several, False)

    best = max(_usual_layouts(table), key=merit, default=None)
    if best is None:
        raise InputError(
            f"{table.path} has no scores: no `logits` or `probabilities` list, no `logit_<class>` "
            f"or `prob_<class>` columns, and no `confidence`. Set {option('score_columns')} to "
            f"some of its columns ({', '.join(map(repr, table.columns[:25]))}). If a CSV's "
            f"names are others, set {option('header_line')} or {option('delimiter')}."
        )
    return best


def _named(table: Table, settings: DataSettings) -> Layout:
    others = [settings.label or "label", settings.id or "id", *settings.segments]
    others += filter(None, (settings.weight, settings.group, settings.time))
    taken = set(filter(None, map(table.find, others)))
    columns = table.expand(settings.score_columns, "score_columns", taken)
    for usual in _usual_layouts(table):
        if set(columns) <= set(usual.columns):
            names = dict(zip(usual.columns, usual.names, strict=False))
            return Layout(columns, usual.kind, tuple(names[c] for c in columns if names))
    return Layout(columns, None, _distinguishing_parts(columns) if len(columns) > 1 else ())


def _distinguishing_parts(columns: list[str]) -> tuple[str, ...]:
    """Drop the words that all the names start or end with.

    >>> _distinguishing_parts(["p_cat", "p_cow"]), _distinguishing_parts(["out0", "out1"])
    (('cat', 'cow'), ('0', '1'))
    """
    start = _shared_start(columns).rstrip("0123456789")
    if not all(name[len(start) :].isdigit() for name in columns):
        start = re.sub(r"[^\W_]*$", "", start)
    end = re.sub(r"^[^\W_]*", "", _shared_start([name[::-1] for name in columns])[::-1])
    parts = tuple(name.removeprefix(start).removesuffix(end) for name in columns)
    return parts if all(parts) else tuple(columns)


def _shared_start(names: list[str]) -> str:
    pairs = zip(min(names), max(names), strict=False)
    return "".join(letter for letter, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _check_confidence(table: Table, settings: DataSettings, width: int) -> None:
    if width > 1:
        raise InputError(
            f"{table.path}: a confidence is one number, but there are {width} in each row. "
            f"Check {option('score_kind')} and {option('score_columns')}."
        )
    label = label_column(table, settings, confidence=True)
    if label and label != table.find("correct") and not settings.score_kind:
        raise InputError(
            f"{table.path} has a confidence and {label!r}, but no column `correct`. Set "
            f"{option('score_kind')} to confidence if {label!r} says whether the model was right, "
            "or to probabilities if the confidence is the probability of the positive class."
        )
