"""Reading `params.yaml`."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...core.errors import CalibrantError, ConfigError
from ...engine.config.data import DataSettings
from ...engine.config.params import Params, RegistrySettings
from ...engine.config.validation import checked_params

PARAMS_FILE = "params.yaml"
_ANNOTATIONS = {"id", "label", "weight", "group", "time", "segments"}
_SPELLINGS = {"weight_kind", "label_map", "first_label", "date_order"}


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
    return params_in(path, plugins_in=path.parent)


def params_in(path: Path, plugins_in: Path) -> Params:
    """The settings in a `params.yaml`, which may be a copy that is away from its plugins."""
    params = checked_params(read_yaml(path), str(path), plugins_in)
    if params.data.model_version is not None:
        raise ConfigError(f"{path}: Name the base model in model.version, not data.model_version.")
    return _with_segment_default(params)


def _with_segment_default(params: Params) -> Params:
    """Switch `select.correct_segments` off if it is unset and would add a required input.

    A bundle that corrects by a segment needs that segment in every request.
    """
    is_set = "correct_segments" in params.select.model_fields_set
    if is_set or set(params.data.segments) <= {params.conformal.per}:
        return params
    select = params.select.model_copy(update={"correct_segments": False})
    select.model_fields_set.discard("correct_segments")
    return params.model_copy(update={"select": select})


def skips_segment_correction(params: Params) -> bool:
    """Whether that default switched the correction off. DVC cannot see it in `select`."""
    select = params.select
    return not select.correct_segments and "correct_segments" not in select.model_fields_set


def in_project() -> bool:
    """Whether the working folder is a Calibrant project, and not just any DVC one."""
    return Path(PARAMS_FILE).is_file() and Path("stages/conformalize.py").is_file()


def project_params() -> Params:
    """The settings of the project in the working folder, or else the defaults."""
    return load_params() if in_project() else Params()


def project_name() -> str:
    """The `registry.name` in the working folder, even if the other settings are invalid."""
    return raw_setting("registry", "name") or RegistrySettings().name


def raw_setting(section: str, key: str) -> str | None:
    """Read one setting without validation, even from a file that is not valid YAML."""
    with suppress(CalibrantError, OSError, ValueError, TypeError, LookupError):
        value = read_yaml(Path(PARAMS_FILE))[section][key]
        return None if value is None else str(value)
    with suppress(OSError):
        text = Path(PARAMS_FILE).read_text(encoding="utf-8", errors="replace")
        pattern = rf"^{section}:.*\n(?:[ #].*\n|\n)*? +{key}: *[\"']?(?!null\b)([^\s\"']+)"
        if found := re.search(pattern, text, re.MULTILINE):
            return found[1]
    return None


def production_settings(params: Params) -> DataSettings:
    """How to read production's files: as `data` is read, or only its ids, labels and the like."""
    if params.model.source is None:
        return params.data.model_copy(update={"label_file": None})
    return DataSettings(
        **params.data.model_dump(
            include=_ANNOTATIONS | _SPELLINGS | {"task", "fallback", "cost_columns"}
        )
    )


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
        raise ConfigError(f"{path} is not valid YAML: {_describe_yaml_error(error)}") from None


def _describe_yaml_error(error: Exception) -> str:
    """The problem and its position, without the quoted lines, which may hold the webhook's URL."""
    if (mark := getattr(error, "problem_mark", None)) is None:
        return str(error)
    problem = str(getattr(error, "problem", "")).partition(" with value")[0]
    return f"{problem}, at line {mark.line + 1}, column {mark.column + 1}."
