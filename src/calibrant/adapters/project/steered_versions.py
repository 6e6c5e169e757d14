"""Registering each step of steering as a version, and working one out again from what it stored."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import numpy as np

from ...core.errors import InputError
from ...core.persistence import StoredFormat, read_json, write_json
from ...engine.config.params import Params
from ...engine.evaluate.outcomes import observe_in_parts
from ...engine.gate.candidates import Candidate, change_between, efficiency_losses
from ...engine.loop.step import Update
from ...engine.online import UpdateBatch, steer
from ...model.bundle.bundle import Bundle
from ...model.bundle.online_state import ServedRows
from ...model.bundle.saving import content_hash, save
from ..files.rows import read_rows, write_rows
from ..registry.connection import Mlflow
from ..registry.packaging import fetch_bundle
from ..registry.tracking import start_run
from ..registry.versions import PASSED, WAITING, Version, Versions
from .registering import add_version, fetch_learned

LESSON_FORMAT = StoredFormat()

_LESSON = "lesson"


def same_fit(version: Version, known: Mapping[int, Version]) -> set[int]:
    """The versions that one was steered from, back to its fit."""
    numbers = set[int]()
    while (parent := known.get(int(version.tags.get("steers", 0)))) is not None:
        numbers.add((version := parent).number)
    return numbers


def holder_of_accounts(champion: Version, bundle: Bundle, known: Mapping[int, Version]) -> Version:
    """The champion, or the steered version that it replaced, if it has yet to take over."""
    before = known.get(int(champion.tags.get("replaced", 0)))
    if bundle.steering or not before or "steers" not in before.tags or before.rolled_back:
        return champion
    is_same_model = before.tags["model"] == champion.tags["model"]
    return (
        before
        if is_same_model and not change_between(fetch_bundle(before.source), bundle)
        else champion
    )


def register_step(
    store: Mlflow,
    versions: Versions,
    parent: Version,
    holder: Version,
    step: Update,
    params: Params,
) -> Version:
    """Register a step from `parent`, which took over the accounts of `holder`."""
    (bundle, lesson), is_manual = step, params.registry.approval == "manual"
    reason = f"Steered from version {parent.number} by {lesson.is_new.sum():,} new labels."
    with TemporaryDirectory() as scratch:
        save(bundle, folder := Path(scratch, "bundle"))
        identity = {"bundle": content_hash(folder), "model": parent.tags["model"]}
        version = next((v for v in versions.all() if identity.items() <= v.tags.items()), None)
        if version is None:
            fetch_learned(store, parent, files := Path(scratch, "files"))
            write_lesson(lesson, files / _LESSON)
            warnings = _price_jumps(
                fetch_bundle(parent.source), step, params.registry.max_price_rise
            )
            tags = identity | {
                "method": f"{bundle.method}, steered",
                "steers": str(parent.number),
                "accounts_of": str(holder.number),
                "gate": WAITING if is_manual else PASSED,
                "reasons": json.dumps([reason, *warnings]),
                "warnings": json.dumps(warnings),
            }
            name = f"steered from v{parent.number} by {lesson.is_new.sum():,} labels"
            with start_run(store, versions.name, name, tags | {"kind": "steer"}) as run:
                version = add_version(run, versions, folder, files, tags, params)
    for other in versions.all():
        if other.awaits_approval and "steers" in other.tags and other.number < version.number:
            versions.withdraw(other, f"Version {version.number} has learned from later labels.")
    return version


def reproduces(store: Mlflow, versions: Versions, version: Version) -> bool:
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
        save(steer(parent, read_lesson(Path(stored)), earlier.steering), Path(scratch, "bundle"))
        return content_hash(Path(scratch, "bundle")) == version.tags["bundle"]


def _price_jumps(parent: Bundle, step: Update, most: float) -> list[str]:
    """In this one step, or else on crossing the line after many small ones."""
    new = step.lesson.labelled[step.lesson.is_new]
    after, before, fitted = (
        Candidate(one, observe_in_parts(one, new))
        for one in (step.bundle, parent, parent.as_fitted())
    )
    if sudden := [rise.text for rise in efficiency_losses(after, before, most)]:
        return sudden
    slow = (
        []
        if any(efficiency_losses(before, fitted, most))
        else efficiency_losses(after, fitted, most)
    )
    return [f"Since the fit: {rise.text}" for rise in slow]


def write_lesson(lesson: UpdateBatch, folder: Path) -> None:
    """Store what a step learned from. docs/formats.md describes the files."""
    write_rows(folder / "labelled.parquet", [lesson.labelled])
    write_rows(folder / "recent.parquet", [lesson.recent])
    np.savez(
        folder / "arrays.npz",
        allow_pickle=False,
        ages=lesson.ages,
        is_new=lesson.is_new,
        **vars(lesson.record),
    )
    facts = {"format_version": LESSON_FORMAT.version, "counts": lesson.counts, "lag": lesson.lag}
    write_json(folder / "lesson.json", facts)


def read_lesson(folder: Path) -> UpdateBatch:
    """Read it back."""
    facts = read_json(path := folder / "lesson.json")
    facts = LESSON_FORMAT.upgraded(facts, facts["format_version"], path)
    with np.load(folder / "arrays.npz", allow_pickle=False) as stored:
        arrays = dict(stored)
    return UpdateBatch(
        labelled=read_rows(folder / "labelled.parquet"),
        recent=read_rows(folder / "recent.parquet"),
        ages=arrays.pop("ages"),
        is_new=arrays.pop("is_new"),
        record=ServedRows(**arrays),
        counts=facts["counts"],
        lag=facts["lag"],
    )
