"""Writing predictions as Parquet, CSV or JSON Lines."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from ...core.errors import ConfigError
from ...core.numerics import Array
from ...core.persistence import replacing
from ...core.rows import MODEL_VERSION, NO_LABEL, Rows
from ...model.bundle.prediction import Prediction

Results = dict[str, Any]
"""Columns by name. The decisions among them show that a file is not a model's raw scores."""

_FORMULA = re.compile(r"[=@\t\r]|[-+](?!\d*\.?\d*$)")


def results_of(rows: Rows, prediction: Prediction) -> Results:
    """The columns for one batch."""
    names = np.array([*rows.schema.label_names, None], dtype=object)
    probabilities = np.ascontiguousarray(prediction.probabilities.T)
    return {
        "id": rows.ids.tolist(),
        "predicted": names[prediction.label].tolist(),
        "confidence": prediction.confidence,
        "set": prediction.set_names,
        "accept": prediction.accept,
        "unfamiliar": prediction.unfamiliar,
        "label": names[np.where(rows.labels == NO_LABEL, -1, rows.labels)].tolist(),
        **{f"prob_{name}": p for name, p in zip(prediction.classes, probabilities, strict=True)},
        "action": prediction.action.tolist(),
        "audit": prediction.audit,
        "guarded": prediction.guarded,
        **prediction.others,
        **({MODEL_VERSION: [name] * len(rows)} if (name := rows.schema.model_version) else {}),
    }


def write_results(path: Path, batches: Iterable[Results]) -> None:
    """Stream batches into a file, whose suffix gives its format. It appears only when complete."""
    if path.suffix.lower() not in _WRITERS:
        raise ConfigError(f"The name {path} must end in one of: {', '.join(_WRITERS)}.")
    with replacing(path) as temporary:
        _WRITERS[path.suffix.lower()](temporary, iter(batches))


def _table(results: Results, set_type: Any) -> Any:
    types = {"id": pa.string(), "predicted": pa.string(), "label": pa.string(), "set": set_type}
    return pa.table({name: pa.array(column, types.get(name)) for name, column in results.items()})


def _write_tables(tables: Iterator[Any], open_writer: Callable[[Any], Any]) -> None:
    first = next(tables)
    with open_writer(first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_parquet(path: Path, batches: Iterator[Results]) -> None:
    _write_tables(
        (_table(results, pa.list_(pa.string())) for results in batches),
        lambda schema: pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False),
    )


def _write_csv(path: Path, batches: Iterator[Results]) -> None:
    _write_tables(
        (_table(_as_cells(results), pa.string()) for results in batches),
        lambda schema: pyarrow.csv.CSVWriter(str(path), schema),
    )


def _as_cells(results: Results) -> Results:
    """Sets become JSON, and other text is escaped."""
    texts = {
        name: [text and escaped(text) for text in results[name]]
        for name in results.keys() & {"id", "predicted", "label", "action", MODEL_VERSION}
    }
    encode = json.JSONEncoder(ensure_ascii=False).encode
    sets = {"set": list(map(encode, results["set"]))} if "set" in results else {}
    return results | texts | sets


def escaped(text: str) -> str:
    """Text for a CSV file's cell, with an apostrophe before it if it would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescaped(texts: Array) -> Array:
    """Text from a CSV file of results, without the apostrophes that were put before formulas."""
    return np.array([t[1:] if t[:1] == "'" and _FORMULA.match(t, 1) else t for t in texts.tolist()])


def _write_json_lines(path: Path, batches: Iterator[Results]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for results in batches:
            for row in _table(results, pa.list_(pa.string())).to_pylist():
                print(json.dumps(row, ensure_ascii=False), file=file)


_WRITERS = {".parquet": _write_parquet, ".csv": _write_csv, ".jsonl": _write_json_lines}
