"""Calibrant beside each installed peer: time, ratio, peak memory, and whether the answers agree.

Each entry runs in a process of its own, after a warm-up on a few rows. Times are the best of up to
five runs, and memory is what the work adds to that of the imports and the data.
"""

import argparse
import importlib.util
import multiprocessing
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import psutil

from calibrant import make_calibrator, make_conformal, metrics
from calibrant.config import Params
from calibrant.core.numerics import Array
from calibrant.core.rows import Rows, Schema
from calibrant.engine.fit.bundling import fit_bundle

from . import peers
from .common import print_table, simulate

Work = Callable[[Array, Array], Callable[[], float]]
"""Takes logits and labels, does the timed work, and returns a way to get an answer to compare."""

WIDE, NARROW = (25_000, 1000), (5000, 100)


def one_pass(logits: Array, labels: Array) -> Callable[[], float]:
    """One `exp` over the matrix: the unit of work."""
    np.exp(logits)
    return lambda: np.nan


def fit(name: str, logits: Array, labels: Array) -> Callable[[], float]:
    """Fit a calibrator. The answer is its NLL on new rows."""
    fitted = make_calibrator(name).fit(logits, labels)
    return lambda: peers.new_nll(fitted.predict_proba, logits.shape[1])


def sets(score: str, logits: Array, labels: Array, **options: Any) -> Callable[[], float]:
    """Set a threshold, and predict sets for as many rows. The answer is their coverage."""
    members = make_conformal(score, **options).fit(logits, labels).predict_set(logits)
    return lambda: metrics.coverage(members, labels)


def ece(logits: Array, labels: Array) -> Callable[[], float]:
    """The ECE of some logits."""
    return partial(float, metrics.ece(logits, labels, from_logits=True))


# For each task: its shape, how far answers may differ, our work, and each peer's by its package.
TASKS: dict[str, tuple[tuple[int, int], float, Work, dict[str, Work]]] = {
    "One pass": (WIDE, 0, one_pass, {}),
    "Fit a temperature": (
        WIDE,
        1e-4,
        partial(fit, "temperature"),
        {
            "sklearn": peers.sklearn_temperature,
            "probmetrics": partial(peers.probmetrics, "temp-scaling"),
        },
    ),
    "APS": (
        WIDE,
        0.01,
        partial(sets, "aps"),
        {"torchcp": partial(peers.torchcp, "APS"), "mapie": peers.mapie_aps},
    ),
    "RAPS": (WIDE, 0.01, partial(sets, "raps"), {"torchcp": partial(peers.torchcp, "RAPS")}),
    "RAPS with energy": (WIDE, 0, partial(sets, "raps", energy=True), {}),
    "ECE from logits": (WIDE, 1e-4, ece, {"torchmetrics": peers.torchmetrics_ece}),
    "Fit SMART": (WIDE, 0, partial(fit, "smart"), {}),
    "Fit structured": (
        NARROW,
        0.01,
        partial(fit, "structured"),
        {"probmetrics": partial(peers.probmetrics, "sms")},
    ),
}


def measure(work: Work, shape: tuple[int, int]) -> tuple[float, float, float]:
    """Seconds, added megabytes and the answer."""
    warnings.simplefilter("ignore")
    work(*simulate(500, 10))
    data, process, done = simulate(*shape), psutil.Process(), threading.Event()
    memory, seconds = [process.memory_info().rss], []

    def watch() -> None:
        while not done.wait(0.01):
            memory.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    while len(seconds) < 5 and sum(seconds) < 3:
        start = time.perf_counter()
        answer = work(*data)
        seconds.append(time.perf_counter() - start)
    done.set()
    return min(seconds), (max(memory) - memory[0]) / 2**20, answer()


def compare() -> Iterator[list[Any]]:
    """A row for each entry of each task."""
    for task, (shape, tolerance, ours, theirs) in TASKS.items():
        installed = {name: work for name, work in theirs.items() if importlib.util.find_spec(name)}
        first = None
        for name, work in {"calibrant": ours, **installed}.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, memory, answer = pool.submit(measure, work, shape).result()
            first = first or (seconds, answer)
            if abs(answer - first[1]) > tolerance:
                raise SystemExit(f"{task}: {name} answers {answer}, and calibrant {first[1]}.")
            yield [
                task,
                name,
                seconds,
                f"{seconds / first[0]:.1f}",
                f"{memory:.0f}",
                f"{answer:.4f}",
            ]


def one_row_milliseconds() -> float:
    """The median time of `bundle.predict` on one row of 1,000 classes, for the default bundle."""
    warnings.simplefilter("ignore")
    logits, labels = simulate(4000, 1000)
    rows = Rows(Schema(tuple(map(str, range(1000)))), np.arange(4000).astype(str), logits, labels)
    bundle, seconds = fit_bundle(rows[:2000], rows[2000:], Params()), []
    for row in logits[:500]:
        start = time.perf_counter()
        bundle.predict(row[None])
        seconds.append(time.perf_counter() - start)
    return 1000 * float(np.median(seconds))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_table("Speed", ["Work", "Library", "Seconds", "Ratio", "MB", "Answer"], compare())
    print(f"\nOne row through a bundle: {one_row_milliseconds():.2f} ms")
