"""Putting a challenger to the gate, on test rows that the champion has not learned from."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from ..bundle.bundle import Bundle
from ..config.params import Params
from ..core.numerics import Array
from ..evaluation.outcomes import Outcomes, Scored, observe, score_raw
from .gate import FEWEST_ROWS, Entrant, Gate, Verdict, change_between
from ..core.rows import Rows
from ..project.provenance import is_among


class Champion(NamedTuple):
    """The bundle in service."""

    bundle: Bundle
    learned: Array
    """The sorted hashes of the ids of its fit and conformal rows."""
    same_model: bool = True


def judge(
    challenger: Bundle,
    champion: Champion | None,
    test: Callable[[], Iterable[Rows]],
    params: Params,
) -> Verdict:
    """The gate's verdict. `test` streams the challenger's test rows."""
    settings = params.registry
    gate = Gate(settings.confidence, settings.tolerance, settings.max_accuracy_drop)
    occasion = why_no_rival(challenger, champion)
    if occasion or champion is None:
        outcomes = Outcomes.join(observe(challenger, rows) for rows in test())
        if champion and len(outcomes) < FEWEST_ROWS:
            return Verdict(False, (f"Only {len(outcomes)} test rows: too few to judge.",))
        raw = Scored.join(score_raw(rows) for rows in test())
        return gate.against_model(Entrant(challenger, outcomes), raw, str(occasion))

    def entrant(bundle: Bundle) -> Entrant:
        unseen = (rows[~is_among(rows.ids, champion.learned)] for rows in test())
        if not bundle.needs_features:  # which it may not know
            unseen = (replace(rows, features=None) for rows in unseen)
        return Entrant(bundle, Outcomes.join(observe(bundle, rows) for rows in unseen))

    return gate.against_champion(entrant(challenger), entrant(champion.bundle))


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
    width = bundle.clustering.n_features_ if bundle.clustering else 0
    return width, bundle.schema.feature_names, bundle.schema.feature_kind
