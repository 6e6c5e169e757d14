"""One base model's part of a scheduled run: its check, its refit, and what is then published."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ...core.durations import as_date
from ...core.errors import ConfigError, InputError, RegistryError, listed
from ...core.numerics import Array
from ...core.rows import Rows
from ...engine.config.data import DataSettings
from ...engine.config.params import Params
from ...engine.gate.candidates import change_between
from ...engine.loop.periods import Lineage, Resemblances, Snapshot
from ...engine.loop.records import RunRecord
from ...engine.loop.refit import CAVEAT, prior_distance
from ...engine.loop.screening import screen
from ...engine.loop.step import Action, Alert, Decision, Update, decide
from ...engine.monitor.automation import Automation, automated_at_fit
from ...engine.monitor.check import Check, count_scopes
from ...engine.monitor.comparison import Answers, answers_to
from ...model.bundle.bundle import Bundle
from ...model.bundle.contract import Contract
from ..dvc import track
from ..files.params import production_settings
from ..files.rows import write_rows
from ..registry.base_models import BaseModels, BaseModelState
from ..registry.registry import Listing, Registry, open_registry
from ..registry.versions import Version, fit_behind
from ..reports.bundles import describe_online_results
from ..reports.status import describe_status
from ..store.store import Store
from ..system.console import say
from ..webhook import Webhook
from .fingerprints import WINDOWS, window_file
from .intake import Recipient
from .publishing import publish_prior_correction, publish_update, published_settings
from .refitting import guarantees_in, note_window, refit, settings_from
from .sharing import locked_registry

_MOST_RETESTED = 3  # of the versions that wait for approval


class ModelWatch:
    """One run's view of a base model. `lines` are what it has found.

    Args:
        model: The base model.
        models: All of them, as the run began.
        registry: Where its bundles are fetched from, which needs no lock.
        store: The store.
        params: The checkout's settings.
        is_checked_out: Whether those are this base model's.
    """

    def __init__(
        self,
        model: BaseModelState,
        models: BaseModels,
        registry: Registry,
        store: Store,
        params: Params,
        is_checked_out: bool,
    ) -> None:
        self.model, self.is_checked_out, self.lines = model, is_checked_out, list[str]()
        self._champion, self._store, self._params = model.champion, store, params
        self._versions = {one.number: one for one in models.versions_of(model.key)}
        self._lineage = _lineage(registry, model.champion, self._versions)
        self._is_one_of_several, self._is_shared = len(models.live) > 1, registry.is_shared
        self._warnings, self._mixups, self._is_checked = list[str](), list[str](), False
        self._resembles: Resemblances = {}

    @property
    def bundle(self) -> Bundle:
        """The champion's."""
        return self._lineage.fetch(self._champion.number)

    def as_recipient(self) -> Recipient:
        """What the intake needs of it."""
        model = self.model

        def load() -> tuple[Contract, DataSettings]:
            try:
                others = {"other_classes": self._params.data.other_classes}
                settings = production_settings(self._settings).model_copy(update=others)
                return self.bundle.contract, settings
            except (ConfigError, InputError) as error:  # for which no file must be rejected
                raise RegistryError(f"The champion of {model.name} is unusable: {error}") from None

        return Recipient(
            model.key, model.name, load, self._versions, bool(model.declared), not model.is_retired
        )

    def has_unnamed_rows(self) -> bool:
        """Whether anything is new in rows that did not name their base model."""
        return bool(self._store.snapshot(self.model.key).unnamed())

    def check(self, others: Sequence["ModelWatch"]) -> Action:
        """Set aside any rows that seem to be the others' scores, and decide on the rest."""
        if others:
            self._screen({other.model.key: other for other in others})
        self.decision, self._is_checked = self._decide(snapshot := self._snapshot()), True
        if old := [PurePosixPath(batch.source).name for batch in snapshot.backfills()]:
            self.tell(
                f"Rows in {listed(old, 3)} are older than others, so later labels come first."
            )
        if (check := self.decision.findings.check) is not None:
            self.tell(*check.describe())
        elif snapshot.new_labels:
            self.tell("The new labels match only rows from before a rollback.")
        return self.decision.action

    @cached_property
    def decision(self) -> Decision:
        """`check` sets it. A flow of the user's own may ask for a window without one."""
        return self._decide(self._snapshot())

    @cached_property
    def uses_stages(self) -> bool:
        """Whether this checkout's stages may refit it.

        Where a registry is shared, other guarantees than the champion's may only be out of date,
        and a fresh checkout may lack the data, which the stages need even to refit on a window.
        """
        if not (self.is_checked_out and self._is_shared):
            return self.is_checked_out
        published = settings_from(self._published, self._params)
        has_data = Path(self._params.data.path).exists()
        return has_data and guarantees_in(published) == guarantees_in(self._params)

    def write_window(self) -> None:
        """Put the recent labelled rows where `extract` finds them, and under DVC."""
        write_rows(path := window_file(self._params), [self._window])
        for other in set(WINDOWS.glob("*.parquet")) - {path}:
            other.unlink()
        track(WINDOWS)
        note_window(path, self._champion, self._params)
        self.tell(f"Refitting on the latest {len(self._window):,} labelled rows.")

    def refit_from_store(self) -> None:
        """Refit with the champion's own settings. If that fails, the others are still checked."""
        rows = f"the latest {len(self._window):,} labelled rows"
        self.tell(f"Refitting on {rows}, with the champion's settings in place of this checkout's.")
        try:
            status = refit(self._window, self._champion, self._published, self._params)
        except (ConfigError, InputError) as error:
            self.tell(f"The refit failed: {error}")
        else:
            if status["state"] == "refused":
                self.tell(describe_status(status))

    def offer_for_new_mix(self) -> None:
        """If only the class priors have moved, register a challenger that is corrected for that."""
        if not (check := self._check) or not check.alarms:
            return
        corrected = self.decision.findings.prior_correction()
        if corrected and (offer := self._offer(corrected)).awaits_approval:
            self.tell(
                f"Only the class priors have moved (label shift), so version {offer.number} is on "
                f"offer. {CAVEAT} To use it: calibrant promote {offer.number}"
            )
        elif not check.labels_are_at_fault and not check.is_partly_blind:
            needed = f"{self._params.recalibrate.min_labels:,} labels"
            self.tell(f"A refit needs {needed}, with new ones that show degradation.")

    def conclude(self, intake: Sequence[str], listing: Listing) -> RunRecord | None:
        """Publish any update, post any alert, and record the check, if anything was new."""
        if (check := self._check or (Check(0, 0, 0, (), ()) if self._mixups else None)) is None:
            return None
        checked = self._champion
        with locked_registry(self._params, listing) as registry:
            champion, refitted, alert = self._carry_out(registry)
            successor = registry.bundle(champion) if champion.number != checked.number else None
        if self._mixups:
            alert = Alert("unnamed rows", " ".join([*self._mixups, *(alert[1:] if alert else ())]))
        lines = [*intake, *self.lines]
        if alert or self._warnings:
            posted = lines if alert else dict.fromkeys([*self._warnings, *lines])
            Webhook.of(self._params).post(alert.event if alert else "price", posted)
        findings = self.decision.findings
        last: Mapping[str, Any] = next(iter(self._store.checks(1, self.model.key)), {})
        automation = findings.automation(self.bundle)
        record: RunRecord = {
            **check.as_data(),
            "time": as_date(now := findings.production.now),
            "at": now,
            "summary": lines,
            "checked": checked.number,
            "champion": champion.number,
            "action": str(self.decision.action),
            "alert": alert is not None,
            "why": alert.text if alert else "",
            "steered": not refitted and champion.number != checked.number,
            "model_version": self.model.name,
            "cause": alert.event if alert else None,
            "refit": refitted,
            "new_labels": findings.labels.fresh,
            "labels_needed": findings.labels_needed,
            "scopes": count_scopes(check.promises),
            "labelled_at": now if findings.labels.fresh else last.get("labelled_at", now),
            "automation": automation,
            "automation_after": findings.automation(successor) if successor else None,
            "usual_automated": self._usual_automated(last, automation),
        }
        self._store.add_check(checked.model, record, now, self._resembles)
        return record

    def answers_to(self, ids: Array) -> Answers | None:
        """How it answered those of these ids that it scored. Call it before `conclude`."""
        snapshot = self._snapshot()
        numbers = set(np.unique(self._store.batches_of(self.model.key, ids)).tolist())
        snapshot = replace(snapshot, batches=[b for b in snapshot.batches if b.number in numbers])
        return answers_to(ids, self.bundle, snapshot.production(self._lineage))

    def tell(self, *lines: str) -> None:
        """Print some findings, and keep them for the check's record."""
        named = [f"[{self.model.name}] " * self._is_one_of_several + line for line in lines]
        if named:
            self.lines += named
            say(*named)

    @cached_property
    def _published(self) -> str | None:
        """The `params.yaml` of the champion's fit."""
        with open_registry(self._params, reading=True) as registry:
            return published_settings(registry, fit_behind(self._champion, self._versions))

    @cached_property
    def _settings(self) -> Params:
        return self._params if self.is_checked_out else settings_from(self._published, self._params)

    @property
    def _other_classes(self) -> list[str]:
        """The checkout's list holds for every base model, since they share their labels."""
        return [*self.bundle.schema.label_names, *self._params.data.other_classes]

    @cached_property
    def _window(self) -> Rows:
        return self.decision.findings.window.of_model(self.model.declared)

    @property
    def _check(self) -> Check | None:
        return self.decision.findings.check if self._is_checked else None

    def _usual_automated(self, last: Mapping[str, Any], now: Automation | None) -> float | None:
        """It outlasts the loop's own champions, or a refit would make any collapse the norm."""
        is_same = last.get("champion") == self._champion.number
        usual = last.get("usual_automated") if is_same else None
        usual = automated_at_fit(self.bundle) if usual is None else usual
        return now["automated"] if usual is None and now else usual

    def _screen(self, others: Mapping[str, "ModelWatch"]) -> None:
        name, bundles = self.model.name, {key: other.bundle for key, other in others.items()}
        snapshot = self._store.snapshot(self.model.key, self._other_classes)
        mixups, cleared = screen(snapshot, self.bundle, bundles, self._params)
        self._resembles = {batch.number: None for batch in cleared} | {
            batch.number: mixup.model for mixup in mixups for batch in mixup.batches
        }
        new = [mixup for mixup in mixups if not all(batch.resembles for batch in mixup.batches)]
        for key, other in others.items():
            if own := [mixup for mixup in new if mixup.model == key]:
                sizes = [sum(batch.rows for batch in mixup.batches) for mixup in own]
                share = np.average([mixup.share for mixup in own], weights=sizes)
                self._mixups.append(
                    f"{sum(sizes):,} rows that name no base model were taken for "
                    f"{name}'s, but about {share:.0%} of them look like the scores of "
                    f"{other.model.name}. Those callers get wrong answers, and nothing is learned "
                    "from these rows. Have every caller and file give its model_version."
                )
        self.tell(*self._mixups)
        if rows := sum(batch.rows for batch in cleared):
            self.tell(f"New labels show that {rows:,} rows that were set aside are {name}'s.")

    def _snapshot(self) -> Snapshot:
        """With this run's screening, which is stored only with its check and its alert."""
        return self._store.snapshot(self.model.key, self._other_classes).screened(self._resembles)

    def _decide(self, snapshot: Snapshot) -> Decision:
        production = snapshot.production(self._lineage)
        controller = self._lineage.fetch(self._controller.number).steering
        return decide(self.bundle, production, self._params, controller)

    @cached_property
    def _controller(self) -> Version:
        """The champion, or the updated version that it replaced, whose state it has yet to take."""
        before = self._versions.get(self._champion.replaced or 0)
        inherits = (
            before
            and before.updated_from
            and not (before.rolled_back or self.bundle.steering)
            and not change_between(self._lineage.fetch(before.number), self.bundle)
        )
        return before if before and inherits else self._champion

    def _offer(self, corrected: Bundle) -> Version:
        """An earlier offer stands if its priors are much the same."""
        with locked_registry(self._params) as registry:
            for offer in self._registered(registry)[-1:]:
                if offer.corrects == self._champion.number:
                    prior = registry.bundle(offer).class_prior
                    moved = prior_distance(prior, corrected.class_prior)
                    if moved < self._params.monitor.min_shift / 2:
                        return offer
            offer = publish_prior_correction(registry, self._champion, corrected)
            registry.challenge(offer)
            return offer

    def _registered(self, registry: Registry) -> list[Version]:
        """Its versions as they are now, without the online updates."""
        own = (one for one in registry.versions() if one.model == self.model.key)
        return [one for one in own if not one.updated_from]

    def _serving(self, registry: Registry) -> Version | None:
        model = registry.base_models().by_key.get(self.model.key)
        return model.champion if model and not model.is_retired else None

    def _carry_out(self, registry: Registry) -> tuple[Version, int | None, Alert | None]:
        """The champion afterwards, the number of any refit that became champion, and any alert."""
        decision, checked = self.decision, self._champion
        self._retest_waiting(registry)
        serving = self._serving(registry)
        parent, refitted, waiting = serving or checked, None, None
        if decision.action is Action.REFIT:
            if parent.number > checked.number:
                refitted = registry.bundle(parent)
                self._warnings += parent.warnings
                self.tell(*parent.warnings)
            waiting = next((v for v in self._registered(registry)[-1:] if v.awaits_approval), None)
        update, alert = decision.conclude(
            refitted,
            waiting.number if waiting else None,
            is_overruled=not refitted and (serving is None or serving.number != checked.number),
        )
        champion = parent
        if update and self._publish(registry, parent, update, is_of_refit=refitted is not None):
            champion = self._serving(registry) or parent
        if champion.number != checked.number:
            self.tell(f"Version {champion.number} is the new champion.")
        elif decision.action in (Action.REFIT, Action.ALERT):
            self.tell(f"The champion stays: version {champion.number}.")
        if alert and alert.event == "stopped":
            self.tell(alert.text)
        elif waiting:
            self.tell(describe_status(registry.status(waiting)))
        return champion, parent.number if refitted else None, alert

    def _retest_waiting(self, registry: Registry) -> None:
        """Withdraw the latest waiting versions that new labels show to break a promise."""
        waiting = [one for one in self._registered(registry) if one.awaits_approval]
        for version in waiting[-_MOST_RETESTED:]:
            if objection := self.decision.findings.objection_to(registry.bundle(version)):
                registry.withdraw(version, objection)
                self.tell(f"Version {version.number} is withdrawn. {objection}")

    def _publish(
        self, registry: Registry, parent: Version, update: Update, is_of_refit: bool
    ) -> bool:
        """Returns whether the update is promoted."""
        version = publish_update(registry, parent, self._controller, update, self._params)
        if version.awaits_approval or version.rolled_back:
            self.tell(describe_status(registry.status(version)))
            return False
        registry.promote(version, version.reasons[0], after=self._champion)
        self._warnings += version.warnings
        if self.decision.action is Action.REFIT and not is_of_refit:
            self.tell("The refit did not become champion, so the old fit is updated online.")
        self.tell(*version.reasons, *describe_online_results(update.bundle))
        return True


def _lineage(registry: Registry, champion: Version, versions: Mapping[int, Version]) -> Lineage:
    @cache
    def fetch(number: int) -> Bundle:
        """The champion stands in for a version that a person has deleted."""
        return registry.bundle(versions[number]) if number in versions else fetch(champion.number)

    same_fit, version = set[int](), champion
    while version.updated_from and (parent := versions.get(version.parent or 0)):
        same_fit.add((version := parent).number)
    undone = {one.number: one.rolled_back_at for one in versions.values() if one.rolled_back}
    last = max(filter(None, undone.values()), default=-math.inf)
    return Lineage(champion.number, fetch, same_fit, undone.keys(), last)
