"""The one interface to a registered model: publishing versions, and choosing which ones serve."""

import html
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import mlflow
import numpy as np
from mlflow.exceptions import MlflowException

from ...core.errors import InputError
from ...core.numerics import Array
from ...engine.config.params import Params
from ...engine.loop.records import ChampionChange, Overview, RunRecord, VersionStatus
from ...model.bundle.bundle import Bundle, load_bundle
from ...model.bundle.saving import content_hash, save
from ..reports.bundles import describe_promises
from ..reports.status import describe_change, switch_command
from . import promotions, tracking
from .base_models import RETIRE, BaseModels, BaseModelState
from .connection import Mlflow, open_mlflow, registry_errors
from .packaging import fetch_bundle, plugins_tag, save_model
from .versions import CHALLENGER, CHAMPION, CREATED, Gate, Version

_ABOUT = (
    "Calibrant's bundles, which turn a model's scores into probabilities, sets and decisions. The "
    "alias `champion` names the version that serves the default base model."
)
_CHANGES = "The latest changes of champion (Calibrant rewrites all from here on):"
_LEARNED, _REVISION = "learned_ids.npy", "revision"
_STORE, _IS_SHARED = "store", "store_is_shared"
_PAGE, _MOST_LISTED = 1000, 20
_MOST_DESCRIBED, _LONGEST_LINE = 8, 300


@dataclass
class Listing:
    """A model's versions, which are slow to list, at one value of its `revision` tag."""

    versions: dict[int, Version] | None = None
    revision: str | None = None


@contextmanager
def open_registry(
    params: Params, reading: bool = False, listing: Listing | None = None
) -> Iterator["Registry"]:
    """A project's registered model. See `open_mlflow`. One run's openings may share a `listing`."""
    with open_mlflow(reading) as connection:
        settings = params.registry
        registry = Registry(connection, settings.name, params.plugins, settings.switch == "auto")
        if listing:
            registry.reuse(listing)
        yield registry


