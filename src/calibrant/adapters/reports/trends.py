"""A base model's figures over time, from its checks. What a check lacks is a gap, and never 0."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...engine.evaluate.findings import share
from ...engine.loop.records import LatestFigure, RunRecord
from ...engine.monitor.automation import Automation, has_collapsed
from ...engine.monitor.signals import DISTANCES, SignalRecord
from ...model.promises.base import State, percent
from .checks import PROMISED, has_doubtful_labels

_NOTABLE = 0.05  # a change in the automated share
_RECENT = 60  # checks, for each signal's own chart
_SIGNALS = {
    "confidence": "Drift in confidence, the top class's probability",
    "logit_gap": "Drift in the gap between the top two scores",
    "set_size": "Drift in the size of prediction sets",
    "energy": "Drift in energy, the overall size of the logits",
    "class_mix": "Drift in the shares of predicted classes",
    "cluster_shares": "Drift in the shares of feature clusters",
    "drift_score": "Drift score, the distance from usual rows",
    "outliers": "Share of outliers",
    "forecast_event_rate": "Mean probability of the positive class",
    "action_share": "Largest change in the share of an action or label",
    "estimated_accuracy": "Mean confidence",
    "event_rate": "Largest gap between a predicted and an observed rate",
    "calibration_in_class": "Calibration gap of the worst predicted class",
    "calibration_in_cluster": "Calibration gap of the worst cluster",
}
_BY_EFFECT = (*DISTANCES, "drift_score", "action_share", "event_rate", "calibration_in")


class Point(NamedTuple):
    """A figure at one check."""

    value: float
    guide: float | None = None
    """What it is compared with."""
    interval: tuple[float, float] | None = None
    is_bad: bool = False
    doubt: str = ""
    """Why it counts for less than others, if it does."""


class Mark(NamedTuple):
    """An event to mark on a base model's charts."""

    at: float
    kind: str
    text: str


@dataclass(frozen=True)
class Trend:
    """One figure across some checks."""

    name: str
    title: str
    times: list[float]
    points: list[Point | None]
    guide: str = ""
    """The name of what it is compared with."""
    about: str = ""
    missing: str = ""
    """Why the last check has no value, if it has none."""
    shown: Callable[[float], str] = share
    """Formats a value."""
    then: Point | None = None
    """The figure of a champion that the last check made, on the same rows."""


class Timeline(NamedTuple):
    """All that is drawn for one base model."""

    main: list[Trend]
    signals: list[Trend]
    marks: list[Mark]


def main_trends(checks: Sequence[RunRecord], is_multilabel: bool) -> list[Trend]:
    """Automation, coverage, calibration error, and estimated performance or per-label promises."""
    if not checks:
        return []
    times, last = [check["at"] for check in checks], checks[-1]
    no_labels = (
        "The labels may be biased." if has_doubtful_labels(last) else "There are too few labels."
    )
    automated = Trend(
        "automated",
        "Automated share",
        times,
        [_automated(check, check.get("automation")) for check in checks],
        "usually",
        "Rows in which no label needs review."
        if is_multilabel
        else "Rows that go neither to review nor to a fallback model.",
        "There are too few rows." if "automation" in last else "That check did not record it.",
        then=_automated(last, last.get("automation_after")),
    )
    coverage = Trend(
        "coverage",
        "Coverage",
        times,
        list(map(_coverage, checks)),
        "target",
        "The share of true labels that are in their row's prediction set.",
        no_labels,
    )
    of_top = ", for each row's top label" * is_multilabel
    calibration = Trend(
        "calibration_error",
        "Calibration error",
        times,
        list(map(_calibration, checks)),
        "expected",
        f"ECE: the mean gap between predicted and observed rates{of_top}. Sampling noise keeps it "
        "above 0.",
        no_labels,
    )
    others = _label_promises(checks, no_labels) if is_multilabel else [_estimated(checks)]
    return [automated, coverage, calibration, *others]


def signal_trends(checks: Sequence[RunRecord]) -> list[Trend]:
    """Each of the monitor's signals over the latest checks, unless a main trend shows it."""
    by_name = [{one["name"]: one for one in check["signals"]} for check in checks[-_RECENT:]]
    times, trends = [check["at"] for check in checks[-_RECENT:]], []
    for name in dict.fromkeys(name for signals in by_name for name in signals):
        if name not in ("coverage", "calibration"):
            by_effect = name.startswith(_BY_EFFECT)
            points = [_signal(signals.get(name), by_effect) for signals in by_name]
            guide = "its value at the fit" if name in _SIGNALS else "the promise"
            guide = "the least that matters" if by_effect else guide
            shown = "{:.2f}".format if name == "drift_score" else share
            trends.append(Trend(name, _signal_title(name), times, points, guide, shown=shown))
    return trends


def automation_now(check: RunRecord, champion: int) -> Automation | None:
    """What a champion does with a check's rows, if that check tried it on them."""
    if champion == check["checked"]:
        return check.get("automation")
    return check.get("automation_after") if champion == check["champion"] else None


