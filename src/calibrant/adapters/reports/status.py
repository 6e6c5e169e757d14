"""The registry, a project's status and its base models, as lines of text."""

import shlex
from collections.abc import Iterator

from ...core.errors import counted
from ...engine.loop.records import (
    ChampionChange,
    ModelStatus,
    Notice,
    Overview,
    ProjectStatus,
    VersionStatus,
)
from ...engine.monitor.comparison import LEVEL, Comparison, Estimate

RECALIBRATE, REPRO = "python -m flows.recalibrate", "dvc repro"
REGISTERED = "registered"
"""The state that a version is given on a page that is never rewritten."""

_LINES_SHOWN = 10
_FIGURES = {
    "nll": ("NLL", ".4f", "lower"),
    "error": ("Error", ".2%", "lower"),
    "automated": ("Automated", ".1%", "higher"),
    "cost": ("Cost per row", ",.4f", "lower"),
}
"""Each figure's title and format, and the direction in which it is better."""


def notice(kind: str, text: str, step: str, command: str = RECALIBRATE) -> Notice:
    """A problem, what a person is to do about it, and the command to run after that."""
    return Notice(kind=kind, text=text, step=step, command=command)


def switch_command(name: str) -> str:
    """The command that makes a base model the default."""
    return shlex.join(["calibrant", "switch", *["--"] * name.startswith("-"), name])


def of_base_model(record: VersionStatus) -> str:
    """Words that name a version's base model, where there are several."""
    return f" of {record['model_version']}" if "default" in record else ""


def describe_default(status: VersionStatus) -> Iterator[str]:
    """Whether a champion answers the callers that name no base model, where that is in question."""
    if "default" not in status or status["state"] != "champion":
        return
    if (name := status["model_version"]) == status["default"]:
        yield f"{name} is the default, so callers that name no base model must send its scores."
    else:
        yield (
            f"It answers callers that name {name}. The default is still {status['default']}, until "
            f"you run `{switch_command(name)}`."
        )


def describe_status(status: VersionStatus) -> str:
    """Whether a registered version is serving, awaiting approval or refused, and why.

    Args:
        status: What `register` returned.

    Example:
        >>> from calibrant import pipeline
        >>> status = {"name": "spam", "version": 2, "state": "champion", "reasons": []}
        >>> pipeline.describe_status(status)
        'Version 2 of spam is the champion.'
    """
    number = status["version"]
    state = {
        "champion": f"is the champion{of_base_model(status)}",
        "retired": f"is the champion{of_base_model(status)}, which has been retired",
        "awaiting approval": f"awaits approval: run `calibrant promote {number}`",
        "former champion": f"is a former champion, which `calibrant promote {number}` restores",
        "experiment": "comes from an experiment, so it is tracked and not promoted",
        "rolled back": "was rolled back, and is not promoted again",
        REGISTERED: "is registered, and `calibrant status` says whether it serves now",
    }.get(status["state"], "was not promoted")
    is_past = status["state"] in ("rolled back", "former champion", "retired")
    reasons = [*([] if is_past else status["reasons"]), *describe_default(status)]
    champion = status.get("champion")
    serving = [] if champion in (None, number) else [f"Version {champion} is the champion."]
    return " ".join([f"Version {number} of {status['name']} {state}.", *reasons, *serving])


def for_the_record(status: VersionStatus) -> VersionStatus:
    """What stays true of a version whatever serves later, for a page that is never rewritten."""
    name, number = status["name"], status["version"]
    return VersionStatus(name=name, version=number, state=REGISTERED, reasons=status["reasons"])


def describe_change(entry: ChampionChange) -> str:
    """A change of champion, with the first sentence of its reason."""
    model = entry.get("model_version")
    what = {
        "switch": f"became the default, by {entry['user']}",
        "retire": f"was retired by {entry['user']}",
        "gate": "passed the gate, and became the champion",
        "steer": "became the champion",
        "promote": f"was promoted by {entry['user']}",
        "rollback": f"was restored by {entry['user']}, who rolled back version {entry['from']}",
        "outside": "was made champion in MLflow itself",
    }[entry["action"]]
    reason = entry["reason"].split(". ")[0].rstrip(".")
    by_hand = entry["action"] in ("promote", "rollback", "switch", "retire")
    why = (f" Reason: {reason}." if by_hand else f" {reason}.") if reason else ""
    return f"Version {entry['to']}{f' of {model}' if model else ''} {what}.{why}"


