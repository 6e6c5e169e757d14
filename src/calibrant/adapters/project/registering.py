"""Registering a fitted bundle, and promoting it within its base model if it passes the gate."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np

from ...core.numerics import Array
from ...core.persistence import digest
from ...engine.config.params import Params
from ...engine.fit.splitting import PARTS
from ...engine.gate.candidates import Regression
from ...engine.gate.gate import Champion, judge, why_incomparable
from ...engine.loop.records import VersionStatus
from ...model.bundle.bundle import Bundle, load_bundle
from ..dvc import is_experiment
from ..files.rows import stream_rows
from ..registry.base_models import BaseModelState
from ..registry.registry import Registry
from ..registry.versions import Gate, Version
from ..reports.status import for_the_record
from .pages import refresh_monitor_page
from .publishing import Fit, guarantees_hash, publish_fit
from .reports import fit_report
from .sharing import locked_registry


def register_and_judge(
    fit: Fit, params: Params, on_status: Callable[[VersionStatus], None] | None = None
) -> VersionStatus:
    """All that `register` does in the registry. `on_status` is called while that is locked."""
    with locked_registry(params) as registry:
        version = publish_fit(registry, fit, params)
        if not is_experiment():
            version = _judge(registry, version, fit, params)
        status = registry.status(version)
        report = fit_report(fit.evaluation, fit.figures, params, for_the_record(status), fit.window)
        registry.attach_page(version, "report.html", report)
        if on_status:
            on_status(status)
    if not is_experiment():
        refresh_monitor_page(params)
    return status


def _judge(registry: Registry, version: Version, fit: Fit, params: Params) -> Version:
    """Put a version to the gate, unless it is a champion or a person has set it aside.

    A new base model has no champion of its own, so the default's is the one to compare with.
    """
    models, bundle = registry.base_models(), load_bundle(fit.bundle)
    own, serving = models.by_key.get(version.model), None
    is_set_aside = version.rolled_back or version.gate is Gate.WITHDRAWN
    if is_set_aside or (own and own.champion.number == version.number):
        return version
    if rival := own or models.default:
        champion = rival.champion
        serving = Champion(registry.bundle(champion), registry.learned(champion), rival is own)
    is_comparable = why_incomparable(bundle, serving) is None
    if own and version.number < own.champion.number and (is_comparable or registry.is_shared):
        # Its old test rows say nothing against a champion fitted on newer ones. Nor do its other
        # settings ask for it back, if they may only be those of a checkout that is behind.
        return version

    registry.challenge(version)
    *learned, test = (partial(stream_rows, fit.parts / f"{name}.parquet") for name in PARTS)
    verdict = judge(bundle, serving, test, params, lambda: chain(*(read() for read in learned)))
    if own and serving:
        window = digest(fit.window) if fit.window else None
        challenge = _Challenge(registry, version, window, own, serving, models.versions_of(own.key))
        verdict = verdict.despite(challenge.objections(is_comparable))
    if serving:
        verdict = verdict.despite(_left_by_an_experiment(registry, version, bundle, serving.bundle))
    gate = Gate(verdict.outcome(manual_approval=params.registry.approval == "manual"))
    version = registry.update(version, reasons=verdict.reasons, warnings=verdict.warnings)
    version = registry.update(version, gate=gate)  # last, so that it never stands without them
    if gate is Gate.PASSED:
        registry.promote(version, " ".join(verdict.reasons))
    return version


@dataclass(frozen=True)
class _Challenge:
    """What a base model's history holds against a challenger, whatever its test rows show."""

    registry: Registry
    version: Version
    window: str | None
    """The hash of the production rows that it was fitted on."""
    model: BaseModelState
    serving: Champion
    versions: list[Version]
    """The base model's."""

    def objections(self, is_comparable: bool) -> Iterator[Regression]:
        """Each is a reason to wait for a person."""
        if self.model.is_retired:
            yield Regression(f"Its base model, {self.model.name}, has been retired.")
        if is_comparable:
            yield from self._undoes_a_rollback()
        if self.window != self.model.champion.window:  # the loop's refit has the newest rows
            yield from self._undoes_what_was_learned()

    def _undoes_a_rollback(self) -> Iterator[Regression]:
        """By the rows of a fit that was rolled back, or by a window that a rollback set aside."""
        undone = [other for other in self.versions if other.rolled_back]
        if fit := self._with_the_same_rows(undone):
            yield Regression(
                f"Most of its rows are those of version {fit.number}, which was rolled back."
            )
        elif undone and self.window:
            written = [
                one.window_at or np.inf for one in self.versions if one.window == self.window
            ]
            if written and max(written) < max(one.rolled_back_at or 0 for one in undone):
                yield Regression("Its rows came before the last rollback, which set them aside.")

    def _undoes_what_was_learned(self) -> Iterator[Regression]:
        """By online updates, or by a refit on newer rows than the challenger's."""
        champion = self.model.champion
        if self.serving.bundle.steering:
            yield Regression(
                "It was fitted and tested without the labels that have since updated the champion "
                "online, so it would start from before any drift."
            )
        elif not self._are_most_of_its_rows(self.serving.learned):
            earlier = [one for one in self.versions if one.served and one.number < champion.number]
            if fit := self._with_the_same_rows(earlier):
                yield Regression(
                    f"Most of its rows are those of version {fit.number}. The champion, version "
                    f"{champion.number}, was fitted on later ones, so this would undo that refit."
                )

    def _with_the_same_rows(self, versions: list[Version]) -> Version | None:
        fits = (one for one in reversed(versions) if not one.updated_from)
        return next((f for f in fits if self._are_most_of_its_rows(self.registry.learned(f))), None)

    def _are_most_of_its_rows(self, learned: Array) -> bool:
        return bool(np.isin(self._learned, learned).mean() > 0.5)

    @cached_property
    def _learned(self) -> Array:
        return self.registry.learned(self.version)


def _left_by_an_experiment(
    registry: Registry, version: Version, bundle: Bundle, champion: Bundle
) -> Iterator[Regression]:
    """`dvc exp run` leaves its settings in `params.yaml`, where a later run finds them."""
    tried = {other.experiment for other in registry.versions()} - {guarantees_hash(champion)}
    if version.experiment or guarantees_hash(bundle) in tried:
        yield Regression("It has the settings of an experiment, which may still be in params.yaml.")
