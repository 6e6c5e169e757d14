"""Each built-in calibrator's `transform`, as a graph."""

import math
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from ..calibrators import Calibrator, binary, curves, floor, multiclass, pts, smart
from ..calibrators.adaptive import REACH
from ..calibrators.auto import Auto
from ..calibrators.boosted import Boosted
from ..calibrators.clustered import Clustered
from ..calibrators.margin import Margin
from ..calibrators.names import Chain
from ..calibrators.network import LEAST_TEMPERATURE, layers_of
from ..calibrators.temperature import Identity, Temperature
from ..core.errors import UnsuitableError
from ..core.numerics import WIDEST_GAP, Array
from .arithmetic import (
    below_top,
    interpolate,
    largest,
    log_odds_of,
    log_softmax,
    one_hot,
    search_sorted,
    softmax,
    softplus,
)
from .clusters import distances
from .graph import Value
from .trees import with_trees


class Given(NamedTuple):
    """What a calibrator is applied to."""

    logits: Value
    features: Value
    classes: int


def transform(calibrator: Calibrator, given: Given) -> Value:
    """The calibrated logits. A subclass may compute anything, so only the exact types are known."""
    if type(calibrator) not in TRANSFORMS:
        raise UnsuitableError(
            f"The calibrator {calibrator.name!r} is not built in, so it cannot be exported to "
            "ONNX. Fit without it, or serve the bundle with `calibrant serve`."
        )
    return TRANSFORMS[type(calibrator)](calibrator, given)


def keep_masks(scores: Value, logits: Value) -> Value:
    """A class that was ruled out stays so."""
    return logits.equals(-np.inf).pick(-np.inf, scores)


def _as_logits(probabilities: Value, logits: Value) -> Value:
    return keep_masks(probabilities.at_least(np.finfo(np.float64).tiny).log(), logits)


def _gap(logits: Value) -> Value:
    return -largest(logits, 2).columns([1])


def _by_temperature(fitted: Any, logits: Value, log_t: Value) -> Value:
    centre = math.log(fitted.temperature_)
    return below_top(logits) / log_t.clip(centre - REACH, centre + REACH).exp()


def _margin(fitted: Margin, given: Given) -> Value:
    offsets = interpolate(_gap(given.logits), fitted.gaps_, fitted.parameters_)
    return _by_temperature(fitted, given.logits, offsets + math.log(fitted.temperature_))


def _network(widths: tuple[int, ...], parameters: Array, inputs: Value) -> Value:
    *hidden, last = layers_of(widths, parameters)
    for layer in hidden:
        inputs = (inputs @ layer[:-1] + layer[-1]).at_least(0)
    return (softplus(inputs @ last[:-1] + last[-1]) + LEAST_TEMPERATURE).log()


def _smart(fitted: smart.Smart, given: Given) -> Value:
    inputs = (_gap(given.logits) - fitted.gap_mean_) / fitted.gap_deviation_
    return _by_temperature(fitted, given.logits, _network(smart.WIDTHS, fitted.parameters_, inputs))


def _pts(fitted: pts.Pts, given: Given) -> Value:
    count = min(given.classes, pts.WIDTHS[0])
    top = (largest(given.logits, count) / fitted.temperature_).at_least(-pts.FARTHEST)
    inputs = (top @ np.eye(count, pts.WIDTHS[0]) - fitted.means_) / fitted.deviations_
    return _by_temperature(fitted, given.logits, _network(pts.WIDTHS, fitted.parameters_, inputs))


def _linear_inputs(fitted: Any, logits: Value) -> Value:
    if isinstance(fitted, multiclass.AfterTemperature):
        logs = log_softmax(logits, fitted.temperature_)
        masked = logs.equals(-np.inf)
        return masked.pick(masked.pick(0, logs).min(), logs).at_least(multiclass.LOWEST_LOG)
    odds = (logits.columns([1]) - logits.columns([0])).clip(-WIDEST_GAP, WIDEST_GAP)
    ones = odds * 0 + 1
    if isinstance(fitted, binary.Beta):
        return (-softplus(-odds)).beside(softplus(odds), ones)
    if isinstance(fitted, binary.Quadratic):
        odds = odds.clip(*fitted.span_)
        return odds.beside(ones, odds * odds)
    return odds.beside(ones)


