"""Prediction sets with guaranteed coverage."""

from .nonconformity import SCORES
from .predictor import SetPredictor, make_conformal
from .threshold import conformal_threshold

__all__ = ["SCORES", "SetPredictor", "conformal_threshold", "make_conformal"]
