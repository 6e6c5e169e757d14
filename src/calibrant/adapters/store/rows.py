"""Predictions and labels within one transaction: appending them, and joining them by id."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import (
    Column,
    Connection,
    Row,
    Select,
    Table,
    delete,
    exists,
    func,
    insert,
    select,
    update,
)

from ...core.hashing import hash_rows, hash_text
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows, Schema
from ..files.rows import to_parquet
from .tables import batches, labels, predictions, scores

SHARED = ""
"""The scope of a label that names the true class, and so serves every base model."""
_NEVER = np.inf  # when an id that was used twice was last labelled, so that no label is later
_AT_A_TIME = 20_000  # rows in one statement; SQLite takes 32,766 parameters


class Labels(NamedTuple):
    """A label for each of some ids, as aligned arrays."""

    keys: Array
    names: Array
    """The class, or None."""
    given: Array
    """When it was given."""
    since: Array
    """The batch that first gave the id this class, or 0."""

    @property
    def is_known(self) -> Array:
        """Which ids have a class."""
        return np.not_equal(self.names, np.array(None))

    def where(self, which: Array) -> "Labels":
        """Those of some of the ids."""
        return Labels(*(column[which] for column in self))


def keys_of(ids: Array) -> Array:
    """The signed 64-bit hashes by which ids are stored."""
    return hash_text(ids).view(np.int64)


def scores_hashes(rows: Rows) -> Array:
    """The same for each row's scores."""
    return hash_rows(rows.logits).view(np.int64)


def label_scope(model: str, schema: Schema) -> str:
    """A bare confidence is labelled right or wrong, which says nothing of another base model."""
    return model if schema.scores == "confidence" else SHARED


def class_names(positions: Array, classes: Iterable[str]) -> Array:
    """The name of each label, or None."""
    return np.array([*classes, None], object)[positions]  # NO_LABEL is -1


def last_of_each(keys: Array) -> Array:
    """Where each distinct key occurs last, in the order of the keys."""
    return len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]


