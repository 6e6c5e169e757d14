"""The versions of what did the fitting."""

import platform
from importlib.metadata import version

from ..version import __version__


def software() -> dict[str, str]:
    """Calibrant's version, Python's, and those of the libraries that fit."""
    libraries = {name: version(name) for name in ("numpy", "scipy", "scikit-learn")}
    return {"calibrant": __version__, "python": platform.python_version(), **libraries}
