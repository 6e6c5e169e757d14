"""A bundle before the gate: what was asked of it, and how it did on some test rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..bundle import Bundle
from ..core.numerics import Array
from ..evaluation.outcomes import Outcomes
from ..metrics.intervals import rate_exceeds
from ..promises import Audit, Promise
from .labels import DECLARED_WEIGHTS

GUARD_LEVEL = 0.001
"""The chance that one guard stops a sound challenger."""

_SHORTFALL_LEVEL = 0.025


@dataclass(frozen=True)
class TestedBundle:
    """A bundle, and its outcomes on rows that neither it nor its rival has learned from."""

    bundle: Bundle
    outcomes: Outcomes

    @cached_property
    def audits(self) -> list[Audit]:
        """Of the promises whose breach is a wrong answer."""
        return self.outcomes.audits(one for one in self.bundle.promises if one.needs_labels)

    def broken(self) -> list[Audit]:
        """The breaches that no luck explains, in these rows or in those of the threshold."""
        return [audit for audit in self.audits if audit.shared_p_value <= GUARD_LEVEL]

    def falling_short(self) -> list[Audit]:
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


def requests(bundle: Bundle) -> dict[str, Any]:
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
    before, after = requests(champion), requests(challenger)
    changed = [
        f"{key} from {before.get(key)} to {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    return f"The requested guarantees have changed: {', '.join(changed)}." if changed else None
