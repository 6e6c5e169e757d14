"""`Service`, which predicts and logs, for `calibrant serve` and for a user's own server."""

import atexit
import os
import threading
import time
from pathlib import Path
from typing import Any, Self

import numpy as np
from prometheus_client import generate_latest

from ..adapters.files.params import in_project, project_params
from ..adapters.files.service_logs import LateLabels, labels_table
from ..adapters.store.opening import is_shared
from ..adapters.system.privacy import STORE_URL
from ..adapters.webhook import Webhook, about_model
from ..core.errors import CalibrantError, ConfigError, InputError, warn
from ..core.inputs.labels import (
    CONFIDENCE_CLASSES,
    require_agreement,
    require_owner,
    valid_readings,
)
from ..core.inputs.model_versions import declared_model
from ..core.inputs.multilabel import merged_texts
from ..engine.config.validation import checked_params
from ..model.bundle.bundle import Bundle, load_bundle
from ..model.bundle.saving import content_hash
from .answering import Answer, Answerer
from .background import BackgroundTask
from .destinations import Destination, LogFolder, SharedStore
from .guards import TRIPPED, Guards
from .logger import RowLog
from .metrics import Metrics
from .request_rows import names_in, posted_labels
from .served import Health, ServedModels, ServedVersion

_ASK_EVERY, _WRITE_EVERY = 2, 1  # seconds


