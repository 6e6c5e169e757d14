"""Suggesting, in an error, settings that would read a file. A guess is never applied silently.

It goes by the columns' names and types. How well the scores predict a column can rule a guess
out, and never makes one.
"""

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import InputError, listed, thread_warnings
from ....core.inputs.arrays import ROUNDING, SUM_TOLERANCE
from ....core.inputs.columns import (
    ANSWERS,
    FLAGS,
    TRUTHS,
    Kind,
    are_positions,
    best_usual_layout,
    classes_in,
    layout_of,
    named_like,
)
from ....core.inputs.multilabel import SET_TASK
from ....core.inputs.plausibility import Plausibility
from ....core.inputs.replies import NOT_OF_THE_ANSWER, first_mentions
from ....core.inputs.score_kinds import sums_differ_from_one
from ....core.inputs.wording import answer_key
from ....core.names import MISSING, class_key, column_key
from ....core.numerics import Array
from ....core.rows import NO_LABEL, Rows
from ....engine.config.data import DataSettings
from ..tables.table import Table, open_table
from .annotations import distinct_labels
from .layout import follows_a_threshold, peek
from .reader import stream_predictions

Guess = dict[str, Any]
"""Some `data` settings. A value of `...` is for the user to fill in."""

_MOST_COLUMNS, _MOST_CLASSES, _MOST_BATCHES = 2000, 1000, 4
_LIKE_A_SCORE = ".*(?:prob|score|logit|conf|pred|risk|margin).*|p|y_?hat"
_LIKE_LABELS = ("*label*", "*target*", "*true*", "y*")
_MOST_TRIES = 12
_BLANKS = {
    "score_columns": "COLUMNS",
    "label": "COLUMN",
    "positive": "CLASS",
    "classes": "FIRST,SECOND,...",
    "label_map": "LABEL=CLASS",
}


@contextmanager
def advising(path: Path, settings: DataSettings, command: Sequence[str] = ()) -> Iterator[None]:
    """Add a suggestion to any `InputError`: options for the `command`, or else for params.yaml."""
    try:
        yield
    except InputError as error:
        if SET_TASK in str(error) or not (guess := _best_guess(path, settings)):
            raise
        blanks = [key for key, value in guess.items() if value is ...]
        guess |= {key: _BLANKS[key] for key in blanks}
        lines = (f"\n  {key}: {json.dumps(v, ensure_ascii=False)}" for key, v in guess.items())
        advice = f"add under `data` in params.yaml:{''.join(lines)}"
        if command:
            words = shlex.join([*(() if blanks else command), *_as_options(guess)])
            advice = f"{'add these options' if blanks else 'try'}:\n  {words}"
        opening = "Going by its columns' names and types, which you should check,"
        if blanks:
            opening = f"Its columns leave {listed(blanks)} open. Fill in the capitals, and"
        raise InputError(f"{error}\n{opening} {advice}") from None


def _best_guess(path: Path, settings: DataSettings) -> Guess | None:
    """The first guess that reads plausible rows, less its needless settings, or one with blanks."""
    if settings.ignore_labels or (settings.is_multilabel) or _first_rows(path, settings, {}):
        return None
    unfinished = list[Guess]()
    with suppress(InputError):
        for guess in islice(_guesses(open_table(path, settings), settings), _MOST_TRIES):
            guess = {
                key: value
                for key, value in guess.items()
                if (given := getattr(settings, key)) != value and not (given and value is ...)
            }
            if ... in guess.values():
                unfinished.append(guess)
            elif rows := _first_rows(path, settings, guess):
                (plausibility := Plausibility(rows.schema)).add(rows)
                if next(plausibility.problems(), None):
                    unfinished.append(
                        guess | {k: ... for k in ("label", "positive") if guess.get(k)}
                    )
                    continue
                for key in list(guess):
                    rest = {other: value for other, value in guess.items() if other != key}
                    guess = rest if _are_alike(_first_rows(path, settings, rest), rows) else guess
                return guess
    return next((guess for guess in unfinished if ... in guess.values()), None)


def _first_rows(path: Path, settings: DataSettings, guess: Guess) -> Rows | None:
    with suppress(InputError), thread_warnings():
        tried = DataSettings(**(settings.model_dump() | guess))
        with closing(stream_predictions(path, tried, answers_ok=True)) as batches:
            rows = next(batches)
        return rows if (rows.labels != NO_LABEL).any() else None
    return None


def _are_alike(rows: Rows | None, other: Rows) -> bool:
    if rows is None or rows.schema != other.schema or len(rows) != len(other):
        return False
    return bool((rows.logits == other.logits).all() and (rows.labels == other.labels).all())


