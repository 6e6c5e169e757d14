"""The settings in `params.yaml`, and their validation."""

from .adapters.files.params import load_params
from .engine.config.params import Params

__all__ = ["Params", "load_params"]
