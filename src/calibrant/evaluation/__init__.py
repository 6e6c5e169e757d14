"""Figures for a model and a bundle on test rows, as plain data."""

from .figures import probability_figures
from .summary import evaluate, headline

__all__ = ["evaluate", "headline", "probability_figures"]
