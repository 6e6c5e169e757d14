"""Polling the registry for the versions to serve, with a local copy for when it is down."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..adapters.registry.connection import Location, connect_read_only, open_mlflow, registry_exists
from ..adapters.registry.database_file import database_at
from ..adapters.registry.lookup import Address, warn_of_other_plugins
from ..adapters.registry.packaging import plugins_tag
from ..adapters.registry.registry import Registry
from ..adapters.registry.versions import Version
from ..core.errors import CalibrantError, InputError, RegistryError, thread_warnings
from ..core.persistence import read_json, write_json
from ..engine.config.params import Params
from ..model.bundle.bundle import load_bundle
from ..model.bundle.saving import content_hash
from .background import log
from .served import ServedModels, ServedVersion

_HANG_TIMEOUT = 15  # seconds


class Follower:
    """Follows a `models:/` URI. `current` is swapped atomically, so a request sees one state."""

    def __init__(self, uri: str, params: Params, cache: Path | None) -> None:
        self.current: ServedModels | None = None
        self.store: str | None = None
        """The identity of the store that the flow reads, if the registry has recorded one."""
        self.has_shared_store = False
        self._loaded_for: Version | None = None
        self._polling_since: float | None = None
        self._address, self._location = Address.of(uri, params), Location.here()
        self.name = self._address.name
        self._plugins = plugins_tag(params.plugins)
        self._cache = cache and cache / self._address.name / str(self._address.alias)

    def start(self) -> RegistryError | None:
        """Load the first bundle. If the registry is down, use the cache and return the error."""
        try:
            if (database := database_at(self._location.tracking)) and database.exists():
                with open_mlflow(reading=True):  # repairs the paths of a project that has moved
                    pass
            self.refresh()
        except RegistryError as error:
            if self.current:
                return error
            if not (self._cache and (self._cache / "version.json").exists()):
                if not registry_exists():
                    raise InputError(self._not_registered()) from None
                raise
            self.current = ServedModels(list(_from_cache(self._cache)))
            return error
        return None

    def refresh(self) -> None:
        """Poll the registry, and load any version that has changed."""
        self._polling_since = time.monotonic()
        try:
            self._refresh()
        finally:
            self._polling_since = None

    def invalidate(self) -> None:
        """Make the next poll read the registry in full, even if no version has changed."""
        self._loaded_for = None

    def raise_if_hanging(self) -> None:
        """Raise if `refresh` hangs in another thread, as MLflow's client does for minutes."""
        if (since := self._polling_since) and time.monotonic() - since > _HANG_TIMEOUT:
            raise RegistryError("The registry does not answer.")

    def _refresh(self) -> None:
        with connect_read_only(self._location) as connection:
            registry = Registry(connection, self._address.name)
            if (version := self._address.find(registry)) is None:
                raise InputError(self._not_registered())
            if version == self._loaded_for:  # its `last_change` moves with any model's champion
                return
            self.store, self.has_shared_store = registry.store(), registry.has_shared_store()
            models = registry.base_models(reading=True)
            wanted, retired = {models.name_of(version): version}, []
            if self._address.is_champion and models.default:
                wanted = {model.name: model.champion for model in models.live}
                retired = [model.name for model in models.by_key.values() if model.is_retired]
            served, failures = list[ServedVersion](), list[str]()
            for name, one in wanted.items():
                try:
                    served.append(self._served(registry, one, name))
                except (CalibrantError, OSError) as error:
                    if not served:  # without the default, nothing changes
                        raise
                    served += (old for old in self._loaded if old.model_version == name)
                    failures.append(f"Version {one.number}, for {name}, cannot be loaded: {error}")
            previous, self.current = self.current, ServedModels(served, retired)
            if previous and previous.default.model_version != (new := served[0].model_version):
                log.warning(f"Callers that name no base model must now send the scores of {new}.")
            if not previous or list(map(id, previous.versions)) != list(map(id, served)):
                self._save_to_cache(served)
            if failures:
                raise RegistryError(" ".join(failures))
            self._loaded_for = version

    @property
    def _loaded(self) -> Sequence[ServedVersion]:
        return self.current.versions if self.current else ()

    def _served(self, registry: Registry, version: Version, name: str) -> ServedVersion:
        for loaded in self._loaded:
            # A number is not enough, since a rebuilt registry reuses those.
            if (loaded.bundle_hash, loaded.version, loaded.model_version) == (
                version.bundle,
                version.number,
                name,
            ):
                return loaded
        with thread_warnings() as warnings:
            warn_of_other_plugins(version, self._plugins)
        bundle = registry.bundle(version)
        log.info(f"Serving version {version.number} of {self._address.name}, for {name}.")
        return ServedVersion(
            bundle, version.bundle, version.number, name, version.model, tuple(warnings)
        )

    def _save_to_cache(self, served: list[ServedVersion]) -> None:
        if self._cache and self._address.alias:
            with suppress(CalibrantError, OSError):  # the folder may be read-only
                kept = {self._cache / str(one.version): one.bundle for one in served}
                for folder, bundle in kept.items():
                    bundle.save(folder)
                models = [(one.model_version, one.version, one.bundle_hash) for one in served]
                state = {"version": served[0].version, "models": models}
                write_json(self._cache / "version.json", state)
                for older in set(self._cache.glob("[0-9]*")) - kept.keys():
                    shutil.rmtree(older)

    def _not_registered(self) -> str:
        return (
            f"{self._address} is not registered. Check that name and MLFLOW_TRACKING_URI, or run "
            "`dvc repro` in its project, or give the folder of a bundle as the model."
        )


def _from_cache(cache: Path) -> Iterator[ServedVersion]:
    """An earlier release kept one version, and not its hash."""
    kept = read_json(cache / "version.json")
    for name, number, *known in kept.get("models") or [(None, kept["version"])]:
        folder = cache / str(number)
        yield ServedVersion(
            load_bundle(folder), known[0] if known else content_hash(folder), number, name
        )
