"""Writing what was served, and its labels, where the monitor takes them in.

A log is rewritten whole as it grows, under a temporary name. So no kill can tear it, and a day
makes a few dozen files where one for each write would make thousands.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..adapters.files.rows import writing_rows
from ..adapters.files.service_logs import LateLabels, log_name, write_labels
from ..core.numerics import Array
from ..core.rows import Rows, concatenate

_LONGEST_OPEN = 3600  # seconds
_MOST_ROWS, _MOST_CELLS = 20_000, 500_000  # of one file, which bounds each rewriting
_MOST_WAITING_CELLS = 50_000_000
_CELLS_A_REQUEST = 500  # what its own arrays weigh, beside their contents


@dataclass
class _Open:
    """A file that may still grow, and what it holds."""

    path: Path
    held: Any
    opened: float
    process: int

    def takes(self, rows: int, cells: int = 0) -> bool:
        """Whether it may grow to this size. One that was taken away is not brought back."""
        is_fresh = time.monotonic() - self.opened < _LONGEST_OPEN and self.process == os.getpid()
        return is_fresh and rows <= _MOST_ROWS and cells <= _MOST_CELLS and self.path.exists()


class RowLog:
    """Holds rows until `flush`. Those of one version and one set of columns share a file."""

    def __init__(self, folder: Path) -> None:
        self.written = self.dropped = 0
        self._is_closed = False
        self._folder, self._open = folder, dict[Hashable, _Open]()
        self._waiting: list[tuple[Hashable, Rows]] = []
        self._cells, self._adding, self._writing = 0, threading.Lock(), threading.Lock()

    @property
    def waiting(self) -> int:
        """How many rows a crash would lose now."""
        with self._adding:
            return sum(len(rows) for _, rows in self._waiting)

    def add(self, rows: Rows, fit: Hashable) -> bool:
        """Queue the rows that one `fit` answered. False if too many wait for a disk that fails."""
        with self._adding:
            if self._cells > _MOST_WAITING_CELLS:
                self.dropped += len(rows)
                return False
            self._waiting.append(((fit, rows.layout), rows))
            self._cells += _cells(rows) + _CELLS_A_REQUEST
        if self._is_closed:  # a call that was under way, and that no later flush will cover
            self.flush()
        return True

    def close(self) -> None:
        """Write all that waits, and from now on each row at once."""
        self._is_closed = True
        self.flush()

    def flush(self) -> None:
        """Write all that waits. What cannot be written goes on waiting."""
        with self._writing:
            with self._adding:
                taken = list(self._waiting)
            kinds = defaultdict(list)
            for kind, rows in taken:
                kinds[kind].append(rows)
            for kind, parts in kinds.items():
                self._append(kind, concatenate(parts))
                done = set(map(id, parts))
                with self._adding:
                    self._waiting = [one for one in self._waiting if id(one[1]) not in done]
                    self._cells -= sum(_cells(rows) + _CELLS_A_REQUEST for rows in parts)
                    self.written += sum(map(len, parts))
            self._open = {kind: file for kind, file in self._open.items() if file.takes(0)}

    def _append(self, kind: Hashable, rows: Rows) -> None:
        file = self._open.get(kind)
        if file and file.takes(len(file.held) + len(rows), _cells(file.held) + _cells(rows)):
            file = replace(file, held=concatenate([file.held, rows]))
        else:
            name = log_name(int(np.asarray(rows.versions)[0]))
            file = _Open(self._folder / name, rows, time.monotonic(), os.getpid())
        with writing_rows(file.path, durable=True) as writer:
            writer.add(file.held)
        self._open[kind] = file


class LabelLog:
    """Writes labels at once, since they are dearer than rows and come more seldom."""

    def __init__(self, folder: Path) -> None:
        self.written = 0
        self._folder, self._open, self._writing = folder, dict[Hashable, _Open](), threading.Lock()

    def add(self, ids: Array, labels: Array, classes: tuple[str, ...]) -> None:
        """Return once they are on the disk."""
        with self._writing:
            late = LateLabels(ids, labels, np.full(len(ids), time.time()))
            file = self._open.get(classes)
            if file and file.takes(len(file.held.ids) + len(ids)):
                pairs: Iterable[Any] = zip(file.held, late, strict=True)
                file = replace(file, held=LateLabels(*map(np.concatenate, pairs)))
            else:
                file = _Open(self._folder / log_name(None), late, time.monotonic(), os.getpid())
            write_labels(file.path, file.held, classes)
            self._open, self.written = {classes: file}, self.written + len(ids)


def sweep(folder: Path) -> None:
    """Delete the temporary files of services that were killed while they wrote."""
    for file in (*folder.glob(".served-v*.tmp"), *folder.glob(".labels-*.tmp")):
        with suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime > _LONGEST_OPEN:
                file.unlink()


def _cells(rows: Rows) -> int:
    return int(rows.logits.size + (0 if rows.features is None else rows.features.size))
