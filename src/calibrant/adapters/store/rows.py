"""Predictions and labels within one transaction: appending them, and joining them by id."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from sqlalchemy import (
    ARRAY,
    Connection,
    Table,
    any_,
    cast,
    delete,
    func,
    insert,
    literal,
    select,
    update,
)

from ...core.hashing import find_hashes, hash_rows, hash_text
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows
from ..files.rows import from_parquet, to_parquet
from .tables import answers, batches, labels, predictions, repeats, samples, scores

UNMATCHED = 0
"""The `target` of a label whose row has yet to come. One for a single base model's is lower."""
_NEVER = np.inf  # when an id that was used twice was last labelled, so that no label is later
_AT_A_TIME = 20_000  # rows in one statement; SQLite takes 32,766 parameters


class NamedLabels(NamedTuple):
    """A label for each of some ids, as aligned arrays."""

    keys: Array
    names: Array
    """The class, or None."""
    labelled_at: Array
    first_batch: Array
    """The batch that first gave the id this class, or 0 if that is not known."""

    @classmethod
    def of(cls, keys: Array, positions: Array, classes: Iterable[str], at: Array | float) -> Self:
        """From positions among some classes. `NO_LABEL` is -1, and so picks None."""
        names = np.array([*classes, None], object)[positions]
        return cls(keys, names, np.broadcast_to(at, len(keys)), np.zeros(len(keys), np.int64))

    @property
    def is_known(self) -> Array:
        """Which ids have a class."""
        return np.not_equal(self.names, np.array(None))

    def where(self, which: Array) -> Self:
        """Those of some of the ids."""
        return type(self)(*(column[which] for column in self))


def keys_of(ids: Array) -> Array:
    """The signed 64-bit hashes by which ids are stored."""
    return hash_text(ids).view(np.int64)


def scores_hashes(rows: Rows) -> Array:
    """The same for each row's scores."""
    return hash_rows(rows.logits).view(np.int64)


def last_of_each(keys: Array) -> Array:
    """Where each distinct key occurs last, in the order of the keys."""
    return len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]


