"""A folder of images with one subfolder for each class, listed as a table."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ...config.data import DataSettings
from ...core.errors import ConfigError, InputError, RowError, unknown_name
from ...core.files import replacing
from ...io.predictions.labels import LabelReader
from ...io.tables.cells import string_array

_SUFFIXES = tuple(".avif .bmp .gif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())


def is_image_folder(path: Path) -> bool:
    """Whether this is a folder of images, rather than a table in one file or in parts."""
    return path.is_dir() and (any(_find_images(path)) or not any(path.rglob("*.parquet")))


def write_listing(data: DataSettings, listing: Path) -> set[str]:
    """Write each image's id, path and label, and return the labels that occur.

    An image's label is the subfolder that it is in, and one outside them all has none.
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
        raise InputError(f"{folder} holds no images. These count: {', '.join(_SUFFIXES)}.")
    labels = [path.partition("/")[0] if "/" in path else None for path in paths]
    table = pa.table({"id": paths, "path": paths, "label": pa.array(labels, pa.string())})
    with replacing(listing) as temporary:
        pq.write_table(table, temporary)
    return set(filter(None, labels))


def _find_images(folder: Path) -> Iterator[Path]:
    """The images at any depth, through links, and leaving out what is hidden."""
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
        stray = names[error.row]
        raise InputError(
            f"{Path(data.path, stray)}: {unknown_name('class', stray, classes)} Subfolders are "
            "matched by name: list them under data.classes, in the order of the model's outputs."
        ) from None
