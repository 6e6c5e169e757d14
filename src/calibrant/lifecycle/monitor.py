"""One look at new rows."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..bundle.bundle import Bundle
from ..core.numerics import Array
from ..evaluation.outcomes import Outcomes
from .signals import MOST_SIGNALS, Signal, with_labels, without_labels


@dataclass(frozen=True)
class Check:
    """What the monitor saw."""

    rows: int
    labelled_rows: int
    level: float
    """The p-value below which a signal is significant."""
    drift: tuple[Signal, ...]
    """Signals that need no labels; none if the rows were too few."""
    promises: tuple[Signal, ...]
    """Signals that need labels; none if the labels were too few."""
    labelled_rows_drifted: bool
    """Whether the rows that have labels, which may be older, show a drift themselves."""

    @property
    def alarms(self) -> list[Signal]:
        """The signals that are both significant and large."""
        return [signal for signal in self.drift + self.promises if signal.alarms(self.level)]

    @property
    def broken(self) -> bool:
        """Whether labels show that calibration or a guarantee has failed."""
        return any(signal.alarms(self.level) for signal in self.promises)

    @property
    def status(self) -> str:
        """One of "shift", "no shift" and "not enough data"."""
        return "shift" if self.alarms else "no shift" if self.drift else "not enough data"

    def describe(self) -> list[str]:
        """The result in plain words, a sentence a line."""
        rows = f"{self.rows:,} rows and {self.labelled_rows:,} labels"
        if not self.drift:
            return [f"Not enough data: {rows} are too few to tell whether anything has shifted."]
        lines = [f"{self.status.capitalize()} in {rows}."]
        lines += [signal.message for signal in self.alarms]
        if not self.promises:
            lines.append("There are too few labels to check calibration and coverage.")
        return lines

    def as_data(self) -> dict[str, Any]:
        """The result as JSON. `shift` is None when the rows were too few."""
        return {
            "shift": bool(self.alarms) if self.drift else None,
            "status": self.status,
            "rows": self.rows,
            "labelled_rows": self.labelled_rows,
            "summary": self.describe(),
            "signals": [
                asdict(signal) | {"alarm": signal.alarms(self.level)}
                for signal in self.drift + self.promises
            ],
        }


@dataclass(frozen=True)
class Monitor:
    """With no shift, the chance of any alarm in `checks` checks is at most `false_alarm_rate`.

    That rate is shared equally among the checks and their signals, which holds however much
    they overlap.
    """

    min_rows: int
    false_alarm_rate: float
    checks: int
    min_shift: float
    min_harm: float

    @property
    def level(self) -> float:
        """The p-value below which one signal of one check is significant."""
        return self.false_alarm_rate / (self.checks * MOST_SIGNALS)

    def check(self, bundle: Bundle, recent: Outcomes, labelled: Outcomes | None = None) -> Check:
        """Compare rows with the bundle's reference. `labelled` defaults to those among them."""
        reference = Outcomes(**bundle.reference)
        labelled = recent.labelled() if labelled is None else labelled
        promises: tuple[Signal, ...] = ()
        if len(labelled) >= self.min_rows:
            promises = tuple(with_labels(bundle, reference, labelled, self.min_harm))
        drift = self._drift(bundle, reference, recent)
        own = drift if labelled is recent else self._drift(bundle, reference, labelled)
        drifted = any(signal.alarms(self.level) for signal in own)
        return Check(len(recent), len(labelled), self.level, drift, promises, drifted)

    def explained_by_mix(self, bundle: Bundle, recent: Outcomes, new_prior: Array) -> bool:
        """Whether the rows look like the reference would with this mix of classes."""
        reference = Outcomes(**bundle.reference).labelled()
        counts = np.bincount(reference.label, minlength=len(new_prior))
        wanted = new_prior[reference.label] / counts[reference.label]
        # Keep each row with a chance in proportion to its weight, so that none is repeated. The
        # rarest classes may fall short, or they would thin the others to nothing.
        full = np.quantile(wanted, 0.99) if len(wanted) else 1
        remixed = reference[np.random.default_rng(0).random(len(wanted)) * full < wanted]
        if len(remixed) < self.min_rows / 2:
            return False
        # Doubt should count against this explanation, so the level is a lenient one.
        return not any(signal.alarms(0.01) for signal in self._drift(bundle, remixed, recent))

    def _drift(self, bundle: Bundle, reference: Outcomes, rows: Outcomes) -> tuple[Signal, ...]:
        if len(rows) < self.min_rows:
            return ()
        return tuple(without_labels(bundle, reference, rows, self.min_shift, self.min_harm))
