"""Finding and loading a user's code, named `package.module:name` or `path/to/file.py:name`."""

import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ...core.errors import ConfigError, unknown_name


def source_file(import_path: str, setting: str) -> Path:
    """The file that holds the code, found without running any of it."""
    module = import_path.rpartition(":")[0]
    path = Path(module) if module.endswith(".py") else _module_file(module)
    if path is None or not path.is_file():
        raise ConfigError(
            f"{setting} names {module}, which was not found. Give a .py file's path, or a module "
            "that is installed or in the project's folder."
        )
    return path


def load(import_path: str, setting: str) -> Any:
    """Import the module, and return the function, class or object that the path names."""
    module, _, attributes = import_path.rpartition(":")
    path = source_file(import_path, setting)
    try:
        with _on_path(Path.cwd()):
            found = _run_file(path) if module.endswith(".py") else importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        raise ConfigError(f"{setting}: {module} cannot be imported: {error}") from error
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            public = [name for name in dir(found) if not name.startswith("_")]
            raise ConfigError(f"{setting}: {unknown_name(f'name in {module}', attribute, public)}")
        found = getattr(found, attribute)
    return found


def _module_file(module: str) -> Path | None:
    top, *inner = module.split(".")
    with _on_path(Path.cwd()):
        spec = importlib.util.find_spec(top) if top else None
        folders = list(spec.submodule_search_locations or []) if spec else []
    for name in inner:  # importlib.util.find_spec would import each parent package
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
        folders = [str(Path(folder, name)) for folder in folders]
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _run_file(path: Path) -> ModuleType:
    """Execute the file every time, with its folder on `sys.path` as a script's would be."""
    module = ModuleType(f"calibrant_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    with _on_path(path.resolve().parent):
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


@contextmanager
def _on_path(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
