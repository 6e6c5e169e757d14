"""A whole bundle as one ONNX model."""

import json
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import and_
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, checker, helper

from ...core.errors import ConfigError, UnsuitableError, warn
from ...core.inputs.arrays import LARGEST_LOGIT, ROUNDING, SUM_TOLERANCE, ZERO_PROBABILITY
from ...core.inputs.features import codes_of
from ...core.inputs.multilabel import SURE
from ...core.inputs.score_kinds import LEAST_MASS, NOT_SHOWN, SHARE_OF_THE_BOUND
from ...core.names import MISSING, group_key, whole_number
from ...core.persistence import write_bytes
from ...model.bundle.bundle import Bundle, Covariates
from ...model.bundle.common_scores import snapped
from ...model.bundle.contract import Contract
from ...model.bundle.multilabel import MultilabelBundle
from ...model.calibrators.base import plugins_in
from ...version import __version__
from ..reports.bundles import describe_promises
from . import decisions
from .graph import IR_VERSION, OPSETS, Graph, Value, xp

_UNSEEN = -(2.0**100)  # the code of a category that the fit did not see
_MAKING_LOGITS = {
    "logits": "the model's raw logits",
    "log_probabilities": "the model's log-probabilities",
    "probabilities": f"the logs of the model's probabilities, with {ZERO_PROBABILITY:g} for a zero",
    "confidence": "log(1 - confidence) and log(confidence)",
    "votes": "log((votes + 0.5) / their sum)",
}


def write_onnx(
    bundle: Bundle, path: Path, alpha: float | None = None, takes_probabilities: bool = False
) -> ModelProto:
    """Write the model, and return it."""
    model = onnx_model(bundle, alpha, takes_probabilities)
    write_bytes(path, model.SerializeToString())
    return model


def onnx_model(
    bundle: Bundle, alpha: float | None = None, takes_probabilities: bool = False
) -> ModelProto:
    """Its `doc_string` says what it takes."""
    _refuse_what_cannot_be_exported(bundle, takes_probabilities)
    bundle.sets.recipe(alpha)  # which refuses one that was not fitted
    alpha, graph = alpha or bundle.sets.alphas[0], Graph()
    inputs = _Inputs(graph, bundle.contract, takes_probabilities)
    outputs = []
    for name, value in _outputs(bundle, alpha, inputs).items():
        graph.nodes.append(helper.make_node("Identity", [value.name], [name], f"calibrant/{name}"))
        outputs.append(helper.make_tensor_value_info(name, value.onnx_type, value.shape))
    graph.prune([output.name for output in outputs])

    used = {node.domain for node in graph.nodes}
    given = [helper.make_value_info(value.name, value.type) for value in inputs.declared]
    constants = list(graph.constants.values())
    takes = (
        "each label's log-odds"
        if bundle.schema.is_multilabel
        else _MAKING_LOGITS[bundle.schema.scores]
    )
    takes = "the model's probabilities" if takes_probabilities else takes
    model = helper.make_model(
        helper.make_graph(graph.nodes, "calibrant", given, outputs, constants),
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items() if opset[0] in used],
        ir_version=IR_VERSION,
        producer_name="calibrant",
        producer_version=__version__,
        doc_string=f"`{inputs.declared[0].name}` takes {takes}, with a column for each class."
        + _single_score_note(bundle),
    )
    about = {"classes": bundle.classes, "alpha": alpha, "promises": list(describe_promises(bundle))}
    about |= {"model_version": bundle.model_version} if bundle.model_version else {}
    about |= {key: names for key, names in inputs.about.items() if names}
    helper.set_model_props(model, {f"calibrant.{key}": json.dumps(v) for key, v in about.items()})
    checker.check_model(model, full_check=True)
    return model


