"""Evaluations and replays, as lines of text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ...core.errors import counted
from ...engine.evaluate.findings import MAY_BE_MISREAD, is_above_noise, share
from ...engine.monitor.check import count_scopes
from ...model.bundle.evaluation import (
    Band,
    CostFigures,
    Counting,
    EvaluationRecord,
    ProbabilityFigures,
    current,
    is_by_default,
)
from ...model.promises.base import PromiseRecord, State
from .terms import explained

if TYPE_CHECKING:
    from ...engine.loop.replay import Backtest

_METRICS = {"accuracy": "accuracy", "ece": "ECE", "nll": "NLL", "brier": "Brier"}
_BINARY_METRICS = {
    "slope": "slope",
    "intercept": "intercept",
    "auc": "AUC",
    "average_precision": "average precision",
}
OF_TOP_LABEL = (
    "Accuracy and ECE are of a row's top label. NLL and Brier are summed over its labels."
)
_MANY_EMPTY_SETS = 0.02
_MOST_BANDS = 12


def describe_calibration(figures: ProbabilityFigures) -> str:
    """Confidence against accuracy, as a sentence without its subject."""
    ece, noise = 100 * figures["ece"], 100 * figures["ece_floor"]
    if is_above_noise(figures):
        scale = f"where sampling noise alone would give {noise:.1f}"
    else:
        scale = f"about what sampling noise gives on {figures['rows']:,} rows ({noise:.1f})"
    return (
        f"has a mean confidence of {figures['confidence']:.1%} and an accuracy of "
        f"{figures['accuracy']:.1%}. Its confidence is off by {ece:.1f} points (ECE), {scale}."
    )


def describe_event(figures: ProbabilityFigures, positive: str | None) -> str:
    """The positive class's mean probability against its rate, as a sentence without its subject."""
    return (
        f"has a mean probability of {share(figures['forecast_rate'])} for “{positive}”, and the "
        f"observed rate is {share(figures['event_rate'])} (95% interval "
        f"{share(figures['event_rate_low'])} to {share(figures['event_rate_high'])})."
    )


def describe_costs(costs: CostFigures) -> str:
    """The bundle's mean cost beside the alternatives."""
    return (
        f"Its actions cost {costs['bundle']:.4f} ± {costs['margin']:.4f} per row, against "
        f"{costs['uncalibrated']:.4f} for the uncalibrated model's and {costs['nothing']:.4f} "
        "for doing nothing."
    )


def describe_counting(counting: Counting) -> Iterator[str]:
    """Any cross-fitting, weights and groups that the metrics take into account."""
    if counting["cross_fitted"]:
        yield "Each row was scored by a bundle fitted without it; the bundle itself used them all."
    if counting["weights"] == "sampling":
        yield "All metrics are weighted, to represent the population."
    if counting["weights"] == "counts":
        yield (
            "Probability metrics and costs are weighted by the counts; promises, sets and bands "
            "count each row once."
        )
    if counting["groups"]:
        yield f"Intervals and promises count the {counting['groups']:,} groups, not the rows."


def describe_model(
    figures: ProbabilityFigures, positive: str | None, doubts: Sequence[str] = ()
) -> list[str]:
    """A model's own metrics, with no bundle. Any `doubts` of the reading replace its verdict."""
    lines, verdict = [f"On {figures['rows']:,} rows:"], describe_calibration(figures)
    if "events" in figures:  # confidence can look right while a rare class's rate is far off
        lines.append(f"The model {describe_event(figures, positive)}")
        if not figures["event_rate_low"] <= figures["forecast_rate"] <= figures["event_rate_high"]:
            verdict = (
                f"is miscalibrated: its mean probability of “{positive}” is outside the interval "
                "above."
            )
    ending = [MAY_BE_MISREAD, *doubts] if doubts else [f"The model {verdict}"]
    return [*lines, *_metrics_table({"": figures})[1:], *ending]


