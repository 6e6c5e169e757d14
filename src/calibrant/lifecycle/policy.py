"""What to do after a check."""

from enum import StrEnum

from .monitor import Check


class Action(StrEnum):
    """The policy's answer, which `Watch.check` returns.

    `WAIT` means that the rows are too few to tell, and `KEEP` that nothing has shifted. After a
    shift it is `REFIT` if there are enough labels from after it, and otherwise `ALERT`.

    Example:
        >>> from calibrant.pipeline.watching import Action
        >>> Action("refit") is Action.REFIT
        True
    """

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
