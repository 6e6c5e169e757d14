"""Posting alerts. An undelivered alert stays in the store, and is retried at the next run."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import NamedTuple, Self

from ..core.errors import CalibrantError, warn
from ..engine.config.params import Params
from .chat_messages import Alert, body_for
from .files.params import project_name, raw_setting
from .store.opening import try_store
from .store.store import Event, Store
from .store.tables import UNTRIED
from .system.privacy import WEBHOOK, without_secrets

GUARD_TRIPPED, GUARD_RESUMED = "guard", "guard resumed"

_PAUSES = (0, 1, 3)  # seconds before each try
_TIMEOUT = 10
_MAX_TEXT_LENGTH = 20_000
_WORTH_RETRYING = (408, 425, 429)  # of the client errors


class Webhook(NamedTuple):
    """Where alerts go, if anywhere, and the model that they are about."""

    url: str | None
    model: str

    @classmethod
    def of(cls, params: Params) -> Self:
        """The webhook that the environment sets, or else the one in the settings."""
        return cls(os.environ.get(WEBHOOK) or params.recalibrate.webhook, params.registry.name)

    @classmethod
    def here(cls) -> Self:
        """The webhook of the project in the working folder, even if its settings are invalid."""
        return cls(os.environ.get(WEBHOOK) or raw_setting("recalibrate", "webhook"), project_name())

    def post(self, event: str, lines: Iterable[str]) -> None:
        """Post an alert, and keep it in the store."""
        at, text = time.time(), self._sanitized("\n".join(lines))
        undelivered = UNTRIED if self.url else None
        number = try_store(lambda store: store.add_event(at, event, text, undelivered), self.model)
        if not self.url:
            return
        for pause in _PAUSES:
            time.sleep(pause)
            if not (
                sent := self._deliver(Event(number or 0, at, event, text, UNTRIED))
            ).undelivered:
                return
            if sent.is_refused:
                break
        tries = "" if sent.is_refused else f" in {len(_PAUSES)} tries"
        later = "It is set aside." if sent.is_refused else "The next run tries again."
        warn(
            f"The alert could not be posted{tries}: the webhook {sent.undelivered}. Check "
            f"recalibrate.webhook or {WEBHOOK}. "
            + (later if number else f"Nor was it stored: {text}")
        )

    def post_backlog(self) -> None:
        """Retry the undelivered alerts, the oldest first, until the webhook proves to be down."""
        for event in (try_store(Store.events, self.model) or ()) if self.url else ():
            if event.undelivered and not event.is_refused:
                sent = self._deliver(event)
                if sent.undelivered and not sent.is_refused:
                    return

    @contextmanager
    def posting_failure(self, found: Iterable[str] = ()) -> Iterator[None]:
        """Post any error that ends the block, unless a nested block has already posted it."""
        try:
            yield
        except Exception as error:
            if not vars(error).get("is_posted"):
                posted(error)
                is_expected = isinstance(error, CalibrantError | OSError)
                kind = "" if is_expected else f"{type(error).__name__}: "
                so_far = ["Before that, it found:", *lines] if (lines := list(found)) else []
                self.post_failure("\n".join([f"The run failed: {kind}{error}", *so_far]))
            raise

    def post_failure(self, text: str) -> None:
        """Post a failure, which `calibrant status` shows until a run succeeds."""
        self.post("failure", [text])
        try_store(lambda store: store.set_run_state(failure=self._sanitized(text)), self.model)

    def _sanitized(self, text: str) -> str:
        text = without_secrets(text, self.url).replace("\0", "")
        return text.encode(errors="replace").decode()[:_MAX_TEXT_LENGTH]

    def _deliver(self, event: Event) -> Event:
        """Try once, and record and return the result."""
        sent = self._send(event)
        try_store(lambda store: store.mark_delivery(sent), self.model)
        return sent

    def _send(self, event: Event) -> Event:
        """Only an error's type is reported, since its message would reveal the secret URL."""
        import requests

        when = datetime.fromtimestamp(event.at, UTC).isoformat(timespec="seconds")
        body = body_for(url := str(self.url), Alert(self.model, event.kind, event.text, when))
        try:
            # A redirect would turn the POST into a GET, which succeeds without the alert.
            with requests.post(
                url, json=body, timeout=_TIMEOUT, allow_redirects=False, stream=True
            ) as answer:
                status = answer.status_code
        except (OSError, ValueError) as error:
            return event._replace(undelivered=f"gave no valid response ({type(error).__name__})")
        return event._replace(
            undelivered=None if 200 <= status < 300 else f"answered {status}",
            is_refused=400 <= status < 500 and status not in _WORTH_RETRYING,
        )


def about_model(name: str | None) -> str:
    """What an alert about one base model starts with."""
    return f"[{name}] " if name else ""


def posted(error: Exception) -> Exception:
    """Mark an error as already posted to the webhook."""
    vars(error)["is_posted"] = True
    return error
