"""Storing one upload so that nothing counts twice, though its source may repeat itself.

A log that grows is sent whole each time. So each source's last contents are kept, and what it
repeats is passed over: an old label must not undo a correction that came in between.
"""

import os
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection, delete, insert, select, update

from ...core.errors import InputError
from ...core.hashing import find_hashes
from ...core.inputs.labels import CONFIDENCE_CLASSES
from ...core.inputs.multilabel import named_labels
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows
from ...engine.monitor.comparison import are_unrelated
from ...engine.monitor.history import TIME_ZONES, are_dates
from ..files.answers import Answers
from ..files.service_logs import LateLabels
from .rows import NamedLabels, RowTables, keys_of, last_of_each, scores_hashes
from .tables import batches, sources, state

CONTENTS = np.dtype([("key", "<i8"), ("scores", "<i8"), ("label", "<i8")])
"""What an upload says of a row: hashes of its id, its scores and its class's name, or 0."""


class Upload(NamedTuple):
    """Where some predictions or labels come from."""

    source: str
    """The sender's name for a series of uploads, each of which may repeat the one before."""
    revision: str
    """Any text that changes when the source's contents do, like an ETag."""
    digest: str
    """A hash of the contents."""
    received: float
    """When they were first available, in seconds since 1970."""
    declared: str | None = None
    """The base model that the sender named, if it named one."""
    is_latest: bool = False
    """Whether its labels are known to have come after all that are stored, whatever their times."""


class Receipt(NamedTuple):
    """What an upload added."""

    rows: int
    labels: int
    replaced: int = 0
    """Labels that replace earlier ones."""
    withdrawn: int = 0
    reused_ids: int = 0
    """Rows that were left out because their ids had come with other scores."""
    future_rows: int = 0
    """New rows that are dated over a day ahead."""


