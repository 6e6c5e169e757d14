"""A table in any supported format, read in batches. docs/input-files.md describes the formats."""

import csv
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ....core.errors import CalibrantError, InputError, unknown_name
from ....core.names import NameIndex, column_key
from ....engine.config.data import DataSettings, option
from ..cells import as_objects_or_none, string_array
from ..rows import to_arrow
from .batch import Batch, Format
from .csv_format import CsvFormat
from .json_format import JsonFormat
from .numpy_format import NpyFormat, NpzFormat
from .parquet_format import ParquetFormat, partition_of
from .text_file import open_text

MOST_COLUMNS = 200_000

_INDEX_COLUMN = re.compile(r"\s*|Unnamed: \d+(\.\d+)?|__index_level_\d+__")
_CORRUPT_FILE_ERRORS = (
    pa.ArrowException,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    ValueError,
    RuntimeError,  # an archive that is encrypted, or compressed by an unknown method
    OverflowError,
    SystemError,  # NumPy text that holds no valid character
)


class Table:
    """Named columns that can be streamed any number of times. `open_table` makes one."""

    def __init__(self, path: Path, source: Format) -> None:
        self.path, self._source = path, source
        self.columns = [name for name in source.names if not _INDEX_COLUMN.fullmatch(name)]
        """The names in the file's order, without pandas' unnamed index."""
        self.rows = source.rows
        """The number of rows, if that is known without reading them."""
        self.decimal = source.decimal
        """The decimal mark, if a setting or the first rows determine it."""
        self.members_first = source.members_first
        """Whether an ensemble's array is stored as (members, rows, classes)."""
        if not self.columns:
            raise InputError(f"{path} is empty: it has no named columns.")
        if len(self.columns) > MOST_COLUMNS:
            raise InputError(f"{path} has more than {MOST_COLUMNS:,} columns.")
        self._counts = Counter(source.names)
        self._index = NameIndex(self.columns, column_key)
        self._derived: dict[str, tuple[list[str], Callable[[Batch], Any]]] = {}
        self._kept: tuple[str, str] | None = None
        self.pandas_index: str | None = None
        """The column that was a DataFrame's index, unless that was the default row numbers."""

    def derive(self, name: str, sources: list[str], make: Callable[[Batch], Any]) -> str:
        """Add a column computed from `sources`. It is found by its name, and not by patterns."""
        self._derived[name] = sources, make
        return name

    def add_fields(self, paths: Iterable[str]) -> None:
        """Make a column of each path that leads into a column's objects, such as `result.0.top`."""
        for path in paths:
            head, *keys = path.split(".")
            if keys and not self.glob(path) and (column := self.find(head)):
                self.columns.append(self.derive(path, [column], partial(_field, column, keys)))

    def keep(self, column: str, value: str) -> None:
        """From now on, give only the rows that have this text in a column."""
        self._kept = column, value

    def find(self, name: str) -> str | None:
        """The column with this name, or else the only match when case and spaces are ignored."""
        position = self._index.find(name)
        if position is None or name in self._derived:
            return next((own for own in self._derived if column_key(own) == column_key(name)), None)
        return self.columns[position]

    def require(self, name: str, setting: str) -> str:
        """The column that a setting names."""
        found = self.find(name)
        if found is None:
            problem = unknown_name("column", name, self.columns)
            raise InputError(f"{self.path}: {problem} Check {option(setting)}.")
        return found

    def glob(self, pattern: str) -> list[str]:
        """The column of this name, or else those that match it as a pattern such as `shap_*`."""
        if found := self.find(pattern):
            return [found]
        return [name for name in self.columns if fnmatchcase(name.lower(), pattern.lower())]

    def expand(
        self, patterns: Iterable[str], setting: str, skip: Collection[str] = ()
    ) -> list[str]:
        """The columns that match a setting's names and patterns. No pattern matches `skip`."""
        columns = []
        for pattern in patterns:
            matched = [name for name in self.glob(pattern) if name not in skip]
            columns += matched or [self.require(pattern, setting)]
        return list(dict.fromkeys(columns))

    def batches(self, columns: Iterable[str] | None = None) -> Iterator[Batch]:
        """Stream these columns, or all. No batch is empty, and a table with no rows is an error."""
        columns = self.columns if columns is None else columns
        if self._kept is None:
            yield from self.all_batches(columns)
            return
        (column, value), start = self._kept, 0
        for batch in self.all_batches([*columns, column]):
            if len(indexes := np.flatnonzero(batch.text(column) == value)):
                yield batch.taken(indexes, start)
                start += len(indexes)

    def all_batches(self, columns: Iterable[str]) -> Iterator[Batch]:
        """The same, with every row of the file, whichever `keep` has chosen."""
        wanted = self.with_sources(columns)
        names = [name for name in wanted if name not in self._derived]
        for name in names:
            if self._counts[name] != 1:
                raise InputError(
                    f"{self.path} has {self._counts[name]} columns called {name!r}, and needs one."
                )
        start = 0
        with _reading(self.path):
            for chunk in self._source.chunks(names):
                if chunk.size:
                    batch = Batch(start, chunk, self._source.decimal)
                    for name in filter(self._derived.__contains__, wanted):
                        batch = batch.with_column(name, self._derived[name][1](batch))
                    yield batch
                    start += chunk.size
        if not start:
            raise InputError(f"{self.path} is empty: it has no rows.")

    def with_sources(self, names: Iterable[str]) -> list[str]:
        """These columns, each after the ones that it is derived from."""
        ordered = []
        for name in names:
            ordered += self.with_sources(self._derived[name][0]) if name in self._derived else []
            ordered.append(name)
        return list(dict.fromkeys(ordered))


