"""The lines of `calibrant status`."""

from collections.abc import Iterator

from ..lifecycle.records import Overview, Situation
from .words import describe_change

_LINES_SHOWN = 10


def describe_registry(overview: Overview) -> Iterator[str]:
    """The latest versions, why the newest was not promoted, and the changes of champion."""
    versions = overview["versions"]
    if not versions:
        yield f"{overview['name']} has no versions yet. Run: dvc repro"
        return
    champion = f"version {overview['champion']}" if overview["champion"] else "none yet"
    yield f"Registered model {overview['name']}. Champion: {champion}."
    for place, version in enumerate(versions):
        if place >= len(versions) - _LINES_SHOWN or version["state"] == "champion":
            yield "  {version:>3}  {state:<17}  {created}  {method}".format(**version)
    for version in versions:
        is_latest = version is versions[-1] or version["version"] == overview["challenger"]
        if is_latest and version["state"] in ("refused", "withdrawn"):
            yield f"Version {version['version']}: {' '.join(version['reasons'])}"
    if len(overview["audit"]) > 1:
        yield "Changes of champion:"
        for entry in overview["audit"][-_LINES_SHOWN:]:
            yield f"  {entry['time']}  {describe_change(entry)}"


def describe_situation(situation: Situation) -> Iterator[str]:
    """When the monitor ran, how the promises stand, and what needs a person."""
    if situation["last_run"]:
        checked = situation["last_check"]
        rows = f"Its last check of new rows was at {checked}" if checked else "No rows have come"
        yield f"The monitor last ran to its end at {situation['last_run']}. {rows}."
        if situation["promises"]:
            yield situation["promises_as_of"]
        for one in situation["promises"]:
            yield f"  [{one['state']}] {one['finding'] or one['promise']}"
    else:
        yield "No check has run yet."
    for notice in situation["notices"]:
        if notice["kind"] != "fault":  # which ends the command as its error
            yield f"Warning: {notice['text']}"
    yield f"Next: {situation['next_command']}"
