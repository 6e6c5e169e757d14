"""A comparison's tables as plain text, Markdown, LaTeX and CSV."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...core.errors import ConfigError, InputError
from ...core.persistence import write_text
from ...engine.compare.summary import ComparisonRecord, Entry, Result, Spread
from ..files.results import escaped


class _Column(NamedTuple):
    title: str
    scale: int
    digits: int


_OF_CALIBRATORS = {
    "accuracy": _Column("Accuracy (%)", 100, 2),
    "nll": _Column("NLL", 1, 4),
    "brier": _Column("Brier", 1, 4),
    "ece": _Column("ECE (%)", 100, 2),
    "adaptive_ece": _Column("Adaptive ECE (%)", 100, 2),
    "classwise_ece": _Column("Classwise ECE (%)", 100, 3),
}
_OF_SETS = {
    "mean_size": _Column("Size", 1, 2),
    "coverage": _Column("Coverage (%)", 100, 2),
    "class_coverage_gap": _Column("CovGap (%)", 100, 2),
    "size_stratified_gap": _Column("SSCV (%)", 100, 2),
    "worst_class_coverage": _Column("Worst class (%)", 100, 1),
}
# An underscore within a word is no emphasis, so that `cifar10_resnet` stays readable.
_MARKDOWN = re.compile(r"[\\|*`\[\]<>&~$#]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # `\\` would take them as its own
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
    }
)


class _Table(NamedTuple):
    """Unescaped text. The first row is the header."""

    caption: str
    rows: list[list[str]]
    notes: list[str]

    def each_text(self, escape: Callable[[str], str]) -> "_Table":
        """The same table, with every text on one line and escaped."""

        def clean(text: str) -> str:
            return escape("".join(c if c.isprintable() else " " for c in text))

        rows = [list(map(clean, row)) for row in self.rows]
        return _Table(clean(self.caption), rows, list(map(clean, self.notes)))

    def aligned(self, separator: str) -> list[str]:
        """Each row's cells, padded to their columns' widths and joined."""
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        return [
            separator.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in self.rows
        ]


def as_text(record: ComparisonRecord) -> str:
    """The tables for a terminal."""
    tables = (table.each_text(str) for table in _tables(record))
    return "\n\n".join("\n".join([t.caption, *t.aligned("  "), *t.notes]) for t in tables)


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise unless the path names a format, and is none of the inputs."""
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"The name {path} must end in one of: {', '.join(_FORMATS)}.")
    if path.resolve() in map(Path.resolve, inputs):
        raise InputError(f"{path} is an input. Name another file, so that its rows are kept.")


def write_comparison(path: Path, record: ComparisonRecord) -> None:
    """Write the tables in the format that the path's suffix names."""
    check_output(path)
    write_text(path, _FORMATS[path.suffix.lower()](record))


def _results(record: ComparisonRecord) -> list[Result]:
    return [*record["results"], *filter(None, [record["overall"]])]


def _tables(record: ComparisonRecord) -> Iterator[_Table]:
    seeds = record["seeds"]
    over = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    for result in _results(record):
        sizes = [_range(result["fit_rows"], "fit"), _range(result["test_rows"], "test")]
        about = ", ".join(filter(None, [*sizes, over]))
        if entries := result["calibrators"]:
            caption = f"Calibrators. {result['name']}: {about}, {record['bins']} bins."
            yield _table(caption, "Method", _OF_CALIBRATORS, entries, result["notes"])
        for alpha in dict.fromkeys(entry["alpha"] for entry in result["sets"]):
            caption = f"Prediction sets at alpha = {alpha:g}. {result['name']}: {about}."
            entries = [entry for entry in result["sets"] if entry["alpha"] == alpha]
            yield _table(caption, "Score", _OF_SETS, entries, result["notes"])


def _range(counts: list[int], part: str) -> str | None:
    if not counts:
        return None
    return " to ".join(f"{n:,}" for n in sorted({min(counts), max(counts)})) + f" {part} rows"


def _table(
    caption: str, first: str, columns: dict[str, _Column], entries: list[Entry], notes: list[str]
) -> _Table:
    rows = [[first, *(column.title for column in columns.values())]]
    methods = defaultdict[str, list[str]](list)
    for entry in entries:
        cells = [_cell(entry["figures"].get(name), column) for name, column in columns.items()]
        if entry["skipped"]:
            cells[0] = "skipped"
            methods[f"Skipped. {entry['skipped']}"].append(entry["method"])
        rows.append([entry["method"], *cells])
        for note in entry["notes"]:
            methods[note].append(entry["method"])
    if any(entry["worst_class"] for entry in entries):
        names = ["Which class", *(entry["worst_class"] or "-" for entry in entries)]
        rows = [[*row, name] for row, name in zip(rows, names, strict=True)]
    own = (
        f"{'All' if len(names) == len(entries) > 1 else ', '.join(names)}: {note}"
        for note, names in methods.items()
    )
    return _Table(caption, rows, [*notes, *own])


def _cell(spread: Spread | None, column: _Column) -> str:
    if spread is None:
        return "-"
    numbers = [value for value in (spread["mean"], spread["std"]) if value is not None]
    return " ± ".join(f"{column.scale * value:.{column.digits}f}" for value in numbers)


def _as_markdown(record: ComparisonRecord) -> str:
    blocks = list[str]()
    for table in _tables(record):
        table = table.each_text(lambda text: _MARKDOWN.sub(r"\\\g<0>", text))
        header, *body = (f"| {line} |" for line in table.aligned(" | "))
        rule = "|---|" + "--:|" * (len(table.rows[0]) - 1)
        notes = "\n".join(f"- {note}" for note in table.notes)
        blocks += filter(None, [table.caption, "\n".join([header, rule, *body]), notes])
    return "\n\n".join(blocks) + "\n"


def _as_latex(record: ComparisonRecord) -> str:
    lines = [r"% Needs \usepackage{booktabs}."]
    for table in _tables(record):
        table = table.each_text(lambda text: re.sub("-(?=-)", "-{}", text.translate(_LATEX)))
        header, *body = (rf"{line} \\" for line in table.aligned(" & "))
        lines += [r"\begin{table}", r"\centering\footnotesize", rf"\caption{{{table.caption}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(table.rows[0]) - 1)}}}", r"\toprule", header]
        lines += [r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        lines += [*(rf"\par\smallskip {note}" for note in table.notes), r"\end{table}", ""]
    return "\n".join(lines)


def _as_csv(record: ComparisonRecord) -> str:
    """One row for each entry, with unrounded numbers and shares as fractions."""
    rows = [
        _csv_row(result, entry, record["seeds"])
        for result in _results(record)
        for entry in (*result["calibrators"], *result["sets"])
    ]
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _csv_row(result: Result, entry: Entry, seeds: int) -> dict[str, object]:
    row: dict[str, object] = {
        "data": result["name"],
        "method": entry["method"],
        "alpha": entry["alpha"],
        "seeds": seeds,
        "fit_rows": min(result["fit_rows"], default=None),
        "test_rows": min(result["test_rows"], default=None),
    }
    for name in _OF_CALIBRATORS | _OF_SETS:
        spread = entry["figures"].get(name)
        row |= {name: spread and spread["mean"], f"{name}_std": spread and spread["std"]}
    row |= {"worst_class": entry["worst_class"], "skipped": entry["skipped"]}
    row["notes"] = " ".join([*result["notes"], *entry["notes"]])
    return {key: escaped(cell) if isinstance(cell, str) else cell for key, cell in row.items()}


_FORMATS = {".md": _as_markdown, ".csv": _as_csv, ".tex": _as_latex}
