"""Trees that find where a global calibrator is still wrong, to correct it or to report it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...core.estimator import NAME, NONE, NOT_NEGATIVE, POSITIVE, Estimator, setting, whole
from ...core.inputs.arrays import as_matrix
from ...core.inputs.features import name_of_each
from ...core.namespace import NUMPY, namespace_of
from ...core.numerics import Array
from ...core.rows import Schema
from .base import Calibrator
from .curves import Isotonic
from .linear import MOST_MATRIX_CLASSES
from .names import make_each
from .sample import Sample
from .trees import MOST_LEAVES, Cut, Forest, Grower, TopClasses, TreeInputs, missing_library

_TOP_CLASSES = 4
_FOLDS = 4
_STRIDE, _PATIENCE, _MOST_TREES = 5, 4, 600
_SAMPLED = 0.7  # of the rows and of the columns, for each tree
_ROWS_PER_LEAF = 10
_LEAST_GAIN = 5.0  # in summed log loss, over trees that see only the score

_LEAST_SPLIT_GAIN = 20.0  # a split's squared z, which is significant even among thousands of splits
_LEAST_SHARE, _FEWEST_ROWS = 0.01, 100
_MOST_CONDITIONS, _MOST_NAMED = 3, 4


@dataclass(eq=False, kw_only=True)
class Boosted(Calibrator):
    """Adds gradient-boosted trees of the features and the score to a `base` calibrator's logits.

    Cross-validation chooses the number of `trees`, unless it is given. It chooses none if the
    features add nothing to the score, and then none are needed to predict. Each tree adds `rate`
    times a Newton step on the log loss, whose leaves have the L2 `penalty`. The default `base` is
    Platt for two classes, `structured` up to 256, and else a temperature.
    """

    name = "boosted"

    base: str | None = setting(None, NAME | NONE)
    trees: int | None = setting(None, whole(0) | NONE)
    rate: float = setting(0.08, POSITIVE)
    penalty: float = setting(2.0, NOT_NEGATIVE)
    seed: int = setting(0, whole(0))

    @property
    def needs_features(self) -> bool:
        return self.trees != 0 and getattr(self, "forest_", True) is not None

    def check_settings(self) -> Self:
        super().check_settings()
        make_each([self.base] if self.base else [])
        return self

    def objection(self, sample: Sample) -> str | None:
        if sample.features is None:
            return "boosted needs features (a table's columns or SHAP values), and got none."
        return self._make_base(sample).objection(sample) or missing_library()

    def tuned(self, sample: Sample) -> Self:
        if self.trees is not None:
            return self.clone()
        _, mapped = self._after_base(sample)
        return self.clone().set_params(trees=self._count_trees(mapped))

    def learn(self, sample: Sample) -> None:
        self.base_, mapped = self._after_base(sample)
        trees = self._count_trees(mapped) if self.trees is None else self.trees
        forest = self._grower(mapped).grow(trees).forest() if trees else None
        self.forest_: Forest | None = forest if forest and forest.cuts else None
        self.n_features_ = 0 if sample.features is None else sample.features.shape[1]

    def transform(self, logits: Array, features: Array | None) -> Array:
        xp = namespace_of(logits)
        mapped = xp.copy(self.base_.transform(logits, features))
        if self.forest_ is None or features is None:
            return mapped
        if xp is NUMPY:
            features = as_matrix(features, "features", self.n_features_)
        top = TopClasses.of(mapped, _TOP_CLASSES)
        inputs = top.inputs(features, [cut.column for cut in self.forest_.cuts])
        return xp.add_at(mapped, top.classes, self.forest_.predict(inputs))

    def _make_base(self, sample: Sample) -> Calibrator:
        many = "structured" if sample.classes <= MOST_MATRIX_CLASSES else "temperature"
        name = self.base or ("platt" if sample.classes == 2 else many)
        return make_each([name], seed=self.seed)[name]

    def _after_base(self, sample: Sample) -> tuple[Calibrator, Sample]:
        sample = sample.merged()
        base = self._make_base(sample).fit_sample(sample)
        return base, replace(sample, logits=base.transform(sample.logits, sample.features))

    def _grower(
        self, sample: Sample, held: Sample | None = None, sees: TreeInputs = "both"
    ) -> Grower:
        options = {
            "learning_rate": self.rate,
            "lambda_l2": self.penalty,
            "min_data_in_leaf": _ROWS_PER_LEAF,
            "bagging_fraction": _SAMPLED,
            "bagging_freq": 1,
            "feature_fraction": _SAMPLED,
            "seed": self.seed % 2**31,
        }
        return Grower(sample, options, _TOP_CLASSES, held, sees)

    def _count_trees(self, sample: Sample) -> int:
        if sample.size < 4 * _ROWS_PER_LEAF:
            return 0
        losses = self._held_out_losses(sample, "both")
        to_beat = min(losses) + _LEAST_GAIN
        if to_beat > 0 or to_beat > min(self._held_out_losses(sample, "scores")):
            return 0
        return _STRIDE * int(np.argmin(losses))

    def _held_out_losses(self, sample: Sample, sees: TreeInputs) -> list[float]:
        """Grow every fold's trees in step, until their summed loss stops falling."""
        growers = [self._grower(*fold, sees) for fold in sample.folds(_FOLDS, self.seed)]
        losses = [0.0]
        while len(losses) - np.argmin(losses) <= _PATIENCE and len(losses) * _STRIDE <= _MOST_TREES:
            losses.append(sum(grower.grow(_STRIDE).held_loss() for grower in growers))
        return losses


@dataclass(eq=False, kw_only=True)
class Subgroups(Estimator):
    """The leaves of one small tree, grown on the errors that are left after isotonic regression.

    It changes no prediction. The groups are found on the fit rows, so their figures on other rows
    are unbiased.
    """

    name = "subgroups"

    def learn(self, sample: Sample) -> Self | None:
        """Find the groups, or return None if no split is statistically significant."""
        if sample.size < 2 * _FEWEST_ROWS or missing_library():
            return None
        self.map_ = Isotonic().fit_sample(sample)
        options = {
            "max_depth": _MOST_CONDITIONS,
            "min_gain_to_split": _LEAST_SPLIT_GAIN,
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
    """The leaf's condition on this column, unless it takes every value."""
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
