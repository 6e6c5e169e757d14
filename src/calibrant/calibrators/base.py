"""What every calibrator has in common."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..core.arrays import as_features, as_logits
from ..core.errors import InputError, UnsuitableError
from ..core.estimator import Estimator
from ..core.numerics import Array, softmax
from .sample import Sample

_SMALLEST = np.finfo(np.float64).tiny


@dataclass(eq=False, kw_only=True)
class Calibrator(Estimator):
    """Maps a model's logits to better ones. A subclass sets `name`, `learn` and `transform`."""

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

    def settled(self, sample: Sample) -> Self:
        """A copy with any search for its own settings done, so that folds need not repeat it."""
        return self.clone()

    def learn(self, sample: Sample) -> None:
        """Set the learned attributes, whose names end in `_`, from checked rows."""
        raise NotImplementedError

    def transform(self, logits: Array, features: Array | None) -> Array:
        """Calibrated logits for checked rows. A masked class stays at -inf."""
        raise NotImplementedError

    def fit(
        self, logits: Any, labels: Any, features: Any = None, sample_weight: Any = None
    ) -> Self:
        """Learn from held-out rows: logits (n, K), labels from 0 to K - 1, features (n, D).

        A weight of 2 counts as two rows, so weights also say how much data there is.
        """
        return self.check_settings().fit_sample(Sample.of(logits, labels, features, sample_weight))

    def fit_sample(self, sample: Sample) -> Self:
        """Fit on rows that are already checked."""
        if reason := self.objection(sample):
            raise UnsuitableError(reason)
        self.learn(sample)
        self.n_classes_ = sample.classes
        return self

    def predict_logits(self, logits: Any, features: Any = None) -> Array:
        """Calibrated logits (n, K), whose softmax is `predict_proba`."""
        self.check_fitted()
        matrix = as_logits(logits, self.n_classes_)
        if not self.needs_features:
            return self.transform(matrix, None)
        if features is None:
            raise InputError(
                "This calibrator was fitted on features as well as logits, so it needs the same "
                "features to predict. Pass them, or fit again with logits_only."
            )
        return self.transform(matrix, as_features(features, len(matrix)))

    def predict_proba(self, logits: Any, features: Any = None) -> Array:
        """Calibrated probabilities, (n, K)."""
        return softmax(self.predict_logits(logits, features))


def as_masked_logits(probabilities: Array, original: Array) -> Array:
    """Logits for these probabilities that are -inf just where the original logits are."""
    return np.where(original == -np.inf, -np.inf, np.log(np.maximum(probabilities, _SMALLEST)))
