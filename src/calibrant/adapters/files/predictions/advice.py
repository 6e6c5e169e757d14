"""Suggesting, in an error, settings that would read a file. A guess is never applied silently."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import InputError, thread_warnings
from ....core.inputs.answers import answer_key
from ....core.inputs.arrays import ROUNDING, SUM_TOLERANCE
from ....core.inputs.columns import (
    ANSWERS,
    FLAGS,
    TRUTHS,
    Kind,
    best_usual_layout,
    classes_in,
    layout_of,
    named_like,
)
from ....core.inputs.replies import first_mentions, mentions_in
from ....core.names import MISSING, by_number, class_key
from ....core.numerics import Array
from ....core.rows import NO_LABEL, Rows
from ....engine.config.data import DataSettings
from ..cells import as_objects
from ..tables.table import Table, open_table
from .annotations import distinct_labels
from .layout import follows_a_threshold, peek
from .reader import stream_predictions

Guess = dict[str, Any]
"""Some `data` settings."""

_MOST_COLUMNS, _MOST_CLASSES, _MOST_BATCHES = 2000, 1000, 4
_LIKE_A_SCORE = ".*(?:prob|score|logit|conf|pred|risk|margin).*|p|y_?hat"
_LIKE_LABELS = ("*label*", "*target*", "*true*", "y*")
_MOST_TRIES = 12


@contextmanager
def advising(path: Path, settings: DataSettings, command: Sequence[str] = ()) -> Iterator[None]:
    """Add a suggestion to any `InputError`: options for the `command`, or else for params.yaml."""
    try:
        yield
    except InputError as error:
        if not (guess := _working_guess(path, settings)):
            raise
        if command:
            advice = f"try:\n  {shlex.join([*command, *_as_options(guess)])}"
        else:
            lines = (f"\n  {key}: {json.dumps(v, ensure_ascii=False)}" for key, v in guess.items())
            advice = f"add under `data` in params.yaml:{''.join(lines)}"
        raise InputError(
            f"{error}\nGoing by its values, which you should check, {advice}"
        ) from None


def _working_guess(path: Path, settings: DataSettings) -> Guess | None:
    """The first guess that reads labelled rows, without the settings that make no difference."""
    if settings.ignore_labels or _first_rows(path, settings, {}):
        return None
    with suppress(InputError):
        for guess in islice(_guesses(open_table(path, settings), settings), _MOST_TRIES):
            guess = {key: v for key, v in guess.items() if getattr(settings, key) != v}
            if not (rows := _first_rows(path, settings, guess)):
                continue
            for key in list(guess):
                rest = {other: value for other, value in guess.items() if other != key}
                guess = rest if _are_alike(_first_rows(path, settings, rest), rows) else guess
            return guess
    return None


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
    """Settings that the values support, the likeliest first. They may leave out what is usual."""
    columns = _Columns.of(table, settings)
    for scores in _score_columns(table, settings, columns):
        guess: Guess = {"score_columns": scores}
        if not all(name in columns.numbers for name in scores):
            found = first_mentions(peek(table, scores[0]))
            values = np.array([found.values if found else [1.0]])
            guess["score_kind"] = found.kind if found and found.kind else _kind_of(values)
            for name in _by_name(columns, scores):
                yield guess | {"label": name}
                yield guess | {
                    "label": name,
                    "classes": _by_position(table, scores[0], columns.categories[name]),
                }
            continue
        values = np.hstack([columns.numbers[name] for name in scores])
        if len(scores) == 1 and _kind_of(values) == "votes" and np.ptp(values.sum(axis=1)):
            yield guess | {"score_kind": "answers"}
        guess["score_kind"] = settings.score_kind or _kind_of(values)
        if values.shape[1] == 1:
            yield from (guess | more for more in _for_one_score(columns, values[:, 0], scores))
        else:
            yield from (guess | more for more in _for_each_class(columns, values, scores))
        for other in _files_like_labels(table.path, settings):
            turned = [{}, {"members_first": True}]
            yield from (guess | {"label": None, "label_file": other} | how for how in turned)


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
    scores = [name for name, v in columns.numbers.items() if _has_fractions(v) or v.shape[1] > 1]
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
    likely = named_like(_LIKE_A_SCORE, list(columns.numbers)) or (
        scores if len(scores) == 1 else []
    )
    yield from ([name] for name in likely if name in scores or name not in columns.categories)
    yield from ([name] for name in table.columns[:50] if first_mentions(peek(table, name)))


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


def _for_one_score(columns: _Columns, score: Array, scores: list[str]) -> Iterator[Guess]:
    names, categories = _by_name(columns, scores), columns.categories
    cut = [name for name in names if follows_a_threshold(score, categories[name])]
    answers = named_like(f"{ANSWERS}|label", names)
    for flag in named_like(FLAGS, names):
        is_a_share = _kind_of(score[:, None]) == "probabilities"
        yield {"label": flag} | (
            {"score_kind": "confidence"} if is_a_share else {"predicted": flag}
        )
    for answer in sorted(answers, key=lambda name: name.lower() == "label") if not cut else ():
        said = np.array(list(map(answer_key, categories[answer])))
        shares = {
            name: np.mean(said == np.array(list(map(answer_key, categories[name]))))
            for name in names
            if name != answer
        }
        for truth in (name for name in shares if not shares[name] and not _rank(name)):
            given = _classes(categories[answer])
            if len(given) == len(seen := _classes(categories[truth])):
                marks = (categories[answer][:, None] == np.array(given)) * 1.0
                renames = dict(
                    zip(_in_best_order(marks, categories[truth], seen), given, strict=True)
                )
                yield {"label": truth, "predicted": answer, "label_map": renames}
        for truth in sorted((n for n in shares if 0 < shares[n] < 1), key=lambda n: -shares[n])[:1]:
            yield {"label": truth, "predicted": answer}
    truths = [name for name in names if named_like(TRUTHS[0], [name])] or names
    pairs = [name for name in truths if name not in cut and len(_classes(categories[name])) == 2]
    gaps = {name: _gap(score, categories[name]) for name in pairs}
    for name in sorted(pairs, key=lambda name: (_rank(name), -gaps[name][0])):
        yield {"label": name, "positive": gaps[name][1]}


def _gap(score: Array, labels: Array) -> tuple[float, str]:
    """How far apart two classes' scores are, and which class has the higher."""
    ranks, classes = score.argsort().argsort(), _classes(labels)
    means = [ranks[labels == name].mean() for name in classes]
    return float(np.ptp(means)), classes[int(np.argmax(means))]


