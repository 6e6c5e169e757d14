"""A project's standing problems, the most urgent first, each with its next step."""

import time
from collections.abc import Iterator

from ...core.durations import as_date, in_words
from ...core.errors import counted, listed
from ...engine.config.params import Params
from ...engine.loop.records import Notice, RunRecord
from ...engine.monitor.automation import has_collapsed
from ..registry.versions import Gate
from ..reports.status import notice
from ..store.opening import is_shared
from ..webhook import GUARD_TRIPPED, about_model
from .champion_notices import AFTER_A_TRIP, ChampionNotices
from .state import IDLE, ProjectState

STATUS = "calibrant status"
UNMATCHED_ADVICE = (
    "Unless their rows are yet to come, see that the ids are those of the answers, and that every "
    "replica logs to this store."
)

_FEWEST_UNMATCHED, _USUAL_UNMATCHED = 20, 0.05  # a few labels always overtake their rows
_MOST_WAITING = 3
_OF_FITS = ("gate", "promote")


def are_many_unmatched(unmatched: int, labels: int) -> bool:
    """Whether more of some labels match no row than timing would explain."""
    return unmatched >= max(_FEWEST_UNMATCHED, _USUAL_UNMATCHED * labels)


def where_rows_arrive(params: Params) -> str:
    """In words."""
    return "the shared store or " * is_shared() + params.monitor.incoming


def notices_of(state: ProjectState) -> list[Notice]:
    """Each is worked out from how things stand now, so it stays until its cause has gone."""
    trips, waiting = dict(_trips(state)), list(_waiting(state))
    found = [*_faults(state), *trips.values(), *(one for _, one in waiting)]
    for one in state.models:
        name = one.model.name
        fix = next((its["command"] for of, its in waiting if of == name), None)
        own = ChampionNotices(one, state, where_rows_arrive(state.params), name in trips, fix)
        found += (_about(state, name, its) for its in own)
    return [*found, *_unread(state), *_unposted(state), *_schedule(state)]


def notices_to_post(state: ProjectState) -> Iterator[Notice]:
    """The problems that no check raises an alert for, unless posted since they began."""
    for found in notices_of(state):
        if found["kind"] == "idle" and not _was_posted(state, "idle", state.last_check or 0):
            yield found
        elif found["kind"] == "automation":
            one = next(
                m for m in state.models if found["text"].startswith(_prefix(state, m.model.name))
            )
            since = max(map(_when_usual, one.checks))
            if not _was_posted(state, "automation", since, _prefix(state, one.model.name)):
                yield found


def _was_posted(state: ProjectState, kind: str, since: float, prefix: str = "") -> bool:
    return any(e.kind == kind and e.at >= since and e.text.startswith(prefix) for e in state.events)


def _when_usual(check: RunRecord) -> float:
    """A check's time, if the champion before or after it automated as usual, and otherwise 0."""
    found = filter(None, [check.get("automation"), check.get("automation_after")])
    is_usual = not all(has_collapsed(one["automated"], check["usual_automated"]) for one in found)
    return check["at"] if is_usual else 0


def _prefix(state: ProjectState, name: str) -> str:
    return about_model(name) * (len(state.models) > 1)


def _about(state: ProjectState, name: str, found: Notice) -> Notice:
    found["text"] = _prefix(state, name) + found["text"]
    return found


def _faults(state: ProjectState) -> Iterator[Notice]:
    step, failure = "Fix the cause.", state.run.failure
    if failure:
        yield notice("failure", failure, step)
    if state.mismatch and state.mismatch not in (failure or ""):
        yield notice("store", state.mismatch, step)
    for fault in state.faults:
        if fault not in (failure or ""):
            yield notice("fault", fault, step, STATUS)


