"""One flow at a time. Every flow takes this lock, so it is also where a run's end is known."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
from filelock import BaseFileLock, FileLock, Timeout

from ...core.durations import as_date
from ..store.journal import editing_journal, read_journal
from ..system.console import say
from ..webhook import Webhook

_LOCK = Path(".calibrant/flow.lock")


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


def unreported_death() -> str | None:
    """What to say of a run that began, and has neither ended nor still holds the lock."""
    with suppress(Timeout, OSError), FileLock(_LOCK, blocking=False):
        return _death()
    return None


def report_if_killed() -> None:
    """Post that."""
    if read_journal()["running"]:
        with suppress(Timeout), FileLock(_LOCK, blocking=False):
            _report_death(Webhook.here())


@contextmanager
def _as_one_run(webhook: Webhook) -> Iterator[None]:
    webhook.post_backlog()
    _report_death(webhook)
    with editing_journal() as journal:
        journal["running"], journal["failure"] = time.time(), None
    try:
        with webhook.posting_failure():
            yield
    except (Exception, SystemExit):
        _mark_ended()
        raise
    _mark_ended()


def _death() -> str | None:
    if (began := read_journal()["running"]) is None:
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
    with editing_journal() as journal:
        journal["running"] = None


def _end_stages() -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "dvc" in child.cmdline():
                for process in [child, *child.children(recursive=True)]:
                    process.kill()
