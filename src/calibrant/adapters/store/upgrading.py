"""Making a ledger, and bringing forward one that an earlier release kept in JSON."""

import json
import sqlite3
import time
from collections import defaultdict
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ...core.durations import TIME_FORMAT
from ...core.numerics import Array
from ...core.persistence import StoredFormat, read_json, replacing, write_bytes
from ...engine.loop.records import RunRecord
from .database import DATABASE, TABLES, damaged
from .entries import Entries


def _add_times(state: Any) -> Any:
    """Version 2 has the time of each delivery and check. A delivery gets that of its check."""
    for check in state["checks"]:
        check["at"] = datetime.strptime(check["time"], TIME_FORMAT).replace(tzinfo=UTC).timestamp()
    for batch in state["batches"]:
        later = (check["at"] for check in state["checks"] if check["batches"] >= batch["number"])
        batch["at"], batch["dates"] = next(later, time.time()), None
    return state


STATE_FORMAT = StoredFormat([_add_times, lambda state: state])
"""Version 3 holds the same in SQLite."""

_MARK = {"format_version": STATE_FORMAT.version, "batches": [], "files": {}, "checks": []}
"""All that is left in `state.json`. Its keys make an earlier Calibrant ask to be upgraded."""


def prepare(folder: Path) -> bool:
    """See that the folder holds a ledger of today's version. Returns whether one was migrated.

    Writing `state.json` completes it, so after a kill it begins again.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "upgrade.lock"):
        state = _read_state(path := folder / "state.json")
        if state and state["format_version"] == STATE_FORMAT.version:
            return False
        if state or not (folder / DATABASE).exists():
            _create(folder, state or _MARK)
        write_bytes(path, json.dumps(_MARK).encode(), durable=True)
        for file in folder.glob("*.npy"):
            file.unlink()
        return state is not None


def insert_check(database: sqlite3.Connection, check: RunRecord, last: int, at: float) -> None:
    """Add a check, which saw the deliveries up to the `last`."""
    database.execute(
        "INSERT INTO checks VALUES (NULL, ?, ?, ?, ?, ?)",
        (last, at, check["checked"], check["champion"], json.dumps(check)),
    )


def _read_state(path: Path) -> Any:
    if not path.exists():
        return None
    try:
        state = read_json(path)
    except ValueError:
        raise damaged(path, "it is not valid JSON") from None
    if not isinstance(state, dict) or not state.keys() >= _MARK.keys():
        raise damaged(path, "it lacks a part")
    return STATE_FORMAT.upgraded(state, state["format_version"], path)


def _create(folder: Path, state: Any) -> None:
    with (
        replacing(folder / DATABASE, durable=True) as temporary,
        closing(sqlite3.connect(temporary)) as database,
        database,
    ):
        database.executescript(f"PRAGMA synchronous = OFF; {TABLES}")
        database.row_factory = sqlite3.Row
        _copy(state, database, folder)


def _copy(state: Any, database: sqlite3.Connection, folder: Path) -> None:
    """Take the old deliveries in again, in their order, so that each keeps its number."""
    by_name = defaultdict(list)
    for batch in state["batches"]:
        by_name[batch["file"]].append(batch["number"])
        entries, (rows, late) = (
            Entries(database, folder, batch["model"]),
            _keys(folder, batch["number"]),
        )
        number = entries.open_delivery(batch["file"], batch["digest"], batch["at"], batch["at"])
        entries.add_rows(number, rows, batch["at"])
        entries.add_labels(number, late, batch["at"])
        entries.close_delivery(number, batch["rows"], batch["labels"], batch["dates"])
    for name, stamp in state["files"].items():
        said = [keys for number in by_name[Path(name).name] for keys in _keys(folder, number)]
        held = np.concatenate(said) if said else None
        Entries(database, folder, "").note_reading(Path(name), stamp, held)
    for check in state["checks"]:
        last, at = check.pop("batches"), check.pop("at")
        insert_check(database, check, last, at)


def _keys(folder: Path, number: int) -> list[Array]:
    """Those of a delivery's rows, and those of its late labels."""
    loaded = []
    for file in (folder / f"{number:06d}.{kind}.npy" for kind in ("rows", "labels")):
        try:
            loaded.append(np.load(file))
        except (ValueError, EOFError, FileNotFoundError) as error:
            raise damaged(file, error) from None
    return loaded
