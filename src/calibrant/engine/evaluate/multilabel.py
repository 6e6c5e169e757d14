"""A multi-label bundle's evaluation: by row, by label, and over all the labels of all the rows."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from ...core.errors import listed
from ...core.inputs.plausibility import MultilabelPlausibility
from ...core.numerics import Array, row_blocks
from ...core.rows import NO_LABEL, Rows
from ...core.statistics.sampling import Sampling
from ...model.bundle.bundle import Bundle
from ...model.bundle.evaluation import (
    EVALUATION_FORMAT,
    EvaluationRecord,
    Finding,
    Gap,
    LabelFigures,
    ReliabilityPoint,
    SetFigures,
    Verdict,
)
from ...model.bundle.multilabel import MultilabelBundle
from ...model.promises.base import Promise, PromiseTest
from ...model.promises.multilabel import LabelCoverage
from . import figures, findings, groups
from .outcomes import Outcomes, Scored, calibrate_rows, join, observe, score_raw

_EDGES = np.array([0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97])
_FEWEST_KNOWN = 30
_SIDES = ("uncalibrated", "calibrated")


def summarise(
    bundle: Bundle, batches: Iterable[tuple[Bundle, Rows]], bins: int, cross_fitted: bool
) -> EvaluationRecord:
    """Accuracy and ECE are those of each row's top label. NLL and Brier are summed over labels."""
    plausibility, totals, kept = MultilabelPlausibility(bundle.schema), np.zeros((7, 1)), []
    others: dict[object, Promise] = {}
    for own, batch in batches:
        plausibility.add(batch)
        for rows in (batch[block] for block in row_blocks(batch.logits.shape)):
            columns, sums = _score(own, rows, others)
            kept.append(columns)
            totals = totals + sums
    seen = join(kept)
    before, after = (seen[side].of_known_labels() for side in _SIDES)
    sides, everyone = dict(zip(_SIDES, (before, after), strict=True)), np.ones(len(after), bool)
    tests, top = after.audits(bundle.promises), figures.probability_figures
    sets = [_set_figures(after, test) for test in tests if isinstance(test.promise, LabelCoverage)]
    pooled = {side: _pooled(seen["bins"][side], after.weighting) for side in _SIDES}
    evaluation: EvaluationRecord = {
        "format_version": EVALUATION_FORMAT.version,
        "verdict": {"trust": "unknown", "text": ""},
        "findings": [],
        "counting": figures.counting(after, rows, cross_fitted),
        "uncalibrated": top(before, bins),
        "calibrated": top(after, bins),
        "promises": [test.as_data() for test in tests],
        "trade_offs": [
            PromiseTest.of(others[key], tally, everyone, sampling=after.sampling).as_data()
            for key, tally in seen["others"].items()
        ],
        "bands": [],
        "conformal": sets[0],
        "decisions": {"accepted_rate": after.sampling.mean(after.accept), "unfamiliar_rate": 0},
        "changes": figures.changes(before, after),
        "alphas": sets,
        "bundle": _facts(cast(MultilabelBundle, bundle)),
        "reliability": {name: figures.reliability(side, bins) for name, side in sides.items()},
        "event_reliability": {side: list(_points(*pooled[side])) for side in _SIDES},
        "risk_coverage": [],
        "temperature": [],
        "sizes": figures.by_range(after.size, after),
        "ranks": [],
        "classes": [],
        "labels": _label_table(totals, bundle.classes, after),
        "clusters": None,
        "segments": {},
    }
    for column, values in seen["segments"].items():
        names, which = np.unique(values, return_inverse=True)
        table = groups.group_table(
            which, names.tolist(), before, after, bundle.classes, by_top_label=True
        )
        evaluation["segments"][column] = table
    size = min(after.weighting.size(len(after)), len(after))
    known = totals[0] / after.weight.sum() * len(after)
    untested = [
        name
        for name, rows in zip(bundle.classes, known, strict=True)
        if rows < _FEWEST_KNOWN <= len(after)
    ]
    evaluation["verdict"], evaluation["findings"] = findings.judge(
        evaluation, after, _worst_gap(pooled["calibrated"][0], after), size
    )
    _allow_for_unknown(evaluation, untested, 1 - known.mean() / len(after))
    findings.allow_for_misreading(evaluation, plausibility.misreadings())
    findings.allow_for_label_bias(evaluation, rows.schema.label_bias or plausibility.bias())
    return evaluation


def _allow_for_unknown(evaluation: EvaluationRecord, untested: list[str], unknown: float) -> None:
    if unknown > 1e-6:
        text = (
            f"{findings.share(unknown)} of these rows' labels are unknown. For the sets' promise "
            "they are drawn from the probabilities, so it holds as far as those are calibrated."
        )
        evaluation["findings"].append(Finding(severity="note", text=text))
    if untested:
        text = (
            f"Few rows or none say whether {listed(untested, 5)} applies, so its probabilities, "
            "and with them the sets, are untested. Check that each label has its column."
        )
        evaluation["findings"].insert(0, Finding(severity="doubt", text=text, topic="input"))
        if evaluation["verdict"]["trust"] == "yes":
            text = "Whether it can be trusted is unknown, since some labels are seldom known."
            evaluation["verdict"] = Verdict(trust="unknown", text=text)


