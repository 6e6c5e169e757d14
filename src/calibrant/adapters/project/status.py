"""How a project stands: the one record that `calibrant status` and the monitor's page both show."""

from ...core.durations import as_date
from ...engine.loop.records import ModelStatus, Notice, ProjectStatus
from ..reports.checks import describe_check
from ..reports.status import next_step
from ..reports.trends import Timeline, Trend, latest_figure, main_trends, signal_trends
from .champion_notices import RECALIBRATE, REPRO, notice
from .history import history_of, marks_of
from .notices import notices_of, where_rows_arrive
from .promises import promises_of
from .state import Monitored, ProjectState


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

    def unknown(why: str, step: str = "", command: str = RECALIBRATE) -> tuple[str, str, Notice]:
        return "unknown", why, notice("", why, step, command)

    if count := len(notices):
        needs = "1 problem needs" if count == 1 else f"{count} problems need"
        return "attention", f"{needs} attention.", notices[0]
    if not state.champion:
        return unknown("Nothing is serving yet.", command=REPRO)
    where = where_rows_arrive(state.params)
    for one in (one for one in state.models if one.is_active):
        if (check := one.check_of_champion) is None:
            number = one.model.champion.number
            why = f"No problem is known, but version {number} has not been checked yet."
            return unknown(why, f"Wait for new rows in {where}.")
        if check.get("harm") is None:
            of = f" of {one.model.name}" * (len(state.models) > 1)
            why = f"No problem is known, but labels have not tested the promises{of}."
            return unknown(why, f"Send true labels to {where}.")
    return "ok", "Nothing needs attention.", notice("", "", "")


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
