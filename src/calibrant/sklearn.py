"""A scikit-learn classifier whose probabilities, sets and decisions come from a bundle."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import _safe_split
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import (
    _check_method_params,
    _num_samples,
    check_is_fitted,
    column_or_1d,
    has_fit_parameter,
)

from .api.arguments import Arguments, with_weight_kind
from .core.errors import ConfigError, InputError, NotFittedError, captured_warnings, listed, warn
from .core.inputs.arrays import as_weights
from .core.numerics import Array
from .engine.config.params import ClusterSettings, EvaluateSettings
from .engine.config.validation import FITTING, params_of
from .engine.fit.bundling import fit_bundle
from .engine.fit.cross_fitting import without_test
from .model.bundle.prediction import Prediction

__all__ = ["CalibratedClassifier"]

_ROWS_TO_CHECK = 1000
_NO_SCORES = (
    "gives no score for each class. It needs predict_proba, or a decision_function of one class "
    "against the rest."
)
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

    __metadata_request__fit: ClassVar = {"groups": True}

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
        random_state: int | np.random.RandomState | None = 0,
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

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **fit_params: Any
    ) -> Self:
        """Fit the estimator and its bundle.

        Args:
            X: Whatever the estimator takes.
            y: The labels, (n,).
            sample_weight: A weight of 2 counts as two rows, for the estimator and the calibrator.
            groups: Rows with the same value stay in one fold, and in one of the bundle's parts.
            **fit_params: For the estimator's `fit`. Any with a value for each row are split with
                the folds. With metadata routing, each goes where it is requested.
        """
        settings = self._settings()
        if isinstance(self.random_state, np.random.RandomState):
            settings["seed"] = int(self.random_state.randint(2**31))
        weight_kind = settings.pop("weight_kind", "counts")
        unused = [*ClusterSettings.model_fields, *EvaluateSettings.model_fields, "max_total_error"]
        params = params_of(settings, FITTING, ["seed"], without=unused)
        if fit_params and isinstance(self.estimator, FrozenEstimator):
            warn(f"A FrozenEstimator is not fitted again, so it ignores {listed(fit_params)}.")
        if params.data.cost_columns:
            raise _cannot_wrap(self, "has no columns of amounts, so give each cost as a number.")
        y = _as_target(y)
        X, y, groups = indexable(X, y, groups)
        weights = None if sample_weight is None else as_weights(sample_weight, len(y))
        splitting = {"groups": groups}
        if get_config()["enable_metadata_routing"]:
            own = {"sample_weight": weights, "groups": groups}
            own = {key: value for key, value in own.items() if value is not None}
            routed = process_routing(self, "fit", **own, **fit_params)
            fit_params, splitting = routed.estimator.fit, splitting | routed.splitter.split
            self.estimator_ = _fit_clone(self._estimator, X, y, fit_params)
        else:
            self.estimator_, fit_params = _fit_weighted(self._estimator, X, y, weights, fit_params)
        self.classes_ = np.asarray(getattr(self.estimator_, "classes_", np.unique(y)))
        labels = _positions(y, self.classes_)
        self.scorer_ = Scorer.for_estimator(self.estimator_, X, self.classes_, labels)
        if isinstance(self.estimator, FrozenEstimator):
            held, scores = np.arange(len(y)), self.scorer_.scores(self.estimator_, X)
        else:
            folds = list(_splitter(self.cv, y, groups).split(X, y, **splitting))
            held, scores = self.scorer_.held_out(
                self._estimator, X, y, fit_params, folds, self.n_jobs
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

    def get_metadata_routing(self) -> MetadataRouter:
        """Where scikit-learn's metadata routing sends the arguments of `fit`."""
        fit, split = (MethodMapping().add(caller="fit", callee=name) for name in ("fit", "split"))
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(estimator=self._estimator, method_mapping=fit)
        return router.add(splitter=self.cv, method_mapping=split)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self._estimator).input_tags
        return tags

    @property
    def _estimator(self) -> Any:
        if self.estimator is not None:
            return self.estimator
        if get_config()["enable_metadata_routing"]:
            return LogisticRegression().set_fit_request(sample_weight=True)
        return LogisticRegression()

    def _settings(self) -> dict[str, Any]:
        named = {key: getattr(self, key) for key in ("methods", "alpha", "per", "max_error")}
        named["seed"] = self.random_state
        return {key: v for key, v in named.items() if v is not None} | (self.settings or {})

    def _fit_settings(self) -> dict[str, str]:
        """Those that change what its predictions promise."""
        keys = ("methods", "alpha", "per", "max_error", "settings")
        return {key: repr(getattr(self, key)) for key in keys}


