"""Opening a text file whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ....core.errors import ConfigError, InputError
from ....engine.config.data import option

LONGEST_LINE = 1 << 24
BLOCK = 1 << 22

_MOST_BLANK_LINES = 2_000_000  # twice what a spreadsheet can leave
_GZIP = b"\x1f\x8b"
_OR_WINDOWS = "calibrant.windows-1252"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # ahead of UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Decode the bytes that are not UTF-8, which may first appear deep in a file."""
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_OR_WINDOWS, _as_windows_1252)


def _find_encoding(path: Path, head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if b"\0" not in head:
        return "utf-8-sig"
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) > 0.8 * len(high_bytes):
            return encoding
    raise InputError(f"{path} is not text. Give CSV, TSV, JSON, Parquet, .npz or .npy.")


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open plain or gzipped text, in which every line then ends in a line feed."""
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        chosen = encoding or _find_encoding(path, stream.read(256))
        stream.seek(0)
        errors = _OR_WINDOWS if chosen == "utf-8-sig" else "strict"
        try:
            text = io.TextIOWrapper(stream, chosen, errors)
        except LookupError as error:
            raise ConfigError(f"{option('encoding')} names no encoding: {chosen!r}.") from error
        try:
            with text:
                yield text
        except UnicodeError as error:
            raise InputError(
                f"{path} is cut short, or is in another encoding ({error}). "
                f"If it is whole, set {option('encoding')}."
            ) from error


def read_lines(text: TextIO, size: int, path: Path, line: int) -> str:
    """Read about `size` characters of whole lines, the first of which has this number."""
    block = text.read(size)
    rest = text.readline(LONGEST_LINE)
    if len(rest) == LONGEST_LINE:
        line += block.count("\n")
        raise InputError(f"{path}, line {line}: it is longer than {LONGEST_LINE:,} characters.")
    block += rest
    if line == 1:
        block = block.removeprefix("\ufeff")
    if not rest.endswith("\n"):
        block = block.removesuffix("\x1a")  # the end-of-file mark of DOS
    return block if not block or block.endswith("\n") else block + "\n"


def refuse_blanks(path: Path, lines: int, rows: int) -> None:
    """Raise if the lines so far are nearly all blank, and very many."""
    if lines > _MOST_BLANK_LINES + 100 * rows:
        raise InputError(f"{path} has {rows:,} rows in its first {lines:,} lines. Drop blank ones.")


def skip_lines(text: TextIO, count: int) -> None:
    """Move past this many lines, or to the end."""
    for _ in range(count):
        if not text.readline(2 * LONGEST_LINE):
            return
