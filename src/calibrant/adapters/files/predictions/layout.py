"""Finding which columns hold the scores, and of what kind. Values check that, but never decide."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ....core.errors import InputError, RowError, listed, warn
from ....core.inputs.answers import FREE_TEXT, ClassTotals, classes_among
from ....core.inputs.arrays import Origin
from ....core.inputs.columns import (
    ANSWERS,
    FLAGS,
    Kind,
    Layout,
    best_usual_layout,
    layout_of,
    named_like,
    usual_layouts,
)
from ....core.inputs.labels import CONFIDENCE_CLASSES
from ....core.inputs.multilabel import label_logits
from ....core.inputs.plausibility import plausibility_of
from ....core.inputs.replies import FIRST_CELLS, NOT_OF_THE_ANSWER, first_mentions, in_cells, joined
from ....core.inputs.score_kinds import to_logits
from ....core.inputs.wording import Wording
from ....core.names import column_key
from ....core.numerics import Array, sigmoid, softmax
from ....core.rows import Rows, Schema
from ....engine.config.data import DataSettings, option
from ..cells import (
    as_matrix,
    as_members,
    as_objects,
    as_objects_or_none,
    holds_lists,
    holds_spark_vectors,
)
from ..tables.batch import Batch
from ..tables.table import Table
from .annotations import distinct_labels, label_column

_MOST_COLUMNS, _MOST_CLASSES = 200, 100_000
_FEWEST_ROWS = 10
_TOLERANCE = 0.02  # in a probability


def has_scores(table: Table, settings: DataSettings) -> bool:
    """Whether the table has any of the columns that the settings, or the defaults, call scores."""
    if settings.score_columns:
        return any(table.glob(pattern) for pattern in settings.score_columns)
    sure = (one for one in usual_layouts(table.columns) if one.convention.is_plain or one.kind)
    return any(sure) or nested_layout(table) is not None


def find_layout(table: Table, settings: DataSettings, fitted: Schema | None = None) -> Layout:
    """The layout that the settings name, or else the best of those that the names show.

    The columns that a `fitted` bundle read keep the meaning that they had in its fit.
    """
    layout = _named(table, settings) if settings.score_columns else _best_usual(table, settings)
    named, layout = layout, _with_cells(table, layout, settings)
    if layout.kind is None:
        raise InputError(
            f"{table.path}: the name {layout.columns[-1]!r} does not say what the scores are. Set "
            f"{option('score_kind')} to logits, probabilities, log_probabilities, percentages, "
            "votes, answers, or confidence (the chance that the model's own answer is right)."
        )
    has_text = layout.names_its_cells and layout.kind in FREE_TEXT
    for setting in ("answer_field", "answer_pattern") if not (has_text or fitted) else ():
        if getattr(settings, setting):
            raise InputError(
                f"{table.path}: {option(setting)} is for a model's tokens or sampled answers, and "
                f"{layout.columns[-1]!r} holds neither. Drop it."
            )
    if layout.names_its_cells:
        return layout
    width = len(layout.columns)
    if width == 1:
        width = list_width(table, layout.columns[0]) or 1
    if width > _MOST_CLASSES:
        raise InputError(f"{table.path} has {width:,} classes, and the limit is {_MOST_CLASSES:,}.")
    is_confidence = _is_confidence(table, named, settings, fitted, width)
    if is_confidence and width > 1:
        raise InputError(
            f"{table.path}: a confidence is one number, but there are {width} in each row. "
            f"Check {option('score_kind')}, {option('score_columns')} and {option('predicted')}."
        )
    names = layout.names if len(layout.names) == width else ()
    return replace(layout, width=width, names=names, is_confidence=is_confidence)


def answer_columns(table: Table, layout: Layout) -> list[str]:
    """The columns whose names mark them as the model's own answer, the likeliest first."""
    found = named_like(layout.convention.answer, table.columns) + named_like(ANSWERS, table.columns)
    others = [name for name in found if name not in layout.columns]
    return sorted(others, key=lambda name: column_key(name) == "answer")  # that may be the truth


