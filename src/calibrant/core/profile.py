"""What a table's columns were like in the fit, so that unlike rows do not pass in silence."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from .categories import categories_in
from .errors import caution, listed
from .numerics import Array
from .rows import Schema

_MANY_UNSEEN = 0.1
_ENOUGH_ROWS = 20


@dataclass(frozen=True, eq=False)
class Profile:
    """Each column's share of missing values, and its categories or else its range."""

    categories: dict[int, Array]
    missing: Array
    lowest: Array
    highest: Array

    @classmethod
    def of(cls, features: Array, weights: Array) -> Self:
        """From the fit rows."""
        missing = np.average(np.isnan(features), axis=0, weights=weights)
        ends = (end.reduce(features, axis=0).astype(np.float64) for end in (np.fmin, np.fmax))
        return cls(categories_in(features, weights), missing, *ends)

    def doubt(self, features: Array, schema: Schema) -> None:
        """Warn of what a failed join, a renamed value or a swap of columns would look like."""
        if len(features):
            for text in self._doubts(features, schema):
                caution(text)

    def _doubts(self, features: Array, schema: Schema) -> Iterator[str]:
        names = schema.feature_names or tuple(map(str, range(features.shape[1])))
        missing, span = np.isnan(features).mean(axis=0), self.highest - self.lowest
        is_emptier = (missing > (1 + self.missing) / 2) & (len(features) >= _ENOUGH_ROWS)
        is_emptier |= (self.missing == 0) & (missing > _MANY_UNSEEN)
        for at in np.flatnonzero(is_emptier).tolist():
            yield (
                f"The feature {names[at]!r} is missing in {missing[at]:.0%} of these rows, and was "
                f"in {self.missing[at]:.0%} of the fit's. Their probabilities may be wrong."
            )
        is_far = (features < self.lowest - span) | (features > self.highest + span)
        for at in set(np.flatnonzero(is_far.mean(axis=0) > 0.5).tolist()) - self.categories.keys():
            yield (
                f"The feature {names[at]!r} lies far outside the fit's {self.lowest[at]:g} to "
                f"{self.highest[at]:g}. Check its unit, and the order of the features."
            )
        for at, codes in self.categories.items():
            unseen = np.mean(~np.isin(features[:, at], codes)) - missing[at]
            if unseen > _MANY_UNSEEN:
                yield (
                    f"{unseen:.0%} of these rows have a category of {names[at]!r} that the fit did "
                    f"not see. It saw such as {listed(schema.categories.get(names[at], ()), 3)}."
                )
