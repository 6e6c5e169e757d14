"""A real PostgreSQL server of the tests' own, on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.pipeline.projects import eventually, free_port

MISSING = "PostgreSQL is not installed, so the tests on it were skipped. `.ci/run` installs it."


def programs():
    """The folder with PostgreSQL's server, which Debian keeps off the PATH."""
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    found = shutil.which("initdb", path=os.pathsep.join([os.environ["PATH"], *debian]))
    return found and Path(found).resolve().parent


class Postgres:
    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        self._as_user = {"user": "nobody", "cwd": folder} if os.getuid() == 0 else {}
        if self._as_user:  # it refuses to run as root
            shutil.chown(folder, "nobody")
        command = [programs() / "initdb", "-D", folder / "data", "-U", "ann", "-E", "UTF8", "-N"]
        subprocess.run([*command, "-A", "trust"], check=True, capture_output=True, **self._as_user)

    def url(self, database="postgres"):
        return f"postgresql://ann:hunter2@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := f'test_{uuid.uuid4().hex}')}")
        return self.url(name)

    def start(self):
        command = [programs() / "postgres", "-D", self.folder / "data", "-p", str(self.port)]
        command += ["-h", "127.0.0.1", "-k", "", "-c", "max_connections=200"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_user)
        eventually(self._answers)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True

    def send(self, number):
        """Signal the server and every process of its."""
        server = psutil.Process(self.process.pid)
        server.suspend()  # so that it starts no more
        for process in (everyone := [*server.children(), server]):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return everyone

    def kill(self):
        """As a power cut would, with no checkpoint."""
        children = self.send(signal.SIGKILL)[:-1]
        self.process.wait()
        eventually(lambda: not any(map(_is_alive, children)))


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@contextmanager
def running():
    if not programs():
        assert "REQUIRE_POSTGRES" not in os.environ, "PostgreSQL is not installed."
        pytest.skip(MISSING)
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        (server := Postgres(Path(folder))).start()
        try:
            yield server
        finally:
            if server.process.poll() is None:
                server.send(signal.SIGCONT)
                server.process.send_signal(signal.SIGQUIT)
                server.process.wait()
