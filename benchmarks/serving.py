"""Single-row requests a second: `calibrant serve` beside MLflow's server.

If CALIBRANT_STORE_URL is set, one more server logs to that store.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from tempfile import TemporaryDirectory

import numpy as np

import calibrant
from benchmarks.common import print_table
from benchmarks.default_path import run
from calibrant.adapters.system.privacy import STORE_URL, switch_off_telemetry
from calibrant.config import load_params

_SECONDS, _ROUNDS = 3, 5


@contextmanager
def running(command: str, **variables: str) -> Iterator[int]:
    """Start a server on a free port of loopback, and wait for it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    arguments = [*command.split(), "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(
        arguments, start_new_session=True, env=os.environ | variables, **quiet
    )
    try:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        yield port
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


async def rate(port: int, path: str, bodies: list[bytes], callers: int) -> float:
    """Each caller keeps one connection, and waits for each answer. The client is kept light."""
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    requests = [f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body for body in bodies]
    start = time.perf_counter()

    async def call() -> int:
        (reader, writer), count = await asyncio.open_connection("127.0.0.1", port), 0
        while time.perf_counter() - start < _SECONDS:
            writer.write(requests[count % len(requests)])
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            answer = await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))
            if not headers.startswith(b"http/1.1 200"):
                raise SystemExit(answer.decode())
            count += 1
        writer.close()
        return count

    counts = await asyncio.gather(*(call() for _ in range(callers)))
    return sum(counts) / (time.perf_counter() - start)


def main() -> None:
    """Print the median of a few rounds, in which the servers take turns."""
    switch_off_telemetry()
    store = os.environ.pop(STORE_URL, None)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        stack.enter_context(chdir(folder))
        run("calibrant", "init", ".")
        run("dvc", "repro", "register")
        bundle = calibrant.load(uri := f"models:/{load_params().registry.name}@champion")
        rows = (
            np.random.default_rng(0).normal(0, 5, (500, 1, len(bundle.classes))).round(4).tolist()
        )
        servers = {"In a folder": running("calibrant serve")}
        if store:
            servers["In the shared store"] = running("calibrant serve", **{STORE_URL: store})
        ports = {name: stack.enter_context(server) for name, server in servers.items()}
        predictions = [json.dumps({"logits": row}).encode() for row in rows]
        sides = {name: (port, "/predict", predictions) for name, port in ports.items()}
        sides["`mlflow models serve`"] = (
            stack.enter_context(running(f"mlflow models serve -m {uri} --env-manager local")),
            "/invocations",
            [json.dumps({"inputs": row}).encode() for row in rows],
        )
        labels = [
            json.dumps({"ids": [n], "labels": bundle.classes[:1]}).encode() for n in range(500)
        ]
        for title, chosen in (
            (f"Predictions a second, with {bundle.method}", sides),
            ("Labels a second", {name: (port, "/labels", labels) for name, port in ports.items()}),
        ):
            lines = ([callers, *_rates(chosen.values(), callers)] for callers in (1, 4, 16))
            print_table(title, ["Callers", *chosen], lines)


def _rates(sides: Collection[tuple[int, str, list[bytes]]], callers: int) -> list[str]:
    rounds = [[asyncio.run(rate(*side, callers)) for side in sides] for _ in range(_ROUNDS)]
    return [f"{one:,.0f}" for one in np.median(rounds, axis=0)]


if __name__ == "__main__":
    main()
