"""The type of every promise (a statistical guarantee), and the test of whether rows keep it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, ClassVar, Self, TypedDict

import numpy as np

from ...core.estimator import Estimator
from ...core.numerics import Array
from ...core.statistics.intervals import Interval, binomial_interval, binomial_tail
from ...core.statistics.sampling import Sampling
from . import significance
from .controller import ControllerState, UpdateInputs
from .evidence import Calibrated, Evidence

PER_CLASS, PER_CLUSTER = "class", "cluster"

_SMALL_SHARE = 0.1  # of all rows; a change in a smaller share is measured against this
_MAX_RATIO_TO_LIMIT = 2  # by which the fit's expected rate may move the controller's target
_MAX_EXCESS_IF_KEPT = 0.05  # of the interval's upper end over the limit


@dataclass(frozen=True)
class Scope:
    """The rows that a promise is about: all of them, or one class, cluster or segment value."""

    per: str | None = None
    """`class`, `cluster`, or a segment's name."""
    name: str = ""

    def __str__(self) -> str:
        """This text is part of `Promise.title`, a stored key, so it must not be reworded."""
        return f"{self.per} {self.name or '(blank)'}" if self.per else "all rows"


@dataclass(frozen=True)
class Tally:
    """The outcome of each row under one promise."""

    at_risk: Array
    failed: Array
    """Whether it failed. This counts only for a row at risk."""
    price: Array
    """Its measure of efficiency, such as the size of its set or whether it was accepted."""


