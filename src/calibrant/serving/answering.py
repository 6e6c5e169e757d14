"""Reading a request's body as rows, answering it, and logging those rows."""

import asyncio
import copy
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import InputError, thread_warnings, unknown_name, warn
from ..core.inputs.answers import NEEDS_CORRECTNESS, are_right_or_wrong
from ..core.inputs.arrays import Frame
from ..core.inputs.in_memory import ArrayColumn, array_source
from ..core.inputs.labels import LabelMatcher, renamed
from ..core.inputs.model_versions import not_live
from ..core.inputs.reader import RowReader, required_text
from ..core.numerics import Array
from ..core.rows import NO_LABEL, Rows, Schema, concatenate
from ..engine.config.data import DataSettings
from ..model.bundle.bundle import Bundle
from ..model.bundle.contract import Contract
from ..model.bundle.guard import UNGUARDED, decide_guarded
from ..model.bundle.prediction import Prediction
from ..model.promises.evidence import Calibrated
from .guards import Guards
from .logger import RowLog

_SCORE_FIELDS = ("logits", "probabilities", "logprobs", "votes")
_LONGEST_NAME = 200
_UNLOGGED = "These rows were not logged, since too many are waiting to be written."


class _RequestColumn(ArrayColumn):
    """A request's text is logged, so it must be short and valid Unicode."""

    def text(self) -> Array:
        texts = super().text()
        for row, text in enumerate(texts.tolist()):
            if len(text) > _LONGEST_NAME:
                raise InputError(f"{self.where(row)}: It is over {_LONGEST_NAME} characters long.")
            if not text.isascii() and text != text.encode(errors="replace").decode():
                raise InputError(f"{self.where(row)}: The text is not valid Unicode.")
        return texts


def request_rows(
    contract: Contract,
    data: DataSettings,
    version: int | None,
    given: Mapping[str, Any],
    extra: Sequence[str] = (),
    declared: str | None = None,
) -> Rows:
    """The rows of the arguments of `Service.predict`. Any error names the argument at fault."""
    scores, kind = contract.one_kind(*map(given.get, _SCORE_FIELDS))
    try:
        logits = contract.logits(scores, kind)
        if not (count := len(logits)):
            raise InputError("There are no rows. Give at least one.")
    except InputError as error:
        name = next(name for name in _SCORE_FIELDS if given.get(name) is not None)
        raise InputError(f"{name}: {error}") from None
    features = None
    if contract.feature_count or contract.needs_features:
        features = contract.features(given.get("features"), scores, count, kind)
    elif given.get("features") is not None:
        warn("This bundle was fitted without features, so they are not used or logged.")
    columns = {name: given.get(name) for name in ("ids", "groups")}
    if columns["ids"] is None:
        columns["ids"] = contract.ids(None, scores, count)
    if columns["groups"] is None and data.group:
        warn(
            f"The rows are in groups by {data.group}. Give `groups`, or the monitor may over-count."
        )
    segments = _find_segments(contract, data, given.get("segments"), scores)
    known = {"times": np.full(count, time.time()), "versions": np.full(count, version or 0, "i4")}
    if declared:
        known["model_versions"] = np.full(count, declared)
    if columns["ids"] is None:
        known["ids"] = _random_ids(count)
    reader = RowReader(LabelMatcher(contract.schema.classes), extra)
    rows = reader.read(
        array_source(count, columns, segments, [given.get("extra"), scores], _RequestColumn),
        contract.schema,
        np.array(logits),  # a copy: the caller may reuse its buffers before these are written
        None if features is None else np.array(features),
        **known,
    )
    reader.finish()
    contract.warn_if_unlike_fit(None, rows.segments)
    return rows


def _random_ids(count: int) -> Array:
    digits = os.urandom(16 * count).hex()
    return np.array([digits[at : at + 32] for at in range(0, len(digits), 32)])


def _find_segments(
    contract: Contract, data: DataSettings, given: Any, scores: Any
) -> dict[str, Any]:
    """The values of the segments that the bundle uses or the monitor reports on."""
    fitted = contract.schema.reading.settings.get("segments", ())
    known = list(
        dict.fromkeys([*contract.segment_names, *contract.reported, *data.segments, *fitted])
    )
    if given is not None and not known:
        warn("This bundle was fitted without segments, so they are not used or logged.")
    if not known:
        return {}
    if given is not None and Frame.of(given) is None:
        if len(known) > 1 and not contract.segment:
            raise InputError(f"segments: Say which these are, as in {{{known[0]!r}: [...]}}.")
        given = {known[0]: given}
    frame = Frame.of(scores if given is None else given) or Frame({}, [])
    columns = {name: column for name in known if (column := frame.find(name))}
    if isinstance(given, Mapping) and (unknown := set(given) - set(columns.values())):
        raise InputError(f"segments: {unknown_name('segment', min(map(str, unknown)), known)}")
    if contract.segment and contract.segment not in columns:
        raise InputError(f"segments: This bundle needs each row's {contract.segment!r}.")
    return {name: frame.column(column) for name, column in columns.items()}


