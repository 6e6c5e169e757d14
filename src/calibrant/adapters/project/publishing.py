"""The three kinds of version that a project publishes: a fit, an online update, a prior correction.

Each describes itself, and `Registry.publish` does the rest.
"""

import hashlib
import json
import shutil
import subprocess
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import InputError
from ...core.persistence import StoredFormat, read_json, write_json, write_text
from ...engine.config.params import Params
from ...engine.evaluate.summary import headline
from ...engine.fit.splitting import PARTS
from ...engine.gate.candidates import learned_hashes, requested_guarantees
from ...engine.loop.refit import CAVEAT
from ...engine.loop.step import Update
from ...engine.online import UpdateBatch, steer
from ...model.bundle.bundle import Bundle, load_bundle
from ...model.bundle.evaluation import EvaluationRecord
from ...model.bundle.online_state import ServedRows
from ..dvc import is_experiment
from ..files.params import PARAMS_FILE
from ..files.rows import read_rows, stream_rows, write_rows
from ..registry.registry import Registry
from ..registry.tracking import Run, log_methods
from ..registry.versions import Gate, Version, fit_behind
from ..reports.pages import derived_page
from ..system.packages import software
from .fingerprints import WINDOWS

UPDATE_BATCH_FORMAT = StoredFormat([lambda facts: facts | {"recalibrates": True}])
"""Version 2 may move the guard's baseline, and may do only that."""
_UPDATE_BATCH = "lesson"  # its folder in a run
_PROJECT, WINDOW = "project", "window.parquet"
_PROJECT_FILES = (PARAMS_FILE, "dvc.yaml", "dvc.lock", f"{WINDOWS}.dvc")


class Fit(NamedTuple):
    """A bundle that was fitted and tested, as the stages leave one."""

    bundle: Path
    parts: Path
    evaluation: EvaluationRecord
    figures: Path
    model: str
    """The hash of its base model."""
    window: Path | None = None
    """The production rows that it was fitted on, if any."""
    project: Path = Path()
    """The folder with the files that rebuild it."""


def publish_fit(registry: Registry, fit: Fit, params: Params) -> Version:
    """A fitted bundle, with its figures, its plots and the files that rebuild it."""
    bundle, parts, evaluation, figures, *_ = fit
    method = evaluation["bundle"]["method"]
    before, after = (evaluation[side]["ece"] for side in ("uncalibrated", "calibrated"))
    learned = (stream_rows(parts / f"{name}.parquet", features=False) for name in PARTS[:2])
    name = _name_of_model(registry, fit, params)
    fields: dict[str, Any] = {}
    if is_experiment():
        fields = {"gate": Gate.EXPERIMENT, "experiment": guarantees_hash(load_bundle(bundle))}

    def attach(run: Run, folder: Path) -> None:
        shutil.copytree(figures, folder / "plots")
        _copy_project_files(fit.project, folder / _PROJECT, params.recalibrate.webhook)
        if fit.window:
            shutil.copyfile(fit.window, folder / WINDOW)
        settings = params.model_dump(exclude={"compute", "monitor", "recalibrate"})
        run.log(settings | {"method": method}, headline(evaluation))
        if selection := evaluation["bundle"]["selection"]:
            log_methods(run, selection, params.fit.methods)

    return registry.publish(
        bundle,
        _draft(model=fit.model, model_version=name, method=method, **fields),
        kind="calibrate",
        title=f"ECE {before:.1%} to {after:.1%}, by {method}",
        learned=lambda: learned_hashes(chain(*learned)),
        attach=attach,
    )


def publish_update(
    registry: Registry, parent: Version, controller: Version, update: Update, params: Params
) -> Version:
    """An online update of `parent`, which started from the state of `controller`."""
    labels = f"{update.batch.new_labels:,}"
    warnings = update.efficiency_losses(params.registry.max_price_rise)
    reason = f"Updated online from version {parent.number} by {labels} new labels."
    if update.batch.is_harmless.any():
        reason += " They show that the drift is harmless, so the guard now lets such rows through."
    draft = _draft(
        model=parent.model,
        method=update.bundle.method + ", steered" * bool(update.bundle.steering),
        updated_from=parent.number,
        controller_from=controller.number,
        gate=Gate.WAITING if params.registry.approval == "manual" else Gate.PASSED,
        reasons=[reason, *warnings],
        warnings=warnings,
    )

    def attach(_: Run, folder: Path) -> None:
        write_update_batch(update.batch, folder / _UPDATE_BATCH)
        _write_report(folder, registry, update.bundle, draft, parent, "Online update")

    version = registry.publish(
        update.bundle,
        draft,
        kind="steer",
        title=f"updated online from v{parent.number} by {labels} labels",
        learned=partial(registry.learned, parent),
        attach=attach,
        shares_code=params.registry.share_code,
    )
    for other in registry.versions():
        is_earlier = other.model == version.model and other.number < version.number
        if is_earlier and other.awaits_approval and other.updated_from:
            registry.withdraw(other, f"Version {version.number} has learned from later labels.")
    return version


