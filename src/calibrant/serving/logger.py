"""Logging each row with its answer. Rows wait in memory, within a cap, until they are written."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..adapters.files.answers import log_table
from ..adapters.files.service_logs import MOST_BYTES, MOST_ROWS
from ..core.numerics import Array
from ..core.rows import Rows, concatenate
from .destinations import Destination

_MOST_WAITING_BYTES = 200_000_000
_BYTES_PER_ARRAY = 300  # NumPy's and Python's own, which outweigh a single row's


class LogKind(NamedTuple):
    """What the rows of one log have in common."""

    version: int
    bundle: str
    layout: Hashable


class _Answered(NamedTuple):
    kind: LogKind
    rows: Rows
    decided: dict[str, Array]
    at: float
    size: int


class RowLog:
    """Buffers rows until `flush`."""

    def __init__(self, destination: Destination) -> None:
        self.written = self.dropped = self.waiting = 0
        """Counts of rows. A crash would lose those that are waiting."""
        self._destination, self._is_closed = destination, False
        self._buffer, self._size = list[_Answered](), 0
        self._buffer_lock, self._write_lock = threading.Lock(), threading.Lock()

    def add(self, kind: LogKind, rows: Rows, decided: dict[str, Array]) -> bool:
        """Queue some rows with their answers. Returns False if the buffer is full."""
        columns = [*vars(rows).values(), *rows.segments.values(), *decided.values()]
        size = sum(one.nbytes + _BYTES_PER_ARRAY for one in columns if isinstance(one, np.ndarray))
        with self._buffer_lock:
            if self._buffer and self._size + size > _MOST_WAITING_BYTES:
                self.dropped += len(rows)
                return False
            decided = {name: values.copy() for name, values in decided.items()}  # the caller's too
            self._buffer.append(_Answered(kind, rows, decided, time.time(), size))
            self._size, self.waiting = self._size + size, self.waiting + len(rows)
        if self._is_closed:  # a request that was in progress, which no later flush will cover
            self.flush()
        return True

    def close(self) -> None:
        """Flush, and write any later rows immediately."""
        self._is_closed = True
        if self.waiting:
            self.flush()

    def flush(self) -> None:
        """Write the buffered rows, a little at a time. Any that cannot be written stay."""
        with self._write_lock:
            if not self._buffer:
                self._destination.check()
            for parts in _in_logs(self._buffer.copy()):
                self._write(parts)
                done, rows = set(map(id, parts)), sum(len(one.rows) for one in parts)
                with self._buffer_lock:
                    self._buffer = [one for one in self._buffer if id(one) not in done]
                    self._size -= sum(one.size for one in parts)
                    self.written, self.waiting = self.written + rows, self.waiting - rows

    def _write(self, parts: list[_Answered]) -> None:
        kind, rows = parts[0].kind, concatenate(one.rows for one in parts)
        times = np.repeat([one.at for one in parts], [len(one.rows) for one in parts])
        decided = {
            name: np.concatenate([one.decided[name] for one in parts]) if parts[1:] else values
            for name, values in parts[0].decided.items()
        }
        step = min(MOST_ROWS, math.ceil(len(rows) * MOST_BYTES / sum(one.size for one in parts)))
        for some in (slice(start, start + step) for start in range(0, len(rows), step)):
            own = {name: values[some] for name, values in decided.items()}
            table = log_table(rows[some], own, times[some], kind.bundle)
            self._destination.append(kind.version, kind, table)


def _in_logs(buffer: list[_Answered]) -> Iterator[list[_Answered]]:
    """Runs of one kind, each of which is one request or else small enough to copy."""
    kinds, sizes = defaultdict[LogKind, list[_Answered]](list), defaultdict[LogKind, int](int)
    for one in buffer:
        if kinds[one.kind] and sizes[one.kind] + one.size > MOST_BYTES:
            del sizes[one.kind]
            yield kinds.pop(one.kind)
        kinds[one.kind].append(one)
        sizes[one.kind] += one.size
    yield from kinds.values()
