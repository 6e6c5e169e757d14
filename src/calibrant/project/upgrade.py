"""Bringing forward a project's copies of the stages, the flows and `dvc.yaml`."""

import difflib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..core.files import read_json, write_bytes
from .joining import add_ignored
from .ledger import FOLDER, Ledger
from .scaffold import FOLLOWED, files_in, template

SHIPPED = Path(__file__).with_name("shipped.json")
"""The `mark_of` every version of each file that a project may have been given."""


@dataclass
class Upgrade:
    """What was done, or would be."""

    updated: list[str] = field(default_factory=list)
    edited: dict[str, str] = field(default_factory=dict)
    """The files that were left as the user has them, each with its diff to today's."""
    notes: list[str] = field(default_factory=list)


def mark_of(content: bytes) -> str:
    """A hash that git's handling of line ends does not change."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def upgrade_project(dry_run: bool) -> Upgrade:
    """Replace the working folder's files that are as some release wrote them."""
    done, shipped, source = Upgrade(), read_json(SHIPPED), template()
    for path, original in files_in(source, FOLLOWED).items():
        name, new = path.as_posix(), original.read_bytes()
        old = path.read_bytes() if path.exists() else None
        if old is None or mark_of(old) in set(shipped.get(name, ())) - {mark_of(new)}:
            done.updated.append(name)
            if not dry_run:
                write_bytes(path, new)
        elif mark_of(old) != mark_of(new):
            done.edited[name] = "\n".join(_diff(name, old, new))
    done.notes += add_ignored(Path(), source, dry_run)
    if not dry_run and FOLDER.exists() and Ledger("").was_migrated:
        done.notes.append(f"Moved the monitor's state in {FOLDER} to SQLite.")
    return done


def _diff(name: str, old: bytes, new: bytes) -> Iterator[str]:
    own, ours = (content.decode(errors="replace").splitlines() for content in (old, new))
    return difflib.unified_diff(own, ours, f"{name} (yours)", f"{name} (Calibrant's)", lineterm="")