def _is_confidence(
    table: Table, layout: Layout, settings: DataSettings, fitted: Schema | None, width: int
) -> bool:
    if fitted and [*map(column_key, layout.columns)] == [
        *map(column_key, fitted.reading.score_columns)
    ]:
        return fitted.scores == "confidence"
    if settings.predicted or (settings.score_kind or layout.kind) == "confidence":
        return True
    if layout.kind == "confidence":  # in another unit
        has_answers = named_like(f"{FLAGS}|{ANSWERS}", table.columns)
        return settings.score_kind == "percentages" and bool(has_answers) and not settings.label
    may_restate = None if layout.convention.answer else layout.kind  # a bare `score` has no kind
    is_as_named = settings.score_kind in (None, may_restate) and not settings.positive
    is_of_answer = layout.convention.of_answer and width == 1 and is_as_named
    return is_of_answer and not _names_one_class(table, layout)


def _with_cells(table: Table, layout: Layout, settings: DataSettings) -> Layout:
    found = in_cells(layout, settings.score_kind, table.columns, partial(peek, table))
    if found is None and not (layout.kind or settings.score_columns or settings.score_kind):
        nested = nested_layout(table)
        found = nested and replace(nested, names_its_cells=True)
    return found or replace(layout, kind=settings.score_kind or layout.kind)


def _names_one_class(table: Table, layout: Layout) -> bool:
    """A `token` that never changes is the class that was scored, not the model's answer."""
    tokens = named_like("token", table.columns) if "token" in layout.convention.beside else []
    first = next(table.batches(tokens[:1])).text(tokens[0]).tolist() if tokens else []
    return len(first) >= _FEWEST_ROWS and len(set(first)) == 1


def _best_usual(table: Table, settings: DataSettings) -> Layout:
    wanted = settings.score_kind
    if settings.classes == list(CONFIDENCE_CLASSES):
        wanted = wanted or "confidence"
    best = best_usual_layout(table.columns, wanted) or nested_layout(table)
    if best is None:
        raise InputError(
            f"{table.path} has no scores: no `logits` or `probabilities` list, no `logit_<class>` "
            f"or `prob_<class>` columns, and no `confidence`. Set {option('score_columns')} to "
            f"some of its columns ({', '.join(map(repr, table.columns[:25]))}). In a reply of an "
            "unknown format, set it to the scores' path, such as `result.top`. If a CSV's "
            f"names are others, set {option('header_line')} or {option('delimiter')}."
        )
    return best


def _named(table: Table, settings: DataSettings) -> Layout:
    others = [settings.label or "label", settings.id or "id", *settings.segments]
    others += filter(None, (settings.predicted, settings.weight, settings.group, settings.time))
    taken = set(filter(None, map(table.find, others)))
    columns = table.expand(settings.score_columns, "score_columns", taken)
    return layout_of(columns, table.columns)


def peek(table: Table, column: str, batch: Batch | None = None) -> list[Any]:
    """A column's first cells as Python objects, with None for any that is plain text."""
    return as_objects_or_none((batch or next(table.batches([column]))).column(column)[:FIRST_CELLS])


def nested_layout(table: Table) -> Layout | None:
    """The column, of any name, whose cells say that they hold scores."""
    columns = [name for name in table.columns[:_MOST_COLUMNS] if table.columns.count(name) == 1]
    columns = [name for name in columns if not NOT_OF_THE_ANSWER.fullmatch(column_key(name))]
    batch = next(table.batches(columns))
    firsts = {column: first_mentions(peek(table, column, batch)) for column in columns}
    found = {
        column: one for column, one in firsts.items() if one and one.kind not in (None, "answers")
    }
    if len({frozenset(zip(one.names, one.values, strict=True)) for one in found.values()}) > 1:
        raise InputError(
            f"{table.path}: each of {listed(found)} could hold the scores. Choose with "
            f"{option('score_columns')}."
        )
    return next((Layout([column], one.kind) for column, one in found.items()), None)


