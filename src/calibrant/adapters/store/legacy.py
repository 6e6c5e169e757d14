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
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import Connection, func, insert, select, update

from ...core.durations import TIME_FORMAT
from ...core.errors import InputError, counted
from ...core.numerics import Array
from ...core.persistence import StoredFormat, read_json
from ...core.rows import NO_LABEL, Rows
from ..files.rows import stream_rows
from . import tables
from .database import StoreError, damaged
from .rows import UNMATCHED, NamedLabels, RowTables, keys_of, last_of_each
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
    """Arrays of `_LABELS`, each with the batch of its rows, or None to find that by their ids."""
    files: dict[str, tuple[str, int, Array]] = field(default_factory=dict)
    """Each file's revision, how often it was read, and the `_KEYS` that it last held."""


def read_json_state(folder: Path, state: Any) -> OldState:
    """Versions 1 and 2. The first has no times, so a batch gets that of the check after it."""
    old, held = OldState(), defaultdict[str, list[Array]](list)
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
            held[batch["file"]].append(keys)
            old.labels.append((_labels(keys["id"], keys["label"], number, at), None))
    for name, (size, written) in state["files"].items():
        keys = np.concatenate([np.empty(0, _KEYS), *held[Path(name).name]])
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
                if not _file(folder, number).exists():
                    continue
                facts = np.frombuffer(content, _FACTS)
                keys = np.concatenate([keys_of(rows.ids) for rows in _rows(folder, number)])
                since = np.where(facts["label"] == NO_LABEL, number, facts["since"])
                old.labels.append((_labels(keys, facts["label"], since, facts["at"]), number))
            early = ledger.execute("SELECT id, label, since, at FROM early_labels")
            old.labels.append((np.array(list(map(tuple, early)), _LABELS), UNMATCHED))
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
        registered_classes: Callable[[str], Sequence[str]],
    ) -> None:
        self.notes = list[str]()
        self._connection, self._tables = connection, RowTables(connection, shared=False)
        self._folder, self._old, self._registered_classes = folder, old, registered_classes
        self._models = {batch["number"]: batch["model"] for batch in old.batches}
        self._classes = dict[int, Sequence[str]]()
        for batch in (batch for batch in old.batches if batch["rows"]):
            if (file := _file(folder, batch["number"])).exists():
                self._classes[batch["number"]] = next(_rows(folder, batch["number"])).schema.classes
            else:
                self.notes.append(f"{file} is missing, so {batch['rows']:,} rows are left out.")
                batch["rows"] = 0

    def run(self) -> None:
        """Batches keep their numbers, by which the checks refer to them."""
        old, by_id, by_target = self._old, defaultdict[int, list[Any]](list), list[Any]()
        for target, number, labels in self._named_labels():
            (by_id[number] if target is None else by_target).append((target, number, labels))
        for batch in old.batches:
            number = batch["number"]
            self._connection.execute(insert(tables.batches).values(labelled=0, **batch))
            for part, rows in enumerate(_rows(self._folder, number) if batch["rows"] else ()):
                self._tables.add_scores(number, part, batch["model"], rows)
            if parts := [labels for _, _, labels in by_id[number]]:
                joined = NamedLabels(*map(np.concatenate, zip(*parts, strict=True)))
                self._tables.add_labels(number, batch["model"], joined)
        for target, number, labels in by_target:
            first = np.full(len(labels.keys), number)
            self._tables.append_labels(target, number, labels._replace(first_batch=first))

        for check in old.checks:
            earlier = [model for n, model in self._models.items() if n <= check["last_batch"]]
            model = earlier[-1] if earlier else ""
            self._connection.execute(insert(tables.checks).values(model=model, **check))
        last = max([0, *self._models, *(check["last_batch"] for check in old.checks)])
        self._connection.execute(update(tables.state).values(last_batch=last))
        self._copy_sources()

    def summary(self) -> str:
        """What the store holds after `run`."""
        batches, labels = tables.batches.c, tables.labels.c
        sizes = self._connection.execute(select(batches.rows, batches.labelled)).all()
        rows, labelled = (sum(size[at] for size in sizes) for at in (0, 1))
        unmatched = select(func.count(labels.key.distinct())).where(labels.target <= UNMATCHED)
        return (
            f"It holds {rows:,} rows, {labelled:,} of them labelled, "
            f"{counted(self._connection.scalar(unmatched) or 0, 'unmatched label')} and "
            f"{counted(len(self._old.checks), 'check')}."
        )

    def _named_labels(self) -> Iterator[tuple[Any, int, NamedLabels]]:
        """The labels by their rows' batch, and by the batch that brought them."""
        unnamed = 0
        for labels, target in self._old.labels:
            for number in np.unique(labels["since"]).tolist():
                own = labels[labels["since"] == number]
                if target and self._models.get(number) in (None, self._models[target]):
                    classes = self._classes[target]
                else:
                    classes = self._classes_at(number)
                if own["label"].max() < len(classes):
                    yield (
                        target,
                        number,
                        NamedLabels.of(own["id"], own["label"], classes, own["at"]),
                    )
                else:
                    unnamed += len(own)
        if unnamed:
            self.notes.append(
                f"Left out {counted(unnamed, 'label')}, since neither the stored rows nor the "
                "registry has the classes of the base model that they came for. Send them again."
            )

    def _classes_at(self, number: int) -> Sequence[str]:
        """Those of a batch's base model: from its nearest rows, or else from its bundle."""
        model = self._models.get(number, "")
        if not (own := [n for n in self._classes if self._models[n] == model]):
            return self._registered_classes(model)
        return self._classes[max((n for n in own if n <= number), default=own[0])]

    def _copy_sources(self) -> None:
        last_batch = {batch["source"]: batch["number"] for batch in self._old.batches}
        for name, (revision, uploads, keys) in self._old.files.items():
            keys, number = keys[last_of_each(keys["id"])], last_batch.get(Path(name).name)
            classes = self._classes_at(number) if number else ()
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


def _rows(folder: Path, number: int) -> Iterator[Rows]:
    try:
        yield from stream_rows(_file(folder, number))
    except InputError as error:
        raise StoreError(f"{error} Restore it, or delete it to go on without its rows.") from None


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
