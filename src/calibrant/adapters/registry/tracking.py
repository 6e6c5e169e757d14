"""Logging MLflow runs. Users' text goes in values, never in keys, whose characters are limited."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlflow.entities import Metric, Param
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from ...engine.loop.records import RunRecord
from ...model.calibrators.selection import Selection
from .connection import Mlflow

_MAX_VALUE_LENGTH, _MAX_NAME_LENGTH = 5000, 200
_SCORE_NAMES = {"excess": "excess_loss", "error": "excess_loss_standard_error"}
_ABOUT_A_METHOD = (
    "One calibration method, scored by cross-validation on the fit rows. Lower is better. `cv.ece` "
    "is the expected calibration error, and `cv.nll` the log loss. Methods are chosen by "
    "`cv.loss`, which joins that with the Brier score. `cv.excess_loss` is how much more of it "
    "this method has than the chosen blend, and `weight` is its share of that blend."
)


@dataclass(frozen=True)
class Run:
    """An active MLflow run."""

    mlflow: Mlflow
    id: str
    name: str
    experiment: str
    artifacts: str

    def log(self, params: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
        """Log mappings of up to two levels, under keys such as `calibrated.ece`."""
        now = int(time.time() * 1000)
        self.mlflow.client.log_batch(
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
        self.mlflow.client.update_run(self.id, name=name[:_MAX_NAME_LENGTH])

    def attach(self, folder: Path) -> None:
        """Upload everything in a folder."""
        self.mlflow.client.log_artifacts(self.id, str(folder))


@contextmanager
def start_run(mlflow: Mlflow, experiment: str, name: str, tags: Mapping[str, str]) -> Iterator[Run]:
    """Start a run, whose `name` summarises its result, and end it as finished or failed."""
    info = mlflow.client.create_run(
        mlflow.experiment(experiment), tags=dict(tags), run_name=name[:_MAX_NAME_LENGTH]
    ).info
    status = "FAILED"
    try:
        yield Run(mlflow, info.run_id, name, experiment, info.artifact_uri)
        status = "FINISHED"
    finally:
        mlflow.client.set_terminated(info.run_id, status)


def log_methods(parent: Run, selection: Selection, options: Mapping[str, Any]) -> None:
    """Log a nested run for each method, with its cross-validated scores or why it was skipped."""
    for method in [*selection["scores"], *selection["skipped"]]:
        tags = {"mlflow.parentRunId": parent.id, "mlflow.note.content": _ABOUT_A_METHOD}
        scores = dict(selection["scores"].get(method, {}))
        if method in selection["skipped"]:
            tags["skipped"] = selection["skipped"][method]
        with start_run(parent.mlflow, parent.experiment, method, tags) as run:
            run.log(
                {"method": method, "options": json.dumps(options.get(method) or {})},
                {
                    "cv": {_SCORE_NAMES.get(key, key): value for key, value in scores.items()},
                    "weight": selection["weights"].get(method, 0),
                },
            )


def log_check(mlflow: Mlflow, model: str, name: str, check: RunRecord, page: str) -> None:
    """Log one of the monitor's checks, with its page, in the model's monitoring experiment."""
    tags = {
        "kind": "check",
        "status": check["status"],
        "action": check["action"],
        "checked": str(check["checked"]),
        "champion": str(check["champion"]),
        "mlflow.note.content": "\n\n".join(check["summary"])[:_MAX_VALUE_LENGTH],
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
    with start_run(mlflow, _monitoring(model), name, tags) as run:
        run.log({}, {**counts, **signals})
        mlflow.client.log_text(run.id, page, "monitor.html")


def check_runs(mlflow: Mlflow, model: str) -> Iterator[Any]:
    """The runs that `log_check` made, the newest first."""
    if experiment := mlflow.client.get_experiment_by_name(_monitoring(model)):
        search = partial(mlflow.client.search_runs, [experiment.experiment_id], max_results=200)
        yield from pages(partial(search, filter_string="tags.kind = 'check'"))


def delete_run(mlflow: Mlflow, run: Any) -> None:
    """Delete a run's files, and then it and its nested runs, whose records MLflow keeps."""
    client, info = mlflow.client, run.info
    get_artifact_repository(info.artifact_uri, client.tracking_uri).delete_artifacts()
    nested = client.search_runs([info.experiment_id], f"tags.mlflow.parentRunId = '{info.run_id}'")
    for one in (*nested, run):
        if one.info.lifecycle_stage == "active":
            client.delete_run(one.info.run_id)


def pages(search: Callable[..., Any]) -> Iterator[Any]:
    """Every result of one of MLflow's searches."""
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


def _monitoring(model: str) -> str:
    return f"{model} monitor"


def ui_pages(mlflow: Mlflow, model: str) -> dict[str, str]:
    """Links to a project in MLflow's UI, whose front page is an empty view for language models."""
    runs = "/#/experiments/{}/runs?workflowType=machine_learning".format
    return {
        "Runs": runs(mlflow.experiment(model)),
        "Checks": runs(mlflow.experiment(_monitoring(model))),
        "Versions": f"/#/models/{quote(model)}?workflowType=machine_learning",
    }


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inner = value if isinstance(value, Mapping) else {None: value}
        flat |= {key if name is None else f"{key}.{name}": item for name, item in inner.items()}
    return flat


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:_MAX_VALUE_LENGTH]
