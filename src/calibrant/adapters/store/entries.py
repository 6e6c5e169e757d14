"""Writing to the ledger within one transaction: rows, their labels, and what each file has said."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ...core.hashing import find_hashes, hash_text
from ...core.numerics import Array
from ...core.persistence import digest
from ...core.rows import NO_LABEL
from ...engine.loop.periods import Delivery
from .id_index import IdIndex

KEYS = np.dtype([("id", "<u8"), ("logits", "<u8"), ("label", "<i4")])
"""What a file says of a row: hashes of its id and its scores, and any label."""
FACTS = np.dtype([("logits", "<u8"), ("label", "<i4"), ("since", "<i4"), ("at", "<f8")])
"""What is known of a row: its label came with the delivery `since`, and was given `at`."""

_NEVER = np.inf  # as the time of the label of a row whose id was used twice

Stamp = tuple[int, int]


class Incoming(NamedTuple):
    """A file as it was just before it was read."""

    path: Path
    stamp: Stamp
    """Its size, and when it was written, in nanoseconds."""
    digest: str

    @classmethod
    def of(cls, path: Path) -> Self:
        """Look at a file now."""
        return cls(path, stamp_of(path), digest(path))

    @property
    def at(self) -> float:
        """When it came, in seconds since 1970."""
        return min(self.stamp[1] / 1e9, time.time())


def stamp_of(path: Path | os.DirEntry[str]) -> Stamp:
    """What changes when a file does."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def make_keys(ids: Array, labels: Array, logits: Array | int) -> Array:
    """The `KEYS` of some rows, given the hashes of their scores."""
    keys = np.empty(len(ids), KEYS)
    keys["id"], keys["logits"], keys["label"] = hash_text(ids), logits, labels
    return keys


def latest(ids: Array) -> Array:
    """Where the last of each id is, in the order of the ids."""
    return len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]


def read_facts(database: sqlite3.Connection, delivery: int) -> Array | None:
    """The `FACTS` of a delivery's rows, unless it has been dropped."""
    found = database.execute("SELECT rows FROM facts WHERE delivery = ?", (delivery,)).fetchone()
    return None if found is None else np.frombuffer(found[0], FACTS).copy()


