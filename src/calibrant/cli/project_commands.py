"""The commands that make a project and look after its registry."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..config.loading import checked_params, load_params
from ..core.errors import ConfigError
from ..core.files import read_json
from ..lifecycle.records import Overview
from ..project.scaffold import create_project
from ..reporting.words import describe_figures
from ..system.console import say
from .options import Json, Reading, show, with_reading_options

if TYPE_CHECKING:
    from ..registry.versions import Versions

Reason = Annotated[str, typer.Option(help="Why, for the audit trail.")]

_EVALUATION, _REPORT = Path("reports/evaluation.json"), Path("reports/report.html")
_STATUS = Path("build/standing.json")
_ACTIONS = {
    "gate": "passed the gate",
    "steer": "took over",
    "promote": "promoted",
    "rollback": "restored",
}
_LINES_SHOWN = 10


@with_reading_options
def init(
    folder: Annotated[Path, typer.Argument(help="The project's folder.")],
    reading: Reading,
    predictions: Annotated[
        Path | None, typer.Option(help="Your predictions file. Without it, the example.")
    ] = None,
) -> None:
    """Make a project in which `dvc repro` works. No existing file is changed."""
    if reading and predictions is None:
        raise ConfigError("The options for reading a file need --predictions.")
    data = checked_params({"data": reading}, "option").data
    for path in create_project(folder, predictions, data):
        say(f"Kept your own {path}.")
    say(f"The project is ready. Next: cd {shlex.quote(str(folder))} && dvc repro")


@contextmanager
def _versions() -> Iterator["Versions"]:
    name = load_params().registry.name
    from ..registry.store import open_store
    from ..registry.versions import Versions

    with open_store() as store:
        yield Versions(store, name)


def status(as_json: Json = False) -> None:
    """Show the latest figures, the registered versions and the changes of champion."""
    with _versions() as versions:
        overview = versions.overview()
    lines = []
    if _EVALUATION.exists() and _STATUS.exists():
        lines.append(f"The pipeline's latest run made version {read_json(_STATUS)['version']}.")
        lines += [*describe_figures(read_json(_EVALUATION)), ""]
    lines += _describe_registry(overview)
    show(as_json, overview, lines + [f"Report: {_REPORT}"] * _REPORT.exists())


def _describe_registry(overview: Overview) -> list[str]:
    if not overview["versions"]:
        return [f"{overview['name']} has no versions yet. Run: dvc repro"]
    champion = f"version {overview['champion']}" if overview["champion"] else "none yet"
    lines = [f"Registered model {overview['name']}. Champion: {champion}."]
    for number, version in enumerate(reversed(overview["versions"])):
        if number < _LINES_SHOWN or version["state"] == "champion":
            lines.insert(1, "  {version:>3}  {state:<17}  {created}  {method}".format(**version))
    newest = overview["versions"][-1]
    for version in overview["versions"]:
        is_latest = version is newest or version["version"] == overview["challenger"]
        if is_latest and version["state"] in ("refused", "awaiting approval", "withdrawn"):
            lines.append(f"Version {version['version']}: {' '.join(version['reasons'])}")
    if len(overview["audit"]) > 1:
        lines.append("Changes of champion:")
        for entry in overview["audit"][-_LINES_SHOWN:]:
            what = f"version {entry['to']} {_ACTIONS[entry['action']]} ({entry['user']})"
            lines.append(f"  {entry['time']}  {what}. {entry['reason'].split('. ')[0]}")
    return lines


def promote(
    version: Annotated[int, typer.Argument(help="The version's number.")],
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Make a version the champion, whatever the gate said."""
    with _versions() as versions:
        versions.promote(versions.get(version), reason, by_hand=True)
    show(as_json, {"champion": version}, [f"Version {version} is the champion."])


def rollback(reason: Reason = "", as_json: Json = False) -> None:
    """Bring back the previous champion. Only `promote` can restore the present one."""
    with _versions() as versions:
        number = versions.roll_back(reason).number
    show(as_json, {"champion": number}, [f"Version {number} is the champion again."])


def reproduce(
    version: Annotated[int, typer.Argument(help="A steered version's number.")],
    as_json: Json = False,
) -> None:
    """Work a steered version out again from what its run stored, and compare the bytes."""
    from ..project.steered_versions import reproduces
    from ..registry.store import open_store
    from ..registry.versions import Versions

    name = load_params().registry.name
    with open_store() as store:
        versions = Versions(store, name)
        is_same = reproduces(store, versions, versions.get(version))
    other = "comes out differently. Use the software that its `software` tag names."
    line = f"Version {version} " + ("is reproduced to the byte." if is_same else other)
    show(as_json, {"version": version, "reproduced": is_same}, [line])
    raise typer.Exit(0 if is_same else 1)


def servers(
    prefect_port: Annotated[int, typer.Option(help="Prefect's port.", min=1, max=65535)] = 4200,
    mlflow_port: Annotated[int, typer.Option(help="MLflow's port.", min=1, max=65535)] = 5000,
) -> None:
    """Run a Prefect server and MLflow's UI on 127.0.0.1, until interrupted."""
    from ..orchestration.servers import run_servers
    from ..registry.store import tracking_uri

    with _versions():  # creates the database, which the UI's processes would race to do
        pass
    elsewhere = os.environ.get("MLFLOW_TRACKING_URI", "").startswith("http")
    run_servers(prefect_port, mlflow_port, None if elsewhere else tracking_uri())
