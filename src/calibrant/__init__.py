"""Calibrated probabilities, prediction sets and decisions from a classifier's logits.

>>> import calibrant
>>> logits, labels = calibrant.example_scores()
>>> bundle = calibrant.fit(logits, labels, classes=["cat", "dog", "fox"])
>>> bundle.predict([[9.0, 0.0, 0.0]]).label_names
['cat']
"""

from . import metrics
from .api.comparison import Comparison, compare
from .api.estimates import estimate, sample
from .api.functions import evaluate, example_scores, fit, load, monitor
from .api.results import Evaluation
from .core.errors import (
    CalibrantError,
    CalibrantWarning,
    ConfigError,
    InputError,
    NotFittedError,
    UnsuitableError,
)
from .core.inputs.arrays import logits_from_probabilities
from .engine.estimates.figures import Estimate
from .engine.monitor.check import Check
from .model.bundle.bundle import Bundle
from .model.bundle.guard import Guard
from .model.bundle.prediction import MultilabelPrediction, Prediction
from .model.bundle.saving import save
from .model.calibrators import make_calibrator, register_calibrator
from .model.calibrators.base import Calibrator
from .model.calibrators.sample import Sample
from .model.conformal.predictor import SetPredictor, make_conformal
from .model.label_shift import adapt_to_prior
from .model.promises.accepted_error import Escalation
from .model.promises.false_alarms import Novelty
from .version import __version__ as __version__

__all__ = [
    "Bundle",
    "CalibrantError",
    "CalibrantWarning",
    "Calibrator",
    "Check",
    "Comparison",
    "ConfigError",
    "Escalation",
    "Estimate",
    "Evaluation",
    "Guard",
    "InputError",
    "MultilabelPrediction",
    "NotFittedError",
    "Novelty",
    "Prediction",
    "Sample",
    "SetPredictor",
    "UnsuitableError",
    "adapt_to_prior",
    "compare",
    "estimate",
    "evaluate",
    "example_scores",
    "fit",
    "load",
    "logits_from_probabilities",
    "make_calibrator",
    "make_conformal",
    "metrics",
    "monitor",
    "register_calibrator",
    "sample",
    "save",
]
