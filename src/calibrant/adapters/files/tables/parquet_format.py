"""Parquet input: one file, a folder of parts, or a Delta table."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from ....core.errors import InputError
from ....engine.config.data import DataSettings
from ..cells import string_array
from ..rows import rows_per_batch
from .batch import Chunk, Format, locate_row

LOG = "_delta_log"

_BUFFER = 1 << 16  # with it, even a huge row group is read a page at a time
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetFormat(Format):
    """Parts are read in the order of their names. A folder named `key=value` adds a column."""

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self._path = path
        self._parts = _find_parts(path) if path.is_dir() else [path]
        self.decimal = settings.decimal
        self.names = []
        count = 0
        for part in self._parts:
            with _open(part) as file:
                stored, known = file.schema_arrow.names, set(self.names)
                folders = [key for key in self._partition(part) if key not in stored]
                self.names += [name for name in stored + folders if name not in known]
                self.pandas_index = _pandas_index(file, is_whole=len(self._parts) == 1)
                count += file.metadata.num_rows
        self.rows = count

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        for part in self._parts:
            with _open(part) as file:
                yield from self._read_part(part, file, names)

    def _read_part(self, part: Path, file: Any, names: Sequence[str]) -> Iterator[Chunk]:
        present, partition = set(file.schema_arrow.names), self._partition(part)
        stored = [name for name in names if name in present]
        constants = {}
        for name in sorted(set(names) - present):
            if name not in partition:
                raise InputError(f"{part} has no column {name!r}, which other parts have.")
            constants[name] = string_array([partition[name]])[0]
        start = 0
        for batch in file.iter_batches(_batch_size(file, stored), columns=stored):
            arrays = {name: batch[name] for name in stored}
            arrays |= {name: pa.repeat(value, len(batch)) for name, value in constants.items()}
            yield Chunk(len(batch), arrays, partial(locate_row, part, start))
            start += len(batch)

    def _partition(self, part: Path) -> dict[str, str]:
        return partition_of(part.relative_to(self._path).parts[:-1])


def partition_of(folders: Iterable[str]) -> dict[str, str]:
    """The columns that folders named `key=value` give to the files inside them."""
    pairs = (folder.partition("=") for folder in folders)
    return {
        key: "" if value == _NULL_PARTITION else unquote(value)
        for key, equals, value in pairs
        if equals
    }


def _pandas_index(file: Any, is_whole: bool) -> str | dict[str, Any] | None:
    """The index's column name or range. A range is dropped if it does not match the rows."""
    levels = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    if len(levels) != 1:
        return None
    if isinstance(index := levels[0], str):
        return index if index in file.schema_arrow.names else None
    size = len(range(index["start"], index["stop"], index["step"]))
    return index if is_whole and size == file.metadata.num_rows else None


def _find_parts(folder: Path) -> list[Path]:
    live = _delta_parts(folder)
    parts = [
        path
        for path in sorted(folder.rglob("*") if live is None else live)
        if path.is_file()
        and path.suffix.lower() in (".parquet", ".parq", ".pq")
        and not any(name.startswith((".", "_")) for name in path.relative_to(folder).parts)
    ]
    if not parts:
        raise InputError(f"{folder} is a folder with no .parquet files. Give the name of a file.")
    return parts


def _delta_parts(folder: Path) -> set[Path] | None:
    """The files of a Delta table's latest version, or None if the folder is not one."""
    if not (folder / LOG).is_dir():
        return None
    commits = sorted(path for path in (folder / LOG).glob("*.json") if path.stem.isdigit())
    if [int(path.stem) for path in commits] != list(range(len(commits) or 1)):
        raise _unsupported_delta(folder, "whose first commits are gone")
    live: dict[Path, bool] = {}
    for commit in commits:
        actions = [json.loads(line) for line in commit.read_text("utf-8").splitlines() if line]
        for gone in (action["remove"] for action in actions if action.get("remove")):
            live.pop(folder / unquote(gone["path"]), None)
        for added in (action["add"] for action in actions if action.get("add")):
            live[folder / unquote(added["path"])] = bool(added.get("deletionVector"))
    if any(live.values()):
        raise _unsupported_delta(folder, "with rows that are marked as deleted")
    if not all(path.is_file() and ".." not in path.relative_to(folder).parts for path in live):
        raise _unsupported_delta(folder, "whose files are not all in it")
    return set(live)


def _unsupported_delta(folder: Path, why: str) -> InputError:
    return InputError(f"{folder} is a Delta table {why}. Export it as plain Parquet.")


def _open(path: Path) -> Any:
    try:
        return pq.ParquetFile(path, buffer_size=_BUFFER, pre_buffer=False)
    except pa.ArrowException as error:
        raise InputError(f"{path} is cut short, or is not Parquet: {error}") from error


def _batch_size(file: Any, names: list[str]) -> int:
    """Rows to read at a time, estimated from the size of the first few.

    The footer has sizes too, but pyarrow aborts the process on a damaged column's metadata.
    """
    sample = next(file.iter_batches(64, columns=names), None)
    return rows_per_batch(sample.nbytes // (4 * len(sample)) if sample else 1)
