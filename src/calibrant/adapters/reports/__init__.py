"""Plots, HTML pages and terminal text. They present results that are computed elsewhere."""
