"""Finding a registered bundle by its `models:/` URI."""

import re
from typing import NamedTuple, Self

from ...core.errors import InputError, warn
from ...engine.config.params import Params
from ...model.bundle.bundle import Bundle
from .connection import Mlflow, open_mlflow, registry_exists
from .packaging import fetch_bundle, plugins_tag
from .versions import CHAMPION, Version, Versions

_URI = re.compile(r"models:/(?P<name>\w[\w .-]*)(?:@(?P<alias>[\w-]+)|/(?P<number>\d+))")


class Address(NamedTuple):
    """A registered model's name, with an alias or a version's number."""

    name: str
    alias: str | None
    number: str | None

    @classmethod
    def of(cls, uri: str | None, params: Params) -> Self:
        """From a URI. With none, the project's champion."""
        parts = _URI.fullmatch(uri or f"models:/{params.registry.name}@{CHAMPION}")
        if parts is None:
            raise InputError(f"{uri} is neither models:/NAME@ALIAS nor models:/NAME/VERSION.")
        return cls(**parts.groupdict())

    def __str__(self) -> str:
        return f"models:/{self.name}" + (f"@{self.alias}" if self.alias else f"/{self.number}")

    def find(self, store: Mlflow) -> Version | None:
        """The version that it names now."""
        versions = Versions(store, self.name)
        return versions.aliased(self.alias) if self.alias else versions.get(int(str(self.number)))


def registered_bundle(uri: str | None, params: Params) -> Bundle | None:
    """The bundle at a URI. With no URI, the project's champion, or None if there is none."""
    address = Address.of(uri, params)
    if registry_exists():
        with open_mlflow(reading=True) as store:
            if version := address.find(store):
                doubt_plugins(version, plugins_tag(params.plugins))
                return fetch_bundle(version.source)
    if uri:
        raise InputError(
            f"{uri} is not registered. Run this in its project, or set MLFLOW_TRACKING_URI."
        )
    return None


def doubt_plugins(version: Version, here: str) -> None:
    """Warn if a version's plugins are not those with the tag `here`."""
    if version.tags.get("plugins", "") not in ("", here):
        warn(
            f"Version {version.number} was registered with other code in `plugins` than is here, "
            "so it may answer differently. Its MLflow model has its own."
        )
