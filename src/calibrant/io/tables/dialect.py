"""Working out, from its first lines, how a CSV file is written and where its header is."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...config.data import DataSettings, option
from ...core.errors import InputError
from ...core.names import NUMBER, column_key
from .text_file import LONGEST_LINE, open_text, read_lines, skip_lines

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


def records(text: str, delimiter: str, quoted: bool, first_line: int = 1) -> Iterator[Record]:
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


def find_dialect(path: Path, settings: DataSettings) -> Dialect:
    """Take what the settings say, and find the rest."""
    first_line, quoted = settings.header_line or 1, not settings.literal_quotes
    with open_text(path, settings.encoding) as text:
        skip_lines(text, first_line - 1)
        head = read_lines(text, _SAMPLE_CHARACTERS, path, first_line)
    given = "\t" if settings.delimiter == "tab" else settings.delimiter
    samples = {
        delimiter: list(islice(records(head, delimiter, quoted, first_line), _SAMPLE_RECORDS))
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
    """How many rows split into the same number of cells, if most do from the first such row."""
    widths = [len(record.cells) for record in sample]
    for width, count in Counter(width for width in widths if width > 1).most_common(1):
        if 2 * count >= len(widths) - widths.index(width):
            return count
    return 0


def _numbers_in(record: Record) -> list[str]:
    return [cell for cell in record.cells if _NUMBER.fullmatch(cell.replace(",", "."))]


def _find_header(path: Path, sample: list[Record], settings: DataSettings) -> Record:
    """The first row that names an expected column, or else the first that is no mere title."""
    widths = Counter(record.used for record in sample)
    usual = max(widths, key=lambda width: (width > 1, widths[width], width))
    full = [record for record in sample if record.used >= usual]
    data_line = next((row.line for row in full[1:] if _numbers_in(row)), full[0].line)
    candidates = [row for row in sample if row.line <= data_line]
    named = {column_key(name) for name in (settings.label, settings.id) if name}

    def promise(record: Record) -> int:
        cells = record.cells if record.used > 1 or usual == 1 else []
        return sum(2 * (column_key(c) in named) + bool(_USUAL_NAME.fullmatch(c)) for c in cells)

    best = max(candidates, key=lambda record: (promise(record), record.used >= usual))
    numbers = _numbers_in(best)
    if not promise(best) and numbers != [str(number) for number in range(len(numbers))]:
        raise InputError(
            f"{path}, line {best.line}: this looks like data, so the file seems to have no "
            f"header. Name its {len(best.cells)} columns with {option('columns')}, or set "
            f"{option('header_line')}."
        )
    return best


def _find_decimal(sample: list[Record]) -> str | None:
    """The decimal mark, if the numbers that cannot be read as thousands agree on one."""
    numbers = (_ANY_DECIMAL.fullmatch(cell) for record in sample for cell in record.cells)
    marks = {
        number["mark"]
        for number in numbers
        if number
        and number["mark"] not in number["whole"]
        and not (len(number["part"]) == 3 and re.fullmatch(r"[1-9]\d{0,2}", number["whole"]))
    }
    return marks.pop() if len(marks) == 1 else None
