"""One pass over the test rows, and all that the report says about them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..bundle.bundle import Bundle
from ..calibrators.auto import Auto
from ..core.numerics import Array, at_labels
from .outcomes import NO_CLUSTER, Outcomes, Scored, observe, predict_rows, score_raw
from ..core.rows import Rows
from . import curves, figures, groups

_HEADLINE = ("uncalibrated", "calibrated", "conformal", "decisions", "out_of_distribution")
_DESCRIBED_ROWS = 20_000


@dataclass(frozen=True)
class _Pass:
    """What is kept of the test rows."""

    before: Scored
    after: Outcomes
    extra: dict[tuple[str, Any], Array]
    """More values per row: the label's rank, segment numbers, and the sets at each further α."""
    segment_names: dict[str, dict[str, int]]
    first_rows: Rows


def _run(bundle: Bundle, batches: Iterable[Rows]) -> _Pass:
    before, after, first = [], [], None
    extra: dict[tuple[str, Any], list[Array]] = defaultdict(list)
    names: dict[str, dict[str, int]] = defaultdict(dict)
    for rows in batches:
        first = first or rows[:_DESCRIBED_ROWS]
        prediction = predict_rows(bundle, rows)
        before.append(score_raw(rows))
        after.append(observe(bundle, rows, prediction))
        true = at_labels(prediction.probabilities, rows.labels)[:, None]
        extra["rank", None].append(1 + (prediction.probabilities > true).sum(1, dtype=np.int32))
        for alpha in bundle.sets.alphas[1:]:
            sets = predict_rows(bundle, rows, alpha).sets
            extra["size", alpha].append(sets.sum(axis=1, dtype=np.int32))
            extra["covered", alpha].append(at_labels(sets, rows.labels))
        for column, values in rows.segments.items():
            distinct, which = np.unique(values, return_inverse=True)
            known = names[column]
            numbers = [known.setdefault(str(name), len(known)) for name in distinct]
            extra["segment", column].append(np.array(numbers, np.int32)[which])
    joined = {key: np.concatenate(parts) for key, parts in extra.items()}
    return _Pass(Scored.join(before), Outcomes.join(after), joined, names, first or rows)


def evaluate(
    bundle: Bundle,
    batches: Iterable[Rows],
    bins: int = 15,
    out_of_distribution: Iterable[Rows] | None = None,
) -> dict[str, Any]:
    """Score a bundle on labelled rows, and on out-of-distribution ones if there are any."""
    seen = _run(bundle, batches)
    before, after, first = seen.before, seen.after, seen.first_rows
    sets = _sets_at_each_alpha(bundle, seen)
    evaluation = {
        "uncalibrated": figures.probability_figures(before, bins),
        "calibrated": figures.probability_figures(after, bins),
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
        "sizes": curves.by_range(after.size, coverage=after.covered),
        "ranks": curves.by_range(seen.extra["rank", None], mean_size=after.size),
        "classes": groups.class_table(after, bundle.classes),
        "clusters": _clusters(bundle, seen),
        "segments": {
            column: groups.group_table(
                seen.extra["segment", column], list(names), before, after, bundle.classes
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


def headline(evaluation: Mapping[str, Any]) -> dict[str, figures.Figures]:
    """The single numbers of an evaluation: what goes in `reports/metrics.json`."""
    return {key: evaluation[key] for key in _HEADLINE if key in evaluation}


def _sets_at_each_alpha(bundle: Bundle, seen: _Pass) -> list[figures.Figures]:
    after, (first, *others) = seen.after, bundle.sets.alphas
    return [
        figures.set_figures(after.size, after.covered, after.label, first),
        *(
            figures.set_figures(seen.extra["size", a], seen.extra["covered", a], after.label, a)
            for a in others
        ),
    ]


def _clusters(bundle: Bundle, seen: _Pass) -> dict[str, Any] | None:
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


def _describe(bundle: Bundle) -> dict[str, Any]:
    calibrator, escalation = bundle.calibrator, bundle.escalation
    is_auto = isinstance(calibrator, Auto)
    return {
        "classes": len(bundle.classes),
        "positive": bundle.classes[1] if len(bundle.classes) == 2 else None,
        "scores": bundle.schema.scores,
        "precision": bundle.schema.precision,
        "method": getattr(calibrator, "chosen", calibrator.name),
        "selection": getattr(calibrator, "selection_", None) if is_auto else None,
        "keeps_prediction": calibrator.keeps_prediction,
        "needs_features": bundle.needs_features,
        "recipes": [str(bundle.sets.recipe(alpha)) for alpha in bundle.sets.alphas],
        "per": bundle.sets_per or bundle.sets.by,
        "conformal_rows": bundle.sets.rows_,
        "set_notes": bundle.sets.notes_,
        "escalation": escalation.explain(),
        "max_error": escalation.max_error,
        "threshold": escalation.threshold_ if math.isfinite(escalation.threshold_) else None,
        "false_alarm_rate": bundle.novelty.false_alarm_rate if bundle.novelty.has_energy_ else None,
        "warnings": list(bundle.notes),
    }
