"""From requests to answers, with their rows put in the log."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ..bundle import Prediction
from ..config.data import DataSettings
from ..core.errors import cautions_of_this_thread
from ..core.rows import Rows, concatenate
from .current import Current
from .logger import RowLog
from .request_rows import request_rows

_UNLOGGED = "These rows were not logged, since too many wait to be written."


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


class Checked(NamedTuple):
    """A request that has met the contract of the version which will answer it."""

    serving: Current
    rows: Rows
    alpha: float | None
    doubts: list[str]

    @property
    def kind(self) -> Hashable:
        """Requests that share this can be answered together."""
        return id(self.serving), self.alpha, *self.rows.present(), tuple(self.rows.segments)


@dataclass(frozen=True)
class Answerer:
    """The two halves of `Service.predict`, apart so that a server can gather requests between."""

    serving: Callable[[], Current]
    data: DataSettings
    log: RowLog

    def check(self, given: Mapping[str, Any]) -> Checked:
        """Refuse whatever is wrong with one request."""
        serving = self.serving()
        with cautions_of_this_thread() as doubts:
            rows = request_rows(serving.contract, self.data, serving.version, given)
        if (alpha := given.get("alpha")) is not None:
            serving.bundle.sets.recipe(alpha)  # which refuses one that was not fitted
        return Checked(serving, rows, alpha, doubts)

    def answer(self, requests: Sequence[Checked]) -> list[Answer]:
        """Requests of one `kind` are answered in one pass, which costs little more than one."""
        serving, _, alpha, _ = requests[0]
        rows = concatenate(request.rows for request in requests)
        with cautions_of_this_thread() as doubts:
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
