"""A whole bundle as one ONNX model."""

import json
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import add, and_
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto, checker, helper

from ...core.errors import ConfigError, UnsuitableError, warn
from ...core.inputs.arrays import LARGEST_LOGIT, SUM_TOLERANCE, ZERO_PROBABILITY
from ...core.inputs.features import codes_of
from ...core.inputs.score_kinds import LEAST_MASS, NOT_SHOWN, SHARE_OF_THE_BOUND
from ...core.names import MISSING, group_key, whole_number
from ...core.numerics import LEAST_LOG, Array
from ...core.persistence import write_bytes
from ...model.bundle.bundle import TOLERANCE, Bundle, describe_promises, place_of
from ...model.bundle.contract import Contract
from ...model.bundle.online_state import LEAST_LOG_PROBABILITY
from ...model.calibrators.segments import SCALES, SegmentCorrection
from ...model.promises.actions import REVIEW
from ...version import __version__
from . import decisions
from .calibrators import GraphInputs, distances, keep_masks, transform
from .decisions import group_names, prediction_sets
from .graph import Graph, Value, log_softmax, search_sorted, softmax

_TEXT = np.dtype("O")
_UNSEEN = -(2.0**100)

OPSET, IR_VERSION = 18, 8

_MAKING_LOGITS = {
    "logits": "the model's raw logits",
    "log_probabilities": "the model's log-probabilities",
    "probabilities": f"the logs of the model's probabilities, with {ZERO_PROBABILITY:g} for a zero",
    "confidence": "log(1 - confidence) and log(confidence)",
    "votes": "log((votes + 0.5) / their sum)",
}


class Inputs:
    """Each is `declared` with its number of columns, or None for one value a row."""

    def __init__(self, graph: Graph, contract: Contract) -> None:
        self._graph, self._contract = graph, contract
        self.declared: list[tuple[Value, int | None]] = []
        self.about: dict[str, Any] = {}
        self.known_categories: Value | None = None
        self.segments = {
            name: self._declare(f"segment:{name}" if place else "segment", _TEXT, None)
            for place, name in enumerate(contract.segment_names)
        }
        self.about["segments"] = {value.name: name for name, value in self.segments.items()}

    def features(self) -> Value:
        """As `Contract.features` makes them, from the inputs `features` and `categories`."""
        schema, width = self._contract.schema, self._contract.feature_count or 0
        texts, names = schema.categorical, schema.feature_names
        numbers, parts = [at for at in range(width) if at not in texts], []
        if numbers:
            parts.append(self._declare("features", np.dtype("f4"), len(numbers)))
        if texts:
            given = self._declare("categories", _TEXT, len(texts))
            codes = [self._coded(given.columns([place]), at) for place, at in enumerate(texts)]
            parts.append(Value.beside(*codes))
            self.known_categories = parts[-1].equals(_UNSEEN).count().equals(0)
        for key, places in (("features", numbers), ("categories", texts)):
            self.about[key] = [names[at] for at in places if names]
        return Value.beside(*parts).columns(np.argsort(numbers + texts).tolist()).to(np.float64)

    def corrected_places(self) -> dict[str, Value]:
        """Each row's place among the values of each segment that corrects, or -1."""
        if (correction := self._contract.correction) is None:
            return {}
        return {
            name: text_places(values.tolist(), self.segments[name], -1, correction.spellings_[name])
            for name, values in correction.values_.items()
        }

    def _declare(self, name: str, dtype: np.dtype[Any], columns: int | None) -> Value:
        self.declared.append((value := Value(self._graph, name, dtype), columns))
        return value

    def _coded(self, texts: Value, column: int) -> Value:
        name = self._contract.schema.feature_names[column]
        texts_seen = [*self._contract.schema.categories[name], *sorted(MISSING), "NaN"]
        cases = (str, str.lower, str.upper, str.title)
        known = _spellings(spelt(text) for text in texts_seen for spelt in cases)
        codes = codes_of(np.array(known))
        if not np.isin(
            self._contract.profile.categories.get(column, []) if self._contract.profile else [],
            codes,
        ).all():
            warn(
                f"The bundle has no name for some categories of {name!r}, which were rare or came "
                "after its first fit. The ONNX model takes those for unseen ones."
            )
        table = {"keys_strings": known, "values_floats": codes.tolist(), "default_float": _UNSEEN}
        return texts.op("LabelEncoder", dtype=np.float32, domain="ai.onnx.ml", **table)


def text_places(
    values: Iterable[str], texts: Value, default: int, seen: Iterable[str] = ()
) -> Value:
    """Each text's position among some values, as a column. `seen` are ways to spell them."""
    exact = {text: place for place, text in enumerate(values)}
    by_key: Mapping[str, int] = {group_key(text): place for text, place in exact.items()}
    places = {text: by_key[group_key(text)] for text in _spellings([*exact, *seen])} | exact
    table = {"keys_strings": list(places), "values_int64s": list(places.values())}
    coded = texts.op(
        "LabelEncoder", dtype=np.int64, domain="ai.onnx.ml", default_int64=default, **table
    )
    return coded.shaped(0, 1)


