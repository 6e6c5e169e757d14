"""Atomic writes, content hashes, and the versions of the stored formats."""

import errno
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import InputError

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Migration = Callable[[Any], Any]
"""Takes the content as one version stored it, and returns it as the next one would."""


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` only if the block succeeds.

    A `durable` file survives a power cut: its contents are synced before the rename, and its
    folder after.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{shortened(path.name)}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        if durable:
            _sync(temporary)
        temporary.replace(path)
        if durable and os.name == "posix":
            _sync(path.parent)
    except OSError as error:
        if error.errno in _OUT_OF_SPACE:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def shortened(name: str) -> str:
    """A file's name, with its middle removed if it is too long to take a prefix and suffix.

    >>> len(shortened("a" * 240 + ".csv")), shortened("a" * 240 + ".csv")[-6:]
    (200, 'aa.csv')
    """
    raw = os.fsencode(name)
    return name if len(raw) <= 200 else (raw[:170] + raw[-30:]).decode(errors="ignore")


def write_bytes(path: Path, content: bytes, durable: bool = False) -> None:
    """Write a file atomically."""
    with replacing(path, durable) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically.

    Args:
        path: The file, as a `Path`. Its folder is created if needed.
        text: What to write.

    Example:
        >>> from pathlib import Path
        >>> from calibrant import pipeline
        >>> pipeline.write_text(Path("build/note.txt"), "Done.")
        >>> Path("build/note.txt").read_text()
        'Done.'
    """
    write_bytes(path, text.encode(errors="replace"))


def write_json(path: Path, content: Any) -> None:
    """Write strict JSON atomically.

    Args:
        path: The file, as a `Path`. Its folder is created if needed.
        content: Plain data. NaN and infinity are errors.

    Example:
        >>> from pathlib import Path
        >>> from calibrant import pipeline
        >>> pipeline.write_json(Path("counts.json"), {"rows": 500})
        >>> pipeline.read_json(Path("counts.json"))
        {'rows': 500}
    """
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a JSON file that Calibrant wrote.

    Args:
        path: The file, as a `Path`.

    Example:
        >>> from pathlib import Path
        >>> from calibrant import pipeline
        >>> pipeline.write_json(Path("counts.json"), {"rows": 500})
        >>> pipeline.read_json(Path("counts.json"))
        {'rows': 500}
    """
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is not valid JSON ({error}).") from error


def digest(path: Path) -> str:
    """Hash a file's bytes, or the names and bytes of the visible files under a folder."""
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    total = hashlib.sha256()
    for file_path in sorted(path.rglob("*")):
        name = file_path.relative_to(path)
        if file_path.is_file() and not any(p.startswith((".", "__pycache__")) for p in name.parts):
            total.update(f"{name.as_posix()}:{digest(file_path)}\n".encode())
    return total.hexdigest()


@dataclass(frozen=True)
class StoredFormat:
    """A format whose version is one more than the number of its migrations.

    >>> counts = StoredFormat([lambda old: {"rows": old["n"]}])
    >>> counts.version, counts.upgraded({"n": 3}, 1, "counts.json")
    (2, {'rows': 3})
    """

    migrations: Sequence[Migration] = ()

    @property
    def version(self) -> int:
        """The version that is written."""
        return len(self.migrations) + 1

    def check(self, version: Any, source: object) -> None:
        """Raise unless this version can be read."""
        if not isinstance(version, int) or version < 1:
            raise InputError(f"{source} is damaged: {version!r} is not a format version.")
        if version > self.version:
            raise InputError(
                f"{source} has format version {version}, and this Calibrant reads up to "
                f"{self.version}. Upgrade Calibrant."
            )

    def upgraded(self, content: Any, version: Any, source: object) -> Any:
        """Migrate the content to the current version, in memory only."""
        self.check(version, source)
        for migrate in self.migrations[version - 1 :]:
            content = migrate(content)
        return content
