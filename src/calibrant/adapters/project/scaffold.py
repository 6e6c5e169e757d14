"""Creating a project, joining it to an existing git or DVC repository, and upgrading it."""

import difflib
import filecmp
import hashlib
import json
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...core.errors import InputError, MissingDependencyError, counted, listed
from ...core.persistence import read_json, replacing, write_bytes, write_text
from ...core.rows import NO_LABEL
from ...engine.config.data import DataSettings
from ...engine.config.multilabel import SINGLE_LABEL
from ...engine.config.params import MonitorSettings, Params
from ...model.calibrators.multilabel import METHOD
from ..files.params import PARAMS_FILE, read_yaml
from ..files.predictions.model_versions import model_of_file
from ..files.predictions.reader import stream_predictions
from ..system.console import remark
from ..system.packages import LIBRARY, install_command

FOLLOWED = ("stages", "flows", "dvc.yaml")
"""The template files that users keep copies of, and that `calibrant upgrade` updates."""

SHIPPED = Path(__file__).with_name("shipped.json")
"""For each of those files, the `content_mark` of every version that has been released."""

_EXAMPLE = "data/example"
_WINDOW = "data/window.dvc"
_REQUIRED_SECTIONS = {"data", "model", "fit"}
_NARROWER_IGNORES = {
    "/build/": ["/build/trials/"],
    "/models/": [],
    "/reports/": ["/reports/monitor.html", "/reports/report.html"],
    "/dist/": [],
}
"""Folders that may hold a user's own work, and our files in them that DVC does not ignore."""


def template() -> Path:
    """The folder of a new project's files: in the wheel, or the checkout in an editable install."""
    for folder in (LIBRARY / "_project", LIBRARY.parents[1]):
        if (folder / "dvc.yaml").is_file():
            return folder
    raise MissingDependencyError(
        "Only the full install of Calibrant has a project's files. "
        f"Install it with: {install_command()}"
    )


def files_in(root: Path, names: tuple[str, ...]) -> dict[Path, Path]:
    """Each file at or under these names, by its path from the root."""
    return {file.relative_to(root): file for name in names for file in _walk(root / name)}


def _walk(path: Path) -> list[Path]:
    found = [path] if path.is_file() else sorted(path.rglob("*"))
    return [file for file in found if file.is_file() and file.suffix != ".pyc"]


def create_project(folder: Path, predictions: Path | None, data: DataSettings) -> list[str]:
    """Write the files that the project lacks, and return notes on those kept or changed."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name a folder for the project.")
    source = template()
    _refuse_other_pipeline(folder)
    brings_data = predictions or (folder / PARAMS_FILE).exists()
    copies = files_in(source, FOLLOWED if brings_data else (*FOLLOWED, _EXAMPLE))
    params = (source / PARAMS_FILE).read_text(encoding="utf-8")
    if predictions:
        _check_labelled(predictions, data)
        data = data.model_copy(update={"model_version": model_of_file(predictions, data)})
        data_files, moved = _data_to_copy(folder, predictions, data)
        copies |= data_files
        params = _for_predictions(params, moved, folder)

    kept = [folder / name for name, original in copies.items() if _differs(folder / name, original)]
    for name, original in copies.items():
        if not (folder / name).exists():
            with replacing(folder / name) as temporary:
                shutil.copyfile(original, temporary)
    if not (folder / PARAMS_FILE).exists():
        write_text(folder / PARAMS_FILE, params)
    elif (folder / PARAMS_FILE).read_bytes() != params.encode():
        kept.append(folder / PARAMS_FILE)
    (folder / MonitorSettings().incoming).mkdir(parents=True, exist_ok=True)
    notes = [f"Kept your own {path}." for path in kept]
    return notes + _join_repository(folder, source) + _add_ignore_rules(folder, source)


def _refuse_other_pipeline(folder: Path) -> None:
    """Raise if `dvc.yaml` or `params.yaml` belongs to another pipeline: they cannot be shared."""
    if foreign := list(_foreign_files(folder)):
        command = f"calibrant init {shlex.quote(str(folder / 'calibration'))}"
        raise InputError(
            f"{folder.resolve()} has its own {listed(foreign, 3)}, so nothing was written. Put the "
            f"project in a subfolder, where it joins the same git and DVC repository: {command}, "
            "with the same options."
        )


def _foreign_files(folder: Path) -> Iterator[str]:
    """Those of another pipeline. A project's own may be edited, or from an earlier release."""
    if (graph := folder / "dvc.yaml").exists():
        if b"stages.conformalize" in graph.read_bytes():
            return
        yield graph.name
    if (folder / PARAMS_FILE).exists():
        settings = read_yaml(folder / PARAMS_FILE)
        if not (
            isinstance(settings, dict)
            and _REQUIRED_SECTIONS <= settings.keys() <= Params.model_fields.keys()
        ):
            yield PARAMS_FILE


def _data_to_copy(
    folder: Path, predictions: Path, data: DataSettings
) -> tuple[dict[Path, Path], DataSettings]:
    """The user's data files by their paths in the project, and settings that name the copies."""
    given = {"path": predictions}
    if data.label_file:
        given["label_file"] = Path(data.label_file)
    places = {key: Path("data", path.resolve().name) for key, path in given.items()}
    if len(set(places.values())) < len(places):
        raise InputError(f"{predictions} and {data.label_file} have one name. Rename one.")
    files = {places[k] / p.relative_to(path): p for k, path in given.items() for p in _walk(path)}
    if clash := next((name for name, p in files.items() if _differs(folder / name, p)), None):
        raise InputError(f"{folder / clash} exists, with other contents. Rename one of them.")
    return files, data.model_copy(update={key: place.as_posix() for key, place in places.items()})


