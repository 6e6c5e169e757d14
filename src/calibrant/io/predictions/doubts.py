"""What the first rows' values say against the reading that their names gave."""

from contextlib import suppress
from functools import partial

import numpy as np

from ...config.data import DataSettings, option
from ...core.conventions import FLAGS, named_like
from ...core.errors import InputError, caution, listed
from ...core.layouts import Layout, usual_layouts
from ...core.numerics import Array, softmax
from ...core.plausibility import Plausibility
from ...core.rows import Rows
from ...core.score_kinds import to_logits
from ..tables.table import Table
from .labels import distinct_labels
from .layout import answer_columns

_FEWEST_ROWS = 10
_ALIKE = 0.02


def doubt_reading(table: Table, layout: Layout, given: DataSettings, rows: Rows) -> None:
    """Raise where the names plainly misled and no setting was `given` to say so. Else warn."""
    if not (given.score_columns or layout.names_its_cells):
        _doubt_rivals(table, layout, rows)
    answers = answer_columns(table, layout)
    if layout.convention.answer and not given.label and not layout.is_confidence:
        (plausibility := Plausibility(rows.schema)).add(rows)
        if plausibility.repeats_the_prediction:
            raise InputError(
                f"{table.path}: {answers[0]!r} is the model's prediction, as "
                f"{layout.convention.tool} writes it. Name the true class with {option('label')}."
            )
    if not (rows.schema.reading.single and answers) or given.predicted or given.positive:
        return
    is_flag = named_like(FLAGS, [given.label] if given.label else table.columns)
    is_marked = is_flag or "predicted" in rows.schema.reading.settings
    if given.score_kind == "confidence" and not is_marked:
        caution(
            f"{table.path}: the labels are taken to say whether the model was right. If they are "
            f"classes, set {option('predicted')} to {answers[0]!r}."
        )
    elif problem := _whose_score(table, layout, given, answers[0]):
        if not (given.score_kind or is_flag):
            raise InputError(f"{table.path}: {problem}")
        caution(f"{table.path}: {problem}")


def follows_a_threshold(scores: Array, answers: Array) -> bool:
    """Whether there are two answers, and one is given for high scores and the other for low."""
    sides = sorted((scores[answers == one] for one in np.unique(answers)), key=np.mean)
    return len(sides) == 2 and sides[0].max() <= sides[1].min() and np.ptp(scores) > 0


def _whose_score(table: Table, layout: Layout, given: DataSettings, answer: str) -> str | None:
    try:
        batch = next(table.batches([*layout.columns, answer]))
        names, which = batch.convert(answer, partial(distinct_labels, settings=given))
        scores = softmax(to_logits(batch.matrix(layout.columns), layout.kind or "logits"))[:, 1]
    except InputError:
        return None
    if len(batch) < _FEWEST_ROWS or not 1 < len(names) < len(batch) / 2:
        return None
    score, is_of_a_class = layout.columns[0], follows_a_threshold(scores, which)
    is_ever_low = scores.min() < 0.5 - _ALIKE
    if layout.is_confidence and is_of_a_class and is_ever_low:
        return (
            f"{answer!r} follows a threshold on {score!r}, so that looks like one class's "
            f"probability, and no confidence. Name the class with {option('positive')}, and set "
            f"{option('score_kind')}. If it is a confidence, set {option('predicted')}."
        )
    if not (layout.is_confidence or is_of_a_class or is_ever_low):
        return (
            f"{score!r} is over a half whatever {answer!r} is, so it looks like the confidence in "
            f"that answer, and not one class's probability. If so, set {option('predicted')} to "
            f"{answer!r}. If not, name the class with {option('positive')}."
        )
    return None


def _doubt_rivals(table: Table, layout: Layout, rows: Rows) -> None:
    """Logits beside their own probabilities are no rivals."""
    for other in usual_layouts(table.columns):
        is_alike = other.has_every_class == layout.has_every_class and not layout.is_confidence
        if layout.has_every_class:  # where the kinds differ, the order of preference is known
            is_alike &= other.kind == layout.kind
        if other.columns == layout.columns or not is_alike or other.kind == "confidence":
            continue
        with suppress(InputError):
            ours, theirs = softmax(rows.logits), next(table.batches(other.columns))
            scores = theirs.matrix(other.columns)[: len(ours)]
            kind = other.kind or (
                "probabilities" if 0 <= scores.min() <= scores.max() <= 1 else "logits"
            )
            found = np.sort(softmax(to_logits(scores, kind)))
            ours = np.sort(ours[: len(found)])
            if found.shape == ours.shape and not np.allclose(found, ours, atol=_ALIKE):
                caution(
                    f"{table.path}: {listed(other.columns, 3)} could be the scores too, and "
                    f"differs from {listed(layout.columns, 3)}, which is read. Choose with "
                    f"{option('score_columns')}."
                )
