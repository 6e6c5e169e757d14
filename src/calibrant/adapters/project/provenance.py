"""What a version was made from."""

import os
import shutil
import subprocess
from pathlib import Path

from ...core.persistence import write_text
from .fingerprints import WINDOWS

_PROJECT_FILES = ("params.yaml", "dvc.yaml", "dvc.lock", f"{WINDOWS}.dvc")


def git_commit() -> str:
    """The project's commit, marked if tracked files have changed since; or nothing."""
    if not shutil.which("git"):
        return ""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def is_experiment() -> bool:
    """Whether `dvc exp run` started this stage."""
    return "DVC_EXP_BASELINE_REV" in os.environ


def copy_project_files(destination: Path, webhook: str | None) -> None:
    """Copy the files from which DVC can rebuild the bundle. A webhook's URL is a secret."""
    for name in filter(Path.exists, map(Path, _PROJECT_FILES)):
        text = name.read_text(encoding="utf-8")
        write_text(
            destination / name,
            text.replace(webhook, "https://removed.invalid") if webhook else text,
        )
