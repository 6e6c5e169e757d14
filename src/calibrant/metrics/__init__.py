"""Measures of probabilities. A flat array stands for the probability of class 1 of two."""

from .calibration import (
    adaptive_ece,
    classwise_ece,
    cluster_ece,
    debiased_ece,
    ece,
    ece_floor,
    max_calibration_error,
    positive_class_ece,
    smooth_ece,
    soft_ece,
)
from .intervals import Interval, binomial_interval, interval, paired_interval
from .probabilities import accuracy, auc, average_precision, brier, nll
from .recalibration import CalibrationLine, calibration_line
from .sets import class_coverage_gap, coverage, size_stratified_gap

__all__ = [
    "CalibrationLine",
    "Interval",
    "accuracy",
    "adaptive_ece",
    "auc",
    "average_precision",
    "binomial_interval",
    "brier",
    "calibration_line",
    "class_coverage_gap",
    "classwise_ece",
    "cluster_ece",
    "coverage",
    "debiased_ece",
    "ece",
    "ece_floor",
    "interval",
    "max_calibration_error",
    "nll",
    "paired_interval",
    "positive_class_ece",
    "size_stratified_gap",
    "smooth_ece",
    "soft_ece",
]
