"""Results in plain words."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ...engine.evaluate.findings import is_above_noise, share
from ...engine.loop.records import ChampionChange, Overview, RunRecord, Situation, VersionStatus
from ...model.bundle.evaluation import (
    Band,
    CostFigures,
    Counting,
    EvaluationRecord,
    ProbabilityFigures,
    current,
)
from ...model.promises.base import PromiseRecord, State

if TYPE_CHECKING:
    from ...engine.loop.replay import Backtest

_SHOWN = {"accuracy": "accuracy", "ece": "ECE", "nll": "NLL", "brier": "Brier"}
_OF_THE_EVENT = {
    "slope": "slope",
    "intercept": "intercept",
    "auc": "AUC",
    "average_precision": "average precision",
}
_MANY_EMPTY_SETS = 0.02
_MOST_BANDS = 12

_LINES_SHOWN = 10


def describe_calibration(figures: ProbabilityFigures) -> str:
    """How far a model's confidence can be believed."""
    off, noise = 100 * figures["ece"], 100 * figures["ece_floor"]
    rates = "{confidence:.1%} sure on average and right {accuracy:.1%} of the time".format(
        **figures
    )
    if not is_above_noise(figures):
        verdict = f"about what chance alone would give on {figures['rows']:,} rows ({noise:.1f})"
    else:
        verdict = f"where chance alone would give {noise:.1f}"
    return f"{rates}. Its confidence is off by {off:.1f} points, {verdict}."


def describe_audits(audits: Sequence[PromiseRecord]) -> Iterator[str]:
    """A line for each promise on all rows, and a count of its narrower scopes."""
    narrower: dict[tuple[str, float, str], list[PromiseRecord]] = {}
    for audit in audits:
        if audit["per"] is None:
            yield f"[{audit['state']}] {audit['finding']}"
        else:
            narrower.setdefault((audit["name"], audit["target"], audit["per"]), []).append(audit)
    for (name, target, per), each in narrower.items():
        states = Counter(audit["state"] for audit in each)
        counts = ", ".join(f"{states[state]:,} {state}" for state in State if states[state])
        yield f"{name.replace('_', ' ').capitalize()} of {100 * target:g}% in each {per}: {counts}."


def describe_event(figures: ProbabilityFigures, positive: str | None) -> str:
    """The positive class's forecast against its observed rate."""
    return (
        f"forecasts {share(figures['forecast_rate'])} “{positive}”, and "
        f"{share(figures['event_rate'])} are (95% interval {share(figures['event_rate_low'])} to "
        f"{share(figures['event_rate_high'])})."
    )


def describe_costs(costs: CostFigures) -> str:
    """The bundle's mean cost beside the alternatives."""
    return (
        f"Its actions cost {costs['bundle']:.4f} ± {costs['margin']:.4f} a row, against "
        f"{costs['uncalibrated']:.4f} for the uncalibrated model's and {costs['nothing']:.4f} "
        "for doing nothing."
    )


def describe_counting(counting: Counting) -> list[str]:
    """How the rows were counted, where that is not one by one."""
    return [
        *["Each row was scored by a bundle fitted without it; the bundle itself used them all."]
        * counting["cross_fitted"],
        *["All figures are weighted, to stand for the population."]
        * (counting["weights"] == "sampling"),
        *[
            "Probability figures and costs are weighted by the counts; promises, sets and bands "
            "count each row once."
        ]
        * (counting["weights"] == "counts"),
        *[f"Intervals and promises count the {counting['groups'] or 0:,} groups, not the rows."]
        * bool(counting["groups"]),
    ]


def figures_table(columns: Mapping[str, ProbabilityFigures]) -> list[str]:
    """The main figures, side by side. Of two classes, those of the positive one come first."""
    sides = [dict(figures) for figures in columns.values()]
    titles = _OF_THE_EVENT | _SHOWN if "events" in sides[0] else _SHOWN
    width = max(10, *(len(title) + 1 for title in titles.values()))
    return [" " * width + "".join(f"{name:>9}" for name in columns)] + [
        title.ljust(width)
        + "".join(f" {side[key]:>8.4f}" if key in side else f"{'-':>9}" for side in sides)
        for key, title in titles.items()
    ]


