"""Answering checked requests, singly or in batches, and logging their rows."""

import asyncio
import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import thread_warnings
from ..core.rows import Rows, concatenate
from ..engine.config.data import DataSettings
from ..model.bundle.guard import UNGUARDED, decide_guarded
from ..model.bundle.prediction import Prediction
from ..model.promises.capacity import ReviewBudget
from .guards import Guards
from .logger import LogKind, RowLog
from .metrics import Metrics
from .request_rows import SCORE_FIELDS, request_rows
from .served import ServedModels, ServedVersion

_UNLOGGED = "These rows were not logged, since too many are waiting to be written."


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


class CheckedRequest(NamedTuple):
    """A request that has met the contract of the version which will answer it."""

    serving: ServedVersion
    rows: Rows
    alpha: float | None
    warnings: list[str]
    kind: LogKind
    """Requests that share this can be answered and logged together."""


@dataclass(frozen=True)
class Answerer:
    """The two halves of `Service.predict`, separate so that a server can batch requests."""

    serving: Callable[[], ServedModels]
    data: DataSettings
    log: RowLog
    guards: Guards
    metrics: Metrics
    budgets: dict[str | None, ReviewBudget] = field(
        default_factory=lambda: defaultdict(ReviewBudget)
    )
    """Each base model's, which outlasts a change of its version."""

    def check(self, given: Mapping[str, Any]) -> CheckedRequest:
        """Validate one request."""
        models = self.serving()
        scores = next((given[name] for name in SCORE_FIELDS if given.get(name) is not None), None)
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
        layout = rows.layout, serving.model_version, name, alpha, given.get("times") is None
        kind = LogKind(serving.version or 0, serving.bundle_hash, layout)
        return CheckedRequest(serving, rows, alpha, warnings, kind)

    def rehearse(self, given: Mapping[str, Any]) -> Answer:
        """The answer to a made-up request, which no log, metric, guard or budget sees."""
        serving, rows, alpha, *_ = self.check(given)
        with thread_warnings():
            prediction = serving.bundle.decide(serving.calibrate(rows), alpha, rows.ids)
        return Answer(serving.version, rows.ids.tolist(), prediction, [], serving.model_version)

    def answer(self, requests: Sequence[CheckedRequest]) -> list[Answer]:
        """Requests of one `kind` are answered in one pass, which costs little more than one."""
        serving, _, alpha, _, kind = requests[0]
        rows, bundle = concatenate(request.rows for request in requests), serving.bundle
        with thread_warnings() as warnings:
            calibrated = serving.calibrate(rows)
            prediction = bundle.decide(calibrated, alpha, rows.ids)
        if warnings and len(requests) > 1:  # which may be about any of them
            return [self.answer([request])[0] for request in requests]
        guarded = self.guards.update(serving.model_version, bundle, rows, calibrated)
        if guarded is not None and not bundle.is_guarded:
            warnings.append(f"{UNGUARDED} To switch it on, fit with decisions.guard.")
        if guarded is not None or bundle.review_capacity:
            marks = prediction.guarded if guarded is None else guarded
            how = bundle.is_guarded, alpha, rows.ids, self.budgets[serving.model_version]
            with thread_warnings() as again:
                prediction = decide_guarded(bundle, calibrated, marks, *how)
            warnings += [text for text in again if text not in warnings]
        warnings += serving.warnings
        self.metrics.count_decisions(serving.model_version, prediction)
        decided = {name: value for name, value in vars(prediction).items() if name != "classes"}
        decided |= {} if alpha is None else {"alpha": np.full(len(rows), alpha)}
        if not self.log.add(kind, rows, decided):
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