@dataclass(frozen=True)
class Promise:
    """Among the rows at risk in its `scope`, a failure happens at most `limit` of the time.

    A subclass is one kind of promise. Its class methods fit and apply the rule, an estimator that
    holds the thresholds. Its instances are what that rule guarantees, one for each limit and scope.

    A full set never misses and a rule that accepts no row makes no error, so each promise also has
    a measure of efficiency, such as mean set size or acceptance rate. JSON calls that its `price`.

    Example:
        >>> from calibrant.model.promises.coverage import Coverage
        >>> print(Coverage(0.1, Scope("site", "north")))
        In site north: sets hold the true label in at least 90% of rows.
    """

    name: ClassVar[str]
    """The name of its figure in the monitor, the report and the backtest."""
    price_name: ClassVar[str]
    """The name of its measure of efficiency."""
    price_column: ClassVar[str] = ""
    """The column of a bundle's reference that holds that measure for each row, if one does."""
    rule_type: ClassVar[type[Estimator]]
    rule_name: ClassVar[str]
    """The bundle's name for the rule."""
    output: ClassVar[str]
    """The prediction's name for what the rule decides."""
    section: ClassVar[str] = "decisions"
    """The section of `params.yaml` that holds the rule's settings."""
    needs_labels: ClassVar[bool] = True
    """Whether a failure is a wrong answer. If it is not, a violation is a sign of drift."""
    chooses_rows: ClassVar[bool] = False
    """Whether the rule selects the rows at risk. Efficiency is their share, so more is better."""
    has_controller: ClassVar[bool] = True
    """Whether online recalibration makes up for its failures. Otherwise only a refit can."""
    margin: ClassVar[float] = 1
    """The share of its limit that the online controller targets when it has no excess errors."""
    least_aim: ClassVar[float] = 0
    """The share of that target to which excess errors may lower it, if the rule chooses rows."""

    limit: float
    scope: Scope = Scope()

    # The rule

    @classmethod
    def new_rule(cls, settings: Mapping[str, Any]) -> Any:
        """The unfitted rule that its `section` and `seed` ask for, or None if they ask for none."""
        taken = cls.rule_type().get_params()
        return cls.rule_type(**{key: value for key, value in settings.items() if key in taken})

    @classmethod
    def certify(cls, rule: Any, evidence: Evidence) -> None:
        """Set the rule's thresholds, on rows that played no part in fitting its scores."""
        raise NotImplementedError

    @classmethod
    def decide(cls, rule: Any, rows: Calibrated, limit: float | None = None) -> Array:
        """The rule's decision for each row. `limit` picks among several that it was fitted for."""
        raise NotImplementedError

    @classmethod
    def outputs(cls, rule: Any, rows: Calibrated, limit: float | None = None) -> dict[str, Array]:
        """Its decisions under the name `output`, and anything else that it tells of each row."""
        return {cls.output: cls.decide(rule, rows, limit)}

    @classmethod
    def made_by(cls, rule: Any, classes: Sequence[str]) -> Iterator[Self]:
        """What a certified rule promises, starting with its default limit for all rows."""
        raise NotImplementedError

    @classmethod
    def alternatives(cls, rule: Any, rows: Calibrated) -> Iterator[tuple["Promise", Array]]:
        """What the rule would have promised and decided at some other limits."""
        return iter(())

    @classmethod
    def terms(cls, rule: Any) -> dict[str, Any]:
        """What the user asked of the rule. The gate compares only bundles with the same terms."""
        return {key: value for key, value in rule.get_params().items() if key != "seed"}

    def is_out_of_reach(self, rule: Any) -> bool:
        """Whether the rule keeps it only trivially, as by accepting no row."""
        return False

    # Testing and efficiency

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        """The outcome of each row, whatever its scope."""
        raise NotImplementedError

    def own_part(self, tally: Tally) -> Tally:
        """Its own outcomes, from a tally that all the promises with its `key` share."""
        return tally

    def p_value(self, failures: float, at_risk: float, share: float) -> float:
        """The chance of this many failures if it holds. The scope has this `share` of all rows."""
        return float(binomial_tail(failures, at_risk, self.limit))

    def least_price(self, confidence: Array, weights: Array) -> float | None:
        """The efficiency that unlimited labels would allow on rows of this confidence, if known."""
        return None

    def price_rise(self, before: float, after: float) -> float:
        """The relative loss of efficiency. A change in a very small share of rows counts little."""
        if self.chooses_rows:
            return (before - after) / min(max(before, _SMALL_SHARE), 0.5)
        return (after - before) / max(before, _SMALL_SHARE)

    # Online recalibration

    @classmethod
    def steer(cls, rule: Any, inputs: UpdateInputs) -> None:
        """Move the rule's thresholds to meet each promise's `target`. By default they stay."""

    def expected(self, decided: Array, rows: Calibrated) -> tuple[Array, Array] | None:
        """Each row's probability of being at risk in this scope, and of failing."""
        return None

    def expected_rate(self, decided: Array, rows: Calibrated, weights: Array) -> float | None:
        """The failure rate that the probabilities predict, if they put any row at risk."""
        chances = self.expected(decided, rows)
        if chances is None or not (at_risk := weights @ chances[0]):
            return None
        return float(weights @ chances[1] / at_risk)

    def state_in(self, inputs: UpdateInputs) -> ControllerState:
        """Its controller's state, which is empty before the first update."""
        return inputs.states.get(self.title, ControllerState())

    def target(self, inputs: UpdateInputs) -> float:
        """The failure rate that the probabilities should predict at the new threshold.

        It starts from the rate that they predicted at the certified threshold, so that the
        threshold moves little unless the data has shifted.
        """
        state, usual = self.state_in(inputs), self.margin * self.limit
        fitted = inputs.expected_rates.get(self.title, usual)
        fitted = np.clip(fitted, usual / _MAX_RATIO_TO_LIMIT, usual * _MAX_RATIO_TO_LIMIT)
        rate = usual + state.weight_of_fit(self.limit) * (fitted - usual)
        return float(rate * state.target_factor(self.chooses_rows, self.least_aim))

    def online_result(self, states: Mapping[str, ControllerState]) -> "PromiseTest | None":
        """Its test on all the labels that its controller has counted, if any was at risk."""
        state = states.get(self.title)
        if state is None or not state.at_risk:
            return None
        return PromiseTest.binomial(self, state.at_risk, state.failures)

    # Identity and text

    @property
    def key(self) -> tuple[object, ...]:
        """What distinguishes it from the bundle's other promises, ignoring its scope."""
        return self.name, self.limit

    @property
    def is_per_label(self) -> bool:
        """Whether it is about one label of multi-label rows, and so has no overall counterpart."""
        return False

    @property
    def family(self) -> tuple[object, ...]:
        """What it shares with the same promise in the other classes, clusters or segments."""
        return *self.key, self.scope.per

    @property
    def title(self) -> str:
        """The key under which bundles and update batches store its figures.

        It is part of those formats, and is not for display. If it changed, a saved bundle's
        controller states and expected rates would no longer be found.

        >>> from calibrant.model.promises.coverage import Coverage
        >>> Coverage(0.1).title
        'coverage 0.1 all rows'
        """
        return " ".join(map(str, (*self.key, self.scope)))

    def figure(self, rate: float) -> float:
        """A failure rate as it is usually reported: coverage, say, and not the share missed."""
        return rate

    def statement(self) -> str:
        """The promise in words, without its scope or a capital letter."""
        raise NotImplementedError

    def finding(self, rate: float | None, price: float) -> str:
        """What was observed, in the same form. There is no rate if no row was at risk."""
        raise NotImplementedError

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
    """The result of testing a promise."""

    KEPT = "kept"
    BROKEN = "broken"
    UNKNOWN = "unknown"


