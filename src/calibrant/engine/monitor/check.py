"""The result of one of the monitor's checks, in words and as JSON."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import NotRequired, TypedDict, cast

from ...model.baseline import UNLIKE
from ...model.promises.base import PromiseRecord, PromiseTest, State
from ..estimates.figures import Estimate, EstimateRecord
from .signals import Signal, SignalRecord

_MAX_LISTED = 5  # of the promises that are broken by too little to alarm
_MAX_RECORDED = 50  # of the promises in classes or groups, since every check is stored


class LabelKind(StrEnum):
    """Which labels were used, or why none were. `fair` means representative of all rows."""

    FAIR = "fair"
    AUDIT = "audit"
    BY_SCORE = "by_score"
    SAMPLE = "sample"
    UNFAIR = "unfair"
    UNPROVEN = "unproven"
    NONE = "none"

    @property
    def is_in_doubt(self) -> bool:
        """Whether there are labels, but they may be biased and so are not used."""
        return self in (LabelKind.UNFAIR, LabelKind.UNPROVEN)


class CheckRecord(TypedDict):
    """A check as JSON. The first release's lack the keys that are not required."""

    shift: bool | None
    status: str
    rows: int
    labelled_rows: int
    summary: list[str]
    signals: list[SignalRecord]
    harm: NotRequired[bool | None]
    labels: NotRequired[str]
    promises: NotRequired[list[PromiseRecord]]
    estimate: NotRequired[EstimateRecord | None]
    trips_guard: NotRequired[bool]


class ScopeCounts(TypedDict):
    """In how many classes, groups or labels one promise has each state."""

    name: str
    per: str
    target: float
    kept: int
    broken: int
    unknown: int


def count_scopes(tests: Iterable[PromiseRecord]) -> list[ScopeCounts]:
    """The counts for each promise that is made in narrower scopes than all rows."""
    found = defaultdict[tuple[str, str, float], Counter[str]](Counter)
    for test in tests:
        if test["per"]:
            found[test["name"], test["per"], test["target"]][test["state"]] += 1
    return [
        ScopeCounts(
            name=name,
            per=per,
            target=target,
            kept=n["kept"],
            broken=n["broken"],
            unknown=n["unknown"],
        )
        for (name, per, target), n in found.items()
    ]


@dataclass(frozen=True, repr=False)
class Check:
    """The result of one of the monitor's checks. Printing it gives a summary.

    Args:
        rows: How many rows it read.
        labelled_rows: How many labels it read.
        level: The p-value below which a signal is significant.
        drift: Signals that need no labels; none if the rows were too few.
        harm: Signals of degradation, which need labels; none if those were too few, or biased.
        audits: A test of each promise, in each of its scopes.
        labels: Those used were `fair` (representative), `audit`, `by_score` or a `sample`; or
            else they were `unfair` (biased), `unproven`, or there were `none`.
        remarks: Notes on the labels, such as their age.
        is_partly_blind: Whether some scores are never labelled, which leaves promises unknown.
        is_harmless: Whether there is drift, but labels on similar rows show no degradation.
        labels_are_at_fault: Whether labels are clearly biased, or show degradation and may be.
        independent_rows: The effective sample size, if the rows have groups or sampling weights.
        estimate: The rows' figures as `calibrant.estimate` gives them without labels.
        trips_guard: Whether the bundle's guard is on, and these rows as a whole would trip it.

    Example:
        >>> import calibrant
        >>> bundle = calibrant.fit(*calibrant.example_scores(), classes=["cat", "dog", "fox"])
        >>> check = calibrant.monitor(bundle, calibrant.example_scores(seed=1)[0] / 4)
        >>> check.status, check.shift
        ('shift', True)
    """

    rows: int
    labelled_rows: int
    level: float
    drift: tuple[Signal, ...]
    harm: tuple[Signal, ...]
    audits: tuple[PromiseTest, ...] = ()
    labels: LabelKind = LabelKind.NONE
    remarks: tuple[str, ...] = ()
    is_partly_blind: bool = False
    is_harmless: bool = False
    labels_are_at_fault: bool = False
    independent_rows: int | None = None
    estimate: Estimate | None = None
    trips_guard: bool = False

    @property
    def alarms(self) -> list[Signal]:
        """The signals that are both significant and large, those of degradation first."""
        return [signal for signal in self.harm + self.drift if signal.alarms(self.level)]

    @property
    def broken(self) -> bool:
        """Whether labels show that calibration or a promise has failed."""
        return any(signal.alarms(self.level) for signal in self.harm)

    @property
    def shift(self) -> bool | None:
        """Whether anything alarms, or None when the rows were too few to tell."""
        return bool(self.alarms) if self.drift or self.alarms else None

    @property
    def status(self) -> str:
        """One of "shift", "no shift" and "not enough data"."""
        return "shift" if self.alarms else "no shift" if self.drift else "not enough data"

    @property
    def promises(self) -> list[PromiseRecord]:
        """The test of each promise, as JSON."""
        return [test.as_data() for test in self.audits]

    def describe(self) -> list[str]:
        """The result in plain words, a sentence a line."""
        rows = f"{self.rows:,} rows and {self.labelled_rows:,} labels"
        if self.independent_rows is not None:
            rows += f" (effective sample size {self.independent_rows:,})"
        if self.shift is None:
            lines = [f"Not enough data: {rows} are too few to tell whether anything has shifted."]
            return [*lines, *self.remarks]
        alarms = [signal.message for signal in self.alarms]
        lines = [f"{self.status.capitalize()} in {rows}.", *alarms]
        if self.labels.is_in_doubt and not alarms:
            lines = [f"The scores have not drifted in {rows}, but the labels may be biased."]
        broken = (test.finding for test in self.audits if test.is_broken)
        lines += [f"[broken] {text}" for text in broken if text not in alarms][:_MAX_LISTED]
        if self.is_harmless:
            lines.append("Labels on similar rows show no degradation that calls for a refit.")
        elif self.labels.is_in_doubt:
            lines.append("Calibration and the promises are unknown, so the champion must stay.")
        elif not self.harm:
            lines.append("There are too few labels to check calibration and the promises.")
        if self.estimate and not self.harm:
            lines.append(self.estimate.in_brief())
        if self.trips_guard:
            lines.append(f"The rows are {UNLIKE}, so the guard holds such rows back.")
        return [*lines, *self.remarks]

    def as_data(self) -> CheckRecord:
        """The result as JSON. If scoped promises are many, those that are kept are cut first."""
        signals = [
            asdict(one) | {"alarm": one.alarms(self.level)} for one in self.drift + self.harm
        ]
        order = [State.BROKEN, State.UNKNOWN, State.KEPT]
        promises = self.promises
        overall = [one for one in promises if not one["per"]]
        scoped = [one for one in promises if one["per"]]
        scoped.sort(key=lambda one: order.index(State(one["state"])))
        is_known = bool(self.harm) and not self.is_partly_blind
        return CheckRecord(
            shift=self.shift,
            status=self.status,
            harm=self.broken or (False if is_known else None),
            rows=self.rows,
            labelled_rows=self.labelled_rows,
            labels=str(self.labels),
            summary=self.describe(),
            signals=cast(list[SignalRecord], signals),
            promises=overall + scoped[:_MAX_RECORDED],
            estimate=self.estimate.as_data() if self.estimate else None,
            trips_guard=self.trips_guard,
        )

    def __repr__(self) -> str:
        return "\n".join(self.describe())
