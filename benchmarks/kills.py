"""Kill the server, the flow and Prefect at random moments under load, and then count the rows."""

import argparse
import os
import shlex
import socket
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import requests

from benchmarks.common import LogitSet, print_table
from calibrant.adapters.project.fingerprints import model_id
from calibrant.adapters.store.local import open_store
from calibrant.adapters.store.store import Store
from calibrant.adapters.system.privacy import switch_off_telemetry
from calibrant.config import load_params

_BETWEEN_KILLS = 30  # seconds, on average
_ROWS_A_REQUEST, _PAUSE = 2, 0.1


def free_port() -> int:
    """A free port on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start(command: str) -> psutil.Popen:
    """Start a command, with its output in `kills.log`."""
    with Path("kills.log").open("a") as log:
        return psutil.Popen(shlex.split(command), stdout=log, stderr=log)


def kill(process: psutil.Process) -> None:
    """Send SIGKILL to a process and all its descendants."""
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            member.kill()
    with suppress(psutil.Error):
        process.wait(10)


class Traffic(threading.Thread):
    """Sends rows, and their labels a moment later. It retries while the server is down."""

    def __init__(self, address: str, logits: np.ndarray, labels: np.ndarray) -> None:
        super().__init__(daemon=True)
        self.address, self.logits, self.labels = address, logits, labels
        self.is_over = threading.Event()
        self.answered: dict[str, tuple[float, int, int]] = {}
        """For each id: when it was answered, by which version, and its label."""

    def run(self) -> None:
        random = np.random.default_rng(0)
        while not self.is_over.wait(_PAUSE):
            rows = random.integers(len(self.labels), size=_ROWS_A_REQUEST)
            ids = [f"row-{len(self.answered) + place}" for place in range(len(rows))]
            version = self.post("predict", ids=ids, logits=self.logits[rows].tolist())["version"]
            for name, label in zip(ids, self.labels[rows].tolist(), strict=True):
                self.answered[name] = time.time(), version, label
            self.post("labels", ids=ids, labels=self.labels[rows].tolist())

    def post(self, route: str, **body: list) -> dict:
        """Post a request. Only a lost connection is retried."""
        while True:
            with suppress(requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
                answer = requests.post(f"{self.address}/{route}", json=body, timeout=120)
                answer.raise_for_status()
                return answer.json()
            time.sleep(0.5)


def run_with_kills(data: LogitSet, minutes: float, seed: int) -> None:
    """Run in an empty working folder. Production's logits are doubled, to simulate drift."""
    np.savez("scores.npz", logits=data.fit_logits, labels=data.fit_labels)
    for command in ("calibrant init . --predictions scores.npz", "dvc repro -q"):
        subprocess.run(command.split(), check=True, stdout=subprocess.DEVNULL)
    port, prefect = free_port(), free_port()
    os.environ |= {
        "PREFECT_API_URL": f"http://127.0.0.1:{prefect}/api",
        "PREFECT_HOME": str(Path("prefect").resolve()),
    }
    commands = {
        "server": f"calibrant serve --port {port}",
        "Prefect": f"prefect server start --host 127.0.0.1 --port {prefect}",
        "flow": "python -m flows.recalibrate --cron '* * * * *'",
    }
    running = {name: start(command) for name, command in commands.items()}
    traffic = Traffic(f"http://127.0.0.1:{port}", 2 * data.test_logits, data.test_labels)
    random, kills = np.random.default_rng(seed), {name: list[float]() for name in commands}
    try:
        traffic.start()
        end = time.time() + 60 * minutes
        while time.time() < end:
            for name in random.permutation(list(commands)):
                time.sleep(random.uniform(0, 2 * _BETWEEN_KILLS))
                kill(running[name])
                kills[name].append(time.time())
                running[name] = start(commands[name])
        store, last_kill = open_store(), time.time()
        wait_for("a scheduled check", lambda: (store.last_check() or 0) > last_kill)
        wait_for(
            "a new version", lambda: len({one[1] for one in list(traffic.answered.values())}) > 1
        )
        traffic.is_over.set()
        traffic.join()
        running["server"].terminate()
        running["server"].wait()
        logs = {path.as_posix(): path.stat() for path in Path("data/incoming").glob("[!.]*")}
        revisions = {name: f"{log.st_size}:{log.st_mtime_ns}" for name, log in logs.items()}
        wait_for("a last intake", lambda: store.revisions() == revisions)
    finally:
        for process in running.values():
            if process.poll() is None:
                kill(process)
    count(traffic, store, kills)


def wait_for(what: str, is_done: Callable[[], bool]) -> None:
    """Wait for a condition, and give up after ten minutes."""
    deadline = time.time() + 600
    while not is_done():
        if time.time() > deadline:
            raise SystemExit(
                f"Timed out waiting for {what}.\n{Path('kills.log').read_text()[-5000:]}"
            )
        time.sleep(1)


def count(traffic: Traffic, store: Store, kills: dict[str, list[float]]) -> None:
    """Compare the store's rows with the answers that the caller received."""
    snapshot = store.snapshot(model_id(load_params()))
    held = [
        (name, (version, label))
        for batch in snapshot.batches
        for rows, _ in snapshot.read(batch)
        for name, version, label in zip(rows.ids, rows.versions, rows.labels, strict=True)
    ]
    found, answered = dict(held), traffic.answered
    lost = [answered[name][0] for name in answered.keys() - found.keys()]
    ages = [
        min((at - when for at in kills["server"] if at > when - 0.5), default=np.inf)
        for when in lost
    ]
    lines = {
        "Kills": ", ".join(f"{name} {len(times)}" for name, times in kills.items()),
        "Rows answered, by version": dict(Counter(one[1] for one in answered.values())),
        "Rows in the store": len(held),
        "Counted twice": len(held) - len(found),
        "With a wrong or missing label or version": sum(
            answered[k][1:] != v for k, v in found.items()
        ),
        "Lost": len(lost),
        "Oldest lost row, at the server's kill": f"{max(ages, default=0):.1f} s",
    }
    print_table("After the kills", ["", ""], lines.items())


def main() -> None:
    """Run it in a temporary project."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logits", type=Path, help="one of the .npz files of DATA/logits")
    parser.add_argument("--minutes", type=float, default=6)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    switch_off_telemetry()
    data = LogitSet(**np.load(given.logits))
    with TemporaryDirectory() as folder, chdir(folder):
        run_with_kills(data, given.minutes, given.seed)


if __name__ == "__main__":
    main()