def publish_prior_correction(registry: Registry, champion: Version, corrected: Bundle) -> Version:
    """The champion under new class priors. It is never promoted without a person's approval."""
    draft = _draft(
        model=champion.model,
        method=f"version {champion.number} under a new class mix",
        corrects=champion.number,
        gate=Gate.WAITING,
        reasons=[CAVEAT],
    )
    return registry.publish(
        corrected,
        draft,
        kind="adapt to class mix",
        title=f"corrected v{champion.number} for label shift",
        learned=partial(registry.learned, champion),
        attach=lambda _, folder: _write_report(
            folder, registry, corrected, draft, champion, "Label-shift correction"
        ),
    )


def updated_again(registry: Registry, version: Version) -> Bundle:
    """An online update's bundle, recomputed from its stored batch."""
    parent, earlier = (
        registry.bundle(registry.get(n or 0))
        for n in (version.updated_from, version.controller_from)
    )
    with registry.artifact(version, _UPDATE_BATCH) as stored:
        return steer(parent, read_update_batch(stored), earlier.steering)


def write_update_batch(batch: UpdateBatch, folder: Path) -> None:
    """Store what an online update learned from. docs/formats.md describes the files."""
    write_rows(folder / "labelled.parquet", [batch.labelled])
    write_rows(folder / "recent.parquet", [batch.recent])
    arrays = {"ages": batch.ages, "is_new": batch.is_new, **vars(batch.record)}
    arrays["is_harmless"] = batch.is_harmless
    np.savez(folder / "arrays.npz", allow_pickle=False, **arrays)
    facts = {
        "format_version": UPDATE_BATCH_FORMAT.version,
        "counts": batch.counts,
        "lag": batch.lag,
        "recalibrates": batch.recalibrates,
    }
    write_json(folder / "lesson.json", facts)


def read_update_batch(folder: Path) -> UpdateBatch:
    """Read it back."""
    facts = read_json(path := folder / "lesson.json")
    facts = UPDATE_BATCH_FORMAT.upgraded(facts, facts["format_version"], path)
    with np.load(folder / "arrays.npz", allow_pickle=False) as stored:
        arrays = dict(stored)
    return UpdateBatch(
        labelled=read_rows(folder / "labelled.parquet"),
        recent=read_rows(folder / "recent.parquet"),
        ages=arrays.pop("ages"),
        is_new=(is_new := arrays.pop("is_new")),
        is_harmless=arrays.pop("is_harmless", np.zeros_like(is_new)),
        record=ServedRows(**arrays),
        counts=facts["counts"],
        lag=facts["lag"],
        recalibrates=facts["recalibrates"],
    )


def guarantees_hash(bundle: Bundle) -> str:
    """What a version's `experiment` holds."""
    requested = sorted(requested_guarantees(bundle).items())
    return hashlib.sha256(repr(requested).encode()).hexdigest()[:16]


def published_settings(registry: Registry, fit: Version) -> str | None:
    """The text of the `params.yaml` that a fit was published with, if it had one."""
    if not registry.has_artifact(fit, name := f"{_PROJECT}/{PARAMS_FILE}"):
        return None
    with registry.artifact(fit, name) as path:
        return path.read_text(encoding="utf-8")


def _write_report(
    folder: Path, registry: Registry, bundle: Bundle, draft: Version, parent: Version, kind: str
) -> None:
    fit = fit_behind(parent, {one.number: one for one in registry.versions()})
    title = f"{kind} of {registry.name}, from version {parent.number}"
    page = derived_page(title, bundle, draft.reasons, parent.number, fit.number)
    write_text(folder / "report.html", page)


def _name_of_model(registry: Registry, fit: Fit, params: Params) -> str:
    """`model.version`, or else the name that the data gave. One base model has just one."""
    name = load_bundle(fit.bundle).model_version or params.model.version
    known = registry.declared_name(fit.model, registry.versions()) or params.model.version
    if name and known and name != known:
        raise InputError(
            f"The bundle was fitted on the scores of {name!r}, but the settings are those of the "
            f"base model {known!r}. Set model.version to {name!r}."
        )
    return name


def _draft(**fields: Any) -> Version:
    return Version(git_commit=_git_commit(), software=json.dumps(software()), **fields)


def _git_commit() -> str:
    """The project's commit, marked if tracked files have changed since; or nothing."""
    if not shutil.which("git"):
        return ""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _copy_project_files(project: Path, destination: Path, webhook: str | None) -> None:
    """A webhook's URL is a secret."""
    for name in (name for name in _PROJECT_FILES if (project / name).exists()):
        text = (project / name).read_text(encoding="utf-8")
        write_text(
            destination / name,
            text.replace(webhook, "https://removed.invalid") if webhook else text,
        )
