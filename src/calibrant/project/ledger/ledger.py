"""The ledger as intake and the loop see it. docs/formats.md describes its files."""

import json
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from sqlite3 import Row
from typing import Any, NamedTuple

import numpy as np

from ...bundle import Bundle
from ...core.errors import InputError
from ...core.hashing import hash_rows, hash_text
from ...core.labels import NO_LABEL
from ...core.numerics import Array
from ...core.rows import Rows
from ...io.stored_labels import LateLabels
from ...io.stored_rows import stream_rows, writing_rows
from ...lifecycle.history import Arrival, Period, Production, are_dates
from ...lifecycle.records import RunRecord
from .database import DATABASE, FOLDER, transaction
from .entries import Entries, Incoming, Stamp, make_keys, read_facts, repeated
from .periods import Delivery, Group, in_periods
from .upgrading import insert_check, prepare

_BY_DELIVERY = {
    "deliveries": "number",
    "facts": "delivery",
    "early_labels": "since",
    "id_runs": "last_delivery",
}


class Served(NamedTuple):
    """What the ledger must know of the versions that served its rows, by their numbers."""

    champion: int
    fetch: Callable[[int], Bundle]
    same_fit: Collection[int] = ()
    """Those that the champion was steered from."""
    rolled_back: Collection[int] = ()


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
            with writing_rows(self._file(number), durable=True) as writer:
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
                self._file(number).unlink()
            return entries.close_delivery(number, writer.count, labels, _dates(times)), len(reused)

    def add_labels(self, file: Incoming, late: LateLabels) -> Delivery:
        """Store late labels. They may come before their rows, and the last to arrive stands."""
        with self._entries() as entries:
            number = entries.open_delivery(file.path.name, file.digest, file.at, time.time())
            keys, (said, _) = make_keys(late.ids, late.labels, 0), entries.last_reading(file.path)
            news = keys[~repeated(keys, said, "label")] if late.times is None else keys
            count = entries.add_labels(number, news, file.at, late.times)
            entries.note_reading(file.path, file.stamp, keys if late.times is None else None)
            return entries.close_delivery(number, 0, count, None)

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
        late = (batch for group in self._groups() if group.is_backfill for batch in group.members)
        checked = self._checked()
        return [batch for batch in late if batch.number > checked]

    def unchecked(self) -> tuple[int, int]:
        """How many rows, and labels, have arrived since the last check."""
        query = "SELECT total(rows), total(labels) FROM deliveries WHERE model = ? AND number > ?"
        rows, labels = self._select(query, self._model, self._checked())[0]
        return int(rows), int(labels)

    def production(self, served: Served) -> Production:
        """The rows by period.

        A rollback disowns the labels that had come by then, so their periods are left out.
        """
        checks, (rows, labels) = self._checks(), self.unchecked()
        spent = max(
            (c["last_delivery"] for c in checks if c["champion"] in served.rolled_back), default=0
        )
        return Production(
            periods=partial(self._periods, served, spent),
            new_rows=rows - sum(batch.rows for batch in self.backfills()),
            new_labels=labels,
            now=time.time(),
            last_check=checks[-1]["at"] if checks else -np.inf,
        )

    def record(self, check: RunRecord, at: float) -> None:
        """Add a check to the history, which marks all present rows as checked."""
        with transaction(self._folder / DATABASE, writing=True) as database:
            [last] = database.execute("SELECT total(seq) FROM sqlite_sequence").fetchone()
            insert_check(database, check, int(last), at)

    def _periods(self, served: Served, spent: int) -> Iterator[Period]:
        checks, checked = self._checks(), self._checked()
        for place, members, is_backfill in self._groups():
            if any(max(one.number, one.first_label or np.inf) <= spent for one in members):
                continue
            number = served.champion if place == len(checks) else checks[place]["checked"]
            yield Period(
                read=partial(self._arrivals, members),
                rows=sum(one.rows for one in members),
                labels=sum(one.labelled for one in members),
                new_labels=sum(self._labels_since(checked, one) for one in members),
                served_by=None if number == served.champion else partial(served.fetch, number),
                fetch_version=served.fetch,
                is_backfill=is_backfill,
                is_same_fit=number == served.champion or number in served.same_fit,
            )

    def _groups(self) -> list[Group]:
        query = "SELECT * FROM deliveries WHERE model = ? AND rows ORDER BY number"
        deliveries = [Delivery(*row) for row in self._select(query, self._model)]
        return in_periods(deliveries, [check["last_delivery"] for check in self._checks()])

    def _labels_since(self, checked: int, delivery: Delivery) -> int:
        if delivery.number > checked:
            return delivery.labelled
        if (delivery.last_label or 0) <= checked:
            return 0
        facts = self._facts(delivery)
        return int(((facts["since"] > checked) & (facts["label"] != NO_LABEL)).sum())

    def _arrivals(self, deliveries: list[Delivery]) -> Iterator[Arrival]:
        for delivery in deliveries:
            labels, start = self._facts(delivery)["label"].astype(np.int64), 0
            for rows in stream_rows(self._file(delivery.number)):
                yield Arrival(replace(rows, labels=labels[start : start + len(rows)]), delivery.at)
                start += len(rows)

    def _facts(self, delivery: Delivery) -> Array:
        with transaction(self._folder / DATABASE) as database:
            return np.asarray(read_facts(database, delivery.number))

    def _checks(self) -> list[Row]:
        return self._select(
            "SELECT last_delivery, at, checked, champion FROM checks ORDER BY number"
        )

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

    def _file(self, number: int) -> Path:
        return self._folder / f"{number:06d}.parquet"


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
