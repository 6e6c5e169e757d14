"""Single-row requests a second: `calibrant serve` beside `mlflow models serve`, in one project."""

import argparse
import asyncio
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import calibrant
from benchmarks.common import print_table
from calibrant.adapters.system.privacy import switch_off_telemetry
from calibrant.config import load_params

_SECONDS, _ROUNDS = 3, 3


@contextmanager
def running(command: str) -> Iterator[int]:
    """Start a server on a free port of loopback, and wait for it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    arguments = [*command.split(), "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(arguments, start_new_session=True, **quiet)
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
    """Print the median of a few rounds, in which the two servers alternate."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="whose champion takes logits alone")
    os.chdir(parser.parse_args().project)
    switch_off_telemetry()
    uri = f"models:/{load_params().registry.name}@champion"
    bundle = calibrant.load(uri)
    rows = np.random.default_rng(0).normal(0, 5, (500, 1, len(bundle.classes))).round(4).tolist()
    with (
        TemporaryDirectory() as logs,
        running(f"calibrant serve --incoming {logs}") as ours,
        running(f"mlflow models serve -m {uri} --env-manager local") as theirs,
    ):
        sides = [
            (port, path, [json.dumps({key: row}).encode() for row in rows])
            for port, path, key in (
                (ours, "/predict", "logits"),
                (theirs, "/invocations", "inputs"),
            )
        ]

        def line(callers: int) -> list[object]:
            rounds = [[asyncio.run(rate(*side, callers)) for side in sides] for _ in range(_ROUNDS)]
            own, other = np.median(rounds, axis=0)
            return [callers, f"{own:,.0f}", f"{other:,.0f}", f"{own / other:.1f}"]

        header = ["Callers", "`calibrant serve`", "`mlflow models serve`", "Ratio"]
        print_table(f"Requests a second, with {bundle.method}", header, map(line, (1, 4, 16)))


if __name__ == "__main__":
    main()
