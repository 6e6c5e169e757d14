"""Progress that shows in a log as well as on a terminal."""

import sys
from collections.abc import Iterable, Iterator
from time import monotonic

from ..core.rows import Rows
from ..system.progress import with_progress

_FIRST_WAIT_SECONDS = 15.0
_LONGEST_WAIT_SECONDS = 300.0


def with_status(batches: Iterable[Rows], title: str, total: int | None = None) -> Iterator[Rows]:
    """Pass the batches through, with a bar on a terminal and ever rarer lines elsewhere."""
    wait, done = _FIRST_WAIT_SECONDS, 0
    due = monotonic() + wait
    for rows in with_progress(batches, title, total):
        done += len(rows)
        if monotonic() >= due and done != total and not sys.stderr.isatty():
            out_of = f" of {total:,}" if total else ""
            print(f"{title}: {done:,}{out_of} rows", file=sys.stderr, flush=True)
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
            due = monotonic() + wait
        yield rows
