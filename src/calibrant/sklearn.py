"""A scikit-learn classifier whose probabilities, sets and decisions come from a bundle."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted, column_or_1d, has_fit_parameter

from .api.arguments import Arguments, with_weight_kind
from .core.errors import ConfigError, InputError, NotFittedError, captured_warnings, warn
from .core.inputs.arrays import as_weights
from .core.numerics import Array
from .engine.config.validation import FITTING, params_of
from .engine.fit.bundling import fit_bundle
from .engine.fit.cross_fitting import without_test
from .model.bundle.prediction import Prediction

__all__ = ["CalibratedClassifier"]

_APPROXIMATE = (
    "Its thresholds were set on cross-validated scores, and the final estimator's differ a little, "
    "so its promises are approximate. With a FrozenEstimator they are exact."
)


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """Wraps any scikit-learn classifier, and calibrates it on its cross-validated scores.

    Two thirds of those scores fit the calibrator, and the rest set the thresholds. The estimator
    is then fitted on all the rows. It differs a little from those that made the scores, so the
    promises are approximate. They are exact for a `FrozenEstimator` that was trained on other rows.

    Args:
        estimator: A classifier with `decision_function` or `predict_proba`. The default is
            `LogisticRegression`.
        cv: The number of stratified folds, or any splitter. A `FrozenEstimator` needs none.
        methods: The calibrators to compare, as names or a mapping of names to options. The default
            is `auto`'s own.
        alpha: The share of sets that may miss the true label; or a list, with the default first.
        per: `class`, for that coverage in each class.
        max_error: The most errors among the rows that `predict_all` accepts. The default is 0.02.
        settings: Any other settings that `calibrant.fit` takes, such as `costs`, as a dict.
        n_jobs: How many folds to fit at once.
        random_state: Seeds the bundle's fit.

    Attributes:
        estimator_: The fitted classifier.
        bundle_: The bundle, which takes that classifier's `scores`.
        classes_: The labels, sorted.
        scorer_: Which of the classifier's scores are used.

    Example:
        >>> from calibrant.sklearn import CalibratedClassifier
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.naive_bayes import GaussianNB
        >>> X, y = load_iris(return_X_y=True)
        >>> model = CalibratedClassifier(GaussianNB()).fit(X, y)
        >>> model.predict(X[:1]), model.predict_set(X[:1])
        (array([0]), array([[ True, False, False]]))
    """

    def __init__(
        self,
        estimator: Any = None,
        cv: Any = 5,
        *,
        methods: Any = None,
        alpha: Any = 0.1,
        per: str | None = None,
        max_error: float | None = None,
        settings: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        random_state: int = 0,
    ) -> None:
        self.estimator = estimator
        self.cv = cv
        self.methods = methods
        self.alpha = alpha
        self.per = per
        self.max_error = max_error
        self.settings = settings
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the estimator and its bundle.

        Args:
            X: Whatever the estimator takes.
            y: The labels, (n,).
            sample_weight: A weight of 2 counts as two rows, for the estimator and the calibrator.
            groups: Rows with the same value stay in one fold, and in one of the bundle's parts.
        """
        settings = self._settings()
        weight_kind = settings.pop("weight_kind", "counts")
        params = params_of(settings, FITTING, ["seed"])
        y = _as_target(y)
        X, y, groups = indexable(X, y, groups)
        weights = None if sample_weight is None else as_weights(sample_weight, len(y))
        self.estimator_ = _fit_clone(self._estimator, X, y, weights)
        self.classes_ = np.asarray(getattr(self.estimator_, "classes_", np.unique(y)))
        labels = _positions(y, self.classes_)
        self.scorer_ = Scorer.for_estimator(self.estimator_, self.classes_, labels)
        held, scores = self.scorer_.held_out(
            self._estimator, X, y, weights, groups, self.cv, self.n_jobs
        )
        weights, groups = (None if v is None else np.asarray(v)[held] for v in (weights, groups))
        names = [str(name) for name in self.classes_]
        given = Arguments(
            scores, np.array(names)[labels[held]], sample_weight=weights, groups=groups
        )
        with captured_warnings() as messages:
            rows = with_weight_kind(given.to_fit(self.scorer_.kind, names, None), weight_kind)
            self.bundle_ = fit_bundle(*without_test(rows, params))
        for text in messages:
            # Unless `max_error` was given, do not warn that its default cannot be met.
            if "max_error" in self._settings() or text != self.bundle_.escalation.explain():
                warn(text)
        if not isinstance(self.estimator, FrozenEstimator):
            self.bundle_ = replace(self.bundle_, notes=(*self.bundle_.notes, _APPROXIMATE))
        self._fitted_with = self._fit_settings()
        return self

    def scores(self, X: Any) -> Array:
        """The estimator's own scores, which `bundle_` takes in `evaluate` and `monitor`."""
        check_is_fitted(self, "bundle_")
        return self.scorer_.scores(self.estimator_, X)

    def predict_all(self, X: Any, alpha: float | None = None) -> Prediction:
        """The bundle's full prediction: probabilities, sets, actions, and which rows to accept.

        Args:
            X: Whatever the estimator takes, as for every method here.
            alpha: One of those that were fitted; the default is the first.
        """
        scores = self.scores(X)
        for key, value in self._fit_settings().items():
            if value != self._fitted_with[key]:
                raise NotFittedError(
                    f"{key} has changed since the fit. Call fit again, or set it back."
                )
        given: dict[str, Any] = {self.scorer_.kind: scores}
        return self.bundle_.predict(**given, alpha=alpha)

    def predict_proba(self, X: Any) -> Array:
        """Calibrated probabilities, (n, K), in the order of `classes_`."""
        return self.predict_all(X).probabilities

    def predict(self, X: Any) -> Array:
        """Each row's most probable class."""
        best = self.predict_all(X).label
        return self.classes_[best]

    def predict_set(self, X: Any, alpha: float | None = None) -> Array:
        """Which classes are in each row's prediction set, (n, K), at one of the fitted α."""
        return self.predict_all(X, alpha).sets

    @property
    def n_features_in_(self) -> int:
        """How many columns the estimator was fitted on."""
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> Array:
        """Their names, if it was fitted on a DataFrame."""
        return self.estimator_.feature_names_in_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self._estimator).input_tags
        return tags

    @property
    def _estimator(self) -> Any:
        return LogisticRegression() if self.estimator is None else self.estimator

    def _settings(self) -> dict[str, Any]:
        named = {key: getattr(self, key) for key in ("methods", "alpha", "per", "max_error")}
        named["seed"] = self.random_state
        return {key: v for key, v in named.items() if v is not None} | (self.settings or {})

    def _fit_settings(self) -> dict[str, str]:
        return {
            key: repr(getattr(self, key))
            for key in ("methods", "alpha", "per", "max_error", "settings", "cv", "random_state")
        }