class PromiseRecord(TypedDict):
    """A test as JSON. Figures are as they are usually reported: coverage, not the share missed."""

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
    """A test of one promise on some rows, at one significance level.

    The promise is broken if the excess of failures is statistically significant. It is kept if
    there is little evidence of an excess, and the interval also rules out twice the limit, or five
    points over the limit if that is less. Otherwise its state is unknown.

    Args:
        promise: What was promised.
        at_risk: The effective number of rows in its scope that could have failed.
        failures: The effective number that did.
        p_value: The chance of that many failures or more, if the promise holds.
        price: The mean efficiency, such as the size of a set. None without rows.
        scopes: How many scopes had the same promise, for the Bonferroni correction.
        rows: The actual number of rows at risk.
        level: The significance level, from the table in `significance`.

    Example:
        >>> from calibrant.model.promises.coverage import Coverage
        >>> test = PromiseTest(Coverage(0.1), at_risk=1000, failures=98, p_value=0.6, price=1.2)
        >>> print(test.state, test.rate.estimate)
        kept 0.098
    """

    promise: Promise
    at_risk: float
    failures: float
    p_value: float
    price: float | None
    scopes: int = 1
    rows: int | None = None
    level: float = significance.REPORT

    @classmethod
    def of(
        cls,
        promise: Promise,
        tally: Tally,
        inside: Array,
        scopes: int = 1,
        sampling: Sampling | None = None,
    ) -> Self:
        """Test a promise on those of a tally's rows that are `inside` its scope."""
        share = float(inside.mean()) if len(inside) else 0.0
        sampling = (sampling or Sampling())[inside]
        risked, everyone = tally.at_risk[inside], np.ones(inside.sum(), bool)
        failures, at_risk = sampling.counts(
            risked, tally.failed[inside], everyone if promise.chooses_rows else None
        )
        p_value = promise.p_value(failures, at_risk, share) if at_risk else 1.0
        price = sampling.mean(tally.price[inside]) if inside.any() else None
        return cls(promise, at_risk, failures, p_value, price, scopes, int(risked.sum()))

    @classmethod
    def binomial(cls, promise: Promise, at_risk: float, failures: float) -> Self:
        """Test the failure rate against the limit itself, by an exact binomial test."""
        p_value = float(binomial_tail(failures, at_risk, promise.limit))
        return cls(promise, at_risk, failures, p_value, None)

    def against_limit(self) -> Self:
        """The binomial test on the same rows, with no allowance for how the threshold was drawn."""
        return replace(
            self, p_value=self.binomial(self.promise, self.at_risk, self.failures).p_value
        )

    def at_level(self, level: float) -> Self:
        """The same test at another significance level."""
        return replace(self, level=level)

    @property
    def rate(self) -> Interval | None:
        """The failure rate with its 95% interval, if any row was at risk."""
        return binomial_interval(self.failures, self.at_risk) if self.at_risk else None

    @property
    def shared_p_value(self) -> float:
        """The p-value, adjusted for the number of scopes that have the same promise."""
        return significance.adjusted(self.p_value, self.scopes)

    @property
    def is_broken(self) -> bool:
        """Whether the excess of failures is significant at this test's level."""
        return significance.rejects(self.p_value, self.level, self.scopes)

    @property
    def state(self) -> State:
        """Kept, broken or unknown."""
        if self.is_broken:
            return State.BROKEN
        rate, limit = self.rate, self.promise.limit
        is_narrow = rate is not None and rate.high <= limit + min(limit, _MAX_EXCESS_IF_KEPT)
        return State.KEPT if is_narrow and self.p_value >= significance.KEPT else State.UNKNOWN

    @property
    def finding(self) -> str:
        """What was observed, as a sentence."""
        if self.price is None:
            return self.promise.in_scope("there is no row to test the promise on")
        rate = self.failures / self.at_risk if self.at_risk else None
        return self.promise.in_scope(self.promise.finding(rate, self.price))

    def as_data(self) -> PromiseRecord:
        """The test as JSON."""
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
