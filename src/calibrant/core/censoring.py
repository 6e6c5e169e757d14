"""What a class is given when it is outside a language model's top k."""

import numpy as np

from .numerics import Array

SHARE_OF_THE_BOUND = 0.25  # the rest of the mass may belong to tokens of no class
NOT_SHOWN = -9999  # what APIs write for it, where JSON has no -inf
LEAST_MASS = 1e-6  # less than this cannot be told from rounding


def uncensored(logs: Array, shown: tuple[Array, Array] | None = None) -> Array:
    """Fill in the log-probabilities that are NaN or -inf. A row with none becomes even.

    A missing class is less likely than any that is shown, and the missing ones together have at
    most the mass left over. `shown` is each row's smallest and total probability, if more was
    shown than the classes.

    >>> np.exp(uncensored(np.log([[0.6, 0.3, np.nan, np.nan]]))).round(4)
    array([[0.6   , 0.3   , 0.0125, 0.0125]])
    """
    is_missing = ~(logs > NOT_SHOWN)
    if not is_missing.any():
        return logs
    shares = np.exp(np.where(is_missing, -np.inf, logs).astype(np.float64))
    smallest, total = shown or (
        shares.min(axis=1, where=~is_missing, initial=1),
        shares.sum(axis=1),
    )
    left = np.maximum(1 - total, LEAST_MASS) / is_missing.sum(axis=1).clip(1)
    bound = np.minimum(smallest, left).clip(np.finfo(np.float64).tiny)
    return np.where(is_missing, np.log(SHARE_OF_THE_BOUND * bound)[:, None], logs)
