"""The evidence that some groups of rows are miscalibrated."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from ..core.numerics import Array
from ..metrics.intervals import binomial_interval, rate_exceeds
from .outcomes import Scored
from .records import Gap

_LEVEL = 0.01
_WIDE, _TIMES = 0.05, 1.5  # a gap matters if it is this wide, or a small rate is off by this factor


@dataclass(frozen=True)
class Gaps:
    """Each numbered group's mean forecast against what happened."""

    of: Literal["confidence", "event"]
    forecast: Array
    observed: Array
    trials: Array
    p_value: Array
    is_off: Array

    @classmethod
    def among(
        cls, groups: Array, count: int, scored: Scored, of: Literal["confidence", "event"]
    ) -> Self:
        """Test each group with a binomial at its mean forecast, which errs towards calm."""
        claims, outcomes = (
            (scored.forecast, scored.happened)
            if of == "event"
            else (scored.confidence, scored.correct)
        )
        weight = np.bincount(groups, scored.weight, count)
        divisor = np.where(weight > 0, weight, 1)
        forecast, observed = (
            (np.bincount(groups, scored.weight * values, count) / divisor).clip(0, 1)
            for values in (claims, outcomes)
        )
        events, trials = scored.weighting.counts_by(groups, outcomes, count)
        tails = (
            rate_exceeds(events, trials, forecast),
            rate_exceeds(trials - events, trials, 1 - forecast),
        )
        p_value = np.minimum(2 * np.minimum(*tails) * max(np.count_nonzero(weight), 1), 1)
        is_large = (np.abs(observed - forecast) >= _WIDE) | (
            1 - observed >= _TIMES * (1 - forecast)
        )
        if of == "event":
            is_large |= (observed >= _TIMES * forecast) | (_TIMES * observed <= forecast)
        return cls(of, forecast, observed, trials, p_value, is_large & (p_value < _LEVEL))

    @property
    def harm(self) -> Array:
        """A rank: first whether a group is off, then how sure that is, then how wide its gap."""
        return (
            1000 * self.is_off
            - np.log(self.p_value + 1e-300)
            + np.abs(self.observed - self.forecast) / 100
        )

    def record(self, group: int) -> Gap:
        """One group's figures."""
        observed, trials = float(self.observed[group]), float(self.trials[group])
        _, low, high = binomial_interval(observed * trials, trials) if trials else (0, 0, 1)
        return Gap(
            of=self.of,
            forecast=float(self.forecast[group]),
            observed=observed,
            low=low,
            high=high,
            p_value=float(self.p_value[group]),
            is_off=bool(self.is_off[group]),
        )


def each_view(groups: Array, count: int, scored: Scored, two_classes: bool) -> list[Gaps]:
    """Of two classes, errors on either side of a half may cancel in the event's rate alone."""
    confidence = Gaps.among(groups, count, scored, "confidence")
    return [Gaps.among(groups, count, scored, "event"), confidence] if two_classes else [confidence]


def worst(views: list[Gaps], group: int) -> Gap:
    """A group's first view, unless it is off in another and not in that."""
    return next((view for view in views if view.is_off[group]), views[0]).record(group)
