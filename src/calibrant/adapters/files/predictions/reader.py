"""Reading a predictions file into rows. docs/input-files.md describes what it may look like."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from ....core.errors import InputError, counted, listed, unknown_name, warn
from ....core.inputs.columns import Layout, refuse_answers
from ....core.inputs.score_kinds import DISAGREEMENT, with_disagreement
from ....core.rows import NO_LABEL, Rows, Schema, concatenate
from ....engine.config.data import DataSettings, option
from ..rows import is_rows_file, stream_rows
from ..tables.table import Table, open_table
from .annotations import Annotator
from .features import FeatureReader
from .layout import check_layout, find_layout
from .model_versions import keep_one_model, model_of_file
from .scores import ScoreReader, match_classes
from .truth import with_labels, with_predicted

Listener = Callable[[str], None]

_DEFAULTS = DataSettings()
_UNITS = {"log_probabilities": "log-probabilities", "answers": "sampled answers"}


def read_predictions(path: Path, settings: DataSettings = _DEFAULTS) -> Rows:
    """Read all the rows into memory."""
    return concatenate(stream_predictions(path, settings, keyed=True))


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
    extra: Sequence[str] = (),
) -> Generator[Rows, None, None]:
    """Yield the rows in batches. A repeated id is an error that may come after the last batch.

    Args:
        path: The file, or a folder of Parquet files.
        settings: How to read it.
        keyed: Give rows without ids keys from their contents, which splitting needs. Their ids
            are their indexes, from 0.
        answers_ok: Accept a bundle's own predictions as scores.
        as_fitted: Let the settings alone say which features are categorical.
        fitted: The schema of the bundle that the rows are for.
        needs_labels: Also look for labels under names such as `target`.
        tell: Is called with one line that describes how the file is read.
        extra: The names of the columns to read into `Rows.extra`.
    """
    if is_rows_file(path):
        yield from _stream_stored(path, settings, extra)
        return
    table = open_table(path, settings)
    model_version, left_out = keep_one_model(table, settings)
    layout = find_layout(table, settings, fitted)
    if not answers_ok:
        refuse_answers(layout, table.columns, path)
    with_answers = with_predicted(table, layout, settings, fitted)
    found = with_labels(table, with_answers, layout, needs_labels, fitted)
    scores = ScoreReader(table, layout, found)
    annotator = Annotator(
        table, found, scores.classes, positions=not scores.reordered, extra=extra, keyed=keyed
    )
    if scores.members:
        others = [name for name in found.features if name != DISAGREEMENT]
        found = found.model_copy(update={"features": others})
    taken = table.with_sources(scores.columns + annotator.taken)
    features = FeatureReader(table, found, set(taken), as_fitted)
    schema = _schema(scores, features, _to_remember(table, layout, with_answers, found.label))
    schema = schema.of_model(model_version)
    for batch in table.batches(scores.columns + annotator.columns + features.columns):
        (logits, disagreement), own = scores.read(batch), features.read(batch)
        own = own if disagreement is None else with_disagreement(own, disagreement)
        rows = annotator.reader.read(annotator.source(batch), schema, logits, own)
        if not batch.start:
            if fitted is None:
                check_layout(table, layout, settings, rows)
            elif table.pandas_index and not annotator.id:
                warn(
                    f"{path} has no ids, so its rows are numbered from 0. To keep its pandas "
                    f"index, set {option('id')} to {table.pandas_index!r}."
                )
            if tell:
                tell(_describe(table, scores, annotator, schema, left_out))
        yield rows
    scores.finish()
    if fitted is None and len(layout.names) > 1:
        fix = f"Give the labels by name, or set {option('classes')} and {option('first_label')}."
        annotator.reader.require_order(f"{path}: ", fix)
    annotator.finish()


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


def _to_remember(
    table: Table, layout: Layout, settings: DataSettings, label: str | None
) -> DataSettings:
    """The settings for a bundle to keep. They name a label column that was found by guessing."""
    settings = settings.model_copy(update={"members_first": table.members_first})
    own = [name for name in table.with_sources(filter(None, [label])) if name in table.columns]
    own = [name for name in own if name != settings.predicted]
    if settings.label_file:
        return settings.model_copy(update={"label": None})
    plain = () if layout.convention.answer else ("label", "labels", "correct")
    is_plain = len(own) != 1 or own[0] in map(table.find, plain)
    return settings if settings.label or is_plain else settings.model_copy(update={"label": own[0]})


def _describe(
    table: Table, scores: ScoreReader, annotator: Annotator, schema: Schema, left_out: int
) -> str:
    """The scores' columns, kind and classes, and the columns of labels, ids and features."""
    layout, reading = scores.layout, schema.reading
    what = _UNITS.get(str(layout.kind), str(layout.kind))
    if layout.is_confidence:
        unit = f", as {what}" * (layout.kind not in ("confidence", "probabilities"))
        what = f"the confidence in the model's answer{unit}"
    elif reading.single:
        what += f" of {reading.positive!r}"
    else:
        what += f" of {listed(schema.classes, 4)}"
    remarks = [
        layout.convention.tool and f"as {layout.convention.tool} writes them",
        scores.members and f"averaged over {scores.members} members",
        scores.is_censored and "where a blank or -inf is a class outside the top k",
    ]
    index = f" (its pandas index is {table.pandas_index!r})" * bool(table.pandas_index)
    if like_ids := [name for name in table.columns if name.casefold().endswith("_id")]:
        index = f" (if {like_ids[0]!r} holds them, set {option('id')})"
    parts = [
        ", ".join([f"{listed(scores.columns, 4)} as {what}", *map(str, filter(None, remarks))]),
        f"labels from {annotator.label!r}" if annotator.label else "no labels",
        f"ids from {annotator.id!r}" if annotator.id else f"no ids{index}",
        schema.feature_names and f"features {listed(schema.feature_names, 3)}",
        schema.model_version and f"base model {schema.model_version!r}",
        left_out and f"left out {counted(left_out, 'row')} with another model_version, or none",
    ]
    return f"Read {table.path.name}: {'; '.join(map(str, filter(None, parts)))}."


