"""All that the report says about a bundle on some labelled rows."""

import math
from collections.abc import Iterable
from typing import cast

import numpy as np

from ..bundle import Bundle
from ..calibrators.auto import Auto
from ..core.rows import Rows
from ..promises.coverage import Coverage
from . import actions, curves, figures, findings, gaps, groups
from .outcomes import NO_CLUSTER, Outcomes, observe
from .records import (
    EVALUATION_FORMAT,
    BundleFacts,
    Counting,
    EvaluationRecord,
    GroupTable,
    Headline,
    SetFigures,
)
from .scoring_pass import ScoringPass


def evaluate(
    bundle: Bundle,
    batches: Iterable[Rows],
    bins: int = 15,
    out_of_distribution: Iterable[Rows] | None = None,
) -> EvaluationRecord:
    """Score a bundle on labelled rows, and on out-of-distribution ones if there are any.

    Args:
        bundle: The bundle to score.
        batches: Labelled rows that it has not learned from, as `stream_rows` yields them.
        bins: The bins of ECE and of the reliability diagram.
        out_of_distribution: Batches that it ought to flag as unfamiliar. They need no labels.

    Returns:
        The figures as JSON: what goes in `reports/evaluation.json`.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, fit, pipeline
        >>> logits, labels = example_scores(500)
        >>> np.savez("scores.npz", logits=logits, labels=labels)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> bundle = fit(*example_scores(seed=1), methods=["temperature"])
        >>> pipeline.evaluate(bundle, pipeline.stream_rows(path))["calibrated"]["rows"]
        500
    """
    evaluation, after = _summarise(
        bundle, ((bundle, rows) for rows in batches), bins, cross_fitted=False
    )
    if out_of_distribution is not None:
        outcomes = Outcomes.join(observe(bundle, rows) for rows in out_of_distribution)
        evaluation["out_of_distribution"] = figures.unfamiliar_figures(
            after, outcomes, bundle.novelty.has_energy_
        )
    return evaluation


def evaluate_cross_fitted(
    bundle: Bundle, folds: Iterable[tuple[Bundle, Rows]], bins: int
) -> EvaluationRecord:
    """The same for a bundle that used every row, from those that were each fitted without some."""
    return _summarise(bundle, folds, bins, cross_fitted=True)[0]


def _summarise(
    bundle: Bundle, batches: Iterable[tuple[Bundle, Rows]], bins: int, cross_fitted: bool
) -> tuple[EvaluationRecord, Outcomes]:
    positive = bundle.schema.positive(bundle.class_prior)
    has_event = positive is not None and bundle.schema.scores != "confidence"
    seen = ScoringPass.over(batches, positive)
    before, after, first = seen.before, seen.after, seen.first_rows
    sets = [_set_figures(after, alpha) for alpha in bundle.sets.alphas]
    evaluation: EvaluationRecord = {
        "format_version": EVALUATION_FORMAT.version,
        "verdict": {"trust": "unknown", "text": ""},
        "findings": [],
        "counting": _counting(after, first, cross_fitted),
        "uncalibrated": figures.probability_figures(before, bins, has_event),
        "calibrated": figures.probability_figures(after, bins, has_event),
        "promises": [audit.as_data() for audit in after.audits(bundle.promises)],
        "trade_offs": [audit.as_data() for audit in seen.alternatives],
        "bands": actions.bands(after, bundle.classes, positive)
        if has_event or bundle.actions
        else [],
        "conformal": sets[0],
        "decisions": figures.decision_figures(after),
        "changes": figures.changes(before, after),
        "alphas": sets,
        "bundle": _describe(bundle),
        "reliability": {
            "uncalibrated": curves.reliability(before, bins),
            "calibrated": curves.reliability(after, bins),
        },
        "risk_coverage": curves.risk_coverage(after),
        "temperature": curves.temperature_by_gap(
            first.logits, bundle.calibrated_logits(first.logits, first.features, first.segments)
        ),
        "sizes": curves.by_range(after.size, after),
        "ranks": curves.by_range(seen.ranks, after),
        "classes": groups.class_table(after, bundle.classes, bundle.sets.alphas[0]),
        "clusters": _clusters(bundle, seen),
        "segments": {
            column: groups.group_table(
                seen.segments[column], list(names), before, after, bundle.classes
            )
            for column, names in seen.segment_names.items()
        },
    }
    if seen.subgroups is not None and seen.one_map is not None:
        evaluation["subgroups"] = groups.subgroup_table(
            seen.subgroups, seen.subgroup_names, before, seen.one_map, after, bundle.classes
        )
    if has_event:
        sides = {"uncalibrated": before, "calibrated": after}
        evaluation["event_reliability"] = {k: curves.event_reliability(v) for k, v in sides.items()}
    if bundle.actions and seen.raw_actions is not None:
        evaluation["costs"] = actions.costs(
            after, seen.raw_actions, bundle.actions.matrix_, positive
        )
    overall = gaps.each_view(np.zeros(len(after), np.int64), 1, after, has_event)
    worth = (
        min(float(overall[-1].trials[0]), len(after))
        if after.group is not None or after.is_sampled
        else len(after)
    )
    evaluation["verdict"], evaluation["findings"] = findings.judge(
        evaluation, gaps.worst(overall, 0), worth
    )
    return evaluation, after


