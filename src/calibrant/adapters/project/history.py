"""A project's checks, alerts and changes of champion, in the order in which they happened."""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import accumulate, groupby
from textwrap import shorten
from typing import NamedTuple

from ...core.durations import as_date
from ...engine.loop.records import ChampionChange, HistoryEntry, RunRecord
from ...engine.monitor.automation import has_collapsed
from ..reports.checks import broken_promises, describe_action, describe_check, was_refitted
from ..reports.status import describe_change
from ..reports.trends import Mark
from ..store.store import Event
from ..webhook import GUARD_RESUMED, GUARD_TRIPPED, about_model
from .state import Monitored, ProjectState

_MOST_ENTRIES, _MOST_DETAILS, _MOST_MARKS = 100, 12, 40
_LONGEST_LINE = 400
_OF_CHECKS = ("shift", "labels", "stopped", "automation", "unnamed rows")
"""The alerts that a check's own line tells."""
_MARKED = {"gate": "refit", "promote": "promotion", "outside": "promotion", "rollback": "rollback"}


class _Line(NamedTuple):
    at: float
    kind: str
    text: str
    details: Sequence[str] = ()


def history_of(state: ProjectState) -> list[HistoryEntry]:
    """The newest first. Checks that follow each other with the same result share a line."""
    changes = _timed_changes(state)
    lines = [_of_event(one) for one in state.events if one.kind not in _OF_CHECKS]
    lines += [_of_change(at, one) for at, one in changes if not _is_told(at, one, state.checks)]
    lines += _of_checks(state.checks, [line.at for line in lines])
    lines.sort(key=lambda line: line.at)
    return [
        HistoryEntry(
            day=as_date(at)[:10],
            time=as_date(at)[11:16],
            kind=kind,
            text=text,
            details=[_brief(detail) for detail in details[:_MOST_DETAILS]],
        )
        for at, kind, text, details in lines[: -_MOST_ENTRIES - 1 : -1]
    ]


def marks_of(state: ProjectState, one: Monitored) -> list[Mark]:
    """A base model's latest refits, rollbacks, promotions by hand and guard trips."""
    name, checks = one.model.name, one.checks
    changes = [
        Mark(at, _MARKED[change["action"]], _brief(f"{as_date(at)}: {describe_change(change)}"))
        for at, change in _timed_changes(state)
        if change["action"] in _MARKED and change.get("model_version", name) == name
    ]
    trips = [event.at for event in state.guard_events(name) if event.kind == GUARD_TRIPPED]
    for before, check in zip([None, *checks], checks, strict=False):
        is_new = check.get("trips_guard") and not (before and before.get("trips_guard"))
        since = before["at"] if before else -math.inf
        if is_new and not any(since < at <= check["at"] for at in trips):
            trips.append(check["at"])
    guard = [Mark(at, "guard", f"{as_date(at)}: The guard tripped.") for at in sorted(trips)]
    latest = changes[-_MOST_MARKS:] + guard[-_MOST_MARKS:]
    return [mark for mark in latest if checks and mark.at >= checks[0]["at"]]


def _timed_changes(state: ProjectState) -> list[tuple[float, ChampionChange]]:
    """They keep the registry's order, even if the clocks of those who made them disagree."""
    changes = state.overview["audit"] if state.overview else []
    return list(zip(accumulate(map(_moment, changes), max), changes, strict=True))


def _moment(change: ChampionChange) -> float:
    """Earlier releases kept whole seconds. A check starts before the change that it makes."""
    second = datetime.fromisoformat(change["time"].replace(" UTC", "Z")).timestamp()
    return change.get("at", second + 0.999)


def _is_told(at: float, change: ChampionChange, checks: Sequence[RunRecord]) -> bool:
    """An online update is in its check's line, and is as old news as that check."""
    if change["action"] != "steer" or not checks:
        return False
    return at < checks[0]["at"] or any(one["champion"] == change["to"] for one in checks[::-1])


def _of_change(at: float, change: ChampionChange) -> _Line:
    text = describe_change(change)
    is_whole = change["reason"].rstrip(".") in text
    return _Line(at, "change", text, [] if is_whole else [change["reason"]])


def _of_event(event: Event) -> _Line:
    first, *rest = event.text.splitlines() or [""]
    if event.kind == "price":
        return _Line(event.at, "alert", _brief(f"The new champion came with a warning. {first}"))
    details = rest if _brief(first) == first else [first, *rest]
    return _Line(
        event.at, "change" if event.kind == GUARD_RESUMED else "alert", _brief(first), details
    )


def _of_checks(checks: Sequence[RunRecord], breaks: list[float]) -> Iterator[_Line]:
    """A run of like checks ends at any other line, so that it hides no order."""
    names = dict.fromkeys(check.get("model_version") for check in checks)
    are_several, breaks = len(names.keys() - {None}) > 1, sorted(breaks)
    for name in names:
        own = (check for check in checks if check.get("model_version") == name)
        for _, run in groupby(own, lambda one: (bisect(breaks, one["at"]), _result(one))):
            yield _of_run(list(run), about_model(name) * are_several)


def _result(check: RunRecord) -> object:
    """What checks must have in common to share a line."""
    broken = {(one["name"], one["scope"]) for one in broken_promises(check)}
    found = check["status"], check.get("harm"), check.get("labels"), broken, bool(_collapse(check))
    refit = check["champion"] if was_refitted(check) else None
    return found, check["alert"], check.get("cause"), check["action"], refit


def _of_run(run: list[RunRecord], about: str) -> _Line:
    *earlier, last = run
    is_all = _collapse(last) and not (last["shift"] or last["alert"] or broken_promises(last))
    text = about + _collapse(last) + (describe_action if is_all else describe_check)(last)
    if (after := last.get("automation_after")) and not _collapse(last):
        is_down = has_collapsed(after["automated"], last["usual_automated"])
        text += f" The new champion automates {after['automated']:.0%} of rows." * is_down
    if earlier:
        text += f" The last of {len(run):,} such checks since {earlier[0]['time'][:10]}."
    why = [last["why"]] if last.get("why") and last["why"] not in last["summary"] else []
    lines = (line.removeprefix(about).removeprefix("[broken] ") for line in last["summary"])
    is_alert = last["alert"] or _collapse(last) or broken_promises(last)
    details = [f"Version {last['checked']} was checked.", *why, *lines]
    return _Line(last["at"], "alert" if is_alert else "check", text, details)


def _collapse(check: RunRecord) -> str:
    found = check.get("automation")
    if found and has_collapsed(found["automated"], usual := check["usual_automated"]):
        return f"Automation was down to {found['automated']:.0%}, from {usual:.0%}. "
    return ""


def _brief(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else shorten(text, _LONGEST_LINE, placeholder=" …")
