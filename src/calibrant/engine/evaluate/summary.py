"""Assembling a bundle's evaluation, from one pass over some labelled rows."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np

from ...core.inputs.plausibility import Plausibility
from ...core.numerics import Array, at_own_labels, softmax
from ...core.rows import Rows
from ...model.bundle.bundle import Bundle, has_default_limit
from ...model.bundle.evaluation import (
    EVALUATION_FORMAT,
    BundleFacts,
    EvaluationRecord,
    GroupTable,
    Headline,
    SetFigures,
)
from ...model.promises.base import Promise, PromiseTest, Tally
from ...model.promises.cascade import fallback_errors, is_logged
from ...model.promises.coverage import Coverage
from ...model.promises.evidence import Calibrated
from . import figures, findings, groups, multilabel
from .outcomes import NO_CLUSTER, Outcomes, Scored, calibrate_rows, join, observe, score, score_raw

_DESCRIBED_ROWS = 20_000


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
    scored = ((bundle, rows) for rows in batches)
    return _summarise(bundle, scored, bins, out_of_distribution, cross_fitted=False)


def evaluate_cross_fitted(
    bundle: Bundle,
    folds: Iterable[tuple[Bundle, Rows]],
    bins: int,
    out_of_distribution: Iterable[Rows] | None = None,
) -> EvaluationRecord:
    """Evaluate a bundle fitted on every row, from each fold's bundle and its held-out rows."""
    return _summarise(bundle, folds, bins, out_of_distribution, cross_fitted=True)


def headline(evaluation: EvaluationRecord) -> Headline:
    """The scalar metrics of an evaluation: what goes in `reports/metrics.json`.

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


@dataclass(frozen=True)
class _ScoringPass:
    """What is kept of the test rows."""

    before: Scored
    after: Outcomes
    ranks: Array
    """The true label's rank among the calibrated probabilities."""
    raw_actions: Array | None
    """The cheapest action by the model's own probabilities, if there are costs."""
    amounts: dict[str, Array]
    fallback_errors: Array | None
    has_fallback: Array
    segments: dict[str, Array]
    """Each row's index in the `segment_names` of each column."""
    segment_names: dict[str, dict[str, int]]
    subgroups: Array | None
    """Each row's index in the `subgroup_names`, if the fit found any."""
    globally: Scored | None
    """The scores of the global calibrator that the subgroups are compared with."""
    subgroup_names: list[str]
    first_rows: Rows
    alternatives: list[PromiseTest]
    """The promises at other targets, on the first batches."""
    plausibility: Plausibility

    @classmethod
    def over(cls, batches: Iterable[tuple[Bundle, Rows]], positive: int | None) -> Self:
        """Score each batch with the bundle that comes with it."""
        kept, tallies, first, seen = [], [], None, 0
        names: dict[str, dict[str, int]] = defaultdict(dict)
        promises: dict[object, Promise] = {}
        described: dict[str, int] = {}
        plausibility = None
        for bundle, rows in batches:
            (plausibility := plausibility or Plausibility(rows.schema)).add(rows)
            first, calibrated = first or rows[:_DESCRIBED_ROWS], calibrate_rows(bundle, rows)
            true = at_own_labels(calibrated.probabilities, rows.labels, 0)[:, None]
            rule = bundle.actions
            kept.append(
                {
                    "before": score_raw(rows).about(positive),
                    "after": observe(bundle, rows, calibrated, is_capped=True).about(positive),
                    "ranks": 1 + (calibrated.probabilities > true).sum(1, dtype=np.int32),
                    "raw_actions": rule.cheapest(softmax(rows.logits), rows.extra)
                    if rule and rule.costs
                    else None,
                    "amounts": {name: rows.extra[name] for name in bundle.contract.cost_columns},
                    "fallback_errors": fallback_errors(calibrated, rows.labels),
                    "has_fallback": is_logged(calibrated),
                    "segments": {
                        c: _numbered(values, names[c]) for c, values in rows.segments.items()
                    },
                    **_subgroups(bundle, rows, positive, described),
                }
            )
            if seen < _DESCRIBED_ROWS:
                tallies.append(_alternatives(bundle, calibrated, rows.labels, promises))
            seen += len(rows)
        columns, tests = join(kept), []
        for key, tally in join(tallies).items():
            inside, sampling = np.ones(len(tally.price), bool), columns["after"].sampling
            tests.append(
                PromiseTest.of(promises[key], tally, inside, sampling=sampling[: len(inside)])
            )
        return cls(
            **columns,
            segment_names=names,
            subgroup_names=list(described),
            first_rows=first or rows,
            alternatives=tests,
            plausibility=plausibility or Plausibility(rows.schema),
        )


