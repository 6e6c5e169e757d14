"""Reading a file of labels for rows that came before."""

from pathlib import Path

import numpy as np

from ...config.data import DataSettings, option
from ...core.errors import InputError
from ...core.labels import CONFIDENCE_CLASSES
from ...core.layouts import Layout
from ...core.rows import Schema
from ...core.verdicts import are_in_words
from ..stored_labels import LateLabels, is_labels_file, read_stored_labels
from ..stored_rows import is_rows_file
from ..tables.table import Table, open_table
from .annotations import Annotator
from .layout import has_scores
from .truth import with_labels, with_predicted


def read_labels(path: Path, settings: DataSettings, fitted: Schema) -> LateLabels | None:
    """The ids and labels of a file of late labels, or None if the file has scores."""
    classes = fitted.classes
    if is_labels_file(path):
        return read_stored_labels(path, classes)
    if is_rows_file(path):
        return None
    table = open_table(path, settings)
    if has_scores(table, settings):
        return None
    bare = settings.model_copy(update={"weight": None, "group": None, "time": None, "segments": []})
    layout = Layout([], None, is_confidence=classes == CONFIDENCE_CLASSES)
    if fitted.reading.predicted and not _has_verdicts(table):
        bare = with_predicted(table, layout, bare, fitted)
    bare = with_labels(table, bare, layout)
    annotator = Annotator(table, bare, classes)
    for setting, column in (("id", annotator.id), ("label", annotator.label)):
        if column is None:
            raise InputError(
                f"{path} has no scores, and no {setting} column for late labels. Set "
                f"{option('score_columns')} or {option(setting)}."
            )
    parts = [annotator.read(batch) for batch in table.batches(annotator.columns)]
    annotator.finish()
    ids, labels = (np.concatenate([part[key] for part in parts]) for key in ("ids", "labels"))
    return LateLabels(ids, labels)


def _has_verdicts(table: Table) -> bool:
    label = table.find("label")
    return bool(label) and all(
        are_in_words(b.text(str(label)).astype(str)) for b in table.batches([str(label)])
    )