def names_in(values: Any, name: str, count: int) -> Array:
    """A short text for each row, none of them blank."""
    return required_text(_RequestColumn(values, name, count))


class _PostedLabels(LabelMatcher):
    """Takes no blank, and no position, as a few numbers do not show if they count from 0 or 1."""

    def __init__(self, schema: Schema, renames: Mapping[str, str], first: int | None) -> None:
        classes = schema.classes
        super().__init__(classes, first, False, schema.label_names[len(classes) :])
        self._renames = renames
        if any(self._as_in_data(name) not in (None, at) for at, name in enumerate(classes)):
            # As when the labels 1 and 2 stand for the classes 0 and 1, so that `1` is ambiguous.
            self._renames, self.first_label = {}, None

    def position(self, label: str) -> int | None:
        found = self.classes.index(label) if label in self.classes else self._as_in_data(label)
        return None if found == NO_LABEL else found

    def _as_in_data(self, label: str) -> int | None:
        return super().position(renamed([label], self._renames)[0])

    def explain(self, label: str) -> str:
        return (
            f"{unknown_name('label', label, self.classes)} Send each as its class's name. If it is "
            "a real class that the model lacks, list it in data.other_classes and restart."
        )


def label_positions(schema: Schema, data: DataSettings, labels: Any, count: int) -> Array:
    """Match labels by class name, or as the project's data spells them if that is unambiguous."""
    fitted = schema.reading.settings
    first = fitted.get("first_label") if data.first_label is None else data.first_label
    matcher = _PostedLabels(schema, data.label_map or fitted.get("label_map", {}), first)
    column = _RequestColumn(labels, "labels", count)
    names, which = np.unique(required_text(column), return_inverse=True)
    if schema.reading.predicted and not are_right_or_wrong(names):
        raise InputError(f"labels: {NEEDS_CORRECTNESS} Send each as 'right' or 'wrong'.")
    with column.locating():
        return matcher.match(names.tolist(), which)


@dataclass(frozen=True)
class Answer:
    """What a `Service` answers.

    Args:
        version: The registered version that answered, or None for a bundle in a folder.
        ids: Each row's id, which its label must carry. Rows that had none are given one.
        prediction: The bundle's `Prediction`.
        warnings: Any warnings about the input or the service.
        model_version: The base model whose bundle answered, or None for a folder's with no name.

    Example:
        >>> import calibrant
        >>> from calibrant.serving import Service
        >>> calibrant.fit(*calibrant.example_scores(), methods=["temperature"]).save("bundle")
        >>> with Service("bundle") as service:
        ...     answer = service.predict([[0.0, 9.0, 0.0]], ids=["order-7"])
        >>> answer.ids, answer.prediction.label_names
        (['order-7'], ['1'])
    """

    version: int | None
    ids: list[str]
    prediction: Prediction
    warnings: list[str]
    model_version: str | None = None

    def as_data(self) -> dict[str, Any]:
        """Plain lists, ready for JSON, as `POST /predict` answers."""
        fields = self.prediction.by_name()
        plain = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in fields.items()}
        warnings = {"warnings": self.warnings} if self.warnings else {}
        origin = {"version": self.version, "model_version": self.model_version}
        return {**origin, "ids": self.ids, **plain, **warnings}


@dataclass(frozen=True)
class ServedVersion:
    """A bundle, with its version if it is registered."""

    bundle: Bundle
    version: int | None = None
    identity: str = ""
    """The version's source URI. Its number is not unique, since a rebuilt registry reuses those."""
    model_version: str | None = None
    """The name of its base model."""
    warnings: tuple[str, ...] = ()
    """Warnings to add to every answer."""

    @cached_property
    def contract(self) -> Contract:
        """The input that the bundle requires."""
        return self.bundle.contract

    def calibrate(self, rows: Rows) -> Calibrated:
        """Calibrate rows that have already been validated against the contract."""
        features = rows.features if self.contract.needs_features else None
        return self.bundle.calibrate(rows.logits, features, rows.segments)


