"""A base model's own settings, and refitting with those from stored scores, outside the stages."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...core.errors import InputError
from ...core.persistence import digest, write_text
from ...core.rows import Rows
from ...engine.config.params import Params
from ...engine.evaluate.summary import evaluate
from ...engine.fit.bundling import fit_bundle, new_rules
from ...engine.fit.splitting import split_rows
from ...engine.loop.records import VersionStatus
from ...model.bundle.bundle import Bundle
from ...model.bundle.saving import content_hash, save
from ...model.promises import PROMISES
from ..files.params import PARAMS_FILE, params_in
from ..files.parts import read_sample, write_parts
from ..files.rows import stream_rows, write_rows
from ..registry.registry import Registry
from ..registry.versions import Version
from .publishing import WINDOW, Fit, published_settings, updated_again
from .registering import register_and_judge
from .reports import draw_figures
from .sharing import locked_registry

_OF_THE_RUN = ("compute", "registry", "monitor", "recalibrate")


def settings_from(published: str | None, here: Params) -> Params:
    """The settings in a published `params.yaml`, with this checkout's for running the loop."""
    if published is None:
        return here
    with TemporaryDirectory() as scratch:
        write_text(path := Path(scratch, PARAMS_FILE), published)
        params = params_in(path, plugins_in=Path())
    return params.model_copy(update={name: getattr(here, name) for name in _OF_THE_RUN})


def guarantees_in(params: Params) -> dict[str, Any]:
    """What some settings ask of a bundle, as against how it is to be fitted."""
    asked = params.select.model_dump() | params.data.model_dump(include={"group", "weight_kind"})
    asked |= params.decisions.model_dump(include={"audit_rate", "guard"})
    rules = new_rules(params)
    for kind in (kind for kind in PROMISES if kind.rule_name in rules):
        asked |= kind.terms(rules[kind.rule_name])
    return asked


def note_window(window: Path, champion: Version, params: Params) -> None:
    """Tell the gate that a fit on these rows is the loop's own replacement for a champion."""
    with locked_registry(params) as registry:
        registry.update(champion, window=digest(window), window_at=time.time())


def refit(rows: Rows, champion: Version, published: str | None, here: Params) -> VersionStatus:
    """Do what the stages from `split` to `register` do, for a champion's base model."""
    params = settings_from(published, here)
    with TemporaryDirectory() as name:
        scratch = Path(name)
        window, parts, folder = scratch / WINDOW, scratch / "parts", scratch / "bundle"
        write_rows(window, [rows])
        note_window(window, champion, params)
        save(bundle := _fitted(window, parts, params), folder)
        evaluation = evaluate(bundle, stream_rows(parts / "test.parquet"), params.evaluate.bins)
        draw_figures(evaluation, figures := scratch / "figures")
        if published:
            write_text(scratch / PARAMS_FILE, published)
        made = Fit(folder, parts, evaluation, figures, champion.model, window, scratch)
        return register_and_judge(made, params)


def reproduces(registry: Registry, version: Version, here: Params) -> bool:
    """Whether the files in a version's run give its bundle again, to the byte."""
    with TemporaryDirectory() as scratch:
        if version.updated_from:
            bundle = updated_again(registry, version)
        elif registry.has_artifact(version, WINDOW):
            params = settings_from(published_settings(registry, version), here)
            with registry.artifact(version, WINDOW) as window:
                bundle = _fitted(window, Path(scratch, "parts"), params)
        else:
            raise InputError(
                f"Version {version.number} is not an online update, and its run has no window. To "
                "rebuild it, check out its git_commit, copy in the files under `project/` in its "
                "MLflow run, and run `dvc repro`."
            )
        save(bundle, folder := Path(scratch, "bundle"))
        return content_hash(folder) == version.bundle


def _fitted(window: Path, parts: Path, params: Params) -> Bundle:
    write_parts(split_rows(lambda: stream_rows(window), params, "The window"), parts)
    fit, held = (read_sample(parts / f"{one}.parquet", params) for one in ("fit", "conformal"))
    return fit_bundle(fit, held, params)
