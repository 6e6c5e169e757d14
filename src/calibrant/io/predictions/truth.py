"""Finding each row's true class, however a table gives it, as one column of labels."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...config.data import DataSettings, option
from ...core.conventions import FLAGS, TRUTHS, named_like
from ...core.errors import InputError, listed
from ...core.layouts import Layout, distinguishing_parts
from ...core.numerics import Array
from ...core.rows import Schema
from ...core.verdicts import WHY_IN_WORDS, doubt_spellings, verdicts
from ..tables.cells import as_strings, string_array
from ..tables.table import Batch, Table, open_table
from .label_lists import as_one_column
from .labels import distinct_labels
from .layout import answer_columns

_AN_ID = ".*(?:_id|(?-i:Id|ID))"
_ONE_HOT = "(?:labels?|y|y_?true|true|target|is|outcome)_.+"


def with_predicted(
    table: Table, layout: Layout, settings: DataSettings, fitted: Schema | None = None
) -> DataSettings:
    """For a confidence with no flag, the column of the answers that are to be marked."""
    if not layout.is_confidence or settings.predicted or settings.ignore_labels:
        return settings
    candidates = [settings.label] if settings.label else table.columns
    if named_like(FLAGS, candidates):
        return settings
    plain = settings.label or table.find("label") or table.find("labels")
    answers = [name for name in answer_columns(table, layout) if name != settings.label]
    classes = named_like(TRUTHS[0], candidates if settings.label or not plain else [])
    was_marked = fitted is not None and fitted.reading.predicted
    if settings.score_kind == "confidence" and not (classes or was_marked):
        return settings  # the label is declared to be a flag
    if answers:
        return settings.model_copy(update={"predicted": answers[0]})
    needs_labels = fitted is None or not layout.columns
    label = plain or next(iter(classes), None) or (needs_labels and usual_truth(table, []))
    if label and was_marked:
        raise InputError(
            f"{table.path}: {WHY_IN_WORDS} Add the model's answers as {was_marked!r}, or a column "
            "`correct`."
        )
    if label:
        raise InputError(
            f"{table.path} has a confidence and {label!r}, but no column `correct`. Set "
            f"{option('score_kind')} to confidence if that says whether the model was right, or to "
            "probabilities if the confidence is the probability of the positive class. If a "
            f"column has the model's own answers, name it with {option('predicted')}."
        )
    return settings


def with_labels(
    table: Table,
    settings: DataSettings,
    layout: Layout | None,
    guess: bool = True,
    fitted: Schema | None = None,
) -> DataSettings:
    """The settings, with `label` a column of the table that holds one label in each row.

    Only with `guess` is a column taken whose name is not `label`, or for a confidence `correct`.
    """
    if settings.ignore_labels:
        return settings
    label: str | None
    if settings.label_file:
        label = _from_another_file(table, settings)
    else:
        is_known = bool(fitted and fitted.reading.score_columns)
        columns = _label_columns(table, settings, layout, guess, is_known)
        label = as_one_column(table, columns, layout, settings)
    if label and settings.predicted and not named_like(FLAGS, [label]):
        label = _as_verdicts(table, label, table.require(settings.predicted, "predicted"), settings)
    return settings.model_copy(update={"label": label, "ignore_labels": label is None})


def usual_truth(table: Table, skip: list[str]) -> str | None:
    """The column whose name marks it most surely as the true class."""
    for pattern in TRUTHS:
        found = [name for name in named_like(pattern, table.columns) if name not in skip]
        if len(found) > 1:
            raise InputError(
                f"{table.path}: each of {listed(found)} could hold the labels. "
                f"Set {option('label')}."
            )
        if found:
            return found[0]
    return None


def _label_columns(
    table: Table, settings: DataSettings, layout: Layout | None, guess: bool, is_known: bool = False
) -> list[str]:
    """A fit remembers if its truth was under a prediction's name, so then that `is_known`."""
    scores, convention = (layout.columns, layout.convention) if layout else ([], None)
    if settings.label:
        return table.expand([settings.label], "label", scores)
    flags = named_like(FLAGS if guess else "correct", table.columns)
    if layout and layout.is_confidence and flags:
        return flags[:1]
    positions = named_like(convention.positions, table.columns) if convention else []
    if positions and not settings.classes:
        return positions[:1]
    plain = table.find("label") or table.find("labels")
    answers = named_like(convention.answer, table.columns) if convention else []
    if len(scores) == 1 and settings.score_kind and not (is_known or settings.predicted):
        answers = []  # the setting overrules the convention
    if plain and plain not in (*answers, *scores, settings.predicted):
        return [plain]
    if not (guess or plain):
        return []
    if truth := usual_truth(table, [*scores, *settings.segments, *settings.features]):
        return [truth]
    if plain in answers and plain != settings.predicted and not is_known:
        return [str(plain)]  # the reader refuses it if it repeats the prediction
    one_hot = [name for name in named_like(_ONE_HOT, table.columns) if name not in scores]
    is_one_each = (
        layout and len(one_hot) > 1 and {*distinguishing_parts(one_hot)} == {*layout.names}
    )
    return one_hot if is_one_each else []


def _as_verdicts(table: Table, label: str, answer: str, settings: DataSettings) -> str:
    def marked(batch: Batch) -> tuple[Array, Array, Array]:
        spelt = (batch.convert(c, partial(distinct_labels, settings=settings)) for c in both)
        truths, answers = (np.array(names)[which] for names, which in spelt)
        return truths, answers, verdicts(truths, answers, bool(named_like("token", [answer])))

    both, fix = [label, answer], f"rename the labels with {option('label_map')}"
    doubt_spellings(*marked(next(table.batches(both))), f"{table.path}, column {answer!r}", fix)
    return table.derive(f"{label} = {answer}", both, lambda b: string_array(marked(b)[2].tolist()))


def _from_another_file(table: Table, settings: DataSettings) -> str:
    """Its labels are held in memory."""
    other = open_table(Path(str(settings.label_file)), DataSettings(encoding=settings.encoding))
    ids = [one.find(settings.id or "id") for one in (table, other)]
    shared = [name for name in named_like(_AN_ID, other.columns) if table.find(name)]
    if not all(ids) and shared:  # such as a batch API's `custom_id`
        ids = [table.find(shared[0]), shared[0]]
    rest = [name for name in other.columns if name != ids[1]]
    columns = _label_columns(other, settings, None, guess=True) or rest
    if len(columns) != 1 and not settings.label:
        raise InputError(f"{other.path} has no usual column of labels. Set {option('label')}.")
    label = str(as_one_column(other, columns, None, settings))

    def whole(column: str) -> Any:
        return pa.concat_arrays([b.convert(column, as_strings) for b in other.batches([column])])

    labels, title = (
        whole(label),
        f"{other.path.name}: {label}, by {ids[1] if all(ids) else 'order'}",
    )
    if ids[0] and ids[1]:
        own, known = ids[0], whole(ids[1])
        if len(pc.unique(known)) < len(known):
            raise InputError(f"{other.path} has an id twice. Give each row one label.")
        return table.derive(
            title, [own], lambda b: labels.take(pc.index_in(b.convert(own, as_strings), known))
        )
    if (count := table.rows or sum(map(len, table.batches([])))) != len(labels):
        raise InputError(
            f"{table.path} has {count:,} rows, and {other.path} has {len(labels):,} labels. Give "
            f"both an id, or a label for each row. For an ensemble, see {option('members_first')}."
        )
    return table.derive(title, [], lambda batch: labels.slice(batch.start, len(batch)))
