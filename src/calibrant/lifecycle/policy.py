"""What to do after a check."""

from enum import StrEnum

from .monitor import Check


class Action(StrEnum):
    """The policy's answer."""

    WAIT = "wait"
    KEEP = "keep"
    REFIT = "refit"
    ALERT = "alert"


def decide(check: Check, window_labels: int, min_labels: int) -> Action:
    """Refit after an alarm, if there are enough labels and they come from after the shift."""
    if not check.alarms:
        return Action.KEEP if check.drift else Action.WAIT
    if (check.broken or check.labelled_rows_drifted) and window_labels >= min_labels:
        return Action.REFIT
    return Action.ALERT
