"""The base models of a registered model: their names, their champions, and which is the default.

All of that follows from the versions, the promotion history and the alias `champion`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ...core.errors import InputError
from ...core.inputs.model_versions import not_live
from ...engine.loop.records import ChampionChange
from .versions import Version

RETIRE = "retire"
"""The action in the promotion history that ends a base model's service, until its next entry."""


class BaseModelState(NamedTuple):
    """A base model that has a champion."""

    name: str
    """What callers, files and commands call it: its `declared` name, or else its short hash."""
    declared: str
    """Its `model.version`. That may be blank, or have passed to a later base model."""
    champion: Version
    is_retired: bool = False

    @property
    def key(self) -> str:
        """The hash by which versions and the store know it."""
        return self.champion.model


def short_hash(key: str) -> str:
    """The name of a base model that has none of its own."""
    return key[:8]


@dataclass(frozen=True)
class BaseModels:
    """One reading of the registry."""

    versions: Mapping[int, Version]
    by_key: Mapping[str, BaseModelState] = field(default_factory=dict)
    """The default first, and then the others from the newest. Without a default there are none."""

    @classmethod
    def of(
        cls,
        versions: Mapping[int, Version],
        history: Iterable[ChampionChange],
        default: int | None,
        declared: Callable[[str], str],
    ) -> Self:
        """A model's champion is its last version to be promoted, and not rolled back or deleted.

        Earlier releases served one model at a time. The last two of theirs stay live, since labels
        come late, unless they were rolled back. The rest are retired.
        """
        if default is None or default not in versions:
            return cls(versions)
        entries = [(entry, versions[entry["to"]]) for entry in history if entry["to"] in versions]
        earlier = [version.model for entry, version in entries if "default" not in entry]
        outdated = list(dict.fromkeys(reversed(earlier)))[2:]
        last = dict[str, tuple[Version, bool]]()
        for entry, version in entries:
            if not version.rolled_back or version.model not in last:
                is_outdated = "default" not in entry and version.model in outdated
                is_retired = entry["action"] == RETIRE or version.rolled_back or is_outdated
                last[version.model] = version, is_retired
        last[first := versions[default].model] = versions[default], False
        found = dict[str, BaseModelState]()
        for key in dict.fromkeys([first, *reversed(last)]):
            name = declared(key)
            is_free = name and all(name != other.name for other in found.values())
            found[key] = BaseModelState(name if is_free else short_hash(key), name, *last[key])
        return cls(versions, found)

    @property
    def default(self) -> BaseModelState | None:
        """The one that answers callers who name none."""
        return next(iter(self.by_key.values()), None)

    @property
    def live(self) -> list[BaseModelState]:
        """Those that are served and monitored."""
        return [model for model in self.by_key.values() if not model.is_retired]

    def versions_of(self, key: str) -> list[Version]:
        """One base model's versions, the oldest first."""
        return [version for version in self.versions.values() if version.model == key]

    def name_of(self, version: Version) -> str:
        """The name of a version's base model, whether or not that has a champion."""
        if model := self.by_key.get(version.model):
            return model.name
        return version.model_version or short_hash(version.model)

    def named(self, name: str | None, even_retired: bool = False) -> BaseModelState:
        """The base model with this name, or with none the default."""
        for model in self.by_key.values() if even_retired else self.live:
            if name in (None, model.name):
                return model
        if name is None:
            raise InputError("No version is the champion yet. Run `dvc repro`.")
        is_retired = any(model.name == name for model in self.by_key.values())
        raise not_live(name, [model.name for model in self.live], is_retired)
