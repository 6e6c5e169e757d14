"""JSON Lines files, and JSON documents that hold a table."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.json

from ....core.errors import InputError
from ....core.inputs.columns import TRUTHS, named_like
from ....engine.config.data import DataSettings
from .batch import Chunk, Format
from .text_file import BLOCK, LONGEST_LINE, open_text, read_lines, refuse_blanks

_SEPARATORS = re.compile(r"[\s,]*")
_WRAPPERS = ("data", "rows", "records")
_LARGEST_OBJECT = 16 * LONGEST_LINE
_MOST_BRACKETS = 100  # Arrow's parser recurses without a limit, and Python's has one
_MOST_REPEATS = 10_000
_ITEMS_PER_BLOCK = 4096
_LONG_INTEGER = re.compile(r":\s*-?\d{19}")  # Arrow would round it to a float


class JsonFormat(Format):
    """One object per line or item. Opening reads them all, since any may add a key."""

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self._path, self._encoding = path, settings.encoding
        self.decimal = settings.decimal
        with open_text(path, self._encoding) as text:
            self._unit = "item" if _is_document(text) else "line"
        keys: dict[str, None] = {}
        count = 0
        for lines in self._blocks():
            keys |= dict.fromkeys(self._parse(lines).column_names)
            count += len(lines)
            if "id" in keys and len(lines) > _MOST_REPEATS and len(set(lines.values())) == 1:
                raise InputError(
                    f"{self._locate(list(lines), 1)}: one row is repeated over {_MOST_REPEATS:,} "
                    "times. Give each row its own id."
                )
        self.names = list(keys)
        self.rows = count

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        for lines in self._blocks():
            table = self._parse(lines)
            arrays = dict.fromkeys(names, pa.nulls(len(lines), pa.string()))
            arrays |= {
                name: table[name].combine_chunks() for name in arrays.keys() & table.column_names
            }
            yield Chunk(len(lines), arrays, partial(self._locate, list(lines)))

    def _blocks(self) -> Iterator[dict[int, str]]:
        """Yield the lines that are not blank, by their numbers."""
        first, rows = 1, 0
        with open_text(self._path, self._encoding) as text:
            if self._unit == "item":
                items = enumerate(map(json.dumps, _document_rows(text, self._path)), 1)
                yield from iter(lambda: dict(islice(items, _ITEMS_PER_BLOCK)), {})
                return
            while block := read_lines(text, BLOCK, self._path, first):
                numbered = enumerate(map(str.strip, block.split("\n")), first)
                if lines := {number: line for number, line in numbered if line}:
                    yield lines
                first, rows = first + block.count("\n"), rows + len(lines)
                refuse_blanks(self._path, first, rows)

    def _parse(self, lines: dict[int, str]) -> Any:
        block = "\n".join(lines.values())
        if all(map(_is_plain, lines.values())) and not _LONG_INTEGER.search(block):
            try:
                if len(table := _read(block)) == len(lines):
                    return table
            except pa.ArrowException:
                pass  # the slower parser copes with mixed types, or finds the line at fault
        return _read("\n".join(self._as_strings(*numbered) for numbered in lines.items()))

    def _as_strings(self, number: int, line: str) -> str:
        """Serialise an object again with every value as a string, so that types cannot clash."""
        place = self._locate([number], 0)
        try:
            record = json.loads(line, object_pairs_hook=_without_repeats)
            if isinstance(record, list):  # a Hugging Face pipeline's scores for one text
                record = {"scores": record}
            if not isinstance(record, dict):
                raise ValueError(f"it is a {type(record).__name__}")
            return json.dumps({key: _as_string(value) for key, value in record.items()})
        except RecursionError:
            raise InputError(f"{place}: it is nested too deeply.") from None
        except ValueError as error:
            raise InputError(
                f"{place}: this is not a whole JSON object ({getattr(error, 'msg', error)}). "
                "JSON Lines has one object on each line."
            ) from error

    def _locate(self, numbers: list[int], index: int) -> str:
        return f"{self._path}, {self._unit} {numbers[index]}"


def _is_plain(line: str) -> bool:
    """Whether Arrow can take the line as is. It would make a column of each nested key."""
    return line[0] == "{" and line.count("{") == 1 and line.count("[") <= _MOST_BRACKETS


def _as_string(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return record


def _read(block: str) -> Any:
    """Parse with Arrow, but keep as written the strings that it would turn into timestamps."""
    content = block.encode()
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    table = pyarrow.json.read_json(pa.BufferReader(content), options)
    dates = [
        (field.name, pa.string()) for field in table.schema if pa.types.is_timestamp(field.type)
    ]
    if not dates:
        return table
    as_written = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dates))
    again = pyarrow.json.read_json(pa.BufferReader(content), options, as_written)
    return again.select(table.column_names)


def _is_document(text: TextIO) -> bool:
    """Whether the text is one JSON document, and not JSON Lines. This consumes the stream."""
    head = text.read(LONGEST_LINE).lstrip("\ufeff \t\n")
    first, _, rest = head.partition("\n")
    if not rest.strip():
        return first.startswith("[") or _holds_table(first)
    if first.startswith("["):
        return not first.rstrip().endswith("]") or first.count("[") != first.count("]")
    return first.rstrip().endswith(("{", "["))


def _holds_table(line: str) -> bool:
    try:
        return _rows_of(whole := json.loads(line)) != [whole]
    except (ValueError, RecursionError):
        return len(line) >= LONGEST_LINE - BLOCK and not line.endswith('"')


def _document_rows(text: TextIO, path: Path) -> Iterator[Any]:
    """The rows of a document. An array is streamed, and an object is read whole."""
    start = text.read(BLOCK).lstrip("\ufeff \t\n")
    if start.startswith("["):
        yield from _stream_values(start[1:], text, path, "]", LONGEST_LINE)
    else:
        for value in _stream_values(start, text, path, "", _LARGEST_OBJECT):
            yield from _rows_of(value)


def _stream_values(buffer: str, text: TextIO, path: Path, closing: str, most: int) -> Iterator[Any]:
    decoder, at, count = json.JSONDecoder(), 0, 1
    while True:
        at = _SEPARATORS.match(buffer, at).end()  # type: ignore[union-attr]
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
                f"{path}, item {count}: this is not valid JSON ({getattr(error, 'msg', error)}). "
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
