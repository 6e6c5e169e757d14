"""Running a Prefect flow, once or on a schedule, and detecting killed or overdue runs."""

import logging
import os
import sysconfig
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..adapters.dvc import StageError
from ..adapters.files.params import load_params
from ..adapters.project.runs import deadline, flow_lock, report_if_killed, run_state
from ..adapters.store.opening import try_store
from ..adapters.system.console import plain_errors, say
from ..adapters.system.privacy import switch_off_telemetry, without_secrets
from ..adapters.webhook import Webhook
from ..core.durations import as_date
from ..core.errors import CalibrantError, ConfigError, warn

_PREFECT_DEFAULTS = {
    "PREFECT_LOGGING_LEVEL": "WARNING",  # the flows print their own summary
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",  # 20 is too few on a busy machine
}

_FLUSH_SECONDS = 15
_POLL_SECONDS = 10
_OUTAGE_SECONDS = 600  # failures closer together than this are one outage, which is posted once


def prepare_environment() -> None:
    """Call this before importing Prefect. A variable that the user has set is left alone.

    It switches off the tools' telemetry, quietens Prefect, and puts this Python first on `PATH`.

    Example:
        >>> from calibrant import orchestration
        >>> orchestration.prepare_environment()  # doctest: +SKIP
        >>> from prefect import flow  # doctest: +SKIP
    """
    switch_off_telemetry()
    for name, value in _PREFECT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    # A stage's `python` is whichever PATH finds first.
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    if not path.startswith(scripts + os.pathsep):
        os.environ["PATH"] = scripts + os.pathsep + path


def run_flow(flow: Any, *, unrecorded_if_idle: bool = False) -> None:
    """Run a flow now. Exit with 2 for bad input, and with 1 for any other failure or an alert.

    Args:
        flow: A Prefect flow that needs no arguments.
        unrecorded_if_idle: If nothing has come in since the monitor last finished, and no Prefect
            server is set, call the flow's plain function. Starting a server is most of such a run.

    Example:
        >>> from calibrant import orchestration
        >>> from flows.calibrate import calibrate  # doctest: +SKIP
        >>> orchestration.run_flow(calibrate)  # doctest: +SKIP
    """
    with plain_errors():
        with Webhook.here().posting_failure():
            incoming = Path(load_params().monitor.incoming)
            skips_prefect = unrecorded_if_idle and _is_idle(incoming)
        _hide_tracebacks()
        try:
            with flow_lock():
                state = flow.fn() if skips_prefect else _final_state(flow)
        except StageError as error:
            raise ConfigError(str(error)) if error.is_bad_input else error from None
        if getattr(state, "name", None) == "Alert":  # a plain function may return anything
            raise SystemExit(f"Alert: {state.message}")


def _is_idle(incoming: Path) -> bool:
    """Whether no server is set, the last run succeeded, and nothing has arrived since."""
    from prefect.settings import get_current_settings

    run = run_state()
    if get_current_settings().api.url or run.failure or not Path("dvc.lock").exists():
        return False
    if not try_store(lambda store: store.inbox.is_empty()):
        return False
    last = run.finished or 0
    try:  # a file that is moved in keeps its mtime, but not its ctime
        return all(path.stat().st_ctime < last for path in incoming.rglob("*"))
    except OSError:
        return False


def _final_state(flow: Any) -> Any:
    """Run the flow, and return its state if it completed or alerted. Otherwise raise."""
    try:
        state = flow(return_state=True)
        _wait_until_recorded(state.state_details.flow_run_id)
    except Exception as error:
        raise CalibrantError(
            f"Prefect could not run the flow: {error} Check its server and PREFECT_API_URL."
        ) from None
    if state.is_completed() or state.name == "Alert":
        return state
    outcome = state.result(raise_on_failure=False)
    raise outcome if isinstance(outcome, Exception) else CalibrantError(state.message)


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

    It needs a Prefect server, at `PREFECT_API_URL`, and waits for one that is down. A run that is
    killed or overdue is posted to the webhook.

    Args:
        flow: A Prefect flow that needs no arguments.
        cron: The schedule, in UTC.

    Example:
        >>> from calibrant import orchestration
        >>> from flows.recalibrate import recalibrate  # doctest: +SKIP
        >>> orchestration.serve_flow(recalibrate, "0 2 * * *")  # doctest: +SKIP
    """
    from prefect.client.schemas.schedules import CronSchedule
    from prefect.settings import get_current_settings

    with plain_errors():
        params = load_params()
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
        _hide_secrets_in_logs()
        if run_state().cron != cron:
            try_store(lambda store: store.set_run_state(cron=cron, scheduled=time.time()))
        threading.Thread(target=_watchdog, args=[params.monitor.overdue_after], daemon=True).start()
        say(f"{flow.name} runs at '{cron}' (UTC) for as long as this process does.")
        _serve(flow, params.registry.name, cron)


def _serve(flow: Any, name: str, cron: str) -> None:
    """Retry while Prefect's server is down, since after a reboot it may start later than this."""
    last_failure = float("-inf")
    while True:
        try:
            flow.serve(name=name, cron=cron, limit=1, print_starting_message=False)
            return
        except Exception as error:
            text = f"The schedule has lost Prefect's server, and keeps trying: {error}"
            if time.monotonic() - last_failure > _OUTAGE_SECONDS:
                warn(text)
                Webhook.here().post("failure", [text])
            last_failure = time.monotonic()
            time.sleep(_POLL_SECONDS)


def _watchdog(overdue_after: str | None) -> None:
    """Post killed and overdue runs, which cannot report themselves."""
    posted = None
    while True:
        try:
            report_if_killed()
            run = run_state()
            due = deadline(run, run.finished, overdue_after)
            if due and due != posted and time.time() > due:
                text = f"A run should have finished by {as_date(due)}. See `calibrant status`."
                Webhook.here().post("overdue", [text])
                posted = due
        except (CalibrantError, OSError) as error:
            warn(f"The schedule cannot tell whether a run is overdue: {error}")
        time.sleep(_POLL_SECONDS)


def _hide_secrets_in_logs() -> None:
    """Redact Prefect's logs, whose errors quote its server's address with any password."""

    def hide(record: logging.LogRecord) -> bool:
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        record.msg = without_secrets(f"{record.getMessage()}\n{trace}".strip())
        record.args = record.exc_info = record.exc_text = None
        return True

    _filter_logs(hide)


def _hide_tracebacks() -> None:
    """Prefect logs a traceback for each failure, which `run_flow` then reports once."""
    _filter_logs(lambda record: record.levelno < logging.ERROR)
    _hide_secrets_in_logs()


def _filter_logs(keeps: Callable[[logging.LogRecord], bool]) -> None:
    from prefect.logging.configuration import setup_logging

    setup_logging()
    for handler in logging.getLogger().handlers + logging.getLogger("prefect").handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.addFilter(keeps)