def _linear_map(fitted: Any, parameters: Array, inputs: Value) -> Value:
    if isinstance(fitted, binary.BinaryCalibrator):
        return inputs @ np.column_stack([0 * parameters, parameters])
    if isinstance(fitted, multiclass.Matrix):
        return inputs @ parameters[:-1] + parameters[-1]
    if isinstance(fitted, multiclass.Vector):
        return inputs * parameters[0] + parameters[1]
    return inputs * parameters


def _linear(fitted: Any, given: Given) -> Value:
    inputs = _linear_inputs(fitted, given.logits)
    return keep_masks(_linear_map(fitted, fitted.parameters_, inputs), given.logits)


def _curve(fitted: curves.Curve, given: Given) -> Value:
    logs, best = log_softmax(given.logits).at_least(-WIDEST_GAP), given.logits.argmax()
    is_event = one_hot(best * 0 + 1 if given.classes == 2 else best, given.classes)
    others, odds = is_event.pick(-np.inf, logs), log_odds_of(logs, is_event)
    if isinstance(fitted, curves.Histogram):
        rates = search_sorted(fitted.odds_, odds).look_up(fitted.rates_)
    else:
        rates = interpolate(odds, fitted.odds_, fitted.rates_)
    arcsinh = odds.op("Sign") * (abs(odds) + (odds * odds + 1).op("Sqrt")).log()
    rates += getattr(fitted, "tie_break_", 0) * rates * (1 - rates) * arcsinh
    return _as_logits(is_event.pick(rates, softmax(others) * (1 - rates)), given.logits)


def _clustered(fitted: Clustered, given: Given) -> Value:
    away = distances(fitted.clustering_, given.features)
    if fitted.assignment == "hard":
        shares = one_hot(away.argmin(), len(fitted.parameters_)).to(np.float64)
    else:
        shares = softmax(below_top(-away) / (fitted.softness * fitted.spread_))
    shares, inputs = (shares > 1e-9).pick(shares, 0), _linear_inputs(fitted.base_, given.logits)
    parts = (
        shares.columns([at])
        * softmax(keep_masks(_linear_map(fitted.base_, own, inputs), given.logits))
        for at, own in enumerate(fitted.parameters_)
    )
    return _as_logits(reduce(add, parts), given.logits)


def _boosted(fitted: Boosted, given: Given) -> Value:
    mapped = transform(fitted.base_, given)
    if fitted.forest_ is None:
        return mapped
    return with_trees(fitted.forest_, mapped, given.features, fitted.n_features_, given.classes)


def _floor(fitted: floor.Floor, given: Given) -> Value:
    are_zeros = abs(given.logits - floor.ZERO_LOG) < floor.ZERO_TOLERANCE
    logs = are_zeros.pick(
        floor.UNDERFLOW_LOG, log_softmax(given.logits).at_least(floor.UNDERFLOW_LOG)
    )
    return keep_masks((logs.exp() + fitted.floor_).log() + floor.TIE_BREAK * logs, given.logits)


def _auto(fitted: Auto, given: Given) -> Value:
    if len(fitted.members_) == 1:
        return transform(next(iter(fitted.members_.values())), given)
    parts = (
        share * softmax(transform(fitted.members_[name], given))
        for name, share in fitted.selection_["weights"].items()
    )
    return _as_logits(reduce(add, parts), given.logits)


def _chain(fitted: Chain, given: Given) -> Value:
    for step in fitted.steps_:
        given = given._replace(logits=transform(step, given))
    return given.logits


TRANSFORMS: dict[type[Calibrator], Callable[[Any, Given], Value]] = {
    Identity: lambda _, given: below_top(given.logits),
    Temperature: lambda fitted, given: below_top(given.logits) / fitted.temperature_,
    Margin: _margin,
    smart.Smart: _smart,
    pts.Pts: _pts,
    **dict.fromkeys((binary.Platt, binary.Quadratic, binary.Beta), _linear),
    **dict.fromkeys((multiclass.Classwise, multiclass.Vector), _linear),
    **dict.fromkeys((multiclass.Dirichlet, multiclass.Structured), _linear),
    **dict.fromkeys((curves.Isotonic, curves.Histogram, curves.Spline), _curve),
    Clustered: _clustered,
    Boosted: _boosted,
    floor.Floor: _floor,
    Auto: _auto,
    Chain: _chain,
}
