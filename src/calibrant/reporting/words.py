"""Results in plain words."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ..evaluation.records import EvaluationRecord, ProbabilityFigures, current
from ..lifecycle.records import VersionStatus
from ..promises import State
from ..promises.audit import AuditRecord

if TYPE_CHECKING:
    from ..lifecycle.backtest_results import Backtest

_SHOWN = {"accuracy": "accuracy", "ece": "ECE", "nll": "NLL", "brier": "Brier"}
_CLEARLY_ABOVE_NOISE = 1.6  # times the floor; a calibrated model seldom shows more
_MANY_EMPTY_SETS = 0.02
_BROKEN_SCOPES_SHOWN = 5


def describe_calibration(figures: ProbabilityFigures) -> str:
    """How far a model's confidence can be believed."""
    off, noise = 100 * figures["ece"], 100 * figures["ece_floor"]
    rates = "{confidence:.1%} sure on average and right {accuracy:.1%} of the time".format(
        **figures
    )
    if off <= _CLEARLY_ABOVE_NOISE * noise:
        verdict = f"about what chance alone would give on {figures['rows']:,} rows ({noise:.1f})"
    else:
        verdict = f"where chance alone would give {noise:.1f}"
    return f"{rates}. Its confidence is off by {off:.1f} points, {verdict}."


def describe_audits(audits: Sequence[AuditRecord]) -> Iterator[str]:
    """A line for each promise on all rows, a count of its narrower scopes, and the broken ones."""
    narrower: dict[tuple[str, float, str], list[AuditRecord]] = {}
    for audit in audits:
        if audit["per"] is None:
            yield f"[{audit['state']}] {audit['finding']}"
        else:
            narrower.setdefault((audit["name"], audit["target"], audit["per"]), []).append(audit)
    for (name, target, per), each in narrower.items():
        states = Counter(audit["state"] for audit in each)
        counts = ", ".join(f"{states[state]:,} {state}" for state in State if states[state])
        yield f"{name.replace('_', ' ').capitalize()} of {100 * target:g}% in each {per}: {counts}."
        broken = [audit for audit in each if audit["state"] == State.BROKEN]
        yield from (f"[broken] {audit['finding']}" for audit in broken[:_BROKEN_SCOPES_SHOWN])


def figures_table(columns: Mapping[str, ProbabilityFigures]) -> list[str]:
    """The main figures, side by side."""
    heading = f"{'':<10}" + "".join(f"{name:>9}" for name in columns)
    return [heading] + [
        f"{title:<10}" + "".join(f"{dict(figures)[key]:>9.4f}" for figures in columns.values())
        for key, title in _SHOWN.items()
    ]


def describe_figures(evaluation: EvaluationRecord, rows: str = "test rows") -> list[str]:
    """The figures before and after, the method, and how each promise did.

    Args:
        evaluation: What `pipeline.evaluate` returned.
        rows: What the first line calls the rows.

    Returns:
        The lines, for `say`.

    Example:
        >>> import calibrant
        >>> from calibrant import pipeline
        >>> bundle = calibrant.fit(*calibrant.example_scores(), methods=["temperature"])
        >>> lines = pipeline.describe_figures(bundle.evaluation)
        >>> "Method: temperature" in lines
        True
    """
    before, after = evaluation["uncalibrated"], evaluation["calibrated"]
    audits, empty = current(evaluation)["promises"], evaluation["conformal"]["empty_rate"]
    return [
        f"On {after['rows']:,} {rows}:",
        *figures_table({"before": before, "after": after}),
        f"Method: {evaluation['bundle']['method']}",
        *(describe_audits(audits) if audits else ["To audit its promises, run: dvc repro"]),
        *[f"{empty:.1%} of sets are empty, where no label is likely enough."]
        * (empty >= _MANY_EMPTY_SETS),
    ]


def describe_backtest(result: "Backtest") -> Iterator[str]:
    """The loop beside the frozen bundle: the loss, and each promise with its price."""
    yield f"On {result.policy.rows:,} rows, each predicted before its label was known:"
    yield f"{'':<18}{'frozen':>9}{'policy':>9}"
    sides = [
        {"NLL": one.nll, **one.observed, **one.prices} for one in (result.frozen, result.policy)
    ]
    for name in ["NLL", *(n for one in result.promises for n in (one.name, one.price_name))]:
        cells = ("-" if (value := side.get(name)) is None else f"{value:.4f}" for side in sides)
        yield f"{name.replace('_', ' '):<18}" + "".join(f"{cell:>9}" for cell in cells)
    yield f"The policy refitted {result.refits} time(s), and promoted {result.promotions}."


def describe_status(status: VersionStatus) -> str:
    """Whether a registered version serves, waits or was refused, and why.

    Args:
        status: What `register` returned.

    Example:
        >>> from calibrant import pipeline
        >>> status = {"name": "spam", "version": 2, "state": "champion", "reasons": []}
        >>> pipeline.describe_status(status)
        'Version 2 of spam is the champion.'
    """
    number = status["version"]
    state = {
        "champion": "is the champion",
        "awaiting approval": f"passed the gate, and waits for `calibrant promote {number}`",
        "rolled back": "was rolled back, and is not promoted again",
    }.get(status["state"], "was not promoted")
    reasons = status["reasons"] if status["state"] != "rolled back" else []
    return " ".join([f"Version {number} of {status['name']} {state}.", *reasons])
