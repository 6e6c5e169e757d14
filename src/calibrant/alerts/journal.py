"""When the flows ran, and what went wrong. It is apart from the ledger, which may be the fault."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypedDict

from filelock import FileLock

from ..core.errors import InputError, caution
from ..core.files import read_json, write_json
from ..core.formats import StoredFormat

JOURNAL_FORMAT = StoredFormat()
JOURNAL = Path(".calibrant/journal.json")
UNTRIED = "has yet to be tried"

_MOST_EVENTS = 200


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
            caution(f"The journal could not be written: {error}")
