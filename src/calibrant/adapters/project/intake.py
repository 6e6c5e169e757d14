"""Taking production's files into the store, setting bad ones aside, and dropping old ones."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import sha256
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ...core.errors import InputError, listed, nearest_name
from ...core.inputs.labels import require_agreement, require_owner, valid_readings
from ...core.persistence import digest, shortened, write_text
from ...core.rows import Rows
from ...engine.config.data import DataSettings
from ...model.bundle.contract import Contract
from ..files.predictions.model_versions import model_of_file, model_versions_in, stored_model
from ..files.predictions.production import (
    ROWS_IN_A_PREFIX,
    id_prefix,
    prefix_from,
    rows_for,
    where_present,
)
from ..files.service_logs import LateLabels, is_log, logged_version
from ..files.tables.parquet_format import LOG
from ..late_labels import holds_labels, read_labels
from ..store.database import StoreError
from ..store.store import Store
from ..store.uploads import Upload, source_name

REJECTED = "rejected"

_REASON = ".reason.txt"
_UNFINISHED = (".tmp", ".part", ".partial", ".crdownload")
_QUIET_SECONDS = 2.0
_MOST_LINES = 10
_SEPARATOR = "\t"  # in a source's name before its file's, and in a revision before the waiting


class _Stamp(NamedTuple):
    """What changes when a file does, so that an unchanged one need not be read."""

    written: float
    revision: str

    @classmethod
    def of(cls, path: Path | os.DirEntry[str]) -> Self:
        found = path.stat()
        return cls(found.st_mtime_ns / 1e9, f"{found.st_size}:{found.st_mtime_ns}")


@dataclass(frozen=True)
class Recipient:
    """A base model that rows may be stored for."""

    key: str
    name: str
    load: Callable[[], tuple[Contract, DataSettings]]
    """Gives its champion's contract, and how its files are read."""
    versions: Collection[int] = ()
    has_own_name: bool = True
    is_live: bool = True


