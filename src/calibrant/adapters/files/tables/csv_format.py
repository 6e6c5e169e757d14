"""CSV and TSV files, and the detection of their delimiter, header and decimal mark.

Arrow parses regular blocks of rows. The `csv` module parses the others, and finds line numbers.
`csv.Sniffer` is not used, since it fails on a title above the header and on a single column.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from ....core.errors import InputError
from ....core.names import NUMBER, column_key
from ....engine.config.data import DataSettings, option
from .batch import Chunk, Format
from .text_file import BLOCK, LONGEST_LINE, open_text, read_lines, refuse_blanks, skip_lines

_DELIMITERS = "\t;|,"  # the comma loses a tie, since it may be a decimal mark
_SAMPLE_CHARACTERS = 1 << 18
_SAMPLE_RECORDS = 200
_NUMBER = re.compile(NUMBER)
_USUAL_NAME = re.compile(
    r"id|labels?|correct|confidence|scores?|(logits?|(log)?probs?|probability)(_.+)?", re.IGNORECASE
)
_ANY_DECIMAL = re.compile(r"[-+−]?(?P<whole>[\d.,]*)(?P<mark>[.,])(?P<part>\d+)([eE].*|\s*%)?")


class Record(NamedTuple):
    """The trimmed cells of a row, and the first and last lines that it takes up."""

    cells: list[str]
    line: int
    last_line: int

    @property
    def used(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return max(position for position, cell in enumerate(self.cells, 1) if cell)


@dataclass(frozen=True)
class Dialect:
    """How to read the rows of one file."""

    delimiter: str
    quoted: bool
    decimal: str | None
    names: list[str]
    skipped_lines: int


class CsvFormat(Format):
    """Every cell is read as a string, so that `007` and a class called `NA` stay as they are."""

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self._path, self._encoding = path, settings.encoding
        self._dialect = _find_dialect(path, settings)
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
                pass  # the slower parser repairs the row, or finds its line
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
        """One cell per column. Only empty cells after the named columns may be added or cut."""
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
        return _parse_records(block, self._dialect.delimiter, self._dialect.quoted, line)

    def _locate(self, block: str, line: int, index: int) -> str:
        record = next(islice(self._records(block, line), index, None), None)
        return f"{self._path}, line {record.line if record else line}"


def _parse_records(
    text: str, delimiter: str, quoted: bool, first_line: int = 1
) -> Iterator[Record]:
    """Parse the rows that are not blank. This is slower than Arrow, but it counts lines."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * LONGEST_LINE))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = first_line
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield Record(cells, line, first_line + reader.line_num - 1)
        line = first_line + reader.line_num


def _find_dialect(path: Path, settings: DataSettings) -> Dialect:
    """Use the settings that are given, and detect the rest from the first rows."""
    first_line, quoted = settings.header_line or 1, not settings.literal_quotes
    with open_text(path, settings.encoding) as text:
        skip_lines(text, first_line - 1)
        head = read_lines(text, _SAMPLE_CHARACTERS, path, first_line)
    given = "\t" if settings.delimiter == "tab" else settings.delimiter
    samples = {
        delimiter: list(
            islice(_parse_records(head, delimiter, quoted, first_line), _SAMPLE_RECORDS)
        )
        for delimiter in given or _DELIMITERS
    }
    delimiter = max(samples, key=lambda mark: _regular_rows(samples[mark]) or (mark == ",") / 2)
    sample = samples[delimiter]
    if not sample:
        raise InputError(f"{path} is empty{' from `header_line` on' if first_line > 1 else ''}.")
    if settings.header_line or sample[0].cells == settings.columns:
        names, skipped = settings.columns or sample[0].cells, sample[0].last_line
    elif settings.columns:
        names, skipped = settings.columns, 0
    else:
        names, _, skipped = _find_header(path, sample, settings)
    decimal = settings.decimal or _find_decimal([row for row in sample if row.line > skipped])
    return Dialect(delimiter, quoted, decimal, names, skipped)


def _regular_rows(sample: list[Record]) -> int:
    """How many rows have the commonest width, or 0 if under half do from the first one on."""
    widths = [len(record.cells) for record in sample]
    for width, count in Counter(width for width in widths if width > 1).most_common(1):
        if 2 * count >= len(widths) - widths.index(width):
            return count
    return 0


def _numbers_in(record: Record) -> list[str]:
    return [cell for cell in record.cells if _NUMBER.fullmatch(cell.replace(",", "."))]


def _find_header(path: Path, sample: list[Record], settings: DataSettings) -> Record:
    """The row with the most expected column names, or else the first of full width."""
    widths = Counter(record.used for record in sample)
    usual = max(widths, key=lambda width: (width > 1, widths[width], width))
    full = [record for record in sample if record.used >= usual]
    data_line = next((row.line for row in full[1:] if _numbers_in(row)), full[0].line)
    candidates = [row for row in sample if row.line <= data_line]
    named = {column_key(name) for name in (settings.label, settings.id) if name}

    def name_score(record: Record) -> int:
        cells = record.cells if record.used > 1 or usual == 1 else []
        return sum(2 * (column_key(c) in named) + bool(_USUAL_NAME.fullmatch(c)) for c in cells)

    best = max(candidates, key=lambda record: (name_score(record), record.used >= usual))
    numbers = _numbers_in(best)
    if not name_score(best) and numbers != [str(number) for number in range(len(numbers))]:
        raise InputError(
            f"{path}, line {best.line}: this looks like data, so the file seems to have no "
            f"header. Name its {len(best.cells)} columns with {option('columns')}, or set "
            f"{option('header_line')}."
        )
    return best


def _find_decimal(sample: list[Record]) -> str | None:
    """The decimal mark, if all unambiguous numbers agree on it. `1,234` is ambiguous."""
    numbers = (_ANY_DECIMAL.fullmatch(cell) for record in sample for cell in record.cells)
    marks = {
        number["mark"]
        for number in numbers
        if number
        and number["mark"] not in number["whole"]
        and not (len(number["part"]) == 3 and re.fullmatch(r"[1-9]\d{0,2}", number["whole"]))
    }
    return marks.pop() if len(marks) == 1 else None