def _refuse_what_cannot_be_exported(bundle: Bundle, takes_probabilities: bool) -> None:
    for plugin in plugins_in(bundle.calibrator):
        raise UnsuitableError(
            f"The calibrator {plugin.name!r} is not built in, so it cannot be exported to "
            "ONNX. Fit without it, or serve the bundle with `calibrant serve`."
        )
    for name, rule in bundle.other_rules.items():
        if rule not in (bundle.actions, bundle.cascade) and not bundle.schema.is_multilabel:
            raise UnsuitableError(f"The rule {name!r} cannot be exported to ONNX. Fit without it.")
    if takes_probabilities and bundle.schema.scores not in ("probabilities", "confidence"):
        raise ConfigError("This bundle was not fitted on probabilities. Drop --probabilities.")
    if members := bundle.schema.reading.members:
        last = ", and their disagreement as its last feature" * bundle.needs_features
        warn(f"The ONNX model takes the average of the {members} members{last}.")
    if bundle.is_guarded:
        warn(
            "The guard cannot be exported, since ONNX remembers no rows. The exported model goes "
            "on accepting under drift, so run the monitor on its log."
        )
    if bundle.review_capacity:
        warn(
            "The exported model has the threshold for a review, but cannot count reviews. To hold "
            "the capacity under drift, take the rows of the highest `priority` first."
        )
    if bundle.audit_share:
        warn(
            "`audit` cannot be exported, since ONNX cannot hash an id. To find the rows that are "
            "to be labelled, run `calibrant predict` on their log."
        )


def _single_score_note(bundle: Bundle) -> str:
    """How to spread a single score over the two columns."""
    reading = bundle.schema.reading
    if not reading.single or bundle.schema.scores == "confidence":
        return ""
    pair = ["0", "m"] if bundle.schema.scores == "logits" else ["1 - p", "p"]
    ordered = pair[::-1] if reading.positive == bundle.classes[0] else pair
    return f" A single score {pair[1]} stands for [{', '.join(ordered)}]."


class _Inputs:
    """The model's inputs, read as the contract reads them.

    A graph cannot raise, so a row that the contract would refuse is zeroed and is not `valid`.
    """

    def __init__(self, graph: Graph, contract: Contract, takes_probabilities: bool) -> None:
        self._graph, self._contract = graph, contract
        self.declared: list[Value] = []
        self.about: dict[str, Any] = {}
        self.known_categories: Value | None = None

        name = "raw_probabilities" if takes_probabilities else "logits"
        scores = xp.float64(self._declare(name, np.float32, len(contract.schema.classes)))
        if contract.schema.scores == "log_probabilities" and not contract.masks:
            scores = _uncensored(scores)
        if contract.schema.is_multilabel:
            logits, self.valid = _label_logits(scores, takes_probabilities)
        elif takes_probabilities:
            logits, self.valid = _from_probabilities(scores)
        else:
            logits, self.valid = _checked(scores)
        self.logits = xp.where(self.valid[:, None], logits, 0)

        self.segments = {
            name: self._declare(f"segment:{name}" if place else "segment", object, None)
            for place, name in enumerate(contract.segment_names)
        }
        self.about["segments"] = {value.name: name for name, value in self.segments.items()}

        given = {name: self._declare(name, np.float32, None) for name in contract.cost_columns}
        self.amounts = {name: xp.float64(values) for name, values in given.items()}
        for values in self.amounts.values():
            self.valid &= abs(values) < np.inf

        self.features: Any = None
        if contract.needs_features:
            features = self._features()
            is_unusable = ~(abs(features) < np.inf)
            if contract.schema.feature_kind == "columns":
                is_unusable &= ~xp.isnan(features)
            self.valid &= ~xp.any(is_unusable)
            self.features = xp.where(self.valid[:, None], features, 0)

    def places(self) -> dict[str, Any]:
        """`SegmentCorrection.places`. An unknown value is -1, the table's last row of zeros."""
        if (correction := self._contract.correction) is None:
            return {}
        return {
            name: _text_places(values.tolist(), self.segments[name], correction.spellings_[name])
            for name, values in correction.values_.items()
        }

    def _declare(self, name: str, dtype: type, columns: int | None) -> Value:
        self.declared.append(self._graph.input(name, dtype, columns))
        return self.declared[-1]

    def _features(self) -> Value:
        """The features in the fit's order, from the inputs `features` and `categories`."""
        schema, width = self._contract.schema, self._contract.feature_count or 0
        texts, names = schema.categorical, schema.feature_names
        numbers, parts = [at for at in range(width) if at not in texts], []
        if numbers:
            parts.append(self._declare("features", np.float32, len(numbers)))
        if texts:
            given = self._declare("categories", object, len(texts))
            parts.append(
                xp.column_stack([self._coded(given[:, i], at) for i, at in enumerate(texts)])
            )
            self.known_categories = ~xp.any(parts[-1] == _UNSEEN)
        for key, places in (("features", numbers), ("categories", texts)):
            self.about[key] = [names[at] for at in places if names]
        return xp.float64(xp.column_stack(parts)[:, np.argsort(numbers + texts)])

    def _coded(self, texts: Value, column: int) -> Value:
        schema, profile = self._contract.schema, self._contract.profile
        name = schema.feature_names[column]
        seen = [*schema.categories[name], *sorted(MISSING), "NaN"]
        cases = (str, str.lower, str.upper, str.title)
        known = _spellings(spelt(text) for text in seen for spelt in cases)
        codes = codes_of(np.array(known))
        if profile and not np.isin(profile.categories.get(column, []), codes).all():
            warn(
                f"The bundle has no name for some categories of {name!r}, which were rare or came "
                "after its first fit. The ONNX model treats those as unseen."
            )
        table = {"keys_strings": known, "values_floats": codes.tolist(), "default_float": _UNSEEN}
        return texts.op("LabelEncoder", domain="ai.onnx.ml", **table)


