"""The whole of `params.yaml`."""

from typing import Self

from pydantic import Field, model_validator

from ..core.errors import unknown_name
from .base import Settings
from .data import DataSettings
from .model import ComputeSettings, ModelSettings
from .sections import (
    ClusterSettings,
    ConformalSettings,
    DecisionSettings,
    EvaluateSettings,
    FitSettings,
    MonitorSettings,
    RecalibrateSettings,
    RegistrySettings,
    SelectSettings,
    SplitSettings,
)


class Params(Settings):
    """Every setting of a project. The commands that need no project use the defaults.

    It takes the keys of `params.yaml`, with a dict for each section. They are listed in
    docs/params.md. It is frozen, and refuses unknown keys.

    Example:
        >>> from calibrant.config import Params
        >>> params = Params(seed=1, conformal={"alpha": 0.05})
        >>> params.conformal.alpha, params.split.fit
        (0.05, 0.5)
    """

    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds every random choice.")
    plugins: list[str] = Field(
        default_factory=list, description="Python files that register calibrators of your own."
    )
    data: DataSettings = Field(default_factory=DataSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    compute: ComputeSettings = Field(default_factory=ComputeSettings)
    split: SplitSettings = Field(default_factory=SplitSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    fit: FitSettings = Field(default_factory=FitSettings)
    select: SelectSettings = Field(default_factory=SelectSettings)
    conformal: ConformalSettings = Field(default_factory=ConformalSettings)
    decisions: DecisionSettings = Field(default_factory=DecisionSettings)
    evaluate: EvaluateSettings = Field(default_factory=EvaluateSettings)
    registry: RegistrySettings = Field(default_factory=RegistrySettings)
    monitor: MonitorSettings = Field(default_factory=MonitorSettings)
    recalibrate: RecalibrateSettings = Field(default_factory=RecalibrateSettings)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        groupings = ["class", "cluster", *self.data.segments]
        if self.conformal.per not in (None, *groupings):
            problem = unknown_name("conformal.per", self.conformal.per, groupings)
            raise ValueError(f"{problem} A segment must also be listed in data.segments.")
        if self.conformal.energy and self.conformal.entropy:
            raise ValueError("conformal.energy and conformal.entropy are alternatives. Set one.")
        if self.conformal.per == "cluster" and self.select.logits_only:
            raise ValueError(
                "conformal.per: cluster needs features, but select.logits_only is set."
            )
        if self.split.by == "time" and self.data.time is None:
            raise ValueError("split.by is time, so data.time must name a column.")
        return self
