"""Reading a table's column of images: encoded bytes, paths, or Hugging Face's pairs of both."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...config.data import DataSettings
from ...config.model import ModelSettings
from ...core.errors import InputError
from ...io.tables.table import Batch, Table, open_table
from ..input_column import input_column
from ..model import Image
from .folders import is_image_folder

_USUAL_NAMES = ("image", "path", "img", "image_path", "file", "filename", "file_name", "filepath")


def image_column(table: Table, model: ModelSettings) -> str:
    """The name of the column that holds the images."""
    return input_column(table, model, _USUAL_NAMES)


def image_root(data: DataSettings) -> Path:
    """The folder that relative image paths start from."""
    path = Path(data.path)
    return path if path.is_dir() else path.parent


def read_images(batch: Batch, column: str, root: Path) -> list[Image]:
    """Each row's bytes, or the path of a file that exists."""
    images: list[Image] = []
    for row, cell in enumerate(batch.column(column).to_pylist()):
        image = _image(cell, root)
        if image is None:
            raise InputError(
                f"{batch.where(row, column)} holds neither an image nor its path. Remove the "
                "row, or name the right column with model.input."
            )
        if isinstance(image, Path) and not image.is_file():
            raise InputError(
                f"{batch.where(row, column)}: there is no file {image}. "
                "A relative path starts from the table's folder."
            )
        images.append(image)
    return images


def image_files(data: DataSettings, model: ModelSettings) -> Iterator[Path]:
    """The files that the table points to. A folder of images points to none outside itself."""
    if is_image_folder(Path(data.path)):
        return
    table = open_table(Path(data.path), data)
    column = image_column(table, model)
    for batch in table.batches([column]):
        if batch.column(column).type in (pa.binary(), pa.large_binary()):
            return
        images = read_images(batch, column, image_root(data))
        yield from (image for image in images if isinstance(image, Path))


def _image(cell: Any, root: Path) -> Image | None:
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if not cell or not isinstance(cell, str | bytes):
        return None
    return root / cell if isinstance(cell, str) else cell