@dataclass(frozen=True, eq=False)
class Scorer:
    """Reads a classifier's margins or its probabilities, with a column for each of `classes`."""

    kind: Literal["logits", "probabilities"]
    classes: Array

    @classmethod
    def for_estimator(cls, estimator: Any, X: Any, classes: Array, labels: Array) -> Self:
        """Prefer margins, which lose less to rounding, unless a fold may lack a class."""
        has_probabilities = hasattr(estimator, "predict_proba")
        may_be_absent = np.bincount(labels).min() < 2 and not isinstance(estimator, FrozenEstimator)
        if _has_margins(estimator, X, classes) and not (may_be_absent and has_probabilities):
            return cls("logits", classes)
        if not has_probabilities:
            raise _cannot_wrap(estimator, _NO_SCORES)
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
        fit_params: dict[str, Any],
        folds: list[tuple[Array, Array]],
        n_jobs: int | None,
    ) -> tuple[Array, Array]:
        """The indices of the rows that have an out-of-fold score, and those scores."""

        def score_fold(train: Array, test: Array) -> Array:
            own = _check_method_params(X, fit_params, train)
            model = _fit_clone(estimator, _safe_split(estimator, X, y, train)[0], y[train], own)
            scores = self.scores(model, rows := _safe_split(estimator, X, y, test, train)[0])
            if self.kind == "logits" and not _has_margins(model, rows, self.classes):
                raise _cannot_wrap(estimator, _NO_SCORES)  # as when a fold's search picks those
            return scores

        scores = Parallel(n_jobs)(delayed(score_fold)(*fold) for fold in folds)
        # A repeated splitter tests a row several times, which is still one row's evidence.
        held, first = np.unique(np.concatenate([test for _, test in folds]), return_index=True)
        return held, np.concatenate(scores)[first]


def _cannot_wrap(estimator: Any, why: str) -> ConfigError:
    return ConfigError(
        f"{type(estimator).__name__} {why} Or give its scores for held-out rows to calibrant.fit."
    )


def _fit_clone(estimator: Any, X: Any, y: Array, fit_params: dict[str, Any]) -> Any:
    try:
        model = clone(estimator)
    except (TypeError, RuntimeError) as error:
        raise _cannot_wrap(estimator, f"is no scikit-learn estimator. {error}") from None
    return model.fit(X, y, **fit_params)


def _fit_weighted(
    estimator: Any, X: Any, y: Array, weights: Array | None, fit_params: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """A fitted clone and its `fit_params`, which have the weights if it takes those."""
    if weights is not None and not isinstance(estimator, FrozenEstimator):
        prefix, last = "", estimator
        while isinstance(last, Pipeline):
            prefix, last = f"{prefix}{last.steps[-1][0]}__", last.steps[-1][1]
        weighted = {f"{prefix}sample_weight": weights, **fit_params}
        try:  # an ensemble or a search takes them only if its own estimators do
            return _fit_clone(estimator, X, y, weighted), weighted
        except (TypeError, ValueError) as error:
            if has_fit_parameter(last, "sample_weight") or "weight" not in str(error):
                raise
        warn("The estimator's fit takes no sample_weight, so only the calibrator is weighted.")
    return _fit_clone(estimator, X, y, fit_params), fit_params


def _scores_pairs(model: Any) -> bool:
    """Whether the settings of a fitted model, or of the one that its search picked, say so."""
    model = model.estimator if isinstance(model, FrozenEstimator) else model
    settings = getattr(model, "best_estimator_", model).get_params().items()
    return any(key.endswith("decision_function_shape") and v == "ovo" for key, v in settings)


def _has_margins(model: Any, X: Any, classes: Array) -> bool:
    """Whether `decision_function` has a column for each class, and not for each pair of them.

    Three classes have three pairs, so it also checks that the highest is the predicted class.
    """
    if len(classes) == 2 or not hasattr(model, "decision_function"):
        return hasattr(model, "decision_function")
    if _scores_pairs(model):
        return False
    count = _num_samples(X)
    rows = _safe_indexing(indexable(X)[0], np.arange(0, count, 1 + count // _ROWS_TO_CHECK))
    margins, predicted = np.asarray(model.decision_function(rows)), np.ravel(model.predict(rows))
    if margins.shape[1:] != classes.shape:
        return False
    agrees = classes[margins.argmax(axis=1)] == predicted
    return all((~agrees[predicted == c]).sum() <= agrees[predicted == c].sum() + 2 for c in classes)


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