class Registry:
    """One registered model. Any call may be repeated, so a rerun finishes what a kill cut short.

    It reads the model once and then follows its own changes, so keep it only while it is locked.
    """

    def __init__(
        self, connection: Mlflow, name: str, plugins: Sequence[str] = (), switches: bool = True
    ) -> None:
        self.name, self._plugins, self._switches = name, plugins, switches
        self._mlflow, self._client = connection, connection.client
        self.is_shared = connection.is_shared
        self._listing = Listing()

    def reuse(self, listing: Listing) -> None:
        """Keep the versions there, starting from what it has if none has changed since."""
        revision = model.tags.get(_REVISION) if (model := self._model) else None
        if revision != listing.revision:
            listing.versions, listing.revision = None, revision
        self._listing = listing

    # Reading

    def versions(self) -> list[Version]:
        """Every version, the oldest first."""
        if self._listing.versions is None:
            search = partial(self._client.search_model_versions, f"name = '{self.name}'", _PAGE)
            found = (_version(item) for item in tracking.pages(search))
            self._listing.versions = {version.number: version for version in found}
        return sorted(self._listing.versions.values(), key=lambda version: version.number)

    def get(self, number: int) -> Version:
        """One version, by its number."""
        if version := self.find(number):
            return version
        known = ", ".join(str(version.number) for version in self.versions()[-_MOST_LISTED:])
        raise InputError(f"{self.name} has no version {number}. Its latest are: {known or 'none'}.")

    def find(self, number: int) -> Version | None:
        """The same, or None."""
        try:
            return _version(self._client.get_model_version(self.name, str(number)))
        except MlflowException as error:
            if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                return None
            raise

    def with_bundle(self, bundle: str) -> list[Version]:
        """The versions whose bundle has this hash."""
        query = f"name = '{self.name}' AND tags.bundle = '{bundle}'"
        found = self._client.search_model_versions(query) if bundle.isalnum() else ()
        return list(map(_version, found))

    def aliased(self, alias: str) -> Version | None:
        """The version that an alias names, if any."""
        try:
            return _version(self._client.get_model_version_by_alias(self.name, alias))
        except MlflowException as error:
            is_unset = error.error_code == "INVALID_PARAMETER_VALUE" and "not found" in str(error)
            if is_unset or error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def champion(self) -> Version | None:
        """The default base model's champion, once the promotion history agrees with the alias.

        It may not if someone moved the alias in MLflow itself, or if a kill cut a promotion short.
        """
        model = self._model
        if model is None or CHAMPION not in model.aliases:
            return None
        champion = self.get(model.aliases[CHAMPION])
        history = promotions.read(model)
        if (before := promotions.last_default(history)) != champion.number:
            models = self._base_models(history, before)
            if (old := models.by_key.get(champion.model)) and old.champion != champion:
                self._succeed(old.champion, champion, by_hand=True)
            noticed = "This is when it was noticed."
            history.append(promotions.entry(promotions.OUTSIDE, before, champion.number, noticed))
        key, entry = promotions.as_tag(len(history), history[-1])
        if model.tags.get(key) == entry and champion.last_change in ("", key):
            return champion
        return self._complete(champion, key, entry)

    def base_models(self, reading: bool = False) -> BaseModels:
        """Each base model's champion. Unless it is only `reading`, it calls `champion` first."""
        if not reading:
            self.champion()
        if (model := self._model) is None:
            return BaseModels({})
        return self._base_models(promotions.read(model), model.aliases.get(CHAMPION))

    def aliases(self) -> dict[str, int]:
        """Every alias, a user's own among them."""
        return dict(self._model.aliases) if self._model else {}

    def store(self) -> str | None:
        """The identity of the store that has this model's rows and labels, if one has any."""
        return model.tags.get(_STORE) if (model := self._model) else None

    def has_shared_store(self) -> bool:
        """Whether that store is one that every service and flow reaches by its URL."""
        return bool(self._model and self._model.tags.get(_IS_SHARED) == "True")

    def set_store(self, identity: str, is_shared: bool) -> None:
        """Record those two."""
        self._set_tag(_IS_SHARED, str(is_shared))
        self._set_tag(_STORE, identity)

    def check_runs(self) -> Iterator[Any]:
        """The runs of the monitor's checks, the newest first."""
        return tracking.check_runs(self._mlflow, self.name)

    def declared_name(self, key: str, versions: Iterable[Version]) -> str:
        """A base model's `model.version`. Before versions had it as a tag, their runs logged it."""
        own = [version for version in versions if version.model == key]
        if named := [version.model_version for version in own if version.model_version]:
            return named[0]
        if own and own[0].model_version is None:
            with suppress(MlflowException):  # its run may have been deleted
                return str(self._client.get_run(own[0].run_id).data.params.get("model.version", ""))
        return ""

    def history(self) -> list[ChampionChange]:
        """Every change of a champion or of the default, the oldest first."""
        return [] if (model := self._model) is None else promotions.read(model)

    def status(self, version: Version) -> VersionStatus:
        """Whether a version serves, waits or was refused, and why."""
        return self._status(version, self.base_models(reading=True))

    def overview(self, models: BaseModels | None = None) -> Overview:
        """The whole registered model."""
        models, history = models or self.base_models(), self.history()
        for entry in history if len(models.by_key) > 1 else ():
            if version := models.versions.get(entry["to"]):
                entry["model_version"] = models.name_of(version)
        return {
            "name": self.name,
            "champion": models.default.champion.number if models.default else None,
            "challenger": _number(self.aliased(CHALLENGER)),
            "versions": [
                {**self._status(one, models), "created": one.created, "method": one.method}
                for one in models.versions.values()
            ],
            "audit": history,
            "retired": [model.name for model in models.by_key.values() if model.is_retired],
        }

    def bundle(self, version: Version) -> Bundle:
        """A version's bundle. This needs no lock."""
        with registry_errors(uri := self._client.tracking_uri):
            return fetch_bundle(version.source, uri)

    def learned(self, version: Version) -> Array:
        """The sorted hashes of the rows that a version learned from."""
        with self.artifact(version, _LEARNED) as path:
            return np.load(path, allow_pickle=False)

    def has_artifact(self, version: Version, name: str) -> bool:
        """Whether a file was published with a version."""
        files = self._client.list_artifacts(version.run_id, name.rpartition("/")[0] or None)
        return any(file.path == name for file in files)

    @contextmanager
    def artifact(self, version: Version, name: str) -> Iterator[Path]:
        """A temporary copy of a file or folder that was published with a version."""
        root = self._client.get_run(version.run_id).info.artifact_uri
        with TemporaryDirectory() as scratch:
            yield Path(mlflow.artifacts.download_artifacts(f"{root}/{name}", dst_path=scratch))

    # Publishing

    def publish(
        self,
        bundle: Bundle | Path,
        draft: Version,
        *,
        kind: str,
        title: str,
        learned: Callable[[], Array],
        attach: Callable[[tracking.Run, Path], None] | None = None,
        shares_code: bool = False,
    ) -> Version:
        """Register a bundle as the next version, unless its base model has that bundle already.

        Args:
            bundle: The bundle, or the folder that it is saved in.
            draft: The version's fields, such as its `model` and `method`.
            kind: What made it, which its run is tagged with.
            title: The name of its run.
            learned: Gives the hashes of the rows that it learned from, which must never test it.
            attach: Logs anything else to the run, and writes any files into a folder.
            shares_code: Whether it may use an earlier version's copy of the code that predicts.
        """
        with TemporaryDirectory() as scratch:
            folder, files = Path(scratch, "bundle"), Path(scratch, "files")
            if isinstance(bundle, Bundle):
                save(bundle, folder)
            else:
                folder, bundle = bundle, load_bundle(bundle)
            identity = {"bundle": content_hash(folder), "model": draft.model}
            identity |= {"plugins": plugins_tag(self._plugins)} if self._plugins else {}
            for version in (versions := self.versions()):
                if all(getattr(version, key) == value for key, value in identity.items()):
                    return version

            promises = " ".join(describe_promises(bundle))[: promotions.LONGEST_TEXT]
            name = draft.model_version or self.declared_name(draft.model, versions)
            tags = draft.tags() | identity | {"model_version": name}
            own_code = (one for one in versions if one.served and not one.code_from)
            holders = {one.runtime: one.number for one in own_code if shares_code}
            uris = {package: f"models:/{self.name}/{n}" for package, n in holders.items()}
            tags["runtime"] = package = save_model(folder, self._plugins, files / "model", uris)
            tags |= {"code_from": str(holders[package])} if package in holders else {}
            np.save(files / _LEARNED, learned())
            with tracking.start_run(self._mlflow, self.name, title, tags | {"kind": kind}) as run:
                if attach:
                    attach(run, files)
                run.attach(files)
                if self._model is None:
                    self._client.create_registered_model(self.name, description=_ABOUT)
                    del self._model
                created = self._client.create_model_version(
                    self.name, f"{run.artifacts}/model", run.id, tags | {"promises": promises}
                )
                run.rename(f"v{created.version}: {title}")
                return self.update(_version(created))

    def attach_page(self, version: Version, name: str, page: str) -> None:
        """Add a page to a version's run, or replace it."""
        self._client.log_text(version.run_id, page, name)

    def log_check(self, title: str, check: RunRecord, page: str) -> None:
        """Show one of the monitor's checks in MLflow. The store has the record that counts."""
        tracking.log_check(self._mlflow, self.name, title, check, page)

    def update(self, version: Version, **fields: Any) -> Version:
        """Set some of a version's fields, and its description, unless a person wrote that."""
        before = version.tags()
        for key, value in Version(**fields).tags().items():
            if before.get(key) != value:
                self._client.set_model_version_tag(self.name, str(version.number), key, value)
        item = self._client.get_model_version(self.name, str(version.number))
        version, written = _version(item), item.description or "Method: "
        if written.startswith("Method: ") and written != version.description:
            self._client.update_model_version(self.name, str(version.number), version.description)
        if self._listing.versions is not None:
            self._listing.versions[version.number] = version
        self._revise()
        return version

    def delete(self, version: Version) -> None:
        """Delete a version with its run. That goes first, so that a kill leaves no orphan."""
        try:
            self.delete_run(self._client.get_run(version.run_id))
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # as after `mlflow gc`
                raise
        self._client.delete_model_version(self.name, str(version.number))
        self._listing.versions = None
        self._revise()

    def delete_run(self, run: Any) -> None:
        """Delete a run, with its files and its nested runs."""
        tracking.delete_run(self._mlflow, run)

    # Choosing what serves

    def challenge(self, version: Version) -> None:
        """Make a version the challenger."""
        self._set_alias(CHALLENGER, version)

    def withdraw(self, version: Version, reason: str) -> None:
        """End a version's wait for approval. `promote` can still make it champion."""
        self.update(version, gate=Gate.WITHDRAWN, reasons=[reason])

    def promote(
        self, version: Version, reason: str, by_hand: bool = False, after: Version | None = None
    ) -> None:
        """Make a version its base model's champion. Going back by hand is a rollback.

        Its own rollback returns to the present champion, or to the version that it comes `after`.
        """
        models = self.base_models()
        own, is_default = (
            models.by_key.get(version.model),
            self._is_default(version, by_hand, models),
        )
        if own and own.champion.number == version.number:
            if own is models.default or not (is_default or own.is_retired):
                hint = f" To make {own.name} the default: {switch_command(own.name)}"
                hint *= own is not models.default
                raise InputError(f"Version {version.number} is the champion already.{hint}")
        elif own:
            self._succeed(own.champion, version, by_hand, after)
        action = "promote" if by_hand else "steer" if version.updated_from else "gate"
        self._record(action, version, reason, models, is_default)

    def roll_back(self, reason: str, name: str | None = None) -> Version:
        """Bring back the version that a base model's champion replaced. It stays within that."""
        model = (models := self.base_models()).named(name)
        champion = earlier = model.champion
        seen, known = set(), models.versions
        while (number := earlier.replaced) and earlier.number not in seen:
            seen.add(earlier.number)
            if number not in known:
                served = (one for one in models.versions_of(model.key) if one.served)
                others = [one.number for one in served if one != champion and not one.rolled_back]
                raise InputError(
                    f"Version {number}, which served before, has been deleted from MLflow, so "
                    f"version {champion.number} stays. "
                    + (f"To go further back: calibrant promote {others[-1]}" if others else "")
                )
            if (earlier := known[number]).model != model.key:
                break
            if not earlier.rolled_back and earlier.number != champion.number:
                self._take_down(champion)
                self._record("rollback", earlier, reason, models, model is models.default)
                return earlier
        if names := [other.name for other in models.by_key.values() if other is not model]:
            raise InputError(
                f"The base model {model.name} has no earlier champion, and a rollback stays within "
                f"one base model. To change the default: {switch_command(names[0])}"
            )
        raise InputError(f"{self.name} has no earlier champion. Use: calibrant promote VERSION")

    def switch(self, name: str, reason: str) -> BaseModelState:
        """Make a base model the default, even a retired one. Its champion is as it was."""
        model = (models := self.base_models()).named(name, even_retired=True)
        if model is not models.default:
            self._record("switch", model.champion, reason, models, is_default=True)
        return model

    def retire(self, name: str, reason: str) -> BaseModelState:
        """End a base model's service. Its versions and its rows stay."""
        model = (models := self.base_models()).named(name, even_retired=True)
        if model is models.default:
            raise InputError(
                f"{name} is the default, which callers that name no base model need. First make "
                "another the default, with `calibrant switch`."
            )
        if not model.is_retired:
            self._record(RETIRE, model.champion, reason, models, is_default=False)
        return model

    def _is_default(self, version: Version, by_hand: bool, models: BaseModels) -> bool:
        """Whether promoting a version makes it the default's champion.

        A base model takes over when it gets its first champion, or when a person goes back to it,
        if `registry.switch` allows that or no caller could name it apart from the default.
        """
        if (default := models.default) is None or default.key == version.model:
            return True
        is_chosen = version.model not in models.by_key or (by_hand and not version.awaits_approval)
        name = self.declared_name(version.model, models.versions.values())
        return is_chosen and (self._switches or name == default.declared)

    def _succeed(
        self, old: Version, new: Version, by_hand: bool, after: Version | None = None
    ) -> None:
        if by_hand and new.number < old.number and not new.awaits_approval:
            self._take_down(old)
        else:
            self.update(new, replaced=(after or old).number)

    def _take_down(self, version: Version) -> None:
        self.update(version, rolled_back=True, rolled_back_at=time.time())
        for other in self.versions():
            if other.awaits_approval and other.model == version.model:
                self.withdraw(
                    other, f"It was made before version {version.number} was rolled back."
                )

    def _record(
        self, action: str, version: Version, reason: str, models: BaseModels, is_default: bool
    ) -> None:
        """Add to the history, which says what serves. The alias moves only after it is written."""
        place, old = len(self.history()) + 1, models.by_key.get(version.model)
        old = models.default if is_default else old
        before = old.champion.number if old else None
        entry = promotions.entry(action, before, version.number, reason, is_default)
        if is_default:
            pending = promotions.as_tag(place, entry, pending=True)
            self._set_tag(*pending)
            self._set_alias(CHAMPION, version)
        self._complete(version, *promotions.as_tag(place, entry))

    def _complete(self, champion: Version, key: str, entry: str) -> Version:
        champion = self.update(champion, served=True, rolled_back=False)
        self._set_tag(key, entry)
        self._describe_history()
        if default := self.aliased(CHAMPION):
            default = self.update(default, last_change=key)
        return default if default and default.number == champion.number else champion

    def _describe_history(self) -> None:
        """The tags hold it as JSON, so the description has it in words, after any other text."""
        about = self._model.description.partition(_CHANGES)[0].strip() if self._model else ""
        history = self.history()
        told = [one for one in history[:-1] if one["action"] != "steer"] + history[-1:]
        lines = (f"- {one['time']}: {describe_change(one)}" for one in reversed(told))
        lines = (" ".join(line.split())[:_LONGEST_LINE] for line in islice(lines, _MOST_DESCRIBED))
        changes = html.escape("\n".join(lines), quote=False)
        self._client.update_registered_model(self.name, f"{about}\n\n{_CHANGES}\n\n{changes}")

    def _base_models(self, history: list[ChampionChange], default: int | None) -> BaseModels:
        versions = {version.number: version for version in self.versions()}
        declared = partial(self.declared_name, versions=versions.values())
        return BaseModels.of(versions, history, default, declared)

    def _status(self, version: Version, models: BaseModels) -> VersionStatus:
        serving = models.by_key.get(version.model) or models.default
        serving = models.default if serving and serving.champion.rolled_back else serving
        champion = serving.champion.number if serving else None
        is_retired = serving and serving.is_retired and champion == version.number
        status = VersionStatus(
            name=self.name,
            version=version.number,
            state="retired" if is_retired else version.state(champion),
            reasons=list(version.reasons),
            champion=champion,
            model_version=models.name_of(version),
        )
        if models.default and len(models.by_key) > 1:
            status["default"] = models.default.name
        return status

    def _revise(self) -> None:
        self._listing.revision = uuid.uuid4().hex
        self._set_tag(_REVISION, self._listing.revision)

    def _set_tag(self, key: str, value: str) -> None:
        self._client.set_registered_model_tag(self.name, key, value)
        if self._model:
            self._model.tags[key] = value

    def _set_alias(self, alias: str, version: Version) -> None:
        self._client.set_registered_model_alias(self.name, alias, str(version.number))
        if self._model:
            self._model.aliases[alias] = version.number

    @cached_property
    def _model(self) -> "_Model | None":
        """The aliases and the history in one reading, since another process may be writing."""
        try:
            found = self._client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        aliases = {alias: int(n) for alias, n in found.aliases.items()}
        return _Model(dict(found.tags), aliases, found.description or "")


class _Model(NamedTuple):
    tags: dict[str, str]
    aliases: dict[str, int]
    description: str


def _version(item: Any) -> Version:
    created = item.tags.get(CREATED) or promotions.timestamp(item.creation_timestamp / 1000)
    place = {"run_id": item.run_id or "", "source": item.source}
    return Version.of_tags(item.tags, number=item.version, created=created, **place)


def _number(version: Version | None) -> int | None:
    return version.number if version else None
