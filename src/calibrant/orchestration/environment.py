"""The environment in which DVC, Prefect and their children run."""

import os
import sysconfig

from ..system.telemetry import switch_off_telemetry

_PREFECT = {
    "PREFECT_LOGGING_LEVEL": "WARNING",  # the flows print their own account
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",  # 20 is too few on a busy machine
}


def prepare_environment() -> None:
    """Call this before importing Prefect. A variable that the user has set is left alone.

    It switches off the tools' telemetry, quietens Prefect, and puts this Python first on `PATH`.

    Example:
        >>> from calibrant import orchestration
        >>> orchestration.prepare_environment()  # doctest: +SKIP
        >>> from prefect import flow  # doctest: +SKIP
    """
    switch_off_telemetry()
    for name, value in _PREFECT.items():
        os.environ.setdefault(name, value)
    # A stage's `python` is whichever PATH finds first.
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    if not path.startswith(scripts + os.pathsep):
        os.environ["PATH"] = scripts + os.pathsep + path
