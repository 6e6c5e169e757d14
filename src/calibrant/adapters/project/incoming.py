"""The incoming folder: its files, the service's spare copies of its logs, and rejected files."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

from ...core.persistence import digest, shortened, write_text
from ..files.service_logs import MAX_AGE, is_log, spare_folder
from ..store.uploads import Upload, source_name

REJECTED = "rejected"

_REASON = ".reason.txt"
_UNFINISHED = (".tmp", ".part", ".partial", ".crdownload")
_QUIET_SECONDS = 2.0


class IncomingFile(NamedTuple):
    """A file, with what changes when it does, so that an unchanged one need not be read."""

    written: float
    source: str
    """The name by which the store knows it."""
    path: Path
    revision: str

    @classmethod
    def at(cls, path: Path, source: str) -> Self:
        """The file as it is now."""
        found = path.stat()
        return cls(found.st_mtime_ns / 1e9, source, path, f"{found.st_size}:{found.st_mtime_ns}")

    def once_quiet(self) -> Upload | None:
        """Its upload, unless it is still changing. A service's log is whole at every moment."""
        now = self.at(self.path, self.source)
        wait = min(now.written + _QUIET_SECONDS - time.time(), _QUIET_SECONDS)
        if wait > 0 and not is_log(self.path):
            time.sleep(wait)
            if self.at(self.path, self.source) != now:
                return None
        return Upload(self.source, now.revision, digest(self.path), min(now.written, time.time()))


@dataclass(frozen=True)
class IncomingFolder:
    """Where production leaves files."""

    path: Path

    def prepare(self) -> None:
        """Make the folder, and the one that asks services for spare copies."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not (ignore := spare_folder(self.path) / ".gitignore").exists():
            with suppress(OSError):  # the folder above may be read-only
                write_text(ignore, "*\n")

    def files(self) -> list[IncomingFile]:
        """Every finished file, the oldest first. A copy stands in for a log that was deleted."""
        found = {file.source: file for file in (*self._spare_copies(), *_files_in(self.path))}
        return sorted(found.values())

    def drop_spare_copies(self, read: dict[str, str]) -> None:
        """Delete those that can no longer grow, and whose revisions have been `read`."""
        for copy in self._spare_copies():
            if read.get(copy.source) == copy.revision and copy.written < time.time() - 2 * MAX_AGE:
                copy.path.unlink(missing_ok=True)

    def drop_logs(self, before: float, read: dict[str, str]) -> None:
        """Delete the services' logs from before a moment, if their revisions have been `read`."""
        for file in (*self._spare_copies(), *_files_in(self.path)):
            if (
                file.written < before
                and is_log(file.path)
                and read.get(file.source) == file.revision
            ):
                file.path.unlink(missing_ok=True)

    def set_aside(self, path: Path, error: Exception) -> Path:
        """Move a file beside its reason, and return that folder."""
        name, folder = shortened(path.name), self.path / REJECTED
        targets = (folder / (f"{n}-{name}" if n > 1 else name) for n in count(1))
        target = next(target for target in targets if not target.exists())
        write_text(target.with_name(f"{target.name}{_REASON}"), f"{error}\n")
        shutil.move(path, target)
        (spare_folder(self.path) / path.name).unlink(missing_ok=True)
        return folder

    def rejected(self) -> dict[Path, str]:
        """The files that are still set aside, with their reasons, the newest first."""
        reasons = sorted(
            (self.path / REJECTED).glob(f"*{_REASON}"), key=lambda path: -path.stat().st_mtime_ns
        )
        files = {path.with_name(path.name.removesuffix(_REASON)): path for path in reasons}
        return {
            file: why.read_text("utf-8").strip() for file, why in files.items() if file.exists()
        }

    def _spare_copies(self) -> Iterator[IncomingFile]:
        for copy in _files_in(spare_folder(self.path)):
            yield copy._replace(source=source_name((self.path / copy.path.name).as_posix()))


def _files_in(folder: Path, but: str = REJECTED) -> Iterator[IncomingFile]:
    for entry in list(os.scandir(folder)) if folder.is_dir() else ():
        if entry.name == but or entry.name.startswith((".", "_", "~$")):
            continue
        with suppress(FileNotFoundError):  # its writer has just moved it
            if entry.is_dir(follow_symlinks=False):
                yield from _files_in(Path(entry.path), but="")
            elif entry.is_file() and not entry.name.endswith(_UNFINISHED):
                yield IncomingFile.at(
                    Path(entry.path), source_name(entry.path.replace(os.sep, "/"))
                )
