"""What the report says first: whether to trust the probabilities, what is automated, what next."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...engine.evaluate.findings import OF_PROBABILITIES, share
from ...engine.loop.records import VersionStatus
from ...model.bundle.evaluation import EvaluationRecord, Topic, is_by_default
from ...model.promises.base import PromiseRecord, State, percent
from ...model.promises.costs import REVIEW
from ...model.promises.false_alarms import FalseAlarms
from . import text
from .status import REGISTERED

_NEXT_STEPS: dict[Topic, tuple[str, str]] = {
    "input": ("Check the input, and fit again.", "The first finding below says what looks wrong."),
    "calibration": (
        "Fit again, on more labelled rows like those that it will serve.",
        "Until then, set no threshold on its probabilities.",
    ),
    "promises": (
        "Fit again, on labelled rows like those that it will serve.",
        "If rows come in groups or were sampled unevenly, set `group` or `weight`.",
    ),
    "targets": (
        "Revise the costs or targets, or label more rows.",
        "The findings and warnings below say which, and by how much.",
    ),
    "classes": (
        "Say what a missed rare class costs, and fit again.",
        "Set `costs` or `min_recall`, and act on `action`. For sets, set `per` to `class`.",
    ),
    "groups": (
        "Look at the groups that are marked “off” below.",
        "If they matter, fit again with more of their rows, or with `segments` or `features`.",
    ),
    "sample": ("Label more rows, and fit again.", "The findings below say what is uncertain."),
}
"""For each topic of a finding, the most urgent first."""
_WHAT_NEXT = "What should be done next?"
_ABOUT_SETS = {"alpha": 0.1, "per": None}


class Answer(NamedTuple):
    """A question, and its answer as a sentence followed by any detail."""

    question: str
    state: str
    """`yes`, `no` or `unknown`, for its colour."""
    headline: str
    details: list[str]
    follows_registry: bool = False
    """Whether it is to be rewritten when the version's state changes."""


def answers(
    evaluation: EvaluationRecord, settings: Mapping[str, Any], status: VersionStatus | None
) -> list[Answer]:
    """The three questions of the first screen."""
    automation = _automation(evaluation, asks_for_sets=_asks_for_sets(evaluation, settings))
    return [_trust(evaluation), automation, _next_step(evaluation, status)]


def _trust(evaluation: EvaluationRecord) -> Answer:
    verdict, before, after = (
        evaluation["verdict"],
        evaluation["uncalibrated"],
        evaluation["calibrated"],
    )
    trust = verdict.get("probabilities", verdict["trust"])
    if "events" in after:
        detail = (
            f"“{evaluation['bundle']['positive']}” is predicted at {share(after['forecast_rate'])} "
            f"on average, and occurs in {share(after['event_rate'])} of rows. The model alone "
            f"predicts {share(before['forecast_rate'])}."
        )
    else:
        subject = "The top label's probability" if "labels" in evaluation else "Confidence"
        detail = (
            f"{subject} is off by {100 * after['ece']:.1f} points on average (ECE), against "
            f"{100 * before['ece']:.1f} for the model alone. Chance alone gives "
            f"{100 * after['ece_floor']:.1f} on this many rows."
        )
    headline = OF_PROBABILITIES[trust] if "probabilities" in verdict else verdict["text"]
    state = "no" if trust == "in part" else trust
    return Answer("Can the probabilities be trusted?", state, headline, [detail])


def _asks_for_sets(evaluation: EvaluationRecord, settings: Mapping[str, Any]) -> bool:
    """Whether the sets' settings, and no others, differ from their defaults."""
    asked, bundle = settings.get("conformal", {}), evaluation["bundle"]
    has_own = any(asked.get(key, usual) != usual for key, usual in _ABOUT_SETS.items())
    return has_own and bundle.get("is_default_limit", False) and not bundle.get("has_actions")


def _automation(evaluation: EvaluationRecord, asks_for_sets: bool) -> Answer:
    coverages = (test for test in evaluation["promises"] if test["name"] == "coverage")
    sets = next((test["finding"] for test in coverages), "")
    if "labels" in evaluation:
        lines = _of_labels(evaluation, sets)
    elif evaluation["bundle"].get("has_actions"):
        lines = list(_of_actions(evaluation))
    else:
        share_accepted, *errors = _of_accepting(evaluation)
        lines = [share_accepted, *errors, sets]
        if asks_for_sets:
            lines = [f"{share_accepted} {sets}", *errors] if errors else [sets, share_accepted]
    topics = {one.get("topic") for one in evaluation["findings"] if one["severity"] == "harm"}
    states = {test["state"] for test in _requested(evaluation)}
    state = "yes" if states == {State.KEPT} and not _accepts_nothing(evaluation) else "unknown"
    if State.BROKEN in states or topics & {"promises", "targets", "classes"}:
        state = "no"
    return Answer("How much is automated?", state, lines[0], list(filter(None, lines[1:])))


def _requested(evaluation: EvaluationRecord) -> list[PromiseRecord]:
    """The promises that its sets and decisions rest on, other than in each class or group."""
    return [
        test
        for test in evaluation["promises"]
        if test["per"] in (None, "label")
        and test["name"] != FalseAlarms.name
        and not is_by_default(evaluation, test)
    ]


