"""What users run, timed in this tree and in the last release's, in turns and on the same data."""

import io
import json
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from calibrant.adapters.files.rows import read_rows

from .common import data_folder, print_table
from .scale import simulate

RELEASE, TURNS = "b9ed2f2", 7
ROOT, SCORES = Path(__file__).parents[1], "../../scores.parquet"

# Each of these runs in both trees, so it uses public names alone.
AUTO = """
import sys, time, numpy, scipy.optimize, calibrant
data = numpy.load(sys.argv[1])
logits, labels = data["fit_logits"], data["fit_labels"]
start = time.perf_counter()
calibrant.make_calibrator("auto").fit(logits, labels)
print(time.perf_counter() - start)
"""
PREDICT = """
import sys, timeit, numpy, calibrant
bundle, count = calibrant.load("models/bundle"), int(sys.argv[1])
rows = numpy.resize(numpy.load("../../logits.npy"), (count, 10))
calls = 1 if count > 1 else 300
print(min(timeit.repeat(lambda: bundle.predict(rows), number=calls, repeat=3)) / calls)
"""
ANSWERS = """
import sys, json, numpy, calibrant
answer = calibrant.load(sys.argv[1]).predict(numpy.load("../../logits.npy"))
names = "probabilities", "label", "sets", "accept", "unfamiliar"
print(json.dumps({name: getattr(answer, name).tolist() for name in names}))
"""


@dataclass(frozen=True)
class Tree:
    """One version's source, and a folder for its projects."""

    source: Path
    folder: Path

    def run(self, project: str, *arguments: object) -> str:
        """Run Python, with this version of the library, in a project's folder."""
        (place := self.folder / project).mkdir(parents=True, exist_ok=True)
        environment = os.environ | {
            "PYTHONPATH": str(self.source / "src"),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONDONTWRITEBYTECODE": "",
            "PREFECT_HOME": str(self.folder / "prefect"),
        }
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=place, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{arguments} failed in {self.source}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def seconds(self, project: str, module: str, *arguments: str) -> float:
        """From the start of a command to its end."""
        start = time.perf_counter()
        self.run(project, "-m", module, *arguments)
        return time.perf_counter() - start

    def times(self, turn: int, logits: Path) -> dict[str, float]:
        """One of each, in a new project."""
        self.run(new := f"turn-{turn}", "-m", "calibrant", "init", ".", "--predictions", SCORES)
        found = {
            "`auto` on `cifar100_vgg19`": float(self.run(new, "-c", AUTO, logits)),
            "The example's bundle, one row": float(self.run("example", "-c", PREDICT, 1)),
            "The same, a million rows": float(self.run("example", "-c", PREDICT, 10**6)),
            "`dvc repro` on 10,000 × 10": self.seconds(new, "dvc", "repro"),
            "Again, with nothing to do": self.seconds(new, "dvc", "repro"),
        }
        if not turn:  # a Prefect server makes its database once
            self.seconds(new, "flows.recalibrate")
        idle = self.seconds(new, "flows.recalibrate")
        return found | {"`flows.recalibrate` with no new rows": idle}


def released(folder: Path) -> Tree:
    """The last release, from this repository's history."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "source", filter="data")
    return Tree(folder / "source", folder / "then")


def prepare(then: Tree, now: Tree, folder: Path) -> None:
    """Write the data, fit the example in each tree, and check that an old bundle answers alike."""
    simulate(folder / "scores.parquet", 10_000, 10)
    for tree in (then, now):
        tree.run("example", "-m", "calibrant", "init", ".")
        tree.run("example", "-m", "dvc", "repro", "conformalize")
    np.save(folder / "logits.npy", read_rows(now.folder / "example/build/rows.parquet").logits)
    stored = then.folder / "example/models/bundle"
    old, new = (json.loads(tree.run("example", "-c", ANSWERS, stored)) for tree in (then, now))
    for name in old:
        np.testing.assert_allclose(new[name], old[name], rtol=1e-9, err_msg=name)


def compare(logits: Path) -> Iterator[list[Any]]:
    """The medians of the turns."""
    with TemporaryDirectory() as name:
        trees = released(folder := Path(name)), Tree(ROOT, folder / "now")
        prepare(*trees, folder)
        turns = [[tree.times(turn, logits) for tree in trees] for turn in range(TURNS)]
    for work in turns[0][0]:
        then, now = (median(turn[side][work] for turn in turns) for side in (0, 1))
        yield [work, _in_units(then), _in_units(now), f"{now / then:.2f}"]


def _in_units(seconds: float) -> str:
    return f"{seconds * 1000:.2f} ms" if seconds < 0.01 else f"{seconds:.2f} s"


if __name__ == "__main__":
    vgg = data_folder(__doc__).resolve() / "logits" / "cifar100_vgg19.npz"
    print_table("The default path", ["Work", f"At {RELEASE}", "Now", "Share"], compare(vgg))
