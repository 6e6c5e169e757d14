"""The ledger as intake and the loop see it. docs/formats.md describes its files."""

import json
import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from sqlite3 import Row
from typing import Any

import numpy as np

from ...core.errors import InputError
from ...core.hashing import hash_rows, hash_text
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows
from ...engine.loop.periods import Delivery
from ...engine.loop.records import RunRecord
from ...engine.monitor.history import Production, are_dates
from ..files.rows import writing_rows
from ..files.service_logs import LateLabels
from .database import DATABASE, FOLDER, rows_file, transaction
from .entries import Entries, Incoming, Stamp, make_keys, repeated
from .snapshot import Checked, Served, Snapshot
from .upgrading import insert_check, prepare

_BY_DELIVERY = {
    "deliveries": "number",
    "facts": "delivery",
    "early_labels": "since",
    "id_runs": "last_delivery",
}


class Ledger:
    """The rows that one base model has produced. Another model's are kept, but never read."""

    def __init__(self, model: str, folder: Path = FOLDER) -> None:
        self._model, self._folder = model, folder
        self.was_migrated = prepare(folder)

    def checks(self, most: int) -> list[RunRecord]:
        """The latest checks, the oldest first."""
        found = self._select("SELECT record FROM checks ORDER BY number DESC LIMIT ?", most)
        return [json.loads(record) for (record,) in reversed(found)]

    def last_check(self) -> float | None:
        """When it ran, in seconds since 1970."""
        return self._select("SELECT max(at) FROM checks")[0][0]

    def files_seen(self) -> dict[str, Stamp]:
        """The files that need no more reading unless they change, by their paths."""
        found = self._select("SELECT path, size, written FROM files")
        return {os.fsdecode(path): (size, written) for path, size, written in found}

    def forget_files(self, paths: Collection[str]) -> None:
        """Note that some files have gone, so that later ones of their names are new."""
        with transaction(self._folder / DATABASE, writing=True) as database:
            names = [(os.fsencode(path),) for path in paths]
            database.executemany("DELETE FROM files WHERE path = ?", names)
            database.executemany("DELETE FROM said WHERE path = ?", names)

    def copies_of(self, file: Incoming) -> list[Delivery]:
        """The deliveries of files with the same bytes, under any name."""
        found = self._select("SELECT * FROM deliveries WHERE digest = ?", file.digest)
        return [Delivery(*row) for row in found]

    def mark_seen(self, file: Incoming) -> None:
        """Note a file that adds nothing."""
        with self._entries() as entries:
            entries.note_reading(file.path, file.stamp)

    def knows(self, ids: Array) -> Array:
        """Which of these ids a row has."""
        with self._entries() as entries:
            return entries.scores_of(hash_text(ids)) != 0

    def add_rows(self, file: Incoming, batches: Iterable[Rows]) -> tuple[Delivery, int]:
        """Store the rows whose ids are new. Of the others, only the labels are of use.

        A file that reuses ids for other scores is refused. A service's log holds many callers'
        rows, so from that only those rows are left out, and their number is returned.
        """
        with self._entries() as entries:
            number = entries.open_delivery(file.path.name, file.digest, file.at, time.time())
            said, readings = entries.last_reading(file.path)
            parts, times, is_log = [], [np.empty(0)], False
            with writing_rows(rows_file(self._folder, number), durable=True) as writer:
                for rows in batches:
                    keys = make_keys(rows.ids, rows.labels, hash_rows(rows.logits))
                    scores, is_new = _first_scores(keys, entries.scores_of(keys["id"]))
                    is_old = repeated(keys, said, "logits")  # even if retention has dropped it
                    is_new &= ~is_old
                    writer.add(rows[is_new])
                    parts.append((keys, is_new, (scores != keys["logits"]) & ~is_old))
                    times += [] if rows.times is None else [rows.times[is_new]]
                    is_log = rows.versions is not None
                keys, is_new, differs = map(np.concatenate, zip(*parts, strict=True))
                # Each earlier reading of a growing file may have cut one row's last number short.
                if differs.sum() > 1 + readings and not is_log:
                    raise InputError(
                        f"{file.path}: {differs.sum()} of its ids came before with other scores. "
                        "Give each prediction an id of its own, or change model.version if the "
                        "model is new."
                    )
            entries.add_rows(number, keys[is_new], file.at)
            # A file that has grown says its old labels again, which must not undo a correction.
            late = keys[~is_new & ~repeated(keys, said, "label")]
            labels = int((keys["label"][is_new] != NO_LABEL).sum())
            labels += entries.add_labels(number, late, file.at)
            reused = keys["id"][differs & is_log]
            entries.bar_labels(reused)
            entries.note_reading(file.path, file.stamp, keys)
            if not is_new.any():
                rows_file(self._folder, number).unlink()
            return entries.close_delivery(number, writer.count, labels, _dates(times)), len(reused)

    def add_labels(self, file: Incoming, late: LateLabels) -> tuple[Delivery, int]:
        """Store late labels, which may come before their rows, and count any that they replace."""
        with self._entries() as entries:
            number = entries.open_delivery(file.path.name, file.digest, file.at, time.time())
            keys, (said, _) = make_keys(late.ids, late.labels, 0), entries.last_reading(file.path)
            news = keys[~repeated(keys, said, "label")] if late.times is None else keys
            count = entries.add_labels(number, news, file.at, late.times)
            entries.note_reading(file.path, file.stamp, keys if late.times is None else None)
            return entries.close_delivery(number, 0, count, None), entries.replaced

    def drop_before(self, moment: float) -> int:
        """Delete the checked rows and labels that were taken in before then, and count the rows."""
        [(recent,)] = self._select("SELECT min(number) FROM deliveries WHERE taken >= ?", moment)
        last = self._checked() if recent is None else min(self._checked(), recent - 1)
        [(rows,)] = self._select("SELECT total(rows) FROM deliveries WHERE number <= ?", last)
        with transaction(self._folder / DATABASE, writing=True) as database:
            for table, column in _BY_DELIVERY.items():
                database.execute(f"DELETE FROM {table} WHERE {column} <= ?", (last,))
        for file in self._folder.glob("[0-9]*.parquet"):
            if int(file.stem) <= last:
                file.unlink()
        return int(rows)

    def backfills(self) -> list[Delivery]:
        """The deliveries since the last check whose rows are dated well before others."""
        return self._snapshot().backfills()

    def unchecked(self) -> tuple[int, int]:
        """How many rows, and labels, have arrived since the last check."""
        query = "SELECT total(rows), total(labels) FROM deliveries WHERE model = ? AND number > ?"
        rows, labels = self._select(query, self._model, self._checked())[0]
        return int(rows), int(labels)

    def production(self, served: Served) -> Production:
        """The rows by period."""
        return self._snapshot().production(served, new_labels=self.unchecked()[1])

    def record(self, check: RunRecord, at: float) -> None:
        """Add a check to the history, which marks all present rows as checked."""
        with transaction(self._folder / DATABASE, writing=True) as database:
            [last] = database.execute("SELECT total(seq) FROM sqlite_sequence").fetchone()
            insert_check(database, check, int(last), at)

    def _snapshot(self) -> Snapshot:
        query = "SELECT * FROM deliveries WHERE model = ? AND rows ORDER BY number"
        deliveries = [Delivery(*row) for row in self._select(query, self._model)]
        query = "SELECT last_delivery, at, checked, champion FROM checks ORDER BY number"
        return Snapshot(self._folder, deliveries, [Checked(*row) for row in self._select(query)])

    def _checked(self) -> int:
        found = self._select("SELECT last_delivery FROM checks ORDER BY number DESC LIMIT 1")
        return int(found[0][0]) if found else 0

    def _select(self, query: str, *values: Any) -> list[Row]:
        with transaction(self._folder / DATABASE) as database:
            return database.execute(query, values).fetchall()

    @contextmanager
    def _entries(self) -> Iterator[Entries]:
        with transaction(self._folder / DATABASE, writing=True) as database:
            yield Entries(database, self._folder, self._model)


def _first_scores(keys: Array, known: Array) -> tuple[Array, Array]:
    """The scores that each id first came with, and which rows are the first of their ids."""
    _, first, which = np.unique(keys["id"], return_index=True, return_inverse=True)
    is_new = (known == 0) & (first[which] == np.arange(len(keys)))
    return np.where(known == 0, keys["logits"][first[which]], known), is_new


def _dates(times: list[Array]) -> list[float] | None:
    """A few stray rows do not date a file."""
    joined = np.concatenate(times)
    if not len(joined) or not are_dates(joined, time.time()):
        return None
    return list(np.quantile(joined, [0.05, 0.95]).tolist())
