"""A challenger for when the class mix has moved and there are no labels yet."""

from dataclasses import replace

import numpy as np

from ..bundle import Bundle
from ..config.params import Params
from ..core.numerics import Array
from ..core.rows import Rows
from ..decisions import estimate_prior
from ..evaluation.outcomes import calibrate_rows, observe
from .monitor import Monitor

CAVEAT = (
    "It is corrected for a new class mix without labels. Its promises need new labels before they "
    "hold again."
)


def corrected_for_mix(bundle: Bundle, rows: Rows, params: Params) -> Bundle | None:
    """The bundle under the rows' class mix, if that mix explains all that has moved.

    One that sees features or segments already follows a change in those, and would count it twice.
    """
    if bundle.calibrator.needs_features or bundle.correction:
        return None
    bundle = bundle.as_fitted()  # whose class mix is known
    calibrated = calibrate_rows(bundle, rows)
    prior = estimate_prior(calibrated.probabilities, bundle.class_prior)
    if mix_distance(prior, bundle.class_prior) < params.monitor.min_shift / 2:
        return None
    if not Monitor(bundle, params.monitor).explained_by_mix(
        observe(bundle, rows, calibrated), prior
    ):
        return None
    earlier = 0 if bundle.prior_shift is None else bundle.prior_shift
    shift, notes = earlier + np.log(prior / bundle.class_prior), (*bundle.notes, CAVEAT)
    corrected = replace(bundle, class_prior=prior, prior_shift=shift, notes=notes, evaluation=None)
    return replace(corrected, reference=observe(corrected, rows).by_segment(rows).as_reference())


def mix_distance(one: Array, other: Array) -> float:
    """The share of rows that would have to change class to turn one mix into the other."""
    return float(np.abs(one - other).sum() / 2)