def _uncensored(logs: Value) -> Value:
    """Log-probabilities with an estimate for each class outside the top k, as the reader gives."""
    is_shown = logs > NOT_SHOWN
    shares = xp.exp(xp.where(is_shown, logs, -np.inf))
    left = xp.maximum(1 - xp.sum(shares), LEAST_MASS) / xp.maximum(xp.sum(~is_shown), 1.0)
    bound = xp.minimum(xp.row_min(xp.where(is_shown, shares, 1)), left)
    estimate = xp.log(SHARE_OF_THE_BOUND * xp.maximum(bound, np.finfo(np.float64).tiny))
    return xp.where(is_shown, logs, estimate.astype(np.float32)[:, None])


def _from_probabilities(scores: Value) -> tuple[Value, Value]:
    """`logits_from_probabilities`, and which rows it would accept."""
    valid = ~xp.any(~(scores >= 0)) & (abs(xp.sum(scores) - 1) <= SUM_TOLERANCE)
    floor = xp.minimum(xp.row_min(xp.where(scores > 0, scores, ZERO_PROBABILITY)), ZERO_PROBABILITY)
    return xp.float64(xp.log(xp.maximum(scores, floor[:, None])).astype(np.float32)), valid


def _label_logits(scores: Value, are_probabilities: bool) -> tuple[Value, Value]:
    """`label_logits`, and which rows it would accept."""
    if not are_probabilities:
        bounded = xp.where(abs(scores) == np.inf, xp.clip(scores, -SURE, SURE), scores)
        return bounded, ~xp.any(xp.isnan(scores))
    shares = xp.maximum(scores, ZERO_PROBABILITY)
    logits = xp.log(shares / xp.maximum(1 - shares, ZERO_PROBABILITY))
    is_inside = (scores >= -ROUNDING) & (scores <= 1 + ROUNDING)
    return xp.float64(logits.astype(np.float32)), ~xp.any(~is_inside)


def _checked(scores: Value) -> tuple[Value, Value]:
    """`as_logits`, and which rows it would accept."""
    logits = xp.where(scores < -2 * LARGEST_LOGIT, -np.inf, scores)
    return logits, ~xp.any(~(scores <= LARGEST_LOGIT)) & (xp.row_max(logits) > -np.inf)


def _text_places(values: Iterable[str], texts: Value, seen: Iterable[str] = ()) -> Value:
    """Each text's position among some values, or -1. `seen` are other ways to spell them."""
    exact = {text: place for place, text in enumerate(values)}
    by_key: Mapping[str, int] = {group_key(text): place for text, place in exact.items()}
    places = {text: by_key[group_key(text)] for text in _spellings([*exact, *seen])} | exact
    table = {"keys_strings": list(places), "values_int64s": list(places.values())}
    return texts.op("LabelEncoder", domain="ai.onnx.ml", default_int64=-1, **table)


def _spellings(texts: Iterable[str]) -> list[str]:
    """With a space on either side, and the usual ways to write numbers, flags and days."""
    found = []
    for text in texts:
        key = group_key(text)
        others = [f"{key}.0"] * (whole_number(key) is not None) + [key.removesuffix(" 00:00:00")]
        flags = {"1": ["True", "true"], "0": ["False", "false"], "": ["None", "nan"]}.get(key, [])
        found += [text, key, *flags, *(other for other in others if group_key(other) == key)]
    return list(dict.fromkeys(form.format(text) for text in found for form in ("{}", " {}", "{} ")))


