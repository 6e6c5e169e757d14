"""Moving a project's own store and registry to shared servers."""

import uuid
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import ConfigError, counted
from ...engine.config.params import Params
from ..registry.connection import (
    DATABASE,
    TRACKING_URI,
    Location,
    connect_read_only,
    is_external,
    open_mlflow,
    project_root,
)
from ..registry.copying import copy_registry
from ..registry.database_file import database_at, sqlite_uri
from ..registry.registry import Registry
from ..store import local
from ..store.copying import copy_store
from ..store.opening import is_shared, open_shared, project_store, shared_database, store_url
from ..store.store import Store
from ..system.privacy import STORE_URL
from .runs import exclusively
from .sharing import locked_registry, pair
from .watching import Watch, has_champion

BACKUP = Path(".calibrant/monitor-before-migration")


def migrate(params: Params, source: str | None = None) -> Iterator[str]:
    """Move from the store at a URL, or else this folder's, and yield a line for each step.

    After a kill, a rerun finishes the rest.
    """
    if not is_shared():
        raise ConfigError(f"Set {STORE_URL} to the store that this project is to move to.")
    with exclusively():
        yield from _move_registry(name := params.registry.name)
        if source:
            yield _copy_store(Store(shared_database(name, url=store_url(source, "--from"))), params)
        elif local.has_store() and local.database_in(Path.cwd()).name != shared_database(name).name:
            yield _copy_store(local.open_store(), params)
            taken = BACKUP.with_name(f"{BACKUP.name}-{uuid.uuid4().hex[:8]}")
            backup = local.FOLDER.rename(taken if BACKUP.exists() else BACKUP)
            yield f"The old store is in {backup}, which you may delete."
        else:
            yield "This folder has no store of its own to move."
        if has_champion(params):
            Watch(params).take_in()
    if not is_external():
        yield f"The registry is still {DATABASE}. To move it, rerun this with {TRACKING_URI} set."
    yield f"Give every service and flow the same {STORE_URL}, and restart them."


def start_afresh(params: Params) -> Iterator[str]:
    """Accept the store as it is for this registry. Other stores are refused from now on."""
    if is_shared() and not is_external():
        raise ConfigError(
            f"Set {TRACKING_URI} to the registry that the shared store is to go with."
        )
    with exclusively(), locked_registry(params) as registry:
        store = project_store(params.registry.name)
        if registry.versions():
            pair(registry, store)
        elif count := store.forget_checks():
            yield f"Deleted {counted(count, 'stored check')} of versions that this registry lacks."
    rows = sum(counts.rows for counts in store.counts().values())
    yield f"{params.registry.name} now goes on from this store, which has {rows:,} rows."


def _move_registry(name: str) -> Iterator[str]:
    own = project_root() / DATABASE
    if not (is_external() and own.exists()) or database_at(Location.here().tracking) == own:
        return
    with open_mlflow(reading=True, location=(here := Location(*[sqlite_uri(own)] * 2))) as source:
        if not Registry(source, name).versions():
            return
    with connect_read_only(here) as source, open_mlflow() as target:
        count = copy_registry(source, target, name)
    done = (
        f"Copied {counted(count, 'version')}, with the history."
        if count
        else f"The shared MLflow has {name}."
    )
    yield f"{done} {DATABASE} is no longer used."


def _copy_store(source: Store, params: Params) -> str:
    with locked_registry(params) as registry:
        copy_store(source, target := open_shared(params.registry.name))
        is_its_own = registry.store() in (None, target.identity().identity)
        if is_its_own and target.last_batch() and registry.versions():
            pair(registry, target)
    counts = target.counts().values()
    rows, labelled = sum(one.rows for one in counts), sum(one.labelled for one in counts)
    return (
        f"{target.database.name} now has {rows:,} rows, {labelled:,} of them labelled, with their "
        "checks and alerts."
    )
