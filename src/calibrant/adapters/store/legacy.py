"""Importing the monitor's state of versions 1 to 3, and the journal, into an empty store.

Those kept each batch's rows in a Parquet file. Versions 1 and 2 listed the batches in `state.json`,
with their labels in `.npy` files, and version 3 kept both in `ledger.db`. All three stored a label
as a position among the classes of whichever base model was champion when it came. It is named by
those classes here, which corrects a label that was then given to another base model's row.
"""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import Connection, insert, update

from ...core.durations import TIME_FORMAT
from ...core.errors import InputError
from ...core.numerics import Array
from ...core.persistence import StoredFormat, read_json
from ...core.rows import NO_LABEL, Schema
from ..files.rows import stream_rows
from . import tables
from .database import damaged
from .rows import SHARED, Labels, RowTables, class_names, keys_of, label_scope, last_of_each
from .uploads import contents_of, source_name

_JOURNAL_FORMAT = StoredFormat()
_KEYS = np.dtype([("id", "<i8"), ("logits", "<i8"), ("label", "<i4")])
_FACTS = np.dtype([("logits", "<i8"), ("label", "<i4"), ("since", "<i4"), ("at", "<f8")])
_LABELS = np.dtype([("id", "<i8"), ("label", "<i4"), ("since", "<i4"), ("at", "<f8")])


@dataclass
class OldState:
    """What any of the three versions held."""

    batches: list[dict[str, Any]] = field(default_factory=list)
    """As rows of the store's table, like `checks`."""
    checks: list[dict[str, Any]] = field(default_factory=list)
    labels: list[tuple[Array, int | None]] = field(default_factory=list)
    """Arrays of `_LABELS`, each with the batch of its rows if that is known."""
    files: dict[str, tuple[str, int, Array]] = field(default_factory=dict)
    """Each file's revision, how often it was read, and the `_KEYS` that it last held."""


def read_json_state(folder: Path, state: Any) -> OldState:
    """Versions 1 and 2. The first has no times, so a batch gets that of the check after it."""
    old, said = OldState(), defaultdict[str, list[Array]](list)
    for check in state["checks"]:
        written = datetime.strptime(check["time"], TIME_FORMAT).replace(tzinfo=UTC).timestamp()
        last, at = check.pop("batches"), check.pop("at", written)
        old.checks.append(_check(last, at, check))
    for batch in state["batches"]:
        number = batch["number"]
        later = (check["at"] for check in old.checks if check["last_batch"] >= number)
        at = batch.get("at", next(later, time.time()))
        first_date, last_date = batch.get("dates") or (None, None)
        old.batches.append(
            _batch(
                batch | {"at": at, "taken": at, "first_date": first_date, "last_date": last_date}
            )
        )
        for kind in ("rows", "labels"):
            keys = _load_keys(folder / f"{number:06d}.{kind}.npy")
            said[batch["file"]].append(keys)
            old.labels.append((_labels(keys["id"], keys["label"], number, at), None))
    for name, (size, written) in state["files"].items():
        keys = np.concatenate([np.empty(0, _KEYS), *said[Path(name).name]])
        old.files[source_name(name)] = f"{size}:{written}", 1, keys
    return old


def read_sqlite_state(folder: Path) -> OldState:
    """Version 3."""
    path, old = folder / "ledger.db", OldState()
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True)) as ledger:
            ledger.row_factory = sqlite3.Row
            old.batches = list(map(_batch, ledger.execute("SELECT * FROM deliveries ORDER BY 1")))
            old.checks = [
                _check(row["last_delivery"], row["at"], json.loads(row["record"]))
                for row in ledger.execute("SELECT * FROM checks ORDER BY number")
            ]
            for number, content in ledger.execute("SELECT delivery, rows FROM facts"):
                facts, batches = np.frombuffer(content, _FACTS), stream_rows(_file(folder, number))
                keys = np.concatenate([keys_of(rows.ids) for rows in batches])
                since = np.where(facts["label"] == NO_LABEL, number, facts["since"])
                old.labels.append((_labels(keys, facts["label"], since, facts["at"]), number))
            early = ledger.execute("SELECT id, label, since, at FROM early_labels")
            old.labels.append((np.array(list(map(tuple, early)), _LABELS), None))
            for row in ledger.execute("SELECT * FROM files LEFT JOIN said USING (path)"):
                keys = np.frombuffer(row["keys"] or b"", _KEYS)
                revision = f"{row['size']}:{row['written']}"
                old.files[source_name(row["path"])] = revision, row["readings"], keys
    except sqlite3.DatabaseError as error:
        raise damaged(path, error) from None
    return old


