"""The settings and the bundle that a command works with, inside a project or outside one."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..bundle.bundle import Bundle
from ..config.data import DataSettings
from ..config.loading import PARAMS_FILE, checked_params, load_params
from ..config.params import Params
from ..core.errors import ConfigError, InputError, caution
from ..bundle.saving import load_bundle
from ..project.inputs import production_settings, rows_for, where_present
from ..system.progress import with_progress
from ..core.rows import Rows
from ..io.predictions.reader import stream_predictions
from .options import Reading


def in_project() -> bool:
    """Whether the working folder is a Calibrant project, and not just any DVC one."""
    return Path(PARAMS_FILE).is_file() and Path("stages/conformalize.py").is_file()


def params_for(file: Path, reading: Reading, **sections: dict[str, Any]) -> Params:
    """The project's settings or the defaults, under whatever options were given."""
    params = load_params() if in_project() else Params()
    values = params.model_dump(exclude={"model"})
    values["data"] = production_settings(params).model_dump() | reading | {"path": str(file)}
    for section, changes in sections.items():
        values[section] |= {key: value for key, value in changes.items() if value is not None}
    merged = checked_params(values, "option")
    if not in_project():
        return merged
    present = where_present(file, merged.data).model_dump() | reading
    return merged.model_copy(update={"data": DataSettings(**present)})


def find_bundle(model: str | None, params: Params) -> Bundle | None:
    """The bundle that `--model` names, or else the project's champion if it has one."""
    if model is not None and not model.startswith("models:/"):
        return load_bundle(model)
    if model is None and not in_project():
        return None
    from ..registry.lookup import registered_bundle

    return registered_bundle(model, params)


def require_bundle(model: str | None, params: Params) -> Bundle:
    """As `find_bundle`, for commands that cannot do without."""
    if (bundle := find_bundle(model, params)) is None:
        raise ConfigError(
            "There is no champion here. Give --model, with a models:/ URI or the folder that "
            "`calibrant fit` wrote."
        )
    return bundle


def applies(champion: Bundle, params: Params) -> bool:
    """Whether the file is one that the champion can score. If it is another model's, say so."""
    path = Path(params.data.path)
    try:
        next(rows_for(champion, path, params.data))
    except InputError as error:
        next(stream_predictions(path, params.data))  # a fault of the file's own is still an error
        caution(f"The project's champion was not applied. {error}")
        return False
    return True


def read(params: Params, bundle: Bundle | None = None) -> Iterator[Rows]:
    """Stream the command's file, with a progress bar, as the bundle needs it if there is one."""
    path = Path(params.data.path)
    rows = rows_for(bundle, path, params.data) if bundle else stream_predictions(path, params.data)
    return with_progress(rows, f"Reading {path.name}")


class Labelled:
    """Passes on the labelled rows, and counts the rest."""

    def __init__(self, batches: Iterable[Rows], source: Path) -> None:
        self._batches, self._source = batches, source
        self.unlabelled = 0

    def __iter__(self) -> Iterator[Rows]:
        found = False
        for batch in self._batches:
            labelled = batch.labelled()
            self.unlabelled += len(batch) - len(labelled)
            if len(labelled):
                found = True
                yield labelled
        if not found:
            raise InputError(
                f"{self._source} has no labelled rows. Name their column with --label."
            )
        if self.unlabelled:
            caution(
                f"{self.unlabelled:,} row(s) of {self._source} have no label, and are left out."
            )
