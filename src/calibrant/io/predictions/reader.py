"""Reading a predictions file into rows. docs/input-files.md describes what it may look like."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from ...config.data import DataSettings, option
from ...core.errors import InputError, unknown_name
from ...core.labels import NO_LABEL
from ...core.layouts import refuse_answers
from ...core.row_keys import RowKeys
from ...core.rows import Rows, Schema, concatenate
from ..stored_labels import LateLabels, is_labels_file, read_stored_labels
from ..stored_rows import is_rows_file, stream_rows
from ..tables.table import open_table
from .annotations import Annotator
from .classes import match_classes
from .features import FeatureReader
from .layout import has_scores
from .score_reader import ScoreReader

_DEFAULTS = DataSettings()


def stream_predictions(
    path: Path,
    settings: DataSettings = _DEFAULTS,
    *,
    keyed: bool = False,
    answers_ok: bool = False,
    as_fitted: bool = False,
) -> Iterator[Rows]:
    """Yield the rows in batches. A repeated id is an error that comes after the last batch.

    With no id column, a row's id is its index, from 0, and rows that are to be split must be
    `keyed` by their contents. A bundle's own answers are refused unless `answers_ok`. With
    `as_fitted`, the settings alone say which features are categories.
    """
    if is_rows_file(path):
        for rows in stream_rows(path):
            if not len(rows):
                raise InputError(f"{path} is empty: it has no rows.")
            if settings.weight_kind == "sampling":
                rows = replace(rows, schema=replace(rows.schema, weight_kind="sampling"))
            yield _with_features(path, _with_classes(path, rows, settings), settings)
        return
    table = open_table(path, settings)
    scores = ScoreReader(table, settings)
    if not answers_ok:
        refuse_answers(scores.layout, table.columns, path)
    annotator = Annotator(table, settings, scores.classes)
    if scores.reordered:
        annotator.label_reader.refuse_positions()
    taken = scores.columns + annotator.columns
    features = FeatureReader(table, settings, set(taken), as_fitted)
    described = scores.classes, scores.kind, features.names, features.kind
    schema = Schema(
        *described,
        reading=scores.reading(settings),
        weight_kind=settings.weight_kind,
        categories=features.categories,
    )
    keys = RowKeys()
    for batch in table.batches(taken + features.columns):
        logits = scores.read(batch)
        rows = Rows(schema, logits=logits, features=features.read(batch), **annotator.read(batch))
        yield keys.add_to(rows) if keyed and not annotator.id else rows
    annotator.finish()
    scores.finish()


def read_predictions(path: Path, settings: DataSettings = _DEFAULTS) -> Rows:
    """Read all the rows into memory."""
    return concatenate(stream_predictions(path, settings, keyed=True))


def read_labels(path: Path, settings: DataSettings, classes: Sequence[str]) -> LateLabels | None:
    """The ids and labels of a file of late labels, or None if the file has scores."""
    if is_labels_file(path):
        return read_stored_labels(path, classes)
    if is_rows_file(path):
        return None
    table = open_table(path, settings)
    if has_scores(table, settings):
        return None
    bare = settings.model_copy(update={"weight": None, "group": None, "time": None, "segments": []})
    annotator = Annotator(table, bare, tuple(classes))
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


def _with_classes(path: Path, rows: Rows, settings: DataSettings) -> Rows:
    """Put stored rows in the order of the classes that the settings give."""
    classes = tuple(settings.classes or rows.schema.classes)
    if classes == rows.schema.classes:
        return rows
    order, reading = match_classes(path, rows.schema.classes, classes), rows.schema.reading
    if len(reading.score_columns) > 1:
        reading = replace(reading, score_columns=tuple(reading.score_columns[at] for at in order))
    return replace(
        rows,
        schema=replace(rows.schema, classes=classes, reading=reading),
        logits=rows.logits.take(order, axis=1),
        labels=np.where(rows.labels == NO_LABEL, NO_LABEL, np.argsort(order)[rows.labels]),
    )


def _with_features(path: Path, rows: Rows, settings: DataSettings) -> Rows:
    """Keep, of stored features that have names, those that the settings give."""
    stored = rows.schema.feature_names
    if rows.features is None or not stored or tuple(settings.features) in ((), stored):
        return rows
    positions = {name: position for position, name in enumerate(stored)}
    kept: dict[str, int] = {}
    for pattern in settings.features:
        wanted = pattern if pattern in positions else pattern.removeprefix("feature_")
        names = [wanted] if wanted in positions else [n for n in stored if fnmatchcase(n, wanted)]
        if not names:
            problem = unknown_name("feature", pattern, stored)
            raise InputError(f"{path}: {problem} Check {option('features')}.")
        kept |= {name: positions[name] for name in names}
    categories = {name: v for name, v in rows.schema.categories.items() if name in kept}
    return replace(
        rows,
        schema=replace(rows.schema, feature_names=tuple(kept), categories=categories),
        features=rows.features.take(list(kept.values()), axis=1),
    )
