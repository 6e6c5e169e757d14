"""What XGBoost and LightGBM models have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...config.model import ModelSettings
from ...core.errors import ConfigError
from ...core.numerics import Array
from ..model import Column, Outputs, Traits, as_logits

_PLACEHOLDER = re.compile(r"Column_\d+")


class TreeModel(ABC):
    """Boosted trees, run on a matrix that holds categories as codes and missing values as NaN."""

    traits: Traits

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings

    def predict(self, inputs: Array) -> Outputs:
        logits, rows = as_logits(self._margins(inputs)), len(inputs)
        if self._settings.features in ("none", "columns"):  # the run adds the columns
            return Outputs(logits)
        if self._settings.features == "leaves":
            features = self._leaves(inputs)
        else:  # each class's contributions end with a constant
            features = self._contributions(inputs).reshape(rows, -1, inputs.shape[1] + 1)[..., :-1]
        return Outputs(logits, features.reshape(rows, -1).astype(np.float32))

    @abstractmethod
    def _margins(self, inputs: Array) -> Array: ...

    @abstractmethod
    def _contributions(self, inputs: Array) -> Array: ...

    @abstractmethod
    def _leaves(self, inputs: Array) -> Array: ...

    def _describe(self, names: Sequence[str], categories: Sequence[Sequence[Any] | None]) -> Traits:
        """Pair each input's name, the user's if given, with its categories."""
        given, weights = self._settings.columns, self._settings.weights
        if given is None and all(map(_PLACEHOLDER.fullmatch, names)):
            raise ConfigError(
                f"{weights} stores no column names. List the table's {len(categories)} columns "
                "under model.columns, in the order that the model was trained on."
            )
        if given is not None and len(given) != len(categories):
            raise ConfigError(
                f"model.columns lists {len(given)} columns, but {weights} takes {len(categories)}."
            )
        stored = [None if values is None else tuple(values) for values in categories]
        return Traits(columns=tuple(map(Column, given or names, stored)))

    def _check_objective(self, objective: str, allowed: Sequence[str]) -> None:
        if objective not in allowed:
            raise ConfigError(
                f"{self._settings.weights} was trained with the objective {objective!r}, whose raw "
                f"output is not a logit. Train with one of {', '.join(allowed)}, or write the "
                "model's probabilities to a predictions file."
            )

    def _failure(self, error: Exception) -> ConfigError:
        reason = str(error).partition("\n")[0]
        return ConfigError(
            f"{self._settings.weights} failed to predict: {reason}\nIf this sort of model has no "
            f"{self._settings.features} features, change model.features."
        )
