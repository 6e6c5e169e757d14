"""A LightGBM classifier in its native text file."""

from typing import Any

import lightgbm

from ...core.errors import ConfigError, InputError
from ...core.numerics import Array
from ...engine.config.model import ComputeSettings, ModelSettings
from .trees import TreeModel

_OBJECTIVES = ("binary", "cross_entropy", "multiclass")


class LightGBMModel(TreeModel):
    """All the trees in the file: after early stopping, LightGBM saves those up to the best."""

    def __init__(self, settings: ModelSettings, compute: ComputeSettings) -> None:
        super().__init__(settings)
        try:
            self._booster = lightgbm.Booster(model_file=settings.weights)
        except (lightgbm.basic.LightGBMError, ValueError) as error:
            raise InputError(
                f"{settings.weights} is not a LightGBM model. A pickle is never loaded: save the "
                "model with model.booster_.save_model('model.txt')."
            ) from error
        header = self._booster.dump_model(num_iteration=1)
        objective, *options = header.get("objective", "custom").split()
        self._check_objective(objective, _OBJECTIVES)
        # To be a logit, the raw score needs the sigmoid's slope and, in a forest, averaging.
        self._scale = float(dict(option.split(":") for option in options).get("sigmoid", 1))
        if header["average_output"]:
            self._scale /= self._booster.current_iteration()
        self.traits = self._describe(header["feature_names"], self._categories(header))

    def _margins(self, inputs: Array) -> Array:
        return self._scale * self._predict(inputs, raw_score=True)

    def _contributions(self, inputs: Array) -> Array:
        return self._scale * self._predict(inputs, pred_contrib=True)

    def _leaves(self, inputs: Array) -> Array:
        return self._predict(inputs, pred_leaf=True)

    def _predict(self, inputs: Array, **options: bool) -> Array:
        try:
            return self._booster.predict(inputs, **options)
        except lightgbm.basic.LightGBMError as error:
            raise self._failure(error) from error

    def _categories(self, header: dict[str, Any]) -> list[list[Any] | None]:
        """LightGBM stores the lists of pandas categories in order, but not their columns."""
        lists = header["pandas_categorical"] or []
        positions = sorted(self._booster.params.get("categorical_feature") or []) if lists else []
        if len(positions) != len(lists):
            raise ConfigError(
                f"{self._settings.weights} stores the categories of {len(lists)} columns but "
                f"treats {len(positions)} as categorical, so they cannot be matched. Train with "
                "every categorical column as an unordered pandas category, or none of them."
            )
        by_position = dict(zip(positions, lists, strict=True))
        return [by_position.get(position) for position in range(self._booster.num_feature())]
