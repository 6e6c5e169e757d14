"""The steps of one scheduled run: take in, check, prepare a refit or an alert, and record."""

import json
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from ..config.params import Params
from ..core.errors import ConfigError, caution
from ..core.files import write_text
from ..io.stored_rows import write_rows
from ..lifecycle.loop import Turn
from ..lifecycle.monitor import Check
from ..lifecycle.policy import Action
from ..lifecycle.records import RunRecord
from ..orchestration.stages import track
from ..registry.packaging import fetch_bundle
from ..registry.store import open_store
from ..registry.tracking import log_check
from ..registry.versions import CHALLENGER, CHAMPION, Version, Versions
from ..reporting.pages import monitor_page
from ..system.console import say
from .fingerprints import WINDOWS, model_id, window_file
from .intake import take_in
from .ledger import Ledger
from .offers import offer_for_new_mix
from .production import production_settings

MONITOR_PAGE = Path("reports/monitor.html")


def _champion(params: Params) -> Version | None:
    with open_store() as store:
        champion = Versions(store, params.registry.name).aliased(CHAMPION)
    return champion if champion and champion.tags.get("model") == model_id(params) else None


def has_champion(params: Params) -> bool:
    """Whether the registry has a champion for the project's present base model.

    Args:
        params: The settings. It reads `registry.name` and `model`.

    Example:
        >>> from calibrant.config import load_params
        >>> from calibrant.pipeline.watching import has_champion
        >>> has_champion(load_params())  # doctest: +SKIP
        True
    """
    return _champion(params) is not None


class Watch:
    """One run's view of the champion and of production. Nothing counts as done until `finish`.

    Args:
        params: The project's settings. Its model must have a champion: see `has_champion`.

    Example:
        >>> from calibrant.config import load_params
        >>> from calibrant.pipeline.watching import Action, Watch
        >>> from flows.calibrate import calibrate  # doctest: +SKIP
        >>> watch = Watch(load_params())  # doctest: +SKIP
        >>> with watch.alerting_on_failure():  # doctest: +SKIP
        ...     watch.take_in()
        ...     if watch.check() is Action.REFIT:
        ...         watch.write_window()
        ...         calibrate()
        ...     alert = watch.finish()
    """

    def __init__(self, params: Params) -> None:
        if (champion := _champion(params)) is None:
            raise ConfigError(
                f"{params.registry.name} has no champion for this model, so there is nothing to "
                "monitor. See `calibrant status`, and approve a version with `calibrant promote`."
            )
        with open_store():
            self._bundle = fetch_bundle(champion.source)
        self._params, self._champion = params, champion
        self._ledger = Ledger(champion.tags["model"])
        self._turn = Turn(self._bundle, self._ledger, params)
        self._lines: list[str] = []
        self._result: Check | None = None
        self._action, self._refused_files = Action.WAIT, False

    def take_in(self) -> None:
        """Read the incoming folder's new files."""
        folder, settings = Path(self._params.monitor.incoming), production_settings(self._params)
        taken, refused = take_in(folder, self._ledger, self._bundle, settings)
        self._refused_files = bool(refused)
        self._tell(*taken, *refused)

    def check(self) -> Action:
        """Compare recent rows with the champion's reference, and ask the policy what to do."""
        self._turn = Turn(self._bundle, self._ledger, self._params)
        self._result, self._action = self._turn.check, self._turn.action
        if self._result is None:
            self._tell(f"There are no new rows in {self._params.monitor.incoming}.")
        else:
            self._tell(*self._result.describe())
        return self._action

    def write_window(self) -> None:
        """Put the recent labelled rows where `extract` finds them, and under DVC."""
        path, window = window_file(self._params), self._turn.window()
        write_rows(path, [window])
        for other in set(WINDOWS.glob("*.parquet")) - {path}:
            other.unlink()
        track(WINDOWS)
        self._tell(f"Refitting on the latest {len(window):,} labelled rows.")

    def offer_for_new_mix(self) -> None:
        """If only the class mix has moved, register a challenger that is corrected for it."""
        offer = offer_for_new_mix(self._champion, self._bundle, self._turn.recent(), self._params)
        needed = f"{self._params.recalibrate.min_labels:,} labels, with some from after the shift"
        self._tell(offer or f"A refit needs {needed}. The champion stays.")

    @contextmanager
    def alerting_on_failure(self) -> Iterator[None]:
        """Post any error as an alert. The rows stay unchecked, so the next run tries again."""
        try:
            yield
        except Exception as error:
            self._lines.append(f"The run failed: {error}")
            self._post("failure")
            raise

    def finish(self) -> str | None:
        """Record the check, and post any alert. Returns the alert, for as long as it stands."""
        if self._result is None:
            if self._refused_files:
                self._post("rejected file")
            for last in self._ledger.checks[-1:]:
                if last["alert"] and last["champion"] == self._champion.number:
                    return f"The alert of {last['time']} still stands."
            return None

        with open_store() as store:
            versions = Versions(store, self._params.registry.name)
            champion = versions.aliased(CHAMPION) or self._champion
            alert = self._needs_a_person(self._result, champion, versions.aliased(CHALLENGER))
            record = self._record(self._result, champion, alert)
            page = monitor_page(self._params.registry.name, [*self._ledger.checks, record])
            log_check(store, self._params.registry.name, record, page)
        write_text(MONITOR_PAGE, page)
        if alert or self._refused_files:
            self._post("shift" if alert else "rejected file")
        self._ledger.record(record)
        return f"The data has shifted. See {MONITOR_PAGE}." if alert else None

    def _needs_a_person(self, result: Check, champion: Version, newest: Version | None) -> bool:
        if self._action is not Action.REFIT:
            return self._action is Action.ALERT
        if champion.number != self._champion.number:
            self._tell(f"Version {champion.number} is the new champion.")
            return False
        self._tell(f"Version {champion.number} stays champion.")
        return result.broken or bool(newest and newest.awaits_approval)

    def _record(self, result: Check, champion: Version, alert: bool) -> RunRecord:
        return {
            **result.as_data(),
            "time": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
            "summary": self._lines,
            "checked": self._champion.number,
            "champion": champion.number,
            "action": str(self._action),
            "alert": alert,
        }

    def _tell(self, *lines: str) -> None:
        if lines:
            self._lines += lines
            say(*lines)

    def _post(self, event: str) -> None:
        if url := self._params.recalibrate.webhook:
            alert = {
                "model": self._params.registry.name,
                "event": event,
                "text": "\n".join(self._lines),
            }
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(url, json.dumps(alert).encode(), headers)
            try:
                urllib.request.urlopen(request, timeout=10).close()
            except OSError as error:
                caution(f"The alert could not be posted to recalibrate.webhook: {error}")