class Service:
    """Answers with each base model's champion, follows them, and logs each row for the monitor.

    It is thread-safe. Rows are written every second, and when it is closed or Python exits.

    Args:
        model: A `models:/` URI or a bundle's folder. The default is `@champion` of the project in
            the working folder, which serves every live base model.
        incoming: The folder to log to. The default is that project's `monitor.incoming`. If
            `CALIBRANT_STORE_URL` is set, it logs to that store and to no folder.
        project: The project's `registry.name`, if neither the working folder nor `model` gives it.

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
        project: str | None = None,
    ) -> None:
        params, uri = project_params(), None if model is None else os.fspath(model)
        name = checked_params(
            {"registry": {"name": project or params.registry.name}}, "project"
        ).registry.name
        self._follower, self._data, self._is_closed = None, params.data, False
        if uri is None or uri.startswith("models:/"):
            from .follower import Follower  # imports MLflow, which a folder does not need

            cache = Path(".calibrant/serving").resolve() if in_project() else None
            self._follower = Follower(uri or f"models:/{name}@champion", params, cache)
            if project not in (None, name := self._follower.name):
                raise ConfigError(f"The model {uri} is not the project {project}'s. Give just one.")
            outage = self._follower.start()
        else:
            bundle = load_bundle(uri)
            served = ServedVersion(bundle, content_hash(Path(uri)), None, bundle.model_version)
            self._fixed = ServedModels([served])
            if is_shared() and not (project or in_project()):
                warn(f"Rows go to the store's project {name!r}. Name yours with --project.")

        self.incoming = Path(incoming or params.monitor.incoming).resolve()
        self.destination: Destination = (
            SharedStore(name)
            if is_shared()
            else LogFolder(self.incoming, Path.cwd() if in_project() else None)
        )
        webhook = Webhook.of(params)._replace(model=name)
        self._rows, self._guards = RowLog(self.destination), Guards(webhook)
        self._labels_logged, self._counting = 0, threading.Lock()
        self._checked_store: str | None = None
        metrics = Metrics(name, self.destination, self._serving, self.health, self._guard_state)
        self.answerer = Answerer(self._serving, self._data, self._rows, self._guards, metrics)

        unposted = "The guard's trips are not being posted."
        writing = BackgroundTask(
            self._rows.flush, _WRITE_EVERY, "Rows are not being logged.", webhook
        )
        self._tasks = [
            writing,
            BackgroundTask(self._guards.announce, _WRITE_EVERY, unposted, webhook),
        ]
        if self._follower:
            impact = "A new champion would not be served."
            polling = BackgroundTask(self._follower.refresh, _ASK_EVERY, impact, webhook)
            hanging = BackgroundTask(self._follower.raise_if_hanging, _ASK_EVERY, impact, webhook)
            pairing = BackgroundTask(self._check_store, _ASK_EVERY, "Labels are refused.", webhook)
            self._tasks += [polling, hanging, pairing]
            if outage:
                polling.fail(outage)
            try:
                self._check_store()
            except OSError as error:
                pairing.fail(error)
        try:
            self.destination.check()
        except OSError as error:
            writing.fail(error)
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
        times: Any = None,
        extra: Any = None,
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
            times: When each row's event happened, as dates or seconds since 1970, if not now.
            extra: The columns that the costs name, as in `{"amount": ...}`.
        """
        given = {"logits": logits, "probabilities": probabilities, "logprobs": logprobs}
        given |= {"votes": votes, "ids": ids, "features": features, "times": times}
        given |= {"segments": segments, "groups": groups, "model_version": model_version}
        return self.answerer.answer(
            [self.answerer.check(given | {"alpha": alpha, "extra": extra})]
        )[0]

    def label(self, ids: Any, labels: Any, model_version: str | None = None) -> int:
        """Log true labels, and return their number once they are stored durably.

        A label serves every base model that scores its id. If an id is labelled more than once,
        the last label counts. If they cannot be stored, this raises `OSError`: send them again.

        Args:
            ids: The rows' ids, as in their answers.
            labels: The name of each row's class, or None to withdraw its label. For a
                multi-label model, the list of those that apply, or a mapping from some to a flag.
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
            lambda classes: posted_labels(schemas[classes], self._data, labels, count),
        )
        named = [(classes, np.array([*texts, ""])[at]) for classes, (at, texts) in readings]
        classes, (positions, texts) = readings[0]
        if all(schemas[classes].is_multilabel for classes, _ in named):
            positions, texts = merged_texts(named, "labels")
        else:
            require_agreement([names for _, names in named], "labels")
        require_owner(classes, len(served), "labels")
        is_of_one = classes == CONFIDENCE_CLASSES and served[0].version is not None
        about = served[0].model_version if is_of_one else None
        table = labels_table(
            LateLabels(names, positions, texts, np.full(count, time.time())), about
        )
        self._check_store()
        self.destination.append(None, (classes, about), table)
        with self._counting:
            self._labels_logged += count
        return count

    def health(self) -> Health:
        """The versions being served, the default's input, any `problems`, and counts of rows."""
        serving = (models := self._serving()).default
        problems = [*serving.warnings, *(task.problem for task in self._tasks if task.problem)]
        guards = {one.model_version: self._guard_state(one) for one in models.versions}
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
            labels_logged=self._labels_logged,
        )

    def metrics(self) -> str:
        """Counts of decisions and the monitor's findings, as `GET /metrics` gives them."""
        return generate_latest(self.answerer.metrics.registry).decode()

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

    def _check_store(self) -> None:
        """Raise if the registry's flow reads another store, and so would never see these logs."""
        if not (follower := self._follower) or follower.store in (None, self._checked_store):
            return
        if isinstance(self.destination, SharedStore):
            self._checked_store = self.destination.read(lambda store: store.identity().identity)
        elif not follower.has_shared_store:
            return
        if self._checked_store != follower.store:
            follower.invalidate()
            raise OSError(
                f"This service logs to {self.destination}, but the flow of {follower.name} reads "
                f"another store. Set {STORE_URL} as it is for the flow, or run `calibrant migrate`."
            )

    def _guard_state(self, served: ServedVersion) -> str:
        return self._guards.state(served.model_version, served.bundle)

    def _serving(self) -> ServedModels:
        if self._is_closed:
            raise CalibrantError("This service is closed. Create a new one.")
        for task in self._tasks:
            task.ensure_started()
        return (self._follower and self._follower.current) or self._fixed