def _stream_stored(path: Path, settings: DataSettings, extra: Sequence[str]) -> Iterator[Rows]:
    """Rows that Calibrant wrote, with the classes and features that the settings give."""
    model_version = model_of_file(path, settings)
    for rows in stream_rows(path):
        if not len(rows):
            raise InputError(f"{path} is empty: it has no rows.")
        if settings.is_multilabel and not rows.schema.is_multilabel:
            raise InputError(f"{path} has one class for each row. Check {option('task')}.")
        if rows.model_versions is not None and settings.model_version is not None:
            rows = rows[rows.model_versions == settings.model_version]
        rows = replace(rows.of_model(model_version), model_versions=None)
        if absent := [name for name in extra if name not in rows.extra]:
            raise InputError(f"{path} was written without these columns: {listed(absent)}.")
        if settings.weight_kind == "sampling":
            rows = replace(rows, schema=replace(rows.schema, weight_kind="sampling"))
        yield _with_features(path, _with_classes(path, rows, settings), settings)


def _with_classes(path: Path, rows: Rows, settings: DataSettings) -> Rows:
    """Put stored rows in the order of the classes that the settings give."""
    classes = tuple(settings.classes or rows.schema.classes)
    if classes == rows.schema.classes:
        return rows
    order, reading = match_classes(path, rows.schema.classes, classes), rows.schema.reading
    is_own = (rows.labels != NO_LABEL) & (rows.labels < len(classes))
    if len(reading.score_columns) > 1:
        reading = replace(reading, score_columns=tuple(reading.score_columns[at] for at in order))
    return replace(
        rows,
        schema=replace(rows.schema, classes=classes, reading=reading),
        logits=rows.logits.take(order, axis=1),
        labels=np.where(is_own, np.argsort(order)[rows.labels * is_own], rows.labels),
        indicators=None if rows.indicators is None else rows.indicators.take(order, axis=1),
    )


def _with_features(path: Path, rows: Rows, settings: DataSettings) -> Rows:
    """Keep the stored features that the settings name, if they have names."""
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