@dataclass
class _Columns:
    """The first rows of each column as numbers, as categories, or both."""

    numbers: dict[str, Array]
    categories: dict[str, Array]

    @property
    def fractions(self) -> list[str]:
        """The columns that could be scores: those with fractions, or lists."""
        return [name for name, v in self.numbers.items() if _has_fractions(v) or v.shape[1] > 1]

    @classmethod
    def of(cls, table: Table, settings: DataSettings) -> "_Columns":
        names = [name for name in table.columns[:_MOST_COLUMNS] if table.columns.count(name) == 1]
        batches, found = list(islice(table.batches(names), _MOST_BATCHES)), cls({}, {})
        for name in names:
            with suppress(InputError):
                found.numbers[name] = np.concatenate(
                    [b.matrix([name], None, True) for b in batches]
                )
            if name in found.numbers and _has_fractions(found.numbers[name]):
                continue
            with suppress(InputError):
                parts = [
                    b.convert(name, partial(distinct_labels, settings=settings)) for b in batches
                ]
                values = np.concatenate([np.array(texts)[which] for texts, which in parts])
                if 1 < len(_classes(values)) <= min(_MOST_CLASSES, max(2, len(values) / 2)):
                    found.categories[name] = values
        return found


def _guesses(table: Table, settings: DataSettings) -> Iterator[Guess]:
    """Settings that the names and types support, the likeliest first."""
    columns = _Columns.of(table, settings)
    for scores in _score_columns(table, settings, columns):
        guess: Guess = {"score_columns": scores}
        labels = {name: v for name, v in columns.categories.items() if name not in scores}
        labels = {name: v for name, v in labels.items() if settings.label in (None, name)} or labels
        if not all(name in columns.numbers for name in scores):
            found = first_mentions(peek(table, scores[0]))
            values = np.array([found.values if found else [1.0]])
            guess["score_kind"] = found.kind if found and found.kind else _kind_of(values)
            keys = set(map(answer_key, found.names if found else ()))
            named = [name for name, values in labels.items() if keys & _keys(values)]
            yield guess | {"label": (label := _only_truth(labels, named))}
            if label in labels and label not in named and are_positions(_classes(labels[label])):
                yield guess | {"label": label, "classes": ...}
            continue
        values = np.hstack([columns.numbers[name] for name in scores])
        if len(scores) == 1 and _kind_of(values) == "votes" and np.ptp(values.sum(axis=1)):
            yield guess | {"score_kind": "answers"}
        guess["score_kind"] = settings.score_kind or _kind_of(values)
        if (
            guess["score_kind"] == "probabilities"
            and scores[1:]
            and sums_differ_from_one(values).any()
        ):
            return  # each is the score of its own label
        if labels and values.shape[1] == 1:
            yield from (guess | more for more in _for_one_score(labels, values[:, 0], scores[0]))
        elif labels:
            yield guess | _for_each_class(labels, values.shape[1], scores)
        for other in _files_like_labels(table.path, settings):
            turned = [{}, {"members_first": True}]
            yield from (guess | {"label": None, "label_file": other} | how for how in turned)
    if columns.fractions and not best_usual_layout(table.columns, None):
        yield {"score_columns": ..., "label": _only_truth(columns.categories, [])}


def _score_columns(table: Table, settings: DataSettings, columns: _Columns) -> Iterator[list[str]]:
    if settings.score_columns:
        yield table.expand(settings.score_columns, "score_columns")
        return
    if usual := best_usual_layout(table.columns, settings.score_kind):
        yield usual.columns
    for values in columns.categories.values():  # columns that are named after a column's values
        keys = set(map(class_key, _classes(values)))
        if len(named := [name for name in columns.numbers if class_key(name) in keys]) > 1:
            yield named
    scores = columns.fractions
    for is_score, run in groupby(table.columns, scores.__contains__):
        yield from _summing_to_one(list(run) if is_score else [], columns)
    for _, alike in groupby(
        scores,
        lambda name: name.rstrip("0123456789").rpartition("_")[0] or name.rstrip("0123456789"),
    ):
        if len(group := list(alike)) > 1 and any(
            classes_in(group, _classes(values)) for values in columns.categories.values()
        ):
            yield group
    likely = named_like(_LIKE_A_SCORE, list(columns.numbers)) or scores
    likely = [name for name in likely if name in scores or name not in columns.categories]
    replies = [
        name
        for name in table.columns[:50]
        if first_mentions(peek(table, name)) and not NOT_OF_THE_ANSWER.fullmatch(column_key(name))
    ]
    yield from (names for names in (likely, replies) if len(names) == 1)


def _summing_to_one(run: list[str], columns: _Columns) -> Iterator[list[str]]:
    for start in range(len(run)):
        totals = np.cumsum([columns.numbers[name][:100, 0] for name in run[start:]], axis=0)
        for end in np.flatnonzero((np.abs(totals - 1) <= SUM_TOLERANCE).all(axis=1))[-1:]:
            yield from [run[start : start + end + 1]] * bool(end)