def open_table(path: Path, settings: DataSettings) -> Table:
    """Open a file, or a folder of Parquet files. The first bytes identify the format.

    `scores.npz#test` stands for the arrays of `scores.npz` whose names start with `test_`.
    """
    with _reading(path):
        table = Table(path, source := _open_format(path, settings))
    folders = takewhile(lambda folder: "=" in folder, reversed(path.parent.parts))
    for key, value in partition_of(folders).items():
        if not table.find(key):
            table.derive(key, [], partial(_repeated, value))
    table.add_fields(settings.score_columns)
    if source.pandas_index:
        table.pandas_index = _index_column(table, source.pandas_index)
    return table


def _repeated(value: str, batch: Batch) -> Any:
    return pa.repeat(string_array([value])[0], len(batch))


def _field(column: str, keys: list[str], batch: Batch) -> Any:
    cells = as_objects_or_none(batch.column(column))
    for key in keys:
        fields = (dict(enumerate(cell)) if isinstance(cell, list) else cell for cell in cells)
        cells = [
            {str(k): v for k, v in one.items()}.get(key) if isinstance(one, dict) else None
            for one in fields
        ]
    return string_array(["" if cell is None else json.dumps(cell, default=str) for cell in cells])


def _index_column(table: Table, index: str | dict[str, Any]) -> str | None:
    """Expose a DataFrame's index as a column, which is called `index` if it has no name."""
    if isinstance(index, str) and index in table.columns:
        return index
    name = str(index["name"] or "index") if isinstance(index, dict) else "index"
    if table.find(name):
        return None
    if isinstance(index, str):
        return table.derive(name, [index], lambda batch: batch.column(index))
    start, step = index["start"], index["step"]  # a range is stored only in the metadata
    if (index["name"], start, step) == (None, 0, 1):
        return None
    return table.derive(
        name, [], lambda batch: to_arrow(start + step * (batch.start + np.arange(len(batch))))
    )


def _open_format(path: Path, settings: DataSettings) -> Format:
    if path.is_dir():
        return ParquetFormat(path, settings)
    name, _, part = path.name.rpartition("#")
    if name and not path.exists() and zipfile.is_zipfile(archive := path.parent / name):
        return NpzFormat(archive, settings, f"{part}_")
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}.")
    with path.open("rb") as file:
        magic = file.read(6)
    if not magic:
        raise InputError(f"{path} is empty.")
    if magic.startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet":
        return ParquetFormat(path, settings)
    if magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return NpzFormat(path, settings)
    if magic == b"\x93NUMPY":
        return NpyFormat(path, settings)
    with open_text(path, settings.encoding) as text:
        is_json = re.match(r'[\s\[\ufeff]*\{\s*"', text.read(1024))
    if is_json or path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return JsonFormat(path, settings)
    return CsvFormat(path, settings)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except CalibrantError:
        raise
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except _CORRUPT_FILE_ERRORS as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error