def _for_each_class(columns: _Columns, values: Array, scores: list[str]) -> Iterator[Guess]:
    predicted = np.nan_to_num(values, nan=-np.inf).argmax(axis=1)
    found: list[tuple[bool, int, float, int, Guess]] = []
    for name in _by_name(columns, scores):
        labels, seen = columns.categories[name], _classes(columns.categories[name])
        classes: Sequence[str] | None = classes_in(scores, seen) if len(scores) > 1 else None
        guess: Guess = {"label": name}
        if classes is None and not all(map(str.isdigit, map(class_key, seen))):
            if len(seen) != values.shape[1]:
                continue
            classes = _in_best_order(values, labels, seen)
            renames = dict(zip(classes, layout_of(scores, scores).names, strict=False))
            guess |= {"label_map": renames} if len(scores) > 1 else {"classes": classes}
        elif classes is None and max(int(class_key(one)) for one in seen) == values.shape[1]:
            classes, guess["first_label"] = [str(n + 1) for n in range(values.shape[1])], 1
        keys = np.array([class_key(str(one)) for one in classes or range(values.shape[1])])
        distinct, which = np.unique(labels, return_inverse=True)
        right = np.mean(keys[predicted] == np.array(list(map(class_key, distinct)))[which])
        found.append((right == 1, _rank(name), -right, len(found), guess))
    yield from (guess for repeats, *_, guess in sorted(found) if not repeats or len(found) == 1)


def _by_position(table: Table, column: str, labels: Array) -> list[str] | None:
    """The names in a column's cells, in the order that suits labels that are their positions."""
    with suppress(InputError):
        batch = next(table.batches([column]))
        tops = [
            found.names[int(np.argmax(found.values))]
            if (found := next(mentions_in(cell), None))
            else ""
            for cell in batch.convert(column, as_objects)
        ]
        names, positions = _classes(np.array(tops)), by_number(_classes(labels))
        if positions == list(map(str, range(len(names)))):
            marks = np.array(tops)[:, None] == np.array(names)
            order = _in_best_order(marks * 1.0, labels[: len(tops)], positions)
            return [names[order.index(position)] for position in positions]
    return None


def _in_best_order(values: Array, labels: Array, classes: list[str]) -> list[str]:
    from scipy.optimize import linear_sum_assignment

    means = np.array(
        [np.nansum(values[labels == c], axis=0) / max((labels == c).sum(), 1) for c in classes]
    )
    return [classes[at] for at in linear_sum_assignment(np.nan_to_num(means.T), maximize=True)[1]]


def _by_name(columns: _Columns, scores: list[str]) -> list[str]:
    return sorted((name for name in columns.categories if name not in scores), key=_rank)


def _rank(name: str) -> int:
    """0 for a name that suggests the true class, 2 for one that suggests a prediction, else 1."""
    if named_like(ANSWERS, [name]) and name.lower() != "answer":
        return 2
    return 0 if named_like("|".join(["labels?", *TRUTHS]), [name]) else 1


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
