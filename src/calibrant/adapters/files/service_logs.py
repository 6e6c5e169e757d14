"""The files in which a service logs its rows and labels. See docs/formats.md."""

import json
import re
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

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

LABELS_FORMAT = StoredFormat([dict])
"""In version 2, a blank withdraws an id's label."""
MAX_AGE, MOST_ROWS, MOST_BYTES = 3600, 20_000, 8_000_000
"""How long a log may grow, in seconds, and how large."""

_NAME = re.compile(r"(?:served-v(?P<version>\d+)|labels)-\d{8}T\d{6}-[0-9a-f]{8}\.parquet")
_KEY = b"calibrant labels"
_CLOCK_SLACK = 1  # seconds by which a file's time may lag behind the clock's


def log_name(version: int | None, at: float | None = None, number: int | None = None) -> str:
    """A unique file name for a log of a version's rows, or of labels if `version` is None."""
    kind = "labels" if version is None else f"served-v{version}"
    when = datetime.now(UTC) if at is None else datetime.fromtimestamp(at, UTC)
    suffix = uuid.uuid4().hex[:8] if number is None else f"{number % 2**32:08x}"
    return f"{kind}-{when:%Y%m%dT%H%M%S}-{suffix}.parquet"


def spare_folder(incoming: Path) -> Path:
    """Where a service keeps a copy of each log, once the flow has made this folder.

    The incoming folder may be emptied after a run, with a log that has grown since it was read.
    """
    return (incoming := incoming.resolve()).parent / f".{incoming.name}-unread"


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
    """For multi-label rows, their distinct `label_texts`."""
    times: Array | None = None
    """When a service was given each. An id may then recur, and `NO_LABEL` withdraws its label."""
    inclusion: Array | None = None
    """Each row's chance of being chosen, if they are a sample."""

    @property
    def names(self) -> Array:
        """Each label's class, or a blank."""
        return np.array([*self.classes, ""])[self.labels]


def labels_table(late: LateLabels, model_version: str | None = None) -> Any:
    """Timestamped labels, as class names, with any base model that they were sent for."""
    about = {"format_version": LABELS_FORMAT.version, MODEL_VERSION: model_version}
    columns = map(to_arrow, (late.ids, late.names, np.asarray(late.times)))
    return pa.Table.from_arrays(
        list(columns), ["id", "label", "time"], metadata={_KEY: json.dumps(about)}
    )


def write_log(path: Path, table: Any, durable: bool = False) -> None:
    """Write a log of rows or of labels."""
    with replacing(path, durable) as temporary:
        pq.write_table(table, temporary, use_dictionary=False, write_statistics=False)


def times_given(times: Array, written: float) -> Array:
    """The times of a log's labels, whose sender's clock may have been fast.

    None was given after the log was written, nor after one that follows it in the log.

    >>> times_given(np.array([10.0, 905, 907, 12]), written=20).tolist()
    [10.0, 12.0, 12.0, 12.0]
    """
    ahead = times.max(initial=written) - written
    shifted = np.where(times > written + _CLOCK_SLACK, times - ahead, times)
    return np.minimum.accumulate(shifted[::-1])[::-1]


def is_labels_file(path: Path) -> bool:
    """Whether this is a log of labels."""
    return has_metadata(path, _KEY)


def model_of_labels(path: Path) -> str:
    """The base model that such a file's labels were sent for, or else a blank."""
    return model_in(pq.read_schema(path))


def model_in(schema: Any) -> str:
    """The same, from the schema of such a log."""
    with suppress(json.JSONDecodeError):  # which reading the labels reports
        return json.loads(schema.metadata[_KEY]).get(MODEL_VERSION) or ""
    return ""


def read_stored_labels(path: Path, classes: Sequence[str] | None) -> LateLabels:
    """Read a log of labels, as positions among these classes, or else among its own texts."""
    try:
        with pq.ParquetFile(path) as file:
            LABELS_FORMAT.check(
                json.loads(file.schema_arrow.metadata[_KEY])["format_version"], path
            )
            table = file.read()
        ids, names, times = (table[name].combine_chunks() for name in ("id", "label", "time"))
        classes = classes or sorted(set(names.to_pylist()) - {""})
        return LateLabels(
            cells.as_text(ids),
            match_labels(cells.as_text(names), classes, len(table), positions=False),
            tuple(classes),
            times_given(cells.to_numpy(times), min(path.stat().st_ctime, time.time())),
        )
    except (pa.ArrowException, OSError, KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{path} cannot be read as a log of labels: {error}") from error
