"""Registering each step of steering as a version, and working one out again from what it stored."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import numpy as np

from ..bundle import Bundle
from ..bundle.saving import content_hash, save
from ..config.params import Params
from ..core.errors import InputError
from ..core.files import read_json, write_json
from ..core.formats import StoredFormat
from ..evaluation.outcomes import observe_in_parts
from ..io.stored_rows import read_rows, write_rows
from ..lifecycle.contestants import TestedBundle
from ..lifecycle.setbacks import price_rises
from ..lifecycle.steering import Lesson, steer
from ..registry.packaging import fetch_bundle
from ..registry.store import Store
from ..registry.tracking import start_run
from ..registry.versions import PASSED, WAITING, Version, Versions
from .registering import add_version, fetch_learned

LESSON_FORMAT = StoredFormat()

_LESSON = "lesson"


def register_step(
    store: Store,
    versions: Versions,
    champion: Version,
    earlier: Version,
    lesson: Lesson,
    params: Params,
) -> tuple[Version, Bundle]:
    """Steer the champion, and promote the result unless approval is manual.

    `earlier` is the champion, or the one that a refit has just replaced.
    """
    parent, is_manual = fetch_bundle(champion.source), params.registry.approval == "manual"
    bundle, new = (
        steer(parent, lesson, fetch_bundle(earlier.source).steering),
        lesson.labelled[lesson.is_new],
    )
    after, before = (TestedBundle(one, observe_in_parts(one, new)) for one in (bundle, parent))
    warnings = [rise.text for rise in price_rises(after, before, params.registry.max_price_rise)]
    reason = f"Steered from version {champion.number} by {lesson.is_new.sum():,} new labels."
    with TemporaryDirectory() as scratch:
        save(bundle, folder := Path(scratch, "bundle"))
        identity = {"bundle": content_hash(folder), "model": champion.tags["model"]}
        version = next((v for v in versions.all() if identity.items() <= v.tags.items()), None)
        if version is None:
            fetch_learned(store, champion, files := Path(scratch, "files"))
            _write_lesson(lesson, files / _LESSON)
            tags = identity | {
                "method": f"{bundle.method}, steered",
                "steers": str(champion.number),
                "accounts_of": str(earlier.number),
                "gate": WAITING if is_manual else PASSED,
                "reasons": json.dumps([reason, *warnings]),
                "warnings": json.dumps(warnings),
            }
            with start_run(store, versions.name, "steer", tags) as run:
                version = add_version(run, versions, folder, files, tags, params)
    for other in versions.all():
        if other.awaits_approval and "steers" in other.tags and other.number < version.number:
            versions.withdraw(other, f"Version {version.number} has learned from later labels.")
    if not is_manual and not version.rolled_back:
        versions.promote(version, reason, after=earlier)
    return version, bundle


def reproduces(store: Store, versions: Versions, version: Version) -> bool:
    """Whether a steered version's stored lesson gives it again, to the byte."""
    if "steers" not in version.tags:
        raise InputError(
            f"Version {version.number} was not steered. To rebuild it, check out its git_commit, "
            "copy in the files under `project/` in its MLflow run, and run `dvc repro`."
        )
    parent, earlier = (
        fetch_bundle(versions.get(int(version.tags[key])).source)
        for key in ("steers", "accounts_of")
    )
    root = store.client.get_run(version.run_id).info.artifact_uri
    with TemporaryDirectory() as scratch:
        stored = mlflow.artifacts.download_artifacts(f"{root}/{_LESSON}", dst_path=scratch)
        save(steer(parent, _read_lesson(Path(stored)), earlier.steering), Path(scratch, "bundle"))
        return content_hash(Path(scratch, "bundle")) == version.tags["bundle"]


def _write_lesson(lesson: Lesson, folder: Path) -> None:
    write_rows(folder / "labelled.parquet", [lesson.labelled])
    write_rows(folder / "recent.parquet", [lesson.recent])
    np.savez(
        folder / "arrays.npz",
        allow_pickle=False,
        ages=lesson.ages,
        is_new=lesson.is_new,
        **lesson.record,
    )
    facts = {"format_version": LESSON_FORMAT.version, "counts": lesson.counts, "lag": lesson.lag}
    write_json(folder / "lesson.json", facts)


def _read_lesson(folder: Path) -> Lesson:
    facts = read_json(path := folder / "lesson.json")
    facts = LESSON_FORMAT.upgraded(facts, facts["format_version"], path)
    with np.load(folder / "arrays.npz", allow_pickle=False) as stored:
        arrays = dict(stored)
    return Lesson(
        labelled=read_rows(folder / "labelled.parquet"),
        recent=read_rows(folder / "recent.parquet"),
        ages=arrays.pop("ages"),
        is_new=arrays.pop("is_new"),
        record=arrays,
        counts=facts["counts"],
        lag=facts["lag"],
    )
