"""The promises of a multi-label bundle: sets by conformal risk control, and targets per label."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...core.errors import ConfigError, listed, warn
from ...core.estimator import FRACTION, NONE, Estimator, setting, several
from ...core.hashing import hash_rows
from ...core.namespace import namespace_of
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows
from ...core.statistics.sampling import Sampling
from ..conformal.thresholds import conformal_threshold, rows_needed
from .actions import SHARES
from .base import Promise, Scope, Tally, percent
from .costs import find_class
from .coverage import OTHER_ALPHAS, Coverage
from .evidence import Calibrated
from .risk_control import MARGIN, Ranked, Unplanned, highest_for_recall, trials_needed

_OUT_OF_REACH = {
    "recall": "a row that is not assigned such a label goes to review. It takes {} independent "
    "rows that have the label.",
    "precision": "such a label is never assigned. Even with no mistake among a label's highest "
    "scores, it takes {} of them.",
}


@dataclass(eq=False, kw_only=True)
class LabelSets(Estimator):
    """A set holds the labels whose calibrated log-odds reach one threshold.

    That is the highest at which the expected share of a row's true labels that its set misses is
    at most α (Angelopoulos et al. 2022, "Conformal risk control"). Rows with no true label have no
    such share, and do not count. Unknown labels are `imputed`.
    """

    name = "risk control"
    by = per = None

    alpha: Any = setting(0.1, FRACTION | several(FRACTION))

    @property
    def alphas(self) -> list[float]:
        """Every α, the default first."""
        return np.array(self.alpha, float, ndmin=1).tolist()

    def conformalize(self, logits: Array, indicators: Array, sampling: Sampling) -> Self:
        """Set the thresholds, on rows that the calibrator has not seen."""
        rows, labels = np.nonzero((indicators := imputed(indicators, logits)) == 1)
        counts = np.bincount(rows, minlength=len(logits))
        # A row's true labels share its weight, so the threshold is a weighted conformal quantile.
        cells = Sampling(
            sampling.weigh(1 / np.maximum(counts, 1))[rows],
            rows if sampling.groups is None else sampling.groups[rows],
            max_ratio=math.inf,
            max_weight=sampling.heaviest(counts > 0),
        )
        self.notes_, self.rows_ = list[str](), round(sampling.size(len(logits)))
        self.thresholds_, self.effective_rows_ = dict[float, float](), dict[float, int]()
        for alpha in dict.fromkeys([*self.alphas, *OTHER_ALPHAS]):
            lowest = -conformal_threshold(-logits[rows, labels], alpha, cells) - MARGIN
            missed = missed_shares(logits >= lowest, indicators)
            self.thresholds_[alpha] = lowest
            self.effective_rows_[alpha] = round(sampling.counts(counts > 0, missed)[1])
            if lowest == -math.inf and alpha in self.alphas:
                warn(
                    f"alpha = {alpha:g} needs at least {rows_needed(alpha)} independent rows with "
                    "a true label to set its threshold, so every set holds every label. Give more, "
                    "or raise alpha."
                )
        return self

    def threshold(self, alpha: float | None = None) -> float:
        """The least log-odds of a label in a set, at one of the fitted α."""
        self.check_fitted()
        if alpha not in (None, *self.alphas):
            raise ConfigError(f"alpha {alpha} was not fitted. Choose from {self.alphas}.")
        return self.thresholds_[alpha or self.alphas[0]]

    def recipe(self, alpha: float | None = None) -> str:
        """The score and its threshold, in words."""
        return f"probability ≥ {np.exp(-np.logaddexp(0, -self.threshold(alpha))):.3g}"


def imputed(indicators: Array, logits: Array) -> Array:
    """The labelled rows' unknown labels are drawn from their calibrated log-odds.

    Leaving them out would weigh each label by how often it is known, and the promise is about all.
    """
    is_unknown = indicators == NO_LABEL
    if not (is_unknown := is_unknown & ~is_unknown.all(axis=1, keepdims=True)).any():
        return indicators
    whole, random = indicators.copy(), np.random.default_rng(hash_rows(logits).sum())
    whole[is_unknown] = random.logistic(size=is_unknown.sum()) < logits[is_unknown]
    return whole


def missed_shares(sets: Array, indicators: Array) -> Array:
    """The share of each row's true labels that its set lacks, or 0 if it has none."""
    applies = indicators == 1
    return (applies & ~sets).sum(axis=1) / np.maximum(applies.sum(axis=1), 1)


