"""Finding and reading the features that come with a file's scores."""

import re
from collections.abc import Collection

import numpy as np

from ...config.data import DataSettings
from ...core.numerics import Array
from ..tables.table import Batch, Table
from .layout import list_width

_PREFIX = re.compile(r"\s*feature[\s_]+(?=\S)", re.IGNORECASE)


class FeatureReader:
    """Reads a list column, or a column per feature. `feature_age` is the feature `age`."""

    def __init__(self, table: Table, settings: DataSettings, taken: Collection[str]) -> None:
        """`taken` are the columns with another use, such as the label, which patterns skip."""
        self.columns, self.names = _find(table, settings.features, taken)
        self._width = len(self.columns)
        if self._width == 1 and (width := list_width(table, self.columns[0])):
            self._width = len(self.names) if len(self.names) > 1 else width
            if len(self.names) != self._width:
                self.names = ()
        elif len(self.names) > 1:
            self._width = len(self.names)

    def read(self, batch: Batch) -> Array | None:
        """Finite float32 features, (n, D), or None when there are none."""
        if not self.columns:
            return None
        with np.errstate(over="ignore"):
            features = np.ascontiguousarray(batch.matrix(self.columns, self._width), np.float32)
        batch.refuse(np.isinf(features), self.columns, "a feature must be finite.")
        return features


def _find(
    table: Table, wanted: list[str], taken: Collection[str]
) -> tuple[list[str], tuple[str, ...]]:
    listed = table.find("features")
    if wanted:
        patterns = [table.find(f"feature_{name}") or name for name in wanted]
        if listed and not any(map(table.glob, patterns)):
            return [listed], tuple(wanted)  # the names are those of the list's positions
        columns = table.expand(patterns, "features", taken)
    elif listed:
        columns = [listed]
    else:
        columns = [name for name in table.columns if _PREFIX.match(name) and name not in taken]
    return columns, tuple(_without_prefix(name) for name in columns)


def _without_prefix(column: str) -> str:
    prefix = _PREFIX.match(column)
    return column[prefix.end() if prefix else 0 :].strip()
