"""The flow's runs: the lock that serialises them, and detecting killed or overdue ones."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil
from cronsim import CronSim, CronSimError
from filelock import BaseFileLock, FileLock, Timeout

from ...core.durations import as_date, seconds_in
from ..store.local import try_store
from ..store.store import RunState, Store
from ..system.console import say
from ..webhook import Webhook

_LOCK = Path(".calibrant/flow.lock")
_OVERDUE_WITHOUT_SCHEDULE = "2d"
_CRON_ALIASES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0"}
_MIN_GRACE, _MAX_GRACE = 120, 3600
_MAX_RUN_SECONDS = 6 * 3600


def run_state() -> RunState:
    """The flow's run state, which is empty if the store cannot be read."""
    return try_store(Store.run_state) or RunState()


@contextmanager
def flow_lock() -> Iterator[None]:
    """Hold the project's one flow lock, waiting for any other run to finish.

    The system frees this lock if its holder is killed. Prefect's own limit on concurrent runs
    would stay taken, and cancel every later run.

    It is reentrant, so one flow can call another. `alone` is another name for this. An error that
    ends the block is posted to the webhook, and so is an earlier run that was killed.

    Example:
        >>> from calibrant import orchestration
        >>> with orchestration.flow_lock():
        ...     print("No other flow runs in this folder now.")
        No other flow runs in this folder now.
    """
    webhook = Webhook.here()
    with webhook.posting_failure():
        lock = _acquire()
    try:
        with _recorded_run(webhook) if lock.lock_counter == 1 else nullcontext():
            yield
    except BaseException as error:
        if not isinstance(error, Exception):  # a signal: ending DVC alone would orphan its stage
            _kill_stages()
        raise
    finally:
        lock.release()


def _acquire() -> BaseFileLock:
    _LOCK.parent.mkdir(exist_ok=True)
    lock = FileLock(_LOCK.resolve(), thread_local=False, is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("Another flow is running in this project. Waiting for it to finish.")
        lock.acquire()
    return lock


@contextmanager
def _recorded_run(webhook: Webhook) -> Iterator[None]:
    """Record the start and end of a run. An interrupted run has no end, so counts as killed."""
    webhook.post_backlog()
    _report_killed(webhook)
    try_store(lambda store: store.set_run_state(running=time.time(), failure=None))
    try:
        with webhook.posting_failure():
            yield
    except (Exception, SystemExit):
        _mark_ended()
        raise
    _mark_ended()


def _kill_stages() -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "dvc" in child.cmdline():
                for process in [child, *child.children(recursive=True)]:
                    process.kill()


def unreported_kill() -> str | None:
    """The message for a killed run: one that began and never ended, and whose lock is free."""
    with suppress(Timeout, OSError), FileLock(_LOCK, blocking=False):
        return _killed_message()
    return None


def report_if_killed() -> None:
    """Post to the webhook if the last run was killed."""
    if run_state().running:
        with suppress(Timeout), FileLock(_LOCK, blocking=False):
            _report_killed(Webhook.here())


def _killed_message() -> str | None:
    if (began := run_state().running) is None:
        return None
    return (
        f"The run that began at {as_date(began)} was killed before it finished. The next one "
        "carries on from there."
    )


def _report_killed(webhook: Webhook) -> None:
    if message := _killed_message():
        webhook.post_failure(message)
        _mark_ended()


def _mark_ended() -> None:
    try_store(lambda store: store.set_run_state(running=None))


def deadline(run: RunState, last_run: float | None, overdue_after: str | None) -> float | None:
    """The time after which a run is overdue, or None if the flow was never run or scheduled.

    The grace period is the schedule's interval, up to an hour. A run in progress gets six hours.

    >>> nightly = RunState(cron="0 2 * * *")
    >>> deadline(nightly, 3 * 3600, None) / 3600
    27.0
    """
    if (since := max(last_run or 0, run.scheduled or 0)) == 0:
        return None
    due = since + seconds_in(overdue_after or _OVERDUE_WITHOUT_SCHEDULE)
    cron = _CRON_ALIASES.get(run.cron or "", run.cron or "")
    if not overdue_after and len(cron.split()) == 5:
        with suppress(CronSimError, StopIteration):
            times = CronSim(cron, datetime.fromtimestamp(since, UTC))
            first, second = next(times).timestamp(), next(times).timestamp()
            due = first + min(max(second - first, _MIN_GRACE), _MAX_GRACE)
    began = run.running or 0
    return max(due, began + _MAX_RUN_SECONDS) if began > (last_run or 0) else due
