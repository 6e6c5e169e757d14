"""From the scores, labels and features that users give, to checked arrays."""
