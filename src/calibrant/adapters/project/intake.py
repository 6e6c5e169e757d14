"""Taking production's files and the services' logs into the store, each for its base model."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import sha256
from itertools import chain
from pathlib import Path

import numpy as np

from ...core.errors import InputError, counted, listed, nearest_name
from ...core.inputs.labels import require_agreement, require_owner, valid_readings
from ...core.inputs.multilabel import merged_texts
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows
from ...engine.config.data import DataSettings
from ...model.bundle.contract import Contract
from ..files.answers import Answers, logged_bundle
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
from ..store.uploads import Upload
from .incoming import IncomingFile, IncomingFolder
from .shared_logs import SharedLog, shared_logs

_MOST_LINES = 10
_SEPARATOR = "\t"  # in a source's name before its file's, and in a revision before the waiting
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")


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
    """One pass over the incoming folder and the store's inbox."""

    folder: Path
    store: Store
    models: Sequence[Recipient]
    """The default first."""
    versions: Mapping[int, str] = field(default_factory=dict)
    """The hash of every registered version's bundle, even if its base model has no champion."""
    taken: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    """What was left out or could not be taken as it was, and why."""
    labels: int = 0
    """How many new labels came apart from their rows."""
    unmatched: int = 0
    """How many of those match no row yet."""
    _titles: dict[Path, str] = field(default_factory=dict)
    """What to call a temporary file."""
    _label_ids: set[str] = field(default_factory=set)

    def run(self) -> None:
        """Read each new or changed file and each log in the inbox, the oldest first.

        A good file stays where it is, so one that was still growing is simply read again. So is
        one with rows that wait for their base model, once there is a new model.
        """
        (folder := IncomingFolder(self.folder)).prepare()
        present, seen = folder.files(), self.store.revisions()
        self._forget_sources(seen, {file.source for file in present})
        new = self._without_delta_tables(
            [f for f in present if seen.get(f.source, "").removesuffix(self._waiting) != f.revision]
        )
        logs = shared_logs(self.store.inbox.entries(), [file.written for file in new])
        # Logged rows come first, so that labels find them. The order matters only among labels.
        steps = [
            (logged_version(f.path) is None, f.written, partial(self._read_file, f)) for f in new
        ]
        steps += [(log.is_labels, at, partial(self._read_shared_log, log)) for at, log in logs]
        for *_, step in sorted(steps, key=lambda one: one[:2]):
            step()
        folder.drop_spare_copies(seen)
        self.unmatched = int(self._is_unscored(np.array([*self._label_ids], np.str_)).sum())
        if self.unmatched:
            self.taken.append(f"{self.unmatched:,} of the new labels' ids match no row yet.")

    def summary(self) -> list[str]:
        """What was taken: a line a file, unless there were many."""
        more = len(self.taken) - _MOST_LINES
        return [f"Read {more:,} files, and then these:"] * (more > 0) + self.taken[-_MOST_LINES:]

    @cached_property
    def _waiting(self) -> str:
        """What follows the revision of a file whose rows were for none of the present models."""
        return _SEPARATOR + _hash_of(sorted(model.name for model in self.models))

    def _forget_sources(self, seen: Mapping[str, str], present: set[str]) -> None:
        """Those that are gone. With a shared store, a file may just be in another checkout.

        The inbox's logs, which have no folder, are gone for good.
        """
        is_shared = self.store.database.project is not None
        gone = [
            name
            for name, revision in seen.items()
            if present.isdisjoint([name, name.partition(_SEPARATOR)[2]])
            and not (is_shared and "/" in name and _SEPARATOR not in revision)
        ]
        if gone:
            self.store.forget_sources(gone)

    def _read_file(self, file: IncomingFile) -> None:
        path = file.path
        try:
            if upload := file.once_quiet():
                self._take_file(path, upload)
            else:
                self.taken.append(
                    f"{path.name} is still being written, and waits for the next run."
                )
        except (InputError, FileNotFoundError, PermissionError) as error:
            if not _is_fault_of(path, error):
                raise
            if path.exists():
                place = IncomingFolder(self.folder).set_aside(path, error)
                self.refused.append(f"Set {path.name} aside in {place}: {error}")

    def _read_shared_log(self, log: SharedLog) -> None:
        """Its entries are removed last. After a kill they are read again, which adds nothing."""
        inbox = self.store.inbox
        with log.as_file(inbox) as (path, upload):
            self._titles = {path: str(log)}
            try:
                if self._take_file(path, upload):
                    inbox.remove(log.entries)
                return
            except InputError as error:
                if not _is_fault_of(path, error):
                    raise
                problem = str(error).replace(str(path), "A service's log")
        if log.is_labels and log.entries[1:]:  # so that one caller's fault costs no other's labels
            for half in log.halves():
                self._read_shared_log(half)
            return
        inbox.reject(log.entries, problem)
        if (
            not log.entries[0].problem
            and (line := f"Left in the store's inbox: {problem}") not in self.refused
        ):
            self.refused.append(line)

    def _is_unscored(self, ids: Array) -> Array:
        is_left = np.ones(len(ids), bool)
        for model in self.models if len(ids) else ():
            is_left[is_left] = ~self.store.has_scored(model.key, ids[is_left])
        return is_left

    def _with_ids_of_rows(self, late: LateLabels) -> LateLabels:
        """pandas writes the id 400 as `400.0` in a column with a blank. Either may be a row's."""
        ids = late.ids.astype(object)
        whole = {at: m[1] for at, one in enumerate(ids) if (m := _WHOLE_FLOAT.fullmatch(one))}
        places, plain = np.array([*whole], int), np.array([*whole.values()], np.str_)
        is_meant = self._is_unscored(late.ids[places]) & ~self._is_unscored(plain)
        ids[places[is_meant]] = plain[is_meant]
        return late._replace(ids=ids.astype(np.str_)) if is_meant.any() else late

    def _without_delta_tables(self, files: list[IncomingFile]) -> list[IncomingFile]:
        """Their files are left where they are, since some may hold overwritten rows."""
        folders = {folder for file in files for folder in file.path.parents}
        tables = {folder for folder in folders if (folder / LOG).is_dir()}
        self.refused += [
            f"{table} is a Delta table, and is not read. Write its new rows as plain files."
            for table in sorted(tables)
        ]
        return [file for file in files if tables.isdisjoint(file.path.parents)]

    def _version_of(self, path: Path) -> int | None:
        """The registered version that answered a log's rows, by any hash of its bundle."""
        version, bundle = logged_version(path), logged_bundle(path) if is_log(path) else None
        if version and version in self.versions and bundle in (None, self.versions[version]):
            return version
        return next((number for number, own in self.versions.items() if own == bundle), None)

    def _take_file(self, path: Path, upload: Upload) -> bool:
        """Each base model's rows are one upload. Returns whether none waits for its model.

        The file's own revision is noted last of all.
        """
        names = model_versions_in(path, where_present(path, self.models[0].load()[1]))
        waiting, unfinished = list[str](), upload._replace(revision=upload.revision + self._waiting)
        for name in sorted(names, key=lambda name: (not name, name)):
            own = unfinished if waiting else upload
            if name:
                source = _SEPARATOR.join([_hash_of(name), upload.source])
                digest = f"{upload.digest} {name}"
                own = upload._replace(source=source, revision="", digest=digest, declared=name)
            if model := self._recipient(path, name, is_alone=len(names) == 1):
                self._take(path, own, model)
            else:
                waiting.append(name)
        if waiting or "" not in names:
            self.store.skip(unfinished if waiting else upload)
        if waiting and logged_version(path):
            self.taken.append(
                f"Left {self._titles.get(path, path.name)} until its base model has a champion."
            )
        elif waiting:
            self.refused.append(self._why_waiting(path, [name for name in waiting if name]))
        return not waiting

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
        if version := self._version_of(path):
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
        what = self._titles.get(path, path.name) + f" ({name})" * bool(name)
        is_labels = holds_labels(path, _reading(path, model.load()[1], name))
        # The same labels may come again to undo a correction, unless the file was only renamed.
        if copies and (not is_labels or upload.received in copies):
            self.store.skip(upload)
            self.taken.append(f"{what} has come before, and adds nothing.")
            return
        if is_labels:
            late = _labels_in(path, model, name) if name else self._unnamed_labels(path)
            added = self.store.add_labels(upload, late := self._with_ids_of_rows(late), model.key)
            given = late.ids[late.labels != NO_LABEL] if added.labels else late.ids[:0]
            self._label_ids.update(given[self._is_unscored(given)].tolist())
            self.labels += added.labels
        else:
            rows = self._with_lasting_ids(path, model, name)
            answers = Answers.in_file(path) if is_log(path) else None
            if answers:
                version = self._version_of(path) or 0
                rows = (replace(one, versions=np.full(len(one), version, "i4")) for one in rows)
            added = self.store.add_predictions(model.key, upload, rows, answers)
        if added.reused_ids:
            self.refused.append(
                f"Left out {counted(added.reused_ids, 'row')} of {what} for reusing an id with "
                "other scores. Those ids take no label. Give each prediction an id of its own."
            )
        remark = f", of which {added.replaced:,} replace earlier ones" if added.replaced else ""
        remark += f", and {added.withdrawn:,} withdrawn" if added.withdrawn else ""
        counts = f"{added.rows:,} new rows and {added.labels:,} new labels"
        self.taken.append(f"Took in {what}: {counts}{remark}.")
        if added.future_rows:
            self.refused.append(
                f"The time is in the future in {counted(added.future_rows, 'row')} of {what}, so "
                "today's is used. Check the times, and the sender's clock."
            )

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
        schemas = [model.load()[0].schema for model, _ in readings]
        if all(schema.is_multilabel for schema in schemas):
            named = [
                (s.classes, late.names) for s, (_, late) in zip(schemas, readings, strict=True)
            ]
            positions, texts = merged_texts(named, path)
            return first._replace(labels=positions, classes=texts)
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


def _is_fault_of(path: Path, error: Exception) -> bool:
    """A fault of the store's own must not cost a good file its place."""
    if isinstance(error, OSError):
        return str(error.filename) == str(path)
    return not isinstance(error, StoreError)
