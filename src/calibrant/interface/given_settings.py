"""The settings of `params.yaml`, as keyword arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..config.loading import checked_params
from ..config.params import Params
from ..core.errors import ConfigError, unknown_name

FITTING = ("fit", "select", "conformal", "decisions", "cluster", "evaluate")


def params_of(
    settings: Mapping[str, Any],
    sections: Sequence[str],
    whole: Sequence[str] = (),
    data: Mapping[str, Any] | None = None,
) -> Params:
    """Put each setting in the one of some `sections` that has it. The `whole` go by their names.

    >>> params_of({"alpha": 0.05, "seed": 3}, FITTING, ["seed"]).conformal.alpha
    0.05
    """
    defaults = Params().model_dump()
    homes = {key: section for section in sections for key in defaults[section]}
    values: dict[str, Any] = {"data": dict(data or {})}
    for key, value in settings.items():
        if key == "methods" and not isinstance(value, Mapping):
            value = dict.fromkeys([value] if isinstance(value, str) else value)
        if key in whole:
            values[key] = _plain(value)
        elif key in homes:
            values.setdefault(homes[key], {})[key] = _plain(value)
        else:
            raise ConfigError(unknown_name("setting", key, [*homes, *whole]))
    return checked_params(values, "setting")


def _plain(value: Any) -> Any:
    """The settings are strict about types, and a grid search deals in NumPy's."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