class RowTables:
    """The tables of scores, predictions and labels, with each batch's count of labelled rows.

    A label goes to every base model's row with its id, unless labels are not `shared`. One that
    says whether a model was right is not, nor is one that an earlier release stored.
    """

    def __init__(self, connection: Connection, shared: bool = True) -> None:
        self._connection, self._shared = connection, shared
        self._has_arrays = connection.dialect.name == "postgresql"  # one parameter for many rows

    def add_scores(self, batch: int, part: int, model: str, rows: Rows) -> None:
        """Store rows that are new to a base model, and give them their ids' labels."""
        keys, unlabelled = keys_of(rows.ids), rows.without_labels()
        parquet, earlier = to_parquet(unlabelled), np.zeros(len(keys), np.int64)
        if self.has_other_models(model):
            earlier = _aligned(keys, self._predictions(keys, *self._sharing(model)), (0, 0, 0))[1]
        self._connection.execute(insert(scores).values(batch=batch, part=part, parquet=parquet))
        self._insert(predictions, {"key": keys, "scores_hash": scores_hashes(rows)}, batch=batch)

        for waiting in (_waiting_for(model), UNMATCHED):
            is_waiting = labels.c.target == waiting
            if self._connection.scalar(select(labels.c.key).where(is_waiting).limit(1)) is not None:
                early = self.labels_of(waiting, keys)
                has_come = early.labelled_at > -np.inf  # though it may have been withdrawn
                keys, earlier = keys[~has_come], earlier[~has_come]
                for chosen in self._among(labels, (early := early.where(has_come)).keys):
                    taken = update(labels).where(is_waiting, chosen)
                    self._connection.execute(taken.values(target=batch))
                self._count(batch, batch, int(early.is_known.sum()), early)
        for source in np.unique(earlier[earlier > 0]).tolist():
            self._copy_labels(source, batch, keys[earlier == source])

    def add_answers(self, batch: int, bundle: str, parquet: bytes, repeated: Array) -> None:
        """Store a service's answers, and index those whose rows are not among this batch's."""
        self._connection.execute(
            insert(answers).values(batch=batch, bundle=bundle, parquet=parquet)
        )
        self._insert(repeats, {"key": repeated}, batch=batch)

    def has_other_models(self, model: str) -> bool:
        """Whether any rows are stored for another base model."""
        query = select(batches.c.number).where(batches.c.model != model, batches.c.rows > 0)
        return self._connection.scalar(query.limit(1)) is not None

    def others_rows(self, model: str, keys: Array) -> Iterator[Rows]:
        """Other base models' rows that would share the labels of these ids."""
        if not (self._shared and self.has_other_models(model)):
            return
        for batch in np.unique(self._predictions(keys, batches.c.model != model)[1]).tolist():
            query = select(scores.c.parquet).where(scores.c.batch == batch)
            for parquet in self._connection.scalars(query).all():
                rows = from_parquet(parquet, f"batch {batch}")
                yield rows[np.isin(keys_of(rows.ids), keys)]

    def find(self, model: str, keys: Array, named: bool | None = None) -> tuple[Array, Array]:
        """The batch in which a base model scored each id and the hash of its scores, or zeros.

        It looks among the batches that `named` their model, or those that did not, or all.
        """
        only = [] if named is None else [batches.c.declared.is_not(None) == named]
        found = self._predictions(keys, batches.c.model == model, *only)
        _, batch, scores_hash = _aligned(keys, found, (0, 0, 0))
        return batch, scores_hash

    def labels_of(self, target: int, keys: Array, are_most: bool = False) -> NamedLabels:
        """The current label of some of a batch's ids. If they `are_most`, a scan is quicker."""
        query = select(*labels.c["key", "name", "labelled_at", "first_batch"])
        query = query.where(labels.c.target == target).order_by(labels.c.key, labels.c.batch)
        queries = [query] if are_most else list(map(query.where, self._among(labels, keys)))
        types = np.int64, object, np.float64, np.int64
        found = [np.array(*pair) for pair in zip(self._columns(queries, 4), types, strict=True)]
        return NamedLabels(keys, *_aligned(keys, found, (0, None, -np.inf, 0))[1:])

    def add_labels(
        self, batch: int, model: str, new: NamedLabels, only_later: bool = False
    ) -> tuple[int, int, int]:
        """Append labels. Returns how many are new, replace another class, and withdraw one.

        Of an id's labels the last counts, and one with no name withdraws the others. With
        `only_later`, it must also be later than the stored one. A label is new if it changes its
        id's class, or is that of a new row of this batch, as its `first_batch` says.
        """
        new = new.where(np.argsort(new.labelled_at, kind="stable"))
        new = new.where(last_of_each(new.keys))
        added, replaced, withdrawn = np.zeros((3, len(new.keys)), bool)
        for target, places in self._targets(model, new.keys):
            old = self.labels_of(target, (own := new.where(places)).keys)
            applies = old.labelled_at < (own.labelled_at if only_later else _NEVER)
            old, own, places = old.where(applies), own.where(applies), places[applies]
            is_changed = old.names != own.names
            is_new = is_changed | (own.first_batch == target) & (target == batch)
            own = own._replace(
                labelled_at=np.maximum(old.labelled_at, own.labelled_at),
                first_batch=np.where(is_new, batch, old.first_batch),
            )
            self.append_labels(target, batch, own, had=int(old.is_known.sum()))
            added[places] |= is_new & own.is_known
            replaced[places] |= is_changed & old.is_known & own.is_known
            withdrawn[places] |= old.is_known & ~own.is_known
        return int(added.sum()), int(replaced.sum()), int(withdrawn.sum())

    def append_labels(self, target: int, batch: int, new: NamedLabels, had: int = 0) -> None:
        """Write labels as they are, for rows of which so many `had` one."""
        columns = dict(zip(("key", "name", "labelled_at", "first_batch"), new, strict=True))
        self._insert(labels, columns, target=target, batch=batch)
        self._count(target, batch, int(new.is_known.sum()) - had, new)

    def add_sample(self, batch: int, keys: Array, inclusion: Array) -> None:
        """Note that some ids were drawn for labelling, with these chances."""
        last = last_of_each(keys)
        self._insert(samples, {"key": keys[last], "inclusion": inclusion[last]}, batch=batch)

    def inclusion(self, keys: Array) -> Array | None:
        """Each id's chance in the last sample that drew it, or 0; or None if none was drawn."""
        if self._connection.scalar(select(samples.c.key).limit(1)) is None:
            return None
        query = select(samples.c.key, samples.c.inclusion).order_by(samples.c.key, samples.c.batch)
        drawn, chances = self._columns(map(query.where, self._among(samples, keys)), 2)
        return _aligned(keys, [np.array(drawn), np.array(chances)], (0, 0))[1] if drawn else None

    def block_labels(self, batch: int, model: str, keys: Array) -> None:
        """Keep some rows unlabelled for good, since a label might be another row's."""
        self.add_labels(
            batch, model, NamedLabels.of(keys, np.full(len(keys), NO_LABEL), (), _NEVER)
        )

    def labelled_after(self, model: str, last_batch: int) -> Counter[int]:
        """For a model's batches up to one, how many rows got their class from a later batch."""
        own = batches.c.model == model, batches.c.number <= last_batch
        targets = select(batches.c.number).where(*own, batches.c.last_label > last_batch)
        if self._connection.scalar(targets.limit(1)) is None:
            return Counter()
        query = select(*labels.c["target", "key", "name", "first_batch"]).order_by(labels.c.batch)
        # Adding 0 keeps the planner to the index of `batch`, which selects far fewer rows.
        query = query.where(labels.c.batch > last_batch, (labels.c.target + 0).in_(targets))
        is_new = {
            (target, key): name is not None and first_batch > last_batch
            for target, key, name, first_batch in self._connection.execute(query)
        }
        return Counter(target for (target, _), counts in is_new.items() if counts)

    def drop_through(self, last_batch: int) -> None:
        """Delete the batches up to one, with their rows' labels and their unmatched ones."""
        for statement in (
            delete(labels).where(labels.c.target.between(1, last_batch)),
            delete(labels).where(labels.c.target <= UNMATCHED, labels.c.batch <= last_batch),
            delete(samples).where(samples.c.batch <= last_batch),
            delete(predictions).where(predictions.c.batch <= last_batch),
            delete(repeats).where(repeats.c.batch <= last_batch),
            delete(answers).where(answers.c.batch <= last_batch),
            delete(scores).where(scores.c.batch <= last_batch),
            delete(batches).where(batches.c.number <= last_batch),
        ):
            self._connection.execute(statement)

    def _predictions(self, keys: Array, *conditions: Any) -> list[Array]:
        """The key, batch and scores' hash of these ids' rows, each id's latest last."""
        query = select(predictions).where(predictions.c.batch == batches.c.number, *conditions)
        query = query.order_by(predictions.c.key, predictions.c.batch)
        queries = map(query.where, self._among(predictions, keys))
        return [np.array(column, np.int64) for column in self._columns(queries, 3)]

    def _targets(self, model: str, keys: Array) -> Iterator[tuple[int, Array]]:
        """Each batch with rows for some of these sorted keys, and the places of those keys."""
        found, targets, _ = self._predictions(keys, *self._sharing(model))
        places = np.searchsorted(keys, found)
        yield from ((one, places[targets == one]) for one in np.unique(targets).tolist())
        if len(unmatched := np.setdiff1d(np.arange(len(keys)), places)):
            yield UNMATCHED if self._shared else _waiting_for(model), unmatched

    def _sharing(self, model: str) -> list[Any]:
        """The conditions for a batch to share labels with a base model's."""
        return [] if self._shared else [batches.c.model == model]

    def _copy_labels(self, source: int, target: int, keys: Array) -> None:
        copies = select(literal(target), *labels.c[1:]).where(labels.c.target == source)
        for chosen in map(copies.where, self._among(labels, keys)):
            self._connection.execute(insert(labels).from_select(list(labels.c), chosen))
        copied = self.labels_of(target, keys)
        self._count(target, target, int(copied.is_known.sum()), copied)

    def _count(self, target: int, batch: int, gain: int, new: NamedLabels) -> None:
        first = min(new.first_batch[new.is_known].tolist(), default=None)
        self._connection.execute(
            update(batches)
            .where(batches.c.number == target)
            .values(
                last_label=batch,
                labelled=batches.c.labelled + gain,
                first_label=func.coalesce(batches.c.first_label, first),
            )
        )

    def _columns(self, queries: Iterable[Any], width: int) -> list[tuple[Any, ...]]:
        rows = [row for query in queries for row in self._connection.execute(query).all()]
        return list(zip(*rows, strict=True)) or [()] * width

    def _among(self, table: Table, keys: Array) -> Iterator[Any]:
        """Conditions that together select these keys. Sorted, they read each index page once."""
        distinct, column = np.unique(keys).tolist(), table.c.key
        for start in range(0, len(distinct), _AT_A_TIME):
            some = distinct[start : start + _AT_A_TIME]
            yield column == any_(_array(column, some)) if self._has_arrays else column.in_(some)

    def _insert(self, table: Table, columns: dict[str, Array], **constants: int) -> None:
        columns = columns | {name: np.full(len(columns["key"]), v) for name, v in constants.items()}
        order = np.argsort(columns["key"])
        for start in range(0, len(order), _AT_A_TIME):
            some = order[start : start + _AT_A_TIME]
            insert_columns(
                self._connection, table, [columns[c.name][some].tolist() for c in table.c]
            )


def insert_columns(connection: Connection, table: Table, columns: list[list[Any]]) -> None:
    """Insert rows of plain values, given by column. It is several times faster than `insert`."""
    if connection.dialect.name == "postgresql":
        arrays = (func.unnest(_array(*pair)) for pair in zip(table.c, columns, strict=True))
        connection.execute(insert(table).from_select(list(table.c), select(*arrays)))
    else:
        statement = str(insert(table).compile(connection))
        connection.exec_driver_sql(statement, list(zip(*columns, strict=True)))


def _array(column: Any, values: list[Any]) -> Any:
    return cast(values, ARRAY(column.type))


def _waiting_for(model: str) -> int:
    """The `target` of a label that waits for one base model's row."""
    return UNMATCHED - 1 - zlib.crc32(model.encode()) // 2


def _aligned(keys: Array, columns: list[Array], missing: tuple[Any, ...]) -> list[Array]:
    """For each key, the last row whose first column has it, or else the `missing` values."""
    last = last_of_each(columns[0])
    places = find_hashes(keys, columns[0][last])
    return [np.append(one[last], none)[places] for one, none in zip(columns, missing, strict=True)]
