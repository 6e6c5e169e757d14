"""The Parquet files in which a service logs the labels that it is given. See docs/formats.md."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..core.errors import InputError
from ..core.files import replacing
from ..core.formats import StoredFormat
from ..core.labels import match_labels
from ..core.numerics import Array
from .stored_rows import has_metadata, to_arrow
from .tables import cells

LABELS_FORMAT = StoredFormat()

_KEY = b"calibrant labels"


class LateLabels(NamedTuple):
    """Labels for rows that came apart from them."""

    ids: Array
    labels: Array
    """Positions among the classes."""
    times: Array | None = None
    """When each was given, if that is known. An id may then come more than once."""


def write_labels(path: Path, late: LateLabels, classes: Sequence[str]) -> None:
    """Write labels that have times, by their classes' names."""
    columns = late.ids, np.array(classes, object)[late.labels], np.asarray(late.times)
    table = pa.Table.from_arrays(
        list(map(to_arrow, columns)),
        ["id", "label", "time"],
        metadata={_KEY: json.dumps({"format_version": LABELS_FORMAT.version})},
    )
    with replacing(path, durable=True) as temporary:
        pq.write_table(table, temporary)


def is_labels_file(path: Path) -> bool:
    """Whether `write_labels` wrote this."""
    return has_metadata(path, _KEY)


def read_stored_labels(path: Path, classes: Sequence[str]) -> LateLabels:
    """Read them back, for these classes."""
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
            cells.to_numpy(times),
        )
    except (pa.ArrowException, OSError, KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{path} cannot be read as a log of labels: {error}") from error
