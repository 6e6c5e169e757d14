"""One scheduled run: it takes in production's files, and carries out the loop's decision."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import PurePosixPath

from ...core.durations import as_date, seconds_in
from ...core.errors import ConfigError, listed
from ...core.persistence import digest
from ...engine.config.params import Params
from ...engine.gate.candidates import change_between
from ...engine.loop.periods import Lineage, Snapshot
from ...engine.loop.records import RunRecord
from ...engine.loop.refit import CAVEAT, prior_distance
from ...engine.loop.step import Action, Decision, Update, decide
from ...engine.monitor.check import Check
from ...model.bundle.bundle import Bundle, describe_online_results
from ..dvc import track
from ..files.rows import write_rows
from ..registry.registry import Registry, open_registry
from ..registry.versions import CHALLENGER, CHAMPION, Version
from ..reports.text import describe_check, describe_status
from ..store.local import open_store
from ..system.console import say
from ..webhook import Webhook, posted
from .fingerprints import WINDOWS, model_id, window_file
from .intake import Intake
from .publishing import publish_prior_correction, publish_update
from .status import MONITOR_PAGE, ProjectState, refresh_pages, showing_failure

_MOST_RETESTED = 3  # of the versions that wait for approval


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
        self._params, self._champion = params, champion
        self._lines, self._warnings = list[str](), list[str]()
        with showing_failure(params):
            self._store = open_store()
            with open_registry(params) as registry:
                self._versions = {one.number: one for one in registry.versions()}
                self._lineage = _lineage(registry, champion, self._versions)
                self._bundle = self._lineage.fetch(champion.number)
                self._controller = self._controller_version()
        self._is_checked = False

    def take_in(self) -> None:
        """Read the incoming folder's new files."""
        model = self._champion.model
        others = {number for number, one in self._versions.items() if one.model != model}
        intake = Intake.of(self._params, self._store, model, self._bundle, others)
        try:
            intake.run()
        finally:  # a file is set aside just once, so this is the only chance to say so
            self._tell(*intake.summary(), *intake.refused)
            if intake.refused:
                Webhook.of(self._params).post("rejected file", intake.refused)
        retention = self._params.monitor.retention
        if retention and (dropped := intake.drop_older_than(seconds_in(retention))):
            self._tell(f"Dropped {dropped:,} rows that came over {retention} ago.")

    def check(self) -> Action:
        """Compare recent rows with the champion's reference, and decide what to do."""
        snapshot = self._store.snapshot(self._champion.model)
        self._decision, self._is_checked = self._decide(snapshot), True
        if old := [PurePosixPath(batch.source).name for batch in snapshot.backfills()]:
            self._tell(
                f"Rows in {listed(old, 3)} are older than others, so later labels come first."
            )
        if (check := self._decision.findings.check) is not None:
            self._tell(*check.describe())
        elif snapshot.new_labels:
            self._tell("The new labels match no row, or only rows from before a rollback.")
        else:
            self._tell(f"There are no new rows in {self._params.monitor.incoming}.")
        return self._decision.action

    def write_window(self) -> None:
        """Put the recent labelled rows where `extract` finds them, and under DVC."""
        path, window = window_file(self._params), self._decision.findings.window
        write_rows(path, [window])
        for other in set(WINDOWS.glob("*.parquet")) - {path}:
            other.unlink()
        track(WINDOWS)
        with open_registry(self._params) as registry:
            registry.update(self._champion, window=digest(path), window_at=time.time())
        self._tell(f"Refitting on the latest {len(window):,} labelled rows.")

    def offer_for_new_mix(self) -> None:
        """If only the class priors have moved, register a challenger that is corrected for that."""
        if not (check := self._check) or not check.alarms:
            return
        corrected = self._decision.findings.prior_correction()
        if corrected and (offer := self._offer(corrected)).awaits_approval:
            self._tell(
                f"Only the class priors have moved (label shift), so version {offer.number} is on "
                f"offer. {CAVEAT} To use it: calibrant promote {offer.number}"
            )
        elif not check.labels_are_at_fault and not check.is_partly_blind:
            needed = f"{self._params.recalibrate.min_labels:,} labels"
            self._tell(f"A refit needs {needed}, with new ones that show degradation.")

    @contextmanager
    def alerting_on_failure(self) -> Iterator[None]:
        """Post any error as an alert. The rows stay unchecked, so the next run tries again."""
        with showing_failure(self._params, self._lines):
            yield

    def finish(self) -> str | None:
        """Steer, record the check, and post any alert. Returns the alert, while it stands."""
        record = self._check and self._conclude(self._check)
        self._store.set_run_state(finished=time.time(), failure=None)
        refresh_pages(state := ProjectState.read(self._params), create=True)
        self._post_if_idle(state)
        if record:
            with open_registry(self._params) as registry:
                page = MONITOR_PAGE.read_text(encoding="utf-8")
                registry.log_check(describe_check(record), record, page)
            return f"{record['why']} See {MONITOR_PAGE}." if record["alert"] else None
        for last in state.checks[-1:]:
            if last["alert"] and last["champion"] == self._champion.number:
                return f"The alert of {last['time']} still stands."
        return None

    @cached_property
    def _decision(self) -> Decision:
        """`check` sets it. A flow of the user's own may ask for a window without one."""
        return self._decide(self._store.snapshot(self._champion.model))

    @property
    def _check(self) -> Check | None:
        return self._decision.findings.check if self._is_checked else None

    def _decide(self, snapshot: Snapshot) -> Decision:
        controller = self._lineage.fetch(self._controller.number).steering
        return decide(self._bundle, snapshot.production(self._lineage), self._params, controller)

    def _controller_version(self) -> Version:
        """The champion, or the updated version that it replaced, whose state it has yet to take."""
        before = self._versions.get(self._champion.replaced or 0)
        inherits = (
            before
            and before.updated_from
            and not (before.rolled_back or self._bundle.steering)
            and before.model == self._champion.model
            and not change_between(self._lineage.fetch(before.number), self._bundle)
        )
        return before if before and inherits else self._champion

    def _offer(self, corrected: Bundle) -> Version:
        """An earlier offer stands if its priors are much the same."""
        with open_registry(self._params) as registry:
            offer = registry.aliased(CHALLENGER)
            if offer and offer.corrects == self._champion.number:
                moved = prior_distance(registry.bundle(offer).class_prior, corrected.class_prior)
                if moved < self._params.monitor.min_shift / 2:
                    return offer
            registry.challenge(
                offer := publish_prior_correction(registry, self._champion, corrected)
            )
            return offer

    def _conclude(self, check: Check) -> RunRecord:
        decision, checked = self._decision, self._champion
        with open_registry(self._params) as registry:
            self._retest_waiting(registry)
            serving = registry.aliased(CHAMPION)
            parent, refit, waiting = serving or checked, None, None
            if decision.action is Action.REFIT:
                if parent.number > checked.number:
                    refit = registry.bundle(parent)
                    self._warnings += parent.warnings
                    self._tell(*parent.warnings)
                challenger = registry.aliased(CHALLENGER)
                waiting = challenger if challenger and challenger.awaits_approval else None
            update, alert = decision.conclude(
                refit,
                waiting.number if waiting else None,
                is_overruled=not refit and (serving is None or serving.number != checked.number),
            )
            if update:
                self._publish(registry, parent, update, is_of_refit=refit is not None)

            champion = registry.aliased(CHAMPION) or checked
            if champion.number != checked.number:
                self._tell(f"Version {champion.number} is the new champion.")
            elif decision.action in (Action.REFIT, Action.ALERT):
                self._tell(f"The champion stays: version {champion.number}.")
            if alert and alert.event == "stopped":
                self._tell(alert.text)
            elif waiting:
                self._tell(describe_status(registry.status(waiting)))
        if alert or self._warnings:
            lines = self._lines if alert else dict.fromkeys([*self._warnings, *self._lines])
            Webhook.of(self._params).post(alert.event if alert else "price", lines)
        record: RunRecord = {
            **check.as_data(),
            "time": as_date(now := decision.findings.production.now),
            "summary": self._lines,
            "checked": checked.number,
            "champion": champion.number,
            "action": str(decision.action),
            "alert": alert is not None,
            "why": alert.text if alert else "",
            "steered": refit is None and champion.number != checked.number,
        }
        self._store.add_check(checked.model, record, now)
        return record

    def _retest_waiting(self, registry: Registry) -> None:
        """Withdraw the latest waiting versions that new labels show to break a promise."""
        waiting = [
            one
            for one in registry.versions()
            if one.awaits_approval and not one.updated_from and one.model == self._champion.model
        ]
        for version in waiting[-_MOST_RETESTED:]:
            if objection := self._decision.findings.objection_to(registry.bundle(version)):
                registry.withdraw(version, objection)
                self._tell(f"Version {version.number} is withdrawn. {objection}")

    def _publish(
        self, registry: Registry, parent: Version, update: Update, is_of_refit: bool
    ) -> None:
        version = publish_update(registry, parent, self._controller, update, self._params)
        if version.awaits_approval or version.rolled_back:
            self._tell(describe_status(registry.status(version)))
            return
        registry.promote(version, version.reasons[0], after=self._champion)
        self._warnings += version.warnings
        if self._decision.action is Action.REFIT and not is_of_refit:
            self._tell("The refit did not become champion, so the old fit is updated online.")
        self._tell(*version.reasons, *describe_online_results(update.bundle))

    def _post_if_idle(self, state: ProjectState) -> None:
        """Once for each spell without rows."""
        last_post = max((one.at for one in state.events if one.kind == "idle"), default=0)
        for notice in state.situation()["notices"]:
            if notice["kind"] == "idle" and last_post < (state.last_check or 0):
                Webhook.of(self._params).post("idle", [notice["text"]])

    def _tell(self, *lines: str) -> None:
        if lines:
            self._lines += lines
            say(*lines)


def _champion(params: Params) -> Version | None:
    with showing_failure(params), open_registry(params) as registry:
        champion = registry.champion()
    return champion if champion and champion.model == model_id(params) else None


def _lineage(registry: Registry, champion: Version, versions: Mapping[int, Version]) -> Lineage:
    @cache
    def fetch(number: int) -> Bundle:
        """The champion stands in for a version that a person has deleted."""
        return registry.bundle(versions[number]) if number in versions else fetch(champion.number)

    same_fit, version = set[int](), champion
    while (parent := versions.get(version.updated_from or 0)) is not None:
        same_fit.add((version := parent).number)
    undone = {one.number: one.rolled_back_at for one in versions.values() if one.rolled_back}
    last = max(filter(None, undone.values()), default=-math.inf)
    return Lineage(champion.number, fetch, same_fit, undone.keys(), last)
