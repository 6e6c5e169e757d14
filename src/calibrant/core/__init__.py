"""Layer 1: rows, checked inputs, arithmetic, statistics and errors."""
