"""The `calibrant` command. Each command imports what it needs when it runs, to start quickly."""

import typer

from ..console import speaking_plainly
from ..telemetry import switch_off_telemetry
from . import project, scores

app = typer.Typer(
    help="Calibrate a classifier's confidence, add prediction sets, and keep both true.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (scores.evaluate, scores.fit, scores.predict, scores.monitor, scores.replay):
    app.command(rich_help_panel="On a predictions file")(_command)
for _command in (project.init, project.status, project.promote, project.rollback, project.servers):
    app.command(rich_help_panel="For a project")(_command)


def main() -> None:
    """Run the command line."""
    switch_off_telemetry()
    with speaking_plainly():
        app()
