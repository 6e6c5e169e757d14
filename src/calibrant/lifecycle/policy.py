"""What to do after a check."""

from enum import StrEnum

from .check import Check
from .labels import Labels


class Action(StrEnum):
    """The policy's answer, which `Watch.check` returns.

    `WAIT` means that the rows are too few to tell, and `KEEP` that nothing has done harm. It is
    `REFIT` when enough fair labels show harm. It is `ALERT` when they are too few or unfair, or
    when the rows have moved and no label can say whether that does harm.

    Example:
        >>> from calibrant.pipeline.watching import Action
        >>> Action("refit") is Action.REFIT
        True
    """

    WAIT = "wait"
    KEEP = "keep"
    REFIT = "refit"
    ALERT = "alert"


def decide(check: Check, labels: Labels, min_labels: int) -> Action:
    """Only harm leads to a refit, and only on enough labels, some new, that stand for all rows."""
    if check.broken:
        are_enough = labels.stand_for_all and len(labels.history or ()) >= min_labels
        return Action.REFIT if are_enough and labels.fresh else Action.ALERT
    if check.labels_are_at_fault or (check.alarms and not check.is_harmless):
        return Action.ALERT
    return Action.KEEP if check.drift else Action.WAIT
