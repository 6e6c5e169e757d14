"""One pass over the test rows, and the little that is kept of each."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..bundle import Bundle
from ..core.numerics import Array, at_labels, softmax
from ..core.rows import Rows
from ..promises import Audit, Calibrated, Promise, Tally
from .outcomes import Outcomes, Scored, calibrate_rows, join, observe, score, score_raw

_DESCRIBED_ROWS = 20_000


@dataclass(frozen=True)
class ScoringPass:
    """What is kept of the test rows."""

    before: Scored
    after: Outcomes
    ranks: Array
    """The true label's rank among the calibrated probabilities."""
    raw_actions: Array | None
    """The cheapest action by the model's own probabilities, if there are costs."""
    segments: dict[str, Array]
    """Each row's place among the `segment_names` of each column."""
    segment_names: dict[str, dict[str, int]]
    subgroups: Array | None
    """Each row's place among the `subgroup_names`, if the fit found any."""
    one_map: Scored | None
    """How the map behind those did, which sees no features."""
    subgroup_names: list[str]
    first_rows: Rows
    alternatives: list[Audit]
    """The promises at other limits, on the first batches."""

    @classmethod
    def over(cls, batches: Iterable[tuple[Bundle, Rows]], positive: int | None) -> Self:
        """Score each batch with the bundle that comes with it."""
        kept, tallies, first, seen = [], [], None, 0
        names: dict[str, dict[str, int]] = defaultdict(dict)
        promises: dict[object, Promise] = {}
        described: dict[str, int] = {}
        for bundle, rows in batches:
            first, calibrated = first or rows[:_DESCRIBED_ROWS], calibrate_rows(bundle, rows)
            true = at_labels(calibrated.probabilities, rows.labels)[:, None]
            rule = bundle.actions
            kept.append(
                {
                    "before": score_raw(rows).about(positive),
                    "after": observe(bundle, rows, calibrated).about(positive),
                    "ranks": 1 + (calibrated.probabilities > true).sum(1, dtype=np.int32),
                    "raw_actions": rule.cheapest(softmax(rows.logits))
                    if rule and rule.costs
                    else None,
                    "segments": {
                        c: _numbered(values, names[c]) for c, values in rows.segments.items()
                    },
                    **_subgroups(bundle, rows, positive, described),
                }
            )
            if seen < _DESCRIBED_ROWS:
                tallies.append(_alternatives(bundle, calibrated, rows.labels, promises))
            seen += len(rows)
        columns, audits = join(kept), []
        for key, tally in join(tallies).items():
            inside, sampling = np.ones(len(tally.price), bool), columns["after"].sampling
            audits.append(Audit.of(promises[key], tally, inside, sampling=sampling[: len(inside)]))
        return cls(
            **columns,
            segment_names=names,
            subgroup_names=list(described),
            first_rows=first or rows,
            alternatives=audits,
        )


def _numbered(values: Array, known: dict[str, int]) -> Array:
    distinct, which = np.unique(values, return_inverse=True)
    return np.array([known.setdefault(str(name), len(known)) for name in distinct], np.int32)[which]


def _subgroups(
    bundle: Bundle, rows: Rows, positive: int | None, known: dict[str, int]
) -> dict[str, object]:
    if (found := bundle.subgroups) is None or rows.features is None:
        return {"subgroups": None, "one_map": None}
    places = _numbered(np.array(found.names(bundle.schema)), known)
    logits = found.map_.transform(rows.logits, None)
    one_map = score(logits, softmax(logits), rows).about(positive)
    return {"subgroups": places[found.predict(rows.features)], "one_map": one_map}


def _alternatives(
    bundle: Bundle, rows: Calibrated, labels: Array, promises: dict[object, Promise]
) -> dict[object, Tally]:
    tallies: dict[object, Tally] = {}
    for kind, rule in bundle.rules.items():
        for promise, decided in kind.alternatives(rule, rows):
            promises[promise.key] = promise
            tallies[promise.key] = promise.tally(decided, rows, labels)
    return tallies
