"""Taking production's files into the ledger, setting bad ones aside, and dropping old ones."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path

import numpy as np

from ...core.errors import InputError
from ...core.persistence import shortened, write_text
from ...core.rows import Rows
from ...engine.config.data import DataSettings
from ...model.bundle.bundle import Bundle
from ..files.predictions.production import (
    ROWS_IN_A_PREFIX,
    id_prefix,
    prefix_from,
    read_labels,
    rows_for,
    where_present,
)
from ..files.service_logs import is_log, logged_version
from ..files.tables.parquet_format import LOG
from ..store.database import LedgerError
from ..store.entries import Incoming, Stamp, stamp_of
from ..store.ledger import Ledger

REJECTED = "rejected"

_REASON = ".reason.txt"
_UNFINISHED = (".tmp", ".part", ".partial", ".crdownload")
_QUIET_SECONDS = 2.0
_MOST_LINES = 10


@dataclass
class Intake:
    """One pass over the incoming folder."""

    folder: Path
    ledger: Ledger
    bundle: Bundle
    settings: DataSettings
    other_models: Collection[int] = ()
    """The versions that were fitted for other base models than the bundle."""
    taken: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    """What was left out, and why."""
    _unmatched: list[str] = field(default_factory=list)

    def run(self) -> None:
        """Read each new or changed file, the oldest first.

        A good file stays where it is, so one that was still growing is simply read again.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        present, seen = dict(_files_in(self.folder, but=REJECTED)), self.ledger.files_seen()
        if gone := seen.keys() - present.keys():
            self.ledger.forget_files(gone)
        new = sorted((stamp[1], name) for name, stamp in present.items() if seen.get(name) != stamp)
        paths = self._without_delta_tables([Path(name) for _, name in new])
        others = {path for path in paths if logged_version(path) in self.other_models}
        for path in (path for path in paths if path not in others):
            try:
                if (file := _once_quiet(path)) is None:
                    self.taken.append(
                        f"{path.name} is still being written, and waits for the next run."
                    )
                else:
                    self.taken.append(self._take(file))
            except (InputError, FileNotFoundError, PermissionError) as error:
                if not _is_fault_of(path, error):
                    raise
                if path.exists():
                    place = _set_aside(path, self.folder, error)
                    self.refused.append(f"Set {path.name} aside in {place}: {error}")

        if others:
            self.taken.append(f"{len(others):,} log(s) of another base model wait until it serves.")
        if unknown := (~self.ledger.knows(np.array(self._unmatched, np.str_))).sum():
            self.taken.append(f"{unknown:,} of the new labels' ids match no row yet.")

    def summary(self) -> list[str]:
        """What was taken: a line a file, unless there were many."""
        more = len(self.taken) - _MOST_LINES
        return [f"Read {more:,} files, and then these:"] * (more > 0) + self.taken[-_MOST_LINES:]

    def _without_delta_tables(self, paths: list[Path]) -> list[Path]:
        """Their files are left where they are, since some may hold overwritten rows."""
        folders = {folder for path in paths for folder in path.parents}
        tables = {folder for folder in folders if (folder / LOG).is_dir()}
        self.refused += [
            f"{table} is a Delta table, and is not read. Write its new rows as plain files."
            for table in sorted(tables)
        ]
        return [path for path in paths if tables.isdisjoint(path.parents)]

    def _take(self, file: Incoming) -> str:
        path, copies = file.path, self.ledger.copies_of(file)
        settings = where_present(path, self.settings)
        late = read_labels(path, settings, self.bundle.schema)
        # The same labels may come again to undo a correction, unless the file was only renamed.
        if any(late is None or copy.at == file.at for copy in copies):
            self.ledger.mark_seen(file)
            return f"{path.name} has come before, and adds nothing."
        replaced = 0
        if late:
            batch, replaced = self.ledger.add_labels(file, late)
            self._unmatched += late.ids[~self.ledger.knows(late.ids)].tolist()
        else:
            batch, reused = self.ledger.add_rows(file, self._with_lasting_ids(path, settings))
            if reused:
                self.refused.append(
                    f"{reused:,} row(s) of {path.name} reuse an id for other scores. They are left "
                    "out, and those ids take no label. Give each prediction an id of its own."
                )
        counts = f"{batch.rows:,} new rows and {batch.labels:,} new labels"
        remark = f", of which {replaced:,} replace earlier ones" if replaced else ""
        return f"Took in {path.name}: {counts}{remark}."

    def _with_lasting_ids(self, path: Path, settings: DataSettings) -> Iterator[Rows]:
        batches = rows_for(self.bundle.contract, path, settings)
        first = next(batches)
        prefix = id_prefix(self.bundle.contract, path, settings, first)
        first = self._as_first_known(first.with_id_prefix(prefix)) if prefix else first
        every = chain([first], (rows.with_id_prefix(prefix) for rows in batches))
        return (replace(rows, keys=None) for rows in every)

    def _as_first_known(self, rows: Rows) -> Rows:
        """A file without ids had other prefixes while it was very short. Those rows keep them."""
        lengths = range(min(len(rows), ROWS_IN_A_PREFIX) - 1, 0, -1)
        prefixes = [prefix_from(rows.logits[:length]) for length in lengths]
        last_ids = [f"{prefix}{n - 1}" for prefix, n in zip(prefixes, lengths, strict=True)]
        ids = rows.ids.copy()
        for at in np.flatnonzero(self.ledger.knows(np.array(last_ids, np.str_))):
            ids[: lengths[at]] = [f"{prefixes[at]}{place}" for place in range(lengths[at])]
        return replace(rows, ids=ids)


