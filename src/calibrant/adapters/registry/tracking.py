"""Logging runs. Users' text goes in values, never in keys."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlflow.entities import Metric, Param

from ...engine.loop.records import RunRecord
from ...model.calibrators.selection import Selection
from .connection import Mlflow

_LONGEST_VALUE, _LONGEST_NAME = 5000, 200


@dataclass(frozen=True)
class Run:
    """An MLflow run under way."""

    store: Mlflow
    id: str
    name: str
    experiment: str
    artifacts: str

    def log(self, params: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
        """Log mappings of up to two levels, under keys such as `calibrated.ece`."""
        now = int(time.time() * 1000)
        self.store.client.log_batch(
            self.id,
            params=[Param(key, _as_text(value)) for key, value in _flat(params).items()],
            metrics=[
                Metric(key, float(value), now, 0)
                for key, value in _flat(metrics).items()
                if math.isfinite(value)
            ],
        )

    def rename(self, name: str) -> None:
        """Change the name that MLflow lists it by."""
        self.store.client.update_run(self.id, name=name[:_LONGEST_NAME])

    def attach(self, folder: Path) -> None:
        """Upload everything in a folder."""
        self.store.client.log_artifacts(self.id, str(folder))


@contextmanager
def start_run(store: Mlflow, experiment: str, name: str, tags: Mapping[str, str]) -> Iterator[Run]:
    """Start a run, whose `name` says what it found, and end it as finished or failed."""
    info = store.client.create_run(
        store.experiment(experiment), tags=dict(tags), run_name=name[:_LONGEST_NAME]
    ).info
    status = "FAILED"
    try:
        yield Run(store, info.run_id, name, experiment, info.artifact_uri)
        status = "FINISHED"
    finally:
        store.client.set_terminated(info.run_id, status)


def log_methods(parent: Run, selection: Selection, options: Mapping[str, Any]) -> None:
    """A nested run for each method, with its cross-validated scores or why it was skipped."""
    for method in [*selection["scores"], *selection["skipped"]]:
        tags = {"mlflow.parentRunId": parent.id}
        if method in selection["skipped"]:
            tags["skipped"] = selection["skipped"][method]
        with start_run(parent.store, parent.experiment, method, tags) as run:
            run.log(
                {"method": method, "options": json.dumps(options.get(method) or {})},
                {
                    "cv": selection["scores"].get(method, {}),
                    "weight": selection["weights"].get(method, 0),
                },
            )


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inner = value if isinstance(value, Mapping) else {None: value}
        flat |= {key if name is None else f"{key}.{name}": item for name, item in inner.items()}
    return flat


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:_LONGEST_VALUE]


def log_check(store: Mlflow, model: str, name: str, check: RunRecord, page: str) -> None:
    """Log one of the monitor's checks, with its page, in an experiment of their own."""
    tags = {
        "kind": "check",
        "status": check["status"],
        "action": check["action"],
        "checked": str(check["checked"]),
        "champion": str(check["champion"]),
        "mlflow.note.content": "\n\n".join(check["summary"])[:_LONGEST_VALUE],
    }
    counts = {
        "rows": check["rows"],
        "labelled_rows": check["labelled_rows"],
        "alert": check["alert"],
    }
    signals = {
        one["name"]: {"current": one["current"], "effect": one["effect"], "p_value": one["p_value"]}
        for one in check["signals"]
    }
    with start_run(store, f"{model} monitor", name, tags) as run:
        run.log({}, {**counts, **signals})
        store.client.log_text(run.id, page, "monitor.html")


def ui_pages(store: Mlflow, model: str) -> dict[str, str]:
    """Where MLflow's UI shows a project. Its front page is about language models, and empty."""
    runs = "/#/experiments/{}/runs?workflowType=machine_learning".format
    return {
        "Runs": runs(store.experiment(model)),
        "Checks": runs(store.experiment(f"{model} monitor")),
        "Versions": f"/#/models/{quote(model)}?workflowType=machine_learning",
    }
