"""Putting a challenger to the gate, on test rows that the champion has not learned from."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..bundle import Bundle
from ..config.params import Params
from ..core.numerics import Array
from ..core.rows import Rows
from ..evaluation.outcomes import Outcomes, Scored, observe, score_raw
from .contestants import TestedBundle, change_between
from .gate import Gate, Verdict
from .learned import was_learned
from .setbacks import against_record

_FEWEST_UNITS = {"rows": 30, "groups": 10}


class Champion(NamedTuple):
    """The bundle in service."""

    bundle: Bundle
    learned: Array
    """The sorted hashes of its fit and conformal rows."""
    same_model: bool = True


def judge(
    challenger: Bundle,
    champion: Champion | None,
    test: Callable[[], Iterable[Rows]],
    params: Params,
    others: Callable[[], Iterable[Rows]] = tuple,
) -> Verdict:
    """The gate's verdict. `test` streams the challenger's test rows, and `others` its other rows.

    Those cannot test the challenger, but do help to show which promises the champion is short of.
    """
    gate, occasion = Gate(params.registry), why_no_rival(challenger, champion)
    rival = None if occasion else champion

    rival = rival and _minding_steering(rival, test, params.monitor.min_rows)

    def tested(bundle: Bundle, batches: Iterable[Rows]) -> TestedBundle:
        unseen = (rows[~was_learned(rows, rival.learned)] if rival else rows for rows in batches)
        if not bundle.needs_features:  # which it may not know
            unseen = (replace(rows, features=None) for rows in unseen)
        return TestedBundle(bundle, Outcomes.join(observe(bundle, rows) for rows in unseen))

    ours = tested(challenger, test())
    groups = ours.outcomes.group
    count, unit = (
        (len(ours.outcomes), "rows") if groups is None else (len(np.unique(groups)), "groups")
    )
    if champion and count < _FEWEST_UNITS[unit]:
        return Verdict(False, (f"Only {count} test {unit} are new: too few to judge.",))
    if rival:
        short = tested(rival.bundle, chain(test(), others())).falling_short()
        return gate.against_champion(ours, tested(rival.bundle, test()), short)
    verdict = gate.against_model(ours, Scored.join(map(score_raw, test())), str(occasion))
    return verdict.despite(
        against_record(ours, champion.bundle, params.registry) if champion else ()
    )


def _minding_steering(rival: Champion, test: Callable[[], Iterable[Rows]], least: int) -> Champion:
    """Leave out the rows that steered it too, if enough remain. They flatter it only a little."""
    if (steering := rival.bundle.steering) is None:
        return rival
    learned = np.union1d(rival.learned, steering.seen)
    left = sum(int((~was_learned(rows, learned)).sum()) for rows in test())
    return rival._replace(learned=learned) if left >= least else rival


def why_no_rival(challenger: Bundle, champion: Champion | None) -> str | None:
    """Why the challenger need not beat the champion's score, if it need not."""
    if champion is None:
        return "It does no harm, and had no champion to beat."
    if not champion.same_model:
        return "The base model has changed."
    if champion.bundle.needs_features and _features(champion.bundle) != _features(challenger):
        return "The champion needs features that the data no longer has."
    return change_between(champion.bundle, challenger)


def _features(bundle: Bundle) -> tuple[object, ...]:
    """One missing value turns `values` into `columns`, and leaves them the same features."""
    schema = bundle.schema
    kind = "values" if schema.feature_kind == "columns" else schema.feature_kind
    return bundle.contract.feature_count, schema.feature_names, schema.categorical, kind
