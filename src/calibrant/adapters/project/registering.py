"""Logging a bundle to MLflow, registering it, and promoting it if it passes the gate."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import numpy as np

from ...core.numerics import Array
from ...core.persistence import digest, write_text
from ...engine.config.params import Params
from ...engine.evaluate.summary import headline
from ...engine.fit.splitting import PARTS
from ...engine.gate.candidates import Regression, learned_hashes, requested_guarantees
from ...engine.gate.gate import Champion, judge, why_no_rival
from ...engine.loop.records import VersionStatus
from ...model.bundle.bundle import Bundle, describe_promises, load_bundle
from ...model.bundle.evaluation import EvaluationRecord
from ...model.bundle.saving import content_hash
from ..files.rows import stream_rows
from ..registry.connection import Mlflow, open_mlflow
from ..registry.packaging import fetch_bundle, plugins_tag, save_model
from ..registry.tracking import Run, log_methods, start_run
from ..registry.versions import EXPERIMENT, PASSED, REFUSED, WAITING, WITHDRAWN, Version, Versions
from ..system.packages import software
from . import provenance
from .fingerprints import current_window, model_id
from .reports import render_report
from .status import refresh_monitor_page

LEARNED = "learned_ids.npy"


def register_in_store(
    bundle: Path,
    parts: Path,
    evaluation: EvaluationRecord,
    figures: Path,
    params: Params,
    hear: Callable[[VersionStatus], None],
) -> VersionStatus:
    """All that `register` does in the store. `hear` gets the status while that is still locked."""
    with open_mlflow() as store, TemporaryDirectory() as scratch:
        versions = Versions(store, params.registry.name)
        identity = {"bundle": content_hash(bundle), "model": model_id(params)}
        if params.plugins:
            identity["plugins"] = plugins_tag(params.plugins)
        version = next((v for v in versions.all() if identity.items() <= v.tags.items()), None)
        if version is None:
            files = Path(scratch)
            shutil.copytree(figures, files / "plots")
            provenance.copy_project_files(files / "project", params.recalibrate.webhook)
            learned = (stream_rows(parts / f"{name}.parquet", features=False) for name in PARTS[:2])
            np.save(files / LEARNED, learned_hashes(chain(*learned)))
            with start_run(
                store, versions.name, _found(evaluation), identity | {"kind": "calibrate"}
            ) as run:
                _log(run, evaluation, params)
                tags = identity | {"method": evaluation["bundle"]["method"]}
                if provenance.is_experiment():
                    tags |= {"gate": EXPERIMENT, EXPERIMENT: _terms(load_bundle(bundle))}
                version = add_version(run, versions, bundle, files, tags, params)
        if not provenance.is_experiment():
            version = _contest(store, versions, version, load_bundle(bundle), parts, params)
        status = versions.status(version)
        write_text(Path(scratch, "report.html"), render_report(evaluation, figures, params, status))
        store.client.log_artifact(version.run_id, str(Path(scratch, "report.html")))
        hear(status)
    if not provenance.is_experiment():
        refresh_monitor_page(params)
    return status


def add_version(
    run: Run, versions: Versions, bundle: Path, files: Path, tags: dict[str, str], params: Params
) -> Version:
    """Upload a folder of files with the bundle's model, and register that model."""
    save_model(bundle, params.plugins, files / "model")
    run.attach(files)
    origin = {"git_commit": provenance.git_commit(), "software": json.dumps(software())}
    promises = {"promises": " ".join(describe_promises(load_bundle(bundle)))[:2000]}
    version = versions.add(f"{run.artifacts}/model", run.id, tags | origin | promises)
    run.rename(f"v{version.number}: {run.name}")
    return version


def fetch_learned(store: Mlflow, version: Version, folder: Path) -> Path:
    """Download the hashes of the rows that a version learned from."""
    root = store.client.get_run(version.run_id).info.artifact_uri
    return Path(mlflow.artifacts.download_artifacts(f"{root}/{LEARNED}", dst_path=str(folder)))


def _found(evaluation: EvaluationRecord) -> str:
    before, after = (evaluation[side]["ece"] for side in ("uncalibrated", "calibrated"))
    return f"ECE {before:.1%} to {after:.1%}, by {evaluation['bundle']['method']}"


