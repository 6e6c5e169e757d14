"""Opening a model's data as a table, and reading the model's inputs from its columns."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...core.errors import InputError, unknown_name
from ...engine.config.data import DataSettings
from ...engine.config.model import PLACEHOLDER, ModelSettings
from ..files.predictions.truth import with_labels
from ..files.tables.batch import Batch
from ..files.tables.table import Table, open_table
from .image_inputs import image_root, is_image_folder, read_images, write_listing
from .model import Inputs, Traits
from .trees import TreeColumns

_IMAGE_COLUMNS = "image path img image_path file filename file_name filepath".split()
_TEXT_COLUMNS = ("text", "sentence", "content")
_STRINGS = (pa.string(), pa.large_string())


@dataclass(frozen=True)
class Examples:
    """A table, and what a model reads from it."""

    table: Table
    data: DataSettings
    columns: Sequence[str]
    read: Callable[[Batch], Inputs]
    subfolders: set[str] | None = None
    """The labels, if the table lists a folder of images."""

    def where(self, batch: Batch, row: int) -> str:
        """The location of a row's input in the user's files, for messages."""
        place, source = batch.where(row), self.read(batch)[row]
        if not isinstance(source, Path):
            return place
        return f"{place} ({source})" if self.subfolders is None else str(source)


def open_examples(
    data: DataSettings, model: ModelSettings, traits: Traits, scratch: Path
) -> Examples:
    """Open the data in the way that this kind of model needs."""
    examples = _open(data, model, traits, scratch)
    if data.is_multilabel:  # whose labels may be in several columns
        return replace(examples, data=with_labels(examples.table, examples.data, None))
    return examples


def _open(data: DataSettings, model: ModelSettings, traits: Traits, scratch: Path) -> Examples:
    if model.takes == "images":
        return _open_images(data, model, scratch)
    table = open_table(Path(data.path), data)
    if model.takes == "columns":
        columns = TreeColumns(table, traits.columns)
        return Examples(table, data, columns.names, columns.read)
    if model.prompt:
        return _open_prompts(table, data, model)
    column = _input_column(table, model, _TEXT_COLUMNS)
    return Examples(table, data, [column], partial(_read_texts, column=column))


def _input_column(table: Table, model: ModelSettings, usual_names: Sequence[str]) -> str:
    """The column that `model.input` names, or else the first that has a usual name."""
    names = [model.input] if model.input else usual_names
    found = next(filter(None, map(table.find, names)), None)
    if found is None:
        raise InputError(
            f"{table.path}: {unknown_name('column', names[0], table.columns)} "
            "Name the column that the model reads with model.input."
        )
    return found


def _open_prompts(table: Table, data: DataSettings, model: ModelSettings) -> Examples:
    prompt, columns = str(model.prompt), {}
    for name in PLACEHOLDER.findall(prompt):
        is_text = name == _TEXT_COLUMNS[0]
        found = _input_column(table, model, _TEXT_COLUMNS) if is_text else table.find(name)
        if found is None:
            problem = unknown_name("column", name, table.columns)
            raise InputError(f"{table.path}: {problem} Check model.prompt.")
        columns[name] = found

    def read(batch: Batch) -> list[str]:
        """For each row, a JSON list of the values for the prompt's placeholders."""
        texts = [batch.text(columns[name]).tolist() for name in PLACEHOLDER.findall(prompt)]
        rows = list(zip(*texts, strict=True))
        is_blank = np.array([not any(row) for row in rows])
        batch.refuse(is_blank, list(columns.values()), "there is no text. Remove the row.")
        return list(map(json.dumps, rows))

    return Examples(table, data, list(columns.values()), read)


def _open_images(data: DataSettings, model: ModelSettings, scratch: Path) -> Examples:
    if is_image_folder(Path(data.path)):
        listing = scratch / "images.parquet"
        subfolders = write_listing(data, listing)
        table, column = open_table(listing, data), "path"
    else:
        table, subfolders = open_table(Path(data.path), data), None
        column = _input_column(table, model, _IMAGE_COLUMNS)
    has_ids = data.id or table.find("id") or table.find("ids")
    if not has_ids and next(table.batches([column])).column(column).type in _STRINGS:
        data = data.model_copy(update={"id": column})  # more stable than a row number
    read = partial(read_images, column=column, root=image_root(data))
    return Examples(table, data, [column], read, subfolders)


def image_files(data: DataSettings, model: ModelSettings) -> Iterator[Path]:
    """The image files that a table refers to. A folder of images refers to none outside it."""
    if is_image_folder(Path(data.path)):
        return
    table = open_table(Path(data.path), data)
    column = _input_column(table, model, _IMAGE_COLUMNS)
    for batch in table.batches([column]):
        if batch.column(column).type in (pa.binary(), pa.large_binary()):
            return
        images = read_images(batch, column, image_root(data))
        yield from (image for image in images if isinstance(image, Path))


def _read_texts(batch: Batch, column: str) -> list[str]:
    texts = batch.column(column).to_pylist()
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(
                f"{batch.where(row, column)} holds no text. Remove the row, or name the right "
                "column with model.input."
            )
    return texts