class RowTables:
    """The tables of scores, predictions and labels, with each batch's count of labelled rows."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add_scores(self, batch: int, part: int, rows: Rows) -> None:
        """Store some rows whose ids are new to their base model. Their labels are added apart."""
        keys, hashes = keys_of(rows.ids), scores_hashes(rows)
        parquet = to_parquet(replace(rows, labels=np.full(len(rows), NO_LABEL)))
        self._connection.execute(insert(scores).values(batch=batch, part=part, parquet=parquet))
        self._insert(predictions, {"key": keys, "scores_hash": hashes}, batch=batch)

    def scores_by(self, model: str, keys: Array) -> Array:
        """The hash of the scores that a base model gave each id, or 0 if it gave none."""
        query = select(predictions.c.key, predictions.c.scores_hash).where(
            predictions.c.batch == batches.c.number, batches.c.model == model
        )
        found = dict[int, int](map(tuple, self._having(query, predictions.c.key, keys)))
        return np.array([found.get(key, 0) for key in keys.tolist()], np.int64)

    def labels_of(self, scope: str, keys: Array) -> Labels:
        """The label that stands for each id."""
        query = select(labels.c.key, labels.c.name, labels.c.given, labels.c.since)
        query = query.where(labels.c.scope == scope).order_by(labels.c.key, labels.c.batch)
        latest = {row[0]: row for row in self._having(query, labels.c.key, keys)}
        none = (0, None, -np.inf, 0)
        found = [latest.get(key, none) for key in keys.tolist()]
        names, given, since = ([row[column] for row in found] for column in (1, 2, 3))
        return Labels(keys, np.array(names, object), np.array(given), np.array(since, np.int64))

    def attach_labels(self, batch: int, scope: str, keys: Array) -> Labels:
        """Give a new batch's rows the labels that their ids already have, and return those."""
        earlier = (found := self.labels_of(scope, keys)).where(found.is_known)
        self._count(batch, len(earlier.keys), earlier.since)
        return earlier

    def add_labels(
        self, batch: int, scope: str, new: Labels, only_later: bool = False
    ) -> tuple[int, int]:
        """Append labels. Returns how many are news, and how many of those replace another class.

        An id's last label stands. With `only_later`, it must also have been given after the
        stored one. A label is news if it changes its id's class, or has this batch as its `since`.
        """
        new = new.where(np.argsort(new.given, kind="stable"))
        new = new.where(last_of_each(new.keys))
        old = self.labels_of(scope, new.keys)
        stands = old.given < (new.given if only_later else _NEVER)
        old, new = old.where(stands), new.where(stands)
        is_changed = old.names != new.names
        since = np.where(is_changed | (new.since == batch), batch, old.since)
        columns = {"name": new.names, "given": np.maximum(old.given, new.given), "since": since}
        self._insert(labels, {"key": new.keys, **columns}, scope=scope, batch=batch)

        gain = new.is_known.astype(int) - old.is_known
        for number, which in self._batches_of(scope, new.keys).items():
            self._count(number, int(gain[which].sum()), since[which][new.is_known[which]])
        return int((since == batch).sum()), int((is_changed & old.is_known).sum())

    def bar_labels(self, batch: int, scope: str, keys: Array) -> None:
        """Keep some ids unlabelled for good, since a label might be another row's."""
        names, since = np.full(len(keys), None), np.zeros(len(keys), np.int64)
        self.add_labels(batch, scope, Labels(keys, names, np.full(len(keys), _NEVER), since))

    def count_scored_before(self, batch: int, keys: Array) -> int:
        """How many of a batch's ids are in an earlier one too, which is another base model's."""
        query = select(predictions.c.key).where(predictions.c.batch < batch).distinct()
        return sum(1 for _ in self._having(query, predictions.c.key, keys))

    def labelled_after(self, last_batch: int) -> Counter[int]:
        """For each batch of predictions, how many rows got their class from a later batch."""
        query = select(labels.c.scope, labels.c.key, labels.c.name, labels.c.since)
        found = self._connection.execute(
            query.where(labels.c.batch > last_batch).order_by(labels.c.batch)
        )
        is_new = {
            (s, key): name is not None and since > last_batch for s, key, name, since in found
        }
        counts = Counter[int]()
        for scope in {scope for scope, _ in is_new}:
            keys = np.array([k for (s, k), new in is_new.items() if new and s == scope], np.int64)
            counts.update({n: len(which) for n, which in self._batches_of(scope, keys).items()})
        return counts

    def drop_through(self, last_batch: int) -> None:
        """Delete the batches up to one, and their rows' labels unless a later row has the id."""
        scored = select(predictions.c.key).where(predictions.c.key == labels.c.key)
        is_old = exists(scored.where(predictions.c.batch <= last_batch))
        is_needed = exists(scored.where(predictions.c.batch > last_batch))
        for statement in (
            delete(labels).where((labels.c.batch <= last_batch) | is_old, ~is_needed),
            delete(predictions).where(predictions.c.batch <= last_batch),
            delete(scores).where(scores.c.batch <= last_batch),
            delete(batches).where(batches.c.number <= last_batch),
        ):
            self._connection.execute(statement)

    def _batches_of(self, scope: str, keys: Array) -> dict[int, list[int]]:
        """For each batch whose rows take labels of a scope, which of these distinct ids it has."""
        query = select(predictions.c.key, predictions.c.batch).where(
            predictions.c.batch == batches.c.number, batches.c.label_scope == scope
        )
        places, found = {key: at for at, key in enumerate(keys.tolist())}, dict[int, list[int]]()
        for key, batch in self._having(query, predictions.c.key, keys):
            found.setdefault(batch, []).append(places[key])
        return found

    def _count(self, batch: int, gain: int, since: Array) -> None:
        first = int(since.min()) if len(since) else None
        self._connection.execute(
            update(batches)
            .where(batches.c.number == batch)
            .values(
                labelled=batches.c.labelled + gain,
                first_label=func.coalesce(batches.c.first_label, first),
            )
        )

    def _having(
        self, query: Select[*tuple[Any, ...]], key: Column[int], keys: Array
    ) -> Iterator[Row[*tuple[Any, ...]]]:
        """A query's rows for some keys. In sorted order, they touch each page of an index once."""
        wanted = np.unique(keys).tolist()
        for start in range(0, len(wanted), _AT_A_TIME):
            yield from self._connection.execute(
                query.where(key.in_(wanted[start : start + _AT_A_TIME]))
            ).all()

    def _insert(self, table: Table, columns: dict[str, Array], **constants: Any) -> None:
        order = np.argsort(columns["key"])
        for start in range(0, len(order), _AT_A_TIME):
            values = [
                column[order[start : start + _AT_A_TIME]].tolist() for column in columns.values()
            ]
            rows = [
                dict(zip(columns, row, strict=True), **constants)
                for row in zip(*values, strict=True)
            ]
            self._connection.execute(insert(table), rows)
