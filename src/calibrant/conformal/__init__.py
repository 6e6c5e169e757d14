"""Prediction sets with guaranteed coverage."""

from .predictor import SetPredictor, make_conformal
from .nonconformity import SCORES
from .threshold import conformal_threshold

__all__ = ["SCORES", "SetPredictor", "conformal_threshold", "make_conformal"]
