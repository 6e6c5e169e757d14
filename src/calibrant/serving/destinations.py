"""Where a service's logs go: files in the incoming folder, or a shared store's inbox."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import pyarrow as pa

from ..adapters.files.service_logs import (
    MAX_AGE,
    MOST_BYTES,
    MOST_ROWS,
    log_name,
    spare_folder,
    write_log,
)
from ..adapters.store import local
from ..adapters.store.database import REVISION
from ..adapters.store.opening import open_shared, shared_url
from ..adapters.store.store import Store
from ..core.errors import CalibrantError
from ..core.persistence import replacing

Result = TypeVar("Result")

_MOST_LABELS = 1000  # in one file, which each call rewrites
_PATIENCE = 10  # seconds for one transaction


class Destination(Protocol):
    """Each call raises `OSError` if it cannot be done now."""

    def append(self, version: int | None, kind: Hashable, table: Any) -> None:
        """Durably log a version's rows, or labels. Tables of one `kind` may be joined."""

    def check(self) -> None:
        """See that it is there, while there is nothing to append."""

    def read(self, action: Callable[[Store], Result]) -> Result | None:
        """Ask something of the project's store, if that is within reach."""


class _OpenLog(NamedTuple):
    """A file that may still grow, with its contents."""

    path: Path
    table: Any
    opened: float
    pid: int

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self.opened < MAX_AGE and self.pid == os.getpid()

    def has_room(self, more: Any, most_rows: int) -> bool:
        """A log that was moved or deleted is not recreated."""
        rows, size = self.table.num_rows + more.num_rows, self.table.nbytes + more.nbytes
        return self.is_fresh and rows <= most_rows and size <= MOST_BYTES and self.path.exists()


class LogFolder:
    """As a log grows, it is rewritten under a temporary name and then renamed.

    So a crash cannot corrupt it, and a day produces dozens of files in place of thousands.
    """

    def __init__(self, folder: Path, project: Path | None) -> None:
        self._folder, self._spare, self._project = folder, spare_folder(folder), project
        self._rows, self._labels = ((threading.Lock(), dict[Hashable, _OpenLog]()) for _ in "rl")
        folder.mkdir(parents=True, exist_ok=True)
        for place in (folder, self._spare):  # from services that were killed while they wrote
            for file in (*place.glob(".served-v*.tmp"), *place.glob(".labels-*.tmp")):
                with suppress(FileNotFoundError):
                    if time.time() - file.stat().st_mtime > MAX_AGE:
                        file.unlink()

    def __str__(self) -> str:
        return str(self._folder)

    def append(self, version: int | None, kind: Hashable, table: Any) -> None:
        lock, logs = self._labels if version is None else self._rows
        with lock:
            for stale in [key for key, log in logs.items() if not log.is_fresh]:
                del logs[stale]
            log = logs.get(kind)
            if log and log.has_room(table, _MOST_LABELS if version is None else MOST_ROWS):
                log = log._replace(table=pa.concat_tables([log.table, table]).combine_chunks())
            else:
                log = _OpenLog(
                    self._folder / log_name(version), table, time.monotonic(), os.getpid()
                )
            write_log(log.path, log.table, durable=True)
            logs[kind] = log
            if os.access(self._spare, os.W_OK):
                with replacing(self._spare / log.path.name) as copy:
                    shutil.copy2(log.path, copy)

    def check(self) -> None:
        pass

    def read(self, action: Callable[[Store], Result]) -> Result | None:
        database = self._project and local.database_in(self._project, _PATIENCE)
        return action(Store(database)) if database and database.revision() == REVISION else None


class SharedStore:
    """It connects when it is first used, so that a service can start while the store is down."""

    def __init__(self, project: str) -> None:
        self._project, self._url = project, shared_url()
        self._store: Store | None = None

    def __str__(self) -> str:
        return f"the shared store, for the project {self._project}"

    def append(self, version: int | None, kind: Hashable, table: Any) -> None:
        self.read(lambda store: store.inbox.append(version, kind, table))

    def check(self) -> None:
        self.read(lambda store: store.inbox.is_empty())

    def read(self, action: Callable[[Store], Result]) -> Result:
        try:
            store = self._store = self._store or open_shared(self._project, _PATIENCE, self._url)
            return action(store)
        except (CalibrantError, OSError) as error:
            self._store = None  # it may come back empty, or from a backup
            raise OSError(str(error)) from None
