"""The type of every promise, and the rows that one is made about."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ..core.estimator import Estimator
from ..core.numerics import Array
from ..metrics.intervals import rate_exceeds
from .course import Course
from .evidence import Calibrated, Evidence

if TYPE_CHECKING:
    from ..config.params import Params
    from .audit import Tally

PER_CLASS, PER_CLUSTER = "class", "cluster"

_SMALL_SHARE = 0.1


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
        >>> from calibrant.promises.coverage import Coverage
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
    def new_rule(cls, params: "Params") -> Any:
        """The unfitted rule that the settings ask for, or None if they ask for no such promise."""
        settings = getattr(params, cls.section).model_dump() | {"seed": params.seed}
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
    def steer(cls, rule: Any, course: Course) -> None:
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
