"""How calibration and coverage differ between clusters, segments and classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.numerics import Array
from ..metrics.binning import Bins
from .outcomes import Outcomes, Scored
from .records import ClassFigures, ForecastAndRate, GroupFigures, GroupTable

_MOST_GROUPS = 100
_NAMED = 3


def group_table(
    groups: Array, names: Sequence[str], before: Scored, after: Outcomes, classes: Sequence[str]
) -> GroupTable:
    """Describe the largest of some numbered groups, and give the cluster ECE over all of them."""
    sizes = np.bincount(groups, after.weight)
    largest = np.argsort(-sizes, kind="stable")[: min(np.count_nonzero(sizes), _MOST_GROUPS)]
    records: list[GroupFigures] = []
    for group in largest:
        rows = np.flatnonzero(groups == group)
        old, new = before[rows], after[rows]
        mix = np.bincount(new.label) / len(new)
        common = np.argsort(-mix, kind="stable")[:_NAMED]
        records.append(
            {
                "name": names[group],
                "rows": len(rows),
                "before": _forecast_and_rate(old),
                "after": _forecast_and_rate(new),
                "coverage": float(new.covered.mean()),
                "classes": [[classes[k], float(mix[k])] for k in common if mix[k]],
            }
        )
    return {
        "count": int(np.count_nonzero(sizes)),
        "before": Bins.of(groups, before.forecast, before.happened, before.weight).mean_gap(),
        "after": Bins.of(groups, after.forecast, after.happened, after.weight).mean_gap(),
        "groups": records,
    }


def _forecast_and_rate(scored: Scored) -> ForecastAndRate:
    return {"forecast": scored.mean(scored.forecast), "observed": scored.mean(scored.happened)}


def standout_features(features: Array, inside: Array, names: Sequence[str]) -> list[list[Any]]:
    """The features whose mean in a group is furthest from their overall mean, and by how much."""
    if not inside.any():
        return []
    shift = features[inside].mean(axis=0) - features.mean(axis=0)
    return [[names[j], float(shift[j])] for j in np.argsort(-np.abs(shift))[:_NAMED]]


def class_table(outcomes: Outcomes, classes: Sequence[str]) -> list[ClassFigures]:
    """Each class's coverage and set size, the least covered first."""
    rows = np.bincount(outcomes.label)
    covered, size = (np.bincount(outcomes.label, v) for v in (outcomes.covered, outcomes.size))
    records: list[ClassFigures] = [
        {
            "name": classes[k],
            "rows": int(rows[k]),
            "coverage": float(covered[k] / rows[k]),
            "mean_size": float(size[k] / rows[k]),
        }
        for k in np.flatnonzero(rows).tolist()
    ]
    return sorted(records, key=lambda record: (record["coverage"], -record["rows"]))