def _of_labels(evaluation: EvaluationRecord, sets: str) -> list[str]:
    if not evaluation["bundle"].get("has_actions"):
        return [sets, "A label is assigned if it is more likely than not, with no guarantee."]
    per_label = [test for test in evaluation["promises"] if test["per"]]
    automated = evaluation["decisions"]["accepted_rate"]
    lines = [f"{automated:.1%} of rows need no person.", *text.describe_per_scope(per_label)]
    if automated == 1 and all(test["name"] != "precision" for test in per_label):
        lines[0] = "No label goes to review, and nothing limits wrongly assigned labels."
        lines.append("For a limit, set `min_precision`.")
    return [*lines, sets]


def _of_actions(evaluation: EvaluationRecord) -> Iterator[str]:
    automated = 1 - sum(band["share"] for band in evaluation["bands"] if band["action"] == REVIEW)
    targets = [test["finding"] for test in _requested(evaluation) if test["name"] != "coverage"]
    if "cascade" in evaluation:
        yield f"{automated:.1%} of rows stay with this model."
    elif costs := evaluation.get("costs"):
        cost = f"{costs['bundle']:,.4g}"
        yield f"{automated:.1%} of rows need no person, at a cost of {cost} per row."
        yield (
            f"Acting on the model's own probabilities costs {costs['uncalibrated']:,.4g}, "
            f"and doing nothing {costs['nothing']:,.4g}."
        )
        if costs["bundle"] - costs["margin"] > costs["uncalibrated"] and targets:
            yield "Unlike that rule, the bundle also has to meet your targets."
        elif costs["bundle"] > costs["uncalibrated"]:
            yield f"The 95% interval of the bundle's cost is ± {costs['margin']:,.2g}."
    else:
        yield f"{automated:.1%} of rows need no person."
    yield from targets


def _of_accepting(evaluation: EvaluationRecord) -> Iterator[str]:
    bundle, decisions = evaluation["bundle"], evaluation["decisions"]
    limit = f"limit of {percent(bundle['max_error'])}"
    if "accepted_error" in decisions:
        yield f"{decisions['accepted_rate']:.1%} of rows are accepted without a person."
        yield f"{decisions['accepted_error']:.1%} of those are wrong, against a {limit}."
    else:
        yield f"No row can be accepted within the {limit} on errors."


def _accepts_nothing(evaluation: EvaluationRecord) -> bool:
    bundle = evaluation["bundle"]
    relies_on_accepting = "max_error" in bundle and not bundle.get("has_actions")
    return relies_on_accepting and not evaluation["decisions"]["accepted_rate"]


def _next_step(evaluation: EvaluationRecord, status: VersionStatus | None) -> Answer:
    problems = (one for one in evaluation["findings"] if one["severity"] != "note")
    if topics := [one["topic"] for one in problems if "topic" in one]:
        step, detail = next(_NEXT_STEPS[topic] for topic in _NEXT_STEPS if topic in topics)
        return Answer(_WHAT_NEXT, "no", step, [detail])
    if evaluation["verdict"]["trust"] != "yes":  # an earlier release's findings have no topic
        return Answer(_WHAT_NEXT, "unknown", "Fit again, for a full report.", [])
    if _accepts_nothing(evaluation):
        step = "To automate some rows, raise `max_error` or label more."
        return Answer(_WHAT_NEXT, "unknown", step, list(_first_limit_that_accepts(evaluation)))
    if untested := [test for test in _requested(evaluation) if test["state"] != State.KEPT]:
        detail = f"These rows are too few to confirm this promise: {untested[0]['promise']}"
        return Answer(_WHAT_NEXT, "unknown", "Test it on more labelled rows.", [detail])
    if status:
        return registry_step(status)
    detail = "Apply it with `calibrant predict`, and check new rows with `calibrant monitor`."
    return Answer(_WHAT_NEXT, "yes", "Put it to work.", [detail])


def registry_step(status: VersionStatus) -> Answer:
    """What to do next with a registered version whose test found nothing wrong."""
    serve = "Run `calibrant serve`, and schedule the monitor."
    state, step, detail = {
        "champion": ("yes", "Put it to work.", serve),
        "awaiting approval": (
            "unknown",
            "Decide whether to approve it.",
            f"Read why it waits under Registry, then run `calibrant promote {status['version']}`.",
        ),
        REGISTERED: ("unknown", "See whether it serves.", "Run `calibrant status`."),
    }.get(status["state"], ("unknown", "This version is not in use.", "Registry, below, says why."))
    return Answer(_WHAT_NEXT, state, step, [detail], follows_registry=True)


def _first_limit_that_accepts(evaluation: EvaluationRecord) -> Iterator[str]:
    others = (test for test in evaluation["trade_offs"] if test["name"] == "accepted_error")
    for test in sorted((one for one in others if one["price"]), key=lambda one: one["target"])[:1]:
        yield f"A limit of {percent(test['target'])} would accept {test['price']:.0%} of rows."
