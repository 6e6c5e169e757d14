"""Each built-in calibrator's `transform`, as a graph."""

import math
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from ...core import hashing
from ...core.errors import UnsuitableError
from ...core.numerics import LEAST_LOG, WIDEST_GAP, Array
from ...model.calibrators import adaptive, curves, floor, linear
from ...model.calibrators.adaptive import (
    LEAST_TEMPERATURE,
    REACH,
    SMART_WIDTHS,
    Margin,
    Smart,
    layers_of,
)
from ...model.calibrators.auto import Auto
from ...model.calibrators.base import Calibrator
from ...model.calibrators.boosted import CONTENDERS, Boosted
from ...model.calibrators.clustered import Clustered
from ...model.calibrators.names import Chain
from ...model.calibrators.temperature import Identity, Temperature
from ...model.calibrators.trees import LEAF_OF_BIT, MOST_LEAVES, Cut, Forest, class_codes
from ...model.clustering import FARTHEST, Clustering, Scaling
from .graph import (
    Value,
    below_top,
    interpolate,
    largest,
    log_odds_of,
    log_softmax,
    one_hot,
    scramble,
    search_sorted,
    softmax,
    softplus,
)

_BITS = np.arange(64) ^ 7  # in the order in which NumPy unpacks them


def distances(clustering: Clustering, features: Value) -> Value:
    """Each row's squared distance to each centre."""
    points = _leaf_codes(features, clustering.n_features_) if clustering.categorical else features
    if clustering.scaling is not None:
        points = _scaled(clustering.scaling, features)
    points -= clustering.mean_
    points = points.is_nan().pick(0, points)
    if clustering.axes_ is not None:
        points @= clustering.axes_
    lengths = (points * points).sum() + (clustering.centres_**2).sum(axis=1)
    return (lengths - 2 * points @ clustering.centres_.T).at_least(0)


def _scaled(scaling: Scaling, features: Value) -> Value:
    values = features.columns(scaling.sources.tolist())
    scaled = values.is_nan().pick(0, (values - scaling.means) / scaling.deviations)
    flags = values.equals(scaling.codes).to(np.float64)
    return scaled.clip(-FARTHEST, FARTHEST) * np.isnan(scaling.codes) + flags


def _leaf_codes(features: Value, count: int) -> Value:
    codes = scramble(features.to(np.int64) ^ hashing.scramble(np.arange(count)).view(np.int64))
    shifted = (codes.to(np.uint64).shaped(0, count, 1) >> _BITS).to(np.int64)
    return shifted.op("BitwiseAnd", shifted.like(1)).to(np.float64).sum().flat()


def with_trees(forest: Forest, logits: Value, features: Value, width: int, classes: int) -> Value:
    """The logits with the forest's sum added to each contender's. There are `width` features."""
    rest = logs = log_softmax(logits).at_least(LEAST_LOG)
    shared = [
        _reach(cut, features.columns([cut.column])) for cut in forest.cuts if cut.column < width
    ]
    for _ in range(1 if classes == 2 else min(CONTENDERS, classes)):
        own = rest.argmax() * 0 + 1 if classes == 2 else rest.argmax()
        is_own = one_hot(own, classes)
        inputs = {width: log_odds_of(logs, is_own), width + 1: own.look_up(class_codes(classes))}
        reaches = shared + [_reach(c, inputs[c.column]) for c in forest.cuts if c.column >= width]
        bits = reduce(lambda left, right: left.op("BitwiseAnd", right), reaches).to(np.int64)
        leaves = bits.look_up(LEAF_OF_BIT, np.int64) + MOST_LEAVES * np.arange(len(forest.values))
        logits += is_own.pick(leaves.look_up(forest.values.ravel()).sum(), 0)
        rest = is_own.pick(-np.inf, rest)
    return logits


def _reach(cut: Cut, values: Value) -> Value:
    count, bins = len(cut.edges), search_sorted(cut.edges, values)
    if cut.is_category:
        bins = bins.look_up(np.append(cut.edges, np.nan)).equals(values).pick(bins, count)
    return values.is_nan().pick(count + 1, bins).flat().look_up(cut.reach, np.uint8)


class GraphInputs(NamedTuple):
    """What a calibrator is applied to."""

    logits: Value
    features: Value
    classes: int


def transform(calibrator: Calibrator, given: GraphInputs) -> Value:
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


def _margin(fitted: Margin, given: GraphInputs) -> Value:
    offsets = interpolate(_gap(given.logits), fitted.gaps_, fitted.parameters_)
    return _by_temperature(fitted, given.logits, offsets + math.log(fitted.temperature_))