def describe_figures(evaluation: EvaluationRecord, rows: str = "test rows") -> list[str]:
    """The verdict and findings, the metrics before and after, and the test of each promise.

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
    evaluation = current(evaluation)
    before = evaluation["uncalibrated"]
    after = evaluation["calibrated"]
    positive = evaluation["bundle"]["positive"]
    counting, empty = evaluation["counting"], evaluation["conformal"]["empty_rate"]
    lines = [evaluation["verdict"]["text"], *(f"- {one['text']}" for one in evaluation["findings"])]
    lines += [
        f"On {after['rows']:,} {'rows' if counting['cross_fitted'] else rows}:",
        *describe_counting(counting),
    ]
    if "events" in after:
        lines += [
            f"The model {describe_event(before, positive)}",
            f"The bundle's mean probability is {share(after['forecast_rate'])}.",
        ]
    method = evaluation["bundle"]["method"]
    lines += [
        *_metrics_table({"before": before, "after": after}),
        *[OF_TOP_LABEL] * ("labels" in evaluation),
        f"Method: {method}",
        *(f"  {name}: {meaning}" for name, meaning in explained([method]).items()),
    ]
    if evaluation["bundle"].get("has_actions") and len(evaluation["bands"]) <= _MOST_BANDS:
        lines += [_describe_band(band, positive) for band in evaluation["bands"]]
    if "costs" in evaluation:
        lines.append(describe_costs(evaluation["costs"]))
    lines += _describe_promises(evaluation)
    if empty >= _MANY_EMPTY_SETS:
        lines.append(f"{empty:.1%} of sets are empty, where no label is likely enough.")
    return lines


def _metrics_table(columns: Mapping[str, ProbabilityFigures]) -> list[str]:
    """The main metrics, side by side. With two classes, the positive one's come first."""
    sides = [dict(figures) for figures in columns.values()]
    titles = _METRICS
    if "events" in sides[0]:
        titles = _BINARY_METRICS | _METRICS | {"ece": "top-class ECE"}
    width = max(10, *(len(title) + 1 for title in titles.values()))
    return [" " * width + "".join(f"{name:>9}" for name in columns)] + [
        title.ljust(width)
        + "".join(f" {side[key]:>8.4f}" if key in side else f"{'-':>9}" for side in sides)
        for key, title in titles.items()
    ]


def _describe_promises(evaluation: EvaluationRecord) -> Iterator[str]:
    """A line for each marginal promise that was asked for, and then counts of the others."""
    for test in evaluation["promises"]:
        if test["per"] is None and (
            test["state"] == State.BROKEN or not is_by_default(evaluation, test)
        ):
            yield f"[{test['state']}] {test['finding']}"
    yield from describe_per_scope([test for test in evaluation["promises"] if test["per"]])


def describe_per_scope(tests: Sequence[PromiseRecord]) -> Iterator[str]:
    """How many classes, groups or labels keep each promise that is made for each."""
    for one in count_scopes(tests):
        found = {"kept": one["kept"], "broken": one["broken"], "unknown": one["unknown"]}
        states = ", ".join(f"{count:,} {state}" for state, count in found.items() if count)
        labels = counted(sum(found.values()), "label")
        where = f"for {labels}" if one["per"] == "label" else f"in each {one['per']}"
        name = one["name"].replace("_", " ").capitalize()
        yield f"{name} of {100 * one['target']:g}% {where}: {states}."


def _describe_band(band: Band, positive: str | None) -> str:
    rate = (
        ""
        if band["event_rate"] is None
        else f", of which {share(band['event_rate'])} are “{positive or band['action']}”"
    )
    return f"Action “{band['action']}”: {share(band['share'])} of rows{rate}."


def describe_backtest(result: "Backtest") -> Iterator[str]:
    """The loop beside the frozen bundle: the loss, and each promise with its efficiency."""
    yield f"On {result.policy.rows:,} rows, each predicted before its label was known:"
    yield f"{'':<20}{'frozen':>9}{'policy':>9}"
    sides = [
        {"NLL": one.nll, "guarded": one.guarded, **one.observed, **one.prices}
        for one in (result.frozen, result.policy)
    ]
    names = ["NLL", *(n for one in result.promises for n in (one.name, one.price_name))]
    names += ["cost"] * ("cost" in sides[0])
    for name in names + ["guarded"] * any(side["guarded"] for side in sides):
        cells = ("-" if (value := side.get(name)) is None else f"{value:.4f}" for side in sides)
        yield f"{name.replace('_', ' '):<20}" + "".join(f" {cell:>8}" for cell in cells)
    yield from (f"[broken] Under the policy: {finding}" for finding in result.policy.broken)
    held = f" {result.held} would have waited for approval." if result.held else ""
    yield (
        f"The policy made {counted(result.steps, 'online update')} and "
        f"{counted(result.refits, 'refit')}, and promoted {result.promotions}.{held}"
    )
    if windows := result.iterations_without_labels:
        yield f"After {counted(windows, 'window')} it could not learn from the labels:"
        yield from (f"  {reason}" for reason in result.why_labels_unused)