def _outputs(bundle: Bundle, alpha: float, inputs: _Inputs) -> dict[str, Value]:
    """A row that is not `valid` has no probabilities and a full set, and goes to review."""
    if isinstance(bundle, MultilabelBundle):
        return _label_outputs(bundle, alpha, inputs.logits, inputs.valid)
    places, group, valid = inputs.places(), _group(bundle, inputs), inputs.valid
    rows = _calibrate(bundle, inputs.logits, Covariates(inputs.features, places))
    answered, contract, review = valid, bundle.contract, len(bundle.classes)
    if contract.may_be_blank:
        answered &= xp.any(inputs.logits != (0 if contract.masks else inputs.logits[:, :1]))
    accept = decisions.accept(bundle.escalation, rows) & answered
    others, is_kept = dict[str, Value](), accept
    if cascade := bundle.cascade:
        others["defer"] = ~(is_kept := decisions.keeps(cascade, rows) & answered)
    if actions := bundle.actions:
        action, priority = decisions.act(actions, rows, inputs.amounts)
        action = xp.where(answered if actions.may_review else valid, action, review)
        if priority is not None:
            others["priority"] = xp.where(valid, priority, np.nan).astype(np.float32)
    else:
        action = xp.where(is_kept, rows.predicted, review)
    outputs = {
        "probabilities": xp.where(valid[:, None], rows.probabilities, np.nan).astype(np.float32),
        "label": rows.predicted,
        "confidence": xp.where(valid, rows.confidence, np.nan).astype(np.float32),
        "sets": decisions.prediction_sets(bundle.sets, alpha, rows, group) | ~valid[:, None],
        "accept": accept,
        "unfamiliar": decisions.unfamiliar(bundle.novelty, rows) | ~valid,
        "action": xp.take(np.array(bundle.action_names, object), action),
        "valid": valid,
        **others,
    }
    if found := [*places.values(), *([group] if bundle.segment and group is not None else [])]:
        outputs["known_segment"] = reduce(and_, (place >= 0 for place in found))
    if inputs.known_categories is not None:
        outputs["known_categories"] = inputs.known_categories
    return outputs


def _label_outputs(
    bundle: MultilabelBundle, alpha: float, raw: Any, valid: Value
) -> dict[str, Any]:
    logits, is_valid = bundle.calibrator.transform(raw, None), valid[:, None]
    assigned, reviewed = bundle.thresholds.decide(raw, logits)
    return {
        "probabilities": xp.where(is_valid, xp.sigmoid(logits), np.nan).astype(np.float32),
        "label": is_valid & assigned,
        "sets": ~is_valid | (logits >= bundle.label_sets.threshold(alpha)),
        "review": ~is_valid | reviewed,
        "valid": valid,
    }


def _group(bundle: Bundle, inputs: _Inputs) -> Value | None:
    """Each row's position among the groups that set thresholds, or -1, if sets are per group."""
    names = list(bundle.sets.group_rows_)
    if bundle.segment:
        return _text_places(names, inputs.segments[bundle.segment])
    if bundle.sets.by != "group" or not bundle.clustering:
        return None
    clusters = map(str, range(len(bundle.clustering.centres_)))
    places = np.array([names.index(name) if name in names else -1 for name in clusters])
    distances: Any = bundle.clustering.transform(inputs.features)
    return xp.take(places, xp.argmax(-distances))


def _calibrate(bundle: Bundle, raw: Any, covariates: Covariates) -> decisions.CalibratedValues:
    """`Bundle.calibrate`."""
    if bundle.common_scores is not None:
        raw = snapped(raw, bundle.common_scores)
    logits = raw
    for transform in bundle.transforms:
        logits = transform(logits, covariates)
    probabilities = xp.softmax(logits)
    predicted, own = xp.argmax(probabilities), xp.argmax(raw)
    if bundle.schema.scores == "confidence":
        predicted = own = xp.full(raw, 1)
    confidence = xp.at_labels(probabilities, predicted)
    return decisions.CalibratedValues(raw, logits, probabilities, predicted, own, confidence)
