"""Registries that are older than the client, apart from the runs, unsupported or hung."""

import os
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import mlflow
import pytest
from alembic import command
from mlflow.store.db.utils import _get_alembic_config

import calibrant
from calibrant import CalibrantError
from calibrant.core.persistence import digest
from calibrant.serving import Service
from tests.pipeline.in_process import SHIFTED, submit


@pytest.fixture(autouse=True)
def project(run, folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("params.yaml").write_text("seed: 0\n")


def revision(database):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute("SELECT version_num FROM alembic_version").fetchone()


def test_reading_leaves_an_older_database_alone_and_writing_keeps_a_copy(run):
    submit(SHIFTED)
    latest = revision("mlflow.db")
    command.downgrade(_get_alembic_config("sqlite:///mlflow.db"), "-1")
    older, contents = revision("mlflow.db"), digest(Path("mlflow.db"))
    assert run("status", "--json")["champion"] == 2
    assert calibrant.load("models:/calibrant@champion").classes
    with Service() as service:
        assert service.health()["version"] == 2
    assert digest(Path("mlflow.db")) == contents and older != latest

    assert f"The original is now {Path.cwd()}/mlflow.db.before-" in run("rollback")
    assert revision(f"mlflow.db.before-{mlflow.__version__}") == older
    assert revision("mlflow.db") == latest and run("status", "--json")["champion"] == 1


def test_the_pipeline_and_the_service_use_the_same_separate_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri := f"sqlite:///{tmp_path}/models.db")
    assert submit(SHIFTED) == (1, "champion")
    assert len(mlflow.MlflowClient(uri, uri).search_model_versions()) == 1
    with Service() as service:
        assert service.bundle.sets.thresholds_ == calibrant.load("bundle").sets.thresholds_


@pytest.mark.parametrize("uri", ["databricks-uc", "uc:http://127.0.0.1:1"])
def test_unity_catalog_is_refused_by_name(uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri)
    for use in (Service, submit):
        with pytest.raises(CalibrantError, match="Unity Catalog are not supported"):
            use()


def test_a_registry_that_never_answers_is_tried_twice_and_briefly(monkeypatch):
    assert int(os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"]) <= 10
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(CalibrantError, match="The MLflow store at 127"):
            Service()
        silent.setblocking(False)
        for _ in range(2):
            silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()
