"""The MLflow model around a bundle. MLflow copies this file and runs it, so nothing is pickled."""

import importlib
import runpy
from typing import Any

import numpy as np
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class ServedBundle(PythonModel):  # type: ignore[misc]
    """Takes logits, or a mapping or table of `logits`, `features` and `segment`."""

    _skip_type_hint_validation = True  # `predict` has no hints, which would be a strict schema

    def load_context(self, context: Any) -> None:
        for name, path in context.artifacts.items():
            if name.startswith("plugin"):
                runpy.run_path(path, run_name=f"calibrant_{name}")
        runtime = importlib.import_module(context.model_config["package"])
        self.bundle = runtime.load(context.artifacts["bundle"])

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
        alpha = (params or {}).get("alpha")
        try:
            prediction = self.bundle.predict(**self._arguments(model_input), alpha=alpha)
        except ValueError as error:  # over HTTP, MLflow shows the message of its own errors only
            raise MlflowException.invalid_parameter_value(str(error)) from error
        return {
            "classes": list(prediction.classes),
            "probabilities": prediction.probabilities,
            "label": prediction.label_names,
            "confidence": prediction.confidence,
            "sets": prediction.set_names,
            "accept": prediction.accept,
            "unfamiliar": prediction.unfamiliar,
        }

    def _arguments(self, given: Any) -> dict[str, Any]:
        if isinstance(given, list) and given and isinstance(given[0], dict):
            given = {key: [row[key] for row in given] for key in given[0]}
        if not hasattr(given, "keys"):
            return {"logits": given}
        arguments = {key: given[key] for key in ("logits", "features", "segment") if key in given}
        names = [f"feature_{name}" for name in self.bundle.schema.feature_names]
        if "features" not in given and names and all(name in given for name in names):
            arguments["features"] = np.column_stack([given[name] for name in names])
        if "logits" not in given:
            columns = [f"logit_{name}" for name in self.bundle.classes]
            if list(given.keys()) == list(range(len(columns))):  # a table made from a bare array
                return {"logits": given}
            if missing := [name for name in columns if name not in given]:
                raise ValueError(f"The input has no `logits`, and no column {missing[0]!r}.")
            arguments["logits"] = np.column_stack([given[name] for name in columns])
        return arguments


set_model(ServedBundle())
