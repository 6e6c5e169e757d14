"""Logging a bundle to MLflow, registering it, and promoting it if it passes the gate."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlflow
import numpy as np

from ..config.params import Params
from ..evaluation import headline
from ..files import write_text
from ..persistence import content_hash, load_bundle
from ..promotion import Verdict
from ..registry.packaging import fetch_bundle, save_model
from ..registry.store import Store, open_store
from ..registry.tracking import Run, log_methods, start_run
from ..registry.versions import CHAMPION, PASSED, REFUSED, WAITING, Version, Versions
from ..storage.parquet import stream_rows
from . import provenance
from .fingerprints import model_id
from .gating import Champion, judge
from .reports import render_report


def register(
    bundle: Path, parts: Path, evaluation: Mapping[str, Any], figures: Path, params: Params
) -> dict[str, Any]:
    """Register the bundle unless it is already, and gate it. Returns where it then stands.

    Every step can be repeated, so the next run finishes what a killed one began.
    """
    with open_store() as store, TemporaryDirectory() as scratch:
        versions, model = Versions(store, params.registry.name), model_id(params)
        identity = {"bundle": content_hash(bundle), "model": model}
        version = next((v for v in versions.all() if identity.items() <= v.tags.items()), None)
        if version is None:
            files = Path(scratch)
            shutil.copytree(figures, files / "plots")
            provenance.copy_project_files(files / "project")
            learned = provenance.learned_ids([parts / "fit.parquet", parts / "conformal.parquet"])
            np.save(files / provenance.LEARNED, learned)
            with start_run(store, params.registry.name, "calibrate", identity) as run:
                _log(run, evaluation, params)
                tags = identity | {"method": evaluation["bundle"]["method"]}
                version = add_version(run, versions, bundle, files, tags, params)
        versions.challenge(version)

        champion = versions.aliased(CHAMPION)
        if not version.rolled_back and (champion is None or champion.number != version.number):
            rival = _rival(store, champion, model) if champion else None
            test = parts / "test.parquet"
            verdict = judge(load_bundle(bundle), rival, lambda: stream_rows(test), params)
            version = _settle(versions, version, verdict, params)
        standing = versions.standing(version)
        write_text(
            Path(scratch, "report.html"), render_report(evaluation, figures, params, standing)
        )
        store.client.log_artifact(version.run_id, str(Path(scratch, "report.html")))
        return standing


def add_version(
    run: Run, versions: Versions, bundle: Path, files: Path, tags: dict[str, str], params: Params
) -> Version:
    """Upload a folder of files with the bundle's model, and register that model."""
    save_model(bundle, params.plugins, files / "model")
    run.attach(files)
    origin = {"git_commit": provenance.git_commit(), "software": json.dumps(provenance.software())}
    return versions.add(f"{run.artifacts}/model", run.id, tags | origin)


def fetch_learned(store: Store, version: Version, folder: Path) -> Path:
    """Download the hashes of the ids that a version learned from."""
    root = store.client.get_run(version.run_id).info.artifact_uri
    return Path(
        mlflow.artifacts.download_artifacts(f"{root}/{provenance.LEARNED}", dst_path=str(folder))
    )


def _log(run: Run, evaluation: Mapping[str, Any], params: Params) -> None:
    settings = params.model_dump(exclude={"compute", "monitor", "recalibrate"})
    run.log(settings | {"method": evaluation["bundle"]["method"]}, headline(evaluation))
    if selection := evaluation["bundle"]["selection"]:
        log_methods(run, selection, params.fit.methods)


def _rival(store: Store, champion: Version, model: str) -> Champion:
    with TemporaryDirectory() as scratch:
        learned = np.load(fetch_learned(store, champion, Path(scratch)), allow_pickle=False)
    return Champion(fetch_bundle(champion.source), learned, champion.tags.get("model") == model)


def _settle(versions: Versions, version: Version, verdict: Verdict, params: Params) -> Version:
    passed = PASSED if params.registry.approval == "auto" else WAITING
    outcome = passed if verdict.passed else REFUSED
    version = versions.tag(version, reasons=json.dumps(verdict.reasons), gate=outcome)
    if outcome == PASSED:
        versions.promote(version, " ".join(verdict.reasons))
    return version
