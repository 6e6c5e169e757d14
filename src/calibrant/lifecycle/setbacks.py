"""What a person must hear of a challenger that has passed, and may have to agree to."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..bundle import Bundle
from ..config.sections import RegistrySettings
from ..core.numerics import Array
from ..evaluation.outcomes import Scored, reference_of
from ..metrics.intervals import Interval
from ..promises import Audit
from .contestants import GUARD_LEVEL, TestedBundle, requests


class Setback(NamedTuple):
    """A way in which a challenger is worse."""

    text: str
    waits: bool = True


def price_rises(
    challenger: TestedBundle, champion: TestedBundle, most: float, short: Sequence[Audit] = ()
) -> Iterator[Setback]:
    """The promises whose price jumps.

    A champion that is `short` of one was never paying its true price. That jump is only told,
    unless the challenger pays far more than plenty of labels would let it.
    """
    unpaid = {audit.promise.key for audit in short}
    prices = {audit.promise.title: audit.price for audit in champion.audits}
    rows, lost = challenger.outcomes, challenger.out_of_reach()
    for audit in challenger.audits:
        promise = audit.promise
        if text := _jump(audit, prices.get(promise.title), most):
            least = promise.least_price(rows.confidence, rows.weight)
            overpays = promise in lost if least is None else bool(_jump(audit, least, most))
            yield Setback(text, promise.key not in unpaid or overpays)


def cost_rise(
    saving: Interval | None, champion: TestedBundle, most: float, short: Sequence[Audit] = ()
) -> Iterator[Setback]:
    """A jump in what the actions cost, which a broken promise excuses likewise."""
    if saving is not None and (costs := champion.costs()) is not None:
        before = champion.outcomes.mean(costs)
        if saving.high < 0 and -saving.estimate > most * before:
            text = f"Its actions cost {before - saving.estimate:.4g} a row, against {before:.4g}."
            yield Setback(text, waits=not short)


def against_record(
    challenger: TestedBundle, champion: Bundle, settings: RegistrySettings
) -> Iterator[Setback]:
    """Where a champion is no rival on the same rows, it still has the figures of its own.

    Other rows may have another class mix, so each NLL is a share of that of the mix alone.
    """
    if not champion.reference or len(theirs := reference_of(champion).labelled()) < 2:
        return
    if set(champion.classes).isdisjoint(challenger.bundle.classes):  # another task altogether
        return
    ours = challenger.outcomes
    now, before = (rows.nll / _entropy(rows) for rows in (ours, theirs))
    if _is_surely_above((now, ours), (before * (1 + settings.tolerance), theirs)):
        yield Setback(
            f"It is clearly worse than the champion was: its NLL is {ours.mean(now):.0%} of that "
            f"of knowing only the class mix, where the champion's was {theirs.mean(before):.0%}."
        )
    if requests(champion) == requests(challenger.bundle):
        defaults = {audit.promise.name: audit for audit in reversed(challenger.audits)}
        for audit in defaults.values():
            paid = champion.reference.get(audit.promise.price_column)
            if paid is not None and (text := _jump(audit, paid.mean(), settings.max_price_rise)):
                yield Setback(text)


def _jump(audit: Audit, before: float | None, most: float) -> str | None:
    promise = audit.promise
    if promise.scope.per or before is None or audit.price is None:
        return None
    if promise.price_rise(before, audit.price) <= most:
        return None
    name, price = (text.replace("_", " ") for text in (promise.name, promise.price_name))
    return f"The price of {name} jumps: {price} goes from {before:.2f} to {audit.price:.2f}."


def _entropy(rows: Scored) -> float:
    shares = np.bincount(rows.label, rows.weight) / rows.weight.sum()
    return max(float(-shares @ np.log(np.maximum(shares, 1e-300))), 1e-6)


def _is_surely_above(*samples: tuple[Array, Scored]) -> bool:
    """Whether the mean of the first sample's values is above that of the second's."""
    from scipy.special import ndtri

    (one, error), (other, other_error) = (rows.weighting.mean_and_error(v) for v, rows in samples)
    return bool(one - other > -ndtri(GUARD_LEVEL) * np.hypot(error, other_error))
