"""Packaging a bundle as an MLflow model that loads without Calibrant, and unpacking it."""

import shutil
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import numpy as np
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ParamSchema, ParamSpec

from ...core.errors import InputError
from ...core.persistence import digest, write_text
from ...model.bundle.bundle import Bundle, load_bundle
from ...model.bundle.saving import MANIFEST
from ..system.packages import LIBRARY

_BUNDLE = "artifacts/bundle"
_RUNTIME = """from .model.bundle import multilabel
from .model.bundle.bundle import load_bundle as load
"""


def save_model(
    bundle: Path, plugins: Sequence[str], destination: Path, holders: Mapping[str, str]
) -> str:
    """Write the pyfunc model. It has no input signature, since those are strict about dtype.

    A plugin imports `calibrant` itself, so a model with plugins needs Calibrant installed. Any
    other has a copy of the code that predicts, unless `holders` gives a URI for that package's
    name. Returns the name.
    """
    alpha = ParamSpec("alpha", "double", load_bundle(bundle).sets.alphas[0])
    with TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        runtime = None if plugins else _copy_runtime(Path(scratch))
        package = runtime.name if runtime else "calibrant"
        borrowed = {"code_from": holders[package]} if runtime and package in holders else {}
        mlflow.pyfunc.save_model(
            str(destination),
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={
                "bundle": str(shutil.copytree(bundle, Path(scratch, "bundle"))),
                **{f"plugin_{Path(plugin).stem}": plugin for plugin in plugins},
            },
            code_paths=[str(runtime)] if runtime and not borrowed else None,
            model_config={"package": package, **borrowed},
            signature=ModelSignature(params=ParamSchema([alpha])),
            pip_requirements=[f"mlflow=={mlflow.__version__}", f"numpy=={np.__version__}"],
        )
    return package


def fetch_bundle(model_uri: str, tracking_uri: str | None = None) -> Bundle:
    """The bundle inside a logged or registered model. None of the model's code is run."""
    with TemporaryDirectory() as scratch:
        fetch = partial(mlflow.artifacts.download_artifacts, tracking_uri=tracking_uri)
        try:
            folder = Path(fetch(f"{model_uri}/{_BUNDLE}", dst_path=scratch))
        except (MlflowException, OSError):  # the whole model shows if the registry is at fault
            folder = Path(fetch(model_uri, dst_path=scratch), _BUNDLE)
        if not (folder / MANIFEST).exists():
            raise InputError(f"{model_uri} is not a model that Calibrant registered.")
        return load_bundle(folder)


def plugins_tag(plugins: Sequence[str]) -> str:
    """Hashes of the plugins' code, which is served with the bundle."""
    return " ".join(digest(Path(plugin))[:16] for plugin in plugins)


def _copy_runtime(scratch: Path) -> Path:
    """Copy the two layers that predict into a package whose name has a hash of their code.

    MLflow puts it on `sys.path`, where it must shadow neither Calibrant nor another version's.
    """
    copy = scratch / "runtime"
    for layer in ("core", "model"):
        shutil.copytree(LIBRARY / layer, copy / layer, ignore=shutil.ignore_patterns("__pycache__"))
    write_text(copy / "__init__.py", _RUNTIME)
    return copy.rename(scratch / f"_calibrant_{digest(copy)[:12]}")
