"""The MLflow model around a bundle. MLflow copies this file and runs it, so nothing is pickled."""

import difflib
import importlib
import runpy
import sys
from typing import Any

import numpy as np
from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

_SCORES = {"logits", "probabilities", "logprobs", "votes"}


class ServedBundle(PythonModel):  # type: ignore[misc]
    """Takes logits, or a table that `Bundle.predict` takes. Any warnings go in the answer."""

    _skip_type_hint_validation = True  # `predict` has no hints, which would be a strict schema

    def load_context(self, context: Any) -> None:
        for name, path in context.artifacts.items():
            if name.startswith("plugin"):
                runpy.run_path(path, run_name=f"calibrant_{name}")
        holder = context.model_config.get("code_from")
        if holder and context.model_config["package"] not in sys.modules:
            sys.path.append(f"{download_artifacts(holder)}/code")
        runtime = importlib.import_module(context.model_config["package"])
        self.bundle = runtime.load(context.artifacts["bundle"])
        self.package, self.predictor = runtime.__name__, self.bundle
        if self.bundle.is_guarded or self.bundle.review_capacity:
            guard = importlib.import_module(f"{self.package}.model.bundle.guard")
            self.predictor = guard.Guard(self.bundle, holds_back=self.bundle.is_guarded)

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
        alpha = (params or {}).get("alpha")
        errors = importlib.import_module(f"{self.package}.core.errors")
        try:
            with errors.thread_warnings() as warnings:
                prediction = self.predictor.predict(_by_column(model_input), alpha=alpha)
        except ValueError as error:  # over HTTP, MLflow shows the message of its own errors only
            raise MlflowException.invalid_parameter_value(str(error)) from error
        for text in warnings:
            errors.warn(text)
        return prediction.by_name() | ({"warnings": warnings} if warnings else {})


def _by_column(given: Any) -> Any:
    """Turn a list of records into a mapping of columns. Any other input is returned as it is."""
    if isinstance(given, dict):
        _refuse_stray_rows(given)
    if not (isinstance(given, list) and given and isinstance(given[0], dict)):
        return given
    for number, row in enumerate(given):
        if not isinstance(row, dict) or row.keys() != given[0].keys():
            raise ValueError(f"Row {number} has other keys than the first row's: {list(given[0])}.")
    return {key: [row[key] for row in given] for key in given[0]}


def _refuse_stray_rows(columns: dict[str, Any]) -> None:
    """MLflow groups `instances` by key, so a row with a misspelt key becomes its own column."""
    shapes = {key: v.shape for key, v in columns.items() if isinstance(v, np.ndarray) and v.ndim}
    if len({shape[0] for shape in shapes.values()}) > 1:
        lengths = {key: shape[0] for key, shape in shapes.items()}
        raise ValueError(f"The keys differ in their rows: {lengths}. Give every row the same keys.")
    for key in shapes.keys() & _SCORES:
        for other in shapes.keys() - {*_SCORES, "features"}:
            is_alike = len(shapes[key]) > 1 or difflib.get_close_matches(other, [key])
            if shapes[other] == shapes[key] and is_alike:
                raise ValueError(f"{other!r} looks like {key!r}, misspelt. Rename it, or drop it.")


set_model(ServedBundle())
