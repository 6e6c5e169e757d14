"""The gate: whether a challenger should replace the champion."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

from ..bundle.bundle import Bundle
from ..conformal.threshold import shortfall_p_value
from ..metrics.intervals import Interval, binomial_interval, mean_and_error
from ..core.numerics import Array
from ..evaluation.outcomes import Outcomes, Scored

_GUARD_LEVEL = 0.001  # the chance that the coverage guard stops a sound challenger
FEWEST_ROWS = 30


class Verdict(NamedTuple):
    """Whether a challenger passed, and why."""

    passed: bool
    reasons: tuple[str, ...]


class Entrant(NamedTuple):
    """A bundle, and its outcomes on rows that neither entrant has learned from."""

    bundle: Bundle
    outcomes: Outcomes

    @property
    def coverage(self) -> str:
        """Its coverage beside its target, in words."""
        return f"{self.outcomes.covered.mean():.1%} against {1 - self.bundle.sets.alphas[0]:.1%}"

    @property
    def is_sound(self) -> bool:
        """Whether luck, in these rows or in its threshold's, explains any shortfall."""
        sets, missed = self.bundle.sets, int((~self.outcomes.covered).sum())
        chance = shortfall_p_value(missed, len(self.outcomes), sets.rows_, sets.alphas[0])
        return chance > _GUARD_LEVEL

    @property
    def falls_short(self) -> bool:
        """Whether its coverage is clearly below its target now, for whatever cause."""
        missed, rows = (~self.outcomes.covered).sum(), len(self.outcomes)
        return binomial_interval(missed, rows).low > self.bundle.sets.alphas[0]


def requests(bundle: Bundle) -> dict[str, Any]:
    """What the user asked of a bundle. A champion that was asked something else is no rival."""
    selection = bundle.calibrator.get_params()
    return {
        "alpha": bundle.sets.alphas,
        "per": bundle.sets_per or bundle.sets.by,
        "goal": bundle.sets.goal,
        "allow_empty": bundle.sets.allow_empty,
        "randomized": bundle.sets.randomized,
        "max_error": bundle.escalation.max_error,
        "confidence": bundle.escalation.confidence,
        "false_alarm_rate": bundle.novelty.false_alarm_rate,
        "keep_prediction": selection.get("keep_prediction"),
        "logits_only": selection.get("logits_only"),
    }


def change_between(champion: Bundle, challenger: Bundle) -> str | None:
    """Why the two cannot be compared, if they cannot."""
    if champion.classes != challenger.classes:
        return "The model's classes have changed."
    before, after = requests(champion), requests(challenger)
    changed = [
        f"{key} from {before[key]} to {after[key]}" for key in after if before[key] != after[key]
    ]
    return f"The requested guarantees have changed: {', '.join(changed)}." if changed else None


@dataclass(frozen=True)
class Gate:
    """Paired comparisons of log loss, with guards on coverage and accuracy."""

    confidence: float
    """How sure, one-sided, a difference has to be."""
    tolerance: float
    """The share of the rival's log loss by which a challenger may trail and be no worse."""
    max_accuracy_drop: float

    def against_champion(self, challenger: Entrant, champion: Entrant) -> Verdict:
        """Pass a challenger that is better, or that is no worse and mends broken coverage."""
        ours, theirs = challenger.outcomes, champion.outcomes
        if len(ours) < FEWEST_ROWS:
            return Verdict(
                False, (f"Only {len(ours)} test rows are new to both: too few to judge.",)
            )
        gain = self._difference(theirs.nll - ours.nll, ours)
        facts = _compared(ours, theirs, gain, "the champion")
        if objection := self._objection(challenger, theirs):
            return Verdict(False, (objection, facts))
        if gain.low > 0:
            return Verdict(True, ("It beat the champion before it.", facts))
        no_worse = gain.high >= 0 and gain.estimate >= -self.tolerance * theirs.mean(theirs.nll)
        if no_worse and champion.falls_short and not challenger.falls_short:
            mended = f"It is no worse, and mends the champion's coverage of {champion.coverage}."
            return Verdict(True, (mended, facts))
        outcome = "worse than" if gain.high < 0 else "not clearly better than"
        return Verdict(False, (f"It is {outcome} the champion.", facts))

    def against_model(self, challenger: Entrant, raw: Scored, occasion: str) -> Verdict:
        """With no champion to compare with, pass a challenger that does no harm."""
        gain = self._difference(raw.nll - challenger.outcomes.nll, raw)
        facts = _compared(challenger.outcomes, raw, gain, "the uncalibrated model")
        objection = self._objection(challenger, raw)
        if gain.high < -self.tolerance * raw.mean(raw.nll):
            objection = "It is worse than the uncalibrated model."
        return Verdict(objection is None, (objection or occasion, facts))

    def _objection(self, challenger: Entrant, rival: Scored) -> str | None:
        if not challenger.is_sound:
            return f"Its coverage is short: {challenger.coverage}."
        drop = self._difference(1.0 * rival.correct - challenger.outcomes.correct, rival)
        if drop.low > 0 and drop.estimate > self.max_accuracy_drop:
            return (
                f"Its accuracy is {100 * drop.estimate:.1f} points lower. "
                "Setting select.keep_prediction would prevent that."
            )
        return None

    def _difference(self, per_row: Array, rows: Scored) -> Interval:
        # Scaled to sum to the effective number of rows, so that their unit sways no verdict.
        weights = rows.weight * (rows.weight.sum() / (rows.weight @ rows.weight))
        mean, error = mean_and_error(per_row, weights)
        margin = NormalDist().inv_cdf(self.confidence) * error
        return Interval(mean, mean - margin, mean + margin)


def _compared(ours: Scored, theirs: Scored, gain: Interval, rival: str) -> str:
    return (
        f"On {len(ours):,} held-out rows its NLL is {ours.mean(ours.nll):.4f}, against "
        f"{theirs.mean(theirs.nll):.4f} for {rival}: "
        f"a gain of between {gain.low:+.4f} and {gain.high:+.4f}."
    )