def _spellings(texts: Iterable[str]) -> list[str]:
    """With a space on either side, and the usual ways to write numbers, flags and days."""
    found = []
    for text in texts:
        key = group_key(text)
        others = [f"{key}.0"] * (whole_number(key) is not None) + [key.removesuffix(" 00:00:00")]
        flags = {"1": ["True", "true"], "0": ["False", "false"], "": ["None", "nan"]}.get(key, [])
        found += [text, key, *flags, *(other for other in others if group_key(other) == key)]
    return list(dict.fromkeys(form.format(text) for text in found for form in ("{}", " {}", "{} ")))


def write_onnx(
    bundle: Bundle, path: Path, alpha: float | None = None, takes_probabilities: bool = False
) -> ModelProto:
    """Write the model, and return it. Its `doc_string` says what it takes."""
    _refuse_what_cannot_be_exported(bundle, takes_probabilities)
    bundle.sets.recipe(alpha)  # which refuses one that was not fitted
    alpha, graph, count = alpha or bundle.sets.alphas[0], Graph(), len(bundle.classes)
    scores = Value(graph, "raw_probabilities" if takes_probabilities else "logits", np.dtype("f4"))
    others = Inputs(graph, bundle.contract)
    given = scores.to(np.float64)
    if bundle.schema.scores == "log_probabilities" and not bundle.contract.masks:
        given = _uncensored(given)
    raw, valid = _read(given, takes_probabilities)
    features = others.features() if bundle.needs_features else raw
    if bundle.needs_features:
        is_unusable = ~(abs(features) < np.inf)
        if bundle.schema.feature_kind == "columns":
            is_unusable &= ~features.is_nan()
        valid &= is_unusable.count().equals(0)
    inputs = [_declared(value.name, value, n) for value, n in [(scores, count), *others.declared]]
    outputs = []
    for name, value in _answers(bundle, alpha, raw, features, others, valid).items():
        is_matrix = name in ("probabilities", "sets")
        (value if is_matrix else value.flat()).op("Identity")
        graph.nodes[-1].output[0] = name
        outputs.append(_declared(name, value, count if is_matrix else None))

    graph.keep_only_what_makes([output.name for output in outputs])
    opsets = [helper.make_opsetid("", OPSET)]
    if any(node.domain for node in graph.nodes):
        opsets.append(helper.make_opsetid("ai.onnx.ml", 2))
    takes = (
        "the model's probabilities" if takes_probabilities else _MAKING_LOGITS[bundle.schema.scores]
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, "calibrant", inputs, outputs, graph.constants),
        opset_imports=opsets,
        ir_version=IR_VERSION,
        producer_name="calibrant",
        producer_version=__version__,
        doc_string=f"`{scores.name}` takes {takes}, with a column for each class.{_of_one(bundle)}",
    )
    about = {"classes": bundle.classes, "alpha": alpha, "promises": list(describe_promises(bundle))}
    about |= {key: names for key, names in others.about.items() if names}
    helper.set_model_props(model, {f"calibrant.{key}": json.dumps(v) for key, v in about.items()})
    checker.check_model(model, full_check=True)
    write_bytes(path, model.SerializeToString())
    return model


def _refuse_what_cannot_be_exported(bundle: Bundle, takes_probabilities: bool) -> None:
    for name, rule in bundle.other_rules.items():
        if rule is not bundle.actions:
            raise UnsuitableError(f"The rule {name!r} cannot be exported to ONNX. Fit without it.")
    if takes_probabilities and bundle.schema.scores not in ("probabilities", "confidence"):
        raise ConfigError("This bundle was not fitted on probabilities. Drop --probabilities.")
    if members := bundle.schema.reading.members:
        last = ", and their disagreement as its last feature" * bundle.needs_features
        warn(f"The ONNX model takes the average of the {members} members{last}.")
    if bundle.audit_share:
        warn(
            "`audit` cannot be exported, since ONNX cannot hash an id. To find the rows that are "
            "to be labelled, run `calibrant predict` on their log."
        )


def _of_one(bundle: Bundle) -> str:
    """How to spread a single score over the two columns."""
    reading = bundle.schema.reading
    if not reading.single or bundle.schema.scores == "confidence":
        return ""
    pair = ["0", "m"] if bundle.schema.scores == "logits" else ["1 - p", "p"]
    ordered = pair[::-1] if reading.positive == bundle.classes[0] else pair
    return f" A single score {pair[1]} stands for [{', '.join(ordered)}]."


def _uncensored(logs: Value) -> Value:
    """As `core.censoring.uncensored`."""
    is_shown = logs > NOT_SHOWN
    shares = is_shown.pick(logs, -np.inf).exp()
    left = (1 - shares.sum()).at_least(LEAST_MASS) / (~is_shown).count().to(np.float64).at_least(1)
    bound = is_shown.pick(shares, 1).min().at_most(left).at_least(np.finfo(np.float64).tiny)
    return is_shown.pick(logs, (SHARE_OF_THE_BOUND * bound).log().to(np.float32).to(np.float64))


