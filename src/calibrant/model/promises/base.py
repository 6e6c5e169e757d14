"""The type of every promise, and the test of whether some rows keep it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar, Self, TypedDict

import numpy as np

from ...core.estimator import Estimator
from ...core.numerics import Array
from ...core.statistics.intervals import Interval, binomial_interval, rate_exceeds
from ...core.statistics.sampling import Sampling
from .controller import ControllerState, UpdateInputs
from .evidence import Calibrated, Evidence

PER_CLASS, PER_CLUSTER = "class", "cluster"

_SMALL_SHARE = 0.1
_FARTHEST_FROM_LIMIT = 2

_BROKEN_BELOW = 0.005  # a p-value, shared among the promise's scopes
_IN_DOUBT_BELOW = 0.025
_WIDEST_EXCESS = 0.05


@dataclass(frozen=True)
class Scope:
    """The rows that a promise is about: all of them, or one class, cluster or segment value."""

    per: str | None = None
    """`class`, `cluster`, or a segment's name."""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.per} {self.name or '(blank)'}" if self.per else "all rows"


@dataclass(frozen=True)
class Promise:
    """Among the rows at risk in its `scope`, a failure happens at most `limit` of the time.

    A subclass is one kind of promise. Its class methods set and apply the rule, an estimator that
    holds the thresholds. Its instances are what that rule promises, one for each limit and scope.

    Example:
        >>> from calibrant.model.promises.coverage import Coverage
        >>> print(Coverage(0.1, Scope("site", "north")))
        In site north: sets hold the true label in at least 90% of rows.
    """

    name: ClassVar[str]
    """What the monitor, the report and the backtest call its figure."""
    price_name: ClassVar[str]
    price_column: ClassVar[str] = ""
    """The column of a bundle's reference that holds each row's price, if one does."""
    rule_type: ClassVar[type[Estimator]]
    rule_name: ClassVar[str]
    """The bundle's name for the rule."""
    output: ClassVar[str]
    """The prediction's name for what the rule decides."""
    section: ClassVar[str] = "decisions"
    """The section of `params.yaml` that holds the rule's settings."""
    needs_labels: ClassVar[bool] = True
    """Whether a failure is a wrong answer. If it is not, a breach shows that rows have moved."""
    chooses_rows: ClassVar[bool] = False
    """Whether the rule picks the rows at risk. Its price is their share, so more is better."""
    margin: ClassVar[float] = 1
    """The share of its limit that steering aims at, when it has neither debt nor credit."""
    least_aim: ClassVar[float] = 0
    """The share of that to which debt may lower it, if the rule chooses its rows."""

    limit: float
    scope: Scope = Scope()

    @classmethod
    def new_rule(cls, settings: Mapping[str, Any]) -> Any:
        """The unfitted rule that its `section` and `seed` ask for, or None if they ask for none."""
        taken = cls.rule_type().get_params()
        return cls.rule_type(**{key: value for key, value in settings.items() if key in taken})

    @classmethod
    def certify(cls, rule: Any, evidence: Evidence) -> None:
        """Set the rule's thresholds, on rows that did not shape it."""
        raise NotImplementedError

    @classmethod
    def decide(cls, rule: Any, rows: Calibrated, limit: float | None = None) -> Array:
        """The rule's decision for each row. `limit` picks among several that it was fitted for."""
        raise NotImplementedError

    @classmethod
    def made_by(cls, rule: Any, classes: Sequence[str]) -> Iterator[Self]:
        """What a certified rule promises, its default limit for all rows first."""
        raise NotImplementedError

    @classmethod
    def alternatives(cls, rule: Any, rows: Calibrated) -> Iterator[tuple["Promise", Array]]:
        """What the rule would have promised and decided at some other limits."""
        return iter(())

    @classmethod
    def steer(cls, rule: Any, course: UpdateInputs) -> None:
        """Move the rule's thresholds to where the course aims. By default they stay."""

    @classmethod
    def terms(cls, rule: Any) -> dict[str, Any]:
        """What the user asked of the rule. Bundles with other terms are not rivals."""
        return {key: value for key, value in rule.get_params().items() if key != "seed"}

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> "Tally":
        """Which rows were at risk and which failed, whatever their scope, and what each cost."""
        raise NotImplementedError

    def expected(self, decided: Array, rows: Calibrated) -> tuple[Array, Array] | None:
        """Each row's chance of being at risk in this scope, and of failing, as forecast."""
        return None

    def expected_rate(self, decided: Array, rows: Calibrated, weights: Array) -> float | None:
        """The rate of failure that the probabilities expect, if they put any row at risk."""
        chances = self.expected(decided, rows)
        if chances is None or not (at_risk := weights @ chances[0]):
            return None
        return float(weights @ chances[1] / at_risk)

    def state_in(self, inputs: UpdateInputs) -> ControllerState:
        """Its controller's state, which is blank at first."""
        return inputs.accounts.get(self.title, ControllerState())

    def target(self, inputs: UpdateInputs) -> float:
        """The rate of failure that the probabilities should expect of the new threshold.

        It starts from what they expected of the certified one, so with no shift little moves.
        """
        state, usual = self.state_in(inputs), self.margin * self.limit
        fitted = inputs.expected_rates.get(self.title, usual)
        fitted = np.clip(fitted, usual / _FARTHEST_FROM_LIMIT, usual * _FARTHEST_FROM_LIMIT)
        rate = usual + state.trust_in_fit(self.limit) * (fitted - usual)
        return float(rate * state.aim(self.chooses_rows, self.least_aim))

    def is_out_of_reach(self, rule: Any) -> bool:
        """Whether the rule keeps it only by an answer that says nothing, as by accepting no row."""
        return False

    def least_price(self, confidence: Array, weights: Array) -> float | None:
        """What plenty of labels would let it cost, on rows of this confidence, if that is known."""
        return None

    def price_rise(self, before: float, after: float) -> float:
        """How much dearer it has become, as a share. A trifle of all rows counts for little."""
        if self.chooses_rows:
            return (before - after) / min(max(before, _SMALL_SHARE), 0.5)
        return (after - before) / max(before, _SMALL_SHARE)

    def p_value(self, failures: float, at_risk: float, share: float) -> float:
        """The chance of this many failures if it holds. The scope has this `share` of all rows."""
        return float(rate_exceeds(failures, at_risk, self.limit))

    def figure(self, rate: float) -> float:
        """A rate of failure as people speak of it."""
        return rate

    def statement(self) -> str:
        """The promise in words, without its scope or a capital letter."""
        raise NotImplementedError

    def finding(self, rate: float | None, price: float) -> str:
        """What was observed, likewise. There is no rate if no row was at risk."""
        raise NotImplementedError

    @property
    def key(self) -> tuple[object, ...]:
        """What tells it from the bundle's other promises, in whichever scope."""
        return self.name, self.limit

    @property
    def family(self) -> tuple[object, ...]:
        """What it shares with the same promise in the other classes, clusters or segments."""
        return *self.key, self.scope.per

    @property
    def title(self) -> str:
        """What tells it from every other promise, as text to store its figures under."""
        return " ".join(map(str, (*self.key, self.scope)))

    def in_scope(self, words: str) -> str:
        """Make a sentence of some words about this promise's rows."""
        text = f"in {self.scope}: {words}." if self.scope.per else f"{words}."
        return text[0].upper() + text[1:]

    def __str__(self) -> str:
        return self.in_scope(self.statement())


def percent(share: float) -> str:
    """A limit, with no more digits than it was given with.

    >>> percent(1 - 0.005)
    '99.5%'
    """
    return f"{100 * share:.6g}%"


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


class PromiseRecord(TypedDict):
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
class PromiseTest:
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
        >>> from calibrant.model.promises.coverage import Coverage
        >>> audit = PromiseTest(Coverage(0.1), at_risk=1000, failures=98, p_value=0.6, price=1.2)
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

    def as_data(self) -> PromiseRecord:
        """The audit as JSON."""
        promise, rate = self.promise, self.rate
        ends = [promise.figure(rate.low), promise.figure(rate.high)] if rate else []
        return PromiseRecord(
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