@dataclass
class Intake:
    """One pass over the incoming folder."""

    folder: Path
    store: Store
    models: Sequence[Recipient]
    """The default first."""
    versions: Collection[int] = ()
    """All that are registered, with those whose base model has no champion."""
    taken: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    """What was left out, and why."""
    _label_ids: list[str] = field(default_factory=list)

    def run(self) -> None:
        """Read each new or changed file, the oldest first.

        A good file stays where it is, so one that was still growing is simply read again. So is
        one with rows that wait for their base model, once there is a new model.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        present, seen = dict(_files_in(self.folder, but=REJECTED)), self.store.revisions()
        files = set(map(source_name, present))
        if gone := [n for n in seen if files.isdisjoint([n, n.partition(_SEPARATOR)[2]])]:
            self.store.forget_sources(gone)
        new = sorted(
            (stamp.written, name)
            for name, stamp in present.items()
            if seen.get(source_name(name), "").removesuffix(self._waiting) != stamp.revision
        )
        for path in self._without_delta_tables([Path(name) for _, name in new]):
            try:
                if (upload := _once_quiet(path)) is None:
                    self.taken.append(
                        f"{path.name} is still being written, and waits for the next run."
                    )
                else:
                    self._take_file(path, upload)
            except (InputError, FileNotFoundError, PermissionError) as error:
                if not _is_fault_of(path, error):
                    raise
                if path.exists():
                    place = _set_aside(path, self.folder, error)
                    self.refused.append(f"Set {path.name} aside in {place}: {error}")
        if unknown := len(self._unscored(self._label_ids)):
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

    @cached_property
    def _waiting(self) -> str:
        """What follows the revision of a file whose rows were for none of the present models."""
        return _SEPARATOR + _hash_of(sorted(model.name for model in self.models))

    def _unscored(self, ids: Sequence[str]) -> list[str]:
        left = np.asarray(ids, np.str_)
        for model in self.models:
            left = left[~self.store.has_scored(model.key, left)] if len(left) else left
        return list(left.tolist())

    def _without_delta_tables(self, paths: list[Path]) -> list[Path]:
        """Their files are left where they are, since some may hold overwritten rows."""
        folders = {folder for path in paths for folder in path.parents}
        tables = {folder for folder in folders if (folder / LOG).is_dir()}
        self.refused += [
            f"{table} is a Delta table, and is not read. Write its new rows as plain files."
            for table in sorted(tables)
        ]
        return [path for path in paths if tables.isdisjoint(path.parents)]

    def _take_file(self, path: Path, upload: Upload) -> None:
        """Each base model's rows are one upload. The file's own revision is noted last of all."""
        names = model_versions_in(path, where_present(path, self.models[0].load()[1]))
        waiting, unfinished = list[str](), upload._replace(revision=upload.revision + self._waiting)
        for name in sorted(names, key=lambda name: (not name, name)):
            own = unfinished if waiting else upload
            if name:
                source = _SEPARATOR.join([_hash_of(name), upload.source])
                own = Upload(source, "", f"{upload.digest} {name}", upload.received, name)
            if model := self._recipient(path, name, is_alone=len(names) == 1):
                self._take(path, own, model)
            else:
                waiting.append(name)
        if waiting or "" not in names:
            self.store.skip(unfinished if waiting else upload)
        if waiting and logged_version(path):
            self.taken.append(f"{path.name} waits until its base model has a champion.")
        elif waiting:
            self.refused.append(self._why_waiting(path, [name for name in waiting if name]))

    def _why_waiting(self, path: Path, names: list[str]) -> str:
        unnamed = [model.name for model in self.models if model.is_live and not model.has_own_name]
        hints = [nearest_name(name.lower(), self._names) for name in names[:1]]
        hints += (f" For the one with no name, give {name}." for name in unnamed[:1])
        return (
            f"{path.name} has rows of {listed(names)}, which wait with their labels until a base "
            f"model of that name has a champion. The live ones are {listed(self._names)}."
        ) + "".join(hints)

    @property
    def _names(self) -> list[str]:
        return [model.name for model in self.models if model.is_live]

    def _recipient(self, path: Path, name: str, is_alone: bool) -> Recipient | None:
        """The model whose version wrote a log, or that the rows name, or else the default."""
        default = self.models[0]
        if (version := logged_version(path)) in self.versions:
            return next((model for model in self.models if version in model.versions), None)
        if not (name := name or stored_model(path)):
            return default
        spellings = name, name.removesuffix(".0")  # as pandas writes a whole number among blanks
        if found := next((model for model in self.models if model.name in spellings), None):
            return found
        unnamed = {model.key: model for model in self.models if not model.has_own_name}
        if name in (earlier := self.store.declared_names()):
            return unnamed.get(earlier[name])
        # A project's one base model may have no name. It answers to the first that its rows give.
        is_free = is_alone and len(self._names) == 1 and default.key not in earlier.values()
        return unnamed.get(default.key) if is_free else None

    def _take(self, path: Path, upload: Upload, model: Recipient) -> None:
        name, copies = upload.declared or "", self.store.times_received(upload.digest)
        what = path.name + f" ({name})" * bool(name)
        is_labels = holds_labels(path, _reading(path, model.load()[1], name))
        # The same labels may come again to undo a correction, unless the file was only renamed.
        if copies and (not is_labels or upload.received in copies):
            self.store.skip(upload)
            self.taken.append(f"{what} has come before, and adds nothing.")
            return
        if is_labels:
            late = _labels_in(path, model, name) if name else self._unnamed_labels(path)
            added = self.store.add_labels(upload, late, model.key)
            self._label_ids += self._unscored(late.ids.tolist())
        else:
            rows = self._with_lasting_ids(path, model, name)
            added = self.store.add_predictions(model.key, upload, rows)
        if added.reused_ids:
            self.refused.append(
                f"{added.reused_ids:,} row(s) of {what} reuse an id for other scores. They are "
                "left out, and those ids take no label. Give each prediction an id of its own."
            )
        remark = f", of which {added.replaced:,} replace earlier ones" if added.replaced else ""
        counts = f"{added.rows:,} new rows and {added.labels:,} new labels"
        self.taken.append(f"Took in {what}: {counts}{remark}.")

    def _unnamed_labels(self, path: Path) -> LateLabels:
        """A position's class depends on the model, so those that scored the ids must agree.

        If none has, the live ones must.
        """
        live = [model for model in self.models if model.is_live]
        read = partial(_labels_in, path, name="")
        [(_, first), *_] = readings = valid_readings(live, read)
        require_owner(first.classes, len(live), path)
        if len(self.models) == 1 or is_log(path):  # which holds names
            return first
        if scorers := [m for m in self.models if self.store.has_scored(m.key, first.ids).any()]:
            readings = valid_readings(scorers, read)
        require_agreement([late.names for _, late in readings], path)
        return readings[0][1]

    def _with_lasting_ids(self, path: Path, model: Recipient, name: str) -> Iterator[Rows]:
        contract, settings = model.load()
        settings = _reading(path, settings, name)
        contract = replace(contract, schema=contract.schema.of_model(model_of_file(path, settings)))
        first = next(batches := rows_for(contract, path, settings))
        prefix = id_prefix(contract, path, settings, first)
        first = self._as_first_known(model, first.with_id_prefix(prefix)) if prefix else first
        every = chain([first], (rows.with_id_prefix(prefix) for rows in batches))
        return (replace(rows, keys=None) for rows in every)

    def _as_first_known(self, model: Recipient, rows: Rows) -> Rows:
        """A file without ids had other prefixes while it was very short. Those rows keep them."""
        lengths = range(min(len(rows), ROWS_IN_A_PREFIX) - 1, 0, -1)
        prefixes = [prefix_from(rows.logits[:length]) for length in lengths]
        last_ids = [f"{prefix}{n - 1}" for prefix, n in zip(prefixes, lengths, strict=True)]
        ids = rows.ids.copy()
        for at in np.flatnonzero(self.store.has_scored(model.key, np.array(last_ids, np.str_))):
            ids[: lengths[at]] = [f"{prefixes[at]}{place}" for place in range(lengths[at])]
        return replace(rows, ids=ids)


def waiting_files(store: Store) -> list[str]:
    """The names of the files with rows that wait for their base model."""
    return [Path(name).name for name, at in store.revisions().items() if _SEPARATOR in at]


def _hash_of(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:16]


def _labels_in(path: Path, model: Recipient, name: str) -> LateLabels:
    contract, settings = model.load()
    return read_labels(path, _reading(path, settings, name), contract.schema)


def _reading(path: Path, settings: DataSettings, name: str) -> DataSettings:
    """The settings for a file's rows with this `model_version`, or with none."""
    return where_present(path, settings).model_copy(update={"model_version": name})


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
