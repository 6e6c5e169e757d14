"""What every calibrator has in common."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

import numpy as np

from ...core.errors import InputError, UnsuitableError, warn
from ...core.estimator import Estimator
from ...core.inputs.arrays import as_logits
from ...core.inputs.columns import column_names, in_fitted_order, label_positions
from ...core.inputs.features import as_features
from ...core.inputs.labels import match_labels
from ...core.namespace import namespace_of
from ...core.numerics import Array, softmax
from ...core.statistics.metrics import nll
from .sample import Sample

_SMALLEST = float(np.finfo(np.float64).tiny)
_NEEDS_FEATURES = attrgetter("needs_features")


class _Classes:
    """Scikit-learn's `classes_`. Unlike a property, it lets a subclass set its own."""

    def __get__(self, calibrator: Any, kind: type) -> Any:
        if calibrator is None:
            return self
        names = calibrator._names("classes") or list(range(calibrator.n_classes_))
        if names != sorted(names):
            warn(
                "This calibrator's columns are not in the sorted order of their classes, which "
                "scikit-learn's probability scorers assume. Sort the columns, or leave `scoring` "
                "to the calibrator."
            )
        return np.array(names)


@dataclass(eq=False, kw_only=True)
class Calibrator(Estimator):
    """Maps a model's logits to better ones. A subclass sets `name`, `learn` and `transform`.

    It follows scikit-learn's conventions, so it works in `Pipeline` and `GridSearchCV`. Its
    dataclass fields are its options, and attributes that end in `_` are what it has learned.

    Example:
        >>> from calibrant import make_calibrator
        >>> fitted = make_calibrator("temperature").fit([[0, 10]] * 4, [1, 1, 1, 0])
        >>> fitted.predict_proba([[0, 10]]).round(2)
        array([[0.25, 0.75]])
    """

    classes_ = _Classes()

    @property
    def keeps_prediction(self) -> bool:
        """Whether the most probable class always stays the model's own."""
        return False

    @property
    def needs_features(self) -> bool:
        """Whether predicting takes features as well as logits."""
        return False

    def objection(self, sample: Sample) -> str | None:
        """Why this method does not suit the sample, if it does not."""
        return None

    def tuned(self, sample: Sample) -> Self:
        """A copy with any search for its own settings done, so that folds need not repeat it."""
        if type(self).settled is not Calibrator.settled:
            return self.settled(sample)
        return self.clone()

    def settled(self, sample: Sample) -> Self:
        """Another name for `tuned`. A subclass may override either."""
        overridden = type(self).settled is not Calibrator.settled
        return self.clone() if overridden else self.tuned(sample)

    def learn(self, sample: Sample) -> None:
        """Set the learned attributes, whose names end in `_`, from checked rows.

        Args:
            sample: The rows to learn from.
        """
        raise NotImplementedError

    def transform(self, logits: Array, features: Array | None) -> Array:
        """Calibrated logits for checked rows. A masked class stays at -inf.

        Args:
            logits: The model's logits, (n, K).
            features: Shape (n, D), if `needs_features`.
        """
        raise NotImplementedError

    def fit(
        self,
        logits: Any,
        labels: Any,
        features: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
    ) -> Self:
        """Learn from rows that the model was not trained on.

        Args:
            logits: Shape (n, K). A DataFrame's columns are matched by name from then on.
            labels: Positions from 0 to K - 1, or the names that a DataFrame's columns carry.
            features: Shape (n, D), for methods that need them.
            sample_weight: A weight of 2 counts as two rows, so weights say how much data there is.
            groups: Shape (n,). Rows with the same value stay in one fold of any cross-validation.
        """
        matrix = as_logits(logits)
        positions, classes = label_positions(labels, column_names(logits), matrix.shape)
        self.check_settings().fit_sample(
            Sample.of(matrix, positions, features, sample_weight, groups)
        )
        vars(self).pop("input_names_", None)
        names = {"logits": column_names(logits), "features": column_names(features)}
        if any(names.values()):
            self.input_names_ = names | {"classes": classes}
        return self

    def fit_sample(self, sample: Sample) -> Self:
        """Fit on rows that are already checked."""
        if reason := self.objection(sample):
            raise UnsuitableError(reason)
        self.learn(sample)
        self.n_classes_ = sample.classes
        return self

    def predict_logits(self, logits: Any, features: Any = None) -> Array:
        """Calibrated logits (n, K), whose softmax is `predict_proba`.

        Args:
            logits: The model's logits, (n, K).
            features: Shape (n, D), if `needs_features`.
        """
        self.check_fitted()
        matrix = as_logits(in_fitted_order(logits, self._names("logits")), self.n_classes_)
        if not self.needs_features:
            return self.transform(matrix, None)
        if features is None:
            raise InputError(
                "This calibrator was fitted on features as well as logits, so it needs the same "
                "features to predict. Pass them, or fit again with logits_only."
            )
        features = in_fitted_order(features, self._names("features"), "features")
        return self.transform(matrix, as_features(features, len(matrix)))

    def predict_proba(self, logits: Any, features: Any = None) -> Array:
        """Calibrated probabilities, (n, K).

        Args:
            logits: The model's logits, (n, K).
            features: Shape (n, D), if `needs_features`.
        """
        return softmax(self.predict_logits(logits, features))

    def predict(self, logits: Any, features: Any = None) -> Array:
        """Each row's most probable class, as the fit's labels named it.

        Args:
            logits: The model's logits, (n, K).
            features: Shape (n, D), if `needs_features`.
        """
        best = self.predict_logits(logits, features).argmax(axis=1)
        return np.array(classes)[best] if (classes := self._names("classes")) else best

    def score(
        self, logits: Any, labels: Any, sample_weight: Any = None, features: Any = None
    ) -> float:
        """Minus the NLL, for `GridSearchCV` to maximise. Accuracy would not see calibration.

        Args:
            logits: The model's logits, (n, K).
            labels: Shape (n,), named as in the fit.
            sample_weight: Shape (n,). A weight of 2 counts as two rows.
            features: Shape (n, D), if `needs_features`.
        """
        probabilities = self.predict_proba(logits, features)
        if classes := self._names("classes"):
            labels = match_labels(labels, list(map(str, classes)), len(probabilities))
        return -nll(probabilities, labels, sample_weight=sample_weight)

    def _names(self, part: str) -> list[Any] | None:
        return getattr(self, "input_names_", {}).get(part)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags

        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        tags.target_tags.required = True
        return tags


def as_masked_logits(probabilities: Array, original: Array) -> Array:
    """Logits for these probabilities that are -inf just where the original logits are."""
    xp = namespace_of(original)
    return xp.keep_masks(xp.log(xp.maximum(probabilities, _SMALLEST)), original)


def any_needs_features(calibrators: Iterable[Calibrator]) -> bool:
    """Every prediction asks this, so it avoids the overhead of a generator."""
    return any(map(_NEEDS_FEATURES, calibrators))


def plugins_in(part: Any) -> Iterator[Calibrator]:
    """The calibrators, within a fitted one, that are not built in.

    A built-in `transform` takes any array namespace, memory layout and thread. A plugin's may
    assume C-ordered NumPy arrays and one thread, even if it subclasses a built-in class.
    """
    if isinstance(part, Calibrator):
        if not type(part).__module__.startswith(f"{__package__}."):
            yield part
        part = vars(part)
    inner = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    for item in inner:
        yield from plugins_in(item)
