"""From requests to answers, with their rows put in the log."""

import asyncio
import copy
import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import InputError, listed, thread_warnings, unknown_name, warn
from ..core.inputs.answers import WHY_IN_WORDS, are_in_words
from ..core.inputs.arrays import Frame, as_names
from ..core.inputs.labels import LabelMatcher
from ..core.names import NameIndex, class_key
from ..core.numerics import Array
from ..core.rows import NO_LABEL, Rows, concatenate
from ..engine.config.data import DataSettings
from ..model.bundle.contract import Contract
from ..model.bundle.prediction import Prediction
from .champion import Current
from .logger import RowLog

_LONGEST_NAME = 200

_UNLOGGED = "These rows were not logged, since too many wait to be written."


def request_rows(
    contract: Contract, data: DataSettings, version: int | None, given: Mapping[str, Any]
) -> Rows:
    """From the arguments of `Service.predict`. Any error names the one at fault."""
    kinds = ("logits", "probabilities", "logprobs", "votes")
    scores, kind = contract.one_kind(*map(given.get, kinds))
    name = next(name for name in kinds if given.get(name) is not None)
    try:
        logits = contract.logits(scores, kind)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if not (count := len(logits)):
        raise InputError(f"{name}: There are no rows. Give at least one.")
    features = None
    if contract.feature_count or contract.needs_features:
        features = contract.features(given.get("features"), scores, count, kind)
    elif given.get("features") is not None:
        warn("This bundle was fitted without features, so they are not used or logged.")
    groups = given.get("groups")
    if groups is None and data.group:
        warn(
            f"The rows are in groups by {data.group}. Give `groups`, or the monitor may over-count."
        )
    return Rows(
        contract.schema,
        ids=_row_ids(contract.ids(given.get("ids"), scores, count), count),
        logits=np.array(logits),  # the caller may reuse its buffers before these are written
        labels=np.full(count, NO_LABEL),
        features=None if features is None else np.array(features),
        groups=None if groups is None else names_in(groups, "groups", count),
        times=np.full(count, time.time()),
        segments=_segments(contract, data, given.get("segments"), scores, count),
        versions=np.full(count, version or 0, np.int32),
    )


def label_positions(contract: Contract, data: DataSettings, labels: Any, count: int) -> Array:
    """From the classes' names, or else as the project's data spells them if that cannot mislead."""
    classes, fitted = contract.schema.classes, contract.schema.reading.settings
    renames = data.label_map or fitted.get("label_map", {})
    first = fitted.get("first_label") if data.first_label is None else data.first_label
    matcher = _matcher(classes, renames, first)
    if any(matcher(name) not in (None, place) for place, name in enumerate(classes)):
        matcher = _matcher(classes, {}, None)  # as when labels 1 and 2 stand for classes 0 and 1
    names, which = np.unique(names_in(labels, "labels", count), return_inverse=True)
    if contract.schema.reading.predicted and not are_in_words(names):
        raise InputError(f"labels: {WHY_IN_WORDS} Send each as 'right' or 'wrong'.")
    found = np.empty(len(names), np.int64)
    for place, name in enumerate(names.tolist()):
        position = classes.index(name) if name in classes else matcher(name)
        if position is None or position == NO_LABEL:
            row, problem = np.argmax(which == place), unknown_name("label", name, classes)
            raise InputError(f"labels, row {row}: {problem} Send each as its class's name.")
        found[place] = position
    return found[which]


def _matcher(
    classes: tuple[str, ...], renames: Mapping[str, str], first: int | None
) -> Callable[[str], int | None]:
    index, values = NameIndex(renames, class_key), list(renames.values())
    matcher = LabelMatcher(classes, first)
    matcher.takes_positions = False  # a few numbers do not show whether they count from 0 or 1
    return lambda name: matcher.position(name if (at := index.find(name)) is None else values[at])


def names_in(values: Any, name: str, count: int, blank: bool = False) -> Array:
    """A short text for each row."""
    names = as_names(values, name, count)
    for row, text in enumerate(names.tolist()):
        if not (text or blank):
            raise InputError(f"{name}, row {row}: The value is missing. Give one, or drop the row.")
        if len(text) > _LONGEST_NAME:
            raise InputError(f"{name}, row {row}: It is over {_LONGEST_NAME} characters long.")
        if not text.isascii() and text != text.encode(errors="replace").decode():
            raise InputError(f"{name}, row {row}: The text is not valid Unicode.")
    return names


