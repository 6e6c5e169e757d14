"""Reading a predictions file into rows. docs/input-files.md describes what it may look like."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from ...config.data import DataSettings, option
from ...core.errors import InputError, caution, unknown_name
from ...core.labels import CONFIDENCE_CLASSES, NO_LABEL
from ...core.layouts import Layout, refuse_answers
from ...core.members import DISAGREEMENT, with_disagreement
from ...core.plausibility import Plausibility
from ...core.row_keys import RowKeys
from ...core.rows import Rows, Schema, concatenate
from ..stored_labels import LateLabels, is_labels_file, read_stored_labels
from ..stored_rows import is_rows_file, stream_rows
from ..tables.table import Table, open_table
from .annotations import Annotator
from .classes import match_classes
from .description import describe
from .doubts import doubt_reading
from .features import FeatureReader
from .layout import find_layout, has_scores, with_predicted
from .score_reader import ScoreReader
from .truth import with_labels

Listener = Callable[[str], None]

_DEFAULTS = DataSettings()


def stream_predictions(
    path: Path,
    settings: DataSettings = _DEFAULTS,
    *,
    keyed: bool = False,
    answers_ok: bool = False,
    as_fitted: bool = False,
    fitted: Schema | None = None,
    needs_labels: bool = True,
    tell: Listener | None = None,
) -> Generator[Rows, None, None]:
    """Yield the rows in batches. A repeated id is an error that may come after the last batch.

    With no id column, a row's id is its index, from 0, and rows that are to be split must be
    `keyed` by their contents. A bundle's own answers are refused unless `answers_ok`. With
    `as_fitted`, the settings alone say which features are categories. `fitted` is the schema of
    the bundle that the rows are for. Only a caller that `needs_labels` gets them from a column
    such as `target`. `tell` hears in a line how the file is read.
    """
    if is_rows_file(path):
        yield from _stream_stored(path, settings)
        return
    table = open_table(path, settings)
    layout = find_layout(table, settings, fitted)
    if not answers_ok:
        refuse_answers(layout, table.columns, path)
    marked = with_predicted(table, layout, settings)
    found = with_labels(table, marked, layout, guess=needs_labels)
    scores = ScoreReader(table, layout, found)
    annotator = Annotator(table, found, scores.classes)
    if scores.reordered:
        annotator.label_reader.refuse_positions()
    taken = scores.columns + annotator.columns
    if scores.members:
        others = [name for name in found.features if name != DISAGREEMENT]
        found = found.model_copy(update={"features": others})
    features = FeatureReader(table, found, {*table.with_sources(taken)}, as_fitted)
    schema = _schema(scores, features, _to_remember(table, marked, found.label))
    keys, plausibility = RowKeys(), Plausibility(schema)
    for batch in table.batches(taken + features.columns):
        (logits, disagreement), own = scores.read(batch), features.read(batch)
        own = own if disagreement is None else with_disagreement(own, disagreement)
        rows = Rows(schema, logits=logits, features=own, **annotator.read(batch))
        if not batch.start:
            _look_over(table, scores, annotator, settings, rows, fitted is not None)
            if tell:
                tell(describe(table, scores, annotator, schema))
        plausibility.add(rows)
        yield keys.add_to(rows) if keyed and not annotator.id else rows
    annotator.finish()
    scores.finish()
    for doubt in plausibility.doubts():
        caution(f"{path}: {doubt}")


def _look_over(
    table: Table,
    scores: ScoreReader,
    annotator: Annotator,
    given: DataSettings,
    rows: Rows,
    is_for_a_bundle: bool,
) -> None:
    if not is_for_a_bundle:
        doubt_reading(table, scores.layout, given, rows)
    elif table.pandas_index and not annotator.id:
        caution(
            f"{table.path} has no ids, so its rows are numbered from 0. To keep its pandas index, "
            f"set {option('id')} to {table.pandas_index!r}."
        )


def _schema(scores: ScoreReader, features: FeatureReader, settings: DataSettings) -> Schema:
    is_named = bool(features.names) or not features.columns
    return Schema(
        scores.classes,
        scores.kind,
        (*features.names, *[DISAGREEMENT] * (is_named and scores.members > 0)),
        features.kind,
        reading=scores.reading(settings),
        weight_kind=settings.weight_kind,
        categories=features.categories,
    )


def _to_remember(table: Table, settings: DataSettings, label: str | None) -> DataSettings:
    """A label that was found by another usual name is looked for by that name from then on."""
    own = [name for name in table.with_sources(filter(None, [label])) if name in table.columns]
    own = [name for name in own if name != settings.predicted]
    if settings.label_file:
        return settings.model_copy(update={"label": None})
    is_plain = len(own) != 1 or own[0] in map(table.find, ("label", "labels", "correct"))
    return settings if settings.label or is_plain else settings.model_copy(update={"label": own[0]})


def _stream_stored(path: Path, settings: DataSettings) -> Iterator[Rows]:
    for rows in stream_rows(path):
        if not len(rows):
            raise InputError(f"{path} is empty: it has no rows.")
        if settings.weight_kind == "sampling":
            rows = replace(rows, schema=replace(rows.schema, weight_kind="sampling"))
        yield _with_features(path, _with_classes(path, rows, settings), settings)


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
    is_confidence = tuple(classes) == CONFIDENCE_CLASSES
    bare = with_labels(table, bare, Layout([], None, is_confidence=is_confidence))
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
