"""The flow's runs: one at a time, and noticing one that was killed or is overdue."""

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
_UNSCHEDULED = "2d"
_NAMED = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0"}
_LEAST_GRACE, _MOST_GRACE = 120, 3600
_LONGEST_RUN = 6 * 3600


@contextmanager
def flow_lock() -> Iterator[None]:
    """Hold the project's one flow lock, waiting for any other run to finish.

    The system frees this lock if its holder is killed. Prefect's own limit on concurrent runs
    would stay taken, and cancel every later run.

    A process that holds it may take it again, so one flow can call another. `alone` is another name
    for this. An error that ends the block is posted to the webhook, and so is a holder's death.

    Example:
        >>> from calibrant import orchestration
        >>> with orchestration.flow_lock():
        ...     print("No other flow runs in this folder now.")
        No other flow runs in this folder now.
    """
    webhook = Webhook.here()
    with webhook.posting_failure():
        lock = _acquired()
    try:
        with _as_one_run(webhook) if lock.lock_counter == 1 else nullcontext():
            yield
    except BaseException as error:
        if not isinstance(error, Exception):  # a signal: ending DVC alone would orphan its stage
            _end_stages()
        raise
    finally:
        lock.release()


def _acquired() -> BaseFileLock:
    _LOCK.parent.mkdir(exist_ok=True)
    lock = FileLock(_LOCK.resolve(), thread_local=False, is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("Another flow is running in this project. Waiting for it to finish.")
        lock.acquire()
    return lock


def run_state() -> RunState:
    """How the flow stands, or nothing if the store cannot be read."""
    return try_store(Store.run_state) or RunState()


def deadline(run: RunState, last_run: float | None, overdue_after: str | None) -> float | None:
    """The time after which a run is overdue, unless none has been made or scheduled.

    A scheduled run may be as late as its period, up to an hour, and one under way may take six.

    >>> nightly = RunState(cron="0 2 * * *")
    >>> deadline(nightly, 3 * 3600, None) / 3600
    27.0
    """
    if (since := max(last_run or 0, run.scheduled or 0)) == 0:
        return None
    due = since + seconds_in(overdue_after or _UNSCHEDULED)
    cron = _NAMED.get(run.cron or "", run.cron or "")
    if not overdue_after and len(cron.split()) == 5:
        with suppress(CronSimError, StopIteration):
            times = CronSim(cron, datetime.fromtimestamp(since, UTC))
            first, second = next(times).timestamp(), next(times).timestamp()
            due = first + min(max(second - first, _LEAST_GRACE), _MOST_GRACE)
    began = run.running or 0
    return max(due, began + _LONGEST_RUN) if began > (last_run or 0) else due


def unreported_death() -> str | None:
    """What to say of a run that began, and has neither ended nor still holds the lock."""
    with suppress(Timeout, OSError), FileLock(_LOCK, blocking=False):
        return _death()
    return None


def report_if_killed() -> None:
    """Post that."""
    if run_state().running:
        with suppress(Timeout), FileLock(_LOCK, blocking=False):
            _report_death(Webhook.here())


@contextmanager
def _as_one_run(webhook: Webhook) -> Iterator[None]:
    webhook.post_backlog()
    _report_death(webhook)
    try_store(lambda store: store.set_run_state(running=time.time(), failure=None))
    try:
        with webhook.posting_failure():
            yield
    except (Exception, SystemExit):
        _mark_ended()
        raise
    _mark_ended()


def _death() -> str | None:
    if (began := run_state().running) is None:
        return None
    return (
        f"The run that began at {as_date(began)} was killed before it finished. The next one "
        "carries on from there."
    )


def _report_death(webhook: Webhook) -> None:
    if death := _death():
        webhook.post_failure(death)
        _mark_ended()


def _mark_ended() -> None:
    try_store(lambda store: store.set_run_state(running=None))


def _end_stages() -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "dvc" in child.cmdline():
                for process in [child, *child.children(recursive=True)]:
                    process.kill()