def _read(scores: Value, are_probabilities: bool) -> tuple[Value, Value]:
    """Logits as the contract makes them, and which rows it would not have refused."""
    if are_probabilities:
        valid = (~(scores >= 0)).count().equals(0) & (abs(scores.sum() - 1) <= SUM_TOLERANCE)
        floor = (scores > 0).pick(scores, ZERO_PROBABILITY).min().at_most(ZERO_PROBABILITY)
        logits = scores.at_least(floor).log().to(np.float32).to(np.float64)
    else:
        logits = (scores < -2 * LARGEST_LOGIT).pick(-np.inf, scores)
        valid = (~(scores <= LARGEST_LOGIT)).count().equals(0) & (logits.max() > -np.inf)
    return valid.pick(logits, 0), valid


def _answers(
    bundle: Bundle,
    alpha: float,
    raw: Value,
    features: Value,
    others: Inputs,
    valid: Value,
) -> dict[str, Value]:
    """A graph cannot raise, so a row that is not `valid` goes to review with no probabilities."""
    if bundle.needs_features:
        features = valid.pick(features, 0)
    places = others.corrected_places()
    rows, count = _calibrate(bundle, raw, features, places), len(bundle.classes)
    group, names = None, group_names(bundle.sets)
    if bundle.segment:
        group = text_places(names, others.segments[bundle.segment], -1)
    elif bundle.sets.by == "group" and bundle.clustering:
        clusters = map(str, range(len(bundle.clustering.centres_)))
        numbers = [names.index(name) if name in names else -1 for name in clusters]
        group = distances(bundle.clustering, features).argmin().look_up(numbers, np.int64)
    answered, contract = valid, bundle.contract
    if contract.may_be_blank:
        answered &= (~raw.equals(0 if contract.masks else raw.max())).count() > 0
    accept = decisions.accept(bundle.escalation, rows) & answered
    if actions := bundle.actions:
        is_decided = answered if actions.may_review else valid
        action = is_decided.pick(decisions.choose(actions, rows), count)
    else:
        action = accept.pick(rows.predicted, count)
    answers = {
        "probabilities": valid.pick(rows.probabilities, np.nan).to(np.float32),
        "label": rows.predicted,
        "confidence": valid.pick(rows.confidence, np.nan).to(np.float32),
        "sets": prediction_sets(bundle.sets, alpha, rows.logits, rows.raw, group) | ~valid,
        "accept": accept,
        "unfamiliar": decisions.unfamiliar(bundle.novelty, rows) | ~valid,
        "action": action.look_up([*bundle.classes, REVIEW], object),
        "valid": valid,
    }
    if known := [place >= 0 for place in (*places.values(), bundle.segment and group) if place]:
        answers["known_segment"] = reduce(and_, known)
    return answers | ({"known_categories": found} if (found := others.known_categories) else {})


def _calibrate(
    bundle: Bundle, raw: Value, features: Value, places: dict[str, Value]
) -> decisions.CalibratedValues:
    count = len(bundle.classes)
    if bundle.common_scores is not None:
        raw = _snapped(raw, bundle.common_scores)
    logits = transform(bundle.calibrator, GraphInputs(raw, features, count))
    if bundle.correction:
        logits = _corrected(bundle.correction, logits, places, count)
    if bundle.prior_shift is not None:
        logits += bundle.prior_shift
    if steering := bundle.steering:
        logs = log_softmax(logits).at_least(LEAST_LOG_PROBABILITY)
        logits = keep_masks(logs * (1 + steering.correction[0]) + steering.correction[1:], logits)
    probabilities = softmax(logits)
    predicted, own = probabilities.argmax(), raw.argmax()
    if bundle.schema.scores == "confidence":
        predicted = own = own * 0 + 1
    confidence = probabilities.at(predicted)
    return decisions.CalibratedValues(raw, logits, probabilities, predicted, own, confidence, count)


def _corrected(
    correction: SegmentCorrection, logits: Value, places: dict[str, Value], count: int
) -> Value:
    """A place of -1 takes a table's last row, which is of zeros."""
    parts = (places[name].flat().look_up(table) for name, table in correction.tables_.items())
    total, logs = reduce(add, parts), log_softmax(logits).at_least(LEAST_LOG)
    return logits + total.columns([0]).clip(*SCALES) * logs + total.columns(range(1, count + 1))


def _snapped(logits: Value, common: Array) -> Value:
    places, count = place_of(common), common.shape[1]
    own = logits.at_least(-1e3) @ place_of(np.eye(count))[:, None]
    nearest = search_sorted((places[1:] + places[:-1]) / 2, own).flat().look_up(common)
    is_near = logits.equals(nearest) | (abs(logits - nearest) <= TOLERANCE)
    return is_near.count().equals(count).pick(nearest, logits)


def _declared(name: str, value: Value, columns: int | None = None) -> ValueInfoProto:
    shape: list[str | int] = ["rows"] if columns is None else ["rows", columns]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
