"""Measurements on real data. docs/benchmarks.md gives their commands and results."""
