"""The commands that create a project, manage its registry, and serve or export a bundle."""

import shlex
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..adapters.files.params import in_project, load_params, project_params
from ..adapters.project.scaffold import create_project, upgrade_project
from ..adapters.reports.status import (
    describe_default,
    describe_health,
    describe_registry,
    describe_situation,
    of_base_model,
)
from ..adapters.reports.text import describe_figures
from ..adapters.system.console import say
from ..adapters.system.packages import require
from ..adapters.system.privacy import STORE_URL
from ..core.errors import CalibrantError, ConfigError, listed, warn
from ..core.persistence import read_json
from ..engine.config.validation import checked_params
from .context import advising_on, require_bundle
from .options import Json, Model, Reading, show, with_reading_options

if TYPE_CHECKING:
    from ..adapters.project.state import ProjectState
    from ..adapters.registry.registry import Registry

Reason = Annotated[str, typer.Option(help="Why, for the promotion history.")]
ModelName = Annotated[str, typer.Argument(help="The base model's name, its model.version.")]
OfModel = Annotated[str | None, typer.Option(help="The base model, if not the default.")]

_SET_ASIDE = (
    "The labels that have come so far are set aside, so the loop learns only from new ones."
)
_SET_BY_NEW_PROJECTS = (
    ("recalibrate", "steer"),
    ("monitor", "retention"),
    ("registry", "switch"),
    ("registry", "share_code"),
)
_EVALUATION, _STATUS = Path("reports/evaluation.json"), Path("build/standing.json")


def _setting(variable: str, description: str, **limits: Any) -> Any:
    """An option that the environment can set too."""
    return typer.Option(envvar=f"CALIBRANT_{variable}", help=description, **limits)


@with_reading_options
def init(
    folder: Annotated[Path, typer.Argument(help="The project's folder.")],
    reading: Reading,
    predictions: Annotated[
        Path | None, typer.Option(help="Your predictions file. Without it, the example.")
    ] = None,
) -> None:
    """Make a project in which `dvc repro` works. It joins any git and DVC repository around it."""
    if reading and predictions is None:
        raise ConfigError("The options for reading a file need --predictions.")
    data = checked_params({"data": reading}, "option").data
    with advising_on(predictions, data) if predictions else nullcontext():
        notes = create_project(folder, predictions, data)
    say(*notes, f"The project is ready. Next: cd {shlex.quote(str(folder))} && dvc repro")


