"""Reading and checking `params.yaml`, with errors that name the setting and its nearest match."""

import importlib.util
import sys
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from ..calibrators.names import make_each
from ..core.errors import ConfigError, unknown_name
from .params import Params

PARAMS_FILE = "params.yaml"


def load_params(path: Path = Path(PARAMS_FILE)) -> Params:
    """Read a project's settings, import its plugins, and check all of it.

    Args:
        path: The YAML file, as a `Path`. Plugins are found from its folder.

    Example:
        >>> from pathlib import Path
        >>> from calibrant.config import load_params
        >>> _ = Path("params.yaml").write_text("conformal: {alpha: 0.05}")
        >>> load_params().conformal.alpha
        0.05
    """
    return _sparing_callers(checked_params(read_yaml(path), str(path), path.parent))


def _sparing_callers(params: Params) -> Params:
    """Unless it is asked to, a project corrects by no segment that its callers need not send."""
    is_asked = "correct_segments" in params.select.model_fields_set
    if is_asked or set(params.data.segments) <= {params.conformal.per}:
        return params
    select = params.select.model_copy(update={"correct_segments": False})
    select.model_fields_set.discard("correct_segments")
    return params.model_copy(update={"select": select})


def spares_callers(params: Params) -> bool:
    """Whether that rule has switched the correction off, which no key of `select` then shows."""
    select = params.select
    return not select.correct_segments and "correct_segments" not in select.model_fields_set


def in_project() -> bool:
    """Whether the working folder is a Calibrant project, and not just any DVC one."""
    return Path(PARAMS_FILE).is_file() and Path("stages/conformalize.py").is_file()


def project_params() -> Params:
    """The settings of the project in the working folder, or else the defaults."""
    return load_params() if in_project() else Params()


def read_yaml(path: Path) -> Any:
    """Read YAML 1.2, as DVC does."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    if not path.is_file():
        raise ConfigError(
            f"There is no {path}. Run this in a project's folder, or make one: calibrant init DIR"
        )
    try:
        return YAML(typ="safe", pure=True).load(path) or {}
    except (YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {_yaml_fault(error)}") from None


def _yaml_fault(error: Exception) -> str:
    """Its place and kind, without the lines around it, one of which may hold the webhook."""
    if (mark := getattr(error, "problem_mark", None)) is None:
        return str(error)
    problem = str(getattr(error, "problem", "")).partition(" with value")[0]
    return f"{problem}, at line {mark.line + 1}, column {mark.column + 1}."


def checked_params(values: Any, source: str, folder: Path = Path()) -> Params:
    """Validate plain data. `source` says where it came from, for errors."""
    try:
        params = Params.model_validate(values)
    except ValidationError as error:
        problems = {_place(problem["loc"]): _explain(problem) for problem in error.errors()[::-1]}
        raise ConfigError(
            "\n".join(f"{source}: {p}" for p in reversed(problems.values()))
        ) from None
    for plugin in params.plugins:
        import_plugin(folder / plugin)
    try:
        make_each(params.fit.methods)
    except ConfigError as error:
        raise ConfigError(f"{source}: fit.methods: {error}") from None
    return params


def import_plugin(path: Path) -> None:
    """Run a user's Python file, once, so that it can register its calibrators."""
    name = f"calibrant_plugin_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"plugins: {path} is not a Python file. Give its path in the project.")
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _walk(location: tuple[Any, ...]) -> tuple[list[str], Any]:
    """The leading parts of an error's location that are settings, and the last one's type."""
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


def _place(location: tuple[Any, ...]) -> str:
    names, kind = _walk(location)
    return ".".join(map(str, location if hasattr(kind, "model_fields") else names))


def _explain(problem: Any) -> str:
    names, kind = _walk(problem["loc"])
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
