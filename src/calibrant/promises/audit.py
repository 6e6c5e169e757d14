"""Setting a promise against rows: it is kept, broken or unknown."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self, TypedDict

import numpy as np

from ..core.numerics import Array
from ..metrics.intervals import Interval, binomial_interval
from ..metrics.sampling import Sampling
from .base import Promise

_BROKEN_BELOW = 0.005  # a p-value, shared among the promise's scopes
_IN_DOUBT_BELOW = 0.025
_WIDEST_EXCESS = 0.05


class State(StrEnum):
    """What some rows say of a promise."""

    KEPT = "kept"
    BROKEN = "broken"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Tally:
    """How each row fared under one promise."""

    at_risk: Array
    failed: Array
    """Whether it failed. It counts only for a row at risk."""
    price: Array


class AuditRecord(TypedDict):
    """An audit as JSON. Figures are as people speak of them: coverage, not the share missed."""

    name: str
    per: str | None
    scope: str
    state: str
    target: float
    observed: float | None
    low: float | None
    high: float | None
    rows: int
    price_name: str
    price: float | None
    promise: str
    finding: str


@dataclass(frozen=True)
class Audit:
    """What some rows showed of a promise.

    It is broken if luck cannot explain the failures. It is kept if luck readily can, and the rows
    also rule out twice the limit, or five points over it if that is less. Else it is unknown.

    Args:
        promise: What was promised.
        at_risk: The rows in its scope that could have failed, as independent trials.
        failures: Those that did.
        p_value: The chance of that many failures, if the promise holds.
        price: The mean cost of keeping it, such as the size of a set. None without rows.
        scopes: How many scopes had the same promise, and so as many chances of bad luck.
        rows: The rows at risk, however few trials they are worth.

    Example:
        >>> from calibrant.promises.coverage import Coverage
        >>> audit = Audit(Coverage(0.1), at_risk=1000, failures=98, p_value=0.6, price=1.2)
        >>> print(audit.state, audit.rate.estimate)
        kept 0.098
    """

    promise: Promise
    at_risk: float
    failures: float
    p_value: float
    price: float | None
    scopes: int = 1
    rows: int | None = None

    @classmethod
    def of(
        cls,
        promise: Promise,
        tally: Tally,
        inside: Array,
        scopes: int = 1,
        sampling: Sampling | None = None,
    ) -> Self:
        """Count a tally's rows that are `inside` the promise's scope."""
        share = float(inside.mean()) if len(inside) else 0.0
        sampling = (sampling or Sampling())[inside]
        risked, everyone = tally.at_risk[inside], np.ones(inside.sum(), bool)
        failures, at_risk = sampling.counts(
            risked, tally.failed[inside], everyone if promise.chooses_rows else None
        )
        p_value = promise.p_value(failures, at_risk, share) if at_risk else 1.0
        price = sampling.mean(tally.price[inside]) if inside.any() else None
        return cls(promise, at_risk, failures, p_value, price, scopes, int(risked.sum()))

    @property
    def rate(self) -> Interval | None:
        """The rate of failure with its 95% interval, if any row was at risk."""
        return binomial_interval(self.failures, self.at_risk) if self.at_risk else None

    @property
    def shared_p_value(self) -> float:
        """The p-value, allowing for every scope that has the same promise."""
        return min(self.p_value * self.scopes, 1.0)

    @property
    def state(self) -> State:
        """Kept, broken or unknown."""
        if self.shared_p_value < _BROKEN_BELOW:
            return State.BROKEN
        rate, limit = self.rate, self.promise.limit
        is_narrow = rate is not None and rate.high <= limit + min(limit, _WIDEST_EXCESS)
        return State.KEPT if is_narrow and self.p_value >= _IN_DOUBT_BELOW else State.UNKNOWN

    @property
    def finding(self) -> str:
        """What was observed, as a sentence."""
        if self.price is None:
            return self.promise.in_scope("there is no row to test the promise on")
        rate = self.failures / self.at_risk if self.at_risk else None
        return self.promise.in_scope(self.promise.finding(rate, self.price))

    def as_data(self) -> AuditRecord:
        """The audit as JSON."""
        promise, rate = self.promise, self.rate
        ends = [promise.figure(rate.low), promise.figure(rate.high)] if rate else []
        return AuditRecord(
            name=promise.name,
            per=promise.scope.per,
            scope=str(promise.scope),
            state=str(self.state),
            target=promise.figure(promise.limit),
            observed=promise.figure(rate.estimate) if rate else None,
            low=min(ends, default=None),
            high=max(ends, default=None),
            rows=round(self.at_risk) if self.rows is None else self.rows,
            price_name=promise.price_name,
            price=self.price,
            promise=str(promise),
            finding=self.finding,
        )

    def __str__(self) -> str:
        return f"{self.finding} The promise is {self.state}."
