"""What a check, a label, a poll and `explain` cost as a project's history grows tenfold.

It runs in a new project, on the store that CALIBRANT_STORE_URL names, if any. All but `explain`,
which is only a command, are timed within one process, since its start would hide any growth.
"""

import gc
import io
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common import print_table, simulate
from calibrant.adapters.files.answers import Answers, log_table
from calibrant.adapters.project.sharing import locked_registry
from calibrant.adapters.registry import promotions
from calibrant.adapters.registry.connection import open_mlflow
from calibrant.adapters.store.opening import project_store
from calibrant.adapters.store.uploads import Upload
from calibrant.config import load_params
from calibrant.core.rows import NO_LABEL, Rows
from calibrant.pipeline.watching import Watch
from calibrant.serving import Service
from calibrant.serving.follower import Follower

_BATCH, _BATCHES_A_CHECK, _NEW_ROWS = 20_000, 5, 5000
_SEEDS = count(1)


def check() -> None:
    """What the flow does, short of a refit."""
    with redirect_stdout(io.StringIO()):
        (watch := Watch(load_params())).take_in()
        watch.check()
        watch.finish()


def serve() -> None:
    """Log new rows, all of them labelled."""
    logits, labels = simulate(_NEW_ROWS, 10, next(_SEEDS))
    with Service() as service:
        service.label(service.predict(logits).ids, labels)


def add_rows(total: int) -> None:
    """Store checked rows with their answers, a tenth of them labelled."""
    store = project_store()
    with locked_registry(load_params()) as registry:
        bundle = registry.bundle(champion := registry.base_models().named(None).champion)
    for _ in range((total - store.counts()[champion.model].rows) // _BATCH):
        logits, labels = simulate(_BATCH, 10, seed := next(_SEEDS))
        ids, times = (
            np.array([f"{seed}-{row}" for row in range(_BATCH)]),
            np.full(_BATCH, time.time()),
        )
        labels[_BATCH // 10 :] = NO_LABEL
        rows = Rows(bundle.schema, ids, logits, labels, times=times, versions=np.ones(_BATCH, "i4"))
        decided = {k: v for k, v in vars(bundle.predict(logits)).items() if k != "classes"}
        answers = Answers.in_log(log_table(rows, decided, times, champion.bundle))
        store.add_predictions(
            champion.model, Upload("history", "", str(seed), times[0]), [rows], answers
        )
        if seed % _BATCHES_A_CHECK == 0:
            store.add_check(champion.model, store.checks(1)[0], time.time())
    store.add_check(champion.model, store.checks(1)[0], time.time())


def add_versions(total: int) -> None:
    """Register the champion again and again, each as a promoted update of the last."""
    with locked_registry(load_params()) as registry:
        name, last, place = (
            registry.name,
            registry.base_models().named(None).champion,
            len(registry.history()),
        )
    with open_mlflow() as mlflow:
        for number in range(last.number + 1, total + 1):
            before = dict.fromkeys(["steers", "accounts_of", "replaced"], str(number - 1))
            tags = last.tags() | before | {"last_change": ""}
            mlflow.client.create_model_version(name, last.source, last.run_id, tags)
            entry = promotions.entry("steer", number - 1, number, last.reasons[0])
            mlflow.client.set_registered_model_tag(
                name, *promotions.as_tag(place := place + 1, entry)
            )
        mlflow.client.set_registered_model_alias(name, "champion", str(total))


def median_ms(work: Callable[[], object], times: int, before: Callable[[], None] = tuple) -> float:
    """Of several calls, each after an untimed one to `before`."""
    seconds = []
    for _ in range(times):
        before()
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return 1000 * float(np.median(seconds))


def measure() -> list[float]:
    """Each cost, in milliseconds."""
    params, checking = load_params(), median_ms(check, 5, serve)
    name = params.registry.name
    followers = [Follower(f"models:/{name}{at}", params, None) for at in ("@champion", "/1")]
    with Service() as service:
        [row] = service.predict(simulate(1, 10)[0]).ids
        labelling = median_ms(lambda: service.label([row], ["0"]), 200)
    check()
    explaining = partial(
        subprocess.run, ["calibrant", "explain", row], check=True, capture_output=True
    )
    polling = [median_ms(follower.refresh, 200) for follower in followers]
    return [checking, labelling, *polling, median_ms(explaining, 5)]


def main() -> None:
    """Print the costs at each size, and their ratio."""
    gc.set_threshold(20_000)  # as the flows do
    with TemporaryDirectory() as folder, chdir(folder):
        logits, labels = simulate(10_000, 10)
        np.savez("scores.npz", logits=logits, labels=labels)
        project = Path(f"history-{os.getpid()}")
        subprocess.run(["calibrant", "init", project, "--predictions", "scores.npz"], check=True)
        os.chdir(project)
        subprocess.run(["dvc", "repro", "--quiet"], check=True, stdout=subprocess.DEVNULL)
        serve()
        check()
        found = []
        for rows, versions in ((1_000_000, 100), (10_000_000, 1000)):
            add_rows(rows)
            add_versions(versions)
            found.append(measure())
    names = ["A check", "A label", "A poll", "A poll of one version", "`explain`"]
    lines = (
        [n, f"{a:,.1f}", f"{b:,.1f}", f"{b / a:.2f}"] for n, a, b in zip(names, *found, strict=True)
    )
    print_table(
        "Milliseconds", ["", "1 million rows, 100 versions", "Ten times both", "Ratio"], lines
    )


if __name__ == "__main__":
    main()