def latest_figure(trend: Trend, checks: Sequence[RunRecord], champion: int) -> LatestFigure:
    """A main trend's value at the last check, and whose it is if not the champion's."""
    last, point = checks[-1], trend.points[-1]
    version, notes = last["checked"], []
    if trend.name == "automated" and (now := _automated(last, automation_now(last, champion))):
        if point and abs(point.value - now.value) >= _NOTABLE:
            notes.append(f"Version {version} automated {share(point.value)} of the same rows.")
        point, version = now, champion
    if point is None:
        notes = [trend.missing]
        known = [(check, one) for check, one in zip(checks, trend.points, strict=True) if one]
        notes += [f"It was {trend.shown(p.value)} on {c['time'][:10]}." for c, p in known[-1:]]
    else:
        if point.guide is not None:
            guide = percent(point.guide) if trend.guide == "target" else trend.shown(point.guide)
            notes.insert(0, f"{trend.guide.capitalize()} {guide}.")
        notes += [point.doubt] * bool(point.doubt)
        if version != champion:
            is_update = last["champion"] == champion and last.get("steered")
            notes.append(
                "Before the online update."
                if is_update
                else f"On version {version}, since replaced."
            )
    return LatestFigure(
        name=trend.name,
        title=trend.title,
        value=point.value if point else None,
        shown=trend.shown(point.value) if point else "unknown",
        version=version,
        is_bad=bool(point and point.is_bad),
        note=" ".join(notes),
    )


def _automated(check: RunRecord, found: Automation | None) -> Point | None:
    if not found:
        return None
    value, usual = found["automated"], check["usual_automated"]
    return Point(value, usual, is_bad=has_collapsed(value, usual))


def _staleness(check: RunRecord) -> str:
    return "No label is new." if check.get("new_labels") == 0 else ""


def _coverage(check: RunRecord) -> Point | None:
    if "promises" not in check:  # the first release stored only the signal
        return _signal(_named(check, "coverage"), by_effect=False)
    for test in check["promises"]:
        if test["name"] == "coverage" and not test["per"]:
            value, low, high = test["observed"], test["low"], test["high"]
            if value is None or low is None or high is None:
                return None
            is_broken = test["state"] == State.BROKEN
            return Point(value, test["target"], (low, high), is_broken, _staleness(check))
    return None


def _calibration(check: RunRecord) -> Point | None:
    if (signal := _named(check, "calibration")) is None:
        return None
    expected = signal["current"] - signal["effect"]
    return Point(signal["current"], expected, None, signal["alarm"], _staleness(check))


def _estimated(checks: Sequence[RunRecord]) -> Trend:
    """Cost if there are costs, recall if that is promised, and otherwise accuracy."""
    estimates = [check.get("estimate") for check in checks]
    latest = next((one for one in reversed(estimates) if one and one["accuracy"]), None)
    has_recall = any(one["name"] == "recall" for one in checks[-1].get("promises", ()))
    name = "cost" if latest and latest["cost"] else "recall" if has_recall else "accuracy"
    points = list[Point | None]()
    for estimate in estimates:
        if estimate and (found := estimate[name]):  # type: ignore[literal-required]
            doubt = "" if estimate["reliable"] else "It is unreliable on these rows."
            points.append(Point(found["value"], None, (found["low"], found["high"]), doubt=doubt))
        else:
            points.append(None)
    return Trend(
        f"estimated_{name}",
        "Estimated cost per row" if name == "cost" else f"Estimated {name}",
        [check["at"] for check in checks],
        points,
        about="From the probabilities alone, so it holds only while they are calibrated.",
        missing=last["reason"] if (last := estimates[-1]) else "That check made no estimate.",
        shown=_amount if name == "cost" else share,
    )


def _amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _label_promises(checks: Sequence[RunRecord], missing: str) -> Iterator[Trend]:
    def point(check: RunRecord) -> Point | None:
        if not (scopes := check.get("scopes")) or _coverage(check) is None:
            return None
        broken = sum(one["broken"] for one in scopes)
        return Point(broken, is_bad=bool(broken), doubt=_staleness(check))

    if total := sum(
        sum(one[state.value] for state in State) for one in checks[-1].get("scopes", ())
    ):
        yield Trend(
            "broken_label_promises",
            "Per-label promises broken",
            [check["at"] for check in checks],
            list(map(point, checks)),
            about=f"Out of {total:,}. Each is a target for one label's recall or precision.",
            missing=missing,
            shown="{:,g}".format,
        )


def _named(check: RunRecord, name: str) -> SignalRecord | None:
    return next((one for one in check["signals"] if one["name"] == name), None)


def _signal(signal: SignalRecord | None, by_effect: bool) -> Point | None:
    if signal is None:
        return None
    if by_effect:
        return Point(signal["effect"], signal["least_effect"], is_bad=signal["alarm"])
    return Point(signal["current"], signal["reference"], is_bad=signal["alarm"])


def _signal_title(name: str) -> str:
    if segment := name.partition("calibration_in_segment:")[2]:
        return f"Calibration gap of the worst value of {segment}"
    for promise, title in PROMISED.items():
        if name.startswith(promise):
            number = name.removeprefix(promise).removesuffix("_in_scope").strip("_")
            worst = ", in the worst class, label or group" * name.endswith("_in_scope")
            return title + f" (promise {number})" * bool(number) + worst
    return _SIGNALS.get(name, name.replace("_", " ").capitalize())
