"""Plots, pages and sentences. They show what was computed elsewhere, and compute nothing."""
