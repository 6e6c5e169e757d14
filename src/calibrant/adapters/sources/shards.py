"""Running a model on one shard, here or on a Dask worker, and keeping the result for a rerun."""

import hashlib
import importlib
import importlib.metadata
import os
import threading
import uuid
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ... import core
from ...core.errors import RowError
from ...core.hashing import hash_rows
from ...core.numerics import Array
from ...core.persistence import digest, replacing
from ...engine.config.model import MODEL_KINDS, ComputeSettings, ModelSettings
from .dependencies import model_files, model_folder
from .model import Image, Inputs, Model, Outputs, Traits

_LIBRARIES = ("torch", "torchvision", "timm", "pillow", "transformers", "xgboost", "lightgbm")
_CODE = (Path(__file__).parent, Path(core.__file__).parent)  # `core` averages MC dropout's passes
_NOISY_LIBRARIES = "PIL|torch|timm|transformers|huggingface_hub|xgboost|lightgbm"

_loaded: dict[str, Model] = {}
_model_lock = threading.Lock()  # a model has state, and uses every core by itself


@dataclass(frozen=True)
class Job:
    """One extraction's model, and the folder for its finished shards."""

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
    parts = [model.model_dump_json(), *map(digest, [*_CODE, *model_files(model)])]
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


def describe(job: Job) -> Traits:
    """Load the model, and return its traits."""
    with _using_model(job) as model:
        return model.traits


def run_shard(job: Job, inputs: Inputs) -> Outputs:
    """The model's outputs, read from the cache if an earlier run had the same inputs."""
    with _using_model(job) as model:
        path = job.folder / f"{_key(job.recipe + model.traits.digest, inputs)}.npz"
        if (cached := _read_cached(path)) is not None:
            return cached
        outputs = model.predict(inputs)
    _check_finite(outputs)
    arrays = {name: array for name, array in vars(outputs).items() if array is not None}
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, **arrays)
    return outputs


def unload() -> None:
    """Free this process's model."""
    _loaded.clear()


@contextmanager
def _using_model(job: Job) -> Iterator[Model]:
    with _model_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=_NOISY_LIBRARIES)
        if job.run not in _loaded:
            unload()
            _loaded[job.run] = _load(job.model, job.compute)
        yield _loaded[job.run]


def _load(model: ModelSettings, compute: ComputeSettings) -> Model:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    module, _, name = MODEL_KINDS[model.kind].source.partition(":")
    return getattr(importlib.import_module(f".{module}", __package__), name)(model, compute)


def input_hashes(inputs: Inputs) -> Array:
    """A 64-bit hash of each input: its numbers, its text, or its image's bytes."""
    if isinstance(inputs, np.ndarray):
        return hash_rows(inputs)
    return np.frombuffer(b"".join(each[:8] for each in _digests(inputs)), "<u8")


def _key(recipe: str, inputs: Inputs) -> str:
    content = inputs.tobytes() if isinstance(inputs, np.ndarray) else b"".join(_digests(inputs))
    return hashlib.sha256(recipe.encode() + content).hexdigest()


def _digests(inputs: Iterable[Image | str]) -> Iterator[bytes]:
    for row, item in enumerate(inputs):
        try:
            content = item.read_bytes() if isinstance(item, Path) else item
        except OSError as error:
            raise RowError(row, f"the image cannot be read: {error.strerror}.") from error
        yield hashlib.sha256(content.encode() if isinstance(content, str) else content).digest()


def _read_cached(path: Path) -> Outputs | None:
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return Outputs(**arrays)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile):  # absent or truncated
        return None


def _check_finite(outputs: Outputs) -> None:
    # A row's maximum reveals NaN and +inf, but allows -inf, which masks a class.
    for name, values in (
        ("logits", outputs.logits.max(1)[:, None]),
        ("features", outputs.features),
    ):
        if values is not None and not (finite := np.isfinite(values).all(axis=1)).all():
            raise RowError(
                int(finite.argmin()),
                f"the model gave NaN or infinite {name}. Check this input and the model's "
                "weights; if model.precision is fp16, try bf16 or float32.",
            )