@dataclass(frozen=True)
class ServedModels:
    """What answers for each live base model, at one moment."""

    versions: Sequence[ServedVersion]
    """The default's first."""
    retired: Collection[str] = ()

    @property
    def default(self) -> ServedVersion:
        """What answers a request that names no base model."""
        return self.versions[0]

    def named(self, name: str | None) -> ServedVersion:
        """What answers a request with this `model_version`. A bundle with no name only warns."""
        if name is None or self.default.model_version is None:
            self.default.contract.check_model(name)
            return self.default
        for served in self.versions:
            if served.model_version == name:
                return served
        raise not_live(
            name, (str(one.model_version) for one in self.versions), name in self.retired
        )


class CheckedRequest(NamedTuple):
    """A request that has met the contract of the version which will answer it."""

    serving: ServedVersion
    rows: Rows
    alpha: float | None
    warnings: list[str]

    @property
    def kind(self) -> Hashable:
        """Requests that share this can be answered together."""
        return id(self.serving), self.alpha, self.rows.layout


@dataclass(frozen=True)
class Answerer:
    """The two halves of `Service.predict`, separate so that a server can batch requests."""

    serving: Callable[[], ServedModels]
    data: DataSettings
    log: RowLog
    guards: Guards

    def check(self, given: Mapping[str, Any]) -> CheckedRequest:
        """Validate one request."""
        models = self.serving()
        scores = next((given[name] for name in _SCORE_FIELDS if given.get(name) is not None), None)
        with thread_warnings() as warnings:
            name = models.default.contract.declared_model(given.get("model_version"), scores)
            is_from_table = given.get("model_version") is None
            if is_from_table and not (models.versions[1:] or models.default.bundle.model_version):
                models.default.contract.check_model(name)  # which warns that it cannot tell
                name = None
            serving = models.named(name)
            rows = request_rows(serving.contract, self.data, serving.version, given, declared=name)
        if (alpha := given.get("alpha")) is not None:
            serving.bundle.sets.recipe(alpha)  # which refuses one that was not fitted
        return CheckedRequest(serving, rows, alpha, warnings)

    def answer(self, requests: Sequence[CheckedRequest]) -> list[Answer]:
        """Requests of one `kind` are answered in one pass, which costs little more than one."""
        serving, _, alpha, _ = requests[0]
        rows, bundle = concatenate(request.rows for request in requests), serving.bundle
        with thread_warnings() as warnings:
            calibrated = serving.calibrate(rows)
            prediction = bundle.decide(calibrated, alpha, rows.ids)
        if warnings and len(requests) > 1:  # which may be about any of them
            return [self.answer([request])[0] for request in requests]
        guarded = self.guards.update(serving.model_version, bundle, rows, calibrated)
        if guarded is not None:
            with thread_warnings():  # the same again
                is_on = bundle.is_guarded
                prediction = decide_guarded(bundle, calibrated, guarded, is_on, alpha, rows.ids)
            warnings += [f"{UNGUARDED} To switch it on, fit with decisions.guard."] * (not is_on)
        warnings += serving.warnings
        if not self.log.add(rows, serving.identity):
            warnings.append(_UNLOGGED)
        parts = _split(prediction, [len(request.rows) for request in requests])
        return [
            Answer(
                serving.version,
                request.rows.ids.tolist(),
                part,
                [*request.warnings, *warnings],
                serving.model_version,
            )
            for request, part in zip(requests, parts, strict=True)
        ]


def _split(prediction: Prediction, sizes: list[int]) -> Iterator[Prediction]:
    if len(sizes) == 1:
        yield prediction
        return
    for end, size in zip(accumulate(sizes), sizes, strict=True):
        part, rows = copy.copy(prediction), slice(end - size, end)
        vars(part).update({key: v[rows] for key, v in vars(part).items() if key != "classes"})
        yield part


Waiting = tuple[CheckedRequest, asyncio.Future[Answer]]


class Gatherer:
    """Batches the requests that arrive in one iteration of one event loop."""

    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer
        self._waiting = defaultdict[Hashable, list[Waiting]](list)

    def answer(self, request: CheckedRequest) -> asyncio.Future[Answer]:
        """The answer, which is ready once the loop has read any other waiting requests."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._answer_all)
        self._waiting[request.kind].append((request, future := loop.create_future()))
        return future

    def _answer_all(self) -> None:
        while self._waiting:
            if waiting := [one for one in self._waiting.popitem()[1] if not one[1].cancelled()]:
                self._answer_batch(waiting)

    def _answer_batch(self, waiting: list[Waiting]) -> None:
        try:
            answers = self._answerer.answer([request for request, _ in waiting])
        except Exception as error:
            if len(waiting) == 1:
                waiting[0][1].set_exception(error)
            else:  # so that one caller's error does not reach the others
                for one in waiting:
                    self._answer_batch([one])
        else:
            for (_, future), answer in zip(waiting, answers, strict=True):
                future.set_result(answer)
