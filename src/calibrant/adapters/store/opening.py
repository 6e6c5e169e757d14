"""Finding a project's store: the shared one at `CALIBRANT_STORE_URL`, or else its own file."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from sqlalchemy import URL, inspect, make_url, select
from sqlalchemy.exc import ArgumentError

from ...core.errors import CalibrantError, ConfigError, warn
from ..files.params import project_name
from ..system.packages import require
from ..system.privacy import STORE_URL
from . import local
from .database import SCHEMA_PREFIX, Database, slug
from .store import Store
from .tables import state

Result = TypeVar("Result")


def is_shared() -> bool:
    """Whether the environment names a store."""
    return bool(os.environ.get(STORE_URL, "").strip())


def shared_url() -> URL:
    """That store's URL."""
    return store_url(os.environ[STORE_URL], STORE_URL)


def store_url(text: str, setting: str) -> URL:
    """Parse a store's URL. PostgreSQL is reached through psycopg, whatever driver it names."""
    expected = f"{setting} must be like postgresql://USER:PASSWORD@HOST/DB or sqlite:////FILE"
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise ConfigError(f"{expected}.") from None
    if url.get_backend_name() in ("postgresql", "postgres"):
        if "@" in (url.host or ""):
            raise ConfigError(f"{setting} has an @ in its password. Write that as %40.")
        require("postgres", "psycopg")
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise ConfigError(f"{expected}.")
    return url.set(drivername="sqlite", database=str(Path(str(url.database)).absolute()))


def shared_database(
    project: str, patience: float | None = None, url: URL | None = None
) -> Database:
    """Where a project's tables are, or would be. After a SQLite file's first, each has its own."""
    database = Database(url or shared_url(), project, patience)
    if database.is_sqlite and _owner(database) not in (None, project):
        path = Path(database.name)
        beside = path.with_name(f"{path.stem}.{SCHEMA_PREFIX}{slug(project)}{path.suffix}")
        return replace(database, url=database.url.set(database=str(beside)))
    return database


def open_shared(project: str, patience: float | None = None, url: URL | None = None) -> Store:
    """A project's part of the shared store, which is made if need be."""
    store = Store(shared_database(project, patience, url), create=True)
    if store.identity().project is None:  # a project's own file, which is now shared
        store.set_identity(project=project)
    # Another project may have claimed the file first.
    return store if store.identity().project == project else open_shared(project, patience, url)


def project_store(project: str | None = None, patience: float | None = None) -> Store:
    """The store of a project, which by default is the one in the working folder."""
    return open_shared(project or project_name(), patience) if is_shared() else local.open_store()


def has_store(project: str) -> bool:
    """Whether the project has any state to open."""
    return shared_database(project).revision() is not None if is_shared() else local.has_store()


def try_store(action: Callable[[Store], Result], project: str | None = None) -> Result | None:
    """Use the store for what must go on without it, such as an alert about the store itself."""
    try:
        return action(project_store(project))
    except (CalibrantError, OSError) as error:
        warn(f"Runs and alerts are not being recorded: {error}")
        return None


def shared_projects() -> list[str]:
    """The names of the projects in the shared store."""
    if (first := Database(shared_url())).is_sqlite:
        path = Path(first.name)
        files = [path, *path.parent.glob(f"{path.stem}.{SCHEMA_PREFIX}*{path.suffix}")]
        names = [_owner(Database(first.url.set(database=str(file)))) for file in files]
    else:
        with first.reading() as connection:
            tables = inspect(connection)
            names = [
                connection.scalar(
                    select(state.c.project),
                    execution_options={"schema_translate_map": {None: schema}},
                )
                for schema in tables.get_schema_names()
                if schema.startswith(SCHEMA_PREFIX) and tables.has_table(state.name, schema)
            ]
    return sorted(filter(None, names))


def _owner(file: Database) -> str | None:
    return Store(replace(file, project=None)).identity().project if file.revision() else None
