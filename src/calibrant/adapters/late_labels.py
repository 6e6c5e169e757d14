"""Reading labels that come apart from their rows: late ones, and those of a sample."""

from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import InputError, listed
from ..core.inputs.answers import are_right_or_wrong
from ..core.inputs.columns import Layout
from ..core.inputs.labels import CONFIDENCE_CLASSES
from ..core.inputs.multilabel import label_texts
from ..core.rows import MULTILABEL, Schema
from ..engine.config.data import DataSettings, option
from ..engine.estimates.sampling import INCLUSION, LabelledSample
from .files.predictions.annotations import Annotator
from .files.predictions.layout import has_scores
from .files.predictions.model_versions import keep_one_model
from .files.predictions.production import other_classes
from .files.predictions.truth import with_labels, with_predicted
from .files.results import unescaped
from .files.rows import is_rows_file
from .files.service_logs import LateLabels, is_labels_file, read_stored_labels
from .files.tables.table import Table, open_table


def holds_labels(path: Path, settings: DataSettings) -> bool:
    """Whether a file has no scores, and so must be one of late labels."""
    if is_labels_file(path):
        return True
    return not is_rows_file(path) and not has_scores(open_table(path, settings), settings)


def read_labels(path: Path, settings: DataSettings, fitted: Schema) -> LateLabels:
    """The ids and labels of a file of late labels."""
    classes, others = fitted.classes, other_classes(fitted, settings)
    names = classes if classes == CONFIDENCE_CLASSES else (*classes, *others)
    if is_labels_file(path):
        return read_stored_labels(path, None if fitted.is_multilabel else names)
    table = open_table(path, settings)
    keep_one_model(table, settings)
    unread: dict[str, Any] = {"weight": None, "group": None, "time": None, "segments": []}
    unread |= {"fallback": None, "cost_columns": []}
    if fitted.is_multilabel:
        unread |= {"task": MULTILABEL, "classes": list(classes)}
    bare = settings.model_copy(update=unread | {"other_classes": others})
    layout = Layout([], None, is_confidence=classes == CONFIDENCE_CLASSES)
    if fitted.reading.predicted and not _has_correctness_labels(table):
        bare = with_predicted(table, layout, bare, fitted)
    bare = with_labels(table, bare, layout)
    is_sample = bool(table.find(INCLUSION))
    annotator = Annotator(table, bare, classes, extra=[INCLUSION] * is_sample)
    for setting, column in (("id", annotator.id), ("label", annotator.label)):
        if column is None:
            raise InputError(
                f"{path} has no scores, and no {setting} column for late labels. Set "
                f"{option('score_columns')} or {option(setting)}."
            )
    parts = [annotator.read(batch) for batch in table.batches(annotator.columns)]
    annotator.finish()
    ids, labels = (np.concatenate([part[key] for part in parts]) for key in ("ids", "labels"))
    if fitted.is_multilabel:
        labels, names = label_texts(np.concatenate([one["indicators"] for one in parts]), classes)
    if not is_sample:
        return LateLabels(ids, labels, names)
    inclusion = np.concatenate([part["extra"][INCLUSION] for part in parts])
    sample = LabelledSample.of(unescaped(ids), inclusion, labels, path)
    return LateLabels(sample.ids, labels, names, inclusion=sample.inclusion)


def read_labelled_sample(path: Path, settings: DataSettings, fitted: Schema) -> LabelledSample:
    """The file that `calibrant sample` wrote, once it has labels. Those are read as the fit's."""
    table, of_fit = open_table(path, DataSettings()), fitted.reading.settings
    label = table.find("label") or settings.label or of_fit.get("label", "label")
    if not (table.find("id") and table.find(INCLUSION) and table.find(label)):
        raise InputError(
            f"{path} needs the columns `id` and `{INCLUSION}` that `calibrant sample` wrote, and "
            f"a `label` for each row. It has {listed(table.columns)}."
        )
    spelling: dict[str, Any] = {
        key: of_fit[key] for key in ("label_map", "first_label") if key in of_fit
    }
    spelling |= settings.model_dump(
        include={"label_map", "first_label", "other_classes"}, exclude_defaults=True
    )
    late = read_labels(path, DataSettings(label=label, **spelling), fitted)
    return LabelledSample(late.ids, np.asarray(late.inclusion), late.labels, path)


def _has_correctness_labels(table: Table) -> bool:
    label = table.find("label")
    return bool(label) and all(
        are_right_or_wrong(b.text(str(label)).astype(str)) for b in table.batches([str(label)])
    )
