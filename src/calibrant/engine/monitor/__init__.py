"""Testing production's rows for drift, and their labels for bias and degradation."""
