"""Fitting a bundle on labelled rows: splitting, choosing a calibrator, and setting thresholds."""
