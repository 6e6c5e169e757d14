"""One look at new rows."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, TypedDict, cast

import numpy as np

from ..bundle import Bundle
from ..core.numerics import Array
from ..evaluation.outcomes import Outcomes, reference_of
from ..promises import Promise
from .signals import FIXED_SIGNALS, Signal, SignalRecord, of_promises, with_labels, without_labels

if TYPE_CHECKING:
    from ..config.sections import MonitorSettings

_FEWEST_UNITS = 30  # independent rows, however many rows they come as


class CheckRecord(TypedDict):
    """A check as JSON."""

    shift: bool | None
    status: str
    rows: int
    labelled_rows: int
    summary: list[str]
    signals: list[SignalRecord]


@dataclass(frozen=True, repr=False)
class Check:
    """What the monitor saw. Printing it says so in words.

    Args:
        rows: How many rows it read.
        labelled_rows: How many labels it read.
        level: The p-value below which a signal is significant.
        drift: Signals that need no labels; none if the rows were too few.
        harm: Signals that need labels; none if the labels were too few.
        labelled_rows_drifted: Whether the labelled rows, which may be older, have moved too.
        independent_rows: What the rows are worth, if they have groups or sampling weights.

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
    labelled_rows_drifted: bool
    independent_rows: int | None = None

    @property
    def alarms(self) -> list[Signal]:
        """The signals that are both significant and large."""
        return [signal for signal in self.drift + self.harm if signal.alarms(self.level)]

    @property
    def broken(self) -> bool:
        """Whether labels show that calibration or a promise has failed."""
        return any(signal.alarms(self.level) for signal in self.harm)

    @property
    def shift(self) -> bool | None:
        """Whether anything alarms, or None when the rows were too few to tell."""
        return bool(self.alarms) if self.drift else None

    @property
    def status(self) -> str:
        """One of "shift", "no shift" and "not enough data"."""
        return "shift" if self.alarms else "no shift" if self.drift else "not enough data"

    def describe(self) -> list[str]:
        """The result in plain words, a sentence a line."""
        rows = f"{self.rows:,} rows and {self.labelled_rows:,} labels"
        if self.independent_rows is not None:
            rows += f" (worth {self.independent_rows:,} independent rows)"
        if not self.drift:
            return [f"Not enough data: {rows} are too few to tell whether anything has shifted."]
        lines = [f"{self.status.capitalize()} in {rows}."]
        lines += [signal.message for signal in self.alarms]
        if not self.harm:
            lines.append("There are too few labels to check calibration and the promises.")
        return lines

    def as_data(self) -> CheckRecord:
        """The result as JSON."""
        signals = [
            asdict(one) | {"alarm": one.alarms(self.level)} for one in self.drift + self.harm
        ]
        return CheckRecord(
            shift=self.shift,
            status=self.status,
            rows=self.rows,
            labelled_rows=self.labelled_rows,
            summary=self.describe(),
            signals=cast(list[SignalRecord], signals),
        )

    def __repr__(self) -> str:
        return "\n".join(self.describe())


@dataclass(frozen=True)
class Monitor:
    """With no shift, the chance of any alarm in `checks` checks is at most `false_alarm_rate`.

    That rate is shared equally among the checks and their signals, which holds however much
    they overlap.
    """

    settings: "MonitorSettings"

    def level(self, bundle: Bundle) -> float:
        """The p-value below which one signal of one check is significant."""
        signals = FIXED_SIGNALS + len({promise.family for promise in bundle.promises})
        return self.settings.false_alarm_rate / (self.settings.checks * signals)

    def check(self, bundle: Bundle, recent: Outcomes, labelled: Outcomes | None = None) -> Check:
        """Compare rows with the bundle's reference. `labelled` defaults to those among them."""
        reference, level = reference_of(bundle), self.level(bundle)
        labelled = recent.labelled() if labelled is None else labelled
        min_harm = self.settings.min_harm
        harm: tuple[Signal, ...] = ()
        if self._are_enough(labelled):
            promises = (promise for promise in bundle.promises if promise.needs_labels)
            harm = (
                *with_labels(reference, labelled.as_population(), min_harm),
                *of_promises(promises, labelled, min_harm),
            )
        drift = self._drift(bundle, reference, recent, bundle.promises)
        own = (
            drift
            if labelled is recent
            else self._drift(bundle, reference, labelled, bundle.promises)
        )
        drifted = any(signal.alarms(level) for signal in own)
        worth = None if recent.sampling.is_simple else round(recent.sampling.size(len(recent)))
        return Check(len(recent), len(labelled), level, drift, harm, drifted, worth)

    def explained_by_mix(self, bundle: Bundle, recent: Outcomes, new_prior: Array) -> bool:
        """Whether the rows look like the reference would with this mix of classes."""
        reference = reference_of(bundle).labelled()
        counts = np.bincount(reference.label, minlength=len(new_prior))
        wanted = new_prior[reference.label] / counts[reference.label]
        # Keep each row with a chance in proportion to its weight, so that none is repeated. The
        # rarest classes may fall short, or they would thin the others to nothing.
        full = np.quantile(wanted, 0.99) if len(wanted) else 1
        remixed = reference[np.random.default_rng(0).random(len(wanted)) * full < wanted]
        if len(remixed) < self.settings.min_rows / 2:
            return False
        # Doubt should count against this explanation, so the level is a lenient one.
        return not any(signal.alarms(0.01) for signal in self._drift(bundle, remixed, recent, []))

    def _are_enough(self, rows: Outcomes) -> bool:
        least = self.settings.min_rows
        return len(rows) >= least and rows.sampling.size(len(rows)) >= min(least, _FEWEST_UNITS)

    def _drift(
        self, bundle: Bundle, reference: Outcomes, rows: Outcomes, promises: list[Promise]
    ) -> tuple[Signal, ...]:
        if not self._are_enough(rows):
            return ()
        min_shift, min_harm = self.settings.min_shift, self.settings.min_harm
        return (
            *without_labels(bundle, reference, rows.as_population(), min_shift, min_harm),
            *of_promises((one for one in promises if not one.needs_labels), rows, min_harm),
        )
