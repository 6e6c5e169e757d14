"""Connecting to the registry: the project's own SQLite file, or `MLFLOW_TRACKING_URI`."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.exceptions import MlflowException
from sqlalchemy import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from ...core.errors import RegistryError
from ...core.persistence import replacing
from ..system.privacy import without_secrets

DATABASE, ARTIFACTS = "mlflow.db", "mlruns"

_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)

if "MLFLOW_LOGGING_LEVEL" not in os.environ:
    logging.getLogger("mlflow").setLevel(logging.WARNING)


@dataclass(frozen=True)
class Mlflow:
    """An open connection to MLflow."""

    client: mlflow.MlflowClient
    artifacts: str | None
    """The artifact folder's URI, if the registry is the project's own."""
    is_shared: bool = True
    """Whether other checkouts may use it too, so that this one may be out of date."""

    def experiment(self, name: str) -> str:
        """The id of an experiment, which is created or restored if need be."""
        found = self.client.get_experiment_by_name(name)
        if found is None:
            kind = {"mlflow.experimentKind": "custom_model_development"}  # not the GenAI view
            return str(self.client.create_experiment(name, self.artifacts, kind))
        if found.lifecycle_stage == "deleted":
            self.client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)


def project_root() -> Path:
    """The project's folder, even when `dvc exp run` works in a temporary copy of it."""
    here = Path().resolve()
    top = next((folder for folder in (here, *here.parents) if (folder / ".dvc").is_dir()), here)
    return Path(os.environ.get("DVC_ROOT", top), here.relative_to(top)).resolve()


def tracking_uri() -> str:
    """`MLFLOW_TRACKING_URI`, or else the project's SQLite file."""
    return os.environ.get("MLFLOW_TRACKING_URI") or _sqlite_uri(project_root() / DATABASE)


def _sqlite_uri(database: Path) -> str:
    """Escape the path, since SQLAlchemy decodes it, and reads a `?` as the start of options."""
    return URL.create("sqlite", database=str(database)).render_as_string()


def database_at(uri: str) -> Path | None:
    """The file that a SQLite URI names, or None for any other URI."""
    return Path(make_url(uri).database or "") if uri.startswith("sqlite:") else None


def registry_exists() -> bool:
    """Whether there is a registry to read. It creates none."""
    return bool(os.environ.get("MLFLOW_TRACKING_URI")) or (project_root() / DATABASE).exists()


@contextmanager
def open_mlflow(reading: bool = False) -> Iterator[Mlflow]:
    """Connect to the registry, holding the project's lock on it.

    MLflow cannot compare and set an alias, nor create one database from several processes.
    `reading` an external registry takes no lock, so that a service needs no writable folder.
    """
    root, uri = project_root(), tracking_uri()
    is_own = database_at(uri) == root / DATABASE
    named_by_user = "MLFLOW_TRACKING_URI" in os.environ
    with nullcontext() if reading and not is_own else _lock(root), registry_errors(uri):
        try:
            mlflow.set_tracking_uri(uri)
            artifacts = (root / ARTIFACTS).as_uri() if is_own else None
            if artifacts:
                _prepare(root / DATABASE, artifacts)
            yield Mlflow(mlflow.MlflowClient(uri), artifacts, is_shared=named_by_user)
        finally:
            if not named_by_user:  # or the caller's own MLflow runs would come here too
                mlflow.set_tracking_uri(None)
                os.environ.pop("MLFLOW_TRACKING_URI", None)


@contextmanager
def connect_read_only(uri: str) -> Iterator[Mlflow]:
    """Connect for reading, from any thread. It takes no lock, and creates or sets nothing."""
    if (database := database_at(uri)) and not (database.exists() and database.stat().st_size):
        raise RegistryError(f"The MLflow store at {database} is missing or empty.")
    with registry_errors(uri):
        yield Mlflow(mlflow.MlflowClient(uri, uri), None)


@contextmanager
def registry_errors(uri: str) -> Iterator[None]:
    """Convert errors to `RegistryError`. MLflow's own contain the whole URI, with its password."""
    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        place = database_at(uri) or uri.split("://")[-1].rpartition("@")[2].partition("?")[0]
        why = " ".join(without_secrets(str(error)).split("\n[SQL:")[0].split())[:600].rstrip(".")
        raise RegistryError(
            without_secrets(
                f"The MLflow store at {place} failed: {why}. "
                "Check it and MLFLOW_TRACKING_URI, then run this again."
            )
        ) from None


def _lock(root: Path) -> Any:
    (root / ".calibrant").mkdir(exist_ok=True)
    return FileLock(root / ".calibrant" / "registry.lock")


def _prepare(database: Path, artifacts: str) -> None:
    """Create the database atomically, or update its artifact paths if the project has moved."""
    if not database.exists():
        _create(database)
        return
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for (old,) in connection.execute(query, (f"file:%/{ARTIFACTS}",)).fetchall():
            for table, column in _LOCATIONS if old != artifacts else ():
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": old, "new": artifacts},
                )


def _create(database: Path) -> None:
    with replacing(database) as temporary:
        mlflow.MlflowClient(_sqlite_uri(temporary)).search_experiments()
