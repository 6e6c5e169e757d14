"""A Prefect server and MLflow's UI, on loopback, for as long as one command runs."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ..adapters.system.console import say
from ..core.errors import CalibrantError, ConfigError
from .flows import prepare_environment

HOST = "127.0.0.1"

_STARTUP_SECONDS = 180
_LOGS = Path(".calibrant/logs")


def run_servers(
    prefect_port: int, mlflow_port: int, tracking_uri: str, pages: dict[str, str]
) -> None:
    """Run until interrupted, and print the URLs of MLflow's `pages`. A remote MLflow is reused."""
    prepare_environment()
    api = f"http://{HOST}:{prefect_port}/api"
    servers = {"prefect": (prefect_port, ["server", "start"])}
    if tracking_uri.startswith("http"):
        mlflow = re.sub(r"://[^/]*@", "://", tracking_uri).rstrip("/")
    else:
        mlflow = f"http://{HOST}:{mlflow_port}"
        servers["mlflow"] = (mlflow_port, ["server", "--workers", "1"])
        os.environ["MLFLOW_BACKEND_STORE_URI"] = (
            tracking_uri  # a command line would show a password
        )
    for name, (port, _) in servers.items():
        if _is_listening(port):
            raise ConfigError(f"Port {port} is in use. Choose another with --{name}-port.")
    os.environ.update(PREFECT_API_URL=api, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        running = {name: _start(name, *server, stack) for name, server in servers.items()}
        deadline = time.monotonic() + _STARTUP_SECONDS
        while not all(_is_listening(port) for port, _ in servers.values()):
            _poll(running, late=time.monotonic() > deadline)
        say(f"Flows: http://{HOST}:{prefect_port}")
        say(*(f"{title}: {mlflow}{page}" for title, page in pages.items()))
        say(f"For flows: export PREFECT_API_URL={api}", "Press Ctrl-C to stop.")
        while True:
            _poll(running)


def _start(name: str, port: int, options: list[str], stack: ExitStack) -> subprocess.Popen[bytes]:
    _LOGS.mkdir(parents=True, exist_ok=True)
    log = stack.enter_context((_LOGS / f"{name}.log").open("wb"))
    command = [sys.executable, "-m", name, *options, "--host", HOST, "--port", str(port)]
    process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    stack.callback(_stop, process)
    return process


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        os.killpg(process.pid, signal.SIGKILL)


def _poll(running: dict[str, subprocess.Popen[bytes]], late: bool = False) -> None:
    time.sleep(0.5)
    for name, process in running.items():
        if process.poll() is not None:
            raise CalibrantError(f"The {name} server stopped. See {_LOGS / name}.log.")
    if late:
        raise CalibrantError(f"The servers did not start in {_STARTUP_SECONDS} s. See {_LOGS}.")


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
