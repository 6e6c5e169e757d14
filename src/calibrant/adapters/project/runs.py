"""The flow's runs: the lock that serialises them, and detecting killed or overdue ones."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil
from croniter import CroniterError, croniter
from filelock import FileLock, Timeout

from ...core.durations import as_date, seconds_in
from ..files.params import project_name
from ..store.opening import is_shared, open_shared, try_store
from ..store.store import RunState, Store
from ..system.console import say
from ..webhook import Webhook

_LOCK = Path(".calibrant/flow.lock")
_OVERDUE_WITHOUT_SCHEDULE = "2d"
_MIN_GRACE, _MAX_GRACE = 120, 3600
_MAX_RUN_SECONDS = 6 * 3600


def run_state(project: str | None = None) -> RunState:
    """The flow's run state, which is empty if the store cannot be read."""
    return try_store(Store.run_state, project) or RunState()


@contextmanager
def flow_lock() -> Iterator[None]:
    """Hold the project's one flow lock, waiting for any other run to finish.

    With a shared store, it holds on every machine.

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
    with ExitStack() as stack:
        with webhook.posting_failure():
            is_outermost = stack.enter_context(exclusively())
        if is_outermost:
            stack.enter_context(_recorded_run(webhook))
        try:
            yield
        except BaseException as error:
            if not isinstance(
                error, Exception
            ):  # a signal: ending DVC alone would orphan its stage
                _kill_stages()
            raise


@contextmanager
def exclusively() -> Iterator[bool]:
    """Hold the flow's lock without recording a run. It yields whether this process just took it."""
    _LOCK.parent.mkdir(exist_ok=True)
    checkout = FileLock(_LOCK.resolve(), thread_local=False, is_singleton=True)
    try:
        checkout.acquire(blocking=False)
    except Timeout:
        _say_waiting()
        checkout.acquire()
    with ExitStack() as stack:
        stack.callback(checkout.release)
        if (is_outermost := checkout.lock_counter == 1) and is_shared():
            database = open_shared(project_name()).database
            stack.enter_context(database.lock("flow", _say_waiting))
            stack.enter_context(database.fencing())
        yield is_outermost


def _say_waiting() -> None:
    say("Another flow is running in this project. Waiting for it to finish.")


@contextmanager
def _no_flow_running(project: str) -> Iterator[None]:
    """Hold the flow's lock if it is free, and otherwise raise `Timeout`."""

    def give_up() -> None:
        raise Timeout(project)

    if is_shared():
        with open_shared(project).database.lock("flow", give_up):
            yield
    else:
        with FileLock(_LOCK, blocking=False):
            yield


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


def unreported_kill(project: str) -> str | None:
    """The message for a killed run: one that began and never ended, and whose lock is free."""
    with suppress(OSError), _no_flow_running(project):
        return _killed_message(project)
    return None


def report_if_killed() -> None:
    """Post to the webhook if the last run was killed."""
    if run_state().running:
        with suppress(Timeout), _no_flow_running(project_name()):
            _report_killed(Webhook.here())


def _killed_message(project: str) -> str | None:
    if (began := run_state(project).running) is None:
        return None
    return (
        f"The run that began at {as_date(began)} was killed before it finished, or lost the "
        "store. The next one carries on from there."
    )


def _report_killed(webhook: Webhook) -> None:
    if message := _killed_message(webhook.model):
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
    if run.cron and not overdue_after:
        with suppress(CroniterError):
            times = croniter(run.cron, datetime.fromtimestamp(since, UTC))
            first, second = times.get_next(float), times.get_next(float)
            due = first + min(max(second - first, _MIN_GRACE), _MAX_GRACE)
    began = run.running or 0
    return max(due, began + _MAX_RUN_SECONDS) if began > (last_run or 0) else due