def drop_old(folder: Path, ledger: Ledger, seconds: float) -> int:
    """After an intake, drop what is older, with the services' own logs of it. Returns the rows."""
    moment = time.time() - seconds
    for name, stamp in _files_in(folder, but=REJECTED):
        if stamp[1] < 1e9 * moment and is_log(Path(name)):
            Path(name).unlink()
    return ledger.drop_before(moment)


def rejected_files(folder: Path) -> dict[Path, str]:
    """The files that are still set aside, with their reasons, the newest first."""
    reasons = sorted((folder / REJECTED).glob(f"*{_REASON}"), key=lambda path: -stamp_of(path)[1])
    files = {path.with_name(path.name.removesuffix(_REASON)): path for path in reasons}
    return {file: path.read_text("utf-8").strip() for file, path in files.items() if file.exists()}


def _files_in(folder: Path, but: str = "") -> Iterator[tuple[str, Stamp]]:
    for entry in list(os.scandir(folder)):
        if entry.name == but or entry.name.startswith((".", "_", "~$")):
            continue
        with suppress(FileNotFoundError):  # its writer has just moved it
            if entry.is_dir(follow_symlinks=False):
                yield from _files_in(Path(entry.path))
            elif entry.is_file() and not entry.name.endswith(_UNFINISHED):
                yield entry.path.replace(os.sep, "/"), stamp_of(entry)


def _once_quiet(path: Path) -> Incoming | None:
    """The file, unless it is still changing. A service's log is whole at every moment."""
    stamp = stamp_of(path)
    wait = min(stamp[1] / 1e9 + _QUIET_SECONDS - time.time(), _QUIET_SECONDS)
    if wait > 0 and not is_log(path):
        time.sleep(wait)
        if stamp_of(path) != stamp:
            return None
    return Incoming.of(path)


def _is_fault_of(path: Path, error: Exception) -> bool:
    """A fault of the ledger's own must not cost a good file its place."""
    if isinstance(error, OSError):
        return str(error.filename) == str(path)
    return not isinstance(error, LedgerError)


def _set_aside(path: Path, folder: Path, error: Exception) -> Path:
    name = shortened(path.name)
    targets = (folder / REJECTED / (f"{n}-{name}" if n > 1 else name) for n in count(1))
    target = next(target for target in targets if not target.exists())
    write_text(target.with_name(f"{target.name}{_REASON}"), f"{error}\n")
    path.rename(target)
    return target.parent
