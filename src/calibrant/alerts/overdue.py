"""When the monitor should have run again."""

from contextlib import suppress
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

from ..core.durations import seconds_in
from .journal import Journal

IDLE = 7 * 86_400
"""With runs but no new rows for this long, production has likely stopped logging."""

_UNSCHEDULED = "2d"
_NAMED = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0"}
_LEAST_GRACE, _MOST_GRACE = 120, 3600
_LONGEST_RUN = 6 * 3600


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
