"""Every project in a shared store, as far as can be seen from outside its checkout."""

from collections.abc import Iterator
from typing import TypedDict

from ...core.errors import CalibrantError, counted
from ...engine.config.params import MonitorSettings, Params, RegistrySettings
from ...engine.loop.records import Notice
from ..files.params import in_project, project_params
from ..registry.connection import TRACKING_URI, registry_exists
from ..reports.status import notice
from ..store.opening import is_shared, open_shared, shared_projects
from .notices import STATUS
from .state import ProjectState
from .status import situation_of


class ProjectSummary(TypedDict):
    """A line of `calibrant status --all`."""

    needs_attention: bool
    champion: int | None
    last_run: str | None
    last_check: str | None
    notices: list[Notice]


def project_names() -> list[str]:
    """Those of the shared store, and the one in the working folder."""
    own = [project_params().registry.name] * in_project()
    return sorted({*own, *(shared_projects() if is_shared() else ())})


def params_of(name: str) -> tuple[Params, bool]:
    """A project's settings as far as they are known, and whether it is the one here."""
    if in_project() and (own := project_params()).registry.name == name:
        return own, True
    stored = open_shared(name).identity().settings or {}
    monitor = {key: value for key, value in stored.items() if key in MonitorSettings.model_fields}
    return Params(registry=RegistrySettings(name=name), monitor=MonitorSettings(**monitor)), False


def summaries() -> dict[str, ProjectSummary]:
    """By name, those that need attention first."""
    fault = (
        None if registry_exists() else f"Its versions are unknown, since {TRACKING_URI} is unset."
    )
    found = dict[str, ProjectSummary]()
    for name in project_names():
        try:
            params, is_here = params_of(name)
            state = ProjectState.read(params, fault, is_here)
        except (CalibrantError, OSError) as error:
            state = ProjectState(Params(), faults=[str(error)])
        else:  # a registry that is down is waited for just once
            fault = state.faults[-1] if state.overview is None else None
        found[name] = _summary(state)
    return dict(sorted(found.items(), key=lambda pair: not pair[1]["needs_attention"]))


def describe_projects(projects: dict[str, ProjectSummary]) -> Iterator[str]:
    """A line for each, with its notices below it."""
    needy = sum(one["needs_attention"] for one in projects.values())
    yield f"Attention is needed in {needy} of {counted(len(projects), 'project')}."
    width = max(map(len, projects), default=0)
    for name, one in projects.items():
        state = "attention" if one["needs_attention"] else "ok"
        champion = f"version {one['champion']}" if one["champion"] else "no known champion"
        checked = f"last checked {one['last_check']}" if one["last_check"] else "never checked"
        yield f"{name:<{width}}  {state:<9}  {champion}, {checked}"
        yield from (f"    {its['text']} {its['step']}".rstrip() for its in one["notices"])


def _summary(state: ProjectState) -> ProjectSummary:
    notices = [*(situation := situation_of(state))["notices"]]
    for last in state.checks[-1:] if not state.models else ():
        if last["alert"]:
            text = f"Alert of {last['time']}. {last.get('why', '')}"
            notices.insert(0, notice("alert", text, "", STATUS))
    if not (notices or state.champion):
        notices.append(notice("approval", "No version is the champion.", "", STATUS))
    if not (notices or situation["last_run"]):
        notices.append(notice("overdue", "Its flow has never run.", "", STATUS))
    return ProjectSummary(
        needs_attention=bool(notices),
        champion=state.champion,
        last_run=situation["last_run"],
        last_check=situation["last_check"],
        notices=notices,
    )
