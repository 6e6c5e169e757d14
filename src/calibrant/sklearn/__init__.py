"""Calibrant as a scikit-learn classifier."""

from .classifier import CalibratedClassifier

__all__ = ["CalibratedClassifier"]
