"""What a service is serving at one moment."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

from ..core.inputs.model_versions import not_live
from ..core.rows import Rows
from ..model.bundle.bundle import Bundle
from ..model.bundle.contract import Contract
from ..model.promises.evidence import Calibrated


@dataclass(frozen=True)
class ServedVersion:
    """A bundle, with its version if it is registered."""

    bundle: Bundle
    bundle_hash: str
    version: int | None = None
    model_version: str | None = None
    """The name of its base model."""
    key: str = ""
    """The hash by which the store knows that model."""
    warnings: tuple[str, ...] = ()
    """Warnings to add to every answer."""

    @cached_property
    def contract(self) -> Contract:
        """The input that the bundle requires."""
        return self.bundle.contract

    def calibrate(self, rows: Rows) -> Calibrated:
        """Calibrate rows that have already been validated against the contract."""
        features = rows.features if self.contract.needs_features else None
        return self.bundle.calibrate(rows.logits, features, rows.segments, rows.extra)


@dataclass(frozen=True)
class ServedModels:
    """What answers for each live base model, at one moment."""

    versions: Sequence[ServedVersion]
    """The default's first."""
    retired: Collection[str] = ()

    @property
    def default(self) -> ServedVersion:
        """What answers a request that names no base model."""
        return self.versions[0]

    def named(self, name: str | None) -> ServedVersion:
        """What answers a request with this `model_version`. A bundle with no name only warns."""
        if name is None or self.default.model_version is None:
            self.default.contract.check_model(name)
            return self.default
        for served in self.versions:
            if served.model_version == name:
                return served
        raise not_live(
            name, (str(one.model_version) for one in self.versions), name in self.retired
        )


class Health(TypedDict):
    """A service's health. While it is `degraded` it still answers, and lists its `problems`."""

    status: str
    version: int | None
    model_version: str | None
    models: dict[str, int | None]
    classes: list[str]
    takes: str
    guard: str
    """The default's: `off`, `on` or `tripped`."""
    problems: list[str]
    rows_logged: int
    rows_waiting: int
    rows_dropped: int
    labels_logged: int
