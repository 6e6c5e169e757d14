"""When the flows ran, and what went wrong. It is apart from the ledger, which may be the fault."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TypedDict

from cronsim import CronSim, CronSimError
from filelock import FileLock

from ...core.durations import seconds_in
from ...core.errors import InputError, warn
from ...core.persistence import StoredFormat, read_json, write_json

JOURNAL_FORMAT = StoredFormat()
JOURNAL = Path(".calibrant/journal.json")
UNTRIED = "has yet to be tried"

_MOST_EVENTS = 200

IDLE = 7 * 86_400
"""With runs but no new rows for this long, production has likely stopped logging."""

_UNSCHEDULED = "2d"
_NAMED = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0"}
_LEAST_GRACE, _MOST_GRACE = 120, 3600
_LONGEST_RUN = 6 * 3600


class Event(TypedDict):
    """Something that a person should hear of. Times are in seconds since 1970."""

    at: float
    event: str
    text: str
    unposted: str | None
    """Why the webhook has yet to take it."""


class Journal(TypedDict):
    """docs/formats.md describes it."""

    format_version: int
    cron: str | None
    scheduled: float | None
    """When that schedule was first started."""
    running: float | None
    """When the flow that holds the lock began, or the one that was killed while it did."""
    finished: float | None
    """When the monitor last ran to its end, whether or not there was anything to check."""
    failure: str | None
    """Why the last run failed, if it did."""
    events: list[Event]


def read_journal(path: Path = JOURNAL) -> Journal:
    """The journal. A damaged one begins again, with that as its first event."""
    blank = Journal(
        format_version=JOURNAL_FORMAT.version,
        cron=None,
        scheduled=None,
        running=None,
        finished=None,
        failure=None,
        events=[],
    )
    if not path.exists():
        return blank
    try:
        stored = read_json(path)
    except InputError:
        stored = None
    if isinstance(stored, dict) and stored.keys() >= blank.keys():
        return JOURNAL_FORMAT.upgraded(stored, stored["format_version"], path)
    text = f"{path} was damaged, so earlier runs and alerts are no longer listed."
    blank["events"].append(Event(at=time.time(), event="failure", text=text, unposted=UNTRIED))
    return blank


@contextmanager
def editing_journal() -> Iterator[Journal]:
    """Change the journal. If it cannot be written, as on a full disk, that is only a warning."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(JOURNAL.with_suffix(".lock")))
        yield (journal := read_journal())
        del journal["events"][:-_MOST_EVENTS]
        try:
            write_json(JOURNAL, journal)
        except OSError as error:
            warn(f"The journal could not be written: {error}")


def deadline(journal: Journal, last_run: float | None, overdue_after: str | None) -> float | None:
    """The time after which a run is overdue, unless none has been made or scheduled.

    A scheduled run may be as late as its period, up to an hour, and one under way may take six.

    >>> nightly = {"cron": "0 2 * * *", "scheduled": 0, "running": None}
    >>> deadline(nightly, 3 * 3600, None) / 3600
    27.0
    """
    if (since := max(last_run or 0, journal["scheduled"] or 0)) == 0:
        return None
    due = since + seconds_in(overdue_after or _UNSCHEDULED)
    cron = _NAMED.get(journal["cron"] or "", journal["cron"] or "")
    if not overdue_after and len(cron.split()) == 5:
        with suppress(CronSimError, StopIteration):
            times = CronSim(cron, datetime.fromtimestamp(since, UTC))
            first, second = next(times).timestamp(), next(times).timestamp()
            due = first + min(max(second - first, _LEAST_GRACE), _MOST_GRACE)
    began = journal["running"] or 0
    return max(due, began + _LONGEST_RUN) if began > (last_run or 0) else due
