"""How calibration and coverage differ between clusters, segments and classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...core.inputs.features import name_of_each
from ...core.numerics import Array
from ...core.rows import Schema
from ...core.statistics.calibration import Bins
from ...core.statistics.intervals import binomial_tail
from ...model.bundle.evaluation import (
    ClassFigures,
    ForecastAndRate,
    Gap,
    GapKind,
    GroupFigures,
    GroupTable,
)
from ...model.clustering import Scaling
from .figures import rate_bounds
from .outcomes import Outcomes, Scored

_SIGNIFICANCE = 0.01
_LARGE_GAP = 0.05
_LARGE_RATIO = 1.5  # for small rates, whose gaps are never large
_MOST_GROUPS = 100
_FEWEST_TO_RANK = 10  # predictions of a class, below which its gap is mostly noise
_NAMED = 3
_OTHER = "(another class)"


@dataclass(frozen=True)
class Gaps:
    """Each numbered group's mean predicted probability, against its observed rate."""

    of: GapKind
    forecast: Array
    observed: Array
    trials: Array
    p_value: Array
    is_off: Array

    @classmethod
    def among(cls, groups: Array, count: int, scored: Scored, of: GapKind) -> Self:
        """Test each group with a binomial at its mean prediction, which is conservative."""
        predicted, outcomes = (
            (scored.forecast, scored.happened)
            if of == "event"
            else (scored.confidence, scored.correct)
        )
        weight = np.bincount(groups, scored.weight, count)
        divisor = np.where(weight > 0, weight, 1)
        forecast, observed = (
            (np.bincount(groups, scored.weight * values, count) / divisor).clip(0, 1)
            for values in (predicted, outcomes)
        )
        events, trials = scored.weighting.counts_by(groups, outcomes, count)
        return cls.of_rates(of, forecast, observed, trials, events)

    @classmethod
    def of_rates(
        cls,
        of: GapKind,
        forecast: Array,
        observed: Array,
        trials: Array,
        events: Array | None = None,
    ) -> Self:
        """The same, from each group's rates and effective sample size."""
        observed = observed.clip(0, 1)
        events = observed * trials if events is None else events
        tails = (
            binomial_tail(events, trials, forecast),
            binomial_tail(trials - events, trials, 1 - forecast),
        )
        p_value = np.minimum(2 * np.minimum(*tails) * max(np.count_nonzero(trials), 1), 1)
        is_large = (np.abs(observed - forecast) >= _LARGE_GAP) | (
            1 - observed >= _LARGE_RATIO * (1 - forecast)
        )
        if of != "confidence":
            is_large |= (observed >= _LARGE_RATIO * forecast) | (
                _LARGE_RATIO * observed <= forecast
            )
        return cls(of, forecast, observed, trials, p_value, is_large & (p_value < _SIGNIFICANCE))

    @property
    def severity(self) -> Array:
        """A sort key: whether a group is miscalibrated, then its p-value, then its gap."""
        return (
            1000 * self.is_off
            - np.log(self.p_value + 1e-300)
            + np.abs(self.observed - self.forecast) / 100
        )

    def record(self, group: int) -> Gap:
        """One group's figures."""
        observed, trials = float(self.observed[group]), float(self.trials[group])
        low, high = rate_bounds(observed * trials, trials)
        return Gap(
            of=self.of,
            forecast=float(self.forecast[group]),
            observed=observed,
            low=low,
            high=high,
            p_value=float(self.p_value[group]),
            is_off=bool(self.is_off[group]),
        )


def gaps_by_group(groups: Array, count: int, scored: Scored, two_classes: bool) -> list[Gaps]:
    """The confidence's gaps, after the positive class's if there are two classes.

    Both are needed, since errors on either side of 0.5 can cancel in the positive class's rate.
    """
    confidence = Gaps.among(groups, count, scored, "confidence")
    return [Gaps.among(groups, count, scored, "event"), confidence] if two_classes else [confidence]


def worst_gap(gaps: list[Gaps], group: int) -> Gap:
    """The first of a group's gaps that is significant and large, or else simply the first."""
    return next((each for each in gaps if each.is_off[group]), gaps[0]).record(group)


