"""What XGBoost and LightGBM models have in common, with their inputs matched by name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.errors import ConfigError, InputError, unknown_name, warn
from ...core.inputs.features import codes_of
from ...core.names import MISSING, class_key
from ...core.numerics import Array
from ...engine.config.model import ModelSettings
from ..files.cells import shown, to_numpy
from ..files.tables.batch import Batch
from ..files.tables.table import Table
from .model import InputColumn, Outputs, Traits, as_logits

_LARGEST = 1e30  # LightGBM takes infinities, and features are finite
_PLACEHOLDER = re.compile(r"Column_\d+")


class TreeColumns:
    """Reads numbers as they are, categories as the model's codes, and missing values as NaN."""

    def __init__(self, table: Table, columns: Sequence[InputColumn]) -> None:
        self.names = [_match(table, column.name) for column in columns]
        self._categories = [column.categories for column in columns]
        self._warned: set[str] = set()

    def read(self, batch: Batch) -> Array:
        """float64, (rows, columns), in the model's order."""
        vectors = [
            batch.numbers(name, missing_ok=True)
            if known is None
            else self._codes(batch, name, known)
            for name, known in zip(self.names, self._categories, strict=True)
        ]
        return np.column_stack(vectors)

    def _codes(self, batch: Batch, name: str, categories: Sequence[Any]) -> Array:
        values, which = np.unique(batch.text(name), return_inverse=True)
        # A category that is a number or a flag has several spellings: 1, 1.0, true.
        spell = str.strip if all(isinstance(each, str) for each in categories) else class_key
        code_of = {spell(str(category)): code for code, category in enumerate(categories)}
        codes = np.array([code_of.get(spell(value), np.nan) for value in values], np.float64)
        unseen = [value for value in values[np.isnan(codes)] if value.casefold() not in MISSING]
        if unseen and name not in self._warned:
            self._warned.add(name)
            row = int(np.argmax(values[which] == unseen[0]))
            warn(
                f"{batch.where(row, name)}: the model was not trained on the category "
                f"{shown(unseen[0])}. It and any other new ones count as missing values."
            )
        is_null = to_numpy(batch.column(name).is_null())
        if "" in code_of and values[0] == "" and not is_null.any() and name not in self._warned:
            self._warned.add(name)
            warn(
                f"The model has a blank category of {name!r}, so a blank cell is taken for it. If "
                "some are missing values, write those as NA, or as nulls in Parquet."
            )
        return np.where(is_null, np.nan, codes[which])


def column_features(inputs: Any, columns: Sequence[InputColumn]) -> Array:
    """The inputs as features, with each category coded by its text as in a predictions file."""
    features = np.clip(inputs, -_LARGEST, _LARGEST).astype(np.float32)
    for at, column in enumerate(columns):
        if column.categories:
            codes = codes_of(np.array([*map(str, column.categories), ""]))
            features[:, at] = codes[np.nan_to_num(inputs[:, at], nan=-1).astype(np.int64)]
    return features


def _match(table: Table, name: str) -> str:
    found = table.find(name)
    if found is None:
        raise InputError(
            f"{table.path} lacks a column that the model needs. "
            f"{unknown_name('column', name, table.columns)} If the names have changed since "
            "training, list the new ones under model.columns."
        )
    return found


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
        """Pair each input's name, from `model.columns` if set, with its categories."""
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
        return Traits(columns=tuple(map(InputColumn, given or names, stored)))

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
            f"{self._settings.weights} failed to predict: {reason}\nIf this kind of model has no "
            f"{self._settings.features} features, change model.features."
        )
