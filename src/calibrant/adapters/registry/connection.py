"""Connecting to the registry: the project's own SQLite file, or `MLFLOW_TRACKING_URI`."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import mlflow
from filelock import FileLock
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from ...core.errors import RegistryError
from ..system.privacy import without_secrets
from .database_file import ARTIFACTS, database_at, prepare, sqlite_uri, with_current_schema

DATABASE = "mlflow.db"
TRACKING_URI, REGISTRY_URI = "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"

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


class Location(NamedTuple):
    """Where the runs are, and where the registered models are, which is usually the same."""

    tracking: str
    registry: str

    @classmethod
    def here(cls) -> Self:
        """As MLflow's own variables say, or else the project's SQLite file."""
        tracking = os.environ.get(TRACKING_URI) or sqlite_uri(project_root() / DATABASE)
        registry = os.environ.get(REGISTRY_URI) or tracking
        if registry.startswith(("databricks", "uc:")):
            raise RegistryError(
                "Databricks and Unity Catalog are not supported as the registry, since Calibrant "
                f"needs both aliases and versions' tags. Set {REGISTRY_URI} to an MLflow server."
            )
        return cls(tracking, registry)

    def client(self, may_migrate: bool) -> mlflow.MlflowClient:
        """See `with_current_schema`."""
        usable = {uri: with_current_schema(uri, may_migrate) for uri in dict.fromkeys(self)}
        return mlflow.MlflowClient(usable[self.tracking], usable[self.registry])


def is_external() -> bool:
    """Whether the environment says where the registry is."""
    return bool(os.environ.get(TRACKING_URI) or os.environ.get(REGISTRY_URI))


def registry_exists() -> bool:
    """Whether there is a registry to read. It creates none."""
    return is_external() or (project_root() / DATABASE).exists()


@contextmanager
def open_mlflow(reading: bool = False, location: Location | None = None) -> Iterator[Mlflow]:
    """Connect to the registry, holding the project's lock on it.

    MLflow cannot compare and set an alias, nor create one database from several processes.
    `reading` an external registry takes no lock, so that a service needs no writable folder.
    """
    root, location, is_shared = project_root(), location or Location.here(), is_external()
    is_own, named = database_at(location.tracking) == root / DATABASE, os.environ.get(TRACKING_URI)
    with nullcontext() if reading and not is_own else _lock(root), registry_errors(*location):
        try:
            artifacts = (root / ARTIFACTS).as_uri() if is_own else None
            if artifacts:
                prepare(root / DATABASE, artifacts)
            client = location.client(may_migrate=not reading)
            mlflow.set_tracking_uri(client.tracking_uri)
            yield Mlflow(client, artifacts, is_shared)
        finally:
            mlflow.set_tracking_uri(named)  # or the caller's own MLflow runs would come here too
            if named is None:
                os.environ.pop(TRACKING_URI, None)


@contextmanager
def connect_read_only(location: Location) -> Iterator[Mlflow]:
    """Connect for reading, from any thread. It takes no lock, and creates or sets nothing."""
    if database := _missing_file(location.registry):
        raise RegistryError(f"The MLflow store at {database} is missing or empty.")
    if _missing_file(location.tracking):
        location = location._replace(tracking=location.registry)
    with registry_errors(*location):
        yield Mlflow(location.client(may_migrate=False), None)


def _missing_file(uri: str) -> Path | None:
    database = database_at(uri)
    return None if database and database.exists() and database.stat().st_size else database


@contextmanager
def registry_errors(*uris: str) -> Iterator[None]:
    """Convert errors to `RegistryError`. MLflow's own contain the whole URI, with its password."""
    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        place = " or ".join(
            str(database_at(uri) or uri.split("://")[-1].rpartition("@")[2].partition("?")[0])
            for uri in dict.fromkeys(uris)
        )
        why = " ".join(without_secrets(str(error)).split("\n[SQL:")[0].split())[:600].rstrip(".")
        raise RegistryError(
            without_secrets(
                f"The MLflow store at {place} failed: {why}. "
                f"Check it and {TRACKING_URI}, then run this again."
            )
        ) from None


def _lock(root: Path) -> Any:
    (root / ".calibrant").mkdir(exist_ok=True)
    return FileLock(root / ".calibrant" / "registry.lock")