def group_table(
    groups: Array,
    names: Sequence[str],
    before: Scored,
    after: Outcomes,
    classes: Sequence[str],
    by_top_label: bool = False,
) -> GroupTable:
    """Describe the worst of the numbered groups, including all that are miscalibrated."""
    gaps = gaps_by_group(groups, len(names), after, len(classes) == 2 and not by_top_label)
    present = np.flatnonzero(np.bincount(groups, after.weight))
    severity = np.max([each.severity for each in gaps], axis=0)[present]
    off = np.any([each.is_off for each in gaps], axis=0).sum()
    records: list[GroupFigures] = []
    for group in present[np.argsort(-severity, kind="stable")][: max(_MOST_GROUPS, off)].tolist():
        rows = np.flatnonzero(groups == group)
        old, new = before[rows], after[rows]
        shares = (
            np.bincount(new.predicted if by_top_label else new.label, new.weight) / new.weight.sum()
        )
        common = np.argsort(-shares, kind="stable")[:_NAMED]
        records.append(
            {
                "name": names[group],
                "rows": len(rows),
                "before": _forecast_and_rate(old),
                "after": _forecast_and_rate(new),
                "calibration": worst_gap(gaps, group),
                "coverage": new.sampling.mean(new.covered),
                "classes": [[(*classes, _OTHER)[k], float(shares[k])] for k in common if shares[k]],
            }
        )
    return {
        "count": len(present),
        "before": Bins.of(groups, before.forecast, before.happened, before.weight).mean_gap(),
        "after": Bins.of(groups, after.forecast, after.happened, after.weight).mean_gap(),
        "groups": records,
    }


def subgroup_table(
    groups: Array,
    names: list[str],
    before: Scored,
    globally: Scored,
    after: Outcomes,
    classes: Sequence[str],
) -> GroupTable:
    """`group_table`, with the global calibrator's gap in each group, and sorted by that."""
    table = group_table(groups, names, before, after, classes)
    gaps = Gaps.among(groups, len(names), globally, "event" if len(classes) == 2 else "confidence")
    for group in table["groups"]:
        group["one_map"] = gaps.record(names.index(group["name"]))
    table["groups"].sort(key=lambda group: -gaps.severity[names.index(group["name"])])
    return table


def _forecast_and_rate(scored: Scored) -> ForecastAndRate:
    return {"forecast": scored.mean(scored.forecast), "observed": scored.mean(scored.happened)}


def distinctive_features(features: Array, inside: Array, names: Sequence[str]) -> list[list[Any]]:
    """The features whose mean in a group is furthest from their overall mean, and by how much."""
    if not inside.any():
        return []
    shift = features[inside].mean(axis=0) - features.mean(axis=0)
    return [[names[j], float(shift[j])] for j in np.argsort(-np.abs(shift))[:_NAMED]]


def scaled_names(scaling: Scaling, schema: Schema) -> list[str]:
    """A name for each scaled or one-hot feature that is made from a table's columns."""
    names = [schema.feature_names[at] for at in scaling.sources]
    texts = {name: name_of_each(known) for name, known in schema.categories.items()}
    return [
        f"{name} is {texts[name][code]}" if name in texts and not np.isnan(code) else name
        for name, code in zip(names, scaling.codes.tolist(), strict=True)
    ]


def class_table(outcomes: Outcomes, classes: Sequence[str], alpha: float) -> list[ClassFigures]:
    """Each class that has rows or is predicted, those with the widest gap first."""
    gaps = Gaps.among(outcomes.predicted, count := len(classes), outcomes, "confidence")
    predicted = np.bincount(outcomes.predicted, minlength=count)
    if not (is_own := outcomes.label < count).all():
        outcomes = outcomes[is_own]
    label, sampling = outcomes.label, outcomes.sampling
    rows = np.bincount(label, minlength=count)
    weight = np.bincount(label, sampling.weights, count)
    coverage, size, accepted_wrongly = (
        np.bincount(label, sampling.weigh(values), count) / np.where(weight > 0, weight, 1)
        for values in (outcomes.covered, outcomes.size, outcomes.accept & ~outcomes.correct)
    )
    missed, trials = sampling.counts_by(label, ~outcomes.covered, count)
    is_neglected = (coverage < (1 - alpha) / 2) & (
        binomial_tail(missed, trials, alpha) * count < _SIGNIFICANCE
    )
    widths = np.abs(gaps.observed - gaps.forecast) * (predicted >= _FEWEST_TO_RANK)
    wrong = outcomes[~outcomes.correct]
    return [
        {
            "name": classes[k],
            "rows": int(rows[k]),
            "coverage": float(coverage[k]),
            "coverage_high": 1 - rate_bounds(missed[k], trials[k])[0],
            "confused_with": _confused_with(k, wrong, classes),
            "mean_size": float(size[k]),
            "accepted_wrongly": float(accepted_wrongly[k]),
            "is_neglected": bool(is_neglected[k]),
            "predicted": int(predicted[k]),
            "calibration": gaps.record(k),
        }
        for k in np.lexsort((-widths, ~gaps.is_off, ~is_neglected)).tolist()
        if rows[k] or predicted[k]
    ]


def _confused_with(k: int, wrong: Scored, classes: Sequence[str]) -> list[list[Any]]:
    others = np.append(wrong.predicted[wrong.label == k], wrong.label[wrong.predicted == k])
    which, counts = np.unique(others, return_counts=True)
    most = np.argsort(-counts, kind="stable")[:2]
    return [[classes[which[at]], float(counts[at] / len(others))] for at in most]
