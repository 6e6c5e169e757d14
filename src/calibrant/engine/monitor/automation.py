"""The share of production's rows that a bundle decides without a person."""

from typing import TypedDict

import numpy as np

from ...core.errors import InputError, captured_warnings
from ...core.rows import Rows
from ...model.bundle.bundle import Bundle
from ...model.bundle.guard import Cusum, drift_scores
from ..evaluate.outcomes import calibrate_rows, observe, reference_of

_LEAST_FALL = 0.03  # of all rows, below which a fall may be sampling noise
_LARGE_FALL = 0.1


class Automation(TypedDict):
    """What one version does with some rows, as shares of them."""

    automated: float
    held_back: float
    """By its guard."""


def automation_of(bundle: Bundle, rows: Rows) -> Automation | None:
    """With any guard and review capacity. It is unknown if the bundle cannot take these rows."""
    with captured_warnings():  # the check has given any that are about the rows
        try:
            rows = bundle.contract.conform(rows, "recent rows")
        except InputError:
            return None
        calibrated, held = calibrate_rows(bundle, rows), np.zeros(len(rows), bool)
        if bundle.baseline and bundle.is_guarded:
            scores = drift_scores(bundle, calibrated, rows.features)
            held = Cusum().update(bundle.baseline, scores, rows.groups)
            calibrated = calibrated.withheld(held)
        outcomes = observe(bundle, rows, calibrated, is_capped=True)
    return Automation(
        automated=outcomes.mean(outcomes.automated(bundle)), held_back=outcomes.mean(held)
    )


def automated_at_fit(bundle: Bundle) -> float | None:
    """The share on the rows that set its thresholds, unless an earlier release kept no actions."""
    reference = reference_of(bundle)
    if reference.action is None and (bundle.actions or bundle.cascade):
        return None
    return reference.mean(reference.automated(bundle))


def has_collapsed(automated: float, usual: float | None) -> bool:
    """Whether the share has halved and lost ten points, or fallen to a tenth and lost three.

    >>> list(map(has_collapsed, [0.1, 0.3, 0.02, 0.001], [0.45, 0.45, 0.06, 0.09]))
    [True, False, False, True]
    """
    if usual is None:
        return False
    least = _LEAST_FALL if automated < usual / 10 else _LARGE_FALL
    return automated < usual / 2 and usual - automated >= least
