"""The steps of one scheduled run: take in, check, prepare a refit or an alert, and record."""

import json
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..bundle import Bundle
from ..config.params import Params
from ..console import say
from ..errors import ConfigError, caution
from ..files import write_text
from ..monitoring import Action, Check, decide
from ..orchestration.stages import track
from ..outcomes import Outcomes, observe
from ..registry.packaging import fetch_bundle
from ..registry.store import open_store
from ..registry.tracking import log_check
from ..registry.versions import CHALLENGER, CHAMPION, Version, Versions
from ..reporting.pages import monitor_page
from ..rows import Rows, concatenate
from ..storage.parquet import write_rows
from .class_mix import offer_for_new_mix
from .fingerprints import WINDOWS, model_id, window_file
from .inputs import production_settings
from .intake import take_in
from .ledger import Ledger
from .replay import make_monitor

__all__ = ["Action", "Watch", "has_champion"]

MONITOR_PAGE = Path("reports/monitor.html")


def _champion(params: Params) -> Version | None:
    with open_store() as store:
        champion = Versions(store, params.registry.name).aliased(CHAMPION)
    return champion if champion and champion.tags.get("model") == model_id(params) else None


def has_champion(params: Params) -> bool:
    """Whether the registry has a champion for the project's present base model."""
    return _champion(params) is not None


@dataclass
class Watch:
    """One run's view of the champion and of production. Nothing counts as done until `finish`."""

    params: Params
    champion: Version
    bundle: Bundle
    ledger: Ledger
    lines: list[str] = field(default_factory=list)
    refused_files: bool = False
    result: Check | None = None
    action: Action = Action.WAIT

    @classmethod
    def open(cls, params: Params) -> Self:
        """Load the champion and the ledger."""
        if (champion := _champion(params)) is None:
            raise ConfigError(
                f"{params.registry.name} has no champion for this model, so there is nothing to "
                "monitor. See `calibrant status`, and approve a version with `calibrant promote`."
            )
        with open_store():
            return cls(params, champion, fetch_bundle(champion.source), Ledger(model_id(params)))

    def take_in(self) -> None:
        """Read the incoming folder's new files."""
        folder, settings = Path(self.params.monitor.incoming), production_settings(self.params)
        taken, refused = take_in(folder, self.ledger, self.bundle, settings)
        self.refused_files = bool(refused)
        self._tell(*taken, *refused)

    def check(self) -> Action:
        """Compare recent rows with the champion's reference, and ask the policy what to do."""
        rows, labels = self.ledger.unchecked()
        least = self.params.monitor.rows
        recent = self._observe(self.ledger.latest(max(rows, least))) if rows or labels else None
        if recent is None:
            self._tell("No new rows have come since the last check.")
            return self.action
        labelled = self._observe(self.ledger.latest(max(labels, least), labelled=True))
        self.result = make_monitor(self.params).check(self.bundle, recent, labelled or recent[:0])
        self._tell(*self.result.describe())
        window_labels = sum(map(len, self._window())) if self.result.alarms else 0
        self.action = decide(self.result, window_labels, self.params.recalibrate.min_labels)
        return self.action

    def write_window(self) -> None:
        """Put the recent labelled rows where `extract` finds them, and under DVC."""
        path, window = window_file(self.params), concatenate(self._window())
        if self.params.split.by == "time" and window.times is None:
            window = replace(window, times=np.arange(len(window), dtype=np.float64))
        write_rows(path, [window])
        for other in set(WINDOWS.glob("*.parquet")) - {path}:
            other.unlink()
        track(WINDOWS)
        self._tell(f"Refitting on the latest {len(window):,} labelled rows.")

    def offer_for_new_mix(self) -> None:
        """If only the class mix has moved, register a challenger that is corrected for it."""
        count = max(self.ledger.unchecked()[0], self.params.monitor.rows)
        offer = offer_for_new_mix(
            self.champion, self.bundle, self.ledger.latest(count), self.params
        )
        self._tell(offer or "A refit needs more labels from after the shift. The champion stays.")

    def finish(self) -> str | None:
        """Record the check, and post any alert. Returns the alert, for as long as it stands."""
        if self.result is None:
            if self.refused_files:
                self._post("rejected file")
            last: dict[str, Any] = next(reversed(self.ledger.checks), {})
            standing = last.get("alert") and last["champion"] == self.champion.number
            return f"The alert of {last['time']} still stands." if standing else None

        with open_store() as store:
            versions = Versions(store, self.params.registry.name)
            champion = versions.aliased(CHAMPION) or self.champion
            alert = self._needs_a_person(self.result, champion, versions.aliased(CHALLENGER))
            record = self._record(self.result, champion, alert)
            page = monitor_page(self.params.registry.name, [*self.ledger.checks, record])
            log_check(store, self.params.registry.name, record, page)
        write_text(MONITOR_PAGE, page)
        if alert or self.refused_files:
            self._post("shift" if alert else "rejected file")
        self.ledger.record(record)
        return f"The data has shifted. See {MONITOR_PAGE}." if alert else None

    def _needs_a_person(self, result: Check, champion: Version, newest: Version | None) -> bool:
        if self.action is not Action.REFIT:
            return self.action is Action.ALERT
        if champion.number != self.champion.number:
            self._tell(f"Version {champion.number} is the new champion.")
            return False
        self._tell(f"Version {champion.number} stays champion.")
        return result.broken or bool(newest and newest.awaits_approval)

    def _record(self, result: Check, champion: Version, alert: bool) -> dict[str, Any]:
        return result.as_data() | {
            "time": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
            "summary": self.lines,
            "checked": self.champion.number,
            "champion": champion.number,
            "action": str(self.action),
            "alert": alert,
        }

    def _window(self) -> Iterator[Rows]:
        count = max(self.ledger.unchecked()[1], self.params.recalibrate.rows)
        most = min(2 * self.params.fit.max_rows, 40_000_000 // len(self.bundle.classes))
        return self.ledger.latest(min(count, most), labelled=True)

    def _observe(self, batches: Iterator[Rows]) -> Outcomes | None:
        parts = [observe(self.bundle, rows) for rows in batches]
        return Outcomes.join(parts) if parts else None

    def _tell(self, *lines: str) -> None:
        if lines:
            self.lines += lines
            say(*lines)

    def _post(self, event: str) -> None:
        if url := self.params.recalibrate.webhook:
            alert = {
                "model": self.params.registry.name,
                "event": event,
                "text": "\n".join(self.lines),
            }
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(url, json.dumps(alert).encode(), headers)
            try:
                urllib.request.urlopen(request, timeout=10).close()
            except OSError as error:
                caution(f"The alert could not be posted to recalibrate.webhook: {error}")
