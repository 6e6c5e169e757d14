"""How a project stands: the one record that `calibrant status` and the monitor's page both show."""

from ...core.durations import as_date
from ...engine.loop.records import ModelStatus, Notice, ProjectStatus
from ...model.bundle.bundle import is_incidental
from ...model.promises.accepted_error import AcceptedError
from ..reports.checks import describe_check, unconfirmed_promises
from ..reports.status import REPRO, next_step, notice
from ..reports.trends import Timeline, Trend, latest_figure, main_trends, signal_trends
from .history import history_of, marks_of
from .notices import notices_of, where_rows_arrive
from .promises import promises_of
from .state import IDLE, Monitored, ProjectState


def situation_of(state: ProjectState) -> ProjectStatus:
    """What a project's records add up to."""
    notices = notices_of(state)
    models = {one.model.name: _model_status(state, one) for one in state.models}
    default = next(iter(models.values()), None)
    health, headline, step = _outlook(state, notices)
    return ProjectStatus(
        serving=_serving(state),
        health=health,
        headline=headline,
        last_run=as_date(state.last_run) if state.last_run else None,
        last_check=as_date(state.last_check) if state.last_check else None,
        due=as_date(due) if (due := state.due) else None,
        overdue=any(notice["kind"] == "overdue" for notice in notices),
        notices=notices,
        promises=default["promises"] if default else [],
        promises_as_of=default["promises_as_of"] if default else "",
        history=history_of(state),
        next_command=step["command"],
        next_step=next_step(step),
        models=models,
        unmatched_labels=state.unmatched_labels,
        comparisons=[one for one in state.comparisons if set(one["models"]) <= models.keys()],
    )


def timelines_of(state: ProjectState) -> dict[str, Timeline]:
    """Each live base model's trends, whose latest values are its `figures` in that record."""
    return {
        one.model.name: Timeline(_trends(one), signal_trends(one.checks), marks_of(state, one))
        for one in state.models
    }


def _trends(one: Monitored) -> list[Trend]:
    return main_trends(one.checks, bool(one.bundle and one.bundle.schema.is_multilabel))


def _outlook(state: ProjectState, notices: list[Notice]) -> tuple[str, str, Notice]:
    """The health, its headline and the next step. No news is good news only if labels say so."""
    if count := len(notices):
        needs = "1 problem needs" if count == 1 else f"{count} problems need"
        return "attention", f"{needs} attention.", notices[0]
    if not state.champion:
        return "unknown", "Nothing is serving yet.", notice("", "", "", REPRO)
    for one in state.models:
        if gap := _unknown_of(one, where_rows_arrive(state.params)):
            of = f" for {one.model.name}" * (len(state.models) > 1)
            return "unknown", f"Health is unknown{of}: {gap[0]}.", notice("", "", gap[1])
    return "ok", "Nothing needs attention.", notice("", "", "")


def _unknown_of(one: Monitored, where: str) -> tuple[str, str] | None:
    """Why a base model's champion is not known to be well, and what would show it."""
    if (check := one.check_of_champion) is None:
        why = f"version {one.model.champion.number} has not been checked yet"
        return why, f"Wait for new rows in {where}."
    if not one.is_active:
        why = f"no row has come since the alert of {check['time']}"
        return (why, "If it is out of use, run `calibrant retire`.") if check["alert"] else None
    step = f"Send true labels to {where}."
    if check.get("harm") is None:
        return "labels have not tested the promises", step
    if check["harm"]:
        return "no check has yet shown that the last one's degradation is corrected", step
    if check["at"] - check.get("labelled_at", check["at"]) > IDLE:
        return f"no label has come since {as_date(check['labelled_at'])}", step
    is_unused = one.bundle and is_incidental(one.bundle, AcceptedError)
    for test in unconfirmed_promises(check):
        if not (is_unused and test["name"] == AcceptedError.name):
            return f"the last check could not confirm the {test['name'].replace('_', ' ')}", step
    return None


def _model_status(state: ProjectState, one: Monitored) -> ModelStatus:
    last, champion = one.checks[-1] if one.checks else None, one.model.champion.number
    finding = describe_check(last).removesuffix(".") if last else "Not checked yet"
    promises, as_of = promises_of(one)
    return ModelStatus(
        champion=champion,
        default=one is state.models[0],
        rows=one.counts.rows,
        labels=one.counts.labelled,
        rows_set_aside=one.counts.set_aside,
        last_check=last["time"] if last else None,
        finding=finding if one.is_active or not last else f"Idle since {last['time']}",
        figures=[latest_figure(trend, one.checks, champion) for trend in _trends(one)],
        promises=promises,
        promises_as_of=as_of,
    )


def _serving(state: ProjectState) -> str:
    if state.overview is None:
        return "What is serving is unknown, since the registry cannot be read."
    for entry in reversed(state.overview["audit"]):
        if entry["to"] == state.champion:
            of = f" of the default, {state.models[0].model.name}" if state.models[1:] else ""
            return f"Version {state.champion} is the champion{of}, since {entry['time'][:16]} UTC."
    return "No version is the champion."
