"""What the loop leaves behind as JSON, for the pages, the commands and MLflow to read."""

from typing import NotRequired, TypedDict

from .check import CheckRecord

TIME_FORMAT = "%Y-%m-%d %H:%M UTC"


class RunRecord(CheckRecord):
    """A scheduled run's check, and what came of it."""

    time: str
    checked: int
    """The version whose rows were checked."""
    champion: int
    """The champion afterwards."""
    action: str
    alert: bool
    why: NotRequired[str]
    """What the alert is about."""
    steered: NotRequired[bool]


class VersionStatus(TypedDict):
    """Whether a registered version serves, waits or was refused, and why."""

    name: str
    version: int
    state: str
    reasons: list[str]


class VersionSummary(VersionStatus):
    """A line of `calibrant status`."""

    created: str
    method: str


ChampionChange = TypedDict(
    "ChampionChange",
    {"time": str, "user": str, "action": str, "from": int | None, "to": int, "reason": str},
)


class Overview(TypedDict):
    """A whole registered model."""

    name: str
    champion: int | None
    challenger: int | None
    versions: list[VersionSummary]
    audit: list[ChampionChange]
