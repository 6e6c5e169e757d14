"""Polling the registry for the version to serve, with a local copy for when it is down."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from ..adapters.registry.connection import (
    connect_read_only,
    database_at,
    open_mlflow,
    registry_exists,
    tracking_uri,
)
from ..adapters.registry.lookup import Address, warn_of_other_plugins
from ..adapters.registry.packaging import plugins_tag
from ..adapters.registry.registry import Registry
from ..core.errors import CalibrantError, InputError, RegistryError, thread_warnings
from ..core.persistence import read_json, write_json
from ..engine.config.params import Params
from ..model.bundle.bundle import load_bundle
from .answering import ServedVersion
from .background import log

_HANG_TIMEOUT = 15  # seconds


class Follower:
    """Follows a `models:/` URI. `current` is swapped atomically, so a request sees one version."""

    def __init__(self, uri: str | None, params: Params, cache: Path | None) -> None:
        self.current: ServedVersion | None = None
        self._polling_since: float | None = None
        self._address, self._uri = Address.of(uri, params), tracking_uri()
        self._plugins = plugins_tag(params.plugins)
        self._cache = cache and cache / self._address.name / str(self._address.alias)

    def start(self) -> RegistryError | None:
        """Load the first bundle. If the registry is down, use the cache and return the error."""
        try:
            if (database := database_at(self._uri)) and database.exists():
                with open_mlflow(reading=True):  # repairs the paths of a project that has moved
                    pass
            self.refresh()
        except RegistryError as error:
            if not (self._cache and (self._cache / "version.json").exists()):
                if not registry_exists():
                    raise InputError(self._not_registered()) from None
                raise
            number = read_json(self._cache / "version.json")["version"]
            self.current = ServedVersion(load_bundle(self._cache / str(number)), number)
            return error
        return None

    def refresh(self) -> None:
        """Poll the registry, and load the version if it has changed."""
        self._polling_since = time.monotonic()
        try:
            self._refresh()
        finally:
            self._polling_since = None

    def raise_if_hanging(self) -> None:
        """Raise if `refresh` hangs in another thread, as MLflow's client does for minutes."""
        if (since := self._polling_since) and time.monotonic() - since > _HANG_TIMEOUT:
            raise RegistryError("The registry does not answer.")

    def _refresh(self) -> None:
        with connect_read_only(self._uri) as connection:
            registry = Registry(connection, self._address.name)
            if (version := self._address.find(registry)) is None:
                raise InputError(self._not_registered())
            previous = self.current
            if previous is None or previous.identity != version.source:
                with thread_warnings() as warnings:
                    warn_of_other_plugins(version, self._plugins)
                bundle, model = registry.bundle(version), version.model or None
                self.current = ServedVersion(
                    bundle, version.number, version.source, model, tuple(warnings)
                )
                log.info(f"Serving version {version.number} of {self._address.name}.")
                if previous and previous.base_model not in (None, model):
                    log.warning(f"Version {version.number} needs the scores of a new base model.")
                self._save_to_cache(self.current)

    def _save_to_cache(self, serving: ServedVersion) -> None:
        if self._cache and self._address.alias:
            with suppress(CalibrantError, OSError):  # the folder may be read-only
                serving.bundle.save(kept := self._cache / str(serving.version))
                write_json(self._cache / "version.json", {"version": serving.version})
                for older in set(self._cache.glob("[0-9]*")) - {kept}:
                    shutil.rmtree(older)

    def _not_registered(self) -> str:
        return (
            f"{self._address} is not registered. Run `dvc repro` in its project, or set "
            "MLFLOW_TRACKING_URI, or give the folder of a bundle as the model."
        )
