"""The metrics of some outcomes, and the points of each plot."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...core.numerics import Array, at_labels
from ...core.rows import Rows
from ...core.statistics.calibration import Bins, equal_mass_edges, equal_width, fit_line
from ...core.statistics.intervals import Interval, binomial_interval
from ...core.statistics.metrics import (
    auc_of_scores,
    average_precision_of_scores,
    mean_gap_by_class,
    worst_gap_by_size,
)
from ...core.statistics.sampling import Sampling
from ...model.bundle.bundle import Bundle
from ...model.bundle.evaluation import (
    Band,
    BundleFacts,
    CascadePoint,
    Change,
    CostFigures,
    Counting,
    DecisionFigures,
    OutOfDistributionFigures,
    ProbabilityFigures,
    RangeFigures,
    ReliabilityPoint,
    RiskPoint,
    SetFigures,
    TemperaturePoint,
)
from ...model.promises.actions import Actions
from ...model.promises.costs import REVIEW
from .outcomes import Outcomes, Scored

_RANGE_ENDS = np.array([0, 1, 2, 3, 4, 5, 10, 20, 50, 100, 300, 1000])
_RISK_POINTS = 100
_GAP_BINS = 12
_EVENT_BINS = 10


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
        "ece_floor": table.noise_floor(None if scored.weighting.is_simple else trials[trials > 0]),
        "nll": scored.mean(scored.nll),
        "brier": scored.mean(scored.brier),
    }
    ranks = scored.forecast if scored.odds is None else scored.odds
    if 0 < scored.mean(scored.happened) < 1:
        figures["auc"] = auc_of_scores(ranks, scored.happened, scored.weight)
    if two_classes:
        _add_event_figures(figures, scored, ranks)
    return figures


def _add_event_figures(figures: ProbabilityFigures, scored: Scored, odds: Array) -> None:
    figures["events"] = int(scored.happened.sum())
    figures["forecast_rate"] = scored.mean(scored.forecast)
    rate = _rate(scored.happened, scored.weighting)
    figures["event_rate"], figures["event_rate_low"], figures["event_rate_high"] = rate
    if rate.estimate:
        figures["average_precision"] = average_precision_of_scores(
            odds, scored.happened, scored.weight
        )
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
    """The coverage and the size of some prediction sets."""
    sampling, missed = rows.sampling, _rate(~covered, rows.sampling)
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


def out_of_distribution_figures(
    inside: Outcomes, outside: Outcomes, has_energy: bool
) -> OutOfDistributionFigures:
    """The sets and decisions of out-of-distribution rows, and how well energy detects them."""
    figures: OutOfDistributionFigures = {
        "rows": len(outside),
        "mean_size": float(outside.size.mean()),
        "empty_rate": float((outside.size == 0).mean()),
        "accepted_rate": float(outside.accept.mean()),
        "unfamiliar_rate": float(outside.unfamiliar.mean()),
    }
    if has_energy:
        energy = np.concatenate([inside.energy, outside.energy])
        is_outside = np.arange(len(energy)) >= len(inside)
        figures["energy_auroc"] = auc_of_scores(energy, is_outside, np.ones(len(energy)))
    return figures


def bands(outcomes: Outcomes, actions: Sequence[str], positive: int | None) -> list[Band]:
    """Each action that some row gets. With two classes, from the negative to the positive."""
    review, sampling, records = actions.index(REVIEW), outcomes.sampling, []
    numbers = range(len(actions))
    for action in numbers if positive is None else (1 - positive, *numbers[review:], positive):
        if not (inside := np.asarray(outcomes.action == action)).any():
            continue
        events = outcomes.label == (action if positive is None else positive)
        rate = (
            _rate(events[inside], sampling[inside])
            if positive is not None or action < review
            else None
        )
        records.append(
            Band(
                action=actions[action],
                rows=int(inside.sum()),
                share=sampling.mean(inside),
                event_rate=rate.estimate if rate else None,
                low=rate.low if rate else None,
                high=rate.high if rate else None,
                share_of_events=sampling[events].mean(inside[events]) if events.any() else None,
            )
        )
    return records


def costs(
    outcomes: Outcomes,
    raw_actions: Array,
    rule: Actions,
    positive: int | None,
    amounts: Mapping[str, Array],
) -> CostFigures:
    """The mean cost of the bundle's actions, of the model's own, and of doing nothing."""

    def mean_cost(actions: Array | int) -> float:
        return outcomes.weighting.mean(rule.cost_of(outcomes.label, actions, amounts))

    mean, error = outcomes.weighting.mean_and_error(np.asarray(outcomes.cost))
    constant = range(len(rule.matrix_)) if positive is None else [1 - positive]
    return CostFigures(
        bundle=mean,
        margin=1.96 * error,
        uncalibrated=mean_cost(raw_actions),
        nothing=min(map(mean_cost, constant)),
    )


def cascade_curve(scored: Scored, fallback_errors: Array) -> list[CascadePoint]:
    """The total error, as more and more of the least confident rows go to the second model."""
    order, weights = np.argsort(scored.confidence), scored.sampling.weigh(np.ones(len(scored)))
    weights, rising = weights / weights.sum(), scored.confidence[order]
    change = weights * (1.0 * fallback_errors - ~scored.correct)
    deferred, changes = (np.append(0, np.cumsum(values[order])) for values in (weights, change))
    ends = np.searchsorted(rising, np.quantile(rising, np.linspace(0, 1, _RISK_POINTS)), "right")
    alone = float(weights @ ~scored.correct)
    return [
        CascadePoint(deferred=float(deferred[end]), error=alone + float(changes[end]))
        for end in np.unique([0, *ends])
    ]


def reliability(scored: Scored, bins: int) -> list[ReliabilityPoint]:
    """Accuracy against confidence, in equal bins."""
    return _reliability_points(
        equal_width(scored.confidence, bins), scored.confidence, scored.correct, scored
    )


def event_reliability(scored: Scored) -> list[ReliabilityPoint]:
    """The positive class's rate against its forecast.

    Each bin has an equal share of the rows and the expected events together. Bins of equal rows
    would put nearly every rare event in the last one.
    """
    forecast, weight = scored.forecast, scored.weight.astype(np.float64)
    rarer = forecast if scored.mean(forecast) < 0.5 else 1 - forecast
    mass = weight * (1 + rarer / max(scored.mean(rarer), 1e-300))
    rarer_rows = min(scored.happened.sum(), (~scored.happened).sum())
    edges = equal_mass_edges(forecast, mass, int(np.clip(rarer_rows // 5, 4, _EVENT_BINS)))
    return _reliability_points(np.searchsorted(edges, forecast), forecast, scored.happened, scored)


def _reliability_points(
    bins: Array, forecast: Array, happened: Array, scored: Scored
) -> list[ReliabilityPoint]:
    table, points = Bins.of(bins, forecast, happened, scored.weight), []
    used = np.bincount(bins, scored.weight) > 0
    rows = np.bincount(bins)[used] if scored.is_sampled else table.weight
    trials = scored.weighting.counts_by(bins, happened)[1][used]
    for count, size, predicted, rate in np.column_stack(
        [rows, trials, table.forecast, table.observed]
    ).tolist():
        low, high = rate_bounds(rate * size, size)
        points.append(
            ReliabilityPoint(confidence=predicted, accuracy=rate, rows=count, low=low, high=high)
        )
    return points


def risk_coverage(scored: Scored) -> list[RiskPoint]:
    """The error among accepted rows as the confidence threshold falls."""
    order, weights = np.argsort(-scored.confidence), scored.sampling.weigh(np.ones(len(scored)))
    falling, accepted = -scored.confidence[order], np.cumsum(weights[order])
    errors = np.cumsum((weights * ~scored.correct)[order])
    places = np.searchsorted(accepted, np.linspace(0, accepted[-1], _RISK_POINTS + 1)[1:])
    return [
        {
            "accepted": float(accepted[last] / accepted[-1]),
            "error": float(errors[last] / accepted[last]),
            "threshold": float(-falling[last]),
        }
        for last in np.unique(np.searchsorted(falling, falling[places], side="right") - 1)
    ]


def by_range(counts: Array, outcomes: Outcomes) -> list[RangeFigures]:
    """Coverage and set size in each range of a count: 0, 1, ..., 5, 6-10, 11-20 and so on."""
    ranges, records = np.searchsorted(_RANGE_ENDS, counts), []
    for number in np.flatnonzero(np.bincount(ranges)):
        inside = ranges == number
        low, high = counts[inside].min(), counts[inside].max()
        records.append(
            RangeFigures(
                range=f"{low}" if low == high else f"{low}–{high}",
                rows=int(inside.sum()),
                coverage=outcomes.sampling[inside].mean(outcomes.covered[inside]),
                mean_size=outcomes.sampling[inside].mean(outcomes.size[inside]),
            )
        )
    return records


def temperature_by_gap(logits: Array, calibrated: Array) -> list[TemperaturePoint]:
    """The calibrator's effective temperature: the top two logits' gap before, divided by after."""
    first = logits.argmax(axis=1)
    second = np.where(np.arange(logits.shape[1]) == first[:, None], -np.inf, logits).argmax(axis=1)
    with np.errstate(invalid="ignore"):
        before, after = (at_labels(z, first) - at_labels(z, second) for z in (logits, calibrated))
    kept = np.isfinite(before) & (before > 0) & (after > 0)
    gaps, temperatures = before[kept], before[kept] / after[kept]
    points = []
    for rows in filter(len, np.array_split(np.argsort(gaps), _GAP_BINS)):
        low, middle, high = np.quantile(temperatures[rows], [0.25, 0.5, 0.75]).tolist()
        if low:
            gap = float(np.median(gaps[rows]))
            points.append(TemperaturePoint(gap=gap, low=low, temperature=middle, high=high))
    return points


def counting(outcomes: Scored, some: Rows, cross_fitted: bool) -> Counting:
    """How the outcomes were weighted, grouped and held out, given some of their rows."""
    return Counting(
        weights=None if some.weights is None else some.schema.weight_kind,
        groups=None if outcomes.group is None else len(np.unique(outcomes.group)),
        cross_fitted=cross_fitted,
    )


def bundle_facts(bundle: Bundle) -> BundleFacts:
    """What the report says of a bundle, whatever its task."""
    calibrator, sets = bundle.calibrator, bundle.sets
    has_biases = bundle.correction and not bundle.correction.keep_prediction
    return {
        "classes": len(bundle.classes),
        "positive": bundle.positive,
        "scores": bundle.schema.scores,
        "precision": bundle.schema.precision,
        "method": bundle.method,
        "selection": getattr(calibrator, "selection_", None),
        "keeps_prediction": calibrator.keeps_prediction and not has_biases,
        "needs_features": bundle.needs_features,
        "segments": bundle.contract.segment_names,
        "corrects_segments": bool(calibrator.get_params().get("correct_segments", True)),
        "recipes": [str(sets.recipe(alpha)) for alpha in sets.alphas],
        "per": bundle.per,
        "conformal_rows": sets.rows_,
        "set_notes": sets.notes_,
        "warnings": list(bundle.notes),
        "weight_kind": bundle.schema.weight_kind,
    }


def rate_bounds(events: float, trials: float) -> tuple[float, float]:
    """The 95% interval of a rate, which is 0 to 1 if there are no trials."""
    return binomial_interval(min(events, trials), trials)[1:] if trials else (0, 1)


def _rate(happened: Array, sampling: Sampling) -> Interval:
    events, trials = sampling.counts(np.ones(len(happened), bool), happened)
    return Interval(sampling.mean(happened), *rate_bounds(events, trials))
