"""The gate: whether a challenger should replace the champion."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from ...core.numerics import Array
from ...core.rows import Rows
from ...core.statistics.intervals import Interval
from ...core.statistics.sampling import Sampling
from ...model.bundle.bundle import Bundle
from ...model.promises.base import PromiseTest
from ..config.params import Params, RegistrySettings
from ..evaluate.outcomes import Outcomes, Scored, observe, score_raw
from .candidates import (
    Candidate,
    Regression,
    change_between,
    cost_rise,
    efficiency_losses,
    regressions_from_reference,
    was_learned,
)

_FEWEST_UNITS = {"rows": 30, "groups": 10}


class Champion(NamedTuple):
    """The bundle in service."""

    bundle: Bundle
    learned: Array
    """The sorted hashes of its fit and conformal rows."""
    same_model: bool = True


class GateOutcome(StrEnum):
    """What becomes of a challenger. The registry stores these values."""

    PASSED = "passed"
    WAITING = "awaiting approval"
    REFUSED = "refused"


class GateVerdict(NamedTuple):
    """Whether a challenger passed, and why. Act on its `outcome`."""

    passed: bool
    reasons: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    """The regressions of one that passed, which a person must be told of."""
    waits: bool = False
    """Whether one of those needs a person's approval."""

    def outcome(self, manual_approval: bool = False) -> GateOutcome:
        """Whether to promote the challenger, hold it for a person, or refuse it.

        >>> print(GateVerdict(True, ()).outcome(), "/", GateVerdict(True, ()).outcome(True))
        passed / awaiting approval
        """
        if not self.passed:
            return GateOutcome.REFUSED
        return GateOutcome.WAITING if self.waits or manual_approval else GateOutcome.PASSED

    def despite(self, regressions: Iterable[Regression]) -> Self:
        """The verdict with some regressions added. They matter only if it passed."""
        found = list(regressions) if self.passed else []
        blocking = tuple(one.text for one in found if one.waits)
        others = tuple(one.text for one in found if not one.waits)
        return self._replace(
            reasons=(*blocking, *self.reasons, *others),
            warnings=(*self.warnings, *blocking, *others),
            waits=self.waits or bool(blocking),
        )


def judge(
    challenger: Bundle,
    champion: Champion | None,
    test: Callable[[], Iterable[Rows]],
    params: Params,
    others: Callable[[], Iterable[Rows]] = tuple,
) -> GateVerdict:
    """The gate's verdict. `test` streams the challenger's test rows, and `others` its other rows.

    The other rows cannot test the challenger, but do help to show the champion's shortfalls.
    """
    gate, why_not = _Gate(params.registry), why_incomparable(challenger, champion)
    baseline = None
    if champion and not why_not:
        baseline = _with_online_rows(champion, test, params.monitor.min_rows)

    def candidate(bundle: Bundle, batches: Iterable[Rows]) -> Candidate:
        if baseline:
            batches = (rows[~was_learned(rows, baseline.learned)] for rows in batches)
        if not bundle.needs_features:  # it may have been fitted on other ones
            batches = (replace(rows, features=None) for rows in batches)
        return Candidate(
            bundle, Outcomes.join(observe(bundle, rows, is_capped=True) for rows in batches)
        )

    ours = candidate(challenger, test())
    count, unit = len(ours.outcomes), "rows"
    if ours.outcomes.group is not None:
        count, unit = len(np.unique(ours.outcomes.group)), "groups"
    if champion and count < _FEWEST_UNITS[unit]:
        return GateVerdict(False, (f"Only {count} test {unit} are new: too few to judge.",))
    if baseline:
        shortfalls = candidate(baseline.bundle, chain(test(), others())).shortfalls()
        return gate.against_champion(ours, candidate(baseline.bundle, test()), shortfalls)
    verdict = gate.against_model(ours, Scored.join(map(score_raw, test())), str(why_not))
    if champion:
        return verdict.despite(regressions_from_reference(ours, champion.bundle, params.registry))
    return verdict


def why_incomparable(challenger: Bundle, champion: Champion | None) -> str | None:
    """Why the challenger cannot be compared with a champion on the same rows, if it cannot."""
    if champion is None:
        return "It is no worse than the uncalibrated model, and had no champion to beat."
    if not champion.same_model:
        return "The base model has changed."
    if champion.bundle.needs_features and _features(champion.bundle) != _features(challenger):
        return "The champion needs features that the data no longer has."
    return change_between(champion.bundle, challenger)


def _features(bundle: Bundle) -> tuple[object, ...]:
    """One missing value turns the kind `values` into `columns`, for the same features."""
    schema = bundle.schema
    kind = "values" if schema.feature_kind == "columns" else schema.feature_kind
    return bundle.contract.feature_count, schema.feature_names, schema.categorical, kind


def _with_online_rows(
    champion: Champion, test: Callable[[], Iterable[Rows]], min_rows: int
) -> Champion:
    """Count the rows of its online updates as learned too, if enough test rows remain.

    Otherwise they stay in the test, since they bias it only slightly in the champion's favour.
    """
    if (steering := champion.bundle.steering) is None:
        return champion
    learned = np.union1d(champion.learned, steering.seen)
    left = sum(int((~was_learned(rows, learned)).sum()) for rows in test())
    return champion._replace(learned=learned) if left >= min_rows else champion


