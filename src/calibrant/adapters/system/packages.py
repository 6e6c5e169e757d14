"""Optional dependencies, and the command that installs a missing one."""

import importlib.metadata
import importlib.util
import json
import platform
import shlex
import sys
from importlib.metadata import version
from pathlib import Path

from ...core.errors import ConfigError
from ...version import __version__

LIBRARY = Path(__file__).parents[2]


def require(extra: str, *modules: str) -> None:
    """Raise, with the install command, unless these modules of an extra can be imported."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise ConfigError(
            f"This needs {', '.join(missing)}, from Calibrant's '{extra}' extra. "
            f"Install it with: {install_command(extra)}"
        )


def install_command(extra: str) -> str:
    """Name the path or git URL that this copy came from, since Calibrant is on no index."""
    python = shlex.quote(sys.executable)
    has_pip = importlib.util.find_spec("pip") is not None
    installer = f"{python} -m pip install" if has_pip else f"uv pip install --python {python}"
    try:
        recorded = importlib.metadata.distribution("calibrant").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        recorded = None
    if recorded is None:
        return f"{installer} '/path/to/calibrant[{extra}]'"
    origin = json.loads(recorded)
    url = origin["url"]
    if "vcs_info" in origin:
        url = f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}"
    if origin.get("dir_info", {}).get("editable"):
        return f"{installer} -e {shlex.quote(f'{url}[{extra}]')}"
    return f"{installer} {shlex.quote(f'calibrant[{extra}] @ {url}')}"


def software() -> dict[str, str]:
    """Calibrant's version, Python's, and those of the libraries that fit."""
    libraries = {name: version(name) for name in ("numpy", "scipy", "scikit-learn")}
    return {"calibrant": __version__, "python": platform.python_version(), **libraries}
