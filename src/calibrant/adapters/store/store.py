"""The one interface to what the loop remembers, on SQLite or PostgreSQL."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import (
    Executable,
    Integer,
    Row,
    case,
    cast,
    delete,
    func,
    insert,
    literal_column,
    or_,
    select,
    true,
    union,
    update,
)

from ...core.errors import InputError, listed, warn
from ...core.inputs.multilabel import from_texts
from ...core.names import NameIndex, class_key
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows
from ...engine.loop.periods import Checkpoint, PredictionBatch, Resemblances, Snapshot
from ...engine.loop.records import RunRecord
from ...engine.monitor.comparison import Comparison
from ..files.answers import Answers
from ..files.rows import from_parquet
from ..files.service_logs import LateLabels
from .database import Database, damaged
from .inbox import Inbox
from .rows import UNMATCHED, RowTables, keys_of
from .tables import (
    answers,
    batches,
    checks,
    events,
    labels,
    predictions,
    repeats,
    scores,
    sources,
    state,
)
from .uploads import Receipt, Upload, Uploader

_MOST_EVENTS, _DAY = 200, 86_400
_SCORED = batches.c.rows > 0


class RunState(NamedTuple):
    """How the scheduled flow stands. Times are in seconds since 1970."""

    cron: str | None = None
    scheduled: float | None = None
    """When that schedule was first started."""
    running: float | None = None
    """When the run that holds the flow's lock began, or the one that was killed while it did."""
    finished: float | None = None
    """When the monitor last ran to its end, whether or not there was anything to check."""
    failure: str | None = None
    """Why the last run failed, if it did."""


class Event(NamedTuple):
    """An alert."""

    number: int
    at: float
    kind: str
    text: str
    undelivered: str | None
    """Why the webhook has yet to take it."""
    is_refused: bool | None = None
    """Whether that is for good, so that it is not sent again."""


class Identity(NamedTuple):
    """Which store this is."""

    identity: str
    project: str | None
    settings: dict[str, Any] | None
    """The project's `monitor` section, for a reader that lacks its checkout."""


class StoredRow(NamedTuple):
    """What one batch has of one id."""

    received: float
    row: Rows | None
    """Its scores, if they came with this batch."""
    answers: Answers | None
    label: str | None
    labelled_at: float
    """When that was given or withdrawn, or -inf."""


class Counts(NamedTuple):
    """A base model's rows."""

    rows: int = 0
    labelled: int = 0
    set_aside: int = 0


