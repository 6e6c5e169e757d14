"""Getting a score for each class out of any scikit-learn classifier, on rows that it never saw."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from ..core.errors import ConfigError, InputError, caution
from ..core.numerics import Array


@dataclass(frozen=True, eq=False)
class Scorer:
    """Reads a classifier's margins or its probabilities, with a column for each of `classes`."""

    kind: Literal["logits", "probabilities"]
    classes: Array

    @classmethod
    def for_estimator(cls, estimator: Any, classes: Array, labels: Array) -> Self:
        """Margins lose less to rounding, but only probabilities can do without a fold's class."""
        has_probabilities = hasattr(estimator, "predict_proba")
        may_be_absent = np.bincount(labels).min() < 2 and not isinstance(estimator, FrozenEstimator)
        if _has_margins(estimator, len(classes)) and not (may_be_absent and has_probabilities):
            return cls("logits", classes)
        if not has_probabilities:
            raise ConfigError(
                f"{type(estimator).__name__} gives no score for each class. It needs "
                "predict_proba, or a decision_function of one class against the rest."
            )
        return cls("probabilities", classes)

    def scores(self, model: Any, X: Any) -> Array:
        """A fitted model's scores, (n, K). It may have seen only some of the classes."""
        scores = np.array(
            (model.decision_function if self.kind == "logits" else model.predict_proba)(X)
        )
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        if scores.shape[1] == len(self.classes):
            return scores
        if self.kind == "logits":
            raise InputError("A fold has no training row of some class. Give more, or another cv.")
        full = np.zeros((len(scores), len(self.classes)))
        full[:, np.isin(self.classes, model.classes_)] = scores
        return full

    def held_out(
        self,
        estimator: Any,
        X: Any,
        y: Array,
        weights: Array | None,
        groups: Any,
        cv: Any,
        n_jobs: int | None,
    ) -> tuple[Array, Array]:
        """Which rows have a score from a model that never saw them, and those scores."""
        if isinstance(estimator, FrozenEstimator):
            return np.arange(len(y)), self.scores(estimator, X)
        if get_tags(estimator).input_tags.pairwise:
            raise ConfigError(
                "A precomputed kernel cannot be split into folds. Fit the estimator on other rows, "
                "and wrap it in sklearn.frozen.FrozenEstimator."
            )

        def score_fold(train: Array, test: Array) -> Array:
            own = None if weights is None else weights[train]
            model = fitted(estimator, _safe_indexing(X, train), y[train], own)
            return self.scores(model, _safe_indexing(X, test))

        folds = list(_splitter(cv, y, groups).split(X, y, groups))
        scores = Parallel(n_jobs)(delayed(score_fold)(*fold) for fold in folds)
        # A repeated splitter tests a row several times, which is still one row's evidence.
        held, first = np.unique(np.concatenate([test for _, test in folds]), return_index=True)
        return held, np.concatenate(scores)[first]


def fitted(estimator: Any, X: Any, y: Array, weights: Array | None) -> Any:
    """A fitted copy, weighted if it can be."""
    if weights is None or isinstance(estimator, FrozenEstimator):
        return clone(estimator).fit(X, y)
    prefix, last = "", estimator
    while isinstance(last, Pipeline):
        prefix, last = f"{prefix}{last.steps[-1][0]}__", last.steps[-1][1]
    if not has_fit_parameter(last, "sample_weight"):
        caution("The estimator's fit takes no sample_weight, so only the calibrator is weighted.")
        return clone(estimator).fit(X, y)
    return clone(estimator).fit(X, y, **{f"{prefix}sample_weight": weights})


def _has_margins(estimator: Any, classes: int) -> bool:
    inner = estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator
    shapes = (v for key, v in inner.get_params().items() if key.endswith("decision_function_shape"))
    return hasattr(estimator, "decision_function") and not (classes > 2 and "ovo" in shapes)


def _splitter(cv: Any, y: Array, groups: Any) -> Any:
    if isinstance(cv, str):
        raise ConfigError("For a fitted estimator, wrap it in sklearn.frozen.FrozenEstimator.")
    if not isinstance(cv, int | np.integer):
        return check_cv(cv, y, classifier=True)
    count = min(cv, max(np.unique(y, return_counts=True)[1].max(), 2))
    return (StratifiedKFold if groups is None else StratifiedGroupKFold)(count)
