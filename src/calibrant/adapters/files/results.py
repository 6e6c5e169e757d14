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
from ...core.inputs.multilabel import as_json, named_labels
from ...core.numerics import Array
from ...core.persistence import replacing
from ...core.rows import MODEL_VERSION, Rows
from ...model.bundle.prediction import Prediction

Results = dict[str, Any]
"""Columns by name. The decisions among them show that a file is not a model's raw scores."""

_FORMULA = re.compile(r"[=@\t\r]|[-+](?!\d*\.?\d*$)")


def results_of(rows: Rows, prediction: Prediction) -> Results:
    """The columns for one batch."""
    positions, texts = named_labels(rows)
    texts = tuple(map(as_json, texts)) if rows.schema.is_multilabel else texts
    columns = list(prediction.as_columns().items())
    first = next(at for at, (name, _) in enumerate(columns) if name.startswith("prob_"))
    return {
        "id": rows.ids.tolist(),
        **dict(columns[:first]),
        "label": np.array([*texts, None], dtype=object)[positions].tolist(),
        **dict(columns[first:]),
        **({MODEL_VERSION: [name] * len(rows)} if (name := rows.schema.model_version) else {}),
    }


def write_results(path: Path, batches: Iterable[Results]) -> None:
    """Stream batches into a file, whose suffix gives its format. It appears only when complete."""
    if path.suffix.lower() not in _WRITERS:
        raise ConfigError(f"The name {path} must end in one of: {', '.join(_WRITERS)}.")
    with replacing(path) as temporary:
        _WRITERS[path.suffix.lower()](temporary, iter(batches))


def _lists_in(results: Results) -> tuple[str, ...]:
    """The columns that hold lists of names. Only multi-label results have `review`."""
    return ("set", "predicted", "review") if "review" in results else ("set",)


def _table(results: Results, list_type: Any) -> Any:
    types = dict.fromkeys(("id", "predicted", "label"), pa.string())
    types |= dict.fromkeys(_lists_in(results), list_type)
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
    """Lists of names become JSON, and other text is escaped."""
    lists = results.keys() & _lists_in(results)
    texts = {
        name: [text and escaped(text) for text in results[name]]
        for name in results.keys() & {"id", "predicted", "label", "action", MODEL_VERSION} - lists
    }
    encode = json.JSONEncoder(ensure_ascii=False).encode
    return results | texts | {name: list(map(encode, results[name])) for name in lists}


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