class NamedCells:
    """Reads cells that name their scores. Finding the classes may take a pass over the file."""

    def __init__(
        self, table: Table, columns: list[str], kind: Kind, settings: DataSettings
    ) -> None:
        self._path, self.columns, self._kind = table.path, columns, kind
        self._wording = Wording.of(dict(settings))
        self.classes = tuple(settings.classes or self._infer_classes(table, settings))
        self._inferred_classes = not settings.classes
        if len(self.classes) < 2:
            raise InputError(
                f"{table.path} shows fewer than two classes ({listed(self.classes)}). List them "
                f"with {option('classes')}."
            )
        self._totals = ClassTotals(self.classes, kind, self._wording, settings.masks)

    def read(self, batch: Batch) -> Array:
        """Shape (n, K)."""
        try:
            return self._totals.scores(self._cells(batch))
        except RowError as error:
            raise InputError(
                f"{batch.where(error.row, self.columns[-1])}: {error.problem}"
            ) from None

    def finish(self) -> None:
        """Warn if the model's answers often match no class, and raise if they never match one."""
        advice = (
            f"If the model's words stand for classes, set {option('classes')} to them, or rename "
            f"them with {option('label_map')}."
        )
        problems, unseen = list(self._totals.problems(advice)), self._totals.unseen
        if len(unseen) == len(self.classes):
            raise InputError(f"{self._path}: {' '.join(problems) or advice}")
        if unseen and self._inferred_classes:
            problems.append(
                f"The labels have {listed(unseen)}, which the model never names. {advice}"
            )
        for problem in problems:
            warn(f"{self._path}: {problem}")

    def _cells(self, batch: Batch) -> list[Any]:
        are_texts = self._kind == "answers" and len(self.columns) > 1
        may_fail = self._kind == "log_probabilities"
        parts = [
            batch.text(name).tolist()
            if are_texts
            else batch.convert(name, as_objects_or_none if may_fail else as_objects)
            for name in self.columns
        ]
        return joined(self.columns, parts, self._kind)

    def _infer_classes(self, table: Table, settings: DataSettings) -> list[str]:
        def labels_in(column: str) -> Iterator[str]:
            for batch in table.batches([column]):
                yield from batch.convert(column, lambda cells: distinct_labels(cells, settings))[0]

        label = None if settings.is_multilabel else label_column(table, settings)
        cells = chain.from_iterable(map(self._cells, table.batches(self.columns)))
        labels = list(set(labels_in(label))) if label else []
        return classes_among(cells, self._kind, labels, self._wording)


def list_width(table: Table, column: str) -> int | None:
    """The length of a column's first list, or None when it holds single values."""
    batch = next(table.batches([column]))
    if not batch.convert(column, holds_lists):
        return None
    first = as_objects_or_none(batch.column(column)[:1])[0]
    if isinstance(first, dict) and not batch.convert(column, holds_spark_vectors):
        raise InputError(
            f"{table.path}, column {column!r}: its objects are of an unknown format, with the "
            f"fields {listed(first)}. Set {option('score_columns')} to the path of the one that "
            f"has the scores, as in `{column}.FIELD`."
        )
    if (members := batch.convert(column, lambda lists: as_members(lists[:1]))) is not None:
        return members.shape[2]
    return batch.convert(column, lambda lists: as_matrix(lists[:1], None)).shape[1]


