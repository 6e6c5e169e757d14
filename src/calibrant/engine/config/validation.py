"""Checking settings, with errors that name the setting and its nearest match."""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
from pydantic import BaseModel, ValidationError

from ...core.errors import ConfigError, unknown_name
from ...core.rows import MULTILABEL
from ...model.calibrators.names import make_each
from .multilabel import refuse_for_multilabel
from .params import Params

FITTING = ("fit", "select", "conformal", "decisions", "cluster", "evaluate")


def params_of(
    settings: Mapping[str, Any],
    sections: Sequence[str],
    whole: Sequence[str] = (),
    data: Mapping[str, Any] | None = None,
    without: Sequence[str] = (),
) -> Params:
    """Build settings from flat keywords, placing each in the one of `sections` that has it.

    The keywords in `whole` are top-level keys, and are passed as they are. Those of the sections
    that would have no effect here are listed in `without`, and refused.

    >>> params_of({"alpha": 0.05, "seed": 3}, FITTING, ["seed"]).conformal.alpha
    0.05
    """
    defaults = Params().model_dump()
    section_of = {key: section for section in sections for key in defaults[section]}
    values: dict[str, Any] = {"data": dict(data or {})}
    for key, value in settings.items():
        if key == "methods" and not isinstance(value, Mapping):
            value = dict.fromkeys([value] if isinstance(value, str) else value)
        if key in without:
            raise ConfigError(f"The setting {key!r} would have no effect here. Drop it.")
        if key in whole:
            values[key] = _as_builtin(value)
        elif key in section_of:
            values.setdefault(section_of[key], {})[key] = _as_builtin(value)
        else:
            raise ConfigError(unknown_name("setting", key, [*section_of, *whole]))
    if values["data"].get("task") == MULTILABEL:
        refuse_for_multilabel({name: values.get(name, ()) for name in sections})
    return checked_params(values, "setting")


def _as_builtin(value: Any) -> Any:
    """Convert NumPy values, as a grid search passes them, since the settings' types are strict."""
    if isinstance(value, Mapping):
        return {key: _as_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_builtin(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def checked_params(values: Any, source: str, folder: Path = Path()) -> Params:
    """Validate plain data. `source` says where it came from, for errors."""
    try:
        params = Params.model_validate(values)
    except ValidationError as error:
        problems = {
            _setting_name(problem["loc"]): _explain(problem) for problem in error.errors()[::-1]
        }
        raise ConfigError(
            "\n".join(f"{source}: {p}" for p in reversed(problems.values()))
        ) from None
    for plugin in params.plugins:
        _import_plugin(folder / plugin)
    try:
        make_each(params.fit.methods)
    except ConfigError as error:
        raise ConfigError(f"{source}: fit.methods: {error}") from None
    return params


def _import_plugin(path: Path) -> None:
    """Run a user's Python file, once, so that it can register its calibrators."""
    name = f"calibrant_plugin_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"plugins: {path} is not a Python file. Give its path in the project.")
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _resolve(location: tuple[Any, ...]) -> tuple[list[str], Any]:
    """The leading parts of an error's location that name settings, and the last one's type."""
    names: list[str] = []
    kind: Any = Params
    for part in location:
        if not (
            isinstance(kind, type) and issubclass(kind, BaseModel) and part in kind.model_fields
        ):
            break
        names.append(part)
        kind = kind.model_fields[part].annotation
    return names, kind


def _setting_name(location: tuple[Any, ...]) -> str:
    names, kind = _resolve(location)
    return ".".join(map(str, location if hasattr(kind, "model_fields") else names))


def _explain(problem: Any) -> str:
    names, kind = _resolve(problem["loc"])
    prefix = f"{'.'.join(names)}: " if names else ""
    match problem["type"]:
        case "extra_forbidden":
            return prefix + unknown_name("key", problem["loc"][-1], kind.model_fields)
        case "literal_error":
            choices = [c for arg in get_args(kind) for c in get_args(arg) or [arg]]
            return prefix + unknown_name(
                "value", problem["input"], [c for c in choices if isinstance(c, str)]
            )
        case "value_error":
            return prefix + str(problem["ctx"]["error"])
        case "model_type":
            return f"{prefix}Expected keys and values, but got {problem['input']!r}."
    return f"{prefix}{problem['msg']}, but got {problem['input']!r}."
