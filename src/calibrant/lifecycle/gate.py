"""The gate: whether a challenger should replace the champion."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..bundle import Bundle
from ..config.sections import RegistrySettings
from ..core.numerics import Array
from ..evaluation.outcomes import Outcomes, Scored
from ..metrics.intervals import Interval, rate_exceeds
from ..metrics.sampling import Sampling
from ..promises import Audit, Promise

_GUARD_LEVEL = 0.001  # the chance that one promise stops a sound challenger
_SHORTFALL_LEVEL = 0.025


class Verdict(NamedTuple):
    """Whether a challenger passed, and why."""

    passed: bool
    reasons: tuple[str, ...]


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
        return [audit for audit in self.audits if audit.shared_p_value <= _GUARD_LEVEL]

    def falling_short(self) -> list[Audit]:
        """The promises whose limit is clearly exceeded now, for whatever cause."""
        return [
            audit
            for audit in self.audits
            if rate_exceeds(audit.failures, audit.at_risk, audit.promise.limit) * audit.scopes
            < _SHORTFALL_LEVEL
        ]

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
    asked["weight_kind"] = bundle.schema.weight_kind
    for kind, rule in bundle.rules.items():
        asked |= kind.terms(rule)
    return asked


def change_between(champion: Bundle, challenger: Bundle) -> str | None:
    """Why the two cannot be compared, if they cannot."""
    if champion.classes != challenger.classes:
        return "The model's classes have changed."
    before, after = requests(champion), requests(challenger)
    changed = [
        f"{key} from {before.get(key)} to {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    return f"The requested guarantees have changed: {', '.join(changed)}." if changed else None


@dataclass(frozen=True)
class Gate:
    """Paired comparisons of log loss, with guards on every promise and on accuracy."""

    settings: RegistrySettings

    def against_champion(self, challenger: TestedBundle, champion: TestedBundle) -> Verdict:
        """Pass a challenger that is better, or no worse and mends a promise or acts better."""
        ours, theirs = challenger.outcomes, champion.outcomes
        gain = self._difference(theirs.nll - ours.nll, ours)
        facts = _compared(ours, theirs, gain, "the champion")
        if objection := self._objection(challenger, theirs):
            return Verdict(False, (objection, facts))
        if gain.low > 0:
            return Verdict(True, ("It beat the champion before it.", facts))
        allowance = self.settings.tolerance * theirs.mean(theirs.nll)
        if gain.high >= 0 and gain.estimate >= -allowance and not challenger.falling_short():
            for audit in champion.falling_short():
                if challenger.has_tested(audit.promise):
                    mended = "It is no worse, and mends a promise that the champion breaks."
                    return Verdict(True, (f"{mended} {audit.finding}", facts))
            if better := self._better_actions(challenger, champion):
                return Verdict(True, (f"It is no worse, and {better}.", facts))
        outcome = "worse than" if gain.high < 0 else "not clearly better than"
        return Verdict(False, (f"It is {outcome} the champion.", facts))

    def against_model(self, challenger: TestedBundle, raw: Scored, occasion: str) -> Verdict:
        """With no champion to compare with, pass a challenger that does no harm."""
        gain = self._difference(raw.nll - challenger.outcomes.nll, raw)
        facts = _compared(challenger.outcomes, raw, gain, "the uncalibrated model")
        objection = self._objection(challenger, raw)
        if gain.high < -self.settings.tolerance * raw.mean(raw.nll):
            objection = "It is worse than the uncalibrated model."
        return Verdict(objection is None, (objection or occasion, facts))

    def _better_actions(self, challenger: TestedBundle, champion: TestedBundle) -> str | None:
        ours, theirs, rows = challenger.bundle.actions, champion.bundle.actions, challenger.outcomes
        if ours is None or theirs is None:
            return None
        if set(ours.out_of_reach()) < set(theirs.out_of_reach()):
            return "reaches a recall or precision that the champion could not"
        if not ours.costs:
            return None
        paid = [ours.matrix_[rows.label, one.outcomes.action] for one in (champion, challenger)]
        saving = self._difference(paid[0] - paid[1], rows)
        return f"its actions cost {saving.estimate:.4g} less a row" if saving.low > 0 else None

    def _objection(self, challenger: TestedBundle, rival: Scored) -> str | None:
        drop = self._difference(1.0 * rival.correct - challenger.outcomes.correct, rival)
        if drop.low > 0 and drop.estimate > self.settings.max_accuracy_drop:
            return (
                f"Its accuracy is {100 * drop.estimate:.1f} points lower. "
                "Setting select.keep_prediction would prevent that."
            )
        if broken := challenger.broken():
            return f"It breaks a promise. {broken[0].finding}"
        return None

    def _difference(self, per_row: Array, rows: Scored) -> Interval:
        from scipy.special import stdtrit

        sampling = Sampling(rows.weight, rows.group)  # the weights' unit must sway no verdict
        mean, error = sampling.mean_and_error(per_row)
        margin = stdtrit(max(sampling.size(len(rows)) - 1, 1), self.settings.confidence) * error
        return Interval(mean, mean - margin, mean + margin)


def _compared(ours: Scored, theirs: Scored, gain: Interval, rival: str) -> str:
    return (
        f"On {len(ours):,} held-out rows its NLL is {ours.mean(ours.nll):.4f}, against "
        f"{theirs.mean(theirs.nll):.4f} for {rival}: "
        f"a gain of between {gain.low:+.4f} and {gain.high:+.4f}."
    )
