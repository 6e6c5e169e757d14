"""A candidate for promotion: its outcomes on rows that it has not seen, and any regressions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...core.hashing import find_hashes, hash_text, scramble
from ...core.numerics import Array
from ...core.rows import DECLARED_WEIGHTS, Rows, outcome_hashes
from ...core.statistics.intervals import Interval, rate_exceeds
from ...model.bundle.bundle import Bundle
from ...model.promises.base import Promise, PromiseTest
from ..config.params import RegistrySettings
from ..evaluate.outcomes import Outcomes, Scored, reference_of
from ..fit.splitting import units

GUARD_LEVEL = 0.001
"""The chance that one guard stops a sound challenger."""

_SHORTFALL_LEVEL = 0.025


def learned_hashes(batches: Iterable[Rows]) -> Array:
    """The sorted hashes by which these rows, and their groups, can be known again.

    A row with no id is also known by its scores and label, if no other has them. Its key would
    change with the columns that the settings name.
    """
    identities, groups, outcomes = [], [], [np.empty(0, np.uint64)]
    for rows in batches:
        identities.append(rows.identities)
        if rows.groups is not None:
            groups.append(np.unique(_group_hashes(rows)))
        if rows.keys is not None:
            outcomes.append(outcome_hashes(rows))
    distinct, counts = np.unique(np.concatenate(outcomes), return_counts=True)
    return np.sort(np.concatenate([*identities, *groups, distinct[counts == 1]]))


def was_learned(rows: Rows, learned: Array) -> Array:
    """Which rows have a hash among the sorted `learned`. Older versions hashed row numbers."""
    hashes = [
        hash_text(rows.ids),
        *([] if rows.keys is None else [rows.keys, outcome_hashes(rows)]),
    ]
    hashes += [] if rows.groups is None else [_group_hashes(rows)]
    return np.any([find_hashes(each, learned) >= 0 for each in hashes], axis=0)


def _group_hashes(rows: Rows) -> Array:
    return scramble(units(rows))  # again, so that a group is not taken for an id of the same name


@dataclass(frozen=True)
class Candidate:
    """A bundle, and its outcomes on rows that neither it nor its rival has learned from."""

    bundle: Bundle
    outcomes: Outcomes

    @cached_property
    def audits(self) -> list[PromiseTest]:
        """Of the promises whose breach is a wrong answer."""
        return self.outcomes.audits(one for one in self.bundle.promises if one.needs_labels)

    def broken(self) -> list[PromiseTest]:
        """The breaches that no luck explains, in these rows or in those of the threshold."""
        return [audit for audit in self.audits if audit.shared_p_value <= GUARD_LEVEL]

    def falling_short(self) -> list[PromiseTest]:
        """The promises whose limit is clearly exceeded now, for whatever cause."""
        return [
            audit
            for audit in self.audits
            if rate_exceeds(audit.failures, audit.at_risk, audit.promise.limit) * audit.scopes
            < _SHORTFALL_LEVEL
        ]

    def costs(self) -> Array | None:
        """What each row's action cost, if the bundle has costs."""
        rule = self.bundle.actions
        return (
            rule.matrix_[self.outcomes.label, self.outcomes.action] if rule and rule.costs else None
        )

    def out_of_reach(self) -> set[Promise]:
        """The promises that it keeps only by an answer that says nothing."""
        return {
            promise
            for kind, rule in self.bundle.rules.items()
            for promise in kind.made_by(rule, self.bundle.classes)
            if promise.is_out_of_reach(rule)
        }

    def has_tested(self, promise: Promise) -> bool:
        """Whether rows have tested its own promise of the same kind, limit and scope."""
        return any(
            (audit.promise.family, audit.promise.scope) == (promise.family, promise.scope)
            and audit.at_risk
            for audit in self.audits
        )


def requested_guarantees(bundle: Bundle) -> dict[str, Any]:
    """What the user asked of a bundle. A champion that was asked something else is no rival."""
    selection = bundle.calibrator.get_params()
    asked = {key: selection.get(key) for key in ("keep_prediction", "logits_only")}
    settings = bundle.schema.reading.settings
    asked["weight_kind"] = settings.get(DECLARED_WEIGHTS, bundle.schema.weight_kind)
    asked["group"] = settings.get("group")
    asked["audit_rate"] = bundle.audit_share and bundle.audit_share.audit_rate
    for kind, rule in bundle.rules.items():
        asked |= kind.terms(rule)
    return asked


def change_between(champion: Bundle, challenger: Bundle) -> str | None:
    """Why the two cannot be compared, if they cannot."""
    if champion.classes != challenger.classes:
        return "The model's classes have changed."
    if champion.correction and not challenger.calibrator.get_params().get("correct_segments"):
        return "The champion corrects by segments, and correct_segments is now off."
    before, after = requested_guarantees(champion), requested_guarantees(challenger)
    changed = [
        f"{key} from {before.get(key)} to {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    return f"The requested guarantees have changed: {', '.join(changed)}." if changed else None


class Regression(NamedTuple):
    """A way in which a challenger is worse."""

    text: str
    waits: bool = True


def efficiency_losses(
    challenger: Candidate, champion: Candidate, most: float, short: Sequence[PromiseTest] = ()
) -> Iterator[Regression]:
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
            yield Regression(text, promise.key not in unpaid or overpays)


def cost_rise(
    saving: Interval | None, champion: Candidate, most: float, short: Sequence[PromiseTest] = ()
) -> Iterator[Regression]:
    """A jump in what the actions cost, which a broken promise excuses likewise."""
    if saving is not None and (costs := champion.costs()) is not None:
        before = champion.outcomes.mean(costs)
        if saving.high < 0 and -saving.estimate > most * before:
            text = f"Its actions cost {before - saving.estimate:.4g} a row, against {before:.4g}."
            yield Regression(text, waits=not short)


def against_record(
    challenger: Candidate, champion: Bundle, settings: RegistrySettings
) -> Iterator[Regression]:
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
        yield Regression(
            f"It is clearly worse than the champion was: its NLL is {ours.mean(now):.0%} of that "
            f"of knowing only the class mix, where the champion's was {theirs.mean(before):.0%}."
        )
    if requested_guarantees(champion) == requested_guarantees(challenger.bundle):
        defaults = {audit.promise.name: audit for audit in reversed(challenger.audits)}
        for audit in defaults.values():
            paid = champion.reference.get(audit.promise.price_column)
            if paid is not None and (text := _jump(audit, paid.mean(), settings.max_price_rise)):
                yield Regression(text)


def _jump(audit: PromiseTest, before: float | None, most: float) -> str | None:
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
