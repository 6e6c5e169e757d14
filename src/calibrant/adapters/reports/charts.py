"""The geometry of a trend's chart, which `chart.html` draws as inline SVG.

Places are percentages of the plot's width and height, so that it stretches to any screen while its
text and lines keep their size.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from ...core.durations import as_date
from ...engine.evaluate.findings import share
from .trends import Mark, Point, Trend

_MOST_DOTS = 40  # with more points, only the line is drawn
_LEAST_SPAN = 0.04  # of a rate's axis, so that noise does not look like a trend
_DAY = 86_400


class Chart(NamedTuple):
    """SVG paths, by their class, and the labels of the axes with their places."""

    paths: dict[str, str]
    levels: list[tuple[float, str]]
    dates: list[tuple[float, str]]
    marks: list[tuple[float, Mark]]


def chart_of(trend: Trend, marks: Sequence[Mark] = ()) -> Chart | None:
    """Nothing is drawn of a trend that has no value."""
    if trend.then:
        trend = replace(
            trend, times=[*trend.times, trend.times[-1]], points=[*trend.points, trend.then]
        )
    if not (known := [point for point in trend.points if point]):
        return None
    start = min(trend.times)
    span = max([*trend.times, *(mark.at for mark in marks)]) - start
    levels = _levels(trend, known)

    def x(at: float) -> float:
        return round(2 + 96 * (at - start) / span, 1) if span else 50

    def y(value: float) -> float:
        return round(100 * (levels[-1] - value) / (levels[-1] - levels[0]), 1)

    def runs(has: Callable[[Point], object]) -> list[list[tuple[float, Point]]]:
        pairs = zip(trend.times, trend.points, strict=True)
        groups = groupby(pairs, lambda pair: bool(pair[1] and has(pair[1])))
        return [[(x(at), one) for at, one in run if one] for is_run, run in groups if is_run]

    def line(places: Iterable[tuple[float, float]]) -> str:
        return "M" + " ".join(f"{across:g},{y(value):g}" for across, value in places)

    def dots(chosen: Iterable[tuple[float, Point]]) -> str:
        return "".join(f"{line([(across, one.value)])}h0.01" for across, one in chosen)

    def band(run: list[tuple[float, Point]]) -> str:
        ends = [(across, one.interval) for across, one in run if one.interval]
        return line([*((a, low) for a, (low, _) in ends), *((a, h) for a, (_, h) in ends[::-1])])

    def guide(run: list[tuple[float, Point]]) -> str:
        places = [(across, one.guide or 0.0) for across, one in run]
        return line(places if span else [(0, places[0][1]), (100, places[0][1])])

    whole, firm = runs(lambda _: True), runs(lambda one: not one.doubt)
    every = [pair for run in whole for pair in run]
    dotted = [pair for run in firm for pair in run if len(run) == 1 or len(known) <= _MOST_DOTS]
    paths = {
        "band": "".join(f"{band(run)}z" for run in runs(lambda one: one.interval)),
        "guide": "".join(map(guide, runs(lambda one: one.guide is not None))),
        "doubted": "".join(
            line((a, one.value) for a, one in run) for run in whole if run not in firm
        ),
        "value": "".join(line((a, one.value) for a, one in run) for run in firm),
        "dot": dots(dotted),
        "dot doubted": dots(pair for pair in every if pair[1].doubt),
        "dot bad": dots(pair for pair in every if pair[1].is_bad),
    }
    moments = [start, start + span / 2, start + span] if span > 2 * _DAY else [start, start + span]
    dates = {as_date(at)[: 10 if span > 2 * _DAY else 16]: x(at) for at in moments}
    return Chart(
        {name: path for name, path in paths.items() if path},
        [(y(level), _label(trend, level)) for level in levels],
        [(place if len(dates) > 1 else 50, text) for text, place in dates.items()],
        [(x(mark.at), mark) for mark in marks],
    )


def _levels(trend: Trend, points: list[Point]) -> list[float]:
    """Round values that span the points. Only a rate that is near 100% does not start from 0."""
    values = [
        v for one in points for v in (one.value, one.guide, *(one.interval or ())) if v is not None
    ]
    low, high = min(values), max(values)
    is_rate = trend.shown is share
    if not is_rate or low < 0.5 or trend.name == "automated":
        low = min(low, 0)
    span = max(high - low, _LEAST_SPAN * (low > 0)) or (_LEAST_SPAN if is_rate else 1)
    unit = 10 ** math.floor(math.log10(span / 3))
    step = next(unit * size for size in (1, 2, 2.5, 5, 10) if unit * size >= span / 4)
    step = max(math.ceil(step), 1) if all(isinstance(v, int) for v in values) else step
    first = math.floor(low / step + 1e-9)
    last = max(math.ceil(high / step - 1e-9), first + 1)
    if is_rate and last * step > 1 + 1e-9:
        first, last = min(first, last - 2), last - 1
    return [count * step for count in range(first, last + 1)]


def _label(trend: Trend, level: float) -> str:
    return f"{100 * level:.4g}%" if trend.shown is share else trend.shown(level)
