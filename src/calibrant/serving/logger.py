"""Logging predictions and labels to the incoming folder, where the monitor reads them.

As a log grows, it is rewritten under a temporary name and then renamed. So a crash cannot corrupt
it, and a day produces a few dozen files, where one file per write would produce thousands.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..adapters.files.rows import writing_rows
from ..adapters.files.service_logs import LateLabels, log_name, write_labels
from ..core.numerics import Array
from ..core.rows import Rows, concatenate

_MAX_AGE = 3600  # seconds
_MOST_ROWS, _MOST_CELLS = 20_000, 500_000  # per file, which bounds the cost of a rewrite
_MOST_WAITING_CELLS = 50_000_000
_CELLS_PER_REQUEST = 500  # the memory overhead of a request's arrays, in cells


@dataclass
class _OpenLog:
    """A log that may still grow, with its contents."""

    path: Path
    data: Any
    opened: float
    pid: int

    def has_room(self, rows: int, cells: int = 0) -> bool:
        """Whether it may grow to this size. A log that was moved or deleted is not recreated."""
        is_fresh = time.monotonic() - self.opened < _MAX_AGE and self.pid == os.getpid()
        return is_fresh and rows <= _MOST_ROWS and cells <= _MOST_CELLS and self.path.exists()


class RowLog:
    """Buffers rows until `flush`. Rows with the same version and columns share a file."""

    def __init__(self, folder: Path) -> None:
        self.written = self.dropped = 0
        self._is_closed = False
        self._folder, self._open = folder, dict[Hashable, _OpenLog]()
        self._waiting: list[tuple[Hashable, Rows]] = []
        self._cells, self._buffer_lock, self._write_lock = 0, threading.Lock(), threading.Lock()

    @property
    def waiting(self) -> int:
        """How many rows a crash would lose now."""
        with self._buffer_lock:
            return sum(len(rows) for _, rows in self._waiting)

    def add(self, rows: Rows, source: Hashable) -> bool:
        """Queue the rows that one version answered. Returns False if the buffer is full."""
        with self._buffer_lock:
            if self._cells > _MOST_WAITING_CELLS:
                self.dropped += len(rows)
                return False
            self._waiting.append(((source, rows.layout), rows))
            self._cells += _cells(rows) + _CELLS_PER_REQUEST
        if self._is_closed:  # a request that was in progress, which no later flush will cover
            self.flush()
        return True

    def close(self) -> None:
        """Flush, and write any later rows immediately."""
        self._is_closed = True
        self.flush()

    def flush(self) -> None:
        """Write the buffered rows. Any that cannot be written stay in the buffer."""
        with self._write_lock:
            with self._buffer_lock:
                taken = list(self._waiting)
            kinds = defaultdict(list)
            for kind, rows in taken:
                kinds[kind].append(rows)
            for kind, parts in kinds.items():
                self._append(kind, concatenate(parts))
                done = set(map(id, parts))
                with self._buffer_lock:
                    self._waiting = [one for one in self._waiting if id(one[1]) not in done]
                    self._cells -= sum(_cells(rows) + _CELLS_PER_REQUEST for rows in parts)
                    self.written += sum(map(len, parts))
            self._open = {kind: file for kind, file in self._open.items() if file.has_room(0)}

    def _append(self, kind: Hashable, rows: Rows) -> None:
        file = self._open.get(kind)
        if file and file.has_room(len(file.data) + len(rows), _cells(file.data) + _cells(rows)):
            file = replace(file, data=concatenate([file.data, rows]))
        else:
            name = log_name(int(np.asarray(rows.versions)[0]))
            file = _OpenLog(self._folder / name, rows, time.monotonic(), os.getpid())
        with writing_rows(file.path, durable=True) as writer:
            writer.add(file.data)
        self._open[kind] = file


class LabelLog:
    """Writes labels immediately, since they are more valuable than rows and arrive less often."""

    def __init__(self, folder: Path) -> None:
        self.written = 0
        self._folder, self._open = folder, dict[Hashable, _OpenLog]()
        self._write_lock = threading.Lock()

    def add(self, ids: Array, labels: Array, classes: tuple[str, ...], model: str | None) -> None:
        """Log some labels, and return only once they are on disk."""
        with self._write_lock:
            late = LateLabels(ids, labels, classes, np.full(len(ids), time.time()))
            file = self._open.get(kind := (classes, model))
            if file and file.has_room(len(file.data.ids) + len(ids)):
                columns: dict[str, Any] = {
                    name: np.concatenate([getattr(one, name) for one in (file.data, late)])
                    for name in ("ids", "labels", "times")
                }
                file = replace(file, data=late._replace(**columns))
            else:
                file = _OpenLog(self._folder / log_name(None), late, time.monotonic(), os.getpid())
            write_labels(file.path, file.data, model)
            self._open = {key: old for key, old in self._open.items() if old.has_room(0)}
            self._open[kind], self.written = file, self.written + len(ids)


def delete_stale_temporaries(folder: Path) -> None:
    """Delete the temporary files of services that were killed while they wrote."""
    for file in (*folder.glob(".served-v*.tmp"), *folder.glob(".labels-*.tmp")):
        with suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime > _MAX_AGE:
                file.unlink()


def _cells(rows: Rows) -> int:
    return int(rows.logits.size + (0 if rows.features is None else rows.features.size))
