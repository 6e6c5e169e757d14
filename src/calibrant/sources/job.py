"""What a worker needs to know of an extraction."""

import hashlib
import importlib.metadata
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..config.model import ComputeSettings, ModelSettings
from ..core import members
from ..core.files import digest
from .dependencies import model_files, model_folder

_LIBRARIES = ("torch", "torchvision", "timm", "pillow", "transformers", "xgboost", "lightgbm")


@dataclass(frozen=True)
class Job:
    """One extraction's model, and the place for its finished shards."""

    model: ModelSettings
    compute: ComputeSettings
    folder: Path
    recipe: str
    """A hash of the settings, files, code and libraries that the outputs depend on."""
    run: str
    """Unique, so that a long-lived worker never keeps an earlier extraction's model."""


def make_job(model: ModelSettings, compute: ComputeSettings, folder: Path) -> Job:
    """Describe a new extraction."""
    recipe = _recipe(model)
    if compute.scheduler:  # a worker has its own working directory
        model, folder = _with_absolute_paths(model), folder.absolute()
    return Job(model, compute, folder, recipe, uuid.uuid4().hex)


def _recipe(model: ModelSettings) -> str:
    code = [Path(__file__).parent, Path(members.__file__)]
    parts = [model.model_dump_json(), *map(digest, [*code, *model_files(model)])]
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            parts.append(f"{library} {importlib.metadata.version(library)}")
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _with_absolute_paths(model: ModelSettings) -> ModelSettings:
    paths = {"weights": model.weights, "name": model.name if model_folder(model) else None}
    for setting in ("name", "transform"):
        if ".py:" in (getattr(model, setting) or ""):
            paths[setting] = getattr(model, setting)
    absolute = {setting: str(Path(path).absolute()) for setting, path in paths.items() if path}
    return model.model_copy(update=absolute)
