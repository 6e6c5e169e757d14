"""What column names say about the scores in them, by Calibrant's and other tools' conventions."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from typing import Any, Literal

import numpy as np

from ..errors import InputError, listed, warn
from ..names import (
    MISSING,
    NameIndex,
    by_number,
    class_key,
    class_mismatch,
    class_order,
    column_key,
    whole_number,
)
from ..numerics import Array
from ..rows import NO_LABEL
from .arrays import Frame, as_labels, as_names
from .labels import match_labels

Kind = Literal[
    "logits", "probabilities", "log_probabilities", "percentages", "confidence", "votes", "answers"
]

_ANSWER_COLUMNS = {"predicted", "set", "sets", "accept"}


@dataclass(frozen=True)
class Convention:
    """One way to name scores. Its patterns match whole column names, in any letter case."""

    pattern: str
    """Matches the columns of scores. Its group `name` is a column's class."""
    kind: Kind | None
    tool: str = ""
    beside: tuple[str, ...] = ()
    """Patterns of other columns that must be present."""
    answer: str = ""
    """Matches the column of the model's own answer, if that has no usual name."""
    of_answer: bool = False
    """Whether a single score is that of the model's answer, whichever class that is."""
    is_plain: bool = False
    """Whether it is one of Calibrant's own names for scores, which are preferred to others."""
    positions: str = ""
    """Matches a column of labels as positions among the scores, which is preferred to `label`."""


def _or_per_class(stem: str) -> str:
    return rf"(?:{stem})(?:(?:_\s*|\s+)(?P<name>\S.*?))?"


_LOGITS = "logits?|margins?|log_?odds"
_LOGS = "log_?prob(?:s|a|ability|abilities)?"
_PROBABILITIES = "prob(?:s|as?|ability|abilities)?"
_MODELS = "y|(?:y_?)?pred(?:ict|icted|iction)?|y_?hat|class|model"

TRUTHS = (
    "y_?true|(?:true|actual|gold|gt|correct)_?(?:label|class|answer)s?|truth|ground_?truth",
    "targets?|actual|true|gold|y_?(?:test|val|valid)|observed|obs",
    "y|class|outcome",
)
"""Names for the true class other than `label`, the most reliable first."""
FLAGS = "(?:is_?|was_?)?(?:correct|right)"
ANSWERS = (
    r"\.?(?:y_?|model_?)?pred(?:ict|icted|ictions?|s)?(?:_?(?:label|class|answer)s?)?"
    "|y_?hat|(?:model_?)?answer|token"
)

_CONVENTIONS = (
    Convention(_or_per_class(_LOGITS), "logits", is_plain=True),
    Convention(_LOGS, "log_probabilities", beside=("token",), of_answer=True, is_plain=True),
    Convention(_or_per_class(_LOGS), "log_probabilities", is_plain=True),
    Convention(
        _PROBABILITIES,
        "probabilities",
        "Spark",
        ("raw_?prediction",),
        is_plain=True,
        positions="indexed_?label|label_?(?:index|idx)",
    ),
    Convention(_or_per_class(_PROBABILITIES), "probabilities", is_plain=True),
    Convention("confidence", "confidence", is_plain=True),
    Convention(
        "(?:stated|verbali[sz]ed|model|pred)_?conf(?:idence)?|confidence_?score", "confidence"
    ),
    Convention(f"top_?(?:k_?)?{_LOGS}", "log_probabilities"),
    Convention("votes|votes_(?P<name>.+)", "votes"),
    Convention("(?:sampled_?)?answers|samples|(?:answer|sample)_?(?P<name>[0-9]+)", "answers"),
    Convention(
        "prediction_score",
        "probabilities",
        "PyCaret",
        beside=("prediction_label",),
        of_answer=True,
    ),
    Convention("prediction_score_(?P<name>.+)", "probabilities", "PyCaret"),
    Convention("(?-i:Score)_(?P<name>.+)", "probabilities", "PyCaret", ("(?-i:Label)",), "label"),
    Convention("(?-i:Score)", None, "PyCaret", ("(?-i:Label)",), "label"),
    Convention("score", "probabilities", "Hugging Face", ("label", TRUTHS[0]), "label", True),
    Convention("p(?P<name>-?[0-9]+)", "probabilities", "H2O", ("predict",)),
    Convention(r"\.pred_(?P<name>(?!class$).+)", "probabilities", "tidymodels"),
    Convention(_or_per_class(f"(?:{_MODELS})_?{_PROBABILITIES}"), "probabilities"),
    Convention(_or_per_class(f"(?:{_MODELS})_?(?:{_LOGITS})"), "logits"),
    Convention(f"{_PROBABILITIES}(?P<name>[0-9]+)", "probabilities"),
    Convention(_or_per_class("scores?"), None, is_plain=True),
    Convention(_or_per_class(f"(?:{_MODELS})_?scores?"), None),
)
"""In order of preference, where a table has several."""


