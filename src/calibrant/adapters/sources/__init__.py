"""Getting logits, labels and features from a model and its data, or from a predictions file.

A model's library is imported only when the model runs.
"""
