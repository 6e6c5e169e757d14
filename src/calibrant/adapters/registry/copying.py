"""Copying a registered model into another MLflow, with its versions' numbers and its history."""

from tempfile import TemporaryDirectory
from typing import Any

from mlflow.entities import Metric, Param

from ...core.errors import RegistryError
from .connection import Mlflow
from .registry import Registry
from .versions import CHAMPION, CREATED

_GAP = "gap"  # the `bundle` tag of a version that only uses up a deleted one's number


def copy_registry(source: Mlflow, target: Mlflow, name: str) -> int:
    """Returns how many versions it copied. After a kill, a rerun copies the rest.

    The alias `champion` goes last, so nothing serves from the target until it is whole.
    """
    model = source.client.get_registered_model(name)
    ours, theirs = Registry(source, name), Registry(target, name)
    versions = {one.number: one for one in ours.versions()}
    there = {one.number: one.bundle for one in theirs.versions()}
    is_whole = CHAMPION in theirs.aliases()  # so it may have gone on since, and been pruned
    expected = {n: versions[n].bundle if n in versions else _GAP for n in there}
    differs = any(there[n] != expected[n] for n in there if n in versions or not is_whole)
    is_behind = max(there, default=0) < max(versions) or len(theirs.history()) < len(ours.history())
    if differs or (is_whole and is_behind):
        raise RegistryError(
            f"The shared MLflow has a model named {name}, with other versions or promotions. "
            "Delete or rename it there, or delete this project's own mlflow.db if that is out of "
            "date."
        )
    if is_whole:
        return 0
    if not target.client.search_registered_models(f"name = '{name}'"):
        target.client.create_registered_model(name, description=model.description)
    for number in range(max(there, default=0) + 1, max(versions, default=0) + 1):
        if number in versions:
            item = source.client.get_model_version(name, str(number))
            _copy_version(source, target, item, item.tags | {CREATED: versions[number].created})
        else:
            run = target.client.create_run(target.experiment(name)).info
            target.client.create_model_version(name, run.artifact_uri, run.run_id, {"bundle": _GAP})
            target.client.delete_run(run.run_id)
    for version in Registry(target, name).versions():
        if version.bundle == _GAP:
            target.client.delete_model_version(name, str(version.number))
    for key, value in model.tags.items():
        target.client.set_registered_model_tag(name, key, value)
    for alias in sorted(model.aliases, key=lambda alias: alias == CHAMPION):
        target.client.set_registered_model_alias(name, alias, str(model.aliases[alias]))
    return len(versions.keys() - there.keys())


def _copy_version(source: Mlflow, target: Mlflow, version: Any, tags: dict[str, str]) -> None:
    old, client = source.client.get_run(version.run_id), target.client
    new = client.create_run(
        target.experiment(version.name), old.info.start_time, old.data.tags
    ).info
    metrics = [Metric(*pair, old.info.start_time, 0) for pair in old.data.metrics.items()]
    client.log_batch(new.run_id, metrics, [Param(*pair) for pair in old.data.params.items()])
    with TemporaryDirectory() as files:
        client.log_artifacts(
            new.run_id, source.client.download_artifacts(old.info.run_id, "", files)
        )
    client.set_terminated(new.run_id, end_time=old.info.end_time)
    made = client.create_model_version(
        version.name,
        f"{new.artifact_uri}/model",
        new.run_id,
        tags,
        None,
        version.description,
    )
    if int(made.version) != int(version.version):
        raise RegistryError(
            f"Version {version.version} of {version.name} became version {made.version} in the "
            "shared MLflow, which has had such a model. Delete it there, and run this again."
        )
