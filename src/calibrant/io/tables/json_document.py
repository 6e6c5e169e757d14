"""The rows of a JSON file that is one array or one object, and not a line for each row."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ...core.conventions import TRUTHS, named_like
from ...core.errors import InputError
from .text_file import BLOCK, LONGEST_LINE

_BETWEEN = re.compile(r"[\s,]*")
_WRAPPERS = ("data", "rows", "records")
_LARGEST_OBJECT = 16 * LONGEST_LINE


def is_document(text: TextIO) -> bool:
    """Whether the first value is the only one, or is spread over lines. It reads the text."""
    head = text.read(LONGEST_LINE).lstrip("\ufeff \t\n")
    first, _, rest = head.partition("\n")
    if not rest.strip():
        return first.startswith("[") or _are_rows(first)
    if first.startswith("["):
        return not first.rstrip().endswith("]") or first.count("[") != first.count("]")
    return first.rstrip().endswith(("{", "["))


def _are_rows(line: str) -> bool:
    try:
        return _rows_of(whole := json.loads(line)) != [whole]
    except (ValueError, RecursionError):
        return len(line) >= LONGEST_LINE - BLOCK and not line.endswith('"')


def rows_in(text: TextIO, path: Path) -> Iterator[Any]:
    """An array is streamed, and an object is read whole."""
    start = text.read(BLOCK).lstrip("\ufeff \t\n")
    if start.startswith("["):
        yield from _values(start[1:], text, path, "]", LONGEST_LINE)
    else:
        for value in _values(start, text, path, "", _LARGEST_OBJECT):
            yield from _rows_of(value)


def _values(buffer: str, text: TextIO, path: Path, closing: str, most: int) -> Iterator[Any]:
    decoder, at, count = json.JSONDecoder(), 0, 1
    while True:
        at = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]
        if closing and buffer[at : at + 1] == closing:
            if (buffer[at + 1 :] + text.read(BLOCK)).strip():
                raise InputError(f"{path} goes on after its array has ended. Keep one array.")
            return
        try:
            value, at = decoder.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            size = len(buffer) - at
            if size < most and (more := text.read(max(size, BLOCK))):
                buffer, at = buffer[at:] + more, 0
                continue
            if not (closing or size):
                return
            raise InputError(
                f"{path}, item {count}: this is not whole JSON ({getattr(error, 'msg', error)}). "
                "The file may be cut short."
            ) from None
        yield value
        count += 1


def _rows_of(whole: Any) -> list[Any]:
    """An object may hold its rows under a key, or hold a column under each, as pandas writes."""
    if not isinstance(whole, dict):
        return [whole]
    rows: list[Any] = next(
        (whole[key] for key in _WRAPPERS if isinstance(whole.get(key), list)), []
    )
    if rows and all(isinstance(row, dict) for row in rows):
        return rows
    if rows and isinstance(whole.get("columns"), list):
        return [dict(zip(map(str, whole["columns"]), row, strict=True)) for row in rows]
    sizes = {len(c) if isinstance(c, list | dict) else 0 for c in whole.values()}
    is_table = len(sizes) == 1 and min(sizes) > 1 and len(whole) > 1
    if not (is_table and named_like("|".join(["labels?", "ids?", *TRUTHS]), list(whole))):
        return [whole]
    columns = [c if isinstance(c, dict) else dict(enumerate(c)) for c in whole.values()]
    return [{name: c.get(at) for name, c in zip(whole, columns, strict=True)} for at in columns[0]]
