"""Finding a registered bundle by its `models:/` URI."""

import re
from typing import NamedTuple, Self

from ...core.errors import InputError, warn
from ...engine.config.params import Params
from ...model.bundle.bundle import Bundle
from .base_models import BaseModels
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

    @property
    def is_champion(self) -> bool:
        """Whether it stands for every live base model's champion, the default's first."""
        return self.alias == CHAMPION

    def find(self, registry: Registry) -> Version | None:
        """The version that this address currently resolves to."""
        return registry.aliased(self.alias) if self.alias else registry.get(int(str(self.number)))


def registered_bundle(uri: str | None, params: Params, name: str | None = None) -> Bundle | None:
    """The bundle at a URI, for the base model with this name, if one is given.

    With no URI it is the project's champion, or None if there is none.
    """
    address = Address.of(uri, params)
    if registry_exists():
        with open_mlflow(reading=True) as connection:
            if version := address.find(registry := Registry(connection, address.name)):
                models = registry.base_models(reading=True)
                if address.is_champion:
                    version = _champion_for(name, models, is_implicit=uri is None)
                warn_of_other_plugins(version, plugins_tag(params.plugins))
                own = registry.declared_name(version.model, models.versions.values())
                own = name if name == models.name_of(version) else own
                (bundle := registry.bundle(version).of_model(own)).contract.check_model(name)
                return bundle
    if uri:
        raise InputError(
            f"{uri} is not registered. Run this in its project, or set MLFLOW_TRACKING_URI."
        )
    return None


def _champion_for(name: str | None, models: BaseModels, is_implicit: bool) -> Version:
    """A project whose one base model has no name cannot tell whether another name is that one's."""
    default, *others = models.live
    if name is None and others and is_implicit:
        warn(
            f"No base model is named, so the scores are taken for the default's, {default.name}. "
            "Name theirs with --model-version, or in a model_version column."
        )
    return (models.named(name) if default.declared or others else default).champion


def warn_of_other_plugins(version: Version, here: str) -> None:
    """Warn if a version's plugins differ from the local ones, whose `plugins_tag` is `here`."""
    if version.plugins not in ("", here):
        warn(
            f"Version {version.number} was registered with other code in `plugins` than is here, "
            "so it may answer differently. Its MLflow model contains the registered code."
        )
