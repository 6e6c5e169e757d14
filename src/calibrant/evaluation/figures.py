"""Single numbers that sum up some outcomes."""

import numpy as np

from ..core.numerics import Array
from ..metrics.binning import Bins, equal_width
from ..metrics.intervals import Interval, binomial_interval
from ..metrics.probabilities import mean_precision, separation
from ..metrics.recalibration import fit_line
from ..metrics.sampling import Sampling
from ..metrics.sets import mean_gap_by_class, worst_gap_by_size
from .outcomes import Outcomes, Scored
from .records import Change, DecisionFigures, ForeignFigures, ProbabilityFigures, SetFigures


def rate_of(happened: Array, sampling: Sampling) -> Interval:
    """How often something happened, with its 95% interval."""
    events, trials = sampling.counts(np.ones(len(happened), bool), happened)
    _, low, high = binomial_interval(min(events, trials), trials) if trials else (0, 0, 1)
    return Interval(sampling.mean(happened), low, high)


def probability_figures(
    scored: Scored, bins: int = 15, two_classes: bool = False
) -> ProbabilityFigures:
    """Accuracy, calibration and proper scores. AUC ranks `forecast` against `happened`."""
    groups = equal_width(scored.confidence, bins)
    table = Bins.of(groups, scored.confidence, scored.correct, scored.weight)
    _, trials = scored.weighting.counts_by(groups, scored.correct)
    figures: ProbabilityFigures = {
        "rows": len(scored),
        "accuracy": scored.mean(scored.correct),
        "confidence": scored.mean(scored.confidence),
        "ece": table.mean_gap(),
        "ece_floor": table.chance_gap(None if scored.weighting.is_simple else trials[trials > 0]),
        "nll": scored.mean(scored.nll),
        "brier": scored.mean(scored.brier),
    }
    ranks = scored.forecast if scored.odds is None else scored.odds
    if 0 < scored.mean(scored.happened) < 1:
        figures["auc"] = separation(ranks, scored.happened, scored.weight)
    if two_classes:
        _add_event_figures(figures, scored, ranks)
    return figures


def _add_event_figures(figures: ProbabilityFigures, scored: Scored, odds: Array) -> None:
    figures["events"], figures["forecast_rate"] = (
        int(scored.happened.sum()),
        scored.mean(scored.forecast),
    )
    rate = rate_of(scored.happened, scored.weighting)
    figures["event_rate"], figures["event_rate_low"], figures["event_rate_high"] = rate
    if rate.estimate:
        figures["average_precision"] = mean_precision(odds, scored.happened, scored.weight)
    if line := fit_line(odds, scored.happened, scored.weighting):
        slope, intercept = line
        figures["slope"], figures["slope_margin"] = slope.estimate, slope.high - slope.estimate
        figures["intercept"] = intercept.estimate
        figures["intercept_margin"] = intercept.high - intercept.estimate


def changes(before: Scored, after: Scored) -> dict[str, Change]:
    """The paired change in each mean, with the half-width of its 95% interval."""
    differences = {
        "accuracy": 1.0 * after.correct - before.correct,
        "nll": after.nll - before.nll,
        "brier": after.brier - before.brier,
    }
    paired = {name: after.weighting.mean_and_error(values) for name, values in differences.items()}
    return {
        name: {"change": mean, "margin": 1.96 * error} for name, (mean, error) in paired.items()
    }


def set_figures(sizes: Array, covered: Array, rows: Scored, alpha: float) -> SetFigures:
    """How well some prediction sets keep their promise, and at what size."""
    sampling, missed = rows.sampling, rate_of(~covered, rows.sampling)
    return {
        "alpha": alpha,
        "coverage": sampling.mean(covered),
        "coverage_low": 1 - missed.high,
        "coverage_high": 1 - missed.low,
        "mean_size": sampling.mean(sizes),
        "empty_rate": sampling.mean(sizes == 0),
        "single_rate": sampling.mean(sizes == 1),
        "class_coverage_gap": mean_gap_by_class(rows.label, covered, alpha, sampling.weights),
        "size_stratified_gap": worst_gap_by_size(sizes, covered, alpha, sampling.weights),
    }


def decision_figures(outcomes: Outcomes) -> DecisionFigures:
    """How many rows were accepted or flagged, and how often an accepted one was wrong."""
    sampling, accept = outcomes.sampling, outcomes.accept
    figures: DecisionFigures = {
        "accepted_rate": sampling.mean(accept),
        "unfamiliar_rate": sampling.mean(outcomes.unfamiliar),
    }
    if accept.any():
        figures["accepted_error"] = sampling[accept].mean(~outcomes.correct[accept])
    return figures


def unfamiliar_figures(familiar: Outcomes, strange: Outcomes, has_energy: bool) -> ForeignFigures:
    """How the bundle treats rows from outside its distribution."""
    figures: ForeignFigures = {
        "rows": len(strange),
        "mean_size": float(strange.size.mean()),
        "empty_rate": float((strange.size == 0).mean()),
        "accepted_rate": float(strange.accept.mean()),
        "unfamiliar_rate": float(strange.unfamiliar.mean()),
    }
    if has_energy:
        energy = np.concatenate([familiar.energy, strange.energy])
        is_strange = np.arange(len(energy)) >= len(familiar)
        figures["energy_auroc"] = separation(energy, is_strange, np.ones(len(energy)))
    return figures