@dataclass(frozen=True, eq=False)
class Scorer:
    """Reads a classifier's margins or its probabilities, with a column for each of `classes`."""

    kind: Literal["logits", "probabilities"]
    classes: Array

    @classmethod
    def for_estimator(cls, estimator: Any, classes: Array, labels: Array) -> Self:
        """Prefer margins, which lose less to rounding, unless a fold may lack a class."""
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
        """The indices of the rows that have an out-of-fold score, and those scores."""
        if isinstance(estimator, FrozenEstimator):
            return np.arange(len(y)), self.scores(estimator, X)
        if get_tags(estimator).input_tags.pairwise:
            raise ConfigError(
                "A precomputed kernel cannot be split into folds. Fit the estimator on other rows, "
                "and wrap it in sklearn.frozen.FrozenEstimator."
            )

        def score_fold(train: Array, test: Array) -> Array:
            own = None if weights is None else weights[train]
            model = _fit_clone(estimator, _safe_indexing(X, train), y[train], own)
            return self.scores(model, _safe_indexing(X, test))

        folds = list(_splitter(cv, y, groups).split(X, y, groups))
        scores = Parallel(n_jobs)(delayed(score_fold)(*fold) for fold in folds)
        # A repeated splitter tests a row several times, which is still one row's evidence.
        held, first = np.unique(np.concatenate([test for _, test in folds]), return_index=True)
        return held, np.concatenate(scores)[first]


def _fit_clone(estimator: Any, X: Any, y: Array, weights: Array | None) -> Any:
    """Fit a clone, with the weights if its `fit` takes them."""
    if weights is None or isinstance(estimator, FrozenEstimator):
        return clone(estimator).fit(X, y)
    prefix, last = "", estimator
    while isinstance(last, Pipeline):
        prefix, last = f"{prefix}{last.steps[-1][0]}__", last.steps[-1][1]
    if not has_fit_parameter(last, "sample_weight"):
        warn("The estimator's fit takes no sample_weight, so only the calibrator is weighted.")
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


def _as_target(y: Any) -> Array:
    if y is None:
        raise InputError("CalibratedClassifier requires y to be passed, but the target y is None.")
    column = column_or_1d(y, warn=True)
    if column.dtype.kind == "f" and not np.isfinite(column).all():
        raise InputError("Input y contains NaN or infinity. Drop the rows that have no label.")
    check_classification_targets(column)
    return column


def _positions(y: Array, classes: Array) -> Array:
    if len(classes) < 2:
        raise InputError("There is only 1 class in y. Calibration needs two or more.")
    distinct, which = np.unique(y, return_inverse=True)
    places = {name: place for place, name in enumerate(classes.tolist())}
    if unknown := [name for name in distinct.tolist() if name not in places]:
        raise InputError(f"y has the label {unknown[0]!r}, which the estimator was not trained on.")
    return np.array([places[name] for name in distinct.tolist()])[which]
