"""The guard: on corrupted images, on clean ones, under label shift, and in `replay`."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import ExitStack, chdir
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import calibrant
from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.core.numerics import Array

from . import corruptions
from .common import data_folder, is_standard, logit_sets, print_table
from .serving import rate, running
from .shift import WINDOW, backtest

TEST_ROWS, BATCH, DRAWS, SPLITS, ROUNDS = 3000, 10, 20, 4, 7
TASKS = {
    "10 classes": (corruptions.ten_classes, 0.02),
    "100 classes": (corruptions.hundred_classes, 0.1),
    "2 classes": (corruptions.two_classes, 0.02),
}


def served(bundle: calibrant.Bundle, logits: Array, features: Array | None) -> tuple[Array, ...]:
    """The predicted classes, and which are accepted without a guard and with a new one."""
    guard, answer = calibrant.Guard(bundle), bundle.predict(logits, features)
    steps = np.arange(len(logits)) // BATCH
    return answer.label, answer.accept, guard.predict(logits, features, times=steps).accept


def label_shifts(labels: Array) -> Iterator[Array]:
    """Draws of rows whose class priors come from a flat Dirichlet distribution."""
    random, counts = np.random.default_rng(0), np.bincount(labels)
    for _ in range(DRAWS):
        chances = (random.dirichlet(np.ones(len(counts))) / np.maximum(counts, 1))[labels]
        yield random.choice(len(labels), TEST_ROWS, p=chances / chances.sum())


def share_lost(
    bundle: calibrant.Bundle, logits: Array, features: Array | None, draws: list[Array]
) -> float:
    """Of the rows that would be accepted in some draws, the share that the guard holds back."""
    counts = np.zeros(2)
    for rows in draws:
        _, *accepted = served(bundle, logits[rows], None if features is None else features[rows])
        counts += np.sum(accepted, axis=1)
    return 1 - counts[1] / counts[0] if counts[0] else 0


def on_images() -> Iterator[list[object]]:
    """Each network's bundle, with its error limit, on every corruption at every strength."""
    for name, (make, limit) in TASKS.items():
        task = make()
        images, labels = task.images[-TEST_ROWS:], task.labels[-TEST_ROWS:]
        logits, hidden = task.outputs(task.images[:-TEST_ROWS])
        clean = task.outputs(images)
        shifted = [
            task.outputs(corruptions.corrupted(images, kind, strength))
            for kind, (_, strengths) in corruptions.CORRUPTIONS.items()
            for strength in strengths
        ]
        for view, used in (("Logits", lambda _: None), ("And features", lambda values: values)):
            figures = []
            for seed in range(SPLITS):
                fit = {"features": used(hidden), "logits_only": True, "seed": seed}
                fit["max_error"] = limit
                bundle = calibrant.fit(logits, task.labels[:-TEST_ROWS], **fit)
                runs = [served(bundle, one, used(features)) for one, features in shifted]
                predicted, *accepted = map(np.array, zip(*runs, strict=True))
                row = [np.mean(a & rows) for a in accepted for rows in (True, predicted != labels)]
                draws = [np.arange(TEST_ROWS)], list(label_shifts(labels))
                figures.append(
                    row + [share_lost(bundle, clean[0], used(clean[1]), d) for d in draws]
                )
            means, worst = np.mean(figures, axis=0), np.max(figures, axis=0)[3]
            cells = [
                f"{1000 * v:.1f}" if at in (1, 3) else f"{v:.1%}" for at, v in enumerate(means)
            ]
            yield [name, view, *cells[:4], f"{1000 * worst:.1f}", *cells[4:]]


def on_logit_sets(folder: Path) -> Iterator[list[object]]:
    """Real models' clean test rows, in a random order, with a 5% limit."""
    for name, data in logit_sets(folder).items():
        if is_standard(data):
            bundle = calibrant.fit(data.fit_logits, data.fit_labels, max_error=0.05)
            order = np.random.default_rng(0).permutation(len(data.test_labels))
            draws = [order], list(label_shifts(data.test_labels))
            yield [name, *(f"{share_lost(bundle, data.test_logits, None, d):.1%}" for d in draws)]


def on_streams(folder: Path) -> Iterator[list[object]]:
    """`replay`, without the guard and with it."""
    runs = {"10%": (0.1, 0), "5%": (0.05, 0), "10%, labels 1,000 rows late": (0.1, 1000 // WINDOW)}
    for path in sorted(folder.glob("streams/*.parquet")):
        rows = read_predictions(path)
        for name, (limit, late) in runs.items():
            plain, guarded = (backtest(rows, True, limit, late, guard) for guard in (False, True))
            figures = (
                one[key] for one in (plain, guarded) for key in ("accepted", "accepted_error")
            )
            kept = guarded["accepted"] / plain["accepted"] if plain["accepted"] else None
            yield [path.stem, name, *("-" if v is None else f"{v:.1%}" for v in (*figures, kept))]


def throughput(task: corruptions.Task) -> Iterator[list[object]]:
    """Single-row requests a second, for the example's bundle with no baseline and guarded."""
    logits = task.outputs(task.images)[0]
    bundle = calibrant.fit(logits, task.labels, guard=True)
    bodies = [json.dumps({"logits": [row]}).encode() for row in logits[:2000].tolist()]
    with TemporaryDirectory() as name, chdir(name), ExitStack() as servers:
        ports = []
        for at, one in enumerate([replace(bundle, baseline=None), bundle]):
            one.save(folder := f"{name}/{at}")
            command = f"calibrant serve --model {folder} --incoming {folder}/logs"
            ports.append(servers.enter_context(running(command)))
        for callers in (1, 4, 16):
            rounds = [
                [asyncio.run(rate(port, "/predict", bodies, callers)) for port in ports]
                for _ in range(ROUNDS)
            ]
            plain, guarded = np.median(rounds, axis=0)
            yield [callers, f"{plain:,.0f}", f"{guarded:,.0f}", f"{1 - guarded / plain:.0%}"]


if __name__ == "__main__":
    data = data_folder(__doc__)
    header = "Model, From, Accepted, Wrongly per 1000, With the guard, Wrongly per 1000, "
    header += "At worst, Lost when clean, Lost under label shift"
    print_table("Corrupted images", header.split(", "), on_images())
    print_table("Clean rows", ["Set", "Lost", "Lost under label shift"], on_logit_sets(data))
    header = "Stream, Limit, Accepted, Wrong, With the guard, Wrong, Kept"
    print_table("Streams", header.split(", "), on_streams(data))
    header = "Callers, Without, With the guard, Cost"
    print_table("Requests a second", header.split(", "), throughput(corruptions.ten_classes()))