def _differs(target: Path, original: Path) -> bool:
    return target.exists() and not filecmp.cmp(target, original, shallow=False)


def _check_labelled(path: Path, data: DataSettings) -> None:
    batches = stream_predictions(path, data, tell=remark)
    if not sum(int((rows.labels != NO_LABEL).sum()) for rows in batches):
        raise InputError(f"{path} has no labelled rows. Name the label column with --label.")


def _for_predictions(params: str, data: DataSettings, folder: Path) -> str:
    """Swap the example's data, model and name for the user's, keeping every comment elsewhere."""
    given = data.model_dump(exclude_defaults=True)
    version = json.dumps(given.pop("model_version", ""), ensure_ascii=False)
    lines = "".join(f"  {key}: {json.dumps(v, ensure_ascii=False)}\n" for key, v in given.items())
    model = (
        "  kind: predictions          # the data holds the scores, so no model is run\n"
        f"  version: {version:<17} # the base model's name: change it at each retraining\n"
    )
    for section, body in (("data", lines), ("model", model)):
        start, end = re.search(rf"^{section}:\n((?:  .*\n)+)", params, re.MULTILINE).span(1)  # type: ignore[union-attr]
        params = params[:start] + body + params[end:]
    params = _for_multilabel(params) if data.is_multilabel else params
    name = re.sub(r"[^\w.-]+", "-", folder.resolve().name).strip(".-") or "calibrant"
    return params.replace("name: fashion-mnist", f"name: {json.dumps(name, ensure_ascii=False)}")


def _for_multilabel(params: str) -> str:
    """Keep only the settings that apply."""
    unused = "|".join(key for keys in SINGLE_LABEL.values() for key in keys)
    params = re.sub(rf"^  ({unused}|correct_segments):.*\n", "", params, flags=re.MULTILINE)
    methods = f"  methods:\n    {METHOD}: {{}}           # the one that has a multi-label form\n"
    return re.sub(r"(?m)^(  #.*\n)*  methods:\n(    .*\n)+", methods, params)


def _join_repository(folder: Path, source: Path) -> list[str]:
    """Join the enclosing git and DVC repositories, or create them.

    DVC needs a git repository that does not ignore the project, or else `no_scm`.
    """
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


def _add_ignore_rules(folder: Path, source: Path, dry_run: bool = False) -> list[str]:
    """Make git and DVC ignore the project's state, appending to the user's own ignore files."""
    notes = []
    for path in (folder / ".gitignore", folder / ".dvcignore"):
        ours = (source / path.name).read_bytes()
        if path.exists():
            own = path.read_bytes()
            if not (missing := _missing_rules(ours.decode(), own.decode(errors="replace"))):
                continue
            ours = own + "\n".join(["\n", "# Calibrant", *missing, ""]).encode()
            notes.append(f"Added {counted(len(missing), 'line')} to {path}.")
        elif any((folder / name.strip("/")).exists() for name in _NARROWER_IGNORES):
            ours = "\n".join([*_missing_rules(ours.decode(), ""), ""]).encode()
        if not dry_run:
            write_bytes(path, ours)
    if shutil.which("git") and _git(folder, "check-ignore", "-q", _WINDOW) == 0:
        notes.append(f"Made git see {_WINDOW}, which DVC needs for a refit.")
        if not dry_run:
            path = folder / ".gitignore"
            write_bytes(path, path.read_bytes() + f"\n!/data/\n/data/*\n!/{_WINDOW}\n".encode())
    return notes


def _missing_rules(ours: str, own: str) -> list[str]:
    present = {line.strip() for line in own.splitlines()}
    lines = (
        line for line in ours.splitlines() if line[:1] not in ("", "#") and line not in present
    )
    return [
        one for line in lines for one in _NARROWER_IGNORES.get(line, [line]) if one not in present
    ]


def _git(folder: Path, *arguments: str) -> int:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    return done.returncode


@dataclass
class Upgrade:
    """What an upgrade changed, or would change in a dry run."""

    updated: list[str] = field(default_factory=list)
    edited: dict[str, str] = field(default_factory=dict)
    """The edited files, which were kept, each with its diff to this release's version."""
    notes: list[str] = field(default_factory=list)


def content_mark(content: bytes) -> str:
    """A short hash that git's conversion of line endings does not change."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def upgrade_project(dry_run: bool) -> Upgrade:
    """Update the working folder's template files, except those that the user has edited."""
    from ..store.local import has_store, migrate_store, pending_migration

    done, shipped, source = Upgrade(), read_json(SHIPPED), template()
    for path, original in files_in(source, FOLLOWED).items():
        name, new = path.as_posix(), original.read_bytes()
        old = path.read_bytes() if path.exists() else None
        if old is None or content_mark(old) in set(shipped.get(name, ())) - {content_mark(new)}:
            done.updated.append(name)
            if not dry_run:
                write_bytes(path, new)
        elif content_mark(old) != content_mark(new):
            done.edited[name] = "\n".join(_diff(name, old, new))
    done.notes += _add_ignore_rules(Path(), source, dry_run)
    if has_store():
        done.notes += pending_migration() if dry_run else migrate_store()
    return done


def _diff(name: str, old: bytes, new: bytes) -> Iterator[str]:
    own, ours = (content.decode(errors="replace").splitlines() for content in (old, new))
    return difflib.unified_diff(own, ours, f"{name} (yours)", f"{name} (Calibrant's)", lineterm="")
