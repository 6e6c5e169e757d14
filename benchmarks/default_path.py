"""What users run most, timed in new projects."""

import os
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import calibrant
from calibrant.adapters.files.rows import read_rows

from .common import data_folder, logit_sets, print_table
from .scale import simulate

TURNS = 5


def run(module: str, *arguments: str) -> None:
    """Run a module as a command, in the current folder."""
    subprocess.run([sys.executable, "-m", module, *arguments], check=True, capture_output=True)


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    """The median of the turns."""
    return median(timeit.repeat(work, number=calls, repeat=TURNS)) / calls


def in_python(data: Path) -> Iterator[tuple[str, float]]:
    """A fit, and then predictions with the example's bundle."""
    logits, labels, *_ = logit_sets(data)["cifar100_vgg19"]
    fit = partial(calibrant.make_calibrator("auto").fit, logits, labels)
    yield "`auto` on `cifar100_vgg19`", seconds(fit)
    with TemporaryDirectory() as folder, chdir(folder):
        run("calibrant", "init", ".")
        run("dvc", "repro", "conformalize")
        bundle, logits = calibrant.load("models/bundle"), read_rows("build/rows.parquet").logits
    yield "The example's bundle, one row", seconds(partial(bundle.predict, logits[:1]), 300)
    many = np.resize(logits, (10**6, 10))
    yield "The same, a million rows", seconds(partial(bundle.predict, many))


def as_commands() -> Iterator[tuple[str, float]]:
    """The pipeline once from cold, and then it and the flow with nothing to do."""
    with TemporaryDirectory() as folder, chdir(folder):
        os.environ["PREFECT_HOME"] = f"{folder}/prefect"
        simulate(Path("scores.parquet"), 10_000, 10)
        run("calibrant", "init", ".", "--predictions", "scores.parquet")
        repro, flow = partial(run, "dvc", "repro"), partial(run, "flows.recalibrate")
        yield "`dvc repro` on 10,000 × 10", timeit.timeit(repro, number=1)
        yield "Again, with nothing to do", seconds(repro)
        flow()  # Prefect makes its database once
        yield "`flows.recalibrate` with no new rows", seconds(flow)


if __name__ == "__main__":
    times = *in_python(data_folder(__doc__).resolve()), *as_commands()
    print_table("The default path", ["Work", "Seconds"], ([w, f"{s:.3g}"] for w, s in times))
