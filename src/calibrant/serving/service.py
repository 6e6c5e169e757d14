"""`Service`, which predicts and logs, for `calibrant serve` and for a user's own server."""

import atexit
import os
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from ..adapters.files.params import in_project, project_params
from ..adapters.webhook import Webhook, about_model
from ..core.errors import CalibrantError, InputError
from ..core.inputs.labels import (
    CONFIDENCE_CLASSES,
    require_agreement,
    require_owner,
    valid_readings,
)
from ..core.inputs.model_versions import declared_model
from ..model.bundle.bundle import Bundle, load_bundle
from .answering import Answer, Answerer, ServedModels, ServedVersion, label_positions, names_in
from .background import BackgroundTask
from .guards import TRIPPED, Guards
from .logger import LabelLog, RowLog, delete_stale_temporaries

_ASK_EVERY, _WRITE_EVERY = 2, 1  # seconds


class Health(TypedDict):
    """A service's health. While it is `degraded` it still answers, and lists its `problems`."""

    status: str
    version: int | None
    model_version: str | None
    models: dict[str, int | None]
    classes: list[str]
    takes: str
    guard: str
    """The default's: `off`, `on` or `tripped`."""
    problems: list[str]
    rows_logged: int
    rows_waiting: int
    rows_dropped: int
    labels_logged: int


