"""One pass over the test rows, and all that the report says about them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np

from ..bundle import Bundle
from ..calibrators.auto import Auto
from ..core.numerics import Array, at_labels
from ..core.rows import Rows
from ..promises.coverage import Coverage
from . import curves, figures, groups
from .outcomes import NO_CLUSTER, Outcomes, Scored, calibrate_rows, observe, score_raw
from .records import (
    EVALUATION_FORMAT,
    BundleFacts,
    EvaluationRecord,
    GroupTable,
    Headline,
    SetFigures,
)

_DESCRIBED_ROWS = 20_000


@dataclass(frozen=True)
class _Pass:
    """What is kept of the test rows."""

    before: Scored
    after: Outcomes
    ranks: Array
    """The true label's rank among the calibrated probabilities."""
    segments: dict[str, Array]
    """Each row's place among the `segment_names` of each column."""
    segment_names: dict[str, dict[str, int]]
    first_rows: Rows


def _run(bundle: Bundle, batches: Iterable[Rows]) -> _Pass:
    before, after, ranks, first = [], [], [], None
    segments: dict[str, list[Array]] = defaultdict(list)
    names: dict[str, dict[str, int]] = defaultdict(dict)
    for rows in batches:
        first = first or rows[:_DESCRIBED_ROWS]
        calibrated = calibrate_rows(bundle, rows)
        before.append(score_raw(rows))
        after.append(observe(bundle, rows, calibrated))
        true = at_labels(calibrated.probabilities, rows.labels)[:, None]
        ranks.append(1 + (calibrated.probabilities > true).sum(1, dtype=np.int32))
        for column, values in rows.segments.items():
            distinct, which = np.unique(values, return_inverse=True)
            known = names[column]
            numbers = [known.setdefault(str(name), len(known)) for name in distinct]
            segments[column].append(np.array(numbers, np.int32)[which])
    joined = {column: np.concatenate(parts) for column, parts in segments.items()}
    scored = Scored.join(before), Outcomes.join(after)
    return _Pass(*scored, np.concatenate(ranks), joined, names, first or rows)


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
    seen = _run(bundle, batches)
    before, after, first = seen.before, seen.after, seen.first_rows
    sets = [_set_figures(after, alpha) for alpha in bundle.sets.alphas]
    evaluation: EvaluationRecord = {
        "format_version": EVALUATION_FORMAT.version,
        "uncalibrated": figures.probability_figures(before, bins),
        "calibrated": figures.probability_figures(after, bins),
        "promises": [audit.as_data() for audit in after.audits(bundle.promises)],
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
            first.logits, bundle.calibrated_logits(first.logits, first.features)
        ),
        "sizes": curves.by_range(after.size, after),
        "ranks": curves.by_range(seen.ranks, after),
        "classes": groups.class_table(after, bundle.classes),
        "clusters": _clusters(bundle, seen),
        "segments": {
            column: groups.group_table(
                seen.segments[column], list(names), before, after, bundle.classes
            )
            for column, names in seen.segment_names.items()
        },
    }
    if out_of_distribution is not None:
        outcomes = Outcomes.join(observe(bundle, rows) for rows in out_of_distribution)
        evaluation["out_of_distribution"] = figures.unfamiliar_figures(
            after, outcomes, bundle.novelty.has_energy_
        )
    return evaluation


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
    return figures.set_figures(tally.price, ~tally.failed, outcomes.label, alpha)


def _clusters(bundle: Bundle, seen: _Pass) -> GroupTable | None:
    clusters, first = seen.after.cluster, seen.first_rows
    if clusters[0] == NO_CLUSTER or first.features is None:
        return None
    names = [str(number) for number in range(clusters.max() + 1)]
    table = groups.group_table(clusters, names, seen.before, seen.after, bundle.classes)
    if first.schema.feature_names and first.schema.feature_kind != "leaves":
        for group in table["groups"]:
            inside = clusters[: len(first)] == int(group["name"])
            group["features"] = groups.standout_features(
                first.features, inside, first.schema.feature_names
            )
    return table


def _describe(bundle: Bundle) -> BundleFacts:
    calibrator, escalation = bundle.calibrator, bundle.escalation
    return {
        "classes": len(bundle.classes),
        "positive": bundle.classes[1] if len(bundle.classes) == 2 else None,
        "scores": bundle.schema.scores,
        "precision": bundle.schema.precision,
        "method": bundle.method,
        "selection": calibrator.selection_ if isinstance(calibrator, Auto) else None,
        "keeps_prediction": calibrator.keeps_prediction,
        "needs_features": bundle.needs_features,
        "recipes": [str(bundle.sets.recipe(alpha)) for alpha in bundle.sets.alphas],
        "per": bundle.per,
        "conformal_rows": bundle.sets.rows_,
        "set_notes": bundle.sets.notes_,
        "escalation": escalation.explain(),
        "max_error": escalation.max_error,
        "threshold": escalation.threshold_ if math.isfinite(escalation.threshold_) else None,
        "false_alarm_rate": bundle.novelty.false_alarm_rate if bundle.novelty.has_energy_ else None,
        "warnings": list(bundle.notes),
    }
