"""Fitting a project into a git or DVC repository that is there already, or making one."""

import shlex
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..config.loading import PARAMS_FILE, read_yaml
from ..config.params import Params
from ..core.errors import InputError, listed
from ..core.files import write_bytes, write_text

_WINDOW = "data/window.dvc"
_NEEDED = {"data", "model", "fit"}
_TOO_BROAD = {
    "/build/": ["/build/trials/"],
    "/models/": [],
    "/reports/": ["/reports/monitor.html", "/reports/report.html"],
    "/dist/": [],
}
"""Folders that may hold a user's own work, and what in them DVC would not ignore by itself."""


def refuse_other_pipeline(folder: Path) -> None:
    """Raise if files that the project needs belong to something else. They cannot be shared."""
    if foreign := list(_foreign(folder)):
        command = f"calibrant init {shlex.quote(str(folder / 'calibration'))}"
        raise InputError(
            f"{folder.resolve()} has its own {listed(foreign, 3)}, so nothing was written. Put the "
            f"project in a subfolder, where it joins the same git and DVC repository: {command}, "
            "with the same options."
        )


def join_repository(folder: Path, source: Path) -> list[str]:
    """DVC wants a repository that does not ignore the project, or to be told that there is none."""
    has_git = bool(shutil.which("git"))
    if has_git and _git(folder, "check-ignore", "-q", "dvc.yaml") != 1:  # ignored, or outside any
        _git(folder, "init", "-q")
    for place in (folder.resolve(), *folder.resolve().parents):
        if (place / ".dvc").is_dir():
            return [f"Joined the DVC repository in {place}."] * (place != folder.resolve())
        if (place / ".git").exists() or not has_git:
            break
    for name in (".dvc/config", ".dvc/.gitignore"):
        write_bytes(folder / name, (source / name).read_bytes())
    if not has_git:
        write_text(folder / ".dvc/config.local", "[core]\n    no_scm = true\n")
    return []


def add_ignored(folder: Path, source: Path, dry_run: bool = False) -> list[str]:
    """See that git and DVC ignore the project's state, adding to any list of the user's own."""
    told = []
    for path in (folder / ".gitignore", folder / ".dvcignore"):
        ours = (source / path.name).read_bytes()
        if path.exists():
            own = path.read_bytes()
            if not (missing := _missing(ours.decode(), own.decode(errors="replace"))):
                continue
            ours = own + "\n".join(["\n", "# Calibrant", *missing, ""]).encode()
            told.append(f"Added {len(missing)} line(s) to {path}.")
        elif any((folder / name.strip("/")).exists() for name in _TOO_BROAD):
            ours = "\n".join([*_missing(ours.decode(), ""), ""]).encode()
        if not dry_run:
            write_bytes(path, ours)
    if shutil.which("git") and _git(folder, "check-ignore", "-q", _WINDOW) == 0:
        told.append(f"Made git see {_WINDOW}, which DVC needs for a refit.")
        if not dry_run:
            path = folder / ".gitignore"
            write_bytes(path, path.read_bytes() + f"\n!/data/\n/data/*\n!/{_WINDOW}\n".encode())
    return told


def _missing(ours: str, own: str) -> list[str]:
    present = {line.strip() for line in own.splitlines()}
    lines = (
        line for line in ours.splitlines() if line[:1] not in ("", "#") and line not in present
    )
    return [one for line in lines for one in _TOO_BROAD.get(line, [line]) if one not in present]


def _foreign(folder: Path) -> Iterator[str]:
    """A project's own files may be edited, or of an earlier release."""
    if (graph := folder / "dvc.yaml").exists():
        if b"stages.conformalize" in graph.read_bytes():
            return
        yield graph.name
    if (folder / PARAMS_FILE).exists():
        settings = read_yaml(folder / PARAMS_FILE)
        if not (
            isinstance(settings, dict) and _NEEDED <= settings.keys() <= Params.model_fields.keys()
        ):
            yield PARAMS_FILE


def _git(folder: Path, *arguments: str) -> int:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    return done.returncode
