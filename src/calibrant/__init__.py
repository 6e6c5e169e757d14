"""Calibrated probabilities, prediction sets and decisions from a classifier's logits.

>>> import calibrant
>>> fitted = calibrant.make_calibrator("temperature").fit([[0, 10]] * 4, [1, 1, 1, 0])
>>> fitted.predict_proba([[0, 10]]).round(2)
array([[0.25, 0.75]])
"""

from . import metrics
from .core.arrays import logits_from_probabilities
from .bundle.bundle import Bundle, Prediction
from .calibrators import Calibrator, Sample, make_calibrator, register_calibrator
from .conformal import SetPredictor, make_conformal
from .decisions import Escalation, Novelty, adapt_to_prior
from .core.errors import (
    CalibrantError,
    CalibrantWarning,
    ConfigError,
    InputError,
    NotFittedError,
    UnsuitableError,
)
from .bundle.saving import load, save

__version__ = "0.1.0"

__all__ = [
    "Bundle",
    "CalibrantError",
    "CalibrantWarning",
    "Calibrator",
    "ConfigError",
    "Escalation",
    "InputError",
    "NotFittedError",
    "Novelty",
    "Prediction",
    "Sample",
    "SetPredictor",
    "UnsuitableError",
    "adapt_to_prior",
    "load",
    "logits_from_probabilities",
    "make_calibrator",
    "make_conformal",
    "metrics",
    "register_calibrator",
    "save",
]