def check_layout(table: Table, layout: Layout, given: DataSettings, rows: Rows) -> None:
    """Check the layout on the first rows. Raise if it is clearly wrong and was not `given`."""
    if not (given.score_columns or layout.names_its_cells):
        for other in _other_scores(table, layout, rows):
            problem = (
                f"{table.path}: {listed(other.columns, 3)} could be the scores too, and differs "
                f"from {listed(layout.columns, 3)}. Choose with {option('score_columns')}."
            )
            if other.convention is layout.convention:  # only the columns' order would decide
                raise InputError(problem)
            warn(f"{problem} The second is read.")
    answers = answer_columns(table, layout)
    if layout.convention.answer and not given.label and not layout.is_confidence:
        (plausibility := plausibility_of(rows.schema)).add(rows)
        if plausibility.repeats_the_prediction:
            raise InputError(
                f"{table.path}: {answers[0]!r} is the model's prediction, as "
                f"{layout.convention.tool} writes it. Name the true class with {option('label')}."
            )
    if not (rows.schema.reading.single and answers) or given.predicted or given.positive:
        return
    is_flag = named_like(FLAGS, [given.label] if given.label else table.columns)
    has_correctness = is_flag or "predicted" in rows.schema.reading.settings
    if given.score_kind == "confidence" and not has_correctness:
        warn(
            f"{table.path}: the labels are taken to say whether the model was right. If they are "
            f"classes, set {option('predicted')} to {answers[0]!r}."
        )
    elif doubt := _single_score_problem(table, layout, given, answers[0]):
        if not (given.score_kind or is_flag):
            raise InputError(f"{table.path}: {doubt}")
        warn(f"{table.path}: {doubt}")


def follows_a_threshold(scores: Array, answers: Array) -> bool:
    """Whether there are two answers, and one is given for high scores and the other for low."""
    sides = sorted((scores[answers == one] for one in np.unique(answers)), key=np.mean)
    return len(sides) == 2 and sides[0].max() <= sides[1].min() and np.ptp(scores) > 0


def _single_score_problem(
    table: Table, layout: Layout, given: DataSettings, answer: str
) -> str | None:
    try:
        batch = next(table.batches([*layout.columns, answer]))
        names, which = batch.convert(answer, partial(distinct_labels, settings=given))
        scores = softmax(to_logits(batch.matrix(layout.columns), layout.kind or "logits"))[:, 1]
    except InputError:
        return None
    if len(batch) < _FEWEST_ROWS or not 1 < len(names) < len(batch) / 2:
        return None
    score, is_of_a_class = layout.columns[0], follows_a_threshold(scores, which)
    is_ever_low = scores.min() < 0.5 - _TOLERANCE
    if layout.is_confidence and is_of_a_class and is_ever_low:
        return (
            f"{answer!r} follows a threshold on {score!r}, so that looks like one class's "
            f"probability, and not a confidence. Name the class with {option('positive')}, and set "
            f"{option('score_kind')}. If it is a confidence, set {option('predicted')}."
        )
    if not (layout.is_confidence or is_of_a_class or is_ever_low):
        return (
            f"{score!r} is above a half whatever {answer!r} is, so it looks like the confidence in "
            f"that answer, and not one class's probability. If so, set {option('predicted')} to "
            f"{answer!r}. If not, name the class with {option('positive')}."
        )
    return None


def _other_scores(table: Table, layout: Layout, rows: Rows) -> Iterator[Layout]:
    """Other columns that could be the scores, unless they give the same probabilities."""
    for other in usual_layouts(table.columns):
        is_alike = other.has_every_class == layout.has_every_class and not layout.is_confidence
        if layout.has_every_class:  # where the kinds differ, the order of preference is known
            is_alike &= other.kind == layout.kind
        if other.columns == layout.columns or not is_alike or other.kind == "confidence":
            continue
        with suppress(InputError):
            ours, theirs = rows.probabilities, next(table.batches(other.columns))
            scores = theirs.matrix(other.columns)[: len(ours)]
            kind = other.kind or (
                "probabilities" if 0 <= scores.min() <= scores.max() <= 1 else "logits"
            )
            if rows.schema.is_multilabel:
                found = np.sort(sigmoid(label_logits(scores, kind, Origin(""))))
            else:
                found = np.sort(softmax(to_logits(scores, kind)))
            ours = np.sort(ours[: len(found)])
            if found.shape == ours.shape and not np.allclose(found, ours, atol=_TOLERANCE):
                yield other
