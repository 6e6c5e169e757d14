"""Spending few labels well: the bundle gets them all, and its figures come from cross-fitting."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...core.errors import InputError, captured_warnings
from ...core.rows import Rows
from ...model.bundle.bundle import Bundle
from ...model.bundle.evaluation import EvaluationRecord, Finding
from ..config.params import Params
from ..evaluate.outcomes import observe
from ..evaluate.summary import evaluate_cross_fitted
from .bundling import conformalize, fit_bundle
from .splitting import deal, sample_rows, units
from .trials import fit_calibrator

MOST_ROWS = 50_000  # cross-fitting takes six fits

_FOLDS = 5
_FEW_UNITS, _FEW_EVENTS = 1000, 100
_UNLIKE = 0.15
_FOLD_SEED = 0xF01D  # keeps the folds apart from the split within each


def needs_cross_fitting(rows: Rows, params: Params) -> bool:
    """Whether these are too few rows, groups or rare events to set a quarter aside for a test."""
    count, events = len(np.unique(units(rows))), np.bincount(rows.labels, minlength=2)
    is_rare = len(rows.schema.classes) == 2 and events.min() < _FEW_EVENTS
    return params.split.by == "id" and count >= 2 * _FOLDS and (count < _FEW_UNITS or is_rare)


def without_test(rows: Rows, params: Params) -> tuple[Rows, Rows, Params]:
    """Share all the rows between the fit and the thresholds, in the split's own ratio."""
    share = params.split.fit / (params.split.fit + params.split.conformal)
    places = deal(rows, params.seed)
    if places.min() == places.max():
        raise InputError("Calibration needs rows of at least two groups.")
    is_held = (places > share) & (places > places.min()) | (places == places.max())
    fit, held = (
        sample_rows([rows[part]], params.fit.max_rows, params.seed) for part in (~is_held, is_held)
    )
    split = params.split.model_copy(update={"fit": share, "conformal": 1 - share})
    return fit, held, params.model_copy(update={"split": split})


def cross_fit(rows: Rows, params: Params) -> tuple[Bundle, EvaluationRecord]:
    """A bundle of all the rows, and the figures of five that each left a fifth of them out.

    Those had fewer labels, so their figures are a little worse than its own will be.
    """
    bundle = fit_bundle(*without_test(rows, params))
    folds, scored = (deal(rows, params.seed + _FOLD_SEED) * _FOLDS).astype(int), []
    with captured_warnings():  # the bundle's own fit has given them
        for fold in range(_FOLDS):
            fit, held, shares = without_test(rows[folds != fold], params)
            other = conformalize(fit_calibrator(fit, params), bundle.clustering, fit, held, shares)
            # Each would name slightly different subgroups, with a fifth of the evidence.
            scored.append((replace(other, subgroups=None), rows[folds == fold]))
        evaluation = evaluate_cross_fitted(bundle, scored, params.evaluate.bins)
        evaluation["findings"] += _differences(bundle, rows, evaluation)
    return bundle, evaluation


def _differences(bundle: Bundle, rows: Rows, evaluation: EvaluationRecord) -> Iterator[Finding]:
    """Thresholds on few labels vary, so the bundle's own may be unlike those behind the figures."""
    own = observe(bundle, rows).audits(bundle.promises)
    prices = {one["promise"]: one["price"] for one in evaluation["promises"] if not one["per"]}
    for audit in own:
        other = prices.get(str(audit.promise))
        if other is not None and abs((audit.price or 0) - other) > _UNLIKE * max(other, 1):
            yield Finding(
                severity="note",
                text="The saved bundle differs from the five behind these figures. On the rows "
                f"that it learned from, {audit.finding[0].lower()}{audit.finding[1:]}",
            )
