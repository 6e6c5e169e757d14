"""Making a tree model's matrix of a table, with columns matched by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.categories import codes_of
from ...core.errors import InputError, caution, unknown_name
from ...core.names import MISSING, class_key
from ...core.numerics import Array
from ...io.tables.cells import shown, to_numpy
from ...io.tables.table import Batch, Table
from ..model import Column

_LARGEST = 1e30  # LightGBM takes infinities, and features are finite


class TreeColumns:
    """Reads numbers as they are, categories as the model's codes, and missing values as NaN."""

    def __init__(self, table: Table, columns: Sequence[Column]) -> None:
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
            caution(
                f"{batch.where(row, name)}: the model was not trained on the category "
                f"{shown(unseen[0])}. It and any other new ones count as missing values."
            )
        is_null = to_numpy(batch.column(name).is_null())
        if "" in code_of and values[0] == "" and not is_null.any() and name not in self._warned:
            self._warned.add(name)
            caution(
                f"The model has a blank category of {name!r}, so a blank cell is taken for it. If "
                "some are missing values, write those as NA, or as nulls in Parquet."
            )
        return np.where(is_null, np.nan, codes[which])


def own_features(inputs: Any, columns: Sequence[Column]) -> Array:
    """The model's matrix, with each category coded by its text as in a predictions file."""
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
