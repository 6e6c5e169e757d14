"""The files in which a service logs its rows and labels. See docs/formats.md."""

import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import InputError
from ...core.inputs.labels import match_labels
from ...core.numerics import Array
from ...core.persistence import StoredFormat, replacing
from ...core.rows import MODEL_VERSION
from . import cells
from .rows import has_metadata, to_arrow

LABELS_FORMAT = StoredFormat()

_NAME = re.compile(r"(?:served-v(?P<version>\d+)|labels)-\d{8}T\d{6}-[0-9a-f]{8}\.parquet")
_KEY = b"calibrant labels"


def log_name(version: int | None) -> str:
    """A unique file name for a log of a version's rows, or of labels if `version` is None."""
    kind = "labels" if version is None else f"served-v{version}"
    return f"{kind}-{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}.parquet"


def is_log(path: Path) -> bool:
    """Whether a file is named as a service's log."""
    return bool(_NAME.fullmatch(path.name))


def logged_version(path: Path) -> int | None:
    """The version that answered a log's rows.

    >>> logged_version(Path(log_name(3))), logged_version(Path("scores.csv"))
    (3, None)
    """
    parts = _NAME.fullmatch(path.name)
    return int(parts["version"]) if parts and parts["version"] else None


class LateLabels(NamedTuple):
    """Labels that arrive separately from their rows."""

    ids: Array
    labels: Array
    """Positions among the classes."""
    classes: tuple[str, ...]
    times: Array | None = None
    """When each was given, if that is known. An id may then occur more than once."""
    inclusion: Array | None = None
    """Each row's chance of being chosen, if they are a sample."""

    @property
    def names(self) -> Array:
        """Each label's class, or a blank."""
        return np.array([*self.classes, ""])[self.labels]


def write_labels(path: Path, late: LateLabels, model_version: str | None = None) -> None:
    """Write timestamped labels, as class names, with any base model that they were sent for."""
    about = {"format_version": LABELS_FORMAT.version, MODEL_VERSION: model_version}
    columns = late.ids, late.names, np.asarray(late.times)
    table = pa.Table.from_arrays(
        list(map(to_arrow, columns)),
        ["id", "label", "time"],
        metadata={_KEY: json.dumps(about)},
    )
    with replacing(path, durable=True) as temporary:
        pq.write_table(table, temporary)


def is_labels_file(path: Path) -> bool:
    """Whether `write_labels` wrote this file."""
    return has_metadata(path, _KEY)


def model_of_labels(path: Path) -> str:
    """The base model that such a file's labels were sent for, or else a blank."""
    with suppress(json.JSONDecodeError):  # which reading the labels reports
        return json.loads(pq.read_schema(path).metadata[_KEY]).get(MODEL_VERSION) or ""
    return ""


def read_stored_labels(path: Path, classes: Sequence[str]) -> LateLabels:
    """Read what `write_labels` wrote, as positions among these classes."""
    try:
        with pq.ParquetFile(path) as file:
            LABELS_FORMAT.check(
                json.loads(file.schema_arrow.metadata[_KEY])["format_version"], path
            )
            table = file.read()
        ids, names, times = (table[name].combine_chunks() for name in ("id", "label", "time"))
        return LateLabels(
            cells.as_text(ids),
            match_labels(cells.as_text(names), classes, len(table), positions=False),
            tuple(classes),
            cells.to_numpy(times),
        )
    except (pa.ArrowException, OSError, KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{path} cannot be read as a log of labels: {error}") from error