def _counting(rows: Outcomes, first: Rows, cross_fitted: bool) -> Counting:
    return Counting(
        weights=None if first.weights is None else first.schema.weight_kind,
        groups=None if rows.group is None else len(np.unique(rows.group)),
        cross_fitted=cross_fitted,
    )


def headline(evaluation: EvaluationRecord) -> Headline:
    """The single numbers of an evaluation: what goes in `reports/metrics.json`.

    Args:
        evaluation: What `pipeline.evaluate` returned.

    Example:
        >>> import calibrant
        >>> from calibrant import pipeline
        >>> bundle = calibrant.fit(*calibrant.example_scores(), methods=["temperature"])
        >>> list(pipeline.headline(bundle.evaluation))
        ['uncalibrated', 'calibrated', 'conformal', 'decisions']
    """
    kept = {key: value for key, value in evaluation.items() if key in Headline.__annotations__}
    return cast(Headline, kept)


def _set_figures(outcomes: Outcomes, alpha: float) -> SetFigures:
    tally = outcomes.tally(Coverage(alpha))
    return figures.set_figures(tally.price, ~tally.failed, outcomes, alpha)


def _clusters(bundle: Bundle, seen: ScoringPass) -> GroupTable | None:
    clusters, first = seen.after.cluster, seen.first_rows
    if clusters[0] == NO_CLUSTER or first.features is None:
        return None
    names = [str(number) for number in range(clusters.max() + 1)]
    table = groups.group_table(clusters, names, seen.before, seen.after, bundle.classes)
    if first.schema.feature_names and first.schema.feature_kind != "leaves":
        amounts, titles = first.features, list(first.schema.feature_names)
        if bundle.clustering and (scaling := bundle.clustering.scaling):
            amounts, titles = scaling.apply(amounts), groups.scaled_names(scaling, bundle.schema)
        for group in table["groups"]:
            inside = clusters[: len(first)] == int(group["name"])
            group["features"] = groups.standout_features(amounts, inside, titles)
    return table


def _describe(bundle: Bundle) -> BundleFacts:
    calibrator, escalation = bundle.calibrator, bundle.escalation
    has_biases = bundle.correction and not bundle.correction.keep_prediction
    unmet = bundle.actions.out_of_reach() if bundle.actions else []
    return {
        "classes": len(bundle.classes),
        "positive": bundle.positive,
        "scores": bundle.schema.scores,
        "precision": bundle.schema.precision,
        "method": bundle.method,
        "selection": calibrator.selection_ if isinstance(calibrator, Auto) else None,
        "keeps_prediction": calibrator.keeps_prediction and not has_biases,
        "needs_features": bundle.needs_features,
        "segments": bundle.contract.segment_names,
        "corrects_segments": bool(calibrator.get_params().get("correct_segments", True)),
        "recipes": [str(bundle.sets.recipe(alpha)) for alpha in bundle.sets.alphas],
        "per": bundle.per,
        "conformal_rows": bundle.sets.rows_,
        "set_notes": bundle.sets.notes_,
        "escalation": escalation.explain(),
        "max_error": escalation.max_error,
        "threshold": escalation.threshold_ if math.isfinite(escalation.threshold_) else None,
        "false_alarm_rate": bundle.novelty.false_alarm_rate if bundle.novelty.has_energy_ else None,
        "warnings": list(bundle.notes),
        "has_actions": bundle.actions is not None,
        "out_of_reach": [[name, bundle.classes[place]] for name, place in unmet],
        "weight_kind": bundle.schema.weight_kind,
    }
