import gc
import json
import os
import shutil
import sys

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from calibrant import cli
from calibrant.adapters.system.privacy import STORE_URL, TOKEN, WEBHOOK, switch_off_telemetry
from tests import postgres as postgresql
from tests.browser import chromium
from tests.pipeline.projects import Project, free_port

switch_off_telemetry()
# Tests must never reach a developer's own servers.
for name in (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_REGISTRY_URI",
    "PREFECT_API_URL",
    STORE_URL,
    "PREFECT_PROFILE",
    "DVC_ROOT",
    TOKEN,
    WEBHOOK,
):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would scan torch, MLflow and the rest


def pytest_terminal_summary(terminalreporter):
    if not postgresql.programs():
        terminalreporter.write_line(postgresql.MISSING, yellow=True)


@pytest.fixture(scope="session")
def postgres():
    with postgresql.running() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request, tmp_path_factory, monkeypatch):
    """An empty shared store of each kind, which the environment names."""
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path_factory.mktemp('store')}/shared.db"
    else:
        url = request.getfixturevalue("postgres").new_database()
    monkeypatch.setenv(STORE_URL, url)
    return url


@pytest.fixture(scope="session")
def first_run(tmp_path_factory, worker_id):
    """A small project after `dvc repro`, to be copied. One worker makes it for all."""
    own = tmp_path_factory.getbasetemp()
    (shared := (own if worker_id == "master" else own.parent) / "first-run").mkdir(exist_ok=True)
    with FileLock(shared / "lock"):
        if not (shared / "done").exists():
            shutil.rmtree(shared / "project", ignore_errors=True)
            told = Project.small(shared / "project").run("dvc repro")
            assert "The rows have no features, so clustering is skipped." in told
            (shared / "done").touch()
    return Project(shared / "project")


@pytest.fixture(scope="session")
def prefect(tmp_path_factory):
    """The variable that sends flows to one server. Each would otherwise start its own."""
    host, port = Project.small(tmp_path_factory.mktemp("servers") / "project"), free_port()
    command = f"calibrant servers --prefect-port {port} --mlflow-port {free_port()}"
    with host.serving(command, f"http://127.0.0.1:{port}/api/health"):
        yield {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}


@pytest.fixture
def unrendered(monkeypatch):
    """A report's plots are made but not rendered, which would be most of a small fit's time."""
    from calibrant.adapters.reports import backtests, display, plots  # noqa: F401 (they keep theirs)

    monkeypatch.setattr(plots, "as_png", lambda *_, **__: b"unrendered")


@pytest.fixture(params=["in process", pytest.param("commands", marks=pytest.mark.release)])
def runner(request, monkeypatch):
    """Makes the `Project` of a folder, for a test that holds however its stages and flow run."""
    from tests.pipeline.in_process import InProcess

    if request.param == "in process":
        monkeypatch.setattr("calibrant.adapters.project.incoming._QUIET_SECONDS", 0)
        return InProcess

    def with_server(folder):
        project = Project(folder)
        project.environment |= request.getfixturevalue("prefect")
        return project

    return with_server


@pytest.fixture
def run(unrendered, monkeypatch, capsys, tmp_path):
    """Runs the `calibrant` command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["calibrant", *map(str, arguments)])
        if "--json" in arguments:
            capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            cli.main()
        out, err = capsys.readouterr()
        assert end.value.code == exit_code, err
        return err if exit_code else json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running