class Store:
    """Production's predictions and labels, the monitor's checks, the alerts and the run state.

    These rules hold on every database:

    - Each call that writes is one transaction, and writers take turns.
    - Uploads are numbered in the order in which they are stored. A base model's check covers all
      before it.
    - Predictions belong to one base model, which scores an id once. They are never rewritten.
    - A label is a class's name, or a multi-label row's JSON. It serves every base model's row with
      its id, whichever comes first, unless it only says whether one model was right. A later
      upload's label replaces an earlier one's, unless it comes from a service's file and was given
      earlier.
    - Services append to the `inbox`, and only the flow turns that into batches.
    """

    def __init__(self, database: Database, create: bool = False) -> None:
        self.database = database.upgraded(create)
        self.inbox = Inbox(database)

    def identity(self) -> Identity:
        """Which store this is."""
        return Identity(*self._select(select(*state.c[Identity._fields]))[0])

    def set_identity(self, **changes: Any) -> None:
        """Change some of its fields."""
        self._write(update(state).values(changes))

    def last_batch(self) -> int:
        """How many batches it has ever stored."""
        return int(self._select(select(state.c.last_batch))[0][0])

    # Predictions and labels

    def add_predictions(
        self, model: str, upload: Upload, parts: Iterable[Rows], answered: Answers | None = None
    ) -> Receipt:
        """Store the rows whose ids are new to a base model. Of the others, take only the labels."""
        with self.database.writing() as connection:
            return Uploader(connection, model, upload).add_predictions(parts, answered)

    def add_labels(self, upload: Upload, late: LateLabels, model: str = "") -> Receipt:
        """Store labels. Those that say whether a `model` was right are for its rows alone."""
        with self.database.writing() as connection:
            return Uploader(connection, model, upload).add_labels(late)

    def batches_of(self, model: str, ids: Array) -> Array:
        """The batch that holds a base model's prediction for each id, or 0."""
        with self.database.reading() as connection:
            return RowTables(connection).find(model, keys_of(ids))[0]

    def has_scored(self, model: str, ids: Array) -> Array:
        """Which of these ids a base model has a prediction for."""
        return self.batches_of(model, ids) != 0

    def find(self, row_id: str) -> Iterator[StoredRow]:
        """Every batch with a prediction or an answer for an id, the earliest first."""
        key = int((keys := keys_of(np.array([row_id])))[0])
        having = union(*(select(t.c.batch).where(t.c.key == key) for t in (predictions, repeats)))
        query = select(batches.c.number, batches.c.model, batches.c.received, answers.c.parquet)
        query = query.outerjoin(answers, answers.c.batch == batches.c.number)
        query = query.where(batches.c.number.in_(having)).order_by(batches.c.number)
        for number, model, received, parquet in self._select(query):
            with self.database.reading() as connection:
                tables = RowTables(connection)
                first = int(tables.find(model, keys)[0][0])
                label = tables.labels_of(first, keys)
            row, answered = None, parquet and Answers.from_parquet(parquet).of_id(row_id)
            if first == number and not answered:
                found = (rows[rows.ids == row_id] for _, rows in self._parts(number))
                row = next(filter(len, found), None)
            if row or answered:
                yield StoredRow(
                    received, row, answered or None, label.names[0], label.labelled_at[0]
                )

    def early_label(self, row_id: str) -> tuple[str | None, float]:
        """The label that waits for an id's row, and when it was given; or None and -inf."""
        with self.database.reading() as connection:
            found = RowTables(connection).labels_of(UNMATCHED, keys_of(np.array([row_id])))
        return found.names[0], found.labelled_at[0]

    def answered_by(self, after: int) -> tuple[set[str], set[str], set[int]]:
        """For the batches after one: their sources, their bundles, and their checks' versions."""
        return (
            self._distinct(select(batches.c.source).where(batches.c.number > after)),
            self._distinct(select(answers.c.bundle).where(answers.c.batch > after)),
            self._distinct(select(checks.c.checked).where(checks.c.last_batch > after)),
        )

    def declared_names(self) -> dict[str, str]:
        """The base model that each `model_version` in an upload of predictions was taken for."""
        query = select(batches.c.declared, batches.c.model).distinct()
        return dict(map(tuple, self._select(query.where(batches.c.declared.is_not(None), _SCORED))))

    def counts(self) -> dict[str, Counts]:
        """What is stored for each base model."""
        aside = case((batches.c.resembles.is_(None), 0), else_=batches.c.rows)
        totals = map(func.sum, (batches.c.rows, batches.c.labelled, aside))
        found = self._select(select(batches.c.model, *totals).group_by(batches.c.model))
        return {model: Counts(*map(int, sums)) for model, *sums in found}

    def unmatched_labels(self) -> int:
        """How many labels wait for a row with their id."""
        latest = func.max(labels.c.batch)
        latest_named = func.max(case((labels.c.name.is_not(None), labels.c.batch)))
        waiting = select(labels.c.key).where(labels.c.target <= UNMATCHED).group_by(labels.c.key)
        query = select(func.count()).select_from(waiting.having(latest == latest_named).subquery())
        return int(self._select(query)[0][0])

    def snapshot(self, model: str, other_classes: Sequence[str] = ()) -> Snapshot:
        """What the loop needs of a base model. Its rows are read when they are asked for.

        A label that is none of a row's classes counts only if it is among the `other_classes`.
        """
        marks = select(checks.c.last_batch, checks.c.at, checks.c.checked, checks.c.champion)
        marks = marks.where(checks.c.model == model).order_by(checks.c.number)
        own = select(batches).where(batches.c.model == model, _SCORED).order_by(batches.c.number)
        with self.database.reading() as connection:
            past = [Checkpoint(*row) for row in connection.execute(marks)]
            checked = past[-1].last_batch if past else 0
            stored = connection.execute(own).all()
            later = RowTables(connection).labelled_after(model, checked)
        return Snapshot(
            batches=[
                _batch(row, row.labelled if row.number > checked else later[row.number])
                for row in stored
            ],
            read=partial(self._read, {}, other_classes),
            now=time.time(),
            checks=past,
        )

    def expired(self, moment: float) -> tuple[int, int]:
        """The last of the checked batches that were stored before a moment, and all their rows."""
        with self.database.reading() as connection:
            last = connection.scalar(select(func.max(checks.c.last_batch))) or 0
            recent = select(func.min(batches.c.number)).where(batches.c.stored >= moment)
            last = min(last, (connection.scalar(recent) or last + 1) - 1)
            rows = select(func.sum(batches.c.rows)).where(batches.c.number <= last)
            return last, int(connection.scalar(rows) or 0)

    def drop_before(self, moment: float) -> int:
        """Delete those batches, and count their rows."""
        last, rows = self.expired(moment)
        with self.database.writing() as connection:
            if connection.scalar(select(batches.c.number).where(batches.c.number <= last).limit(1)):
                RowTables(connection).drop_through(last)
        return rows

    # Where uploads come from

    def revisions(self) -> dict[str, str]:
        """The revision of each source's last upload."""
        return dict(map(tuple, self._select(select(sources.c.name, sources.c.revision))))

    def times_received(self, digest: str) -> list[float]:
        """When uploads with these contents were received, from any source."""
        query = select(batches.c.received).where(batches.c.digest == digest)
        return [received for (received,) in self._select(query)]

    def skip(self, upload: Upload) -> None:
        """Note the revision of an upload that adds nothing."""
        with self.database.writing() as connection:
            Uploader(connection, "", upload).note_source()

    def forget_sources(self, names: Collection[str]) -> None:
        """Let later uploads from sources of these names count as unrelated to the earlier ones."""
        with self.database.writing() as connection:
            for name in names:
                connection.execute(delete(sources).where(sources.c.name == name))

    # Checks

    def add_check(
        self, model: str, record: RunRecord, at: float, resembles: Resemblances | None = None
    ) -> None:
        """Add a check, which marks a model's batches so far as checked, and sets some aside."""
        values = {"checked": record["checked"], "champion": record["champion"], "record": record}
        last = select(state.c.last_batch).scalar_subquery()
        with self.database.writing() as connection:
            connection.execute(insert(checks).values(model=model, last_batch=last, at=at, **values))
            for number, other in (resembles or {}).items():
                chosen = update(batches).where(batches.c.number == number)
                connection.execute(chosen.values(resembles=other))

    def forget_checks(self) -> int:
        """Delete them all, so that every batch is new, and count them."""
        with self.database.writing() as connection:
            return connection.execute(delete(checks)).rowcount

    def checks(self, most: int, model: str | None = None) -> list[RunRecord]:
        """The latest checks, of one base model or of all, the oldest first."""
        query = select(checks.c.record).order_by(checks.c.number.desc()).limit(most)
        query = query if model is None else query.where(checks.c.model == model)
        return [record for (record,) in reversed(self._select(query))]

    def timeline(self, most: int, model: str | None = None, days: int = 0) -> list[RunRecord]:
        """The same with their exact times, and the last check of each of the latest `days`.

        So it reads a bounded number of records, however long and often the monitor has run.
        """
        own = true() if model is None else checks.c.model == model
        newest_first = select(checks.c.number).where(own).order_by(checks.c.number.desc())
        chosen = [checks.c.number.in_(newest_first.limit(most))]
        if days:
            start = (self.last_check(model) or 0) - days * _DAY
            daily = select(func.max(checks.c.number)).where(own, checks.c.at > start)
            day = cast(checks.c.at / literal_column(f"{_DAY}.0"), Integer)
            chosen.append(checks.c.number.in_(daily.group_by(day)))
        query = select(checks.c.record, checks.c.at).where(or_(*chosen)).order_by(checks.c.number)
        return [record | {"at": at} for record, at in self._select(query)]

    def last_check(self, model: str | None = None) -> float | None:
        """When the latest check ran, of one base model or of any."""
        query = select(func.max(checks.c.at))
        return self._select(query if model is None else query.where(checks.c.model == model))[0][0]

    def comparisons(self) -> list[Comparison]:
        """How base models compared, as the flow last found."""
        return self._select(select(state.c.comparisons))[0][0] or []

    def set_comparisons(self, comparisons: Sequence[Comparison]) -> None:
        """Replace those."""
        self._write(update(state).values(comparisons=comparisons))

    # Alerts and runs

    def add_event(self, at: float, kind: str, text: str, undelivered: str | None) -> int:
        """Add an alert, keep only the latest, and return its number."""
        values = {"at": at, "kind": kind, "text": text, "undelivered": undelivered}
        with self.database.writing() as connection:
            number = connection.scalar(insert(events).values(values).returning(events.c.number))
            connection.execute(delete(events).where(events.c.number <= number - _MOST_EVENTS))
        return int(number)

    def mark_delivery(self, event: Event) -> None:
        """Note that the webhook took an alert, or why it did not."""
        chosen = update(events).where(events.c.number == event.number)
        self._write(chosen.values(undelivered=event.undelivered, is_refused=event.is_refused))

    def events(self) -> list[Event]:
        """The alerts, the oldest first."""
        return [Event(*row) for row in self._select(select(events).order_by(events.c.number))]

    def run_state(self) -> RunState:
        """How the scheduled flow stands."""
        return RunState(*self._select(select(*state.c[RunState._fields]))[0])

    def set_run_state(self, **changes: str | float | None) -> None:
        """Change some of its fields."""
        self._write(update(state).values(changes))

    def _read(
        self,
        joined: dict[tuple[int, int], tuple[Array, Array, Array | None]],
        other_classes: Sequence[str],
        batch: PredictionBatch,
    ) -> Iterator[tuple[Rows, Array]]:
        """A batch's rows. The loop reads them several times, so labels are `joined` just once."""
        for part, rows in self._parts(batch.number):
            if other_classes:
                rows = replace(rows, schema=rows.schema.with_other_classes(other_classes))
            if batch.labelled and (batch.number, part) not in joined:
                joined[batch.number, part] = self._labels(batch, rows)
            unlabelled = rows.truth, np.zeros(len(rows)), None
            truth, times, inclusion = joined.get((batch.number, part), unlabelled)
            rows = rows.with_indicators(truth) if truth.ndim > 1 else replace(rows, labels=truth)
            yield replace(rows, inclusion=inclusion), times

    def _parts(self, batch: int) -> Iterator[tuple[int, Rows]]:
        own = scores.c.batch == batch
        for (part,) in self._select(select(scores.c.part).where(own).order_by(scores.c.part)):
            [(parquet,)] = self._select(select(scores.c.parquet).where(own, scores.c.part == part))
            try:
                rows = from_parquet(parquet, f"batch {batch}")
            except InputError as error:
                raise damaged(self.database.name, error) from None
            yield part, rows

    def _labels(self, batch: PredictionBatch, rows: Rows) -> tuple[Array, Array, Array | None]:
        """Each row's label among its own classes, when that was given, and any `inclusion`."""
        with self.database.reading() as connection:
            tables, keys = RowTables(connection), keys_of(rows.ids)
            found = tables.labels_of(batch.number, keys, are_most=2 * len(rows) > batch.rows)
            inclusion = tables.inclusion(keys)
        if rows.schema.is_multilabel:
            return (
                from_texts(found.names.tolist(), rows.schema.classes),
                found.labelled_at,
                inclusion,
            )
        classes = NameIndex(rows.schema.label_names, class_key)  # models may spell them differently
        names = set(found.names) - {None}
        positions = {name: at for name in names if (at := classes.find(name)) is not None}
        if others := names - positions.keys():
            warn(
                f"Labels of {listed(sorted(others))} are left out: the rows have no such class. To "
                "count them as errors, list them in data.other_classes."
            )
        labels = np.array([positions.get(name, NO_LABEL) for name in found.names])
        return labels, found.labelled_at, inclusion

    def _select(self, query: Executable) -> list[Row[*tuple[Any, ...]]]:
        with self.database.reading() as connection:
            return list(connection.execute(query))

    def _distinct(self, query: Any) -> set[Any]:
        return {value for (value,) in self._select(query.distinct())}

    def _write(self, statement: Executable) -> None:
        with self.database.writing() as connection:
            connection.execute(statement)


def _batch(row: Row[*tuple[Any, ...]], new_labels: int) -> PredictionBatch:
    """A date in the future would make every later batch seem a backfill."""
    dates = row.first_date and (min(row.first_date, row.stored), min(row.last_date, row.stored))
    return PredictionBatch(
        row.number,
        row.rows,
        row.received,
        row.labelled,
        new_labels,
        row.first_label,
        dates,
        row.source,
        row.declared is not None,
        row.resembles,
    )
