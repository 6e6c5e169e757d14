"""The `calibrant` command.

Commands import MLflow, the store and the server only when they run. So the others start quickly,
and work in the light install.
"""

import atexit
import functools
import gc
from typing import Any

import typer

from ..adapters.system.console import plain_errors
from ..adapters.system.packages import require_full_install
from ..adapters.system.privacy import switch_off_telemetry
from .compare_command import compare
from .file_commands import evaluate, fit, monitor, predict, replay
from .label_commands import estimate, sample
from .options import Command
from .project_commands import (
    export,
    init,
    promote,
    reproduce,
    retire,
    rollback,
    serve,
    servers,
    status,
    switch,
    upgrade,
)
from .store_commands import explain, migrate, prune

app = typer.Typer(
    help="Calibrate a classifier's confidence, add prediction sets, and keep both true.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _needing_full_install(command: Command) -> Command:
    @functools.wraps(command)
    def checked(**arguments: Any) -> None:
        require_full_install(f"`calibrant {command.__name__}`")
        command(**arguments)

    return checked


for _command in (evaluate, fit, predict, monitor, estimate, sample, replay, compare):
    app.command(rich_help_panel="On a predictions file")(_command)
for _command in (init, upgrade, status, promote, rollback, switch, retire, reproduce, servers):
    app.command(rich_help_panel="For a project")(_needing_full_install(_command))
for _command in (serve, explain, prune, migrate):
    app.command(rich_help_panel="In production")(_needing_full_install(_command))
app.command(rich_help_panel="In production")(export)


def main() -> None:
    """Run the command line."""
    switch_off_telemetry()
    gc.set_threshold(20_000)  # the collector would scan MLflow's imports again and again
    atexit.register(gc.freeze)
    with plain_errors():
        app()