@dataclass(frozen=True)
class LabelCoverage(Coverage):
    """On average, a set misses at most α of its row's true labels."""

    rule_type = LabelSets  # type: ignore[assignment]

    @classmethod
    def new_rule(cls, settings: Mapping[str, Any]) -> Any:
        return LabelSets(alpha=settings["alpha"])

    @classmethod
    def decide(cls, rule: Any, rows: Calibrated, limit: float | None = None) -> Array:
        return rows.logits >= rule.threshold(limit)

    @classmethod
    def made_by(cls, rule: Any, classes: Sequence[str]) -> Iterator[Self]:
        return (cls(alpha, Scope(), own_rows=rule.effective_rows_[alpha]) for alpha in rule.alphas)

    @classmethod
    def alternatives(cls, rule: Any, rows: Calibrated) -> Iterator[tuple[Promise, Array]]:
        for alpha, lowest in rule.thresholds_.items():
            if alpha not in rule.alphas:
                yield (
                    cls(alpha, Scope(), own_rows=rule.effective_rows_[alpha]),
                    rows.logits >= lowest,
                )

    @classmethod
    def terms(cls, rule: Any) -> dict[str, Any]:
        return {"task": "multilabel", "alpha": rule.alphas}

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        sizes, labels = decided.sum(axis=1, dtype=np.int32), imputed(labels, rows.logits)
        return Tally((labels == 1).any(axis=1), missed_shares(decided, labels), sizes)

    def expected(self, decided: Array, rows: Calibrated) -> Any:
        return None

    def statement(self) -> str:
        return f"sets hold at least {percent(1 - self.limit)} of a row's true labels, on average"

    def finding(self, rate: float | None, price: float) -> str:
        if rate is None:
            return "no row has a true label to test the sets on"
        return (
            f"sets hold {1 - rate:.1%} of a row's true labels (target {percent(1 - self.limit)}), "
            f"with {price:.2f} labels on average"
        )


@dataclass(eq=False, kw_only=True)
class LabelThresholds(Estimator):
    """Assigns each label to a row, or does not, or leaves it for review.

    A label is assigned if it is more likely than not, or if its `min_recall` needs the row. With a
    `min_precision` it is assigned just where that allows. A row that recall needs, and that cannot
    be assigned the label, goes to review. The thresholds are on the model's own logits, so that the
    fit rows can certify them too: most labels have few rows.
    """

    name = "label thresholds"

    min_recall: Any = setting(None, SHARES | NONE)
    min_precision: Any = setting(None, SHARES | NONE)
    confidence: float = setting(0.9, FRACTION)

    def certify(self, rows: Rows) -> None:
        """Set each label's thresholds. A label with no target has NaN."""
        raw, truth, classes = rows.logits, rows.truth, rows.schema.classes
        sampling, risk = Sampling.of(rows), 1 - self.confidence
        self.recall_, self.precision_ = (
            _by_label(name, getattr(self, name), classes)
            for name in ("min_recall", "min_precision")
        )
        self.needed_from_, self.precise_from_ = np.full((2, len(classes)), np.nan)
        for at in np.flatnonzero(~np.isnan(self.recall_)):
            own, limit = truth[:, at] == 1, 1 - self.recall_[at]
            scores = raw[own, at].astype(np.float64)
            self.needed_from_[at] = highest_for_recall(scores, sampling[own], limit, risk)
        for at in np.flatnonzero(~np.isnan(self.precision_)):
            ranked = Ranked(raw[:, at].astype(np.float64), truth[:, at] == 0, sampling)
            self.precise_from_[at] = math.inf
            if (known := truth[:, at] != NO_LABEL).any():
                sequence = Unplanned.of(ranked[known], risk, np.mean(truth[known, at]) / 4)
                self.precise_from_[at] = sequence.lowest(1 - self.precision_[at]).threshold
        self._warn_if_out_of_reach(classes)

    def decide(self, raw: Array, logits: Array) -> tuple[Array, Array]:
        """Which labels are assigned and which go to review, in any array namespace."""
        xp = namespace_of(logits)
        needed, precise, reachable = (
            xp.float64(raw) >= xp.asarray(np.where(np.isnan(one), np.inf, one))
            for one in (
                self.needed_from_,
                self.precise_from_,
                np.where(self.needed_from_ == -np.inf, np.inf, self.needed_from_),
            )
        )
        assigned = precise | (((logits >= 0) | reachable) & xp.asarray(np.isnan(self.precision_)))
        return assigned, needed & ~assigned

    def out_of_reach(self) -> list[tuple[str, int]]:
        """Each target that is kept only trivially, as its promise's name and its label."""
        unmet = {"recall": self.needed_from_ == -np.inf, "precision": self.precise_from_ == np.inf}
        return [(name, int(at)) for name, which in unmet.items() for at in np.flatnonzero(which)]

    def _warn_if_out_of_reach(self, classes: Sequence[str]) -> None:
        for name, targets in (("recall", self.recall_), ("precision", self.precision_)):
            if places := [at for promise, at in self.out_of_reach() if promise == name]:
                needed = trials_needed(1 - targets[places[0]], self.confidence)
                warn(
                    f"min_{name} is out of reach for {listed([classes[at] for at in places], 5)}, "
                    f"so {_OUT_OF_REACH[name].format(needed)} Give more rows, lower it, or set it "
                    "for other labels only, as in {LABEL: share}."
                )


