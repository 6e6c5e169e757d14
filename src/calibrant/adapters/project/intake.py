"""Taking production's files into the store, setting bad ones aside, and dropping old ones."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ...core.errors import InputError
from ...core.numerics import Array
from ...core.persistence import digest, shortened, write_text
from ...core.rows import Rows
from ...engine.config.data import DataSettings
from ...engine.config.params import Params
from ...model.bundle.bundle import Bundle
from ..files.params import production_settings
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
from ..store.database import StoreError
from ..store.store import Store
from ..store.uploads import Upload, source_name

REJECTED = "rejected"

_REASON = ".reason.txt"
_UNFINISHED = (".tmp", ".part", ".partial", ".crdownload")
_QUIET_SECONDS = 2.0
_MOST_LINES = 10


class _Stamp(NamedTuple):
    """What changes when a file does, so that an unchanged one need not be read."""

    written: float
    revision: str

    @classmethod
    def of(cls, path: Path | os.DirEntry[str]) -> Self:
        found = path.stat()
        return cls(found.st_mtime_ns / 1e9, f"{found.st_size}:{found.st_mtime_ns}")


@dataclass
class Intake:
    """One pass over the incoming folder."""

    folder: Path
    store: Store
    model: str
    """The base model whose scores the files hold."""
    bundle: Bundle
    settings: DataSettings
    other_models: Collection[int] = ()
    """The versions that were fitted for other base models than the bundle."""
    taken: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    """What was left out, and why."""
    _unmatched: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, params: Params, store: Store, model: str, bundle: Bundle, other_models: Collection[int]
    ) -> Self:
        """For a project's incoming folder."""
        folder = Path(params.monitor.incoming)
        return cls(folder, store, model, bundle, production_settings(params), other_models)

    def run(self) -> None:
        """Read each new or changed file, the oldest first.

        A good file stays where it is, so one that was still growing is simply read again.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        present, seen = dict(_files_in(self.folder, but=REJECTED)), self.store.revisions()
        if gone := seen.keys() - map(source_name, present):
            self.store.forget_sources(gone)
        new = sorted(
            (stamp.written, name)
            for name, stamp in present.items()
            if seen.get(source_name(name)) != stamp.revision
        )
        paths = self._without_delta_tables([Path(name) for _, name in new])
        others = {path for path in paths if logged_version(path) in self.other_models}
        for path in (path for path in paths if path not in others):
            try:
                if (upload := _once_quiet(path)) is None:
                    self.taken.append(
                        f"{path.name} is still being written, and waits for the next run."
                    )
                else:
                    self.taken.append(self._take(path, upload))
            except (InputError, FileNotFoundError, PermissionError) as error:
                if not _is_fault_of(path, error):
                    raise
                if path.exists():
                    place = _set_aside(path, self.folder, error)
                    self.refused.append(f"Set {path.name} aside in {place}: {error}")

        if others:
            self.taken.append(f"{len(others):,} log(s) of another base model wait until it serves.")
        if unknown := (~self._has_scored(self._unmatched)).sum():
            self.taken.append(f"{unknown:,} of the new labels' ids match no row yet.")

    def summary(self) -> list[str]:
        """What was taken: a line a file, unless there were many."""
        more = len(self.taken) - _MOST_LINES
        return [f"Read {more:,} files, and then these:"] * (more > 0) + self.taken[-_MOST_LINES:]

    def drop_older_than(self, seconds: float) -> int:
        """After `run`, drop older batches and the services' logs of them. Counts the rows."""
        moment = time.time() - seconds
        for name, stamp in _files_in(self.folder, but=REJECTED):
            if stamp.written < moment and is_log(Path(name)):
                Path(name).unlink()
        return self.store.drop_before(moment)

    def _has_scored(self, ids: Collection[str]) -> Array:
        return self.store.has_scored(self.model, np.asarray(ids, np.str_))

    def _without_delta_tables(self, paths: list[Path]) -> list[Path]:
        """Their files are left where they are, since some may hold overwritten rows."""
        folders = {folder for path in paths for folder in path.parents}
        tables = {folder for folder in folders if (folder / LOG).is_dir()}
        self.refused += [
            f"{table} is a Delta table, and is not read. Write its new rows as plain files."
            for table in sorted(tables)
        ]
        return [path for path in paths if tables.isdisjoint(path.parents)]

    def _take(self, path: Path, upload: Upload) -> str:
        settings, schema = where_present(path, self.settings), self.bundle.schema
        late, copies = read_labels(path, settings, schema), self.store.times_received(upload.digest)
        # The same labels may come again to undo a correction, unless the file was only renamed.
        if copies and (late is None or upload.received in copies):
            self.store.skip(upload)
            return f"{path.name} has come before, and adds nothing."
        if late:
            added = self.store.add_labels(self.model, upload, late, schema.classes)
            self._unmatched += late.ids[~self._has_scored(late.ids)].tolist()
        else:
            rows = self._with_lasting_ids(path, settings)
            added = self.store.add_predictions(self.model, upload, rows)
        if added.reused_ids:
            self.refused.append(
                f"{added.reused_ids:,} row(s) of {path.name} reuse an id for other scores. They "
                "are left out, and those ids take no label. Give each prediction an id of its own."
            )
        remark = f", of which {added.replaced:,} replace earlier ones" if added.replaced else ""
        counts = f"{added.rows:,} new rows and {added.labels:,} new labels"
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
        for at in np.flatnonzero(self._has_scored(last_ids)):
            ids[: lengths[at]] = [f"{prefixes[at]}{place}" for place in range(lengths[at])]
        return replace(rows, ids=ids)


