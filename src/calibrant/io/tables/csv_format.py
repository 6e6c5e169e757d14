"""CSV and TSV files. Arrow parses each block of lines, after a tidying if it needs one."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from ...config.data import DataSettings, option
from ...core.errors import InputError
from .batch import Chunk
from .dialect import Record, find_dialect, records
from .text_file import BLOCK, LONGEST_LINE, open_text, read_lines, refuse_blanks, skip_lines


class CsvFormat:
    """Every cell is read as a string, so that `007` and a class called `NA` stay as they are."""

    rows: int | None = None

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self._path, self._encoding = path, settings.encoding
        self._dialect = find_dialect(path, settings)
        self.names, self.decimal = self._dialect.names, self._dialect.decimal
        mark = re.escape(self._dialect.delimiter)
        self._blank_row = re.compile(rf'\n(?:[{mark}"]|[^\S\n])++\n')
        self._spaced_quote = re.compile(rf'"(?<= ")(?<![^{mark}\n ] ")')
        cell_start = rf"(?<![^{mark}\n])|(?<=[{mark}\n] )|(?<=^ )"
        quoted_cell = rf'(?:{cell_start})"(?:[^"]++|"")*+" *(?=[{mark}\n])'
        inner_quotes = rf'(?!{cell_start})(?:[^"{mark}\n]*+")++'
        # Reaches the end of the text, unless a quoted cell is left open or runs on past its quote.
        self._well_quoted = re.compile(rf'(?:[^"]*+(?:{quoted_cell}|{inner_quotes}))*+[^"]*+')

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        positions = {name: str(position) for position, name in enumerate(self.names)}
        wanted = [positions[name] for name in names] or ["0"]
        rows = 0
        for line, block in self._blocks():
            refuse_blanks(self._path, line, rows)
            table = self._parse(block, line, wanted)
            rows += len(table)
            arrays = {name: table[positions[name]].combine_chunks() for name in names}
            yield Chunk(len(table), arrays, partial(self._locate, block, line))

    def _blocks(self) -> Iterator[tuple[int, str]]:
        """Yield whole rows of text, with the number of their first line."""
        line = self._dialect.skipped_lines + 1
        with open_text(self._path, self._encoding) as text:
            skip_lines(text, line - 1)
            while block := read_lines(text, BLOCK, self._path, line):
                while (opening := self._open_quote(block)) is not None:
                    size = len(block) - opening
                    more = read_lines(text, size, self._path, line + block.count("\n"))
                    if not more or size > LONGEST_LINE:
                        line += block.count("\n", 0, opening)
                        raise InputError(
                            f"{self._path}, line {line}: a quoted cell is not properly closed. "
                            "The file may be cut short. If its quotation marks are ordinary "
                            f"characters, set {option('literal_quotes')}."
                        )
                    block += more
                yield line, block
                line += block.count("\n")

    def _open_quote(self, block: str) -> int | None:
        """Where a quoted cell starts that does not end within the block."""
        match = self._well_quoted.match(block) if self._dialect.quoted and '"' in block else None
        return match.end() if match and match.end() < len(block) else None

    def _parse(self, block: str, line: int, wanted: list[str]) -> Any:
        delimiter, quoted = self._dialect.delimiter, self._dialect.quoted
        if not (self._blank_row.search("\n" + block) or self._spaced_quote.search(block)):
            try:
                return self._read(block, delimiter, quoted, wanted)
            except pa.ArrowInvalid:
                pass  # the slower parser mends the row, or finds its line
        tidy = io.StringIO()
        csv.writer(tidy).writerows(map(self._full_row, self._records(block, line)))
        return self._read(tidy.getvalue() + "\n", ",", True, wanted)

    def _read(self, block: str, delimiter: str, quoted: bool, wanted: list[str]) -> Any:
        content = block.encode()
        positions = [str(position) for position in range(len(self.names))]
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                column_names=positions, block_size=len(content) + 1, use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char='"' if quoted else False, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
            ),
        )

    def _full_row(self, record: Record) -> list[str]:
        """One cell per column. Only empty cells beyond the named columns may come and go."""
        width, found = len(self.names), len(record.cells)
        if found != width and (record.used > width or any(self.names[found:])):
            advice = (
                "The row is incomplete, or the file is cut short."
                if found < width
                else f"Quote any cell that holds {self._dialect.delimiter!r}, or set "
                f"{option('header_line')} if the header is not the one found."
            )
            raise InputError(
                f"{self._path}, line {record.line}: there are {found} cells for {width} columns. "
                + advice
            )
        return record.cells[:width] + [""] * (width - found)

    def _records(self, block: str, line: int) -> Iterator[Record]:
        return records(block, self._dialect.delimiter, self._dialect.quoted, line)

    def _locate(self, block: str, line: int, index: int) -> str:
        record = next(islice(self._records(block, line), index, None), None)
        return f"{self._path}, line {record.line if record else line}"
