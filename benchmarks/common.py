"""Real and simulated logits, and printing tables."""

import argparse
import csv
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calibrant import CalibrantWarning
from calibrant.core.numerics import Array


class LogitSet(NamedTuple):
    """A model's outputs on some fit rows and some test rows."""

    fit_logits: Array
    fit_labels: Array
    test_logits: Array
    test_labels: Array


def data_folder(description: str | None) -> Path:
    """The folder that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="laid out as docs/benchmarks.md describes")
    warnings.simplefilter("ignore", CalibrantWarning)  # small samples lack classes, by design
    return parser.parse_args().folder


def logit_sets(folder: Path) -> dict[str, LogitSet]:
    """Every set in `logits/`, by name."""
    files = sorted((folder / "logits").glob("*.npz"))
    return {path.stem: LogitSet(**np.load(path)) for path in files}


def is_standard(data: LogitSet) -> bool:
    """Whether the fit and test rows have similar class priors, and ten fit rows per class."""
    classes = data.fit_logits.shape[1]
    fit, test = (
        np.bincount(y, minlength=classes) / len(y) for y in (data.fit_labels, data.test_labels)
    )
    return len(data.fit_labels) >= 10 * classes and np.abs(fit - test).sum() / 2 < 0.2


def baselines(folder: Path) -> dict[str, dict[str, float]]:
    """Other libraries' figures from `baselines.csv`, if it is there, by set."""
    path = folder / "baselines.csv"
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
    return {row.pop("set"): {k: float(v or "nan") for k, v in row.items()} for row in rows}


def simulate(rows: int, classes: int, seed: int = 0) -> tuple[Array, Array]:
    """An overconfident model that is right about three times in four."""
    random = np.random.default_rng(seed)
    labels, logits = (
        random.integers(classes, size=rows),
        random.standard_normal((rows, classes), "f4"),
    )
    logits[np.arange(rows), labels] += 4
    logits *= 6
    return logits, labels


def geometric_mean(values: Any) -> Any:
    """Over the first axis."""
    return np.exp(np.log(values).mean(axis=0))


def print_table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, a row at a time."""
    print(f"\n{title}\n\n| {' | '.join(map(str, header))} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        cells = (
            f"{cell:.3f}" if isinstance(cell, float | np.floating) else str(cell) for cell in row
        )
        print(f"| {' | '.join(cells)} |", flush=True)