class Entries:
    """One base model's rows. Another's may have the same ids. Labels without rows wait for any."""

    def __init__(self, database: sqlite3.Connection, folder: Path, model: str) -> None:
        self.replaced = 0
        """How many labels have taken the place of another."""
        self._database, self._model = database, model
        self._index, self._salt = IdIndex(database, folder / "ids"), hash_text(np.array([model]))

    def open_delivery(self, name: str, content: str, at: float, taken: float) -> int:
        """Start the next delivery, and return its number."""
        self._index.sweep()
        cursor = self._database.execute(
            "INSERT INTO deliveries (file, digest, model, at, taken) VALUES (?, ?, ?, ?, ?)",
            (name.encode(errors="replace").decode(), content, self._model, at, taken),
        )
        return int(cursor.lastrowid or 0)

    def close_delivery(
        self, number: int, rows: int, labels: int, dates: list[float] | None
    ) -> Delivery:
        """Note what it added."""
        self._database.execute(
            "UPDATE deliveries SET rows = ?, labels = ?, first_date = ?, last_date = ? "
            "WHERE number = ?",
            (rows, labels, *(dates or (None, None)), number),
        )
        query = "SELECT * FROM deliveries WHERE number = ?"
        return Delivery(**self._database.execute(query, (number,)).fetchone())

    def scores_of(self, ids: Array) -> Array:
        """The hash of each id's scores, or 0 if no row has it."""
        scores = np.zeros(len(ids), np.uint64)
        for _, facts, which, places in self._by_delivery(ids):
            scores[which] = facts["logits"][places]
        return scores

    def add_rows(self, number: int, keys: Array, at: float) -> None:
        """Add rows whose ids are new. Those without labels take any that came before them."""
        if not len(keys):
            return
        facts, has_label = np.zeros(len(keys), FACTS), keys["label"] != NO_LABEL
        facts["logits"], facts["label"] = keys["logits"], NO_LABEL
        which, early = self._early(keys["id"])
        taken = keys["id"][which].astype(np.int64)[:, None].tolist()
        self._database.executemany("DELETE FROM early_labels WHERE id = ?", taken)
        for column, name in enumerate(("label", "since", "at")):
            facts[name][which] = early[:, column]
        for name, own in (("label", keys["label"][has_label]), ("since", number), ("at", at)):
            facts[name][has_label] = own
        self._index.add(keys["id"] ^ self._salt, number)
        self._write_facts(number, facts)

    def add_labels(self, number: int, keys: Array, at: float, times: Array | None = None) -> int:
        """Set labels, and count those that are news. With `times`, the latest stands."""
        given = np.full(len(keys), at) if times is None else times
        order = np.flatnonzero(keys["label"] != NO_LABEL)
        order = order[np.argsort(given[order], kind="stable")]
        order = order[latest(keys["id"][order])]
        keys, given, news = keys[order], given[order], 0
        is_early = np.ones(len(keys), bool)
        for delivery, facts, which, places in self._by_delivery(keys["id"]):
            is_early[which], before = False, facts["at"][places]
            stands = before != _NEVER if times is None else before < given[which]
            which, places = which[stands], places[stands]
            changed = places[facts["label"][places] != keys["label"][which]]
            self.replaced += int((facts["label"][changed] != NO_LABEL).sum())
            facts["label"][places] = keys["label"][which]
            facts["at"][places] = np.maximum(before[stands], given[which])
            facts["since"][changed] = number
            self._write_facts(delivery, facts)
            news += len(changed)
        return news + self._add_early(number, keys[is_early], given[is_early], times is not None)

    def bar_labels(self, ids: Array) -> None:
        """Keep these rows unlabelled for good, since a label may be another row's."""
        for delivery, facts, _, places in self._by_delivery(ids):
            facts["label"][places], facts["at"][places] = NO_LABEL, _NEVER
            self._write_facts(delivery, facts)

    def last_reading(self, path: Path) -> tuple[Array, int]:
        """The `KEYS` that a file last held, sorted by id, and how often it has been read."""
        query = "SELECT keys, readings FROM said JOIN files USING (path) WHERE path = ?"
        found = self._database.execute(query, (_name(path),)).fetchone() or (b"", 0)
        return np.frombuffer(found[0], KEYS), found[1]

    def note_reading(self, path: Path, stamp: Stamp, keys: Array | None = None) -> None:
        """Remember a file, and what it held if that has changed."""
        self._database.execute(
            "INSERT INTO files VALUES (?, ?, ?, 1) ON CONFLICT (path) DO UPDATE "
            "SET size = excluded.size, written = excluded.written, readings = readings + 1",
            (_name(path), *stamp),
        )
        if keys is not None:
            held = keys[latest(keys["id"])].tobytes()
            self._database.execute("REPLACE INTO said VALUES (?, ?)", (_name(path), held))

    def _by_delivery(self, ids: Array) -> Iterator[tuple[int, Array, Array, Array]]:
        """Each delivery with some of these ids: its facts, which ids, and their places in it."""
        deliveries, places = self._index.find(ids ^ self._salt)
        order = np.argsort(deliveries)
        numbers, starts = np.unique(deliveries[order], return_index=True)
        for number, which in zip(numbers.tolist(), np.split(order, starts)[1:], strict=True):
            if (facts := read_facts(self._database, number)) is not None:
                yield number, facts, which, places[which]

    def _write_facts(self, delivery: int, facts: Array) -> None:
        since = facts["since"][facts["label"] != NO_LABEL]
        span = (int(since.min()), int(since.max())) if len(since) else (None, None)
        self._database.execute("REPLACE INTO facts VALUES (?, ?)", (delivery, facts.tobytes()))
        self._database.execute(
            "UPDATE deliveries SET labelled = ?, first_label = coalesce(first_label, ?), "
            "last_label = ? WHERE number = ?",
            (len(since), *span, delivery),
        )

    def _add_early(self, number: int, keys: Array, times: Array, by_time: bool) -> int:
        ids, before = keys["id"].astype(np.int64), np.full((len(keys), 3), -np.inf)
        which, waiting = self._early(keys["id"])
        before[which] = waiting
        label, since, at = before.T
        stands, changed = (at < times) | (not by_time), label != keys["label"]
        columns = (
            ids,
            keys["label"],
            np.where(changed, number, since).astype(int),
            np.maximum(at, times),
        )
        rows = zip(*(column[stands].tolist() for column in columns), strict=True)
        self._database.executemany("REPLACE INTO early_labels VALUES (?, ?, ?, ?)", rows)
        self.replaced += int((stands & changed & (label >= 0)).sum())
        return int((stands & changed).sum())

    def _early(self, ids: Array) -> tuple[Array, Array]:
        """Which ids have a label waiting, and the `label`, `since` and `at` of each."""
        if not self._database.execute("SELECT 1 FROM early_labels LIMIT 1").fetchone():
            return np.empty(0, int), np.empty((0, 3))
        wanted = (json.dumps(ids.astype(np.int64).tolist()),)
        query = (
            "SELECT key, label, since, at FROM json_each(?) "
            "CROSS JOIN early_labels ON early_labels.id = value"
        )
        found = np.array(list(map(tuple, self._database.execute(query, wanted)))).reshape(-1, 4)
        return found[:, 0].astype(int), found[:, 1:]


def repeated(keys: Array, said: Array, field: str) -> Array:
    """Which keys have the same value of a field as their file gave them before."""
    places = find_hashes(keys["id"], said["id"])
    return (places >= 0) & (said[field][places] == keys[field]) if len(said) else places >= 0


def _name(path: Path) -> bytes:
    return os.fsencode(path.as_posix())
