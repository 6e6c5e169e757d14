"""`auto` against probmetrics. `calibrant compare` makes the other tables of calibrators."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import calibrant

from .common import baselines, data_folder, geometric_mean, is_standard, logit_sets, print_table

FIGURES = ("brier", "nll", "ece")


def auto_by_set(folder: Path) -> Iterator[list[Any]]:
    """`auto` against probmetrics, where its figures are known, and against temperature scaling."""
    ratios, known = [], baselines(folder)
    for name, data in logit_sets(folder).items():
        path = folder / "logits" / f"{name}.npz"
        tables = calibrant.compare(path, methods=["auto", "temperature"], seeds=1).as_data()
        ours, temperature = (
            np.array([entry["figures"][key]["mean"] for key in FIGURES])
            for entry in tables["results"][0]["calibrators"]
        )
        theirs = [known.get(name, {}).get(f"probmetrics_{key}", np.nan) for key in FIGURES[:2]]
        row = [*(ours[:2] / theirs), *(ours / temperature)]
        ratios += [row] * bool(is_standard(data))
        yield [name + " *" * (not is_standard(data)), *row]
    yield ["geometric mean, without *", *geometric_mean(ratios)]


def main() -> None:
    """Print the table."""
    against = ["Brier / probmetrics", "NLL / probmetrics", "Brier / T", "NLL / T", "ECE / T"]
    print_table("auto", ["Set", *against], auto_by_set(data_folder(__doc__)))


if __name__ == "__main__":
    main()
