"""What the loop leaves behind as JSON, for the pages, the commands and MLflow to read."""

from typing import NotRequired, TypedDict

from ..monitor.check import CheckRecord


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
    champion: NotRequired[int | None]
    """The version that serves."""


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


class Notice(TypedDict):
    """Something that needs a person now, and what to run once it is dealt with."""

    kind: str
    text: str
    command: str


class Happening(TypedDict):
    """A line of the project's history."""

    day: str
    time: str
    kind: str
    text: str


class PromiseState(TypedDict):
    """How one of the champion's promises stands."""

    promise: str
    state: str
    finding: str


class Situation(TypedDict):
    """How a project stands, which `calibrant status` and the monitor's page both tell."""

    serving: str
    last_run: str | None
    last_check: str | None
    due: str | None
    """The time after which the next run is overdue."""
    overdue: bool
    notices: list[Notice]
    promises: list[PromiseState]
    promises_as_of: str
    history: list[Happening]
    """The newest first."""
    next_command: str
