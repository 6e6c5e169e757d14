"""Finding a registered bundle by its `models:/` URI."""

import re
from typing import NamedTuple, Self

from ...core.errors import InputError, warn
from ...engine.config.params import Params
from ...model.bundle.bundle import Bundle
from .connection import open_mlflow, registry_exists
from .packaging import plugins_tag
from .registry import Registry
from .versions import CHAMPION, Version

_URI = re.compile(r"models:/(?P<name>\w[\w .-]*)(?:@(?P<alias>[\w-]+)|/(?P<number>\d+))")


class Address(NamedTuple):
    """A registered model's name, with an alias or a version's number."""

    name: str
    alias: str | None
    number: str | None

    @classmethod
    def of(cls, uri: str | None, params: Params) -> Self:
        """Parse a URI. The default is the project's champion."""
        parts = _URI.fullmatch(uri or f"models:/{params.registry.name}@{CHAMPION}")
        if parts is None:
            raise InputError(f"{uri} is neither models:/NAME@ALIAS nor models:/NAME/VERSION.")
        return cls(**parts.groupdict())

    def __str__(self) -> str:
        return f"models:/{self.name}" + (f"@{self.alias}" if self.alias else f"/{self.number}")

    def find(self, registry: Registry) -> Version | None:
        """The version that this address currently resolves to."""
        return registry.aliased(self.alias) if self.alias else registry.get(int(str(self.number)))


def registered_bundle(uri: str | None, params: Params) -> Bundle | None:
    """The bundle at a URI. With no URI, the project's champion, or None if there is none."""
    address = Address.of(uri, params)
    if registry_exists():
        with open_mlflow(reading=True) as connection:
            if version := address.find(registry := Registry(connection, address.name)):
                warn_of_other_plugins(version, plugins_tag(params.plugins))
                return registry.bundle(version)
    if uri:
        raise InputError(
            f"{uri} is not registered. Run this in its project, or set MLFLOW_TRACKING_URI."
        )
    return None


def warn_of_other_plugins(version: Version, here: str) -> None:
    """Warn if a version's plugins differ from the local ones, whose `plugins_tag` is `here`."""
    if version.plugins not in ("", here):
        warn(
            f"Version {version.number} was registered with other code in `plugins` than is here, "
            "so it may answer differently. Its MLflow model contains the registered code."
        )
