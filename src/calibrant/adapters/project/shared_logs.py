"""Joining the entries of a shared store's inbox into logs, which the intake reads as files."""

from bisect import bisect
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from ...core.durations import as_date
from ...core.persistence import digest
from ..files.rows import to_arrow
from ..files.service_logs import MOST_BYTES, MOST_ROWS, log_name, write_log
from ..store.inbox import Entry, Inbox
from ..store.uploads import Upload


@dataclass
class SharedLog:
    """Entries of one kind, in their order of arrival."""

    entries: list[Entry] = field(default_factory=list)
    rows: int = 0
    size: int = 0

    def __str__(self) -> str:
        first = self.entries[0]
        what = (
            "labels" if self.is_labels else f"version {first.version}" if first.version else "rows"
        )
        return f"the services' log of {what} from {as_date(first.received)}"

    @property
    def is_labels(self) -> bool:
        """Otherwise it holds rows."""
        return self.entries[0].version is None

    def halves(self) -> list["SharedLog"]:
        """The earlier entries, and the later."""
        middle = len(self.entries) // 2
        return [SharedLog(self.entries[:middle]), SharedLog(self.entries[middle:])]

    @contextmanager
    def as_file(self, inbox: Inbox) -> Iterator[tuple[Path, Upload]]:
        """A temporary file of it, in which labels have the store's own times."""
        table = pa.concat_tables(table for _, table in inbox.read(self.entries)).combine_chunks()
        if self.is_labels:
            times = np.repeat([e.received for e in self.entries], [e.rows for e in self.entries])
            table = table.set_column(table.column_names.index("time"), "time", to_arrow(times))
        first, last = self.entries[0], self.entries[-1]
        with TemporaryDirectory() as scratch:
            name = log_name(first.version, first.received, first.number)
            write_log(path := Path(scratch, name), table)
            # Labels that were rejected before may since have been corrected.
            upload = Upload(name, "1", digest(path), last.received, is_latest=not first.problem)
            yield path, upload


def shared_logs(entries: Sequence[Entry], breaks: Sequence[float]) -> list[tuple[float, SharedLog]]:
    """The logs, each with a time by which to order it among files that were written at `breaks`.

    Labels keep their order: a log of them spans no file, and no label of another kind.
    """
    growing, clock = dict[Hashable, tuple[Hashable, SharedLog]](), -np.inf
    logs = list[tuple[float, SharedLog]]()
    for entry in entries:
        clock, kind = max(clock, entry.received), (entry.kind, entry.problem is None)
        slot = None if entry.version is None else kind
        wanted = (kind, bisect(breaks, clock)) if slot is None else kind
        having, log = growing.get(slot, (None, SharedLog()))
        is_full = log.rows + entry.rows > MOST_ROWS or log.size + entry.size > MOST_BYTES
        if having != wanted or is_full:
            growing[slot] = wanted, (log := SharedLog())
            logs.append((clock, log))
        log.entries.append(entry)
        log.rows, log.size = log.rows + entry.rows, log.size + entry.size
    return logs
