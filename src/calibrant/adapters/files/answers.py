"""The answers in a service's log: the columns that record each decision. See docs/formats.md."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...core.errors import InputError
from ...core.numerics import Array
from ...core.rows import MODEL_VERSION, Rows
from ...model.bundle.prediction import MultilabelPrediction, Prediction
from . import cells
from .rows import ANSWER_PREFIX, SCHEMA_KEY, is_rows_file, to_arrow, to_numpy, to_table

_BUNDLE, _TIME = f"{ANSWER_PREFIX}bundle", f"{ANSWER_PREFIX}time"
_IDENTIFYING = ("id", "version", MODEL_VERSION)


def log_table(rows: Rows, decided: Mapping[str, Array], times: Array, bundle: str) -> Any:
    """Rows, with the fields of their `Prediction`, when each was answered, and by which bundle."""
    table = to_table(rows)
    for name, values in decided.items():
        table = table.append_column(ANSWER_PREFIX + name, to_arrow(np.asarray(values)))
    hashes = pa.repeat(cells.string_array([bundle])[0], len(rows))
    return table.append_column(_TIME, to_arrow(times)).append_column(_BUNDLE, hashes)


def logged_bundle(path: Path) -> str | None:
    """The hash of the bundle that answered a file's rows, if it is a log that says."""
    if not is_rows_file(path) or _BUNDLE not in pq.read_schema(path).names:
        return None
    return next(iter(_read(path, [_BUNDLE])[_BUNDLE][:1].to_pylist()), None)


class LoggedAnswer(NamedTuple):
    """One row's answer."""

    time: float
    version: int
    model_version: str | None
    """The base model that the caller named, if it named one."""
    bundle: str
    answer: dict[str, Any]
    """As `POST /predict` gave it, for this row alone."""


@dataclass(frozen=True)
class Answers:
    """Some of one bundle's answers, with their rows' ids."""

    table: Any

    @classmethod
    def in_log(cls, log: Any) -> Self | None:
        """Those of a log's table. An earlier release's has none."""
        return cls(log.select(_own(log.column_names))) if _BUNDLE in log.column_names else None

    @classmethod
    def in_file(cls, path: Path) -> Self | None:
        """Those of a file, if it is a log that has any."""
        if not logged_bundle(path):
            return None
        return cls(_read(path, _own(pq.read_schema(path).names)))

    @classmethod
    def from_parquet(cls, content: bytes) -> Self:
        """What `to_parquet` was given."""
        return cls(pq.ParquetFile(pa.BufferReader(content)).read())

    def to_parquet(self) -> bytes:
        """As the bytes of a file, for a database to hold."""
        pq.write_table(self.table, sink := pa.BufferOutputStream(), write_statistics=False)
        return bytes(sink.getvalue().to_pybytes())

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __iter__(self) -> Iterator[LoggedAnswer]:
        classes = tuple(json.loads(self.table.schema.metadata[SCHEMA_KEY])["classes"])
        for place in range(len(self)):
            row = self.table.slice(place, 1)
            decided = {
                name.removeprefix(ANSWER_PREFIX): to_numpy(row[name])
                for name in row.column_names
                if name not in (*_IDENTIFYING, _BUNDLE, _TIME)
            }
            kind = MultilabelPrediction if "review" in decided else Prediction
            own = {k: v for k, v in decided.items() if k in kind.__dataclass_fields__}
            fields = decided | kind(classes, **own).by_name()
            answer = {k: np.asarray(v, object)[0] for k, v in fields.items() if k != "classes"}
            [facts] = row.to_pylist()
            yield LoggedAnswer(
                facts[_TIME],
                facts["version"],
                facts.get(MODEL_VERSION),
                facts[_BUNDLE],
                {"classes": list(classes)}
                | {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in answer.items()},
            )

    @property
    def ids(self) -> Array:
        """Each row's."""
        return to_numpy(self.table["id"])

    @property
    def bundle(self) -> str:
        """The hash of the one that gave them."""
        return str(self.table[_BUNDLE][0].as_py())

    def after(self, count: int) -> Self:
        """All but the first so many."""
        return type(self)(self.table.slice(min(count, len(self))))

    def of_id(self, row_id: str) -> Self:
        """Those of one id."""
        return type(self)(rows_of_id(self.table, row_id))


def rows_of_id(log: Any, row_id: str) -> Any:
    """The rows of a log's table that have an id."""
    return log.filter(pc.equal(log["id"], cells.string_array([row_id])[0]))


def _own(columns: list[str]) -> list[str]:
    return [name for name in columns if name in _IDENTIFYING or name.startswith(ANSWER_PREFIX)]


def _read(path: Path, columns: list[str]) -> Any:
    try:
        with pq.ParquetFile(path) as file:
            return file.read(columns)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error