def _numbered(values: Array, known: dict[str, int]) -> Array:
    distinct, which = np.unique(values, return_inverse=True)
    return np.array([known.setdefault(str(name), len(known)) for name in distinct], np.int32)[which]


def _subgroups(
    bundle: Bundle, rows: Rows, positive: int | None, known: dict[str, int]
) -> dict[str, object]:
    if (found := bundle.subgroups) is None or rows.features is None:
        return {"subgroups": None, "globally": None}
    places = _numbered(np.array(found.names(bundle.schema)), known)
    logits = found.map_.transform(rows.logits, None)
    globally = score(logits, softmax(logits), rows).about(positive)
    return {"subgroups": places[found.predict(rows.features)], "globally": globally}


def _alternatives(
    bundle: Bundle, rows: Calibrated, labels: Array, promises: dict[object, Promise]
) -> dict[object, Tally]:
    tallies: dict[object, Tally] = {}
    for kind, rule in bundle.rules.items():
        for promise, decided in kind.alternatives(rule, rows):
            promises[promise.key] = promise
            tallies[promise.key] = promise.tally(decided, rows, labels)
    return tallies


def _summarise(
    bundle: Bundle,
    batches: Iterable[tuple[Bundle, Rows]],
    bins: int,
    out_of_distribution: Iterable[Rows] | None,
    cross_fitted: bool,
) -> EvaluationRecord:
    if bundle.schema.is_multilabel:
        return multilabel.summarise(bundle, batches, bins, cross_fitted)
    positive = bundle.schema.positive(bundle.class_prior)
    has_event = positive is not None and bundle.schema.scores != "confidence"
    has_bands = has_event or bool(bundle.actions or bundle.cascade)
    seen = _ScoringPass.over(batches, positive)
    before, after, first = seen.before, seen.after, seen.first_rows
    sides = {"uncalibrated": before, "calibrated": after}
    sets = [_set_figures(after, alpha) for alpha in bundle.sets.alphas]
    evaluation: EvaluationRecord = {
        "format_version": EVALUATION_FORMAT.version,
        "verdict": {"trust": "unknown", "text": ""},
        "findings": [],
        "counting": figures.counting(after, first, cross_fitted),
        "uncalibrated": figures.probability_figures(before, bins, has_event),
        "calibrated": figures.probability_figures(after, bins, has_event),
        "promises": [test.as_data() for test in after.audits(bundle.promises)],
        "trade_offs": [test.as_data() for test in seen.alternatives],
        "bands": figures.bands(after, bundle.action_names, positive) if has_bands else [],
        "conformal": sets[0],
        "decisions": figures.decision_figures(after),
        "changes": figures.changes(before, after),
        "alphas": sets,
        "bundle": _bundle_facts(bundle),
        "reliability": {name: figures.reliability(side, bins) for name, side in sides.items()},
        "risk_coverage": figures.risk_coverage(after),
        "temperature": figures.temperature_by_gap(
            first.logits, bundle.calibrated_logits(first.logits, first.features, first.segments)
        ),
        "sizes": figures.by_range(after.size, after),
        "ranks": figures.by_range(seen.ranks, after),
        "classes": groups.class_table(after, bundle.classes, bundle.sets.alphas[0]),
        "clusters": _clusters(bundle, seen),
        "segments": {
            column: groups.group_table(
                seen.segments[column], list(names), before, after, bundle.classes
            )
            for column, names in seen.segment_names.items()
        },
    }
    if seen.subgroups is not None and seen.globally is not None:
        evaluation["subgroups"] = groups.subgroup_table(
            seen.subgroups, seen.subgroup_names, before, seen.globally, after, bundle.classes
        )
    if has_event:
        evaluation["event_reliability"] = {
            name: figures.event_reliability(side) for name, side in sides.items()
        }
    if bundle.actions and seen.raw_actions is not None:
        evaluation["costs"] = figures.costs(
            after, seen.raw_actions, bundle.actions, positive, seen.amounts
        )
    if bundle.cascade:
        second, known = seen.fallback_errors, seen.has_fallback
        evaluation["cascade"] = (
            []
            if second is None or not known.any()
            else figures.cascade_curve(after[known], second[known])
        )
    overall = groups.gaps_by_group(np.zeros(len(after), np.int64), 1, after, has_event)
    effective_size: float = len(after)
    if not after.weighting.is_simple:
        effective_size = min(float(overall[-1].trials[0]), len(after))
    evaluation["verdict"], evaluation["findings"] = findings.judge(
        evaluation,
        after,
        groups.worst_gap(overall, 0),
        effective_size,
        findings.gaps_by_amount(after, seen.amounts),
    )
    misreadings = list(seen.plausibility.misreadings())
    notes = [*findings.amounts_as_weights(after), *findings.other_classes(after, bundle.classes)]
    notes += (text for text in seen.plausibility.problems() if text not in misreadings)
    evaluation["findings"] += ({"severity": "note", "text": text} for text in notes)
    findings.allow_for_misreading(evaluation, misreadings)
    findings.allow_for_label_bias(evaluation, first.schema.label_bias)
    if out_of_distribution is not None:
        plain = replace(bundle, other_rules={})  # those rows need no amounts
        outcomes = Outcomes.join(observe(plain, rows) for rows in out_of_distribution)
        evaluation["out_of_distribution"] = figures.out_of_distribution_figures(
            after, outcomes, bundle.novelty.has_energy_
        )
    return evaluation


