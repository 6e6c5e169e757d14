"""The state of a champion's promises, with those of many classes, groups or labels summed up."""

from collections.abc import Iterator

from ...engine.loop.records import PromiseState, RunRecord
from ...engine.monitor.check import count_scopes
from ...model.promises.base import State, percent
from ..reports.bundles import describe_promises
from ..reports.checks import PROMISED, broken_promises
from .state import Monitored

_MOST_LISTED = 5


def promises_of(one: Monitored) -> tuple[list[PromiseState], str]:
    """Their states, and a sentence on when and on which version those were found."""
    champion = one.model.champion.number
    if check := one.check_of_champion:
        if "promises" in check:
            version = check["checked"]
            updated = ", before its online update" * (version != champion)
            as_of = f"As checked at {check['time']}, on version {version}{updated}."
            if check.get("new_labels") == 0 and check["labelled_rows"]:
                as_of += " No label was new, so coverage and errors are those of earlier rows."
            return list(_tested(check)), as_of
        as_of = f"The check of {check['time']} did not record them."
    else:
        as_of = f"Version {champion} has not been checked since it became champion."
        for last in one.checks[-1:]:
            if broken_promises(last):
                as_of += f" The last check found a broken promise in version {last['checked']}."
    promises = describe_promises(one.bundle) if one.bundle else ()
    return [_state(text, State.UNKNOWN, "") for text in promises], as_of


def _tested(check: RunRecord) -> Iterator[PromiseState]:
    tests = check["promises"]
    yield from (_state(t["promise"], t["state"], t["finding"]) for t in tests if not t["per"])
    for counts in check.get("scopes") or count_scopes(tests):
        name, per, target = family = counts["name"], counts["per"], counts["target"]
        own = [one for one in tests if (one["name"], one["per"], one["target"]) == family]
        found = {"broken": counts["broken"], "unknown": counts["unknown"], "kept": counts["kept"]}
        state = next(state for state, count in found.items() if count)
        if sum(found.values()) == 1 and own:
            yield _state(own[0]["promise"], state, own[0]["finding"])
            continue
        broken = [one for one in own if one["state"] == State.BROKEN]
        broken.sort(key=lambda one: -abs((one["observed"] or 0) - target))
        details = [one["finding"] for one in broken[:_MOST_LISTED]]
        if (more := counts["broken"] - len(details)) > 0:
            details.append(f"Another {more:,} are broken too.")
        states = ", ".join(f"{count:,} {word}" for word, count in found.items() if count)
        yield _state(
            f"Each {per} has its own promise of {name.replace('_', ' ')}.",
            state,
            f"{PROMISED.get(name, name)} (target {percent(target)}), by {per}: {states}.",
            details,
        )


def _state(
    promise: str, state: str, finding: str, details: list[str] | None = None
) -> PromiseState:
    return PromiseState(promise=promise, state=str(state), finding=finding, details=details or [])