def describe_registry(overview: Overview) -> Iterator[str]:
    """The latest versions, why the newest was not promoted, and the changes of champion."""
    versions = overview["versions"]
    if not versions:
        yield f"{overview['name']} has no versions yet. Run: dvc repro"
        return
    champion = f"version {overview['champion']}" if overview["champion"] else "none yet"
    yield f"Registered model {overview['name']}. Champion: {champion}."
    names = [version["model_version"] for version in versions]
    width = max(map(len, names)) if len(set(names)) > 1 else 0
    for place, version in enumerate(versions):
        if place >= len(versions) - _LINES_SHOWN or version["state"] == "champion":
            model = f"{names[place]:<{width}}  " * bool(width)
            yield "  {version:>3}  {}{state:<17}  {created}  {method}".format(model, **version)
    for version in versions:
        is_latest = version is versions[-1] or version["version"] == overview["challenger"]
        if is_latest and version["state"] in ("refused", "withdrawn"):
            yield f"Version {version['version']}: {' '.join(version['reasons'])}"
    if overview["retired"]:
        yield f"Retired base models: {', '.join(overview['retired'])}."
    if len(overview["audit"]) > 1:
        yield "Changes of champion:"
        for entry in overview["audit"][-_LINES_SHOWN:]:
            yield f"  {entry['time']}  {describe_change(entry)}"


def describe_situation(situation: ProjectStatus) -> Iterator[str]:
    """When the monitor ran, the state of each promise, and the latest figures."""
    yield from _describe_models(situation)
    if situation["last_run"]:
        checked = situation["last_check"]
        rows = f"It last checked new rows at {checked}" if checked else "No rows have arrived"
        yield f"The monitor last completed a run at {situation['last_run']}. {rows}."
        for name, model in situation["models"].items():
            yield from _describe_model(f"[{name}] " * (len(situation["models"]) > 1), model)
    else:
        yield "No check has run yet."


def describe_health(situation: ProjectStatus) -> Iterator[str]:
    """Whether anything needs attention, and what to do next."""
    yield situation["headline"]
    for place, notice in enumerate(situation["notices"]):
        if notice["kind"] != "fault":  # the command raises a fault as its error
            yield f"Warning: {notice['text']}"
            yield f"{'Also' if place else 'Next'}: {_on_a_terminal(next_step(notice))}"
    if not situation["notices"]:
        yield f"Next: {_on_a_terminal(situation['next_step'])}"


def next_step(notice: Notice) -> str:
    """What a person is to do about a notice, with its command in backticks."""
    command = f"`{notice['command']}`"
    return f"{notice['step']} Then run {command}." if notice["step"] else command


def _on_a_terminal(step: str) -> str:
    return step.strip("`") if step.startswith("`") else step


def _describe_model(about: str, model: ModelStatus) -> Iterator[str]:
    yield about + model["promises_as_of"]
    for one in model["promises"]:
        named = [one["promise"]] * (one["state"] == "unknown" or not one["finding"])
        yield " ".join([f"  [{one['state']}]", *named, one["finding"]]).rstrip()
        yield from (f"    {detail}" for detail in one["details"])
    if model["figures"]:
        yield f"{about}At the last check:"
    for figure in model["figures"]:
        yield f"  {figure['title']}: {figure['shown']}. {figure['note']}".rstrip()


def comparison_title(comparison: Comparison) -> str:
    """Which base models were compared, and on what."""
    first, second = comparison["models"]
    rows = f"{comparison['rows']:,} {'labelled ' * comparison['is_labelled']}rows"
    return f"{second} against {first}, on {rows} that both scored, with {LEVEL:.0%} intervals"


def comparison_table(comparison: Comparison) -> list[list[str]]:
    """The headings, and then a row for each figure."""

    def shown(estimate: Estimate, style: str) -> str:
        return (
            f"{estimate['value']:{style}} ({estimate['low']:{style}} to {estimate['high']:{style}})"
        )

    first, second = comparison["models"]
    table = [["", first, second, "Difference", "Better"]]
    for name, figure in comparison["figures"].items():
        title, style, direction = _FIGURES[name]
        difference = figure["difference"]
        better = second if (difference["value"] < 0) == (direction == "lower") else first
        is_clear = difference["low"] > 0 or difference["high"] < 0
        values = (shown(value, style) for value in figure["values"])
        table.append(
            [title, *values, shown(difference, f"+{style}"), better if is_clear else "unclear"]
        )
    return table


def _describe_models(situation: ProjectStatus) -> Iterator[str]:
    if len(situation["models"]) > 1:
        yield "Base models:"
        for name, model in situation["models"].items():
            aside = f", {model['rows_set_aside']:,} set aside" * bool(model["rows_set_aside"])
            yield (
                f"  {name}{', the default' * model['default']}: version {model['champion']}. "
                f"{model['rows']:,} rows, {model['labels']:,} labelled{aside}. {model['finding']}."
            )
    if situation["unmatched_labels"]:
        yield f"No row has arrived yet for {counted(situation['unmatched_labels'], 'label')}."
    for comparison in situation["comparisons"]:
        yield f"{comparison_title(comparison)}:"
        table = comparison_table(comparison)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        yield from ("  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in table)
        yield from (f"  {remark}" for remark in comparison["remarks"])
