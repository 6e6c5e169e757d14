"""How calibration and coverage differ between clusters, segments and classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..clustering import Scaling
from ..core.categories import name_of_each
from ..core.numerics import Array
from ..core.rows import Schema
from ..metrics.binning import Bins
from ..metrics.intervals import rate_exceeds
from .gaps import Gaps, each_view, worst
from .outcomes import Outcomes, Scored
from .records import ClassFigures, ForecastAndRate, GroupFigures, GroupTable

_MOST_GROUPS = 100
_NAMED = 3


def group_table(
    groups: Array, names: Sequence[str], before: Scored, after: Outcomes, classes: Sequence[str]
) -> GroupTable:
    """Describe the numbered groups with most evidence of harm, among them all that are off."""
    views = each_view(groups, len(names), after, len(classes) == 2)
    present = np.flatnonzero(np.bincount(groups, after.weight))
    harm = np.max([view.harm for view in views], axis=0)[present]
    off = np.any([view.is_off for view in views], axis=0).sum()
    records: list[GroupFigures] = []
    for group in present[np.argsort(-harm, kind="stable")][: max(_MOST_GROUPS, off)].tolist():
        rows = np.flatnonzero(groups == group)
        old, new = before[rows], after[rows]
        mix = np.bincount(new.label, new.weight) / new.weight.sum()
        common = np.argsort(-mix, kind="stable")[:_NAMED]
        records.append(
            {
                "name": names[group],
                "rows": len(rows),
                "before": _forecast_and_rate(old),
                "after": _forecast_and_rate(new),
                "calibration": worst(views, group),
                "coverage": new.sampling.mean(new.covered),
                "classes": [[classes[k], float(mix[k])] for k in common if mix[k]],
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
    one_map: Scored,
    after: Outcomes,
    classes: Sequence[str],
) -> GroupTable:
    """The same, with how wrong `one_map` is in each group, and in that order."""
    table = group_table(groups, names, before, after, classes)
    gaps = Gaps.among(groups, len(names), one_map, "event" if len(classes) == 2 else "confidence")
    for group in table["groups"]:
        group["one_map"] = gaps.record(names.index(group["name"]))
    table["groups"].sort(key=lambda group: -gaps.harm[names.index(group["name"])])
    return table


def _forecast_and_rate(scored: Scored) -> ForecastAndRate:
    return {"forecast": scored.mean(scored.forecast), "observed": scored.mean(scored.happened)}


def standout_features(features: Array, inside: Array, names: Sequence[str]) -> list[list[Any]]:
    """The features whose mean in a group is furthest from their overall mean, and by how much."""
    if not inside.any():
        return []
    shift = features[inside].mean(axis=0) - features.mean(axis=0)
    return [[names[j], float(shift[j])] for j in np.argsort(-np.abs(shift))[:_NAMED]]


def scaled_names(scaling: Scaling, schema: Schema) -> list[str]:
    """A name for each amount that a table's columns are turned into."""
    names = [schema.feature_names[at] for at in scaling.sources]
    texts = {name: name_of_each(known) for name, known in schema.categories.items()}
    return [
        f"{name} is {texts[name][code]}" if name in texts and not np.isnan(code) else name
        for name, code in zip(names, scaling.codes.tolist(), strict=True)
    ]


def class_table(outcomes: Outcomes, classes: Sequence[str], alpha: float) -> list[ClassFigures]:
    """Each class that has rows or is predicted, those with most evidence of harm first."""
    count, label, sampling = len(classes), outcomes.label, outcomes.sampling
    rows, predicted = (
        np.bincount(values, minlength=count) for values in (label, outcomes.predicted)
    )
    weight = np.bincount(label, sampling.weights, count)
    coverage, size, accepted_wrongly = (
        np.bincount(label, sampling.weigh(values), count) / np.where(weight > 0, weight, 1)
        for values in (outcomes.covered, outcomes.size, outcomes.accept & ~outcomes.correct)
    )
    missed, trials = sampling.counts_by(label, ~outcomes.covered, count)
    is_neglected = (coverage < (1 - alpha) / 2) & (
        rate_exceeds(missed, trials, alpha) * count < 0.01
    )
    gaps = Gaps.among(outcomes.predicted, count, outcomes, "confidence")
    return [
        {
            "name": classes[k],
            "rows": int(rows[k]),
            "coverage": float(coverage[k]),
            "mean_size": float(size[k]),
            "accepted_wrongly": float(accepted_wrongly[k]),
            "is_neglected": bool(is_neglected[k]),
            "predicted": int(predicted[k]),
            "calibration": gaps.record(k),
        }
        for k in np.lexsort(
            (np.where(rows, coverage, 2), -gaps.harm * gaps.is_off, ~is_neglected)
        ).tolist()
        if rows[k] or predicted[k]
    ]