def _kind_of(values: Array) -> Kind:
    known, sums = values[np.isfinite(values)], np.nansum(values, axis=1)
    low, high, is_single = known.min(initial=0), known.max(initial=0), values.shape[1] == 1
    if high <= ROUNDING:
        return "log_probabilities"
    if low < -ROUNDING:
        return "logits"
    if high <= 1 + ROUNDING:
        return "probabilities"
    if high <= 100 if is_single else np.allclose(sums, 100, SUM_TOLERANCE):
        return "percentages"
    return "logits" if is_single or _has_fractions(known) else "votes"


def _for_one_score(labels: dict[str, Array], score: Array, column: str) -> Iterator[Guess]:
    for flag in named_like(FLAGS, list(labels)):
        is_a_share = _kind_of(score[:, None]) == "probabilities"
        yield {"label": flag} | (
            {"score_kind": "confidence"} if is_a_share else {"predicted": flag}
        )
    answers = _predictions(labels)
    if not answers and column.lower() == "score" and len(labels) > 1:  # as PyCaret names them
        answers = named_like("(?-i:Label)", list(labels))
    cut = [name for name, values in labels.items() if follows_a_threshold(score, values)]
    rest = {name: values for name, values in labels.items() if name not in (*answers, *cut)}
    if len(answers) == 1 and not cut:
        alike = [name for name, values in rest.items() if _keys(values) & _keys(labels[answers[0]])]
        label = _only_truth(rest, alike)
        yield {"label": label, "predicted": answers[0]} | (
            {} if label in (*alike, ...) else {"label_map": ...}
        )
    pairs = [name for name, values in rest.items() if len(_classes(values)) == 2]
    predicted = [_keys(labels[name]) for name in answers]
    label = _only_truth(
        rest,
        [n for n in pairs if column_key(n) in column_key(column) or _keys(rest[n]) in predicted],
    )
    positives = [
        *layout_of([column], [column]).names,
        *(labels[name][score.argmax()] for name in cut),
        "1",
    ]
    classes = {
        class_key(name): name for name in (_classes(rest[label]) if label in rest else ["1"])
    }
    known = (classes[key] for name in positives if (key := class_key(str(name))) in classes)
    is_flag = classes.keys() <= {"-1", "0", "1"}
    yield {"label": label, "positive": next(known, ...) if is_flag or positives[1:] else ...}


def _for_each_class(labels: dict[str, Array], width: int, scores: list[str]) -> Guess:
    answers = _predictions(labels)
    answers += named_like(layout_of(scores, [*scores, *labels]).convention.answer, list(labels))
    seen = {name: _classes(values) for name, values in labels.items() if name not in answers}
    named = [name for name in seen if classes_in(scores, seen[name])]
    label = _only_truth(seen, named or [name for name in seen if len(seen[name]) == width])
    if label not in seen or label in named:
        return {"label": label}
    if not are_positions(seen[label]):
        return {"label": label, "label_map" if scores[1:] else "classes": ...}
    return {"label": label} | ({"first_label": 1} if str(width) in _keys(labels[label]) else {})


def _predictions(columns: Iterable[str]) -> list[str]:
    return [name for name in named_like(ANSWERS, list(columns)) if column_key(name) != "answer"]


def _only_truth(columns: Iterable[str], fitting: list[str]) -> Any:
    """The one column that is named like the truth, or else whose values fit. Otherwise `...`."""
    named = named_like("|".join(["labels?", *TRUTHS]), list(columns))
    found = [name for name in named if name in fitting] or named or fitting
    return found[0] if len(found) == 1 else ...


def _keys(values: Array) -> set[str]:
    return set(map(answer_key, _classes(values)))


def _files_like_labels(path: Path, settings: DataSettings) -> list[str]:
    named = [settings.label] if settings.label and Path(settings.label).is_file() else []
    beside = (
        file for like in _LIKE_LABELS for file in sorted(path.parent.glob(like + path.suffix))
    )
    found = [str(file) for file in beside if file != path and path.suffix == ".npy"]
    return [settings.label_file] if settings.label_file else named or list(dict.fromkeys(found))


def _classes(values: Array) -> list[str]:
    return [name for name in np.unique(values).tolist() if name.casefold() not in MISSING]


def _has_fractions(values: Array) -> bool:
    return bool((values[np.isfinite(values)] % 1).any())


def _as_options(guess: Guess) -> Iterator[str]:
    for key, value in guess.items():
        name, items = f"--{key.replace('_', '-')}", value if isinstance(value, list) else [value]
        if isinstance(value, dict):
            yield from (part for old, new in value.items() for part in (name, f"{old}={new}"))
            continue
        if value is True:
            yield name
            continue
        texts = ["" if item is None else str(item) for item in items]
        for text in texts if any("," in text for text in texts) else [",".join(texts)]:
            yield from [f"{name}={text}"] if text.startswith("-") else [name, text]