def describe_model(figures: ProbabilityFigures, positive: str | None) -> list[str]:
    """A model's own figures, with no bundle."""
    verdict = describe_calibration(figures)
    if "events" in figures:  # confidence can look right while a rare class's rate is far off
        is_within = (
            figures["event_rate_low"] <= figures["forecast_rate"] <= figures["event_rate_high"]
        )
        if not is_within:
            verdict = f"miscalibrated: its forecast of “{positive}” is outside the interval above."
    return [
        f"On {figures['rows']:,} rows:",
        *([f"The model {describe_event(figures, positive)}"] if "events" in figures else ()),
        *figures_table({"": figures})[1:],
        f"The model is {verdict}",
    ]


def describe_figures(evaluation: EvaluationRecord, rows: str = "test rows") -> list[str]:
    """The verdict and findings, the figures before and after, and how each promise did.

    Args:
        evaluation: What `pipeline.evaluate` returned.
        rows: What the first line calls the rows.

    Returns:
        The lines, for `say`.

    Example:
        >>> import calibrant
        >>> from calibrant import pipeline
        >>> bundle = calibrant.fit(*calibrant.example_scores(), methods=["temperature"])
        >>> lines = pipeline.describe_figures(bundle.evaluation)
        >>> "Method: temperature" in lines
        True
    """
    evaluation = current(evaluation)
    before = evaluation["uncalibrated"]
    after = evaluation["calibrated"]
    positive = evaluation["bundle"]["positive"]
    counting, empty = evaluation["counting"], evaluation["conformal"]["empty_rate"]
    lines = [evaluation["verdict"]["text"], *(f"- {one['text']}" for one in evaluation["findings"])]
    lines += [
        f"On {after['rows']:,} {'rows' if counting['cross_fitted'] else rows}:",
        *describe_counting(counting),
    ]
    if "events" in after:
        lines += [
            f"The model {describe_event(before, positive)}",
            f"The bundle forecasts {share(after['forecast_rate'])}.",
        ]
    lines += [
        *figures_table({"before": before, "after": after}),
        f"Method: {evaluation['bundle']['method']}",
    ]
    if evaluation["bundle"].get("has_actions") and len(evaluation["bands"]) <= _MOST_BANDS:
        lines += [_describe_band(band, positive) for band in evaluation["bands"]]
    lines += [describe_costs(evaluation["costs"])] if "costs" in evaluation else []
    lines += describe_audits(evaluation["promises"])
    return lines + [f"{empty:.1%} of sets are empty, where no label is likely enough."] * (
        empty >= _MANY_EMPTY_SETS
    )


def _describe_band(band: Band, positive: str | None) -> str:
    rate = (
        ""
        if band["event_rate"] is None
        else f", of which {share(band['event_rate'])} are “{positive or band['action']}”"
    )
    return f"Action “{band['action']}”: {share(band['share'])} of rows{rate}."


def describe_backtest(result: "Backtest") -> Iterator[str]:
    """The loop beside the frozen bundle: the loss, and each promise with its price."""
    yield f"On {result.policy.rows:,} rows, each predicted before its label was known:"
    yield f"{'':<20}{'frozen':>9}{'policy':>9}"
    sides = [
        {"NLL": one.nll, **one.observed, **one.prices} for one in (result.frozen, result.policy)
    ]
    for name in ["NLL", *(n for one in result.promises for n in (one.name, one.price_name))]:
        cells = ("-" if (value := side.get(name)) is None else f"{value:.4f}" for side in sides)
        yield f"{name.replace('_', ' '):<20}" + "".join(f"{cell:>9}" for cell in cells)
    yield from (f"[broken] Under the policy: {finding}" for finding in result.policy.broken)
    yield (
        f"The policy steered {result.steps} time(s), refitted {result.refits}, and promoted "
        f"{result.promotions}."
        + f" {result.held} would have waited for a person."
        * bool(result.held)
    )
    if result.turns_without_labels:
        yield f"After {result.turns_without_labels} window(s) it could not learn from the labels:"
        yield from (f"  {reason}" for reason in result.why_without)


