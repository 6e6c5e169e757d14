"""Finding images: in a folder with a subfolder for each class, or in a column of a table."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import ConfigError, InputError, RowError, unknown_name
from ...core.persistence import replacing
from ...engine.config.data import DataSettings
from ..files.cells import string_array
from ..files.predictions.annotations import LabelReader
from ..files.tables.batch import Batch
from .model import Image

_SUFFIXES = tuple(".avif .bmp .gif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())


def is_image_folder(path: Path) -> bool:
    """Whether this is a folder of images, rather than a table in one file or in parts."""
    return path.is_dir() and (any(_find_images(path)) or not any(path.rglob("*.parquet")))


def write_listing(data: DataSettings, listing: Path) -> set[str]:
    """Write each image's id, path and label, and return the labels that occur.

    An image's label is the subfolder that it is in, and an image in no subfolder has none.
    """
    folder = Path(data.path)
    for setting in ("label", "id", "weight", "group", "time", "segments"):
        if getattr(data, setting):
            raise ConfigError(
                f"data.{setting} names a column, but {folder} is a folder of images. Remove it, "
                "or list the images in a CSV file with a `path` column."
            )
    paths = sorted(path.relative_to(folder).as_posix() for path in _find_images(folder))
    if not paths:
        raise InputError(
            f"{folder} holds no images. These suffixes are read: {', '.join(_SUFFIXES)}."
        )
    labels = [path.partition("/")[0] if "/" in path else None for path in paths]
    table = pa.table({"id": paths, "path": paths, "label": pa.array(labels, pa.string())})
    with replacing(listing) as temporary:
        pq.write_table(table, temporary)
    return set(filter(None, labels))


def _find_images(folder: Path) -> Iterator[Path]:
    """The images at any depth, following links and skipping hidden files and folders."""
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        for name in names:
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def check_subfolders(
    data: DataSettings, subfolders: Collection[str], classes: tuple[str, ...]
) -> None:
    """Raise unless each subfolder has a class's name or number."""
    names = sorted(subfolders)
    try:
        LabelReader(classes, data).read(string_array(names))
    except RowError as error:
        unknown = names[error.row]
        raise InputError(
            f"{Path(data.path, unknown)}: {unknown_name('class', unknown, classes)} Subfolders are "
            "matched by name: list them under data.classes, in the order of the model's outputs."
        ) from None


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


def _image(cell: Any, root: Path) -> Image | None:
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if not cell or not isinstance(cell, str | bytes):
        return None
    return root / cell if isinstance(cell, str) else cell
