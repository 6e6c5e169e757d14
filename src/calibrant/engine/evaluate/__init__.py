"""Evaluating a bundle: each row's outcome, the metrics and groups over them, and the verdict."""
