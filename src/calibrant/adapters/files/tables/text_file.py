"""Opening a text file, and reading it in blocks of whole lines.

The encoding follows from fixed rules. A statistical detector has too little to go on in a table of
numbers, and would silently turn the accented letters of class names into other letters.
"""

import codecs
import gzip
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ....core.errors import ConfigError, InputError
from ....engine.config.data import option

LONGEST_LINE = 1 << 24
BLOCK = 1 << 22

_MOST_BLANK_LINES = 2_000_000  # twice the rows of a spreadsheet
_GZIP = b"\x1f\x8b"
_OR_WINDOWS_1252 = "calibrant.windows-1252"


def _as_windows_1252(error: Any) -> tuple[str, int]:
    """Decode just the bytes that are not UTF-8, since a file that was appended to may mix both."""
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_OR_WINDOWS_1252, _as_windows_1252)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open plain or gzipped text, with universal newlines."""
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        encoding = encoding or _find_encoding(path, stream.read(256))
        stream.seek(0)
        errors = _OR_WINDOWS_1252 if encoding == "utf-8-sig" else "strict"
        try:
            text = io.TextIOWrapper(stream, encoding, errors)
        except LookupError as error:
            raise ConfigError(f"{option('encoding')} names no encoding: {encoding!r}.") from error
        try:
            with text:
                yield text
        except UnicodeError as error:
            raise InputError(
                f"{path} is cut short, or is in another encoding ({error}). "
                f"If it is complete, set {option('encoding')}."
            ) from error


def _find_encoding(path: Path, head: bytes) -> str:
    if (found := json.detect_encoding(head)) == "utf-16" or found.startswith("utf-32"):
        return found
    if b"\0" not in head:
        return "utf-8-sig"
    # For UTF-16 without a BOM, `detect_encoding` is right only if the first character is ASCII.
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) > 0.8 * len(high_bytes):
            return encoding
    raise InputError(f"{path} is not text. Give CSV, TSV, JSON, Parquet, .npz or .npy.")


def read_lines(text: TextIO, size: int, path: Path, line: int) -> str:
    """Read about `size` characters of whole lines. `line` is the number of the first one."""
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
    """Raise after millions of blank lines, which a small gzip file can expand to."""
    if lines > _MOST_BLANK_LINES + 100 * rows:
        raise InputError(f"{path} has {rows:,} rows in its first {lines:,} lines. Drop blank ones.")


def skip_lines(text: TextIO, count: int) -> None:
    """Skip `count` lines, or to the end of the file."""
    for _ in range(count):
        if not text.readline(2 * LONGEST_LINE):
            return
