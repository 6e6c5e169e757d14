"""Moving a project's own store and registry to shared servers."""

import uuid
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import ConfigError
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
from ..store.opening import is_shared, open_shared, project_store
from ..system.privacy import STORE_URL
from .runs import exclusively
from .sharing import locked_registry
from .watching import Watch, has_champion

BACKUP = Path(".calibrant/monitor-before-migration")


def migrate(params: Params) -> Iterator[str]:
    """Yield a line for each step. After a kill, a rerun finishes the rest."""
    if not is_shared():
        raise ConfigError(f"Set {STORE_URL} to the store that this project is to move to.")
    with exclusively():
        yield from _move_registry(params.registry.name)
        yield from _move_store(params.registry.name)
        if has_champion(params):
            Watch(params).take_in()
    if not is_external():
        yield f"The registry is still {DATABASE}. To move it, rerun this with {TRACKING_URI} set."
    yield f"Give every service and flow the same {STORE_URL}, and restart them."


def start_afresh(params: Params) -> str:
    """Accept the store as it is for this registry. Other stores are refused from now on."""
    with exclusively(), locked_registry(params) as registry:
        store = project_store(params.registry.name)
        if registry.versions():
            registry.set_store(store.identity().identity)
        else:  # the checks would name other versions than those to come
            store.forget_checks()
    rows = sum(counts.rows for counts in store.counts().values())
    return f"{params.registry.name} now goes on from this store, which has {rows:,} rows."


def _move_registry(name: str) -> Iterator[str]:
    own, shared = project_root() / DATABASE, Location.here()
    if not (is_external() and own.exists()) or database_at(shared.tracking) == own:
        return
    with open_mlflow() as target:
        is_there = Registry(target, name).aliases()
    if is_there:
        yield f"The shared MLflow already has {name}, so {DATABASE} is not copied."
        return
    with open_mlflow(reading=True, location=(here := Location(*[sqlite_uri(own)] * 2))) as source:
        has_versions = Registry(source, name).versions()
    if has_versions:
        with connect_read_only(here) as source, open_mlflow() as target:
            count = len(list(copy_registry(source, target, name)))
        yield f"Copied {count:,} version(s) and their history. {DATABASE} is no longer used."


def _move_store(name: str) -> Iterator[str]:
    if not local.has_store():
        yield "This folder has no store of its own to move."
        return
    source, target = local.open_store(), open_shared(name)
    if source.database.name == target.database.name:
        return
    is_copied = source.identity().identity == target.identity().identity
    if not target.last_batch():
        copy_store(source, target)
    elif source.last_batch() > target.last_batch() * is_copied:
        raise ConfigError(
            f"The shared store already has other rows of {name}, and two histories cannot be "
            f"merged. Change registry.name, or delete {local.FOLDER} if it is out of date."
        )
    backup = (
        BACKUP.with_name(f"{BACKUP.name}-{uuid.uuid4().hex[:8]}") if BACKUP.exists() else BACKUP
    )
    local.FOLDER.rename(backup)
    counts = target.counts().values()
    rows, labelled = sum(one.rows for one in counts), sum(one.labelled for one in counts)
    yield (
        f"{target.database.name} now has {rows:,} rows, {labelled:,} of them labelled, with their "
        f"checks and alerts. The old store is in {backup}, which you may delete."
    )
