"""The monitor's state: every production row and label taken in, and the checks so far.

A batch's files are written first, and count only once `state.json` lists them. So a kill at any
moment leaves either the old state or the new one. docs/formats.md describes the files.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from ..bundle import Bundle
from ..core.errors import InputError
from ..core.files import read_json, replacing, write_json
from ..core.formats import StoredFormat
from ..core.hashing import find_hashes, hash_rows, hash_text
from ..core.labels import NO_LABEL
from ..core.numerics import Array
from ..core.rows import Rows
from ..io.stored_rows import stream_rows, writing_rows
from ..lifecycle.history import Arrival, Period, Production, are_dates
from ..lifecycle.records import TIME_FORMAT, RunRecord
from .periods import Delivery, Group, in_periods


def _add_times(state: Any) -> Any:
    """Version 2 has the time of each delivery and check. A delivery gets that of its check."""
    for check in state["checks"]:
        check["at"] = datetime.strptime(check["time"], TIME_FORMAT).replace(tzinfo=UTC).timestamp()
    for batch in state["batches"]:
        later = (check["at"] for check in state["checks"] if check["batches"] >= batch["number"])
        batch["at"], batch["dates"] = next(later, time.time()), None
    return state


STATE_FORMAT = StoredFormat([_add_times])
FOLDER = Path(".calibrant/monitor")

_KEYS = np.dtype([("id", "<u8"), ("logits", "<u8"), ("label", "<i4")])


class Served(NamedTuple):
    """What the ledger must know of the versions that served its rows, by their numbers."""

    champion: int
    fetch: Callable[[int], Bundle]
    same_fit: Collection[int] = ()
    """Those that the champion was steered from."""
    rolled_back: Collection[int] = ()


class _Checked(RunRecord):
    batches: int
    """How many deliveries there were by then."""
    at: float


class _State(TypedDict):
    format_version: int
    batches: list[Delivery]
    files: dict[str, list[int]]
    checks: list[_Checked]


class Ledger:
    """The rows that one base model has produced. Another model's are kept, but never read."""

    def __init__(self, model: str, folder: Path = FOLDER) -> None:
        self._model, self._folder, path = model, folder, folder / "state.json"
        blank = _State(format_version=STATE_FORMAT.version, batches=[], files={}, checks=[])
        stored = read_json(path) if path.exists() else blank
        if not isinstance(stored, dict) or not stored.keys() >= blank.keys():
            raise InputError(f"{path} is damaged. Restore it, or delete {folder} to start afresh.")
        self._state: _State = STATE_FORMAT.upgraded(stored, stored["format_version"], path)
        self._state["format_version"] = STATE_FORMAT.version

    @property
    def checks(self) -> list[RunRecord]:
        """Every recorded check, the oldest first."""
        return list(self._state["checks"])

    def has_seen(self, path: Path, stamp: list[int]) -> bool:
        """Whether a file of this name, size and time has been taken in."""
        return bool(self._state["files"].get(path.as_posix()) == stamp)

    def has_content(self, digest: str) -> bool:
        """Whether a file with these bytes has been taken in, under any name."""
        return any(batch["digest"] == digest for batch in self._state["batches"])

    def mark_seen(self, path: Path, stamp: list[int]) -> None:
        """Note that a file needs no more reading, unless it changes."""
        self._state["files"][path.as_posix()] = stamp
        self._save()

    def add_rows(self, path: Path, digest: str, batches: Iterable[Rows]) -> Delivery:
        """Store the rows whose ids are new. Of the others, only the labels are of use."""
        known = _latest(self._keys(self._batches(), "rows"))
        fresh, repeats, times = [], [], [np.empty(0)]
        with writing_rows(self._file(self._next(), "parquet")) as writer:
            for rows in batches:
                keys = _make_keys(rows.ids, rows.labels, hash_rows(rows.logits))
                is_new = find_hashes(keys["id"], known["id"]) < 0
                writer.add(rows[is_new])
                fresh.append(keys[is_new])
                times += [] if rows.times is None else [rows.times[is_new]]
                repeats.append(keys[~is_new])
            repeated = np.concatenate(repeats)
            # Each earlier reading of a growing file may have cut one row's last number short.
            cuts = 1 + sum(batch["file"] == path.name for batch in self._batches())
            earlier = known[find_hashes(repeated["id"], known["id"])]
            differing = (earlier["logits"] != repeated["logits"]).sum()
            if differing > cuts:
                raise InputError(
                    f"{path}: {differing} of its ids came before with other scores. Give each "
                    "prediction an id of its own, or change model.version if the model is new."
                )
        return self._commit(path, digest, np.concatenate(fresh), repeated, _dates(times))

    def add_labels(self, path: Path, digest: str, ids: Array, labels: Array) -> Delivery:
        """Store late labels. They may come before their rows, and the last to arrive stands."""
        return self._commit(path, digest, np.empty(0, _KEYS), _make_keys(ids, labels, 0))

    def count_unknown(self, ids: Array) -> int:
        """How many of these ids no row has."""
        known = _latest(self._keys(self._batches(), "rows"))
        return int((find_hashes(hash_text(ids), known["id"]) < 0).sum())

    def backfills(self) -> list[Delivery]:
        """The deliveries since the last check whose rows are dated well before others."""
        late = (batch for group in self._groups() if group.is_backfill for batch in group.members)
        return [batch for batch in late if batch["number"] > self._checked()]

    def unchecked(self) -> tuple[int, int]:
        """How many rows, and labels, have arrived since the last check."""
        new = [b for b in self._batches() if b["number"] > self._checked()]
        return sum(batch["rows"] for batch in new), sum(batch["labels"] for batch in new)

    def production(self, served: Served) -> Production:
        """The rows by period.

        A rollback disowns the labels that had come by then, so their periods are left out.
        """
        checks, (rows, labels) = self._state["checks"], self.unchecked()
        spent = max(
            (c["batches"] for c in checks if c["champion"] in served.rolled_back), default=0
        )
        return Production(
            periods=partial(self._periods, served, spent),
            new_rows=rows - sum(batch["rows"] for batch in self.backfills()),
            new_labels=labels,
            now=time.time(),
            last_check=checks[-1]["at"] if checks else -np.inf,
        )

    def record(self, check: RunRecord, at: float) -> None:
        """Add a check to the history, which marks all present rows as checked."""
        self._state["checks"].append({**check, "batches": len(self._state["batches"]), "at": at})
        self._save()

    def _periods(self, served: Served, spent: int) -> Iterator[Period]:
        checks, batches = self._state["checks"], self._batches()
        late = _latest(self._keys(batches, "labels"))
        used = _latest(self._keys((b for b in batches if b["number"] <= spent), "labels"))
        new = _latest(self._keys((b for b in batches if b["number"] > self._checked()), "labels"))
        for place, members, is_backfill in self._groups():
            keys, is_new = self._keys(members, "rows"), place == len(checks)
            known = _labels(keys, late) != NO_LABEL
            if (
                min(batch["number"] for batch in members) <= spent
                and (_labels(keys, used) != NO_LABEL).any()
            ):
                continue
            number = served.champion if is_new else checks[place]["checked"]
            yield Period(
                read=partial(self._arrivals, members, late),
                rows=len(keys),
                labels=int(known.sum()),
                new_labels=int(
                    (known & (is_new | (find_hashes(keys["id"], new["id"]) >= 0))).sum()
                ),
                served_by=None if number == served.champion else partial(served.fetch, number),
                is_backfill=is_backfill,
                is_same_fit=number == served.champion or number in served.same_fit,
            )

    def _groups(self) -> list[Group]:
        ends = [check["batches"] for check in self._state["checks"]]
        return in_periods([batch for batch in self._batches() if batch["rows"]], ends)

    def _arrivals(self, batches: list[Delivery], late: Array) -> Iterator[Arrival]:
        for batch in batches:
            labels, start = _labels(self._keys([batch], "rows"), late), 0
            for rows in stream_rows(self._file(batch["number"], "parquet")):
                yield Arrival(replace(rows, labels=labels[start : start + len(rows)]), batch["at"])
                start += len(rows)

    def _checked(self) -> int:
        return self._state["checks"][-1]["batches"] if self._state["checks"] else 0

    def _commit(
        self, path: Path, digest: str, rows: Array, late: Array, dates: list[float] | None = None
    ) -> Delivery:
        batches = self._batches()
        known = _latest(
            np.concatenate([self._keys(batches, "rows"), self._keys(batches, "labels")])
        )
        late = late[(late["label"] != NO_LABEL) & (late["label"] != _labels(late, known, NO_LABEL))]
        # A file that has grown says its old labels again, which must not undo a correction.
        own = [batch for batch in batches if batch["file"] == path.name]
        said = _latest(np.concatenate([self._keys(own, "rows"), self._keys(own, "labels")]))
        late = late[late["label"] != _labels(late, said, NO_LABEL)]
        for kind, keys in (("rows", rows), ("labels", late)):
            with replacing(self._file(self._next(), f"{kind}.npy")) as new, new.open("wb") as file:
                np.save(file, keys)
        batch: Delivery = {
            "number": self._next(),
            "file": path.name,
            "digest": digest,
            "model": self._model,
            "rows": len(rows),
            "labels": int((rows["label"] != NO_LABEL).sum()) + len(late),
            "at": min(path.stat().st_mtime, time.time()),
            "dates": dates,
        }
        self._state["batches"].append(batch)
        self._save()
        return batch

    def _batches(self) -> list[Delivery]:
        return [batch for batch in self._state["batches"] if batch["model"] == self._model]

    def _keys(self, batches: Iterable[Delivery], kind: str) -> Array:
        stored = (np.load(self._file(batch["number"], f"{kind}.npy")) for batch in batches)
        return np.concatenate([np.empty(0, _KEYS), *stored])

    def _next(self) -> int:
        return len(self._state["batches"]) + 1

    def _file(self, number: int, ending: str) -> Path:
        return self._folder / f"{number:06d}.{ending}"

    def _save(self) -> None:
        write_json(self._folder / "state.json", self._state)


def _dates(times: list[Array]) -> list[float] | None:
    """A few stray rows do not date a file."""
    joined = np.concatenate(times)
    if not len(joined) or not are_dates(joined, time.time()):
        return None
    return list(np.quantile(joined, [0.05, 0.95]).tolist())


def _make_keys(ids: Array, labels: Array, logits: Array | int) -> Array:
    keys = np.empty(len(ids), _KEYS)
    keys["id"], keys["logits"], keys["label"] = hash_text(ids), logits, labels
    return keys


def _latest(keys: Array) -> Array:
    """The last entry for each id, sorted by id."""
    _, last = np.unique(keys["id"][::-1], return_index=True)
    return keys[::-1][last]


def _labels(keys: Array, known: Array, otherwise: int | None = None) -> Array:
    """Each key's label among the sorted `known`; failing that `otherwise`, or else its own."""
    places = find_hashes(keys["id"], known["id"])
    labels = keys["label"].astype(np.int64) if otherwise is None else np.full(len(keys), otherwise)
    labels[places >= 0] = known["label"][places[places >= 0]]
    return labels
