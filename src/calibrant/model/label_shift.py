"""Label shift: adapting probabilities to new class priors, without labels."""

from typing import Any

import numpy as np

from ..core.errors import InputError, warn
from ..core.inputs.arrays import as_numbers, as_probabilities
from ..core.numerics import Array, row_sum

_MAX_STEPS = 2000


def _as_prior(values: Any, classes: int) -> Array:
    prior = as_numbers(values, "source_prior").astype(np.float64)
    if prior.shape != (classes,) or not (np.isfinite(prior) & (prior > 0)).all():
        raise InputError(
            f"source_prior must be {classes} numbers above 0: each class's share or count in the "
            "calibrator's fit rows. Add 1 to every count if a class has none."
        )
    return prior / prior.sum()


def estimate_prior(probabilities: Any, source_prior: Any) -> Array:
    """The class priors of these rows, by expectation maximisation (Saerens et al. 2002).

    One pseudo-count, shared as the source priors are, keeps every class above zero.
    """
    matrix = as_probabilities(probabilities).astype(np.float64, copy=False)
    source = prior = _as_prior(source_prior, matrix.shape[1])
    for _ in range(_MAX_STEPS):
        ratio, before = prior / source, prior
        prior = (ratio * ((1 / (matrix @ ratio)) @ matrix) + source) / (len(matrix) + 1)
        if np.abs(prior - before).max() < 1e-7:
            return prior
    warn(f"The estimate of the class priors did not converge in {_MAX_STEPS} steps.")
    return prior


def adapt_to_prior(probabilities: Any, source_prior: Any) -> Array:
    """Estimate the rows' class priors, and return their probabilities under those, (n, K).

    It assumes label shift, where only the priors have changed. It works best after a calibrator
    with a bias per class, such as `vector`.

    Args:
        probabilities: Calibrated. Shape (n, K), or (n,) for class 1 of two.
        source_prior: Each class's share or count in that calibrator's fit rows, (K,). All must be
            above 0.

    Example:
        >>> from calibrant import adapt_to_prior
        >>> rows = [[0.9, 0.1]] * 700 + [[0.1, 0.9]] * 300
        >>> adapt_to_prior(rows, [0.5, 0.5])[0].round(2)
        array([0.96, 0.04])
    """
    matrix = as_probabilities(probabilities)
    ratio = estimate_prior(matrix, source_prior) / _as_prior(source_prior, matrix.shape[1])
    adapted = matrix * ratio
    return adapted / row_sum(adapted)[:, None]
