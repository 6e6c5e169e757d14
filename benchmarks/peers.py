"""The same work as in speed.py, through each peer's own interface. peers.txt lists them."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from calibrant import metrics
from calibrant.core.numerics import Array

from .common import simulate

Answer = Callable[[], float]


def new_nll(predict: Callable[[Array], Any], classes: int) -> float:
    """The NLL of a fitted calibrator on rows that it has not seen."""
    logits, labels = simulate(5000, classes, seed=1)
    return metrics.nll(predict(logits), labels)


class Logits(ClassifierMixin, BaseEstimator):
    """A classifier whose input is its own logits, for libraries that want a model."""

    def fit(self, logits: Array, labels: Any = None) -> Self:
        self.classes_ = np.arange(logits.shape[1])
        return self

    def decision_function(self, logits: Array) -> Array:
        return logits

    def predict(self, logits: Array) -> Array:
        return logits.argmax(axis=1)

    def predict_proba(self, logits: Array) -> Array:
        from scipy.special import softmax

        return softmax(logits.astype(np.float64), axis=1)


def sklearn_temperature(logits: Array, labels: Array) -> Answer:
    """Scikit-learn's temperature scaling."""
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.frozen import FrozenEstimator

    model = CalibratedClassifierCV(FrozenEstimator(Logits().fit(logits)), method="temperature")
    model.fit(logits, labels)
    return lambda: new_nll(model.predict_proba, logits.shape[1])


def probmetrics(method: str, logits: Array, labels: Array) -> Answer:
    """One of probmetrics' calibrators."""
    import torch
    from probmetrics.calibrators import get_calibrator
    from probmetrics.distributions import CategoricalLogits

    scores, calibrator = CategoricalLogits(torch.from_numpy(logits)), get_calibrator(method)
    calibrator.fit_torch(scores, torch.from_numpy(labels))

    def predict(new: Array) -> Any:
        return calibrator.predict_proba_torch(CategoricalLogits(torch.from_numpy(new))).get_probs()

    return lambda: new_nll(predict, logits.shape[1])


def torchcp(score: str, logits: Array, labels: Array) -> Answer:
    """TorchCP's split predictor."""
    import torch
    from torchcp.classification import score as scores
    from torchcp.classification.predictor import SplitPredictor

    options = {"penalty": 0.2, "kreg": 2} if score == "RAPS" else {}
    predictor, tensor = SplitPredictor(getattr(scores, score)(**options)), torch.from_numpy(logits)
    predictor.calculate_threshold(tensor, torch.from_numpy(labels), alpha=0.1)
    members = predictor.predict_with_logits(tensor)
    return lambda: metrics.coverage(members.bool(), labels)


def mapie_aps(logits: Array, labels: Array) -> Answer:
    """MAPIE's randomised APS."""
    from mapie.classification import SplitConformalClassifier

    model = SplitConformalClassifier(Logits().fit(logits), 0.9, "aps", prefit=True, random_state=0)
    randomised = {"include_last_label": "randomized"}
    _, members = model.conformalize(logits, labels).predict_set(logits, randomised)
    return lambda: metrics.coverage(members[:, :, 0].astype(bool), labels)


def torchmetrics_ece(logits: Array, labels: Array) -> Answer:
    """Torchmetrics' calibration error."""
    import torch
    from torchmetrics.functional.classification import multiclass_calibration_error

    tensors = torch.from_numpy(logits), torch.from_numpy(labels)
    return partial(float, multiclass_calibration_error(*tensors, logits.shape[1]))
