"""An XGBoost classifier in its native JSON or UBJSON file."""

import json
from typing import Any

import numpy as np
import xgboost

from ...config.model import ComputeSettings, ModelSettings
from ...core.errors import ConfigError, InputError
from ...core.numerics import Array
from ..model import BadRowError
from .base import TreeModel

_OBJECTIVES = (
    "binary:logistic",
    "binary:logitraw",
    "reg:logistic",
    "multi:softprob",
    "multi:softmax",
)


class XGBoostModel(TreeModel):
    """The trees up to the best iteration, if training stopped early."""

    def __init__(self, settings: ModelSettings, compute: ComputeSettings) -> None:
        super().__init__(settings)
        try:
            self._booster = xgboost.Booster(model_file=settings.weights)
        except (xgboost.core.XGBoostError, UnicodeDecodeError) as error:
            raise InputError(
                f"{settings.weights} is not an XGBoost model. A pickle is never loaded: save the "
                "model with model.save_model('model.ubj')."
            ) from error
        learner = json.loads(self._booster.save_config())["learner"]
        self._check_objective(learner["objective"]["name"], _OBJECTIVES)
        if int(learner["learner_model_param"]["num_target"]) > 1:
            raise ConfigError(
                f"{settings.weights} predicts several labels for each row. "
                "Calibrant needs a classifier that picks one class."
            )
        best = self._booster.attr("best_iteration")
        self._rounds = (0, 0 if best is None else int(best) + 1)
        self.traits = self._describe(self._booster.feature_names or [], self._categories())

    def _margins(self, inputs: Array) -> Array:
        if (too_large := (np.abs(inputs) > np.finfo(np.float32).max).any(axis=1)).any():
            raise BadRowError(int(too_large.argmax()), "XGBoost takes no infinite values.")
        return self._ask(inputs, output_margin=True)

    def _contributions(self, inputs: Array) -> Array:
        return self._ask(inputs, pred_contribs=True)

    def _leaves(self, inputs: Array) -> Array:
        return self._ask(inputs, pred_leaf=True)

    def _ask(self, inputs: Array, **question: bool) -> Array:
        booster = self._booster
        try:
            matrix = xgboost.DMatrix(
                inputs,
                feature_names=booster.feature_names,
                feature_types=booster.feature_types,
                enable_categorical=True,
            )
            return booster.predict(matrix, iteration_range=self._rounds, **question)
        except xgboost.core.XGBoostError as error:
            raise self._failure(error) from error

    def _categories(self) -> list[list[Any] | None]:
        """XGBoost stores each column's categories from version 3.1 on."""
        none: list[list[Any] | None] = [None] * self._booster.num_features()
        if not hasattr(self._booster, "get_categories"):
            return none
        stored = self._booster.get_categories(export_to_arrow=True)
        if stored.empty():
            return none
        try:
            return [None if array is None else array.to_pylist() for _, array in stored.to_arrow()]
        except UnicodeDecodeError as error:
            raise InputError(
                f"The categories in {self._settings.weights} are damaged, as XGBoost cuts short "
                "those with letters outside ASCII. Train on ASCII names or on integer codes."
            ) from error
