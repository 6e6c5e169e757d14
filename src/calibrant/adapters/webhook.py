"""Posting alerts. An undelivered alert stays in the store, and is retried at the next run."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

from ..core.errors import CalibrantError, warn
from ..engine.config.params import Params
from .files.params import PARAMS_FILE, read_yaml
from .store.local import try_store
from .store.store import Event, Store
from .store.tables import UNTRIED
from .system.privacy import WEBHOOK, without_secrets

GUARD_TRIPPED, GUARD_RESUMED = "guard", "guard resumed"

_PAUSES = (0, 1, 3)  # seconds before each try
_TIMEOUT = 10
_MAX_TEXT_LENGTH = 20_000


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
        url = _raw_setting("recalibrate", "webhook")
        return cls(os.environ.get(WEBHOOK) or url, _raw_setting("registry", "name") or "calibrant")

    def post(self, event: str, lines: Iterable[str]) -> None:
        """Post an alert, and keep it in the store."""
        at, text = time.time(), self._sanitized("\n".join(lines))
        undelivered = UNTRIED if self.url else None
        number = try_store(lambda store: store.add_event(at, event, text, undelivered))
        if not self.url:
            return
        for pause in _PAUSES:
            time.sleep(pause)
            if (failure := self._deliver(Event(number or 0, at, event, text, UNTRIED))) is None:
                return
        warn(
            f"The alert could not be posted in {len(_PAUSES)} tries: the webhook {failure}. Check "
            f"recalibrate.webhook or {WEBHOOK}. "
            + ("The next run tries again." if number else f"Nor was it stored: {text}")
        )

    def post_backlog(self) -> None:
        """Retry the undelivered alerts, the oldest first, and stop at the first failure."""
        for event in (try_store(Store.events) or ()) if self.url else ():
            if event.undelivered and self._deliver(event):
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
        try_store(lambda store: store.set_run_state(failure=self._sanitized(text)))

    def _sanitized(self, text: str) -> str:
        return without_secrets(text, self.url).encode(errors="replace").decode()[:_MAX_TEXT_LENGTH]

    def _deliver(self, event: Event) -> str | None:
        """Try once, record the result, and return the reason for any failure."""
        failure = self._send(event)
        try_store(lambda store: store.mark_delivery(event.number, failure))
        return failure

    def _send(self, event: Event) -> str | None:
        """Only an error's type is reported, since its message would reveal the secret URL."""
        import requests

        when = datetime.fromtimestamp(event.at, UTC).isoformat(timespec="seconds")
        body = {"model": self.model, "event": event.kind, "text": event.text, "time": when}
        try:
            # A redirect would turn the POST into a GET, which succeeds without the alert.
            with requests.post(
                str(self.url), json=body, timeout=_TIMEOUT, allow_redirects=False, stream=True
            ) as answer:
                status = answer.status_code
        except (OSError, ValueError) as error:
            return f"gave no valid response ({type(error).__name__})"
        return None if 200 <= status < 300 else f"answered {status}"


def about_model(name: str | None) -> str:
    """What an alert about one base model starts with."""
    return f"[{name}] " if name else ""


def posted(error: Exception) -> Exception:
    """Mark an error as already posted to the webhook."""
    vars(error)["is_posted"] = True
    return error


def _raw_setting(section: str, key: str) -> str | None:
    """Read one setting without validation, even from a file that is not valid YAML."""
    with suppress(CalibrantError, OSError, ValueError, TypeError, LookupError):
        value = read_yaml(Path(PARAMS_FILE))[section][key]
        return None if value is None else str(value)
    with suppress(OSError):
        text = Path(PARAMS_FILE).read_text(encoding="utf-8", errors="replace")
        pattern = rf"^{section}:.*\n(?:[ #].*\n|\n)*? +{key}: *[\"']?(?!null\b)([^\s\"']+)"
        if found := re.search(pattern, text, re.MULTILINE):
            return found[1]
    return None