def _matching(pattern: str, columns: Sequence[str]) -> list[re.Match[str]]:
    spaced = re.sub(r"_(\??)", lambda mark: r"[\s_]" + "*" * len(mark[1]), pattern)
    compiled = re.compile(rf"\s*(?:{spaced})\s*", re.IGNORECASE)
    return [match for match in map(compiled.fullmatch, columns) if match]


def named_like(pattern: str, columns: Sequence[str]) -> list[str]:
    """The columns that a pattern matches in full, in any letter case. `_` also matches a space.

    >>> named_like(TRUTHS[0], ["id", "True Label"])
    ['True Label']
    """
    return [match.string for match in _matching(pattern, columns)]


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
        """Whether its names imply a score for each class, and not a single one."""
        return len(self.columns) > 1 or column_key(self.columns[0]).endswith("s")


def usual_layouts(columns: Sequence[str]) -> Iterator[Layout]:
    """Each set of columns that are named like scores. A column goes to its first convention."""
    free = list(columns)
    for one in _CONVENTIONS:
        if not all(_matching(other, columns) for other in one.beside):
            continue
        found = {m.string: m.groupdict().get("name") for m in _matching(one.pattern, free)}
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

    def preference(layout: Layout) -> tuple[bool, ...]:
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

    return max(usual_layouts(columns), key=preference, default=None)


def layout_of(chosen: Sequence[str], columns: Sequence[str]) -> Layout:
    """The layout of some columns that are known to be the scores."""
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


def in_number_order(names: Sequence[str]) -> list[str]:
    """Sort names that differ only by a count from 0 or 1, and leave any others in their order.

    >>> in_number_order(["class_1", "class_0"]), in_number_order(["v3", "v1"])
    (['class_0', 'class_1'], ['v3', 'v1'])
    """
    numbers = list(map(whole_number, distinguishing_parts(names))) if len(names) > 1 else []
    if set(numbers) not in (set(range(len(names))), set(range(1, len(names) + 1))):
        return list(names)
    return [name for _, name in sorted(zip(numbers, names, strict=True))]


def are_positions(labels: Iterable[str]) -> bool:
    """Whether every label that is given is a whole number."""
    return all(whole_number(one) is not None for one in labels if one.casefold() not in MISSING)