def rejected_files(folder: Path) -> dict[Path, str]:
    """The files that are still set aside, with their reasons, the newest first."""
    reasons = sorted(
        (folder / REJECTED).glob(f"*{_REASON}"), key=lambda path: -path.stat().st_mtime_ns
    )
    files = {path.with_name(path.name.removesuffix(_REASON)): path for path in reasons}
    return {file: path.read_text("utf-8").strip() for file, path in files.items() if file.exists()}


def _files_in(folder: Path, but: str = "") -> Iterator[tuple[str, _Stamp]]:
    for entry in list(os.scandir(folder)):
        if entry.name == but or entry.name.startswith((".", "_", "~$")):
            continue
        with suppress(FileNotFoundError):  # its writer has just moved it
            if entry.is_dir(follow_symlinks=False):
                yield from _files_in(Path(entry.path))
            elif entry.is_file() and not entry.name.endswith(_UNFINISHED):
                yield entry.path.replace(os.sep, "/"), _Stamp.of(entry)


def _once_quiet(path: Path) -> Upload | None:
    """The file, unless it is still changing. A service's log is whole at every moment."""
    stamp = _Stamp.of(path)
    wait = min(stamp.written + _QUIET_SECONDS - time.time(), _QUIET_SECONDS)
    if wait > 0 and not is_log(path):
        time.sleep(wait)
        if _Stamp.of(path) != stamp:
            return None
    received = min(stamp.written, time.time())
    return Upload(source_name(path.as_posix()), stamp.revision, digest(path), received)


def _is_fault_of(path: Path, error: Exception) -> bool:
    """A fault of the store's own must not cost a good file its place."""
    if isinstance(error, OSError):
        return str(error.filename) == str(path)
    return not isinstance(error, StoreError)


def _set_aside(path: Path, folder: Path, error: Exception) -> Path:
    name = shortened(path.name)
    targets = (folder / REJECTED / (f"{n}-{name}" if n > 1 else name) for n in count(1))
    target = next(target for target in targets if not target.exists())
    write_text(target.with_name(f"{target.name}{_REASON}"), f"{error}\n")
    path.rename(target)
    return target.parent
