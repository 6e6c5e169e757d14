"""The gate: whether a challenger should replace the champion."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..config.sections import RegistrySettings
from ..core.numerics import Array
from ..evaluation.outcomes import Scored
from ..metrics.intervals import Interval
from ..metrics.sampling import Sampling
from ..promises import Audit
from .contestants import TestedBundle
from .setbacks import Setback, cost_rise, price_rises


class Verdict(NamedTuple):
    """Whether a challenger passed, and why."""

    passed: bool
    reasons: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    """What a person must hear of one that passed."""
    waits: bool = False
    """Whether a person must also agree."""

    def despite(self, setbacks: Iterable[Setback]) -> Self:
        """The same, with some setbacks if it passed."""
        found = list(setbacks) if self.passed else []
        held, told = (tuple(one.text for one in found if one.waits == w) for w in (True, False))
        reasons, warnings = (*held, *self.reasons, *told), (*self.warnings, *held, *told)
        return type(self)(self.passed, reasons, warnings, self.waits or bool(held))


@dataclass(frozen=True)
class Gate:
    """Compares what users act on: the probabilities, each promise, its price, and the cost."""

    settings: RegistrySettings

    def against_champion(
        self, challenger: TestedBundle, champion: TestedBundle, short: list[Audit]
    ) -> Verdict:
        """One that passes on its merits waits if a promise or its actions are far dearer.

        `short` are the promises that the champion falls short of.
        """
        verdict = self._on_merit(challenger, champion, short)
        most, saving = self.settings.max_price_rise, self._saving(challenger, champion)
        dearer = [
            *price_rises(challenger, champion, most, short),
            *cost_rise(saving, champion, most, short),
        ]
        return verdict.despite(dearer)

    def _on_merit(
        self, challenger: TestedBundle, champion: TestedBundle, short: list[Audit]
    ) -> Verdict:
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
            for audit in short:
                if challenger.has_tested(audit.promise):
                    mended = "It is no worse, and mends a promise that the champion breaks."
                    return Verdict(True, (f"{mended} {audit.finding}", facts))
            if better := self._acts_better(challenger, champion):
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

    def _acts_better(self, challenger: TestedBundle, champion: TestedBundle) -> str | None:
        before, after = champion.out_of_reach(), challenger.out_of_reach()
        if after < before:
            name = min(promise.name for promise in before - after).replace("_", " ")
            return f"reaches a promise of {name} that the champion could not"
        saving = self._saving(challenger, champion)
        if saving and saving.low > 0:
            return f"its actions cost {saving.estimate:.4g} less a row"
        return None

    def _saving(self, challenger: TestedBundle, champion: TestedBundle) -> Interval | None:
        ours, theirs = challenger.costs(), champion.costs()
        if ours is None or theirs is None:
            return None
        return self._difference(theirs - ours, challenger.outcomes)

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
