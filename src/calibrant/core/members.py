"""Several answers for each row, from an ensemble's members or from passes with dropout on."""

import numpy as np

from .numerics import Array, free_energy, softmax

DISAGREEMENT = "disagreement"


def averaged(logits: Array) -> tuple[Array, Array]:
    """From (n, members, K), the logits of the mean probabilities, and each row's disagreement.

    The logits keep the members' mean energy. The disagreement is the mutual information, in nats:
    the entropy of the mean, less the mean of the members' entropies.

    >>> logits, disagreement = averaged(np.log([[[0.9, 0.1], [0.1, 0.9]]]))
    >>> np.exp(logits).round(2), disagreement.round(2)
    (array([[0.5, 0.5]], dtype=float32), array([0.37], dtype=float32))
    """
    each = logits.reshape(-1, logits.shape[2]).astype(np.float64)
    energies = free_energy(each)[:, None]
    logs = (each + energies).reshape(logits.shape)
    mean = np.logaddexp.reduce(logs, axis=1) - np.log(logits.shape[1])
    spread = _entropy(np.exp(mean)) - _entropy(softmax(each).reshape(logits.shape)).mean(axis=1)
    level = energies.reshape(len(logits), -1).mean(axis=1, keepdims=True)
    return (mean - level).astype(np.float32), spread.clip(0).astype(np.float32)


def with_disagreement(features: Array | None, disagreement: Array) -> Array:
    """The features, with the disagreement as the last one."""
    return disagreement[:, None] if features is None else np.column_stack([features, disagreement])


def _entropy(probabilities: Array) -> Array:
    return -(probabilities * np.log(probabilities.clip(1e-300))).sum(axis=-1)