def _by_label(name: str, value: Any, classes: Sequence[str]) -> Array:
    """A bare number is the target of every label."""
    if not isinstance(value, dict):
        return np.full(len(classes), value or np.nan)
    targets = np.full(len(classes), np.nan)
    targets[[find_class(key, classes, name) for key in value]] = list(value.values())
    return targets


@dataclass(frozen=True)
class LabelPromise(Promise):
    """A promise about one label. Its tally has a column for each, which all of them share."""

    rule_type = LabelThresholds
    rule_name = "label_thresholds"
    output = "decision"
    has_controller = False

    column: int = 0
    confidence: float = 0.9

    @classmethod
    def decide(cls, rule: LabelThresholds, rows: Calibrated, limit: float | None = None) -> Array:
        """1 where a label is assigned, 2 where it goes to review, and otherwise 0."""
        assigned, reviewed = rule.decide(rows.raw, rows.logits)
        return assigned.view(np.int8) + 2 * reviewed.view(np.int8)

    @classmethod
    def made_by(cls, rule: LabelThresholds, classes: Sequence[str]) -> Iterator[Any]:
        for kind, targets in ((LabelRecall, rule.recall_), (LabelPrecision, rule.precision_)):
            for at in np.flatnonzero(~np.isnan(targets)).tolist():
                limit = round(1 - float(targets[at]), 12)
                yield kind(limit, Scope("label", classes[at]), at, rule.confidence)

    @property
    def is_per_label(self) -> bool:
        return True

    def own_part(self, tally: Tally) -> Tally:
        return Tally(*(values[:, self.column] for values in vars(tally).values()))

    def is_out_of_reach(self, rule: LabelThresholds) -> bool:
        return (self.name, self.column) in rule.out_of_reach()

    def figure(self, rate: float) -> float:
        return 1 - rate


@dataclass(frozen=True)
class LabelRecall(LabelPromise):
    """Few of the rows that have a label are neither assigned it nor reviewed."""

    name = "recall"
    price_name = "flagged_or_reviewed"

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        return Tally(labels == 1, decided == 0, decided > 0)

    def statement(self) -> str:
        return (
            f"at least {percent(1 - self.limit)} of the rows that have the label are assigned it "
            f"or reviewed, with {percent(self.confidence)} confidence"
        )

    def finding(self, rate: float | None, price: float) -> str:
        share = f"{price:.1%} of all rows are assigned it or reviewed"
        if rate is None:
            return f"{share}, and none that has it is here to test its recall"
        return f"recall is {1 - rate:.1%} (target {percent(1 - self.limit)}), and {share}"


@dataclass(frozen=True)
class LabelPrecision(LabelPromise):
    """Few of the rows that are assigned a label lack it."""

    name = "precision"
    price_name = "flagged"
    chooses_rows = True

    def tally(self, decided: Array, rows: Calibrated, labels: Array) -> Tally:
        return Tally((decided == 1) & (labels != NO_LABEL), labels == 0, decided == 1)

    def statement(self) -> str:
        return (
            f"at least {percent(1 - self.limit)} of the rows that are assigned the label have it, "
            f"with {percent(self.confidence)} confidence"
        )

    def finding(self, rate: float | None, price: float) -> str:
        if rate is None:
            return "no labelled row is assigned it"
        return (
            f"precision is {1 - rate:.1%} (target {percent(1 - self.limit)}), and {price:.2%} of "
            "all rows are assigned it"
        )


MULTILABEL_PROMISES: tuple[type[Promise], ...] = (LabelCoverage, LabelPromise)
