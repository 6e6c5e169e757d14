"""The groups of rows, in terms of their features, for which no one map is right."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..core.categories import name_of_each
from ..core.estimator import Estimator
from ..core.numerics import Array
from ..core.rows import Schema
from .boosting import Grower, missing_library
from .curves import Isotonic
from .forest import MOST_LEAVES, Cut, Forest
from .sample import Sample

_LEAST_GAIN = 20.0  # a split's squared z, which luck seldom gives among some thousands
_LEAST_SHARE, _FEWEST_ROWS = 0.01, 100
_MOST_CONDITIONS, _MOST_NAMED = 3, 4


@dataclass(eq=False, kw_only=True)
class Subgroups(Estimator):
    """The leaves of one small tree, grown on the errors that are left after isotonic regression.

    It only describes. The groups are found on the fit rows, so their figures on others are fair.
    """

    name = "subgroups"

    def learn(self, sample: Sample) -> Self | None:
        """Find the groups, or return None if no split gains more than luck would."""
        if sample.size < 2 * _FEWEST_ROWS or missing_library():
            return None
        self.map_ = Isotonic().fit_sample(sample)
        options = {
            "max_depth": _MOST_CONDITIONS,
            "min_gain_to_split": _LEAST_GAIN,
            "min_data_in_leaf": max(_FEWEST_ROWS, round(_LEAST_SHARE * len(sample))),
            "max_cat_threshold": _MOST_NAMED,
            "lambda_l2": 5.0,
        }
        mapped = replace(sample, logits=self.map_.transform(sample.logits, None))
        self.tree_: Forest = Grower(mapped, options, 1, sees="features").grow().forest()
        return self if self.tree_.cuts else None

    def predict(self, features: Array) -> Array:
        """Each row's group, as a position among the `names`."""
        return self.tree_.leaves(features.T)[:, 0]

    def names(self, schema: Schema) -> list[str]:
        """Each group's conditions, such as "age > 45 and plan is monthly"."""
        return [
            " and ".join(text for cut in self.tree_.cuts for text in _conditions(cut, leaf, schema))
            for leaf in range(MOST_LEAVES)
        ]


def _conditions(cut: Cut, leaf: int, schema: Schema) -> Iterator[str]:
    """None if the leaf takes the whole column, or else one."""
    admits, name = cut.reach[:, 0] >> leaf & 1 == 1, schema.feature_names[cut.column]
    if admits.all() or not admits.any():
        return
    if not admits[:-1].any() or admits[:-1].all():
        yield f"{name} is {'missing' if admits[-1] else 'given'}"
    elif cut.is_category:
        known = name_of_each(schema.categories.get(name, ()))
        texts = [known[code] for code in cut.edges.tolist()]
        is_negated = admits[-2]  # it takes every category that is not named
        named = np.array([*texts, "", "missing"])[admits != is_negated]
        words = ["", "not "] if len(named) == 1 else ["one of ", "none of "]
        yield f"{name} is {words[int(is_negated)]}{', '.join(named)}"
    else:
        name = f"the SHAP value of {name}" if schema.feature_kind == "shap" else name
        first, last = np.flatnonzero(admits[:-1])[[0, -1]]
        low, high = (_number(cut.edges[at % len(cut.edges)]) for at in (first - 1, last))
        if first and last < len(cut.edges):
            text = f"{low} < {name} ≤ {high}"
        else:
            text = f"{name} > {low}" if first else f"{name} ≤ {high}"
        yield f"({text}, or missing)" if admits[-1] and cut.saw_missing else text


def _number(edge: float) -> str:
    """LightGBM puts the edge after zero at 1e-35."""
    return np.format_float_positional(round(float(edge), 12), 6, fractional=False, trim="-")
