"""A service's metrics, in Prometheus's format. docs/operations.md lists them."""

import math
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..adapters.store.store import Store
from ..core.errors import CalibrantError
from ..model.bundle.prediction import MultilabelPrediction, Prediction
from ..model.promises.base import State
from ..model.promises.costs import REVIEW
from .destinations import Destination
from .served import Health, ServedModels, ServedVersion

_FLAGS = ("unfamiliar", "guarded", "audit")
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_OF_MODEL = ["model_version"]
_WORST_FIRST = (State.BROKEN, State.UNKNOWN, State.KEPT)


class Metrics:
    """Counts as requests come. The rest is read from the service and the store at each scrape."""

    def __init__(
        self,
        project: str,
        destination: Destination,
        serving: Callable[[], ServedModels],
        health: Callable[[], Health],
        guard: Callable[[ServedVersion], str],
    ) -> None:
        self._project, self._destination = project, destination
        self._serving, self._health, self._guard = serving, health, guard
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(self)  # first, since it adds series to the counters below
        own: dict[str, Any] = {"namespace": "calibrant", "registry": self.registry}
        requests = Counter("requests", "HTTP requests.", ["route", "status"], **own)
        seconds = Histogram(
            "request_duration_seconds", "Their latency.", ["route"], buckets=_SECONDS, **own
        )
        decisions = Counter("decisions", "Rows, by decision.", [*_OF_MODEL, "kind"], **own)
        flags = Counter("flagged_rows", "Rows with a flag set.", [*_OF_MODEL, "flag"], **own)
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        self._decisions, self._flags = cache(decisions.labels), cache(flags.labels)
        ProcessCollector(registry=self.registry)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        """One that has been answered."""
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)

    def count_decisions(
        self, model: str | None, prediction: Prediction | MultilabelPrediction
    ) -> None:
        """Those of some rows. One that needs no person counts as accepted."""
        if isinstance(prediction, MultilabelPrediction):
            reviews = int(prediction.review.any(axis=1).sum())
        else:
            reviews = prediction.action.tolist().count(REVIEW)
        for kind, rows in (("accept", len(prediction.label) - reviews), (REVIEW, reviews)):
            if rows:
                self._decisions(model or "", kind).inc(rows)
        for flag in _FLAGS:
            if rows := int(np.count_nonzero(getattr(prediction, flag, False))):
                self._flags(model or "", flag).inc(rows)

    def collect(self) -> Iterator[Metric]:
        """Called by the registry at each scrape."""
        health, versions = self._health(), self._serving().versions
        for name, about in (
            ("rows_logged", "Rows that have been logged."),
            ("rows_dropped", "Rows that were answered but not logged, since too many waited."),
            ("labels_logged", "Labels that have been logged."),
        ):
            yield CounterMetricFamily(f"calibrant_{name}", about, dict(health)[name])  # type: ignore[arg-type]
        yield _gauge("rows_waiting", "Rows that a crash would lose now.", health["rows_waiting"])
        yield _gauge("degraded", "Whether /health lists a problem.", bool(health["problems"]))

        info = _gauge(
            "model_info", "What serves.", labels=[*_OF_MODEL, "project", "version", "bundle"]
        )
        guard = _gauge("guard_tripped", "Whether the guard holds rows back.", labels=_OF_MODEL)
        for one in versions:
            name = one.model_version or ""
            info.add_metric([name, self._project, str(one.version or ""), one.bundle_hash[:12]], 1)
            guard.add_metric([name], self._guard(one) == "tripped")
            for kind in ("accept", REVIEW):  # so that a rate is 0 and not absent
                self._decisions(name, kind)
        yield from (info, guard)
        yield from self._of_checks(list(versions))

    def _of_checks(self, versions: list[ServedVersion]) -> Iterator[Metric]:
        def read(store: Store) -> Any:
            checks = [(store.last_check(one.key), store.checks(1, one.key)) for one in versions]
            return store.run_state().finished, checks

        try:
            found, is_up = self._destination.read(read), True
        except (CalibrantError, OSError):
            found, is_up = None, False
        finished, checks = found or (None, [(None, [])] * len(versions))
        yield _gauge("store_up", "Whether the store answered this scrape.", is_up)
        about = "Since the flow last finished: +Inf if it never has, and NaN if that is unknown."
        yield _gauge("last_run_age_seconds", about, _age(finished, is_up))

        age = _gauge(
            "last_check_age_seconds", "The same, since new rows were checked.", labels=_OF_MODEL
        )
        labels = [*_OF_MODEL, "guarantee", "target", "state"]
        states = _gauge("guarantee_state", "1 for its state at the last check.", labels=labels)
        for one, (at, last) in zip(versions, checks, strict=True):
            age.add_metric([name := one.model_version or ""], _age(at, is_up))
            for (guarantee, target), state in _states(one, last[0] if last else {}).items():
                for shown in State:
                    states.add_metric([name, guarantee, f"{target:g}", shown], shown == state)
        yield from (age, states)


def _gauge(name: str, about: str, value: float | None = None, labels: Any = None) -> Any:
    return GaugeMetricFamily(f"calibrant_{name}", about, value, labels)


def _age(moment: float | None, is_known: bool) -> float:
    return time.time() - moment if moment else math.inf if is_known else math.nan


def _states(served: ServedVersion, check: Any) -> dict[tuple[str, float], State]:
    """A guarantee is broken if it is so in any class or group.

    A check speaks only of the version that it saw, and of the online update that it made.
    """
    promises = served.bundle.promises
    states = {(one.name, one.figure(one.limit)): State.UNKNOWN for one in promises}
    is_of_it = served.version and served.version in (
        check.get("checked"),
        check.get("steered") and check["champion"],
    )
    tests = check.get("promises", []) if is_of_it else []
    for key in states:
        own = [test for test in tests if (test["name"], test["target"]) == key]
        overall = [test for test in own if not test["per"] or test["state"] == State.BROKEN]
        found = [State(test["state"]) for test in overall or own]
        states[key] = min(found, key=_WORST_FIRST.index, default=State.UNKNOWN)
    return states