def _network(widths: tuple[int, ...], parameters: Array, inputs: Value) -> Value:
    *hidden, last = layers_of(widths, parameters)
    for layer in hidden:
        inputs = (inputs @ layer[:-1] + layer[-1]).at_least(0)
    return (softplus(inputs @ last[:-1] + last[-1]) + LEAST_TEMPERATURE).log()


def _smart(fitted: Smart, given: GraphInputs) -> Value:
    inputs = (_gap(given.logits) - fitted.gap_mean_) / fitted.gap_deviation_
    return _by_temperature(fitted, given.logits, _network(SMART_WIDTHS, fitted.parameters_, inputs))


def _pts(fitted: adaptive.Pts, given: GraphInputs) -> Value:
    count = min(given.classes, adaptive.PTS_WIDTHS[0])
    top = (largest(given.logits, count) / fitted.temperature_).at_least(-adaptive.FARTHEST)
    inputs = (top @ np.eye(count, adaptive.PTS_WIDTHS[0]) - fitted.means_) / fitted.deviations_
    return _by_temperature(
        fitted, given.logits, _network(adaptive.PTS_WIDTHS, fitted.parameters_, inputs)
    )


def _linear_inputs(fitted: Any, logits: Value) -> Value:
    if isinstance(fitted, linear.AfterTemperature):
        logs = log_softmax(logits, fitted.temperature_)
        masked = logs.equals(-np.inf)
        return masked.pick(masked.pick(0, logs).min(), logs).at_least(linear.LOWEST_LOG)
    odds = (logits.columns([1]) - logits.columns([0])).clip(-WIDEST_GAP, WIDEST_GAP)
    ones = odds * 0 + 1
    if isinstance(fitted, linear.Beta):
        return (-softplus(-odds)).beside(softplus(odds), ones)
    if isinstance(fitted, linear.Quadratic):
        odds = odds.clip(*fitted.span_)
        return odds.beside(ones, odds * odds)
    return odds.beside(ones)


def _linear_map(fitted: Any, parameters: Array, inputs: Value) -> Value:
    if isinstance(fitted, linear.BinaryCalibrator):
        return inputs @ np.column_stack([0 * parameters, parameters])
    if isinstance(fitted, linear.Matrix):
        return inputs @ parameters[:-1] + parameters[-1]
    if isinstance(fitted, linear.Vector):
        return inputs * parameters[0] + parameters[1]
    return inputs * parameters


def _linear(fitted: Any, given: GraphInputs) -> Value:
    inputs = _linear_inputs(fitted, given.logits)
    return keep_masks(_linear_map(fitted, fitted.parameters_, inputs), given.logits)


def _curve(fitted: curves.Curve, given: GraphInputs) -> Value:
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


def _clustered(fitted: Clustered, given: GraphInputs) -> Value:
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


def _boosted(fitted: Boosted, given: GraphInputs) -> Value:
    mapped = transform(fitted.base_, given)
    if fitted.forest_ is None:
        return mapped
    return with_trees(fitted.forest_, mapped, given.features, fitted.n_features_, given.classes)


def _floor(fitted: floor.Floor, given: GraphInputs) -> Value:
    are_zeros = abs(given.logits - floor.ZERO_LOG) < floor.ZERO_TOLERANCE
    logs = are_zeros.pick(
        floor.UNDERFLOW_LOG, log_softmax(given.logits).at_least(floor.UNDERFLOW_LOG)
    )
    return keep_masks((logs.exp() + fitted.floor_).log() + floor.TIE_BREAK * logs, given.logits)


def _auto(fitted: Auto, given: GraphInputs) -> Value:
    if len(fitted.members_) == 1:
        return transform(next(iter(fitted.members_.values())), given)
    parts = (
        share * softmax(transform(fitted.members_[name], given))
        for name, share in fitted.selection_["weights"].items()
    )
    return _as_logits(reduce(add, parts), given.logits)


def _chain(fitted: Chain, given: GraphInputs) -> Value:
    for step in fitted.steps_:
        given = given._replace(logits=transform(step, given))
    return given.logits


TRANSFORMS: dict[type[Calibrator], Callable[[Any, GraphInputs], Value]] = {
    Identity: lambda _, given: below_top(given.logits),
    Temperature: lambda fitted, given: below_top(given.logits) / fitted.temperature_,
    Margin: _margin,
    Smart: _smart,
    adaptive.Pts: _pts,
    **dict.fromkeys((linear.Platt, linear.Quadratic, linear.Beta), _linear),
    **dict.fromkeys((linear.Classwise, linear.Vector), _linear),
    **dict.fromkeys((linear.Dirichlet, linear.Structured), _linear),
    **dict.fromkeys((curves.Isotonic, curves.Histogram, curves.Spline), _curve),
    Clustered: _clustered,
    Boosted: _boosted,
    floor.Floor: _floor,
    Auto: _auto,
    Chain: _chain,
}
