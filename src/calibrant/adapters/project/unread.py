"""What services have logged that no flow has taken in yet, wherever it is."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from ..files.service_logs import is_log, logged_version
from ..store.store import Store
from .incoming import IncomingFolder


class UnreadLog(NamedTuple):
    """A file, or an entry of the inbox."""

    version: int | None
    """As it was logged, or None for labels."""
    table: Any
    received: float | None = None
    """When the inbox got it. A file's labels have their own times."""


def unread_logs(store: Store | None, incoming: Path | None) -> Iterator[UnreadLog]:
    """The files, the oldest first, and then the inbox."""
    seen = store.revisions() if store else {}
    for file in IncomingFolder(incoming).files() if incoming else ():
        if is_log(file.path) and seen.get(file.source) != file.revision:
            with suppress(FileNotFoundError), pq.ParquetFile(file.path) as log:
                yield UnreadLog(logged_version(file.path), log.read())
    for entry, table in store.inbox.read(store.inbox.entries()) if store else ():
        yield UnreadLog(entry.version, table, entry.received)
