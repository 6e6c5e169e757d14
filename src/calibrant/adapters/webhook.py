"""Posting alerts. One that cannot be delivered is kept, shown, and tried again at the next run."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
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

_PAUSES = (0, 1, 3)  # seconds before each try
_TIMEOUT = 10
_LONGEST_TEXT = 20_000


class Webhook(NamedTuple):
    """Where alerts go, if anywhere, and the model that they are about."""

    url: str | None
    model: str

    @classmethod
    def of(cls, params: Params) -> Self:
        """The environment's, or else the settings'."""
        return cls(os.environ.get(WEBHOOK) or params.recalibrate.webhook, params.registry.name)

    @classmethod
    def here(cls) -> Self:
        """That of the working folder's project, even if its settings are what is at fault."""
        url = _as_written("recalibrate", "webhook")
        return cls(os.environ.get(WEBHOOK) or url, _as_written("registry", "name") or "calibrant")

    def post(self, event: str, lines: Iterable[str]) -> None:
        """Post an alert, and keep it in the store."""
        at, text = time.time(), self._fit_to_keep("\n".join(lines))
        undelivered = UNTRIED if self.url else None
        number = try_store(lambda store: store.add_event(at, event, text, undelivered))
        if not self.url:
            return
        for pause in _PAUSES:
            time.sleep(pause)
            if (refusal := self._deliver(Event(number or 0, at, event, text, UNTRIED))) is None:
                return
        warn(
            f"The alert could not be posted in {len(_PAUSES)} tries: the webhook {refusal}. Check "
            f"recalibrate.webhook or {WEBHOOK}. The next run tries again."
        )

    def post_backlog(self) -> None:
        """Try again the alerts that were not delivered, the oldest first."""
        for event in (try_store(Store.events) or ()) if self.url else ():
            if event.undelivered and self._deliver(event):
                return

    @contextmanager
    def posting_failure(self, found: Sequence[str] = ()) -> Iterator[None]:
        """Post any error that ends the block, unless a block within it has."""
        try:
            yield
        except Exception as error:
            if not vars(error).get("is_posted"):
                posted(error)
                is_plain = isinstance(error, CalibrantError | OSError)
                kind = "" if is_plain else f"{type(error).__name__}: "
                so_far = ["Before that, it found:", *found] if found else []
                self.post_failure("\n".join([f"The run failed: {kind}{error}", *so_far]))
            raise

    def post_failure(self, text: str) -> None:
        """Post a failure, which stands until a run succeeds."""
        self.post("failure", [text])
        try_store(lambda store: store.set_run_state(failure=self._fit_to_keep(text)))

    def _fit_to_keep(self, text: str) -> str:
        return without_secrets(text, self.url).encode(errors="replace").decode()[:_LONGEST_TEXT]

    def _deliver(self, event: Event) -> str | None:
        """Post once, and return why the webhook did not take it."""
        refusal = self._send(event)
        try_store(lambda store: store.mark_delivery(event.number, refusal))
        return refusal

    def _send(self, event: Event) -> str | None:
        """An error's own message would give the address away."""
        import requests

        when = datetime.fromtimestamp(event.at, UTC).isoformat(timespec="seconds")
        body = {"model": self.model, "event": event.kind, "text": event.text, "time": when}
        try:
            # A redirect would turn the POST into a GET, which succeeds and says nothing.
            with requests.post(
                str(self.url), json=body, timeout=_TIMEOUT, allow_redirects=False, stream=True
            ) as answer:
                status = answer.status_code
        except (OSError, ValueError) as error:
            return f"gave no proper answer ({type(error).__name__})"
        return None if 200 <= status < 300 else f"answered {status}"


def posted(error: Exception) -> Exception:
    """Mark an error as one that the webhook has been sent."""
    vars(error)["is_posted"] = True
    return error


def _as_written(section: str, key: str) -> str | None:
    """A setting, from as much of the file as can be read."""
    with suppress(CalibrantError, OSError, ValueError, TypeError, LookupError):
        value = read_yaml(Path(PARAMS_FILE))[section][key]
        return None if value is None else str(value)
    with suppress(OSError):
        text = Path(PARAMS_FILE).read_text(encoding="utf-8", errors="replace")
        pattern = rf"^{section}:.*\n(?:[ #].*\n|\n)*? +{key}: *[\"']?(?!null\b)([^\s\"']+)"
        if found := re.search(pattern, text, re.MULTILINE):
            return found[1]
    return None
