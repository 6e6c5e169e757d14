"""What is installed, and the command that adds a missing extra or the full install."""

import importlib.util
import json
import platform
import shlex
import sys
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ...core.errors import MissingDependencyError
from ...version import __version__

LIBRARY = Path(__file__).parents[2]

FULL, CORE = "calibrant", "calibrant-core"
FULL_ONLY = ("dvc", "mlflow", "prefect", "fastapi", "sqlalchemy", "alembic")
"""The tools that projects, the registry and the server run on, which `calibrant-core` lacks."""

_CORE_FOLDER = "packaging/core"


def require(extra: str, *modules: str) -> None:
    """Raise, with the install command, unless these modules of an extra are installed."""
    if missing := _missing(modules):
        raise MissingDependencyError(
            f"This needs {missing}, from Calibrant's '{extra}' extra. "
            f"Install it with: {install_command(extra)}"
        )


def require_full_install(feature: str) -> None:
    """Raise, with the install command, unless the tools of the full install are installed."""
    if missing := _missing(FULL_ONLY):
        raise MissingDependencyError(
            f"{feature} needs the full install of Calibrant, and this one lacks {missing}. "
            f"Install it with: {install_command()}"
        )


def _missing(modules: tuple[str, ...]) -> str:
    return ", ".join(name for name in modules if importlib.util.find_spec(name) is None)


def install_command(extra: str = "") -> str:
    """The command that adds an extra to this install, or with no extra, makes it the full one.

    Calibrant is on no package index, so it names the path or URL that this copy came from.
    """
    name, origin = _installed()
    if name == CORE and not extra:
        name, origin = FULL, _full_origin(origin)
    python, extras = shlex.quote(sys.executable), f"[{extra}]" if extra else ""
    has_pip = importlib.util.find_spec("pip") is not None
    installer = f"{python} -m pip install" if has_pip else f"uv pip install --python {python}"
    return f"{installer} {shlex.join(_requirement(name, extras, origin))}"


def _installed() -> tuple[str, dict[str, Any]]:
    """The distribution's name, and its installer's record of where it came from (PEP 610)."""
    for name in (FULL, CORE):
        for found in distributions(name=name):
            return name, json.loads(found.read_text("direct_url.json") or "{}")
    return FULL, {}


def _full_origin(core: dict[str, Any]) -> dict[str, Any]:
    """Where the full distribution is, given the light one's origin. It is empty if unknown."""
    if "subdirectory" in core:
        return core | {"subdirectory": core["subdirectory"].removesuffix(_CORE_FOLDER).strip("/")}
    folder, _, last = core.get("url", "").rpartition("/")
    if "archive_info" in core:
        url = f"{folder}/{last.replace('calibrant_core-', 'calibrant-')}"
    else:
        url = core.get("url", "").removesuffix(f"/{_CORE_FOLDER}")
    is_absent = url.startswith("file:") and not Path(unquote(urlsplit(url).path)).exists()
    return {} if is_absent or url == core.get("url", "") else core | {"url": url}


def _requirement(name: str, extras: str, origin: dict[str, Any]) -> list[str]:
    """The installer's arguments. With an unknown origin, the user fills in a clone's path."""
    if not origin:
        return ["/path/to/calibrant" + (f"/{_CORE_FOLDER}" if name == CORE else "") + extras]
    url = origin["url"]
    if origin.get("dir_info", {}).get("editable"):
        return ["-e", url + extras]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return [f"{name}{extras} @ {url}"]


def software() -> dict[str, str]:
    """The versions of Calibrant, Python and the libraries that a fit depends on."""
    libraries = {name: version(name) for name in ("numpy", "scipy", "scikit-learn")}
    return {"calibrant": __version__, "python": platform.python_version(), **libraries}
