"""Labels that are one-hot, or lists. A row with several makes the file multi-label."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ...config.data import DataSettings
from ...core.errors import InputError
from ...core.layouts import Layout, distinguishing_parts
from ...core.numerics import Array
from ..stored_rows import to_arrow
from ..tables import lists
from ..tables.cells import shown, string_array
from ..tables.table import Batch, Table


def as_one_column(
    table: Table, columns: list[str], layout: Layout | None, settings: DataSettings
) -> str | None:
    """A column with each row's one label, made of these if need be."""
    if not columns:
        return None
    if len(columns) > 1:
        names, title = distinguishing_parts(columns), f"{columns[0]} to {columns[-1]}"
        return table.derive(title, columns, partial(_from_one_hot, columns, names, layout))
    first = next(table.batches(columns))
    names, column = layout.names if layout else (), first.column(columns[0])
    known = [*names, *(settings.classes or ()), *settings.label_map, settings.positive or ""]
    if not _holds_label_lists(column) or any(cell in known for cell in column[:100].to_pylist()):
        return columns[0]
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
