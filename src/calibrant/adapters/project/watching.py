"""The steps of one scheduled run: take in, check, prepare a refit, steer, alert and record."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...core.durations import as_date, seconds_in
from ...core.errors import ConfigError, listed
from ...core.persistence import digest
from ...engine.config.params import Params
from ...engine.loop.records import RunRecord
from ...engine.loop.step import Action, Turn
from ...engine.monitor.check import Check
from ...engine.online import stopped
from ...model.bundle.bundle import Bundle, describe_online_results
from ..dvc import track
from ..files.rows import write_rows
from ..registry.connection import Mlflow, open_mlflow, tracking_uri
from ..registry.packaging import fetch_bundle
from ..registry.tracking import log_check
from ..registry.versions import CHALLENGER, CHAMPION, Version, Versions
from ..reports.text import describe_check, describe_status
from ..store.journal import editing_journal
from ..store.ledger import Ledger
from ..store.snapshot import Served
from ..system.console import say
from ..webhook import Webhook, posted
from .fingerprints import WINDOWS, model_id, window_file
from .intake import Intake, drop_old
from .offers import offer_for_new_mix, withdraw_refuted
from .production import production_settings
from .status import MONITOR_PAGE, Records, refresh_pages, showing_failure
from .steered_versions import holder_of_accounts, register_step, same_fit


class Alert(NamedTuple):
    """Why a run needs a person."""

    event: str
    """What the webhook calls it."""
    text: str


def _champion(params: Params) -> Version | None:
    with showing_failure(params), open_mlflow() as store:
        champion = Versions(store, params.registry.name).champion()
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
            problem = (
                f"{params.registry.name} has no champion for this model, so there is nothing to "
                "monitor. See `calibrant status`, and approve a version with `calibrant promote`."
            )
            Webhook.of(params).post("approval", [problem])
            raise posted(ConfigError(problem))
        with showing_failure(params), open_mlflow() as store:
            self._bundle = fetch_bundle(champion.source)
            self._known = {one.number: one for one in Versions(store, params.registry.name).all()}
            self._holder = holder_of_accounts(champion, self._bundle, self._known)
            self._inherited = (
                None if self._holder is champion else fetch_bundle(self._holder.source).steering
            )
        self._params, self._champion = params, champion
        with showing_failure(params):
            self._ledger = Ledger(champion.tags["model"])
            self._turn = self._next_turn()
        self._lines, self._warnings = list[str](), list[str]()
        self._result: Check | None = None
        self._action = Action.WAIT

    def take_in(self) -> None:
        """Read the incoming folder's new files."""
        folder, settings = Path(self._params.monitor.incoming), production_settings(self._params)
        model = self._champion.tags["model"]
        others = {n for n, version in self._known.items() if version.tags.get("model") != model}
        intake = Intake(folder, self._ledger, self._bundle, settings, others)
        try:
            intake.run()
        finally:  # a file is set aside just once, so this is the only chance to say so
            self._tell(*intake.summary(), *intake.refused)
            if intake.refused:
                Webhook.of(self._params).post("rejected file", intake.refused)
        if (retention := self._params.monitor.retention) and (
            dropped := drop_old(folder, self._ledger, seconds_in(retention))
        ):
            self._tell(f"Dropped {dropped:,} rows that came over {retention} ago.")

    def check(self) -> Action:
        """Compare recent rows with the champion's reference, and ask the policy what to do."""
        self._turn = self._next_turn()
        self._result, self._action = self._turn.check, self._turn.action
        if old := [batch.file for batch in self._ledger.backfills()]:
            self._tell(
                f"Rows in {listed(old, 3)} are older than others, so later labels come first."
            )
        if self._result is None and self._turn.production.new_labels:
            self._tell("The new labels match no row, or only rows from before a rollback.")
        elif self._result is None:
            self._tell(f"There are no new rows in {self._params.monitor.incoming}.")
        else:
            self._tell(*self._result.describe())
        return self._action

    def write_window(self) -> None:
        """Put the recent labelled rows where `extract` finds them, and under DVC."""
        path, window = window_file(self._params), self._turn.window
        write_rows(path, [window])
        for other in set(WINDOWS.glob("*.parquet")) - {path}:
            other.unlink()
        track(WINDOWS)
        with open_mlflow() as store:
            made = {"window": digest(path), "window_at": repr(time.time())}
            Versions(store, self._params.registry.name).tag(self._champion, **made)
        self._tell(f"Refitting on the latest {len(window):,} labelled rows.")

    def offer_for_new_mix(self) -> None:
        """If only the class mix has moved, register a challenger that is corrected for it."""
        if self._result and self._result.alarms:
            if offer := offer_for_new_mix(self._champion, self._turn):
                self._tell(offer)
            elif not self._result.labels_are_at_fault and not self._result.is_partly_blind:
                needed = f"{self._params.recalibrate.min_labels:,} labels"
                self._tell(f"A refit needs {needed}, with new ones that show harm.")

    @contextmanager
    def alerting_on_failure(self) -> Iterator[None]:
        """Post any error as an alert. The rows stay unchecked, so the next run tries again."""
        with showing_failure(self._params, self._lines):
            yield

    def finish(self) -> str | None:
        """Steer, record the check, and post any alert. Returns the alert, while it stands."""
        record = self._result and self._conclude(self._result)
        with editing_journal() as journal:
            journal["finished"], journal["failure"] = time.time(), None
        refresh_pages(records := Records.read(self._params), create=True)
        self._post_if_idle(records)
        if record:
            with open_mlflow() as store:
                page = MONITOR_PAGE.read_text(encoding="utf-8")
                log_check(store, self._params.registry.name, describe_check(record), record, page)
            return f"{record['why']} See {MONITOR_PAGE}." if record["alert"] else None
        for last in self._ledger.checks(1):
            if last["alert"] and last["champion"] == self._champion.number:
                return f"The alert of {last['time']} still stands."
        return None

    def _post_if_idle(self, records: Records) -> None:
        """Once, for each spell without rows."""
        posts = [one["at"] for one in records.journal["events"] if one["event"] == "idle"]
        for notice in records.situation()["notices"]:
            if notice["kind"] == "idle" and max(posts, default=0) < (records.last_check or 0):
                Webhook.of(self._params).post("idle", [notice["text"]])

    def _conclude(self, result: Check) -> RunRecord:
        with open_mlflow() as store:
            versions = Versions(store, self._params.registry.name)
            self._tell(*withdraw_refuted(versions, self._champion, self._turn))
            refitted = self._refitted(versions)
            steered = self._steer(store, versions, refitted)
            champion = versions.aliased(CHAMPION) or self._champion
            if champion.number != self._champion.number:
                self._tell(f"Version {champion.number} is the new champion.")
            elif self._action is not Action.KEEP and self._action is not Action.WAIT:
                self._tell(f"The champion stays: version {champion.number}.")
            alert = self._alert(result, versions, refitted, steered)
        if alert or self._warnings:
            lines = self._lines if alert else dict.fromkeys([*self._warnings, *self._lines])
            Webhook.of(self._params).post(alert.event if alert else "price", lines)
        is_steered = not refitted and champion.number != self._champion.number
        record = self._record(result, champion, alert, is_steered)
        self._ledger.record(record, self._turn.production.now)
        return record

    def _next_turn(self) -> Turn:
        @cache
        def fetch(number: int) -> Bundle:
            version = self._known.get(number)  # which a person may have deleted
            if version is None or number == self._champion.number:
                return self._bundle
            return fetch_bundle(version.source, tracking_uri())

        undone = {number for number, version in self._known.items() if version.rolled_back}
        last = max(
            (float(self._known[n].tags.get("rolled_back_at", "-inf")) for n in undone),
            default=-math.inf,
        )
        served = Served(
            self._champion.number, fetch, same_fit(self._champion, self._known), undone, last
        )
        return Turn(self._bundle, self._ledger.production(served), self._params, self._inherited)

    def _refitted(self, versions: Versions) -> Version | None:
        """The version that this run's refit has made champion."""
        champion = versions.aliased(CHAMPION)
        if (
            self._action is not Action.REFIT
            or not champion
            or champion.number <= self._champion.number
        ):
            return None
        self._warnings += champion.warnings
        self._tell(*champion.warnings)
        return champion

    def _steer(self, store: Mlflow, versions: Versions, refitted: Version | None) -> Bundle | None:
        """The bundle that steering has made, which may wait. It gives way to a person's change."""
        parent, now = refitted or self._champion, versions.aliased(CHAMPION)
        if not now or now.number != parent.number:
            return None
        if (step := self._turn.step(fetch_bundle(refitted.source) if refitted else None)) is None:
            return None
        version = register_step(store, versions, parent, self._holder, step, self._params)
        if version.awaits_approval or version.rolled_back:
            self._tell(describe_status(versions.status(version)))
        else:
            versions.promote(version, version.reasons[0], after=self._champion)
            self._warnings += version.warnings
            if self._action is Action.REFIT and not refitted:
                self._tell("The refit did not become champion, so the old fit is steered instead.")
            self._tell(*version.reasons, *describe_online_results(step.bundle))
        return step.bundle

    def _alert(
        self, result: Check, versions: Versions, refitted: Version | None, steered: Bundle | None
    ) -> Alert | None:
        """Why a person is needed, if one is."""
        newest = versions.aliased(CHALLENGER) if self._action is Action.REFIT else None
        serves = self._params.registry.approval == "auto"
        if (steered or not refitted) and (halted := stopped(steered or self._bundle)):
            text = (
                "New labels show a promise broken, so for now no row is accepted or flagged by it"
            )
            text += (
                f": {halted[0]}"
                if serves
                else f", once you promote the steered version: {halted[0]}"
            )
            self._tell(text)
            return Alert("stopped", text)
        if newest and newest.awaits_approval:
            self._tell(describe_status(versions.status(newest)))
            return Alert(
                "shift", f"The data has shifted, and version {newest.number} waits for approval."
            )
        if result.labels_are_at_fault:
            return Alert(
                "labels", "The labels cannot be trusted, so the loop cannot learn from them."
            )
        is_mended = refitted or (
            steered and serves and result.broken and self._turn.is_mended_by(steered)
        )
        if (result.broken or self._action is Action.ALERT) and not is_mended:
            return Alert("shift", "The data has shifted, and no new champion has mended it.")
        return None

    def _record(
        self, result: Check, champion: Version, alert: Alert | None, steered: bool
    ) -> RunRecord:
        return {
            **result.as_data(),
            "time": as_date(self._turn.production.now),
            "summary": self._lines,
            "checked": self._champion.number,
            "champion": champion.number,
            "action": str(self._action),
            "alert": alert is not None,
            "why": alert.text if alert else "",
            "steered": steered,
        }

    def _tell(self, *lines: str) -> None:
        if lines:
            self._lines += lines
            say(*lines)
