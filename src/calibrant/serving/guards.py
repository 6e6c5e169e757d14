"""A service's guards, one for each base model, and the alerts about their trips."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..adapters.files.params import in_project
from ..adapters.store.opening import is_shared
from ..adapters.webhook import GUARD_RESUMED, GUARD_TRIPPED, Webhook, about_model
from ..core.numerics import Array
from ..core.rows import Rows
from ..model.baseline import UNLIKE
from ..model.bundle.bundle import Bundle
from ..model.bundle.guard import Cusum, drift_scores
from ..model.promises.evidence import Calibrated
from .background import log

TRIPPED = f"The guard has tripped, so no row is accepted: recent rows are {UNLIKE}."

_RESUMED = "The guard has resumed accepting rows."
_HOUR, _PAUSE = 3600, 120  # seconds; each trip of the last hour delays the news of a recovery


@dataclass
class _Guard:
    cusum: Cusum = field(default_factory=Cusum)
    is_on: bool = False
    trips_seen: int = 0
    tripped_at: float | None = None
    """When it was last seen tripped, if the last alert says that it is."""
    alerts: list[float] = field(default_factory=list)
    """When the recent trips were announced."""

    def news(self, now: float) -> Iterator[tuple[str, str]]:
        """Any alerts since the last call. A guard that keeps tripping is announced less often."""
        if self.cusum.is_tripped or self.cusum.trips > self.trips_seen:
            if self.tripped_at is None:
                self.alerts = [*(at for at in self.alerts if at > now - _HOUR), now]
                yield GUARD_TRIPPED, TRIPPED
            self.tripped_at, self.trips_seen = now, self.cusum.trips
        if self.tripped_at is None or self.cusum.is_tripped:
            return
        if now - self.tripped_at >= _PAUSE * (len(self.alerts) - 1):
            self.tripped_at = None
            yield GUARD_RESUMED, _RESUMED


class Guards:
    """Every bundle with a baseline is watched, so that `guarded` says what a guard would do."""

    def __init__(self, webhook: Webhook) -> None:
        self._guards, self._announcing = defaultdict[str | None, _Guard](_Guard), threading.Lock()
        self._webhook = webhook if webhook.url or in_project() or is_shared() else None

    def update(
        self, model: str | None, bundle: Bundle, rows: Rows, calibrated: Calibrated
    ) -> Array | None:
        """Take in a base model's next rows, and return which are `guarded`, if any are."""
        if bundle.baseline is None:
            return None
        (guard := self._guards[model]).is_on = bundle.baseline.guard
        scores = drift_scores(bundle, calibrated, rows.features)
        guarded = guard.cusum.update(bundle.baseline, scores, rows.groups)
        return guarded if guarded[0] else None

    def state(self, model: str | None, bundle: Bundle) -> str:
        """`off`, `on` or `tripped`."""
        if not bundle.is_guarded:
            return "off"
        return "tripped" if self._guards[model].cusum.is_tripped else "on"

    def announce(self) -> None:
        """Log and post each trip and recovery of the guards that are on."""
        with self._announcing:
            for model, guard in list(self._guards.items()):
                for event, text in guard.news(time.monotonic()) if guard.is_on else ():
                    log.warning(line := about_model(model) + text)
                    if self._webhook:
                        self._webhook.post(event, [line])
