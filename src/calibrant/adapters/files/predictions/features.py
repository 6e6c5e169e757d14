"""Finding and reading the features that come with a file's scores."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np

from ....core.errors import InputError, unknown_name
from ....core.inputs.features import (
    as_float32,
    category_names,
    codes_of,
    count_categories,
    warn_of_padded_numbers,
)
from ....core.names import NameIndex, column_key
from ....core.numerics import Array
from ....engine.config.data import DataSettings, option
from ..cells import has_padded_numbers, holds_spark_vectors
from ..tables.batch import Batch
from ..tables.table import Table
from .annotations import FileOrigin, holds_categories
from .layout import list_width

_PREFIX = re.compile(r"\s*feature[\s_]+(?=\S)", re.IGNORECASE)
_MISSING = (
    f"a number is missing or NaN. Fill it in, or fit with {option('feature_kind')} set to columns."
)


class FeatureReader:
    """Reads a list column, or a column per feature. `feature_age` is the feature `age`."""

    def __init__(
        self, table: Table, settings: DataSettings, taken: Collection[str], as_fitted: bool = False
    ) -> None:
        """`taken` are the columns with another use, such as the label, which patterns skip.

        Unless the settings are `as_fitted`, it scans the file for categories and missing values.
        """
        self.columns, self.names = _find(table, settings.features, taken)
        self._table, self.kind, self._as_fitted = table, settings.feature_kind, as_fitted
        listed = list_width(table, self.columns[0]) if len(self.columns) == 1 else None
        self._is_flat = not listed and len(self.names) == len(self.columns)
        self._width = len(self.names) if len(self.names) > 1 else listed or len(self.columns)
        if len(self.names) != self._width:
            self.names = ()
        declared = self._declared(table, settings.categorical)
        self.categories: dict[str, tuple[str, ...]] = dict.fromkeys(declared, ())
        if declared:
            self.kind = "columns"
        if self._is_flat and self.columns and not as_fitted and self.kind in ("values", "columns"):
            self._scan(table)

    def read(self, batch: Batch) -> Array | None:
        """float32 features, (n, D), or None when there are none."""
        if not self.columns:
            return None
        if self._is_flat:
            matrix = np.column_stack([self._column(batch, *pair) for pair in self._pairs()])
        else:
            matrix = batch.matrix(self.columns, self._width, missing_ok=True)
        if_missing = None if self.kind == "columns" else _MISSING
        return as_float32(matrix, if_missing, FileOrigin(self._table, batch, self.columns))

    def _pairs(self) -> list[tuple[str, str]]:
        return list(zip(self.columns, self.names, strict=True))

    def _column(self, batch: Batch, column: str, name: str) -> Array:
        if name in self.categories:
            return codes_of(batch.text(column))
        try:
            return batch.numbers(column, missing_ok=True)
        except InputError as error:
            advice = f"If the column holds categories, list it under {option('categorical')}."
            advice = "The fit saw numbers there." if self._as_fitted else advice
            raise InputError(f"{error} {advice}") from None

    def _declared(self, table: Table, wanted: list[str]) -> list[str]:
        index = NameIndex(self.names if self._is_flat else (), column_key)
        places = {name: index.find(_without_prefix(name)) for name in wanted}
        for name in (name for name, at in places.items() if at is None and not self._as_fitted):
            problem = unknown_name("feature column", name, self.names if self._is_flat else ())
            raise InputError(f"{table.path}: {problem} Check {option('categorical')}.")
        return [self.names[at] for at in places.values() if at is not None]

    def _scan(self, table: Table) -> None:
        """The first batch shows which columns are categories, and the whole file their names."""
        first = next(table.batches(self.columns))
        found = (name for column, name in self._pairs() if holds_categories(first, column))
        counts = {name: Counter[str]() for name in {*self.categories, *found}}
        self.categories = dict.fromkeys(counts, ())
        for column, name in self._pairs():
            if name not in counts and has_padded_numbers(first.column(column)):
                warn_of_padded_numbers(first.text(column).astype(np.str_), name)
        if counts:
            self.kind = "columns"
        needed = [pair for pair in self._pairs() if pair[1] in counts or self.kind == "values"]
        for batch in table.batches(column for column, _ in needed) if needed else ():
            for column, name in needed:
                if name in counts:
                    counts[name].update(count_categories(batch.text(column)))
                elif np.isnan(self._column(batch, column, name)).any():
                    self.kind = "columns"
                    return
        self.categories = {n: category_names(counts[n], n) for n in self.names if n in counts}


def _find(
    table: Table, wanted: list[str], taken: Collection[str]
) -> tuple[list[str], tuple[str, ...]]:
    listed = table.find("features")
    if wanted:
        patterns = [table.find(f"feature_{name}") or name for name in wanted]
        if listed and not any(map(table.glob, patterns)):
            return [listed], tuple(wanted)  # the names are those of the list's positions
        columns = table.expand(patterns, "features", taken)
    elif listed and not next(table.batches([listed])).convert(listed, holds_spark_vectors):
        columns = [listed]
    else:
        columns = [name for name in table.columns if _PREFIX.match(name) and name not in taken]
    return columns, tuple(_without_prefix(name) for name in columns)


def _without_prefix(column: str) -> str:
    prefix = _PREFIX.match(column)
    return column[prefix.end() if prefix else 0 :].strip()
