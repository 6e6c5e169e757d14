"""Estimates of a bundle's performance from no labels or few, and which rows to label."""