def _log(run: Run, evaluation: EvaluationRecord, params: Params) -> None:
    settings = params.model_dump(exclude={"compute", "monitor", "recalibrate"})
    run.log(settings | {"method": evaluation["bundle"]["method"]}, headline(evaluation))
    if selection := evaluation["bundle"]["selection"]:
        log_methods(run, selection, params.fit.methods)


def _learned(store: Mlflow, version: Version) -> Array:
    with TemporaryDirectory() as scratch:
        return np.load(fetch_learned(store, version, Path(scratch)), allow_pickle=False)


def _contest(
    store: Mlflow, versions: Versions, version: Version, bundle: Bundle, parts: Path, params: Params
) -> Version:
    """Put a version to the gate, if it is still in the running."""
    champion, rival = versions.champion(), None
    is_out = version.rolled_back or version.tags.get("gate") == WITHDRAWN
    if is_out or (champion and champion.number == version.number):
        return version
    if champion:
        same_model = champion.tags.get("model") == version.tags["model"]
        rival = Champion(fetch_bundle(champion.source), _learned(store, champion), same_model)
    on_merit = why_no_rival(bundle, rival) is None
    if champion and on_merit and version.number < champion.number:
        return version  # its old test rows say nothing against a champion fitted on newer ones

    versions.challenge(version)
    *learned, test = (partial(stream_rows, parts / f"{name}.parquet") for name in PARTS)
    verdict = judge(bundle, rival, test, params, lambda: chain(*(read() for read in learned)))
    if champion and rival:
        verdict = verdict.despite(
            [
                *(_undoing_a_rollback(store, versions, version, params) if on_merit else ()),
                *_undoing_steering(champion, rival, params),
                *_left_by_an_experiment(versions, version, bundle, rival.bundle),
            ]
        )
    waits = verdict.waits or params.registry.approval == "manual"
    outcome = REFUSED if not verdict.passed else WAITING if waits else PASSED
    told = {"reasons": json.dumps(verdict.reasons), "warnings": json.dumps(verdict.warnings)}
    version = versions.tag(version, **told, gate=outcome)
    if outcome == PASSED:
        versions.promote(version, " ".join(verdict.reasons))
    return version


def _undoing_a_rollback(
    store: Mlflow, versions: Versions, version: Version, params: Params
) -> Iterator[Regression]:
    """By the rows of a fit that was rolled back, or by a window that a rollback has set aside."""
    known = versions.all()
    undone = [other for other in known if other.rolled_back]
    for fit in reversed([other for other in undone if "steers" not in other.tags]):
        if np.isin(_learned(store, version), _learned(store, fit)).mean() > 0.5:
            yield Regression(
                f"Most of its rows are those of version {fit.number}, which was rolled back."
            )
            return
    if undone and (window := current_window(params)):
        mark = digest(window)
        made = [
            float(v.tags.get("window_at", "inf")) for v in known if v.tags.get("window") == mark
        ]
        if made and max(made) < max(float(v.tags.get("rolled_back_at", 0)) for v in undone):
            yield Regression("Its rows came before the last rollback, which set them aside.")


def _undoing_steering(champion: Version, rival: Champion, params: Params) -> Iterator[Regression]:
    """Only the loop's own refit is tested on rows as new as those that steered the champion."""
    window = current_window(params)
    is_refit = window is not None and champion.tags.get("window") == digest(window)
    if rival.same_model and rival.bundle.steering and not is_refit:
        yield Regression(
            "It was fitted and tested without the labels that have since steered the champion, "
            "so it would start from before any drift."
        )


def _left_by_an_experiment(
    versions: Versions, version: Version, bundle: Bundle, champion: Bundle
) -> Iterator[Regression]:
    """`dvc exp run` leaves its settings in `params.yaml`, where a later run finds them."""
    tried = {other.tags.get(EXPERIMENT) for other in versions.all()} - {_terms(champion)}
    if EXPERIMENT in version.tags or _terms(bundle) in tried:
        yield Regression("It has the settings of an experiment, which may still be in params.yaml.")


def _terms(bundle: Bundle) -> str:
    return hashlib.sha256(repr(sorted(requested_guarantees(bundle).items())).encode()).hexdigest()[
        :16
    ]
