"""The commands for a project's store: `explain`, `prune` and `migrate`."""

import time
from typing import Annotated

import typer

from ..adapters.files.params import load_params
from ..adapters.system.console import say
from ..adapters.system.privacy import STORE_URL
from ..core.durations import seconds_in
from ..core.errors import ConfigError, InputError, listed
from .options import Json, show


def explain(
    row_id: Annotated[str, typer.Argument(metavar="ID", help="The row's id, as in its answer.")],
    project: Annotated[
        str | None,
        typer.Option(
            envvar="CALIBRANT_PROJECT", help="Outside a project's folder, the one to search."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what a row was answered, by which version, who promoted that and why, and its label."""
    from ..adapters.project.explaining import describe_explanations, explanations, searched

    if not (names := searched(project)):
        raise ConfigError(f"Run this in a project's folder, or set {STORE_URL}.")
    found = [one for name in names for one in explanations(row_id.strip(), name)]
    if found or as_json:
        show(as_json, found, describe_explanations(row_id, found))
    if not found:
        raise InputError(
            f"No row of {listed(names)} has the id {row_id!r}. A service logs within a second or "
            "two, a file is read by the next run, and rows go after monitor.retention. "
            "`calibrant status` tells if this is the wrong store."
        )


def prune(
    older_than: Annotated[
        str | None, typer.Option(help="An age, such as 90d. The default is monitor.retention.")
    ] = None,
    rollbacks: Annotated[
        int, typer.Option(help="How many rollbacks in a row must stay possible.", min=1)
    ] = 5,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Change nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Delete old rows, versions and MLflow runs, but none that serves or that a kept row needs."""
    params = load_params()
    if not (age := older_than or params.monitor.retention):
        raise ConfigError("Give --older-than, as in 90d, or set monitor.retention.")
    try:
        before = time.time() - seconds_in(age)
    except ValueError as error:
        raise ConfigError(f"--older-than: {error}") from None
    if (mature := params.monitor.mature_after) and seconds_in(age) <= seconds_in(mature):
        raise ConfigError(f"--older-than must exceed monitor.mature_after, which is {mature}.")
    from ..adapters.project.pruning import prune_project

    plan = prune_project(params, before, rollbacks, dry_run)
    show(as_json, {**plan.as_data(), "dry_run": dry_run}, plan.describe(is_done=not dry_run))


def migrate(
    source: Annotated[
        str | None,
        typer.Option("--from", help="The URL of the store to move, if not this folder's."),
    ] = None,
    afresh: Annotated[
        bool,
        typer.Option(
            "--afresh", help="Go on without a lost store, or delete a lost registry's checks."
        ),
    ] = False,
) -> None:
    """Move this folder's store to CALIBRANT_STORE_URL, and its registry to MLFLOW_TRACKING_URI."""
    params = load_params()
    from ..adapters.project import migrating

    for line in migrating.start_afresh(params) if afresh else migrating.migrate(params, source):
        say(line)
