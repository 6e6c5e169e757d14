"""Calibrant's own Parquet files of rows. docs/formats.md describes them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import InputError
from ...core.numerics import Array
from ...core.persistence import StoredFormat, replacing
from ...core.rows import COLUMNS, NAMED_COLUMNS, NO_LABEL, Reading, Rows, Schema, concatenate
from . import cells

ROWS_FORMAT = StoredFormat([lambda schema: schema | {"reading": {}}, dict])
"""Version 2 adds the reading, the categories, and the columns `key`, `later` and `version`. In
version 3, a label may be of a class that the model lacks, a log has its answers, and
multi-label rows have `indicators`."""

SCHEMA_KEY = b"calibrant"
ANSWER_PREFIX = "answer:"
"""What the columns start with in which a service logs its answers. `Rows` leave them out."""
_STORED_NAMES = {
    name: name if name in ("logits", "features", "indicators") else name.removesuffix("s")
    for name in COLUMNS
}
"""A column of single values is stored under its field's name in the singular."""
_PREFIXES = {family: f"{family.removesuffix('s')}:" for family in NAMED_COLUMNS}
_GROUP_CELLS = 1 << 22  # 4,096 rows of 1,000 classes
_MOST_GROUP_ROWS = 1 << 17


def rows_per_batch(width: int) -> int:
    """How many rows of this many numbers to hold, read or write at a time."""
    return max(256, min(_MOST_GROUP_ROWS, _GROUP_CELLS // max(width, 1)))


class RowWriter:
    """Collects batches into row groups of equal size. `writing_rows` makes one."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.count = 0
        self._path, self._stack = path, stack
        self._pending: list[Rows] = []
        self._writer: Any = None

    def add(self, rows: Rows) -> None:
        """Append a batch."""
        self._pending.append(rows)
        self.count += len(rows)
        width = rows.logits.shape[1] + (0 if rows.features is None else rows.features.shape[1])
        size = rows_per_batch(width)
        if sum(map(len, self._pending)) >= size:
            joined = concatenate(self._pending)
            whole = len(joined) // size * size
            self._write(joined[:whole], size)
            self._pending = [joined[whole:]]

    def finish(self) -> None:
        """Write what is left."""
        if not self._pending:
            raise InputError("There are no rows to write.")
        rest = concatenate(self._pending)
        if len(rest) or self._writer is None:
            self._write(rest, _MOST_GROUP_ROWS)

    def _write(self, rows: Rows, group_size: int) -> None:
        table = to_table(rows)
        if self._writer is None:
            writer = pq.ParquetWriter(
                self._path, table.schema, use_dictionary=False, write_statistics=False
            )
            self._writer = self._stack.enter_context(writer)
        self._writer.write_table(table, row_group_size=group_size)


@contextmanager
def writing_rows(path: Path, durable: bool = False) -> Iterator[RowWriter]:
    """Stream rows into a file that appears only when it is complete."""
    with replacing(path, durable) as temporary, ExitStack() as stack:
        writer = RowWriter(temporary, stack)
        yield writer
        writer.finish()


def write_rows(path: Path, batches: Iterable[Rows]) -> int:
    """Write all the batches, and return the number of rows.

    Args:
        path: The Parquet file to write. It appears only when it is complete.
        batches: One or more batches, as `stream_rows` yields them.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, pipeline
        >>> logits, labels = example_scores(500)
        >>> np.savez("scores.npz", logits=logits, labels=labels)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> first = (rows[:100] for rows in pipeline.stream_rows(path))
        >>> pipeline.write_rows(Path("first.parquet"), first)
        100
    """
    with writing_rows(path) as writer:
        for batch in batches:
            writer.add(batch)
    return writer.count


def is_rows_file(path: Path) -> bool:
    """Whether this is a readable Parquet file of rows that Calibrant wrote."""
    return has_metadata(path, SCHEMA_KEY)


def has_metadata(path: Path, key: bytes) -> bool:
    """Whether this is a readable Parquet file with that key."""
    try:
        return path.is_file() and key in (pq.read_schema(path).metadata or {})
    except (pa.ArrowException, OSError, ValueError):
        return False


def stream_rows(path: Path, features: bool = True) -> Iterator[Rows]:
    """Yield the rows a row group at a time; at least one batch, even if it is empty.

    Args:
        path: A file that `extract`, `write_rows` or `write_parts` wrote.
        features: Whether to read the features too.

    Returns:
        Batches, each with arrays such as `ids`, `logits`, `labels` and `features`.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, pipeline
        >>> logits, labels = example_scores(500)
        >>> np.savez("scores.npz", logits=logits, labels=labels)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> [rows.logits.shape for rows in pipeline.stream_rows(path)]
        [(500, 3)]
    """
    try:
        with pq.ParquetFile(path) as file:
            schema = _read_schema(path, file.schema_arrow)
            columns = [
                name
                for name in file.schema_arrow.names
                if (features or name != "features") and not name.startswith(ANSWER_PREFIX)
            ]
            if not file.num_row_groups:
                yield _from_table(file.schema_arrow.empty_table().select(columns), schema)
            for group in range(file.num_row_groups):
                yield _from_table(file.read_row_group(group, columns=columns), schema)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error


def read_rows(path: Path, features: bool = True) -> Rows:
    """Read all the rows into memory."""
    return concatenate(stream_rows(path, features))


def to_parquet(rows: Rows) -> bytes:
    """One batch as the bytes of a file, for a database to hold."""
    sink = pa.BufferOutputStream()
    pq.write_table(to_table(rows), sink, use_dictionary=False, write_statistics=False)
    return bytes(sink.getvalue().to_pybytes())


def from_parquet(content: bytes, source: str) -> Rows:
    """The batch that `to_parquet` was given. `source` names it in errors."""
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{source} cannot be read as Parquet: {error}") from error
    return _from_table(table, _read_schema(source, table.schema))


def _read_schema(path: Path | str, arrow_schema: Any) -> Schema:
    try:
        stored = json.loads((arrow_schema.metadata or {})[SCHEMA_KEY])
        stored = ROWS_FORMAT.upgraded(stored, stored.pop("format_version"), path)
        names: dict[str, Any] = {key: tuple(stored[key]) for key in ("classes", "feature_names")}
        names["categories"] = {name: tuple(v) for name, v in stored.get("categories", {}).items()}
        columns = {"score_columns": tuple(stored["reading"].get("score_columns", ()))}
        return Schema(**(stored | names | {"reading": Reading(**(stored["reading"] | columns))}))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} was not written by Calibrant, or is damaged.") from error


def to_arrow(values: Array, missing: Array | None = None) -> Any:
    """A column for a vector, or a fixed-size list column for a matrix.

    It is built from buffers, since `pa.array` imports pandas.
    """
    if values.dtype.kind in "UO":
        return cells.string_array(values.tolist())
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(to_arrow(values.ravel()), values.shape[1])
    if values.dtype.kind == "b":
        return to_arrow(values.view(np.uint8)).cast(pa.bool_())
    valid = None if missing is None else pa.py_buffer(np.packbits(~missing, bitorder="little"))
    buffers = [valid, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_table(rows: Rows) -> Any:
    """The rows as they are stored."""
    columns = {_STORED_NAMES[name]: to_arrow(getattr(rows, name)) for name in rows.present()}
    columns["label"] = to_arrow(rows.labels.astype(np.int32), rows.labels == NO_LABEL)
    for family, prefix in _PREFIXES.items():
        columns |= {prefix + name: to_arrow(v) for name, v in getattr(rows, family).items()}
    described = json.dumps({"format_version": ROWS_FORMAT.version, **asdict(rows.schema)})
    return pa.Table.from_arrays(
        list(columns.values()), list(columns), metadata={SCHEMA_KEY: described}
    )


def to_numpy(column: Any) -> Array:
    """A stored column, as `to_arrow` was given it."""
    array = column.combine_chunks() if column.num_chunks != 1 else column.chunk(0)
    if hasattr(array, "value_lengths"):  # of fixed size, or plain as pandas rewrites it
        values = to_numpy(pa.chunked_array([array.flatten()]))
        width = getattr(array.type, "list_size", None) or len(values) // max(len(array), 1)
        return values.reshape(len(array), width)
    if pa.types.is_floating(kind := array.type) or pa.types.is_integer(kind) or kind == pa.bool_():
        return cells.to_numpy(array) if len(array) else np.empty(0, array.type.to_pandas_dtype())
    return cells.as_text(array) if len(array) else np.empty(0, np.str_)


def _from_table(table: Any, schema: Schema) -> Rows:
    names = table.column_names
    columns: dict[str, Any] = {
        field: to_numpy(table[name]) for field, name in _STORED_NAMES.items() if name in names
    }
    columns["labels"] = np.nan_to_num(columns["labels"], nan=NO_LABEL).astype(np.int64)
    for family, prefix in _PREFIXES.items():
        own = (name for name in names if name.startswith(prefix))
        columns[family] = {name.removeprefix(prefix): to_numpy(table[name]) for name in own}
    return Rows(schema, **columns)
