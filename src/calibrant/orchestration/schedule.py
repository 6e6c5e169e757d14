"""Running a flow on a schedule, and noticing when it does not run."""

import os
import threading
import time
from typing import Any

from ..alerts.journal import editing_journal, read_journal
from ..alerts.overdue import deadline
from ..alerts.webhook import Webhook
from ..config.loading import load_params
from ..core.durations import as_date
from ..core.errors import CalibrantError, ConfigError, caution
from ..system.console import say, speaking_plainly
from .flow_runs import hide_secrets_in_logs
from .lock import report_if_killed

_LOOK_EVERY, _ONE_OUTAGE = 10, 600  # seconds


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

    with speaking_plainly():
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
        hide_secrets_in_logs()
        with editing_journal() as journal:
            if journal["cron"] != cron:
                journal["cron"], journal["scheduled"] = cron, time.time()
        threading.Thread(
            target=_keep_watch, args=[params.monitor.overdue_after], daemon=True
        ).start()
        say(f"{flow.name} runs at '{cron}' (UTC) for as long as this process does.")
        _serve(flow, params.registry.name, cron)


def _serve(flow: Any, name: str, cron: str) -> None:
    """After a reboot Prefect's server may be the slower to start, so its absence is no end."""
    last_fault = float("-inf")
    while True:
        try:
            flow.serve(name=name, cron=cron, limit=1, print_starting_message=False)
            return
        except Exception as error:
            text = f"The schedule has lost Prefect's server, and keeps trying: {error}"
            if time.monotonic() - last_fault > _ONE_OUTAGE:
                caution(text)
                Webhook.here().post("failure", [text])
            last_fault = time.monotonic()
            time.sleep(_LOOK_EVERY)


def _keep_watch(overdue_after: str | None) -> None:
    """A run that dies, or never starts, cannot post that itself."""
    posted = None
    while True:
        try:
            report_if_killed()
            journal = read_journal()
            due = deadline(journal, journal["finished"], overdue_after)
            if due and due != posted and time.time() > due:
                text = f"A run should have finished by {as_date(due)}. See `calibrant status`."
                Webhook.here().post("overdue", [text])
                posted = due
        except (CalibrantError, OSError) as error:
            caution(f"The schedule cannot tell whether a run is overdue: {error}")
        time.sleep(_LOOK_EVERY)