def _set_figures(outcomes: Outcomes, alpha: float) -> SetFigures:
    tally = outcomes.tally(Coverage(alpha))
    return figures.set_figures(tally.price, ~tally.failed, outcomes, alpha)


def _clusters(bundle: Bundle, seen: _ScoringPass) -> GroupTable | None:
    clusters, first = seen.after.cluster, seen.first_rows
    if clusters[0] == NO_CLUSTER or first.features is None:
        return None
    names = [str(number) for number in range(clusters.max() + 1)]
    table = groups.group_table(clusters, names, seen.before, seen.after, bundle.classes)
    if first.schema.feature_names and first.schema.feature_kind != "leaves":
        features, titles = first.features, list(first.schema.feature_names)
        if bundle.clustering and (scaling := bundle.clustering.scaling):
            features, titles = scaling.apply(features), groups.scaled_names(scaling, bundle.schema)
        for group in table["groups"]:
            inside = clusters[: len(first)] == int(group["name"])
            group["features"] = groups.distinctive_features(features, inside, titles)
    return table


def _bundle_facts(bundle: Bundle) -> BundleFacts:
    escalation, novelty = bundle.escalation, bundle.novelty
    unmet = bundle.actions.out_of_reach() if bundle.actions else []
    return figures.bundle_facts(bundle) | {
        "escalation": escalation.explain(),
        "max_error": escalation.max_error,
        "threshold": escalation.threshold_ if math.isfinite(escalation.threshold_) else None,
        "false_alarm_rate": novelty.false_alarm_rate if novelty.has_energy_ else None,
        "has_actions": bool(bundle.actions or bundle.cascade),
        "is_default_limit": has_default_limit(bundle),
        "out_of_reach": [[name, bundle.classes[place]] for name, place in unmet],
    }
