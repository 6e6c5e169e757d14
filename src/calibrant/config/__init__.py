"""The settings in `params.yaml`, and their validation."""

from .loading import load_params
from .params import Params

__all__ = ["Params", "load_params"]