@dataclass(frozen=True)
class _Gate:
    """Compares what users act on: the probabilities, each promise, its efficiency, and the cost."""

    settings: RegistrySettings

    def against_model(
        self, challenger: Candidate, raw: Scored, why_no_champion: str
    ) -> GateVerdict:
        """With no champion to compare with, pass one that is no worse than the model itself."""
        gain = self._difference(raw.nll - challenger.outcomes.nll, raw)
        facts = _compared(challenger.outcomes, raw, gain, "the uncalibrated model")
        objection = self._objection(challenger, raw)
        if gain.high < -self.settings.tolerance * raw.mean(raw.nll):
            objection = "It is worse than the uncalibrated model."
        return GateVerdict(objection is None, (objection or why_no_champion, facts))

    def against_champion(
        self, challenger: Candidate, champion: Candidate, shortfalls: list[PromiseTest]
    ) -> GateVerdict:
        """One that passes still waits for a person if it is far less efficient, or costs far more.

        `shortfalls` are the promises whose limit the champion exceeds.
        """
        most, saving = self.settings.max_price_rise, self._saving(challenger, champion)
        regressions = chain(
            efficiency_losses(challenger, champion, most, shortfalls),
            cost_rise(saving, champion, most, shortfalls),
        )
        return self._on_merit(challenger, champion, shortfalls, saving).despite(regressions)

    def _on_merit(
        self,
        challenger: Candidate,
        champion: Candidate,
        shortfalls: list[PromiseTest],
        saving: Interval | None,
    ) -> GateVerdict:
        """Pass one that is better, or is no worse and restores a promise or acts better."""
        ours, theirs = challenger.outcomes, champion.outcomes
        gain = self._difference(theirs.nll - ours.nll, ours)
        facts = _compared(ours, theirs, gain, "the champion")
        if objection := self._objection(challenger, theirs):
            return GateVerdict(False, (objection, facts))
        if gain.low > 0:
            return GateVerdict(True, ("It beat the champion before it.", facts))
        allowance = self.settings.tolerance * theirs.mean(theirs.nll)
        if gain.high >= 0 and gain.estimate >= -allowance and not challenger.shortfalls():
            for test in shortfalls:
                if challenger.has_tested(test.promise):
                    restored = "It is no worse, and restores a promise that the champion breaks."
                    return GateVerdict(True, (f"{restored} {test.finding}", facts))
            if better := _better_actions(challenger, champion, saving):
                return GateVerdict(True, (f"It is no worse, and {better}.", facts))
        outcome = "worse than" if gain.high < 0 else "not clearly better than"
        return GateVerdict(False, (f"It is {outcome} the champion.", facts))

    def _objection(self, challenger: Candidate, baseline: Scored) -> str | None:
        """What refuses a challenger whatever its NLL: lower accuracy, or a broken promise."""
        drop = self._difference(1.0 * baseline.correct - challenger.outcomes.correct, baseline)
        is_by_class = not challenger.bundle.schema.is_multilabel
        if is_by_class and drop.low > 0 and drop.estimate > self.settings.max_accuracy_drop:
            return (
                f"Its accuracy is {100 * drop.estimate:.1f} points lower. "
                "Setting select.keep_prediction would prevent that."
            )
        if (cascade := challenger.bundle.cascade) and not cascade.reachable_:
            return "Its limit on the total error is out of reach."
        if broken := challenger.broken():
            return f"It breaks a promise. {broken[0].finding}"
        return None

    def _saving(self, challenger: Candidate, champion: Candidate) -> Interval | None:
        ours, theirs = challenger.outcomes.cost, champion.outcomes.cost
        if ours is None or theirs is None:
            return None
        return self._difference(theirs - ours, challenger.outcomes)

    def _difference(self, per_row: Array, rows: Scored) -> Interval:
        """The mean of some paired differences, with a one-sided t bound at each end."""
        from scipy.special import stdtrit

        sampling = Sampling(rows.weight, rows.group)  # so the weights' unit changes no verdict
        mean, error = sampling.mean_and_error(per_row)
        margin = stdtrit(max(sampling.size(len(rows)) - 1, 1), self.settings.confidence) * error
        return Interval(mean, mean - margin, mean + margin)


def _better_actions(
    challenger: Candidate, champion: Candidate, saving: Interval | None
) -> str | None:
    before, after = champion.out_of_reach(), challenger.out_of_reach()
    if after < before:
        name = min(promise.name for promise in before - after).replace("_", " ")
        return f"reaches a promise of {name} that the champion could not"
    if saving and saving.low > 0:
        return f"its actions cost {saving.estimate:.4g} less a row"
    return None


def _compared(ours: Scored, theirs: Scored, gain: Interval, baseline: str) -> str:
    return (
        f"On {len(ours):,} held-out rows its NLL is {ours.mean(ours.nll):.4f}, against "
        f"{theirs.mean(theirs.nll):.4f} for {baseline}: "
        f"a gain of between {gain.low:+.4f} and {gain.high:+.4f}."
    )
