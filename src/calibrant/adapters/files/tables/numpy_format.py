"""NumPy's .npz and .npy files, read a slice at a time and never unpickled."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from ....core.errors import InputError
from ....core.numerics import Array
from ....engine.config.data import DataSettings, option
from ..rows import rows_per_batch, to_arrow
from .batch import Chunk, Format, locate_row


class _StoredArray:
    """An array that is streamed by rows, or loaded whole if its rows are not contiguous."""

    def __init__(self, file: IO[bytes], title: str, members_first: bool = False) -> None:
        self._file, self._title = file, title
        old = npy.read_magic(file) == (1, 0)
        try:
            header = npy.read_array_header_1_0(file) if old else npy.read_array_header_2_0(file)
        except (TokenError, SyntaxError, TypeError) as error:
            raise InputError(f"{title} has a damaged header.") from error
        self._stored_shape, self._column_major, self.dtype = header
        self.members_first = members_first and len(self._stored_shape) == 3
        if self.dtype.hasobject:
            raise InputError(
                f"{title} holds pickled objects, which are unsafe to load. "
                "Save it again as numbers, or as text with .astype(str)."
            )
        if len(self.shape) not in (1, 2, 3) or min(self.shape) < 1:
            raise InputError(
                f"{title} has shape {self.shape}, but (n,), (n, K) or (n, members, K) is needed."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape with rows as the first axis."""
        stored = self._stored_shape
        return (stored[1], stored[0], stored[2]) if self.members_first else stored

    def slices(self, step: int) -> Iterator[Array]:
        """Yield `step` rows at a time."""
        rows, *rest = self.shape
        whole = self._read(self._stored_shape[::-1]).T if self._column_major else None
        if self.members_first:
            whole = (self._read(self._stored_shape) if whole is None else whole).swapaxes(0, 1)
        for start in range(0, rows, step):
            size = min(step, rows - start)
            yield self._read((size, *rest)) if whole is None else whole[start : start + size]

    def _read(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        content = self._file.read(size)
        if len(content) < size:
            raise InputError(f"{self._title} is cut short.")
        return np.frombuffer(content, self.dtype).reshape(shape)


def array_names(path: Path, prefix: str = "") -> list[str]:
    """The rest of each name, among an archive's arrays, that starts with a prefix."""
    with zipfile.ZipFile(path) as archive:
        names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


class NpzFormat(Format):
    """Each array is a column, and a matrix is a column of lists.

    The number of rows is unknown, since arrays that are not read may have any length. With a
    `prefix`, the columns are the arrays whose names start with it, and are named without it.
    """

    def __init__(self, path: Path, settings: DataSettings, prefix: str = "") -> None:
        self._path, self._prefix, self._members_first = path, prefix, settings.members_first
        self.decimal = settings.decimal
        self.names = array_names(path, prefix)
        if prefix and not self.names:
            raise InputError(f"{path} has no array whose name starts with {prefix!r}.")
        if not self.names:
            raise InputError(f"{path} is a workbook or archive. Save its table as a CSV file.")
        self._transposed = self._with_members_first()
        self.members_first = self._members_first or bool(self._transposed)

    def _with_members_first(self) -> set[str]:
        """The 3-D arrays whose second axis, and not their first, is as long as the labels."""
        shapes = {}
        with zipfile.ZipFile(self._path) as archive:
            for name in self.names:
                stored = f"{self._prefix}{name}.npy"
                with suppress(InputError, ValueError), archive.open(stored) as file:
                    shapes[name] = _StoredArray(file, name).shape
        longest = max((shape[0] for shape in shapes.values() if len(shape) == 1), default=0)
        return {name for name, s in shapes.items() if len(s) == 3 and s[0] < s[1] == longest}

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        with zipfile.ZipFile(self._path) as archive, ExitStack() as stack:
            arrays = {
                name: _StoredArray(
                    stack.enter_context(archive.open(f"{self._prefix}{name}.npy")),
                    f"{self._path}, array {self._prefix + name!r}",
                    self._members_first or name in self._transposed,
                )
                for name in names or self.names[:1]
            }
            lengths = {name: array.shape[0] for name, array in arrays.items()}
            if len(set(lengths.values())) > 1:
                raise InputError(f"{self._path}: the arrays differ in length: {lengths}.")
            step = rows_per_batch(sum(math.prod(array.shape[1:]) for array in arrays.values()))
            slices = zip(*(array.slices(step) for array in arrays.values()), strict=True)
            for count, parts in enumerate(slices):
                columns = dict(zip(arrays, map(_as_column, parts), strict=True))
                yield Chunk(len(parts[0]), columns, partial(locate_row, self._path, count * step))


class NpyFormat(Format):
    """The columns are an array's fields, or those that the settings name, or just `scores`."""

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self._path, self._named = path, bool(settings.columns)
        self.members_first = settings.members_first
        self.decimal = settings.decimal
        with path.open("rb") as file:
            array = _StoredArray(file, str(path), self.members_first)
        self.rows = array.shape[0]
        self.names = list(array.dtype.names or settings.columns or ["scores"])
        self._width = len(array.dtype.names or ()) or math.prod(array.shape[1:])
        if self._named and len(self.names) != self._width:
            raise InputError(
                f"{path} has {self._width} columns, but {option('columns')} names "
                f"{len(self.names)}."
            )

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        step = rows_per_batch(self._width)
        with self._path.open("rb") as file:
            array = _StoredArray(file, str(self._path), self.members_first)
            for count, part in enumerate(array.slices(step)):
                columns = self._split(part)
                arrays = {name: _as_column(columns[name]) for name in names}
                yield Chunk(len(part), arrays, partial(locate_row, self._path, count * step))

    def _split(self, part: Array) -> dict[str, Array]:
        if part.dtype.names:
            return {name: part[name] for name in self.names}
        columns = part.reshape(len(part), -1).T if self._named else [part]
        return dict(zip(self.names, columns, strict=True))


def _as_column(values: Array, is_outer: bool = True) -> Any:
    """Any dtype as native numbers or as text, with a level of lists for each further axis."""
    if is_outer and values.shape[1:] == (1,):
        values = values[:, 0]
    if values.ndim > 1:
        inner = values.ravel() if values.ndim == 2 else values.reshape(-1, values.shape[2])
        return pa.FixedSizeListArray.from_arrays(_as_column(inner, False), values.shape[1])
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8")
    floats = np.float32 if values.itemsize <= 4 else np.float64
    dtype = {"b": np.uint8, "i": np.int64, "u": np.uint64, "f": floats}.get(values.dtype.kind, str)
    return to_arrow(values.astype(dtype, copy=False))
