"""Results in plain words."""

from collections.abc import Mapping
from typing import Any

Data = Mapping[str, Any]

_SHOWN = {"accuracy": "accuracy", "ece": "ECE", "nll": "NLL", "brier": "Brier"}
_CLEARLY_ABOVE_NOISE = 1.6  # times the floor; a calibrated model seldom shows more


def describe_calibration(figures: Data) -> str:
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


def describe_sets(sets: Data) -> str:
    """How some prediction sets did."""
    empty = f" {sets['empty_rate']:.1%} are empty, where no label is likely enough."
    return (
        f"Sets hold the true label in {sets['coverage']:.1%} of rows (target "
        f"{100 * (1 - sets['alpha']):g}%), with {sets['mean_size']:.2f} labels on average."
    ) + empty * (sets["empty_rate"] >= 0.02)


def describe_decisions(decisions: Data) -> str:
    """How the escalation threshold did."""
    if "accepted_error" not in decisions:
        return "No row is accepted without a person."
    return (
        f"{decisions['accepted_rate']:.1%} of rows are accepted without a person, and "
        f"{decisions['accepted_error']:.1%} of those are wrong."
    )


def figures_table(columns: Mapping[str, Data]) -> list[str]:
    """The main figures, side by side."""
    heading = f"{'':<10}" + "".join(f"{name:>9}" for name in columns)
    return [heading] + [
        f"{title:<10}" + "".join(f"{figures[key]:>9.4f}" for figures in columns.values())
        for key, title in _SHOWN.items()
    ]


def describe_figures(evaluation: Data, rows: str = "test rows") -> list[str]:
    """The figures before and after, the method, the sets and the decisions."""
    before, after = evaluation["uncalibrated"], evaluation["calibrated"]
    return [
        f"On {after['rows']:,} {rows}:",
        *figures_table({"before": before, "after": after}),
        f"Method: {evaluation['bundle']['method']}",
        describe_sets(evaluation["conformal"]),
        describe_decisions(evaluation["decisions"]),
    ]


def describe_standing(standing: Data) -> str:
    """Where a bundle stands in the registry, and why."""
    number = standing["version"]
    state = {
        "champion": "is the champion",
        "awaiting approval": f"passed the gate, and waits for `calibrant promote {number}`",
        "rolled back": "was rolled back, and is not promoted again",
    }.get(standing["state"], "was not promoted")
    reasons = standing["reasons"] if standing["state"] != "rolled back" else []
    return " ".join([f"Version {number} of {standing['name']} {state}.", *reasons])
