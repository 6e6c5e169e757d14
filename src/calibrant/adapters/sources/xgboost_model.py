"""An XGBoost classifier in its native JSON or UBJSON file."""

import json
from typing import Any

import numpy as np
import xgboost

from ...core.errors import ConfigError, InputError, RowError, warn
from ...core.numerics import Array
from ...engine.config.model import ComputeSettings, ModelSettings
from .model import as_logits
from .trees import TreeModel

_OBJECTIVES = (
    "binary:logistic",
    "binary:logitraw",
    "reg:logistic",
    "multi:softprob",
    "multi:softmax",
)
_SENTINELS = (0, -1, -99, -999, -9999, -99999, 999, 9999, 99999)  # usual for missing values
_MANY_CHANGES = 0.01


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
        self._is_linear = learner["gradient_booster"]["name"] == "gblinear"
        if self._is_linear and settings.features == "leaves":
            raise ConfigError(
                f"{settings.weights} is linear, with no leaves. Change model.features."
            )
        self._missing = settings.missing if isinstance(settings.missing, float) else np.nan
        self._must_check_missing = settings.missing is None and not self._is_linear
        best = None if self._is_linear else self._booster.attr("best_iteration")
        self._rounds = (0, 0 if best is None else int(best) + 1)
        self.traits = self._describe(self._booster.feature_names or [], self._categories())

    def _margins(self, inputs: Array) -> Array:
        if (too_large := (np.abs(inputs) > np.finfo(np.float32).max).any(axis=1)).any():
            raise RowError(int(too_large.argmax()), "XGBoost takes no infinite values.")
        margins = self._predict(inputs, output_margin=True)
        if self._must_check_missing:
            self._must_check_missing = False
            self._warn_of_sentinels(inputs, as_logits(margins).argmax(axis=1))
        return margins

    def _warn_of_sentinels(self, inputs: Array, predicted: Array) -> None:
        """Warn if a sentinel such as -999 seems to have meant missing, which the file omits."""
        unexplained = self._trained_with_missing() & ~np.isnan(inputs).any(axis=0)
        for value in _SENTINELS:
            if (suspects := (inputs == value) & unexplained).any():
                others = self._predict(np.where(suspects, np.nan, inputs), output_margin=True)
                changed = np.mean(as_logits(others).argmax(axis=1) != predicted)
                if changed >= _MANY_CHANGES:
                    sparse = ", as in a sparse matrix" * (value == 0)
                    warn(
                        f"{self._settings.weights} was trained with missing values in columns "
                        f"where the table has none. If {value} stood for them{sparse}, "
                        f"{changed:.0%} of predictions are wrong: set model.missing to {value}. "
                        "If not, set it to blank."
                    )

    def _trained_with_missing(self) -> Array:
        """Which columns had missing values. In the others, all default directions agree."""
        booster = json.loads(self._booster.save_raw("json"))["learner"]["gradient_booster"]
        ways = np.zeros((2, self._booster.num_features()), bool)
        for tree in booster.get("gbtree", booster)["model"]["trees"]:
            splits = (np.array(tree["left_children"]) >= 0) & (np.array(tree["split_type"]) == 0)
            left, column = (np.array(tree[key], int) for key in ("default_left", "split_indices"))
            ways[left[splits], column[splits]] = True
        return ways[1] & ways[0].any()

    def _contributions(self, inputs: Array) -> Array:
        return self._predict(inputs, pred_contribs=True)

    def _leaves(self, inputs: Array) -> Array:
        return self._predict(inputs, pred_leaf=True)

    def _predict(self, inputs: Array, **options: bool) -> Array:
        booster = self._booster
        inputs = np.where(inputs == self._missing, np.nan, inputs)  # a blank is missing as well
        try:
            matrix = xgboost.DMatrix(
                inputs,
                feature_names=booster.feature_names,
                feature_types=booster.feature_types,
                enable_categorical=True,
            )
            return booster.predict(matrix, iteration_range=self._rounds, **options)
        except xgboost.core.XGBoostError as error:
            raise self._failure(error) from error

    def _categories(self) -> list[list[Any] | None]:
        """XGBoost stores each column's categories from version 3.1 on."""
        none: list[list[Any] | None] = [None] * self._booster.num_features()
        if self._is_linear or not hasattr(self._booster, "get_categories"):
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
