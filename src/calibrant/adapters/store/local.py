"""A project's own store, which is a SQLite file that needs no server or setting."""

from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from sqlalchemy import URL

from ...core.errors import InputError, warn
from ...core.persistence import StoredFormat, read_json, replacing, write_bytes
from . import legacy
from .database import Database, damaged
from .store import Store

FOLDER, BACKUP = Path(".calibrant/monitor"), Path(".calibrant/monitor-before-upgrade")
_DATABASE, _STATE, _JOURNAL = "store.db", "state.json", "journal.json"
_FORMAT = StoredFormat([dict, dict, dict])
"""`legacy.py` reads versions 1 to 3. From version 4, Alembic versions the tables."""
_MARK = f'{{"format_version": {_FORMAT.version}, "batches": [], "files": {{}}, "checks": []}}'
"""All of `state.json`. With these keys, every earlier Calibrant asks to be upgraded."""


def open_store(project: Path = Path()) -> Store:
    """The store of the project in a folder, which is made or migrated if need be."""
    for note in migrate_store(project := project.absolute()):
        warn(note)
    return Store(database_in(project))


def database_in(project: Path, patience: float | None = None) -> Database:
    """Where that store is, or would be."""
    return Database(_url(project / FOLDER / _DATABASE), patience=patience)


def has_store() -> bool:
    """Whether the working folder's project has any state to open."""
    return FOLDER.exists() or FOLDER.with_name(_JOURNAL).exists()


def pending_migration() -> list[str]:
    """What `migrate_store` would do, in words."""
    if (state := _read_state(FOLDER / _STATE)) is None or _is_current(state):
        return []
    return [f"Would move the monitor's state to {FOLDER / _DATABASE}, for this and later releases."]


def migrate_store(project: Path = Path()) -> list[str]:
    """Make the store, with any state that an earlier release left. Returns what to say of that.

    Writing `state.json` completes it, so after a kill it begins again.
    """
    if _is_current(_read_state((folder := project / FOLDER) / _STATE)):
        return []
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(lock := folder / "upgrade.lock"):
        state, journal = _read_state(folder / _STATE), folder.with_name(_JOURNAL)
        if _is_current(state):  # another process has just done it
            return []
        old_files = set(folder.iterdir()) - {lock, folder / _STATE, folder / _DATABASE}
        notes = (
            [] if not state and (folder / _DATABASE).exists() else _create(folder, state, journal)
        )
        if state:
            write_bytes(project / BACKUP / _STATE, (folder / _STATE).read_bytes())
        write_bytes(folder / _STATE, _MARK.encode(), durable=True)
        for path in filter(Path.exists, [*old_files, journal]):
            (project / BACKUP).mkdir(exist_ok=True)
            path.replace(project / BACKUP / path.name)
    moved = (
        f"The monitor's state is now in {FOLDER / _DATABASE}. Restart any schedule or service that "
        f"an earlier Calibrant runs. The old files are in {BACKUP}, which you may delete."
    )
    return [moved, *notes] if state else []


def _create(folder: Path, state: Any, journal: Path) -> list[str]:
    if state and state["format_version"] < 3:
        old = legacy.read_json_state(folder, state)
    elif (folder / "ledger.db").exists() or state:
        old = legacy.read_sqlite_state(folder)
    else:
        old = legacy.OldState()
    with (
        replacing(folder / _DATABASE, durable=True) as temporary,
        Database(_url(temporary)).upgraded(create=True).writing() as connection,
    ):
        (importer := legacy.Importer(connection, folder, old, cache(_registered_classes))).run()
        if journal.exists():
            legacy.import_journal(connection, journal)
        return [importer.summary(), *importer.notes]


def _is_current(state: Any) -> bool:
    return bool(state and state["format_version"] == _FORMAT.version)


def _read_state(path: Path) -> Any:
    if not path.exists():
        return None
    try:
        state = read_json(path)
    except InputError:
        raise damaged(path, "it is not valid JSON") from None
    if not isinstance(state, dict) or not state.keys() >= {
        "format_version",
        "batches",
        "files",
        "checks",
    }:
        raise damaged(path, "it lacks a part")
    _FORMAT.check(state["format_version"], path)
    return state


def _registered_classes(model: str) -> tuple[str, ...]:
    """Those of the last version of a base model to serve. Few states need MLflow for this."""
    from ..files.params import project_params
    from ..registry.connection import registry_exists
    from ..registry.registry import open_registry

    if not registry_exists():
        return ()
    with open_registry(project_params()) as registry:
        served = [one for one in registry.versions() if one.model == model and one.served]
        return registry.bundle(served[-1]).classes if served else ()


def _url(database: Path) -> URL:
    return URL.create("sqlite", database=str(database))
