"""A service's periodic background tasks, whose failures are logged and posted to the webhook."""

import logging
import os
import threading
import time
from collections.abc import Callable

from ..adapters.system.privacy import without_secrets
from ..adapters.webhook import Webhook

log = logging.getLogger("calibrant.serving")

_POSTED_AFTER = 10  # seconds; a shorter failure raises no alert


class BackgroundTask:
    """Calls `work` every `interval` seconds in a thread.

    A failure is logged, posted once and retried. `impact` is the sentence that precedes its error.
    """

    def __init__(
        self, work: Callable[[], None], interval: float, impact: str, webhook: Webhook
    ) -> None:
        self.problem: str | None = None
        """The impact and the error, for as long as the task is failing."""
        self._work, self._interval, self._impact, self._webhook = work, interval, impact, webhook
        self._stopped, self._pid = threading.Event(), 0
        self._failing_since, self._is_posted = 0.0, False

    def ensure_started(self) -> None:
        """Start the thread once per process. A forked worker, as in gunicorn, inherits none."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            threading.Thread(target=self._repeat, name="calibrant", daemon=True).start()

    def stop(self) -> None:
        """Stop after any call that is in progress."""
        self._stopped.set()

    def fail(self, error: Exception) -> None:
        """Record a failure, and log it unless the task was already failing."""
        is_new, self.problem = self.problem is None, without_secrets(f"{self._impact} {error}")
        if is_new:
            self._failing_since = time.monotonic()
            log.warning(self.problem)

    def _repeat(self) -> None:
        while not self._stopped.wait(self._interval):
            try:
                self._work()
            except Exception as error:
                self.fail(error)
                if not self._is_posted and time.monotonic() - self._failing_since >= _POSTED_AFTER:
                    self._is_posted = True
                    post = self._webhook.post  # in a thread, since the webhook may be down too
                    threading.Thread(target=post, args=["serving", [self.problem]]).start()
            else:
                if self.problem:
                    log.warning(f"Resolved: {self._impact}")
                self.problem, self._is_posted = None, False
