"""What a version was made from."""

import platform
import shutil
import subprocess
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import numpy as np

from .. import __version__
from ..core.files import write_text
from ..core.hashing import find_hashes, hash_text
from ..core.numerics import Array
from ..io.stored_rows import stream_rows
from .fingerprints import WINDOWS

LEARNED = "learned_ids.npy"

_PROJECT_FILES = ("params.yaml", "dvc.yaml", "dvc.lock", f"{WINDOWS}.dvc")


def software() -> dict[str, str]:
    """The versions of what did the fitting."""
    libraries = {name: version(name) for name in ("numpy", "scipy", "scikit-learn")}
    return {"calibrant": __version__, "python": platform.python_version(), **libraries}


def git_commit() -> str:
    """The project's commit, marked if tracked files have changed since; or nothing."""
    if not shutil.which("git"):
        return ""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def copy_project_files(destination: Path, webhook: str | None) -> None:
    """Copy the files from which DVC can rebuild the bundle. A webhook's URL is a secret."""
    for name in filter(Path.exists, map(Path, _PROJECT_FILES)):
        text = name.read_text(encoding="utf-8")
        write_text(
            destination / name,
            text.replace(webhook, "https://removed.invalid") if webhook else text,
        )


def learned_ids(parts: Iterable[Path]) -> Array:
    """The sorted hashes of the ids in some files of rows."""
    batches = (rows for path in parts for rows in stream_rows(path, features=False))
    return np.sort(np.concatenate([hash_text(rows.ids) for rows in batches]))


def is_among(ids: Array, learned: Array) -> Array:
    """Which ids have their hash among the sorted `learned`."""
    return find_hashes(hash_text(ids), learned) >= 0
