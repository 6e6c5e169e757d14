"""Measures of probabilities. A flat array stands for the probability of class 1 of two."""

from .core.statistics.calibration import (
    CalibrationLine,
    adaptive_ece,
    calibration_line,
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
from .core.statistics.intervals import Interval, binomial_interval, interval, paired_interval
from .core.statistics.metrics import (
    accuracy,
    auc,
    average_precision,
    brier,
    class_coverage_gap,
    coverage,
    nll,
    size_stratified_gap,
)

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
