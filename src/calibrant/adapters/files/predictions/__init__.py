"""A table of a model's scores, as rows: its layout, classes, labels and features."""
