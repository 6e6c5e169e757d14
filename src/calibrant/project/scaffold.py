"""Making a new project out of this repository's own stages, flows and settings."""

import filecmp
import json
import re
import shutil
from pathlib import Path

from ..config.data import DataSettings
from ..config.sections import MonitorSettings
from ..core.errors import InputError
from ..core.files import replacing, write_text
from ..core.labels import NO_LABEL
from ..io.predictions.reader import stream_predictions
from ..system.console import remark
from ..system.imports import LIBRARY
from .joining import add_ignored, join_repository, refuse_other_pipeline

FOLLOWED = ("stages", "flows", "dvc.yaml")
"""What users keep copies of, and `calibrant upgrade` brings forward."""

_EXAMPLE = "data/example"


def template() -> Path:
    """The files that a wheel carries, or the checkout in an editable install."""
    shipped = LIBRARY / "_project"
    return shipped if shipped.is_dir() else LIBRARY.parents[1]


def create_project(folder: Path, predictions: Path | None, data: DataSettings) -> list[str]:
    """Write whatever the project lacks, and return what there is to say of the user's own files."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name a folder for the project.")
    source = template()
    refuse_other_pipeline(folder)
    brings_data = predictions or (folder / "params.yaml").exists()
    copies = files_in(source, FOLLOWED if brings_data else (*FOLLOWED, _EXAMPLE))
    params = (source / "params.yaml").read_text(encoding="utf-8")
    if predictions:
        _check_labelled(predictions, data)
        given = {"path": predictions} | (
            {"label_file": Path(data.label_file)} if data.label_file else {}
        )
        places = {key: Path("data", path.resolve().name) for key, path in given.items()}
        if len(set(places.values())) < len(places):
            raise InputError(f"{predictions} and {data.label_file} have one name. Rename one.")
        own = {places[k] / p.relative_to(path): p for k, path in given.items() for p in _walk(path)}
        if clash := next((name for name, p in own.items() if _differs(folder / name, p)), None):
            raise InputError(f"{folder / clash} exists, with other contents. Rename one of them.")
        copies |= own
        moved = data.model_copy(update={key: place.as_posix() for key, place in places.items()})
        params = _for_predictions(params, moved, folder)

    kept = [folder / name for name, original in copies.items() if _differs(folder / name, original)]
    for name, original in copies.items():
        if not (folder / name).exists():
            with replacing(folder / name) as temporary:
                shutil.copyfile(original, temporary)
    if not (folder / "params.yaml").exists():
        write_text(folder / "params.yaml", params)
    elif (folder / "params.yaml").read_bytes() != params.encode():
        kept.append(folder / "params.yaml")
    (folder / MonitorSettings().incoming).mkdir(parents=True, exist_ok=True)
    told = [f"Kept your own {path}." for path in kept]
    return told + join_repository(folder, source) + add_ignored(folder, source)


def _walk(path: Path) -> list[Path]:
    found = [path] if path.is_file() else sorted(path.rglob("*"))
    return [file for file in found if file.is_file() and file.suffix != ".pyc"]


def files_in(root: Path, names: tuple[str, ...]) -> dict[Path, Path]:
    """Each file at or under these names, by its path from the root."""
    return {file.relative_to(root): file for name in names for file in _walk(root / name)}


def _differs(target: Path, original: Path) -> bool:
    return target.exists() and not filecmp.cmp(target, original, shallow=False)


def _check_labelled(path: Path, data: DataSettings) -> None:
    batches = stream_predictions(path, data, tell=remark)
    if not sum(int((rows.labels != NO_LABEL).sum()) for rows in batches):
        raise InputError(f"{path} has no labelled rows. Name the label column with --label.")


def _for_predictions(params: str, data: DataSettings, folder: Path) -> str:
    """Swap the example's data, model and name for the user's, keeping every comment elsewhere."""
    given = data.model_dump(exclude_defaults=True)
    lines = "".join(f"  {key}: {json.dumps(v, ensure_ascii=False)}\n" for key, v in given.items())
    model = (
        "  kind: predictions          # the data holds the scores, so no model is run\n"
        '  version: ""                # change this when the model behind the scores changes\n'
    )
    for section, body in (("data", lines), ("model", model)):
        start, end = re.search(rf"^{section}:\n((?:  .*\n)+)", params, re.MULTILINE).span(1)  # type: ignore[union-attr]
        params = params[:start] + body + params[end:]
    name = re.sub(r"[^\w.-]+", "-", folder.resolve().name).strip(".-") or "calibrant"
    return params.replace("name: fashion-mnist", f"name: {json.dumps(name, ensure_ascii=False)}")