class Importer:
    """Copies an old state within one transaction. `notes` are what its user should know."""

    def __init__(
        self,
        connection: Connection,
        folder: Path,
        old: OldState,
        registered_schema: Callable[[str], Schema | None],
    ) -> None:
        self.notes = list[str]()
        self._connection, self._tables = connection, RowTables(connection)
        self._folder, self._old, self._registered_schema = folder, old, registered_schema
        self._models = {batch["number"]: batch["model"] for batch in old.batches}
        self._schemas = {
            batch["number"]: next(stream_rows(_file(folder, batch["number"]))).schema
            for batch in old.batches
            if batch["rows"]
        }

    def run(self) -> None:
        """Batches keep their numbers, by which the checks refer to them."""
        old, labels = self._old, self._labels_by_batch()
        batches, shared = {batch["number"]: batch for batch in old.batches}, 0
        for number in sorted(batches.keys() | labels.keys()):
            if number in batches:
                shared += self._copy_batch(batches[number])
            for scope, parts in labels[number].items():
                self._tables.add_labels(
                    number, scope, Labels(*map(np.concatenate, zip(*parts, strict=True)))
                )
        for check in old.checks:
            earlier = (
                model for n, model in reversed(self._models.items()) if n <= check["last_batch"]
            )
            self._connection.execute(insert(tables.checks).values(model=next(earlier, ""), **check))
        last = max([0, *batches, *labels, *(check["last_batch"] for check in old.checks)])
        self._connection.execute(update(tables.state).values(last_batch=last))
        self._copy_sources()
        if shared:
            self.notes.append(
                f"{shared:,} ids were scored by several base models, which now share their labels."
            )

    def _copy_batch(self, batch: dict[str, Any]) -> int:
        """Returns how many of its ids another base model has scored."""
        number, schema = batch["number"], self._schemas.get(batch["number"])
        scope, shared = label_scope(batch["model"], schema) if schema else SHARED, 0
        self._connection.execute(
            insert(tables.batches).values(label_scope=scope, labelled=0, **batch)
        )
        for part, rows in enumerate(stream_rows(_file(self._folder, number)) if schema else ()):
            self._tables.add_scores(number, part, rows)
            self._tables.attach_labels(number, scope, keys := keys_of(rows.ids))
            shared += self._tables.count_scored_before(number, keys) * (scope == SHARED)
        return shared

    def _labels_by_batch(self) -> defaultdict[int, defaultdict[str, list[Labels]]]:
        """The labels that each batch brought, by their scope."""
        found = defaultdict[int, defaultdict[str, list[Labels]]](lambda: defaultdict(list))
        unnamed = 0
        for labels, of_rows in self._old.labels:
            for since in np.unique(labels["since"]).tolist():
                own = labels[labels["since"] == since]
                model = self._models.get(since) or self._models.get(of_rows or 0, "")
                is_own_model = of_rows and self._models[of_rows] == model
                schema = (
                    self._schemas[of_rows]
                    if of_rows and is_own_model
                    else self._schema(model, since)
                )
                if schema is None or own["label"].max() >= len(schema.classes):
                    unnamed += len(own)
                    continue
                names = class_names(own["label"], schema.classes)
                named = Labels(own["id"], names, own["at"], np.zeros(len(own), np.int64))
                found[since][label_scope(model, schema)].append(named)
        if unnamed:
            self.notes.append(
                f"{unnamed:,} label(s) are left out, since neither the stored rows nor the "
                "registry has the classes of the base model that they came for. Send them "
                "again."
            )
        return found

    def _schema(self, model: str, number: int) -> Schema | None:
        """That of a base model's rows which came nearest to a batch, or else of its bundle."""
        own = [n for n in self._schemas if self._models[n] == model]
        if not own:
            return self._registered_schema(model)
        return self._schemas[max((n for n in own if n <= number), default=own[0])]

    def _copy_sources(self) -> None:
        last_batch = {batch["source"]: batch for batch in self._old.batches}
        for name, (revision, uploads, keys) in self._old.files.items():
            keys, batch = keys[last_of_each(keys["id"])], last_batch.get(Path(name).name)
            schema = self._schema(batch["model"], batch["number"]) if batch else None
            classes = schema.classes if schema else ()
            labels = np.where(keys["label"] < len(classes), keys["label"], NO_LABEL)
            contents = contents_of(keys["id"], keys["logits"], labels, classes).tobytes()
            self._connection.execute(
                insert(tables.sources).values(
                    name=name, revision=revision, uploads=uploads, contents=contents
                )
            )


def import_journal(connection: Connection, path: Path) -> None:
    """The schedule, the last run and the alerts. A damaged journal leaves an alert of that."""
    try:
        journal = read_json(path)
        state = {
            key: journal[key] for key in ("cron", "scheduled", "running", "finished", "failure")
        }
        events = [(e["at"], e["event"], e["text"], e["unposted"]) for e in journal["events"]]
        version = journal["format_version"]
    except (InputError, KeyError, TypeError):
        text = f"{path} was damaged, so earlier runs and alerts are no longer listed."
        state, events, version = {"cron": None}, [(time.time(), "failure", text, tables.UNTRIED)], 1
    _JOURNAL_FORMAT.check(version, path)
    connection.execute(update(tables.state).values(state))
    for at, kind, text, undelivered in events:
        connection.execute(
            insert(tables.events).values(at=at, kind=kind, text=text, undelivered=undelivered)
        )


def _file(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}.parquet"


def _load_keys(path: Path) -> Array:
    try:
        return np.load(path).astype(_KEYS)
    except (ValueError, EOFError, FileNotFoundError) as error:
        raise damaged(path, error) from None


def _labels(keys: Array, positions: Array, since: Array | int, at: Array | float) -> Array:
    """The `_LABELS` of the rows that have one, or that may never have, as an infinite `at` says."""
    labels = np.empty(len(keys), _LABELS)
    labels["id"], labels["label"], labels["since"], labels["at"] = keys, positions, since, at
    return labels[(positions != NO_LABEL) | (labels["at"] == np.inf)]


def _batch(old: Any) -> dict[str, Any]:
    same = ("number", "model", "digest", "rows", "labels", "first_date", "last_date")
    renamed = {"source": old["file"], "received": old["at"], "stored": old["taken"]}
    return {key: old[key] for key in same} | renamed


def _check(last_batch: int, at: float, record: dict[str, Any]) -> dict[str, Any]:
    versions = {key: record[key] for key in ("checked", "champion")}
    return {"last_batch": last_batch, "at": at, "record": record, **versions}
