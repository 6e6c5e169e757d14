"""Registering the stages' bundle, and promoting it if it passes the gate."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from ...core.persistence import digest
from ...engine.config.params import Params
from ...engine.fit.splitting import PARTS
from ...engine.gate.candidates import Regression
from ...engine.gate.gate import Champion, judge, why_incomparable
from ...engine.loop.records import VersionStatus
from ...model.bundle.bundle import Bundle, load_bundle
from ...model.bundle.evaluation import EvaluationRecord
from ..dvc import is_experiment
from ..files.rows import stream_rows
from ..registry.registry import Registry, open_registry
from ..registry.versions import Gate, Version
from .fingerprints import current_window
from .publishing import guarantees_hash, publish_fit
from .reports import render_report
from .status import refresh_monitor_page


def register_and_judge(
    bundle: Path,
    parts: Path,
    evaluation: EvaluationRecord,
    figures: Path,
    params: Params,
    on_status: Callable[[VersionStatus], None],
) -> VersionStatus:
    """All that `register` does in the registry. `on_status` is called while that is locked."""
    with open_registry(params) as registry:
        version = publish_fit(registry, bundle, parts, evaluation, figures, params)
        if not is_experiment():
            version = _judge(registry, version, load_bundle(bundle), parts, params)
        status = registry.status(version)
        report = render_report(evaluation, figures, params, status)
        registry.attach_page(version, "report.html", report)
        on_status(status)
    if not is_experiment():
        refresh_monitor_page(params)
    return status


def _judge(
    registry: Registry, version: Version, bundle: Bundle, parts: Path, params: Params
) -> Version:
    """Put a version to the gate, unless it is the champion or a person has set it aside."""
    champion, serving = registry.champion(), None
    is_set_aside = version.rolled_back or version.gate is Gate.WITHDRAWN
    if is_set_aside or (champion and champion.number == version.number):
        return version
    if champion:
        same_model = champion.model == version.model
        serving = Champion(registry.bundle(champion), registry.learned(champion), same_model)
    is_comparable = why_incomparable(bundle, serving) is None
    if champion and is_comparable and version.number < champion.number:
        return version  # its old test rows say nothing against a champion fitted on newer ones

    registry.challenge(version)
    *learned, test = (partial(stream_rows, parts / f"{name}.parquet") for name in PARTS)
    verdict = judge(bundle, serving, test, params, lambda: chain(*(read() for read in learned)))
    if champion and serving:
        verdict = verdict.despite(
            [
                *(_undoes_a_rollback(registry, version, params) if is_comparable else ()),
                *_undoes_online_updates(champion, serving, params),
                *_left_by_an_experiment(registry, version, bundle, serving.bundle),
            ]
        )
    gate = Gate(verdict.outcome(manual_approval=params.registry.approval == "manual"))
    version = registry.update(version, reasons=verdict.reasons, warnings=verdict.warnings)
    version = registry.update(version, gate=gate)  # last, so that it never stands without them
    if gate is Gate.PASSED:
        registry.promote(version, " ".join(verdict.reasons))
    return version


def _undoes_a_rollback(
    registry: Registry, version: Version, params: Params
) -> Iterator[Regression]:
    """By the rows of a fit that was rolled back, or by a window that a rollback has set aside."""
    known = registry.versions()
    undone = [other for other in known if other.rolled_back]
    for fit in reversed([other for other in undone if not other.updated_from]):
        if np.isin(registry.learned(version), registry.learned(fit)).mean() > 0.5:
            yield Regression(
                f"Most of its rows are those of version {fit.number}, which was rolled back."
            )
            return
    if undone and (window := current_window(params)):
        contents = digest(window)
        written = [one.window_at or np.inf for one in known if one.window == contents]
        if written and max(written) < max(one.rolled_back_at or 0 for one in undone):
            yield Regression("Its rows came before the last rollback, which set them aside.")


def _undoes_online_updates(
    champion: Version, serving: Champion, params: Params
) -> Iterator[Regression]:
    """Only the loop's own refit is tested on rows as new as those that updated the champion."""
    window = current_window(params)
    is_refit = window is not None and champion.window == digest(window)
    if serving.same_model and serving.bundle.steering and not is_refit:
        yield Regression(
            "It was fitted and tested without the labels that have since updated the champion "
            "online, so it would start from before any drift."
        )


def _left_by_an_experiment(
    registry: Registry, version: Version, bundle: Bundle, champion: Bundle
) -> Iterator[Regression]:
    """`dvc exp run` leaves its settings in `params.yaml`, where a later run finds them."""
    tried = {other.experiment for other in registry.versions()} - {guarantees_hash(champion)}
    if version.experiment or guarantees_hash(bundle) in tried:
        yield Regression("It has the settings of an experiment, which may still be in params.yaml.")