def source_name(name: str | bytes) -> str:
    """A file's name as text that any database takes, whatever its bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def contents_of(keys: Array, scores: Array | int, labels: Array, classes: Iterable[str]) -> Array:
    """The `CONTENTS` of some rows, whose labels are positions among the classes."""
    contents = np.empty(len(keys), CONTENTS)
    contents["key"], contents["scores"] = keys, scores
    contents["label"] = np.append(keys_of(np.array([*classes], np.str_)), 0)[
        labels
    ]  # NO_LABEL is -1
    return contents


class Uploader:
    """Stores one upload for one base model, within a transaction."""

    def __init__(self, connection: Connection, model: str, upload: Upload) -> None:
        self._connection, self._model, self._upload = connection, model, upload
        last = connection.execute(select(sources).where(sources.c.name == upload.source)).first()
        self._uploads: int = last.uploads if last else 0
        self._answers: int = (last.answers if last else None) or 0
        self._before = np.frombuffer(last.contents if last else b"", CONTENTS)

    def add_predictions(self, parts: Iterable[Rows], answers: Answers | None = None) -> Receipt:
        """An upload that reuses ids for other scores is refused.

        A service's log holds many callers' rows, so from that only those rows are left out.
        """
        number, seen, times, classes = self._open_batch(), [], [np.empty(0)], list[str]()
        for part, rows in enumerate(parts):
            keys, (positions, names) = keys_of(rows.ids), named_labels(rows)
            contents = contents_of(keys, scores_hashes(rows), positions, names)
            positions = np.where(positions == NO_LABEL, NO_LABEL, positions + len(classes))
            classes += names
            tables = self._tables(rows.schema.classes)
            first, is_new = _first_scores(contents, self._stored_scores(tables, contents))
            is_repeat = self._is_repeat(contents, "scores")  # even if retention has dropped it
            is_repeat |= self._went_to_another_model(tables, rows, contents["key"])
            if (is_new := is_new & ~is_repeat).any():
                self._refuse_recycled_ids(tables, rows[is_new])
                tables.add_scores(number, part, self._model, rows[is_new])
                times += [] if rows.times is None else [rows.times[is_new]]
            seen.append((contents, positions, is_new, (first != contents["scores"]) & ~is_repeat))
        contents, positions, is_new, differs = map(np.concatenate, zip(*seen, strict=True))

        # Each earlier upload of a growing file may have cut one row's last number short.
        is_log = rows.versions is not None
        if differs.sum() > 1 + self._uploads and not is_log:
            raise InputError(
                f"{self._upload.source}: {differs.sum()} of its ids came before with other scores. "
                "Give each prediction an id of its own. If the scores are another base model's, "
                "name it in a model_version column."
            )
        reused = contents["key"][differs & is_log]
        tables.block_labels(number, self._model, reused)

        labels = NamedLabels.of(contents["key"], positions, classes, self._upload.received)
        labels = labels._replace(first_batch=np.where(is_new, number, 0))
        labels = labels.where(labels.is_known & (is_new | ~self._is_repeat(contents, "label")))
        added, *_ = tables.add_labels(number, self._model, labels)
        dates = _dates_among(np.concatenate(times))
        self._set(number, rows=int(is_new.sum()), labels=added, **_span(dates))
        if answers and len(unread := answers.after(self._answers)):
            repeated = np.setdiff1d(keys_of(unread.ids), contents["key"][is_new])
            tables.add_answers(number, unread.bundle, unread.to_parquet(), repeated)
            self._answers = len(answers)
        self.note_source(contents)
        future = int((dates > time.time() + TIME_ZONES).sum())
        return Receipt(int(is_new.sum()), added, reused_ids=len(reused), future_rows=future)

    def add_labels(self, late: LateLabels) -> Receipt:
        """Labels with times need no memory of their source, since only a later one counts."""
        number, keys, has_times = self._open_batch(), keys_of(late.ids), late.times is not None
        contents = contents_of(keys, 0, late.labels, late.classes)
        at = self._upload.received if late.times is None else late.times
        labels = NamedLabels.of(keys, late.labels, late.classes, at)
        if not has_times:  # so it is a file, in which a blank says nothing
            labels = labels.where(labels.is_known & ~self._is_repeat(contents, "label"))
        tables, only_later = self._tables(late.classes), has_times and not self._upload.is_latest
        added, replaced, withdrawn = tables.add_labels(number, self._model, labels, only_later)
        if late.inclusion is not None:
            tables.add_sample(number, keys, late.inclusion)
        self._set(number, labels=added)
        self.note_source(None if has_times else contents)
        return Receipt(0, added, replaced, withdrawn)

    def note_source(self, contents: Array | None = None) -> None:
        """Remember the source's revision, and its contents if they are given."""
        kept = self._before if contents is None else contents[last_of_each(contents["key"])]
        name, revision = self._upload.source, self._upload.revision
        counts = {"uploads": self._uploads + 1, "answers": self._answers}
        self._connection.execute(delete(sources).where(sources.c.name == name))
        self._connection.execute(
            insert(sources).values(name=name, revision=revision, contents=kept.tobytes(), **counts)
        )

    def _tables(self, classes: tuple[str, ...]) -> RowTables:
        return RowTables(self._connection, shared=classes != CONFIDENCE_CLASSES)

    def _stored_scores(self, tables: RowTables, contents: Array) -> Array:
        """The hash of the scores that each id already has, or 0.

        Among several models, an unnamed row may be another's. So it and a named row with the same
        id are two rows, unless their scores are equal.
        """
        keys, is_named = contents["key"], self._upload.declared is not None
        if not tables.has_other_models(self._model):
            return tables.find(self._model, keys)[1]
        alike, unlike = (tables.find(self._model, keys, n)[1] for n in (is_named, not is_named))
        return np.where(unlike == contents["scores"], unlike, alike)

    def _went_to_another_model(self, tables: RowTables, rows: Rows, keys: Array) -> Array:
        """Which unnamed rows their source gave before a switch, in any order of the classes."""
        is_same = np.zeros(len(rows), bool)
        known = keys[:0] if self._upload.declared else np.intersect1d(keys, self._before["key"])
        for part in tables.others_rows(self._model, known) if len(known) else ():
            if part.logits.shape[1] == rows.logits.shape[1]:
                _, here, there = np.intersect1d(rows.ids, part.ids, return_indices=True)
                ours, theirs = np.sort(rows.logits[here]), np.sort(part.logits[there])
                is_same[here] |= np.isclose(ours, theirs, atol=1e-5).all(axis=1)
        return is_same

    def _refuse_recycled_ids(self, tables: RowTables, rows: Rows) -> None:
        """An id's label serves every base model, so under each the id must be the same row's."""
        if are_unrelated(rows, tables.others_rows(self._model, keys_of(rows.ids))):
            raise InputError(
                f"{self._upload.source}: Another base model has scored its ids, but the two "
                "models' scores for them are unrelated. Models share an id's label, so "
                "if these are other rows, give them new ids. If not, check the scores."
            )

    def _open_batch(self) -> int:
        following = update(state).values(last_batch=state.c.last_batch + 1)
        number = self._connection.execute(following.returning(state.c.last_batch)).scalar_one()
        origin = self._upload._asdict() | {"stored": time.time()}
        del origin["revision"], origin["is_latest"]
        counts = {"rows": 0, "labels": 0, "labelled": 0}
        self._connection.execute(
            insert(batches).values(number=number, model=self._model, **origin, **counts)
        )
        return int(number)

    def _set(self, number: int, **values: object) -> None:
        self._connection.execute(update(batches).where(batches.c.number == number).values(values))

    def _is_repeat(self, contents: Array, field: str) -> Array:
        """Which rows have the same value of a field as their source gave them before."""
        if not len(self._before):
            return np.zeros(len(contents), bool)
        places = find_hashes(contents["key"], self._before["key"])
        return (places >= 0) & (self._before[field][places] == contents[field])


def _first_scores(contents: Array, stored: Array) -> tuple[Array, Array]:
    """The scores that each id first came with, and which rows are the first of their ids."""
    _, first, which = np.unique(contents["key"], return_index=True, return_inverse=True)
    is_new = (stored == 0) & (first[which] == np.arange(len(contents)))
    return np.where(stored == 0, contents["scores"][first[which]], stored), is_new


def _dates_among(times: Array) -> Array:
    return times if are_dates(times, time.time()) else times[:0]


def _span(dates: Array) -> dict[str, float]:
    """A few stray rows do not date a batch."""
    if not len(dates):
        return {}
    first, last = np.quantile(dates, [0.05, 0.95]).tolist()
    return {"first_date": first, "last_date": last}