def _shared_start(names: Sequence[str]) -> str:
    pairs = zip(min(names), max(names), strict=False)
    return "".join(letter for letter, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def refuse_answers(layout: Layout, columns: Sequence[str], source: object) -> None:
    """Raise if the scores are a bundle's output, as the columns of its decisions show.

    A model's own logits, or single score, are accepted beside those columns.
    """
    keys = set(map(column_key, columns))
    marks = sorted(keys & {*_ANSWER_COLUMNS, "unfamiliar"})
    is_marked = len(marks) >= (2 if "unfamiliar" in keys else 3)
    is_marked |= {"predicted", "set", "review", "audit"} <= keys  # as a multi-label bundle's are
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


def column_names(scores: Any) -> list[str] | None:
    """The names of a table's columns, if it has names of its own."""
    frame = Frame.of(scores)
    return None if frame is None or frame.is_numbered else frame.columns


def _namings(columns: Sequence[str]) -> list[tuple[str, ...]]:
    """The ways in which columns may be named after classes: `cat`, `logit_cat` or `out_cat`."""
    found = [tuple(columns)]
    if len(columns) > 1:
        found += [layout_of(columns, columns).names, distinguishing_parts(columns)]
    return [names for names in dict.fromkeys(found) if len(set(names)) == len(columns)]


def column_order(columns: Sequence[str], wanted: Sequence[str], what: str = "columns") -> list[int]:
    """Where each wanted name is among a table's columns. Matching by position gives a warning.

    >>> column_order(["fox", "cat"], ["logit_cat", "logit_fox"])
    [1, 0]
    """
    pairs = list(product(_namings(columns), _namings(wanted)))
    for ours, theirs in pairs:
        if (order := class_order(ours, theirs)) is not None:
            return order
    order, ours = list(range(len(columns))), _namings(columns)[-1]
    if is_numbered := set(map(whole_number, ours)) in (set(order), {at + 1 for at in order}):
        order = [ours.index(name) for name in by_number(ours)]
    are_classes = bool(layout_of(columns, columns).kind) and what == "columns"
    for found, theirs in () if is_numbered else pairs[::-1]:
        index = NameIndex(theirs, class_key)
        if are_classes or any(index.find(name) not in (None, at) for at, name in enumerate(found)):
            raise InputError(f"The table {class_mismatch(found, theirs)} Rename its {what}.")
    if len(columns) != len(wanted):
        raise InputError(f"There are {len(columns)} {what}, but the fit saw {len(wanted)}.")
    warn(
        f"The {what} {listed(columns, 3)} do not have the fit's names, so they are taken in its "
        f"order: {listed(wanted, 3)}."
    )
    return order


def in_fitted_order(table: Any, fitted: Sequence[str] | None, what: str = "columns") -> Any:
    """A table's columns in the order that the fit saw, if both have names."""
    frame = Frame.of(table) if fitted else None
    if frame is None or fitted is None or frame.is_numbered:
        return table
    if not all(map(frame.find, fitted)):
        fitted = [frame.columns[at] for at in column_order(frame.columns, fitted, what)]
    return frame.select(fitted) if what == "features" else frame.numbers(fitted)


def classes_in(columns: Sequence[str], labels: Sequence[str]) -> tuple[str, ...] | None:
    """The class that each column is named after, if every label is one of those."""
    given = [label for label in labels if label.casefold() not in MISSING]
    for names in _namings(columns) if len(columns) > 1 else ():
        index = NameIndex(names, class_key)
        if all(index.find(label) is not None for label in given):
            return names
    return None


def label_positions(
    labels: Any, columns: Sequence[str] | None, shape: tuple[int, ...]
) -> tuple[Array, list[Any]]:
    """Each label's column, and the label that stands for each column.

    Labels are names where the `columns` are named after them, and otherwise positions.
    """
    positions = list(range(shape[1]))
    if columns is None or len(columns) != shape[1]:
        return as_labels(labels, *shape), positions
    texts = as_names(labels, "labels", shape[0])
    names = classes_in(columns, distinct := np.unique(texts).tolist())
    are_numbers = np.asarray(labels).dtype.kind in "biuf"
    if names is None and not all(whole_number(class_key(one)) is not None for one in distinct):
        raise InputError(
            f"The labels, such as {listed(distinct, 3)}, do not name the columns "
            f"{listed(columns)}. Name each column after its class, or give labels as positions."
        )
    numbers = [whole_number(name) for name in names or ()]
    # Columns 1 to K may merely be numbered, with labels from 0 of which one happens to be absent.
    if (
        names is None
        or (are_numbers and None in numbers)
        or not _are_unambiguous(numbers, distinct)
    ):
        order = np.array(list(map(list(columns).index, in_number_order(columns))))
        return order[as_labels(labels, *shape)], np.argsort(order).tolist()
    found = match_labels(texts, names, shape[0])
    if (found == NO_LABEL).any():
        raise InputError(f"labels have no value at row {found.argmin()}. Drop such rows.")
    spelt = dict(zip(found.tolist(), np.ravel(labels).tolist(), strict=True))
    usual: Sequence[Any] = numbers if are_numbers else names
    return found, [spelt.get(column, name) for column, name in enumerate(usual)]


def _are_unambiguous(numbers: list[int | None], labels: list[str]) -> bool:
    positions = set(range(len(numbers)))
    return set(numbers) == positions or not set(map(whole_number, labels)) <= positions
