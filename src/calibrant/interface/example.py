"""Scores to try things on."""

import numpy as np

from ..core.numerics import Array


def example_scores(rows: int = 4000, classes: int = 3, seed: int = 0) -> tuple[Array, Array]:
    """Simulate an overconfident model, whose logits are calibrated once divided by 2.5.

    Args:
        rows: How many rows.
        classes: How many classes.
        seed: Another seed gives new rows from the same model.

    Returns:
        The logits, (rows, classes), and each row's label as a position.

    Example:
        >>> import calibrant
        >>> logits, labels = calibrant.example_scores(100)
        >>> logits.shape, sorted(set(labels.tolist()))
        ((100, 3), [0, 1, 2])
    """
    random = np.random.default_rng(seed)
    true = random.normal(0, 5, (rows, classes))
    return 2.5 * true, (true + random.gumbel(size=true.shape)).argmax(axis=1)