class Service:
    """Answers with each base model's champion, follows them, and logs each row for the monitor.

    It is thread-safe. Rows are written every second, and when it is closed or Python exits.

    Args:
        model: A `models:/` URI or a bundle's folder. The default is `@champion` of the project in
            the working folder, which serves every live base model.
        incoming: The folder to log to. The default is that project's `monitor.incoming`.

    Example:
        >>> import calibrant
        >>> from calibrant.serving import Service
        >>> calibrant.fit(*calibrant.example_scores(), methods=["temperature"]).save("bundle")
        >>> with Service("bundle", incoming="logs") as service:
        ...     answer = service.predict([[0.0, 9.0, 0.0]])
        ...     service.label(answer.ids, ["1"])
        1
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        incoming: str | os.PathLike[str] | None = None,
    ) -> None:
        params, uri = project_params(), None if model is None else os.fspath(model)
        webhook, self._data, self._is_closed = Webhook.of(params), params.data, False
        self.incoming = Path(incoming or params.monitor.incoming).resolve()
        self._rows, self._labels = RowLog(self.incoming), LabelLog(self.incoming)
        self._guards, unposted = Guards(webhook), "The guard's trips are not being posted."
        self._tasks = [
            BackgroundTask(self._rows.flush, _WRITE_EVERY, "Rows are not being logged.", webhook),
            BackgroundTask(self._guards.announce, _WRITE_EVERY, unposted, webhook),
        ]
        self.answerer = Answerer(self._serving, self._data, self._rows, self._guards)
        self._follower = None
        if uri is None or uri.startswith("models:/"):
            from .follower import Follower  # imports MLflow, which a folder does not need

            cache = Path(".calibrant/serving").resolve() if in_project() else None
            self._follower = Follower(uri, params, cache)
            impact = "A new champion would not be served."
            polling = BackgroundTask(self._follower.refresh, _ASK_EVERY, impact, webhook)
            self._tasks += [
                polling,
                BackgroundTask(self._follower.raise_if_hanging, _ASK_EVERY, impact, webhook),
            ]
            if error := self._follower.start():
                polling.fail(error)
        else:
            bundle = load_bundle(uri)
            self._fixed = ServedModels([ServedVersion(bundle, model_version=bundle.model_version)])
        self.incoming.mkdir(parents=True, exist_ok=True)
        delete_stale_temporaries(self.incoming)
        self._serving()
        atexit.register(self.close)

    @property
    def bundle(self) -> Bundle:
        """The bundle that is being served for the default base model."""
        return self._serving().default.bundle

    def predict(
        self,
        logits: Any = None,
        *,
        probabilities: Any = None,
        logprobs: Any = None,
        votes: Any = None,
        ids: Any = None,
        features: Any = None,
        segments: Any = None,
        groups: Any = None,
        alpha: float | None = None,
        model_version: str | None = None,
    ) -> Answer:
        """Answer as `Bundle.predict` does, and log the rows. Rows that are refused are not logged.

        If the bundle was fitted with `guard`, it answers as a `Guard` does.

        Args:
            logits: Raw logits, (n, K), or a table of scores.
            probabilities: Shape (n, K), or (n,) for the positive class of two.
            logprobs: Log-probabilities, in either of those shapes.
            votes: Counts from repeated samples, (n, K).
            ids: One for each prediction, never used again. The default is a random one.
            features: Shape (n, D). Give them if the fit had them, so that a refit has them too.
            segments: Each segment's values by its name, or the values of the only one.
            groups: Each row's group, such as its patient, if the project has `data.group`.
            alpha: One of the fitted miscoverage levels; the default is the first.
            model_version: The base model that made the scores. Without it, the default answers.
        """
        given = {"logits": logits, "probabilities": probabilities, "logprobs": logprobs}
        given |= {"votes": votes, "ids": ids, "features": features}
        given |= {"segments": segments, "groups": groups, "model_version": model_version}
        return self.answerer.answer([self.answerer.check(given | {"alpha": alpha})])[0]

    def label(self, ids: Any, labels: Any, model_version: str | None = None) -> int:
        """Log true labels, and return their number once they are on disk.

        A label serves every base model that scores its id. If an id is labelled more than once,
        the last label counts.

        Args:
            ids: The rows' ids, as in their answers.
            labels: The name of each row's class.
            model_version: Where labels are `right` or `wrong`, the base model that they are about.
        """
        models, name = self._serving(), declared_model(model_version, None)
        is_about_one = name and models.default.bundle.classes == CONFIDENCE_CLASSES
        served = [models.named(name)] if is_about_one else models.versions
        if not (count := np.size(ids)):
            raise InputError("ids: There are none. Give at least one.")
        names = names_in(ids, "ids", count)
        own = [one.bundle.schema.with_other_classes(self._data.other_classes) for one in served]
        schemas = {schema.label_names: schema for schema in reversed(own)}
        readings = valid_readings(
            dict.fromkeys(schema.label_names for schema in own),
            lambda classes: label_positions(schemas[classes], self._data, labels, count),
        )
        require_agreement([np.array(classes)[at] for classes, at in readings], "labels")
        classes, positions = readings[0]
        require_owner(classes, len(served), "labels")
        is_of_one = classes == CONFIDENCE_CLASSES and served[0].version is not None
        self._labels.add(names, positions, classes, served[0].model_version if is_of_one else None)
        return count

    def health(self) -> Health:
        """The versions being served, the default's input, any `problems`, and counts of rows."""
        serving = (models := self._serving()).default
        problems = [*serving.warnings, *(task.problem for task in self._tasks if task.problem)]
        guards = {
            one.model_version: self._guards.state(one.model_version, one.bundle)
            for one in models.versions
        }
        problems += (about_model(name) + TRIPPED for name in guards if guards[name] == "tripped")
        return Health(
            status="degraded" if problems else "ok",
            version=serving.version,
            model_version=serving.model_version,
            models={one.model_version: one.version for one in models.versions if one.model_version},
            classes=list(serving.bundle.classes),
            takes=str(serving.bundle.contract),
            guard=guards[serving.model_version],
            problems=problems,
            rows_logged=self._rows.written,
            rows_waiting=self._rows.waiting,
            rows_dropped=self._rows.dropped,
            labels_logged=self._labels.written,
        )

    def close(self) -> None:
        """Write the remaining rows, and stop polling the registry. Later calls raise an error."""
        self._is_closed = True
        atexit.unregister(self.close)
        for task in self._tasks:
            task.stop()
        try:
            self._rows.close()
        except OSError as error:
            raise CalibrantError(f"{self._rows.waiting:,} rows were not logged: {error}") from None
        self._guards.announce()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serving(self) -> ServedModels:
        if self._is_closed:
            raise CalibrantError("This service is closed. Create a new one.")
        for task in self._tasks:
            task.ensure_started()
        return (self._follower and self._follower.current) or self._fixed
