"""The `data` section: where the input is, and what its columns mean."""

from pydantic import Field

from .base import Settings


class DataSettings(Settings):
    """How to read the input. The commands take the same settings as options."""

    path: str = ""
    label: str | None = None
    id: str | None = None
    classes: list[str] | None = None
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    segments: list[str] = Field(default_factory=list)
    features: list[str] = Field(default_factory=list)