def _row_ids(given: Array | None, count: int) -> Array:
    if given is None:
        random = os.urandom(16 * count).hex()
        return np.array([random[at : at + 32] for at in range(0, len(random), 32)])
    ids = names_in(given, "ids", count)
    if len(set(ids.tolist())) < count:
        distinct, times = np.unique(ids, return_counts=True)
        raise InputError(
            f"ids: {listed(distinct[times > 1], 3)} came twice. Give each row its own."
        )
    return ids


def _segments(
    contract: Contract, data: DataSettings, given: Any, scores: Any, count: int
) -> dict[str, Array]:
    """Those that the monitor reports on, with those that the bundle uses."""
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
    frame = Frame.of(scores if given is None else given)
    columns = {name: column for name in known if frame and (column := frame.find(name))}
    if isinstance(given, Mapping) and (unknown := set(given) - set(columns.values())):
        raise InputError(f"segments: {unknown_name('segment', min(map(str, unknown)), known)}")
    if contract.segment and contract.segment not in columns:
        raise InputError(f"segments: This bundle needs each row's {contract.segment!r}.")
    found = {
        name: names_in(frame.column(column), "segments", count, blank=True)
        for name, column in columns.items()
        if frame
    }
    contract.doubt(None, found)
    return found


@dataclass(frozen=True)
class Answer:
    """What a `Service` answers.

    Args:
        version: The registered version that answered, or None for a bundle in a folder.
        ids: Each row's id, which its label must carry. Rows that had none are given one.
        prediction: The bundle's `Prediction`.
        warnings: Any doubts about the input or the service.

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

    def as_data(self) -> dict[str, Any]:
        """Plain lists, ready for JSON, as `POST /predict` answers."""
        fields = self.prediction.by_name()
        plain = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in fields.items()}
        doubts = {"warnings": self.warnings} if self.warnings else {}
        return {"version": self.version, "ids": self.ids, **plain, **doubts}


class CheckedRequest(NamedTuple):
    """A request that has met the contract of the version which will answer it."""

    serving: Current
    rows: Rows
    alpha: float | None
    doubts: list[str]

    @property
    def kind(self) -> Hashable:
        """Requests that share this can be answered together."""
        return id(self.serving), self.alpha, self.rows.layout


@dataclass(frozen=True)
class Answerer:
    """The two halves of `Service.predict`, apart so that a server can gather requests between."""

    serving: Callable[[], Current]
    data: DataSettings
    log: RowLog

    def check(self, given: Mapping[str, Any]) -> CheckedRequest:
        """Refuse whatever is wrong with one request."""
        serving = self.serving()
        with thread_warnings() as doubts:
            rows = request_rows(serving.contract, self.data, serving.version, given)
        if (alpha := given.get("alpha")) is not None:
            serving.bundle.sets.recipe(alpha)  # which refuses one that was not fitted
        return CheckedRequest(serving, rows, alpha, doubts)

    def answer(self, requests: Sequence[CheckedRequest]) -> list[Answer]:
        """Requests of one `kind` are answered in one pass, which costs little more than one."""
        serving, _, alpha, _ = requests[0]
        rows = concatenate(request.rows for request in requests)
        with thread_warnings() as doubts:
            prediction = serving.predict(rows, alpha)
        if doubts and len(requests) > 1:  # which may be about any of them
            return [self.answer([request])[0] for request in requests]
        doubts += serving.doubts
        if not self.log.add(rows, serving.identity):
            doubts.append(_UNLOGGED)
        parts = _split(prediction, [len(request.rows) for request in requests])
        return [
            Answer(serving.version, request.rows.ids.tolist(), part, [*request.doubts, *doubts])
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
    """For one event loop."""

    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer
        self._waiting = defaultdict[Hashable, list[Waiting]](list)

    def answer(self, request: CheckedRequest) -> asyncio.Future[Answer]:
        """It is ready once the loop has read whatever other requests have come."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._answer_all)
        self._waiting[request.kind].append((request, future := loop.create_future()))
        return future

    def _answer_all(self) -> None:
        while self._waiting:
            if waiting := [one for one in self._waiting.popitem()[1] if not one[1].cancelled()]:
                self._settle(waiting)

    def _settle(self, waiting: list[Waiting]) -> None:
        try:
            answers = self._answerer.answer([request for request, _ in waiting])
        except Exception as error:
            if len(waiting) == 1:
                waiting[0][1].set_exception(error)
            else:  # so that one caller's fault is not another's
                for one in waiting:
                    self._settle([one])
        else:
            for (_, future), answer in zip(waiting, answers, strict=True):
                future.set_result(answer)
