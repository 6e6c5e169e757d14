"""A registry that is a SQLite file: creating it, following a move, and MLflow's own migrations."""

import sqlite3
from contextlib import closing
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
from sqlalchemy import URL, create_engine, make_url

from ...core.errors import warn
from ...core.persistence import replacing

ARTIFACTS = "mlruns"

_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def sqlite_uri(database: Path) -> str:
    """Escape the path, since SQLAlchemy decodes it, and reads a `?` as the start of options."""
    return URL.create("sqlite", database=str(database)).render_as_string()


def database_at(uri: str) -> Path | None:
    """The file that a SQLite URI names, or None for any other URI."""
    return Path(make_url(uri).database or "") if uri.startswith("sqlite:") else None


def prepare(database: Path, artifacts: str) -> None:
    """Create the database atomically, or update its artifact paths if the project has moved."""
    if not database.exists():
        with replacing(database) as temporary:
            mlflow.MlflowClient(sqlite_uri(temporary)).search_experiments()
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


def with_current_schema(uri: str, may_migrate: bool) -> str:
    """A URI that this MLflow can open without changing it behind the user's back.

    MLflow migrates an older file even to read it, and the older MLflow then refuses it. So a reader
    is given a migrated copy, and a writer keeps a copy of the original.
    """
    if not (database := database_at(uri)) or not (old := _older_revision(database)):
        return uri
    if not may_migrate:
        return sqlite_uri(Path(_migrated_copy(database, database.stat().st_mtime_ns).name, "copy"))
    _copy(database, backup := database.with_name(f"{database.name}.before-{mlflow.__version__}"))
    _migrate(database)
    warn(
        f"{database.name} has been migrated from revision {old} for MLflow {mlflow.__version__}, "
        f"so an older MLflow cannot open it. The original is now {backup}."
    )
    return uri


def _older_revision(database: Path) -> str | None:
    if not database.is_file():
        return None
    with closing(sqlite3.connect(database, timeout=30)) as connection:
        if not connection.execute("PRAGMA table_info(alembic_version)").fetchall():
            return None
        found = connection.execute("SELECT version_num FROM alembic_version").fetchall()
    return next((revision for (revision,) in found if revision in _revisions()[1:]), None)


@cache
def _revisions() -> list[str]:
    """Those that this MLflow knows, the newest first."""
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(Path(mlflow.__file__).with_name("store") / "db_migrations")
    return [script.revision for script in scripts.walk_revisions()]


@lru_cache(maxsize=2)
def _migrated_copy(database: Path, written: int) -> TemporaryDirectory[str]:
    folder = TemporaryDirectory()
    _copy(database, copy := Path(folder.name, "copy"))
    _migrate(copy)
    return folder


def _copy(database: Path, destination: Path) -> None:
    with (
        replacing(destination) as temporary,
        closing(sqlite3.connect(database, timeout=30)) as source,
        closing(sqlite3.connect(temporary)) as target,
    ):
        source.backup(target)


def _migrate(database: Path) -> None:
    """What `mlflow db upgrade` does."""
    from mlflow.store.db.utils import _upgrade_db

    _upgrade_db(engine := create_engine(sqlite_uri(database)))
    engine.dispose()
