"""The loop's JSON records, which the pages, the commands and MLflow read."""

from typing import NotRequired, TypedDict

from ..monitor.automation import Automation
from ..monitor.check import CheckRecord, ScopeCounts
from ..monitor.comparison import Comparison


class RunRecord(CheckRecord):
    """A scheduled run's check, and its outcome. Earlier releases' lack the optional keys."""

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
    cause: NotRequired[str | None]
    """The alert's kind, as the webhook calls it."""
    refit: NotRequired[int | None]
    """The refit that became champion, which an online update may have followed."""
    new_labels: NotRequired[int]
    labelled_at: NotRequired[float]
    """The time of the last check with new labels, or else of the first check."""
    labels_needed: NotRequired[int]
    """How many more usable labels a refit needs."""
    scopes: NotRequired[list[ScopeCounts]]
    """The states of all the promises in classes, groups or labels. `promises` may be cut short."""
    automation: NotRequired[Automation | None]
    """What the version that was checked does with the latest rows."""
    automation_after: NotRequired[Automation | None]
    """What a new champion does with the same rows."""
    usual_automated: NotRequired[float | None]
    """The share at the fit of the last champion that a person chose, and not the loop."""
    at: NotRequired[float]
    """Its exact time, in seconds since 1970, which `Store.timeline` gives for any check."""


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
        "at": NotRequired[float],  # the same in seconds since 1970, with their fraction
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
    """Something that needs attention, what to do about it, and the command to run after that."""

    kind: str
    text: str
    step: str
    command: str


class HistoryEntry(TypedDict):
    """A line of the project's history."""

    day: str
    time: str
    kind: str
    text: str
    details: list[str]


class PromiseState(TypedDict):
    """The state of one of the champion's promises."""

    promise: str
    state: str
    finding: str
    details: list[str]
    """Where it is made for each of many classes, groups or labels, the worst of those."""


class LatestFigure(TypedDict):
    """Where one of a base model's trends stood at its last check."""

    name: str
    title: str
    value: float | None
    shown: str
    version: int
    """The one that it was measured on."""
    is_bad: bool
    note: str
    """What to compare it with, or why it is unknown."""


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
    figures: list[LatestFigure]
    promises: list[PromiseState]
    promises_as_of: str


class ProjectStatus(TypedDict):
    """A project's status, as `calibrant status` and the monitor's page both show it."""

    serving: str
    health: str
    """`attention` if there are notices, `ok` if labels have tested what serves, or `unknown`."""
    headline: str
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
    next_step: str
    """What a person is to do first, if anything, and then that command."""
    models: dict[str, ModelStatus]
    unmatched_labels: int
    """How many labels wait for a row with their id."""
    comparisons: list[Comparison]
