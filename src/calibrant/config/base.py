"""What every section of `params.yaml` has in common."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """A frozen group of settings that refuses unknown keys and values of the wrong type."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)