def describe_status(status: VersionStatus) -> str:
    """Whether a registered version serves, waits or was refused, and why.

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
        "champion": "is the champion",
        "awaiting approval": f"waits for a person to run `calibrant promote {number}`",
        "former champion": "has served, and no longer does",
        "experiment": "comes from an experiment, so it is tracked and not promoted",
        "rolled back": "was rolled back, and is not promoted again",
    }.get(status["state"], "was not promoted")
    reasons = status["reasons"] if status["state"] not in ("rolled back", "former champion") else []
    champion = status.get("champion")
    serving = [f"Version {champion} is the champion."] * (champion not in (None, number))
    return " ".join([f"Version {number} of {status['name']} {state}.", *reasons, *serving])


def describe_check(check: RunRecord) -> str:
    """What a check found and what came of it, in a few words."""
    alarms = [one["name"].replace("_", " ") for one in check["signals"] if one["alarm"]]
    found = check["status"] + (f" in {', '.join(alarms[:2])}" if alarms else "")
    found += f" and {len(alarms) - 2} more" if len(alarms) > 2 else ""
    outcome = f"Kept v{check['champion']}"
    if check["champion"] != check["checked"]:
        outcome = f"{'Steered' if check.get('steered') else 'Refitted'} to v{check['champion']}"
    return f"{outcome}{' and alerted' if check['alert'] else ''}: {found}"


def describe_change(entry: ChampionChange) -> str:
    """A change of champion, with the first sentence of its reason."""
    what = {
        "gate": "passed the gate",
        "steer": "took over",
        "promote": f"was promoted by {entry['user']}",
        "rollback": f"was restored by {entry['user']}",
        "outside": "was made champion in MLflow itself",
    }[entry["action"]]
    reason = entry["reason"].split(". ")[0].rstrip(".")
    by_hand = entry["action"] in ("promote", "rollback")
    why = (f" Reason: {reason}." if by_hand else f" {reason}.") if reason else ""
    return f"Version {entry['to']} {what}.{why}"


def describe_registry(overview: Overview) -> Iterator[str]:
    """The latest versions, why the newest was not promoted, and the changes of champion."""
    versions = overview["versions"]
    if not versions:
        yield f"{overview['name']} has no versions yet. Run: dvc repro"
        return
    champion = f"version {overview['champion']}" if overview["champion"] else "none yet"
    yield f"Registered model {overview['name']}. Champion: {champion}."
    for place, version in enumerate(versions):
        if place >= len(versions) - _LINES_SHOWN or version["state"] == "champion":
            yield "  {version:>3}  {state:<17}  {created}  {method}".format(**version)
    for version in versions:
        is_latest = version is versions[-1] or version["version"] == overview["challenger"]
        if is_latest and version["state"] in ("refused", "withdrawn"):
            yield f"Version {version['version']}: {' '.join(version['reasons'])}"
    if len(overview["audit"]) > 1:
        yield "Changes of champion:"
        for entry in overview["audit"][-_LINES_SHOWN:]:
            yield f"  {entry['time']}  {describe_change(entry)}"


def describe_situation(situation: Situation) -> Iterator[str]:
    """When the monitor ran, how the promises stand, and what needs a person."""
    if situation["last_run"]:
        checked = situation["last_check"]
        rows = f"Its last check of new rows was at {checked}" if checked else "No rows have come"
        yield f"The monitor last ran to its end at {situation['last_run']}. {rows}."
        if situation["promises"]:
            yield situation["promises_as_of"]
        for one in situation["promises"]:
            yield f"  [{one['state']}] {one['finding'] or one['promise']}"
    else:
        yield "No check has run yet."
    for notice in situation["notices"]:
        if notice["kind"] != "fault":  # which ends the command as its error
            yield f"Warning: {notice['text']}"
    yield f"Next: {situation['next_command']}"
