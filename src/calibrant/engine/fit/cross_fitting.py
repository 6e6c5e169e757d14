"""Fitting with few labels: the bundle uses them all, and cross-fitting gives its figures."""

from collections.abc import Callable, Iterable, Iterator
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
from .splitting import sample_rows, spaced_ranks, units
from .trials import fit_calibrator

MAX_CROSS_FIT_ROWS = 50_000  # cross-fitting takes six fits

Unfamiliar = Callable[[Bundle], Iterable[Rows] | None]
"""Gives any out-of-distribution rows to test a bundle on."""

_FOLDS = 5
_MIN_UNITS, _MIN_EVENTS = 1000, 100
_EFFICIENCY_TOLERANCE = 0.15
_FOLD_SEED = 0xF01D  # makes the folds independent of the split within each


def needs_cross_fitting(rows: Rows, params: Params) -> bool:
    """Whether these are too few rows, groups or rare events to set a quarter aside for a test."""
    if len(rows) > MAX_CROSS_FIT_ROWS:
        return False
    count, events = len(np.unique(units(rows))), np.bincount(rows.labels, minlength=2)[:2]
    is_rare = rows.schema.is_binary and events.min() < _MIN_EVENTS
    return params.split.by == "id" and count >= 2 * _FOLDS and (count < _MIN_UNITS or is_rare)


def without_test(rows: Rows, params: Params) -> tuple[Rows, Rows, Params]:
    """Split all the rows into fit and conformal rows, in the ratio that `split` gives."""
    share = params.split.fit / (params.split.fit + params.split.conformal)
    ranks = spaced_ranks(rows, params.seed)
    if ranks.min() == ranks.max():
        raise InputError("Calibration needs rows of at least two groups.")
    is_held = (ranks > share) & (ranks > ranks.min()) | (ranks == ranks.max())
    fit, held = (
        sample_rows([rows[part]], params.fit.max_rows, params.seed) for part in (~is_held, is_held)
    )
    split = params.split.model_copy(update={"fit": share, "conformal": 1 - share})
    return fit, held, params.model_copy(update={"split": split})


def cross_fit(
    rows: Rows, params: Params, unfamiliar: Unfamiliar = lambda _: None
) -> tuple[Bundle, EvaluationRecord]:
    """Fit a bundle on all the rows, and evaluate five more that each leave out one fold.

    Those have fewer labels, so the figures are slightly pessimistic.
    """
    bundle = fit_bundle(*without_test(rows, params))
    folds, scored = (spaced_ranks(rows, params.seed + _FOLD_SEED) * _FOLDS).astype(int), []
    with captured_warnings():  # the bundle's own fit has already raised them
        for fold in range(_FOLDS):
            fit, held, shares = without_test(rows[folds != fold], params)
            other = conformalize(fit_calibrator(fit, params), bundle.clustering, fit, held, shares)
            # Each would name slightly different subgroups, with a fifth of the evidence.
            scored.append((replace(other, subgroups=None), rows[folds == fold]))
        evaluation = evaluate_cross_fitted(bundle, scored, params.evaluate.bins, unfamiliar(bundle))
        evaluation["findings"] += _differences(bundle, rows, evaluation)
    return bundle, evaluation


def _differences(bundle: Bundle, rows: Rows, evaluation: EvaluationRecord) -> Iterator[Finding]:
    """Note where the bundle's efficiency is unlike the folds': thresholds on few labels vary."""
    own = observe(bundle, rows).audits(bundle.promises)
    efficiencies = {
        one["promise"]: one["price"] for one in evaluation["promises"] if not one["per"]
    }
    for audit in own:
        other = efficiencies.get(str(audit.promise))
        if other is not None and abs((audit.price or 0) - other) > _EFFICIENCY_TOLERANCE * max(
            other, 1
        ):
            yield Finding(
                severity="note",
                text="The saved bundle differs from the five behind these figures. On the rows "
                f"that it learned from, {audit.finding[0].lower()}{audit.finding[1:]}",
            )
