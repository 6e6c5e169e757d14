"""One of the monitor's checks in words: any harm that it found, and what the loop then did."""

from ...engine.evaluate.findings import share
from ...engine.loop.records import RunRecord
from ...engine.monitor.check import LabelKind
from ...model.promises.base import PromiseRecord, State, percent

PROMISED = {
    "coverage": "Coverage",
    "accepted_error": "The error rate of accepted rows",
    "recall": "Recall",
    "precision": "Precision",
    "total_error": "The cascade's error rate",
    "review_share": "The share of rows for review",
    "false_alarm_rate": "The share of unfamiliar rows",
}
"""The figure that each kind of promise is about."""

_WITHOUT_LABELS = ("review_share", "false_alarm_rate")
_OF_DRIFT = {
    False: ", but labels show no degradation",
    True: ", and labels show degradation",
    None: ", and labels cannot show yet whether that does harm",
}


def describe_check(check: RunRecord) -> str:
    """The harm and the action, in two or three short sentences."""
    return f"{describe_harm(check)} {describe_action(check)}"


def describe_harm(check: RunRecord) -> str:
    """The worst that a check found, in a sentence."""
    if broken := broken_promises(check):
        others = len(broken) - 1 + _unrecorded(check)
        more = f", and {others:,} more promise{'s were' if others > 1 else ' was'} broken"
        return f"{_violation(broken[0])}{more * bool(others)}."
    alarms = [one for one in check["signals"] if one["alarm"]]
    for one in alarms:
        if one["name"] == "calibration":
            return f"Calibration error was too high, at {share(one['current'])}."
        if one["name"].startswith(("calibration", "event_rate")):
            return f"Probabilities are miscalibrated. {one['message']}"
    if alarms:
        harm = check.get("harm")
        if not harm and (check["action"] == "alert" or check.get("new_labels") == 0):
            harm = None  # the labels are of rows from before the drift
        return f"The model's outputs have drifted{_OF_DRIFT[harm]}."
    if check.get("cause") == "unnamed rows":
        return "Some rows seem to come from another base model."
    if has_doubtful_labels(check):
        return "The labels may be biased, so they were not used."
    if check["shift"] is None:
        return "There were too few rows to check."
    if check.get("harm") is False:
        return "No drift or degradation was found."
    return "No drift was found, and labels cannot show yet whether the promises hold."


def broken_promises(check: RunRecord) -> list[PromiseRecord]:
    """Those that labels broke come first, and of them those about all rows."""
    broken = (one for one in check.get("promises", ()) if one["state"] == State.BROKEN)
    return sorted(broken, key=lambda one: (one["name"] in _WITHOUT_LABELS, bool(one["per"])))


def unconfirmed_promises(check: RunRecord) -> list[PromiseRecord]:
    """Those about all rows that need labels, and had too few."""
    overall = (one for one in check.get("promises", ()) if not one["per"])
    return [t for t in overall if t["state"] == State.UNKNOWN and t["name"] not in _WITHOUT_LABELS]


def has_doubtful_labels(check: RunRecord) -> bool:
    """Whether there were labels, but they were not shown to be representative."""
    return LabelKind(check.get("labels", LabelKind.NONE)).is_in_doubt


def was_refitted(check: RunRecord) -> bool:
    """Whether a refit became the champion."""
    if "refit" in check:
        return check["refit"] is not None
    return check["champion"] != check["checked"] and not check.get("steered")


def _unrecorded(check: RunRecord) -> int:
    """How many broken promises in classes, groups or labels were too many to store."""
    stored = sum(bool(one["per"]) for one in broken_promises(check))
    return max(sum(one["broken"] for one in check.get("scopes", ())) - stored, 0)


def _violation(test: PromiseRecord) -> str:
    if (observed := test["observed"]) is None or test["name"] not in PROMISED:
        return f"A promise was broken: {test['finding'].rstrip('.')}"
    scope = f" for {test['scope']}" if test["per"] else ""
    moved, bound = ("fell", "target") if observed < test["target"] else ("rose", "limit")
    figures = f"{share(observed)} ({bound} {percent(test['target'])})"
    return f"{PROMISED[test['name']]}{scope} {moved} to {figures}"


def describe_action(check: RunRecord) -> str:
    """What the loop did after a check, in a sentence."""
    champion, refit = check["champion"], check.get("refit")
    if refit:
        updated = f", then updated online as version {champion}" * (champion != refit)
        done = f"Refitted as version {refit}{updated}"
    elif was_refitted(check):
        done = f"Refitted, and version {champion} became the champion"
    elif champion != check["checked"]:
        done = f"Updated online as version {champion}"
    elif check["action"] == "refit":
        done = f"No refit replaced version {champion}"
    else:
        done = f"Kept version {champion}"
    if check.get("cause") == "stopped":
        return f"{done}, and raised an alert to stop automatic decisions."
    return f"{done}{', and raised an alert' * check['alert']}."
