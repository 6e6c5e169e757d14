"""Calibrated probabilities, prediction sets and decisions from a classifier's logits.

>>> import calibrant
>>> logits, labels = calibrant.example_scores()
>>> bundle = calibrant.fit(logits, labels, classes=["cat", "dog", "fox"])
>>> bundle.predict([[9.0, 0.0, 0.0]]).label_names
['cat']
"""

from . import metrics
from .bundle import Bundle, Prediction
from .bundle.saving import save
from .calibrators import Calibrator, Sample, make_calibrator, register_calibrator
from .conformal import SetPredictor, make_conformal
from .core.arrays import logits_from_probabilities
from .core.errors import (
    CalibrantError,
    CalibrantWarning,
    ConfigError,
    InputError,
    NotFittedError,
    UnsuitableError,
)
from .decisions import Escalation, Novelty, adapt_to_prior
from .interface.example import example_scores
from .interface.functions import evaluate, fit, load, monitor
from .interface.results import Evaluation
from .lifecycle.check import Check
from .version import __version__ as __version__

__all__ = [
    "Bundle",
    "CalibrantError",
    "CalibrantWarning",
    "Calibrator",
    "Check",
    "ConfigError",
    "Escalation",
    "Evaluation",
    "InputError",
    "NotFittedError",
    "Novelty",
    "Prediction",
    "Sample",
    "SetPredictor",
    "UnsuitableError",
    "adapt_to_prior",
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
    "save",
]
