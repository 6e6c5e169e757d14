"""Work that a service repeats in the background, and that must not fail unheard."""

import logging
import os
import threading
import time
from collections.abc import Callable

from ..adapters.system.privacy import without_secrets
from ..adapters.webhook import Webhook

log = logging.getLogger("calibrant.serving")

_POSTED_AFTER = 10  # seconds; a shorter fault needs no person


class BackgroundTask:
    """Calls `work` every so many seconds. A failure is logged, posted once, and tried again."""

    def __init__(self, work: Callable[[], None], every: float, loss: str, webhook: Webhook) -> None:
        self.problem: str | None = None
        """What goes undone and why, while it does."""
        self._work, self._every, self._loss, self._webhook = work, every, loss, webhook
        self._stopped, self._process = threading.Event(), 0
        self._failing_since, self._is_posted = 0.0, False

    def keep_going(self) -> None:
        """Start it, unless this process has. A fork, as gunicorn makes, has no threads."""
        if self._process != os.getpid():
            self._process = os.getpid()
            threading.Thread(target=self._repeat, name="calibrant", daemon=True).start()

    def stop(self) -> None:
        """Do no more."""
        self._stopped.set()

    def fail(self, error: Exception) -> None:
        """Note that the work has failed."""
        was_well, self.problem = self.problem is None, without_secrets(f"{self._loss} {error}")
        if was_well:
            self._failing_since = time.monotonic()
            log.warning(self.problem)

    def _repeat(self) -> None:
        while not self._stopped.wait(self._every):
            try:
                self._work()
            except Exception as error:
                self.fail(error)
                if not self._is_posted and time.monotonic() - self._failing_since >= _POSTED_AFTER:
                    self._is_posted = True
                    post = self._webhook.post  # which may take a while, if that is down too
                    threading.Thread(target=post, args=["serving", [self.problem]]).start()
            else:
                if self.problem:
                    log.warning(f"Mended: {self._loss}")
                self.problem, self._is_posted = None, False
