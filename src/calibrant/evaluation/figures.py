"""Single numbers that sum up some outcomes."""

import numpy as np

from ..core.numerics import Array
from ..metrics.binning import Bins, equal_width
from ..metrics.intervals import binomial_interval, mean_and_error
from ..metrics.probabilities import separation
from ..metrics.sets import mean_gap_by_class, worst_gap_by_size
from .outcomes import Outcomes, Scored
from .records import Change, DecisionFigures, ForeignFigures, ProbabilityFigures, SetFigures


def confidence_bins(scored: Scored, bins: int) -> Bins:
    """Confidence against accuracy, in equal bins."""
    groups = equal_width(scored.confidence, bins)
    return Bins.of(groups, scored.confidence, scored.correct, scored.weight)


def probability_figures(scored: Scored, bins: int = 15) -> ProbabilityFigures:
    """Accuracy, calibration and proper scores. AUC ranks `forecast` against `happened`."""
    table = confidence_bins(scored, bins)
    figures: ProbabilityFigures = {
        "rows": len(scored),
        "accuracy": scored.mean(scored.correct),
        "confidence": scored.mean(scored.confidence),
        "ece": table.mean_gap(),
        "ece_floor": table.chance_gap(),
        "nll": scored.mean(scored.nll),
        "brier": scored.mean(scored.brier),
    }
    if 0 < scored.mean(scored.happened) < 1:
        figures["auc"] = separation(scored.forecast, scored.happened, scored.weight)
    return figures


def changes(before: Scored, after: Scored) -> dict[str, Change]:
    """The paired change in each mean, with the half-width of its 95% interval."""
    differences = {
        "accuracy": 1.0 * after.correct - before.correct,
        "nll": after.nll - before.nll,
        "brier": after.brier - before.brier,
    }
    paired = {name: mean_and_error(values, after.weight) for name, values in differences.items()}
    return {
        name: {"change": mean, "margin": 1.96 * error} for name, (mean, error) in paired.items()
    }


def set_figures(sizes: Array, covered: Array, labels: Array, alpha: float) -> SetFigures:
    """How well some prediction sets keep their promise, and at what size."""
    coverage, low, high = binomial_interval(int(covered.sum()), len(covered))
    return {
        "alpha": alpha,
        "coverage": coverage,
        "coverage_low": low,
        "coverage_high": high,
        "mean_size": float(sizes.mean()),
        "empty_rate": float((sizes == 0).mean()),
        "single_rate": float((sizes == 1).mean()),
        "class_coverage_gap": mean_gap_by_class(labels, covered, alpha),
        "size_stratified_gap": worst_gap_by_size(sizes, covered, alpha),
    }


def decision_figures(outcomes: Outcomes) -> DecisionFigures:
    """How many rows were accepted or flagged, and how often an accepted one was wrong."""
    figures: DecisionFigures = {
        "accepted_rate": float(outcomes.accept.mean()),
        "unfamiliar_rate": float(outcomes.unfamiliar.mean()),
    }
    if outcomes.accept.any():
        figures["accepted_error"] = float(1 - outcomes.correct[outcomes.accept].mean())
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
