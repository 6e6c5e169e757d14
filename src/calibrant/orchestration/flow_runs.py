"""Starting a flow from the command line, once or on a schedule."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from ..config.loading import load_params
from ..core.errors import CalibrantError, ConfigError
from ..system.console import say, speaking_plainly

_FLUSH_SECONDS = 15


@contextmanager
def flow_lock() -> Iterator[None]:
    """Hold the project's one flow lock, waiting for any other run to finish.

    A deployment's concurrency limit does not cover direct calls. The system frees this lock if
    its holder is killed.

    A process that holds it may take it again, so one flow can call another. `alone` is another name
    for this.

    Example:
        >>> from calibrant import orchestration
        >>> with orchestration.flow_lock():
        ...     print("No other flow runs in this folder now.")
        No other flow runs in this folder now.
    """
    Path(".calibrant").mkdir(exist_ok=True)
    lock = FileLock(Path(".calibrant/flow.lock").resolve(), thread_local=False, is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("Another flow is running in this project. Waiting for it to finish.")
        lock.acquire()
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception):  # a signal: ending DVC alone would orphan its stage
            _end_stages()
        raise
    finally:
        lock.release()


def _end_stages() -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "dvc" in child.cmdline():
                for process in [child, *child.children(recursive=True)]:
                    process.kill()


def run_flow(flow: Any) -> None:
    """Run a flow now. Exit with 2 for bad input, and with 1 for any other failure or an alert.

    Args:
        flow: A Prefect flow that needs no arguments.

    Example:
        >>> from calibrant import orchestration
        >>> from flows.calibrate import calibrate  # doctest: +SKIP
        >>> orchestration.run_flow(calibrate)  # doctest: +SKIP
    """
    with speaking_plainly():
        load_params()
        with flow_lock():
            _hide_tracebacks()
            state = flow(return_state=True)
            _wait_until_recorded(state.state_details.flow_run_id)
        if state.is_completed():
            return
        if state.name == "Alert":
            raise SystemExit(f"Alert: {state.message}")
        outcome = state.result(raise_on_failure=False)
        if getattr(outcome, "is_bad_input", False):
            raise ConfigError(str(outcome))
        raise outcome if isinstance(outcome, Exception) else CalibrantError(state.message)


def _hide_tracebacks() -> None:
    """Prefect logs a traceback for each failure, which `run_flow` then reports once."""
    from prefect.logging.configuration import setup_logging

    setup_logging()
    for handler in logging.getLogger().handlers + logging.getLogger("prefect").handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.addFilter(lambda record: record.levelno < logging.ERROR)


def _wait_until_recorded(flow_run_id: Any) -> None:
    """The temporary server records tasks some seconds late, and stops when this process does."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.events.worker import EventsWorker
    from prefect.settings import get_current_settings

    if get_current_settings().api.url:
        return
    EventsWorker.drain_all()
    only = FlowRunFilter.model_validate({"id": {"any_": [flow_run_id]}})
    deadline, before = time.monotonic() + _FLUSH_SECONDS, None
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            done = [
                run.state and run.state.is_final()
                for run in client.read_task_runs(flow_run_filter=only)
            ]
            if done and all(done) and done == before:
                return
            before = done
            time.sleep(0.5)


def serve_flow(flow: Any, cron: str) -> None:
    """Run a flow on a schedule, one run at a time, until this process is stopped.

    It needs a Prefect server, at `PREFECT_API_URL`.

    Args:
        flow: A Prefect flow that needs no arguments.
        cron: The schedule, in UTC.

    Example:
        >>> from calibrant import orchestration
        >>> from flows.recalibrate import recalibrate  # doctest: +SKIP
        >>> orchestration.serve_flow(recalibrate, "0 2 * * *")  # doctest: +SKIP
    """
    from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
    from prefect.client.schemas.schedules import CronSchedule
    from prefect.settings import get_current_settings

    with speaking_plainly():
        name = load_params().registry.name
        try:
            CronSchedule(cron=cron)
        except ValueError:
            raise ConfigError(f"--cron {cron!r} is not a schedule, such as '0 2 * * *'.") from None
        if not get_current_settings().api.url:
            raise ConfigError(
                "A schedule needs a Prefect server. Start one with `calibrant servers`, and set "
                "PREFECT_API_URL to the address that it prints."
            )
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
        say(f"{flow.name} runs at '{cron}' (UTC) for as long as this process does.")
        one = ConcurrencyLimitConfig(
            limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
        )
        flow.serve(name=name, cron=cron, global_limit=one, limit=1, print_starting_message=False)
