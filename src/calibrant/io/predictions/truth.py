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
from ...core.names import MISSING
from ...core.numerics import Array
from ...core.tokens import answer_key
from ..stored_rows import to_arrow
from ..tables import lists
from ..tables.cells import as_strings, shown, string_array
from ..tables.table import Batch, Table, open_table
from .labels import distinct_labels

_ONE_HOT = "(?:labels?|y|y_?true|true|target|is|outcome)_.+"


def with_labels(
    table: Table, settings: DataSettings, layout: Layout | None, guess: bool = True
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
        label = _as_one_column(table, _label_columns(table, settings, layout, guess), layout)
    if label and settings.predicted and not named_like(FLAGS, [label]):
        answer = table.require(settings.predicted, "predicted")
        verdicts = partial(_verdicts, label, answer, settings)
        label = table.derive(f"{label} = {answer}", [label, answer], verdicts)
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
    table: Table, settings: DataSettings, layout: Layout | None, guess: bool
) -> list[str]:
    scores = layout.columns if layout else []
    if settings.label:
        return table.expand([settings.label], "label", scores)
    flags = named_like(FLAGS if guess else "correct", table.columns)
    if layout and layout.is_confidence and flags:
        return flags[:1]
    plain = table.find("label") or table.find("labels")
    answers = named_like(layout.convention.answer, table.columns) if layout else []
    if plain and plain not in (*answers, *scores, settings.predicted):
        return [plain]
    if not (guess or plain):
        return []
    if truth := usual_truth(table, [*scores, *settings.segments, *settings.features]):
        return [truth]
    if plain in answers and plain != settings.predicted:
        return [str(plain)]  # the reader refuses it if it repeats the prediction
    one_hot = [name for name in named_like(_ONE_HOT, table.columns) if name not in scores]
    is_one_each = (
        layout and len(one_hot) > 1 and {*distinguishing_parts(one_hot)} == {*layout.names}
    )
    return one_hot if is_one_each else []


def _as_one_column(table: Table, columns: list[str], layout: Layout | None) -> str | None:
    if not columns:
        return None
    if len(columns) > 1:
        names, title = distinguishing_parts(columns), f"{columns[0]} to {columns[-1]}"
        return table.derive(title, columns, partial(_from_one_hot, columns, names, layout))
    first = next(table.batches(columns))
    if not _holds_label_lists(first.column(columns[0])):
        return columns[0]
    names = layout.names if layout else ()
    return table.derive(f"{columns[0]}[]", columns, partial(_from_lists, columns[0], names))


def _holds_label_lists(column: Any) -> bool:
    """A class may itself be called `[0, 10)` or `[PAD]`."""
    try:
        return lists.holds_lists(column) and isinstance(lists.as_objects(column[:1])[0], list)
    except InputError:
        return bool(
            pc.match_substring_regex(column[:1], r"^\[[01][.0 ]*( [01][.0 ]*)+\]$")[0].as_py()
        )


def _from_lists(column: str, names: tuple[str, ...], batch: Batch) -> Any:
    try:
        marks = batch.matrix([column])
    except InputError:
        marks = None
    if marks is not None and marks.shape[1] > 1 and np.isin(marks, (0, 1)).all():
        names = names if len(names) == marks.shape[1] else tuple(map(str, range(marks.shape[1])))
        return _marked(batch, [column], marks, names, "calibrant.fit(scores[:, j], labels[:, j])")
    cells = [cell or [""] for cell in batch.convert(column, lists.as_objects)]
    for row, cell in enumerate(cells):
        if marks is not None and (marks % 1).any():
            raise InputError(f"{batch.where(row, column)}: {shown(cell)} is no label, nor one-hot.")
        if len(cell) > 1:
            advice = "make a column of 0 and 1 for it, and name that and its score with"
            raise _multi_label(batch, row, len(cell), f"{advice} --label and --score-columns")
    return string_array([str(cell[0]) for cell in cells])


def _from_one_hot(
    columns: list[str], names: tuple[str, ...], layout: Layout | None, batch: Batch
) -> Any:
    marks = batch.matrix(columns, missing_ok=True)
    batch.refuse(~np.isnan(marks) & ~np.isin(marks, (0, 1)), columns, "a one-hot label is 0 or 1.")
    scores = dict(zip(layout.names, layout.columns, strict=False)) if layout else {}
    score = scores.get(names[0], "ITS_SCORE")
    return _marked(
        batch, columns, marks, names, f"--score-columns {score} --label {columns[0]} --positive 1"
    )


def _marked(
    batch: Batch, columns: list[str], marks: Array, names: tuple[str, ...], advice: str
) -> Any:
    counts = np.where(np.isnan(marks).all(axis=1), -1, np.nansum(marks, axis=1))
    if (odd := (counts > 1) if (counts > 1).any() else (counts == 0)).any():
        raise _multi_label(batch, int(odd.argmax()), int(counts[odd.argmax()]), advice)
    places = np.where(counts < 0, len(names), np.nan_to_num(marks).argmax(axis=1))
    return string_array([*names, ""]).take(to_arrow(places))


def _multi_label(batch: Batch, row: int, count: int, advice: str) -> InputError:
    return InputError(
        f"{batch.where(row)} has {count} labels, so this is a multi-label file. Calibrant takes "
        f"one class for each row. Calibrate one label at a time, as two classes: {advice}"
    )


def _verdicts(label: str, answer: str, settings: DataSettings, batch: Batch) -> Any:
    """A row that the model did not answer is one that it got wrong."""

    def spelt(column: str) -> tuple[Array, Array]:
        names, which = batch.convert(column, partial(distinct_labels, settings=settings))
        return np.array(names)[which], np.array(list(map(answer_key, names)))[which]

    (truths, keys), (answers, said) = spelt(label), spelt(answer)
    is_missing = np.isin(np.strings.lower(truths), sorted(MISSING))
    is_missing &= (truths == "") | ~np.isin(truths, answers)  # a class may be called `none`
    return string_array(["wrong", "right", ""]).take(
        to_arrow(np.where(is_missing, 2, keys == said))
    )


def _from_another_file(table: Table, settings: DataSettings) -> str:
    """Its labels are held in memory."""
    other = open_table(Path(str(settings.label_file)), DataSettings(encoding=settings.encoding))
    ids = [one.find(settings.id or "id") for one in (table, other)]
    rest = [name for name in other.columns if name != ids[1]]
    columns = _label_columns(other, settings, None, guess=True) or rest
    if len(columns) != 1 and not settings.label:
        raise InputError(f"{other.path} has no usual column of labels. Set {option('label')}.")
    label = str(_as_one_column(other, columns, None))

    def whole(column: str) -> Any:
        return pa.concat_arrays([b.convert(column, as_strings) for b in other.batches([column])])

    labels, title = whole(label), f"{other.path.name}: {label}"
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
