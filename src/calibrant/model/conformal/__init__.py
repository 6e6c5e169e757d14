"""Conformal prediction: sets of labels with guaranteed coverage."""
