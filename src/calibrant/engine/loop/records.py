"""The loop's JSON records, which the pages, the commands and MLflow read."""

from typing import NotRequired, TypedDict

from ..monitor.check import CheckRecord
from ..monitor.comparison import Comparison


class RunRecord(CheckRecord):
    """A scheduled run's check, and its outcome."""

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
    """Whether an online update became the champion."""
    model_version: NotRequired[str]
    """The base model that was checked."""


class VersionStatus(TypedDict):
    """Whether a registered version serves, waits or was refused, and why."""

    name: str
    version: int
    state: str
    reasons: list[str]
    champion: NotRequired[int | None]
    """The version that serves its base model, or else the default."""
    model_version: NotRequired[str]
    """Its base model."""
    default: NotRequired[str]
    """The default base model, if several are live."""


class VersionSummary(VersionStatus):
    """A line of `calibrant status`."""

    created: str
    method: str


ChampionChange = TypedDict(
    "ChampionChange",
    {
        "time": str,
        "user": str,
        "action": str,
        "from": int | None,
        "to": int,
        "reason": str,
        "default": NotRequired[bool],  # whether it moved the alias `champion`; earlier ones all did
        "model_version": NotRequired[str],  # only in an overview of several base models
    },
)


class Overview(TypedDict):
    """A registered model, with its versions and its promotion history, `audit`."""

    name: str
    champion: int | None
    challenger: int | None
    versions: list[VersionSummary]
    audit: list[ChampionChange]
    retired: list[str]
    """The base models that no longer serve."""


class Notice(TypedDict):
    """Something that needs attention, and the command to run once it is dealt with."""

    kind: str
    text: str
    command: str


class HistoryEntry(TypedDict):
    """A line of the project's history."""

    day: str
    time: str
    kind: str
    text: str


class PromiseState(TypedDict):
    """The state of one of the champion's promises."""

    promise: str
    state: str
    finding: str


class ModelStatus(TypedDict):
    """A live base model, with what the store holds of it."""

    champion: int
    default: bool
    rows: int
    labels: int
    """How many of those rows have one."""
    rows_set_aside: int
    """How many named no base model, and look like another's scores."""
    last_check: str | None
    finding: str
    """The result of that check."""


class ProjectStatus(TypedDict):
    """A project's status, as `calibrant status` and the monitor's page both show it."""

    serving: str
    last_run: str | None
    last_check: str | None
    due: str | None
    """The time after which the next run is overdue."""
    overdue: bool
    notices: list[Notice]
    promises: list[PromiseState]
    promises_as_of: str
    history: list[HistoryEntry]
    """The newest first."""
    next_command: str
    models: dict[str, ModelStatus]
    unmatched_labels: int
    """How many labels wait for a row with their id."""
    comparisons: list[Comparison]
