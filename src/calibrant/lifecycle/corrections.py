"""Correcting probabilities online: maps with short and long memories, blended by their record.

Each is a scale and a bias per class, as Platt's is for two classes (Gupta and Ramdas 2023).
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ..bundle.steering import corrected
from ..calibrators.solvers import lbfgs
from ..core.numerics import Array, at_labels, log_softmax, row_max, row_sum

HALF_LIVES = (100, 500, 2000, 8000)
"""In labels. A further candidate, the first, makes no correction."""

_SCALE_SPREAD, _BIAS_SPREAD = 0.4, 0.7  # of the prior, which is centred on no correction
_LEAST_SCALE = 0.05
_NEGLIGIBLE = 0.005
_LOSS_HALF_LIFE, _LEARNING_RATE = 4000, 0.2
_HEAD_START = 5  # nats, for making no correction
_CURRENT = 400  # labels


@dataclass(frozen=True)
class Observed:
    """Labelled rows under the fitted calibrator."""

    log_probabilities: Array
    labels: Array
    weights: Array
    """They sum to the number of independent rows that these are worth."""
    ages: Array
    """How many labels have come in later periods."""

    def __getitem__(self, rows: Array) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def loss(self, correction: Array) -> float:
        """The total log loss."""
        logits = corrected(self.log_probabilities, correction)
        return float(-self.weights @ at_labels(log_softmax(logits), self.labels))


class Blend(NamedTuple):
    """The correction to serve, and what it was blended from."""

    correction: Array
    candidates: Array
    losses: Array


def relearned(
    rows: Observed, is_new: Array, is_held: Array, before: Blend | None, keep_prediction: bool
) -> Blend:
    """Score the candidates on the new rows, and only then let them learn from those.

    That alone would follow a sudden shift one batch late. So a large batch, or the first, also
    scores them on the `is_held` half of the newest rows, after they have learned from the rest.
    Late labels for older rows are learned from, but say nothing of which candidate suits today.
    """
    is_current = rows.ages < _CURRENT
    new, is_held = rows[is_new & is_current], is_held & is_current
    candidates = np.zeros((len(HALF_LIVES) + 1, rows.log_probabilities.shape[1] + 1))
    losses = _HEAD_START * (np.arange(len(candidates)) > 0.0)
    if before is not None:
        candidates, fading = before.candidates, 0.5 ** (len(new.labels) / _LOSS_HALF_LIFE)
        losses = losses + fading * (before.losses - losses) + [new.loss(c) for c in candidates]
    evidence = losses
    if before is None or is_new.sum() >= _CURRENT:
        halfway = _refitted(rows[~is_held], candidates, keep_prediction)
        evidence = losses + [rows[is_held].loss(one) for one in halfway]
    candidates = _refitted(rows, candidates, keep_prediction)
    trust = np.exp(_LEARNING_RATE * (evidence.min() - evidence))
    return Blend(trust @ candidates / trust.sum(), candidates, losses - losses.min())


def _refitted(rows: Observed, candidates: Array, keep_prediction: bool) -> Array:
    fitted = [
        _fit(rows, half_life, start, keep_prediction)
        for half_life, start in zip(HALF_LIVES, candidates[1:], strict=True)
    ]
    return np.array([candidates[0], *fitted])


def _fit(rows: Observed, half_life: float, start: Array, keep_prediction: bool) -> Array:
    """The most probable correction. A scale alone never changes the predicted class."""
    fading = 0.5 ** (rows.ages / half_life)
    rows, fading = rows[fading > _NEGLIGIBLE], fading[fading > _NEGLIGIBLE]
    logs, weights, classes = rows.log_probabilities, rows.weights * fading, len(start) - 1
    observed = np.append(
        weights @ at_labels(logs, rows.labels), np.bincount(rows.labels, weights, classes)
    )
    precision = np.append(_SCALE_SPREAD, np.full(classes, _BIAS_SPREAD)) ** -2.0
    is_free, total = np.append(True, np.full(classes, not keep_prediction)), weights.sum() + 1

    def objective(correction: Array) -> tuple[float, Array]:
        logits = corrected(logs, correction)
        top = row_max(logits)
        mass = np.exp(logits - top[:, None])
        sums = row_sum(mass)
        shares = weights / sums
        expected = np.append(shares @ row_sum(mass * logs), shares @ mass)
        loss = weights @ (top + np.log(sums)) - observed @ correction - observed[0]
        gradient = expected - observed + precision * correction
        return (loss + precision @ correction**2 / 2) / total, is_free * gradient / total

    lowest = np.append(_LEAST_SCALE - 1, np.full(classes, -np.inf))
    return lbfgs(objective, start, 100, name=None, tolerance=1e-7, lowest=lowest)