def _trips(state: ProjectState) -> Iterator[tuple[str, Notice]]:
    """A trip stands until the guard resumes, or later checks show that it is over."""
    for name in [one.model.name for one in state.models] or [""]:
        for event in state.guard_events(name)[-1:]:
            own = (one for one in state.checks if one.get("model_version") == name)
            later = [one for one in own if one["at"] >= event.at]
            if event.kind == GUARD_TRIPPED and not _show_a_trip_over(later):
                text = f"{event.text} It tripped at {as_date(event.at)}."
                yield name, notice("guard", text, AFTER_A_TRIP)


def _show_a_trip_over(later: list[RunRecord]) -> bool:
    """The last check cleared the drift, or found none. The first may have seen older rows."""
    if later and later[-1].get("trips_guard"):
        return not later[-1]["alert"]
    return len(later) > 1


def _waiting(state: ProjectState) -> Iterator[tuple[str, Notice]]:
    """The newest few, unless a later fit of their base model has served since."""
    if state.overview is None:
        return
    versions = state.overview["versions"]
    fits = {entry["to"] for entry in state.overview["audit"] if entry["action"] in _OF_FITS}
    last_fit = {one["model_version"]: one["version"] for one in versions if one["version"] in fits}
    waiting = [one for one in versions if one["state"] == Gate.WAITING]
    for version in reversed(waiting[-_MOST_WAITING:]):
        number, name = version["version"], version["model_version"]
        if number > last_fit.get(name, 0) and name not in state.overview["retired"]:
            text = " ".join([f"Version {number} waits for approval.", *version["reasons"]])
            found = notice("approval", text, "", f"calibrant promote {number}")
            yield name, _about(state, name, found)


def _unread(state: ProjectState) -> Iterator[Notice]:
    """Rows and labels that have come, and that no check can use."""
    if state.waiting_files:
        names = listed(one.model.name for one in state.models)
        yield notice(
            "waiting rows",
            f"Rows in {listed(state.waiting_files, 3)} wait until their base model has a champion.",
            f"Fit that model, or correct their model_version to one of {names}.",
        )
    if rejected := state.rejected:
        first, reason = next(iter(rejected.items()))
        text = f"Rejected, and now in {first.parent}: {listed([p.name for p in rejected], 3)}."
        yield notice(
            "rejected file", f"{text} {reason}", "Fix each and move it back, or delete it."
        )
    if (in_inbox := state.rejected_in_inbox)[0]:
        text = (
            f"{in_inbox[0]:,} logged rows or labels cannot be taken in, and each run tries "
            f"them again. {in_inbox[1]}"
        )
        yield notice("rejected file", text, "Fix the cause.")
    matched = max((one.counts.labelled for one in state.models), default=0)
    if state.models and are_many_unmatched(count := state.unmatched_labels, matched + count):
        yield notice("unmatched labels", f"{count:,} labels match no row.", UNMATCHED_ADVICE)


def _unposted(state: ProjectState) -> Iterator[Notice]:
    recent = (e for e in state.events if not e.is_refused or e.at > time.time() - IDLE)
    if unposted := [event for event in recent if event.undelivered]:
        refused = sum(bool(event.is_refused) for event in unposted)
        answer = unposted[-1].undelivered
        text = f"{counted(len(unposted), 'alert')} could not be posted: the webhook {answer}."
        text += f" The {refused} that it refused are set aside." * bool(refused)
        yield notice("webhook", text, "Check the webhook's URL, and that its server is up.")


def _schedule(state: ProjectState) -> Iterator[Notice]:
    last_run, due = state.last_run, state.due
    if due is not None and time.time() > due:
        since = f"for {in_words(time.time() - last_run)}" if last_run else "yet"
        yield notice(
            "overdue",
            f"A check is overdue: the monitor has not run {since}.",
            "See that its schedule and Prefect's server are running, or set monitor.overdue_after.",
        )
    elif state.last_check and (last_run or 0) - state.last_check > IDLE:
        yield notice(
            "idle",
            f"No rows or labels have come since {as_date(state.last_check)}, so nothing is being "
            "checked.",
            f"See that production still logs to {where_rows_arrive(state.params)}.",
        )
