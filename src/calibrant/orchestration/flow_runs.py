"""Running a flow once, from the command line."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..alerts.journal import read_journal
from ..alerts.webhook import Webhook
from ..config.loading import load_params
from ..core.errors import CalibrantError, ConfigError
from ..system.console import speaking_plainly
from ..system.secrets import without_secrets
from .lock import flow_lock
from .stages import StageError

_FLUSH_SECONDS = 15


def run_flow(flow: Any, *, unrecorded_if_idle: bool = False) -> None:
    """Run a flow now. Exit with 2 for bad input, and with 1 for any other failure or an alert.

    Args:
        flow: A Prefect flow that needs no arguments.
        unrecorded_if_idle: If no file has come in since the monitor last finished, and no Prefect
            server is set, call the flow's plain function. Starting a server is most of such a run.

    Example:
        >>> from calibrant import orchestration
        >>> from flows.calibrate import calibrate  # doctest: +SKIP
        >>> orchestration.run_flow(calibrate)  # doctest: +SKIP
    """
    with speaking_plainly():
        with Webhook.here().posting_failure():
            incoming = Path(load_params().monitor.incoming)
            is_bare = unrecorded_if_idle and _is_idle(incoming)
        _hide_tracebacks()
        try:
            with flow_lock():
                state = flow.fn() if is_bare else _final_state(flow)
        except StageError as error:
            raise ConfigError(str(error)) if error.is_bad_input else error from None
        if getattr(state, "name", None) == "Alert":  # a plain function may return anything
            raise SystemExit(f"Alert: {state.message}")


def _is_idle(incoming: Path) -> bool:
    from prefect.settings import get_current_settings

    journal = read_journal()
    if get_current_settings().api.url or journal["failure"] or not Path("dvc.lock").exists():
        return False
    last = journal["finished"] or 0
    try:  # a file that is moved in keeps its mtime, but not its ctime
        return all(path.stat().st_ctime < last for path in incoming.rglob("*"))
    except OSError:
        return False


def _final_state(flow: Any) -> Any:
    """That of a run which completed or alerted. Any other raises."""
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


def hide_secrets_in_logs() -> None:
    """Prefect's errors quote its server's address, with any password."""

    def hide(record: logging.LogRecord) -> bool:
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        record.msg = without_secrets(f"{record.getMessage()}\n{trace}".strip())
        record.args = record.exc_info = record.exc_text = None
        return True

    _filter_logs(hide)


def _hide_tracebacks() -> None:
    """Prefect logs a traceback for each failure, which `run_flow` then reports once."""
    _filter_logs(lambda record: record.levelno < logging.ERROR)
    hide_secrets_in_logs()


def _filter_logs(keeps: Callable[[logging.LogRecord], bool]) -> None:
    from prefect.logging.configuration import setup_logging

    setup_logging()
    for handler in logging.getLogger().handlers + logging.getLogger("prefect").handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.addFilter(keeps)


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