def _score(bundle: Bundle, rows: Rows, others: dict[object, Promise]) -> tuple[Any, Array]:
    """What is kept of each row, and some weighted sums for each label."""
    calibrated, truth = calibrate_rows(bundle, rows), rows.truth
    chances = dict(zip(_SIDES, (rows.probabilities, calibrated.probabilities), strict=True))
    tallies, answer = {}, bundle.decide(calibrated, ids=rows.ids)
    for promise, decided in LabelCoverage.alternatives(bundle.sets, calibrated):
        others[promise.key], tallies[promise.key] = (
            promise,
            promise.tally(decided, calibrated, truth),
        )
    columns = {
        "uncalibrated": score_raw(rows),
        "calibrated": observe(bundle, rows, calibrated),
        "bins": {side: _binned(values, truth) for side, values in chances.items()},
        "others": tallies,
        "segments": dict(rows.segments),
    }
    is_known, applies = truth != NO_LABEL, truth == 1
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    cells = is_known, applies, *(p * is_known for p in chances.values())
    cells += applies & answer.sets, applies & answer.label
    return columns, np.array([weights @ values for values in (*cells, is_known & answer.label)])


def _binned(chances: Array, truth: Array) -> Array:
    """For each row and bin of probability: its known labels, and their expected and true count."""
    rows, columns = np.nonzero(truth != NO_LABEL)
    own, shape = chances[rows, columns], (len(truth), len(_EDGES) + 1)
    cells = rows * shape[1] + _EDGES.searchsorted(own)
    sums = (np.bincount(cells, v, np.prod(shape)) for v in (None, own, truth[rows, columns]))
    return np.stack([one.reshape(shape) for one in sums], axis=-1, dtype=np.float32)


def _pooled(binned: Array, weighting: Sampling) -> tuple[groups.Gaps, Array]:
    """Each used bin's gap and size. A row's labels are not independent, so rows are the units."""
    found = []
    for counts, expected, true in binned.astype(np.float64).transpose(1, 2, 0):
        if total := weighting.weigh(counts).sum():
            _, trials = weighting.counts(counts, true / (some := np.maximum(counts, 1)), some)
            means = (weighting.weigh(values).sum() / total for values in (expected, true))
            found.append((*means, min(trials, counts.sum()), counts.sum()))
    forecast, observed, trials, sizes = np.array(found).T
    return groups.Gaps.of_rates("labels", forecast, observed, trials), sizes


def _points(gaps: groups.Gaps, sizes: Array) -> Iterator[ReliabilityPoint]:
    for at, size in enumerate(sizes.tolist()):
        gap = gaps.record(at)
        yield ReliabilityPoint(
            confidence=gap["forecast"],
            accuracy=gap["observed"],
            rows=size,
            low=gap["low"],
            high=gap["high"],
        )


def _worst_gap(pooled: groups.Gaps, rows: Scored) -> Gap:
    """That of the top labels, unless it is fine and some bin's is not.

    A bin counts if it holds enough of the true labels to matter: the lowest ones hold few.
    """
    [top] = groups.gaps_by_group(np.zeros(len(rows), np.int64), 1, rows, two_classes=False)
    events = np.maximum(pooled.forecast, pooled.observed) * pooled.trials
    severity = pooled.severity * (pooled.is_off & (events > events.sum() / 20))
    is_worse = severity.any() and not top.is_off[0]
    return pooled.record(int(severity.argmax())) if is_worse else top.record(0)


def _set_figures(outcomes: Outcomes, test: PromiseTest) -> SetFigures:
    record, sizes = test.as_data(), outcomes.tally(test.promise).price
    return {
        "alpha": test.promise.limit,
        "coverage": 1 if record["observed"] is None else record["observed"],
        "coverage_low": record["low"] or 0,
        "coverage_high": record["high"] or 1,
        "mean_size": outcomes.sampling.mean(sizes),
        "empty_rate": outcomes.sampling.mean(sizes == 0),
        "single_rate": outcomes.sampling.mean(sizes == 1),
    }


def _label_table(totals: Array, names: tuple[str, ...], rows: Outcomes) -> list[LabelFigures]:
    """The labels that are ever known, the most clearly miscalibrated first."""
    known, true, raw, expected, in_sets, found, assigned = totals
    divisor, shares = np.maximum(known, 1e-300), known / rows.weight.sum()
    trials = shares * rows.weighting.size(len(rows))
    gaps = groups.Gaps.of_rates("event", expected / divisor, true / divisor, trials)
    return [
        LabelFigures(
            name=names[at],
            rows=round(shares[at] * len(rows)),
            before=float(raw[at] / known[at]),
            calibration=gaps.record(at),
            coverage=float(in_sets[at] / true[at]) if true[at] else None,
            recall=float(found[at] / true[at]) if true[at] else None,
            precision=float(found[at] / assigned[at]) if assigned[at] else None,
        )
        for at in np.argsort(-gaps.severity, kind="stable").tolist()
        if known[at]
    ]


def _facts(bundle: MultilabelBundle) -> Any:
    rule = bundle.thresholds
    return figures.bundle_facts(bundle) | {
        "task": "multilabel",
        "has_actions": bool(rule.min_recall or rule.min_precision),
        "out_of_reach": [[name, bundle.classes[at]] for name, at in rule.out_of_reach()],
    }
