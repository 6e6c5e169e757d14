"""Two base models on the rows that both have scored."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import numpy as np

from ...core.hashing import hash_text
from ...core.numerics import Array, log_softmax
from ...core.rows import NO_LABEL, Rows
from ...core.statistics.sampling import Sampling
from ...model.bundle.bundle import Bundle
from ..evaluate.outcomes import observe_in_parts
from .history import Production, conforming

LEVEL = 0.95
"""The confidence level of the intervals."""

WITHOUT_GUARD = (
    "These figures are without the guard. While it was tripped, fewer rows were automated."
)

_FEWEST_UNITS = 30
_FEWEST_TO_RELATE, _RELATED_Z = 200, 3


class Estimate(TypedDict):
    """A mean, and its confidence interval."""

    value: float
    low: float
    high: float


class PairedFigure(TypedDict):
    """One figure for each of two base models, and the second's less the first's."""

    values: list[Estimate]
    difference: Estimate


class Comparison(TypedDict):
    """Two base models on the same rows, each with the bundle that answered at the time."""

    models: list[str]
    rows: int
    is_labelled: bool
    figures: dict[str, PairedFigure]
    """`automated`, and with labels `nll`, `error` and any `cost`."""
    remarks: list[str]


class Answers(NamedTuple):
    """What became of some of a base model's rows."""

    keys: Array
    """The hashes of their ids."""
    is_labelled: Array
    figures: dict[str, Array]


def answers_to(ids: Array, champion: Bundle, production: Production) -> Answers | None:
    """The rows with these ids, as they were served. So no bundle had learned from their labels."""
    parts = [
        _answers(bundle, served, champion)
        for period in production.periods()
        for rows, _ in conforming(period.read(), champion)
        for bundle, served in period.as_served(rows[np.isin(rows.ids, ids)], champion)
    ]
    if not parts:
        return None
    keys, is_labelled, figures = zip(*parts, strict=True)
    joined = {
        name: np.concatenate([one[name] for one in figures])
        for name in figures[0]
        if all(name in one for one in figures)
    }
    return Answers(np.concatenate(keys), np.concatenate(is_labelled), joined)


def _answers(bundle: Bundle, rows: Rows, champion: Bundle) -> Answers:
    """Costs are the champion's, so that they mean the same for every row."""
    found = observe_in_parts(
        bundle, rows if bundle.needs_features else replace(rows, features=None)
    )
    figures: dict[str, Array] = {
        "nll": found.nll,
        "error": 1.0 * ~found.correct,
        "automated": 1.0 * found.automated(bundle),
    }
    if champion.actions and champion.actions.costs and bundle.action_names == champion.action_names:
        figures["cost"] = champion.actions.cost_of(found.label, found.action, rows.extra)
    return Answers(hash_text(rows.ids), rows.labels != NO_LABEL, figures)


def compare(
    rows: Rows, answers: dict[str, Answers], same_costs: bool, remarks: Iterable[str] = ()
) -> Comparison | None:
    """Compare two models' answers, by their names, on those of some rows that both have.

    The rows give the weights and groups. If they have no labels, only `automated` is compared.
    """
    is_labelled, keys = bool((rows.labels != NO_LABEL).any()), hash_text(rows.ids)
    for one in answers.values():
        shared = np.isin(keys, one.keys[one.is_labelled] if is_labelled else one.keys)
        rows, keys = rows[shared], keys[shared]
    sampling = Sampling(rows.counts, None if rows.groups is None else hash_text(rows.groups))
    if sampling.size(len(rows)) < _FEWEST_UNITS:
        return None
    first, second = (_in_order(one, keys) for one in answers.values())
    names = [name for name in first if name in second and (name != "cost" or same_costs)]
    figures = {
        name: PairedFigure(
            values=[_estimate(first[name], sampling), _estimate(second[name], sampling)],
            difference=_estimate(second[name] - first[name], sampling),
        )
        for name in (names if is_labelled else ["automated"])
    }
    remarks = list(remarks)
    if is_labelled and not same_costs:
        remarks.append("Their costs are set differently, so those are not compared.")
    return Comparison(
        models=list(answers),
        rows=len(rows),
        is_labelled=is_labelled,
        figures=figures,
        remarks=remarks,
    )


def _in_order(answers: Answers, keys: Array) -> dict[str, Array]:
    order = np.argsort(answers.keys)
    places = order[np.searchsorted(answers.keys, keys, sorter=order)]
    return {name: values[places].astype(np.float64) for name, values in answers.figures.items()}


def _estimate(values: Array, sampling: Sampling) -> Estimate:
    """A t interval, kept to the sign of the values if they all have the same."""
    from scipy.special import stdtrit

    mean, error = sampling.mean_and_error(values)
    margin = float(stdtrit(sampling.size(len(values)) - 1, (1 + LEVEL) / 2)) * error
    low = max(mean - margin, 0.0) if values.min() >= 0 else mean - margin
    return Estimate(value=mean, low=low, high=mean + margin)


def are_unrelated(rows: Rows, others: Iterable[Rows]) -> bool:
    """Whether other models' scores for these rows' ids are many, and show no rank correlation.

    Models of one task agree far more than chance, so such ids stand for different rows.
    """
    classes, ours, theirs = rows.schema.classes, list[Array](), list[Array]()
    for part in (part for part in others if set(part.schema.classes) >= set(classes)):
        _, here, there = np.intersect1d(rows.ids, part.ids, return_indices=True)
        ours.append(rows.logits[here])
        theirs.append(part.logits[there][:, list(map(part.schema.classes.index, classes))])
        if sum(map(len, ours)) >= 10 * _FEWEST_TO_RELATE:
            break
    if (count := sum(map(len, ours))) < _FEWEST_TO_RELATE:
        return False
    from scipy.stats import rankdata

    scale: Any = np.asarray if rows.schema.is_multilabel else log_softmax
    one, other = (rankdata(scale(np.concatenate(side)), axis=0) for side in (ours, theirs))
    products = ((one - (count + 1) / 2) * (other - (count + 1) / 2)).sum(axis=1)
    return bool(abs(products.mean()) < _RELATED_Z * products.std() / np.sqrt(count))
