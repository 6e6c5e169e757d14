"""Reading Calibrant's own Parquet rows as the settings ask."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from ...config.data import DataSettings, option
from ...core.errors import InputError, unknown_name
from ...core.labels import NO_LABEL
from ...core.rows import Rows
from ..stored_rows import stream_rows
from .classes import match_classes


def stream_stored(path: Path, settings: DataSettings) -> Iterator[Rows]:
    """The rows, with the classes and features that the settings give."""
    for rows in stream_rows(path):
        if not len(rows):
            raise InputError(f"{path} is empty: it has no rows.")
        if settings.weight_kind == "sampling":
            rows = replace(rows, schema=replace(rows.schema, weight_kind="sampling"))
        yield _with_features(path, _with_classes(path, rows, settings), settings)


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
