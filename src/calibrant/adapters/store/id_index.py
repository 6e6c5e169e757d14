"""Finding a row by its id, at a cost that hardly grows with the ledger.

In a B-tree each hashed id lands on a page of its own, so a file costs ten times more after ten
million rows. Here ids are in a few sorted runs, which are written whole and searched in place.
"""

import sqlite3
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from ...core.numerics import Array
from ...core.persistence import replacing
from .database import damaged

_GROWTH = 8  # how much longer a run must be than the next to stay apart from it
_LONGEST_MERGE = 1 << 22  # bounds the time and memory of the dearest file
_PLACE_BITS = np.uint64(32)


@dataclass(frozen=True)
class IdIndex:
    """Each run is a file of two arrays: hashes of ids, and where their rows are."""

    database: sqlite3.Connection
    folder: Path

    def find(self, ids: Array) -> tuple[Array, Array]:
        """The latest delivery that brought each id, or 0, and its place there."""
        order, found = np.argsort(ids), np.zeros(len(ids), np.uint64)
        wanted = ids[order]  # sorted searches touch each page once
        for last, _ in self._runs():
            known, rows = self._load(last)
            places = np.searchsorted(known, wanted, side="right") - 1
            is_there = known[places] == wanted
            found[order[is_there]] = rows[places[is_there]]
        return (found >> _PLACE_BITS).astype(np.int64), found.astype(np.uint32).astype(np.int64)

    def add(self, ids: Array, delivery: int) -> None:
        """Add a delivery's ids, merging them with the latest runs while those are short."""
        rows = (np.uint64(delivery) << _PLACE_BITS) + np.arange(len(ids), dtype=np.uint64)
        run = np.stack([ids, rows])
        for last, size in reversed(self._runs()):
            if size > _GROWTH * run.shape[1] or size + run.shape[1] > _LONGEST_MERGE:
                break
            run = np.concatenate([self._load(last), run], axis=1)
            self.database.execute("DELETE FROM id_runs WHERE last_delivery = ?", (last,))
        with replacing(self._file(delivery), durable=True) as new, new.open("wb") as file:
            np.save(file, run.take(np.argsort(run[0], kind="stable"), axis=1))
        self.database.execute("INSERT INTO id_runs VALUES (?, ?)", (delivery, run.shape[1]))

    def sweep(self) -> None:
        """Delete the files of runs that earlier transactions merged or dropped."""
        for file in set(self.folder.glob("*")) - {self._file(last) for last, _ in self._runs()}:
            file.unlink()

    def _runs(self) -> list[tuple[int, int]]:
        return self.database.execute("SELECT * FROM id_runs ORDER BY last_delivery").fetchall()

    def _load(self, last: int) -> Array:
        try:
            status = self._file(last).stat()
            return _mapped(self._file(last), status.st_ino, status.st_mtime_ns)
        except (ValueError, EOFError, FileNotFoundError) as error:
            raise damaged(self._file(last), error) from None

    def _file(self, last: int) -> Path:
        return self.folder / f"{last:06d}.npy"


@lru_cache(maxsize=32)
def _mapped(path: Path, *version: int) -> Array:
    """Kept from one incoming file to the next, since mapping its pages is most of a search."""
    return np.asarray(np.load(path, mmap_mode="r"))