def upgrade(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Change nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Bring the unedited stages, flows and dvc.yaml up to date, and show a diff for edited ones."""
    if not in_project():
        raise ConfigError(
            "This is not a Calibrant project. Run this in the folder that `init` made."
        )
    params, done = load_params(), upgrade_project(dry_run)
    lines = [f"{'Would update' if dry_run else 'Updated'} {name}." for name in done.updated]
    for name, diff in done.edited.items():
        lines += [f"Kept {name}, which you have edited. It still works. The new one differs:", diff]
    lines = [*lines, *done.notes] or ["The project is up to date."]
    for section, key in _SET_BY_NEW_PROJECTS:
        if key not in getattr(params, section).model_fields_set:
            lines.append(f"New projects also set {section}.{key}. See docs/params.md.")
    show(as_json, asdict(done), lines)


def status(
    every: Annotated[
        bool, typer.Option("--all", help="Say which of the shared store's projects need attention.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what is serving, when the monitor last ran, what needs a person, and the versions."""
    if every:
        from ..adapters.project.fleet import describe_projects, summaries

        if not (projects := summaries()):
            raise ConfigError(f"There is no project here, or in a store that {STORE_URL} names.")
        show(as_json, {"projects": projects}, describe_projects(projects))
        return
    state = _refreshed()
    from ..adapters.project.pages import MONITOR_PAGE, REPORT
    from ..adapters.project.status import situation_of

    pages = {"Report": REPORT, "Monitor": MONITOR_PAGE}
    situation, lines = situation_of(state), []
    latest = state.overview["versions"][-1:] if state.overview else []
    if _EVALUATION.exists() and _STATUS.exists():
        made = read_json(_STATUS)
        if all(made["version"] >= one["version"] for one in latest):  # or it is old news
            run = f"The pipeline's latest run made version {made['version']}{of_base_model(made)}."
            lines += [run, *describe_figures(read_json(_EVALUATION)), ""]
    lines += describe_registry(state.overview) if state.overview else [situation["serving"]]
    lines += describe_situation(situation)
    health = list(describe_health(situation))
    lines = [*health, "", *lines] if situation["notices"] else [*lines, *health]
    lines += [f"{title}: {page}" for title, page in pages.items() if page.exists()]
    show(as_json, {**(state.overview or {}), **situation}, lines)
    if state.faults:
        raise CalibrantError(" ".join(state.faults))


def promote(
    version: Annotated[int, typer.Argument(help="The version's number.")],
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Make a version the champion of its base model, whatever the gate said."""
    with _registry() as registry:
        registry.promote(chosen := registry.get(version), reason, by_hand=True)
        status = registry.status(chosen)
    lines = [
        f"Version {version} is the champion{of_base_model(status)}.",
        *describe_default(status),
    ]
    show(as_json, {"champion": version, "model_version": status["model_version"]}, lines)
    _refreshed()


def rollback(reason: Reason = "", model_version: OfModel = None, as_json: Json = False) -> None:
    """Bring back a base model's previous champion. Only `promote` can restore the present one."""
    with _registry() as registry:
        status = registry.status(registry.roll_back(reason, model_version))
    number, name = status["version"], status["model_version"]
    lines = [f"Version {number} is the champion again, for the base model {name}.", _SET_ASIDE]
    show(as_json, {"champion": number, "model_version": name}, lines)
    _refreshed()


def switch(name: ModelName, reason: Reason = "", as_json: Json = False) -> None:
    """Make a base model the default, for callers that name none. Nothing of the other is lost."""
    with _registry() as registry:
        number = registry.switch(name, reason).champion.number
    lines = [
        f"{name} is the default, with version {number} as its champion.",
        f"Callers and files that name no base model must now give the scores of {name}.",
    ]
    show(as_json, {"champion": number, "model_version": name}, lines)
    _refreshed()


def retire(name: ModelName, reason: Reason = "", as_json: Json = False) -> None:
    """Stop serving and monitoring a base model. `switch` can still bring it back."""
    with _registry() as registry:
        registry.retire(name, reason)
    line = f"{name} is retired, so requests that name it are refused. Its versions and rows stay."
    show(as_json, {"retired": name}, [line])
    _refreshed()


def reproduce(
    version: Annotated[int, typer.Argument(help="The number of an online update or a refit.")],
    as_json: Json = False,
) -> None:
    """Recompute an online update or a refit from the files in its run, and compare the bytes."""
    from ..adapters.project.refitting import reproduces

    with _registry() as registry:
        is_same = reproduces(registry, registry.get(version), load_params())
    other = "comes out differently. Use the software that its `software` tag names."
    line = f"Version {version} " + ("is reproduced to the byte." if is_same else other)
    show(as_json, {"version": version, "reproduced": is_same}, [line])
    raise typer.Exit(0 if is_same else 1)


def servers(
    prefect_port: Annotated[int, typer.Option(help="Prefect's port.", min=1, max=65535)] = 4200,
    mlflow_port: Annotated[int, typer.Option(help="MLflow's port.", min=1, max=65535)] = 5000,
) -> None:
    """Run a Prefect server and MLflow's UI on 127.0.0.1, until interrupted."""
    from ..adapters.registry.connection import Location, open_mlflow
    from ..adapters.registry.tracking import ui_pages
    from ..orchestration.servers import run_servers

    name = load_params().registry.name
    with open_mlflow() as mlflow:  # creates the database, which the UI's processes would race to do
        pages = ui_pages(mlflow, name)
    run_servers(prefect_port, mlflow_port, Location.here().tracking, pages)


def serve(
    model: Annotated[
        str | None,
        _setting("MODEL", "A bundle's folder or a models:/ URI. In a project, the champion."),
    ] = None,
    host: Annotated[
        str, _setting("HTTP_HOST", "A non-loopback host needs CALIBRANT_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, _setting("HTTP_PORT", "The port.", min=0, max=65535)] = 8000,
    incoming: Annotated[
        Path | None, _setting("INCOMING", "The folder to log to, unless the store is shared.")
    ] = None,
    max_mb: Annotated[float, _setting("MAX_MB", "The largest body, in megabytes.", min=0.001)] = 8,
    project: Annotated[
        str | None, _setting("PROJECT", "The project's registry.name, outside its folder.")
    ] = None,
    allowed_hosts: Annotated[
        str, _setting("ALLOWED_HOSTS", "With no token, other names that callers use, with commas.")
    ] = "",
    keep_alive: Annotated[
        int,
        _setting("KEEP_ALIVE", "Seconds to keep an idle connection: more than a balancer.", min=1),
    ] = 75,
    drain: Annotated[
        float, _setting("DRAIN", "Seconds to go on after SIGTERM, with /ready failing.", min=0)
    ] = 0,
) -> None:
    """Answer over HTTP with each base model's champion, and log rows and labels for the monitor."""
    from ..serving.routes import Access
    from ..serving.server import Listening, run_server
    from ..serving.service import Service

    access = Access.of(host, allowed_hosts, max_mb)
    run_server(
        lambda: Service(model, incoming, project), access, Listening(host, port, keep_alive, drain)
    )


def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    model: Model = None,
    alpha: Annotated[float | None, typer.Option(help="Which of the bundle's α to use.")] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Take probabilities, in place of their logs.")
    ] = False,
    model_version: OfModel = None,
    as_json: Json = False,
) -> None:
    """Write a bundle as an ONNX model, for a service with no Python."""
    require("onnx", "onnx")
    from ..adapters.onnx.model import write_onnx

    bundle = require_bundle(model, project_params(), model_version)
    written = write_onnx(bundle, output, alpha, probabilities)
    inputs, outputs = (
        [one.name for one in side] for side in (written.graph.input, written.graph.output)
    )
    facts = {"output": str(output), "classes": bundle.classes, "inputs": inputs, "outputs": outputs}
    lines = [
        f"Wrote {output}, from {', '.join(inputs)} to {', '.join(outputs)}.",
        f"{written.doc_string} The classes are {listed(bundle.classes)}.",
    ]
    show(as_json, facts, lines)


def _registry() -> AbstractContextManager["Registry"]:
    params = load_params()
    from ..adapters.project.sharing import locked_registry

    return locked_registry(params, by_hand=True)


def _refreshed() -> "ProjectState":
    """Read the project's state, and rewrite its pages to match."""
    params = load_params()
    from ..adapters.project.pages import refresh_pages
    from ..adapters.project.state import ProjectState

    state = ProjectState.read(params)
    try:
        refresh_pages(state)
    except OSError as error:
        warn(f"The pages could not be brought up to date: {error}")
    return state
