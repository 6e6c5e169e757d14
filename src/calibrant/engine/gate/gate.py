"""The gate: whether a challenger should replace the champion."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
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
    against_record,
    change_between,
    cost_rise,
    efficiency_losses,
    was_learned,
)

_FEWEST_UNITS = {"rows": 30, "groups": 10}


class GateVerdict(NamedTuple):
    """Whether a challenger passed, and why."""

    passed: bool
    reasons: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    """What a person must hear of one that passed."""
    waits: bool = False
    """Whether a person must also agree."""

    def despite(self, setbacks: Iterable[Regression]) -> Self:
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
        self, challenger: Candidate, champion: Candidate, short: list[PromiseTest]
    ) -> GateVerdict:
        """One that passes on its merits waits if a promise or its actions are far dearer.

        `short` are the promises that the champion falls short of.
        """
        verdict = self._on_merit(challenger, champion, short)
        most, saving = self.settings.max_price_rise, self._saving(challenger, champion)
        dearer = [
            *efficiency_losses(challenger, champion, most, short),
            *cost_rise(saving, champion, most, short),
        ]
        return verdict.despite(dearer)

    def _on_merit(
        self, challenger: Candidate, champion: Candidate, short: list[PromiseTest]
    ) -> GateVerdict:
        """Pass a challenger that is better, or no worse and mends a promise or acts better."""
        ours, theirs = challenger.outcomes, champion.outcomes
        gain = self._difference(theirs.nll - ours.nll, ours)
        facts = _compared(ours, theirs, gain, "the champion")
        if objection := self._objection(challenger, theirs):
            return GateVerdict(False, (objection, facts))
        if gain.low > 0:
            return GateVerdict(True, ("It beat the champion before it.", facts))
        allowance = self.settings.tolerance * theirs.mean(theirs.nll)
        if gain.high >= 0 and gain.estimate >= -allowance and not challenger.falling_short():
            for audit in short:
                if challenger.has_tested(audit.promise):
                    mended = "It is no worse, and mends a promise that the champion breaks."
                    return GateVerdict(True, (f"{mended} {audit.finding}", facts))
            if better := self._acts_better(challenger, champion):
                return GateVerdict(True, (f"It is no worse, and {better}.", facts))
        outcome = "worse than" if gain.high < 0 else "not clearly better than"
        return GateVerdict(False, (f"It is {outcome} the champion.", facts))

    def against_model(self, challenger: Candidate, raw: Scored, occasion: str) -> GateVerdict:
        """With no champion to compare with, pass a challenger that does no harm."""
        gain = self._difference(raw.nll - challenger.outcomes.nll, raw)
        facts = _compared(challenger.outcomes, raw, gain, "the uncalibrated model")
        objection = self._objection(challenger, raw)
        if gain.high < -self.settings.tolerance * raw.mean(raw.nll):
            objection = "It is worse than the uncalibrated model."
        return GateVerdict(objection is None, (objection or occasion, facts))

    def _acts_better(self, challenger: Candidate, champion: Candidate) -> str | None:
        before, after = champion.out_of_reach(), challenger.out_of_reach()
        if after < before:
            name = min(promise.name for promise in before - after).replace("_", " ")
            return f"reaches a promise of {name} that the champion could not"
        saving = self._saving(challenger, champion)
        if saving and saving.low > 0:
            return f"its actions cost {saving.estimate:.4g} less a row"
        return None

    def _saving(self, challenger: Candidate, champion: Candidate) -> Interval | None:
        ours, theirs = challenger.costs(), champion.costs()
        if ours is None or theirs is None:
            return None
        return self._difference(theirs - ours, challenger.outcomes)

    def _objection(self, challenger: Candidate, rival: Scored) -> str | None:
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
) -> GateVerdict:
    """The gate's verdict. `test` streams the challenger's test rows, and `others` its other rows.

    Those cannot test the challenger, but do help to show which promises the champion is short of.
    """
    gate, occasion = Gate(params.registry), why_no_rival(challenger, champion)
    rival = None if occasion else champion

    rival = rival and _minding_steering(rival, test, params.monitor.min_rows)

    def tested(bundle: Bundle, batches: Iterable[Rows]) -> Candidate:
        unseen = (rows[~was_learned(rows, rival.learned)] if rival else rows for rows in batches)
        if not bundle.needs_features:  # which it may not know
            unseen = (replace(rows, features=None) for rows in unseen)
        return Candidate(bundle, Outcomes.join(observe(bundle, rows) for rows in unseen))

    ours = tested(challenger, test())
    groups = ours.outcomes.group
    count, unit = (
        (len(ours.outcomes), "rows") if groups is None else (len(np.unique(groups)), "groups")
    )
    if champion and count < _FEWEST_UNITS[unit]:
        return GateVerdict(False, (f"Only {count} test {unit} are new: too few to judge.",))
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
