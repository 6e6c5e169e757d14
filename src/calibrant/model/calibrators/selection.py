"""Choosing and blending calibrators by their cross-validated loss."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from typing import NotRequired, TypedDict

import numpy as np

from ...core.errors import CalibrantWarning
from ...core.numerics import Array, at_labels, softmax
from ...core.statistics.calibration import Bins, equal_width
from ...core.statistics.sampling import Sampling
from .adaptive import LOG_LOSS_WEIGHT
from .base import Calibrator
from .sample import Sample

_BINS = 15
_SHARES = (1.0, 0.75, 0.5, 0.25)
# Rounds of greedy selection: first among methods that keep the predicted class, then among all that
# need only logits, and last among those that need features.
_KEEPING_ROUNDS, _PLAIN_ROUNDS, _FEATURE_ROUNDS = 2, 3, 3
_COST_OF_A_METHOD = 2.0  # in summed loss: on few rows, a chance gain must not win
# The standard errors that a gain must clear as well.
_NOISE, _NOISE_CHANGING_CLASS = 0.25, 1.0
_NOISE_WITH_FEATURES = 2.0  # `tuned` saw every fold
_COST_OF_FEATURES = 0.002  # of the loss: every caller would then have to supply them
_NEGLIGIBLE = 0.002  # of the loss


class MethodScore(TypedDict):
    """One method's mean held-out scores."""

    brier: float
    nll: float
    loss: float
    excess: float
    """Its loss beyond that of the choice."""
    error: float
    """The standard error of that."""
    ece: NotRequired[float]
    """That of its top class, in 15 bins. Earlier releases did not record it."""


class Selection(TypedDict):
    """What `auto` chose, and why."""

    weights: dict[str, float]
    scores: dict[str, MethodScore]
    reasons: list[str]
    skipped: dict[str, str]


@dataclass(frozen=True)
class HeldOut:
    """A method's predictions for rows that it had not seen, in the folds' order."""

    probabilities: Array
    labels: Array
    weights: Array
    groups: Array | None = None
    segments: Mapping[str, Array] = field(default_factory=dict)

    def ece(self) -> float:
        """The expected calibration error of their confidence."""
        predicted = self.probabilities.argmax(axis=1)
        confidence = at_labels(self.probabilities, predicted)
        bins = equal_width(confidence, _BINS)
        return Bins.of(bins, confidence, predicted == self.labels, self.weights).mean_gap()


def cross_validate(calibrator: Calibrator, sample: Sample, folds: int, seed: int) -> HeldOut:
    """Fit a copy without each fold, and predict that fold. Every method gets the same folds."""
    rows, predictions = [sample[:0]], [np.empty((0, sample.classes), np.float32)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CalibrantWarning)  # the fit on all rows gives these
        for train, held in sample.folds(folds, seed):
            logits = calibrator.clone().fit_sample(train).transform(held.logits, held.features)
            predictions.append(softmax(logits).astype(np.float32))
            rows.append(replace(held, logits=rows[0].logits, features=None))  # to free those
    return HeldOut(
        np.concatenate(predictions),
        np.concatenate([part.labels for part in rows]),
        np.concatenate([part.weights for part in rows]),
        np.concatenate(groups)
        if (groups := [p.groups for p in rows if p.groups is not None])
        else None,
        {name: np.concatenate([part.segments[name] for part in rows]) for name in sample.segments},
    )


class _Blends:
    """The held-out loss of any weighted average of some methods, at O(n) a blend."""

    def __init__(self, held_out: list[HeldOut]) -> None:
        labels, self.weights = held_out[0].labels, held_out[0].weights
        self._sampling = Sampling(self.weights, held_out[0].groups, are_counts=True)
        self.size = self._sampling.size(len(labels))
        matrices = [one.probabilities for one in held_out]
        self._true = np.array([at_labels(matrix, labels) for matrix in matrices], np.float64)
        self._products = np.empty((len(matrices), len(matrices), len(labels)))
        for i, j in combinations_with_replacement(range(len(matrices)), 2):
            product = np.einsum("ij,ij->i", matrices[i], matrices[j], dtype=np.float64)
            self._products[i, j] = self._products[j, i] = product

    def scores(self, blend: Array) -> tuple[Array, Array]:
        """Each row's Brier score and log loss."""
        true = blend @ self._true
        squares = np.tensordot(np.outer(blend, blend), self._products)
        return squares - 2 * true + 1, -np.log(np.maximum(true, 1e-37))

    def loss(self, blend: Array) -> Array:
        """Each row's loss: a proper score that sees both small errors and confident ones."""
        brier, log_loss = self.scores(blend)
        return brier + LOG_LOSS_WEIGHT * log_loss

    def gain(self, before: Array, after: Array) -> tuple[float, float]:
        """How much lower the mean loss is after, and that gain's standard error."""
        return self._sampling.mean_and_error(self.loss(before) - self.loss(after))

    def summary(self, blend: Array, chosen: Array) -> MethodScore:
        """Mean scores, and the excess loss over the chosen blend with its standard error."""
        brier, nll, loss = np.average([*self.scores(blend), self.loss(blend)], 1, self.weights)
        excess, error = self.gain(blend, chosen)
        return MethodScore(
            brier=float(brier), nll=float(nll), loss=float(loss), excess=excess, error=error
        )


def select(candidates: Mapping[str, Calibrator], held_out: Mapping[str, HeldOut]) -> Selection:
    """Greedy ensemble selection: start from a temperature, and move weight for clear gains only."""
    names = list(candidates)
    alone = dict(zip(names, np.eye(len(names)), strict=True))
    first = next((name for name in ("temperature", "identity") if name in alone), names[0])
    if not len(held_out[first].labels):
        reason = f"Kept {first}: there are too few distinct rows to compare methods."
        return {"weights": {first: 1.0}, "scores": {}, "reasons": [reason], "skipped": {}}

    blends = _Blends([held_out[name] for name in names])
    blend, reasons = alone[first], [f"Started from {first}."]
    plain = [name for name in names if not candidates[name].needs_features]
    keeping = [name for name in plain if candidates[name].keeps_prediction]
    featured = [name for name in names if name not in plain]
    rounds = [keeping] * _KEEPING_ROUNDS + [plain] * _PLAIN_ROUNDS + [featured] * _FEATURE_ROUNDS
    for pool in rounds:
        has_features = any(blend @ alone[name] for name in featured)
        moves = [(*_move(blends, blend, alone[n], candidates[n], has_features), n) for n in pool]
        merit, share, name = max(moves, default=(0, 0, ""), key=lambda move: (move[0], move[2]))
        if merit > 0:
            before, blend = blend, (1 - share) * blend + share * alone[name]
            gain, error = blends.gain(before, blend)
            move = f"Switched to {name}" if share == 1 else f"Blended in {share:.0%} of {name}"
            reasons.append(f"{move}, which lowered the held-out loss by {gain:.4f} ± {error:.4f}.")
    reasons.append("No further change gained enough to be worth making.")

    if "identity" in alone and blend @ alone["identity"] < 1:
        gain, error = blends.gain(alone["identity"], blend)
        loss = np.average(blends.loss(blend), weights=blends.weights)
        if gain + error < _NEGLIGIBLE * loss and blends.size * _NEGLIGIBLE >= 1:
            blend = alone["identity"]
            reasons.append("Went back to identity: the model's own probabilities are as good.")
    return {
        "weights": {name: float(share) for name, share in zip(names, blend, strict=True) if share},
        "scores": {
            name: {**blends.summary(alone[name], blend), "ece": held_out[name].ece()}
            for name in names
        },
        "reasons": reasons,
        "skipped": {},
    }


def _move(
    blends: _Blends, blend: Array, other: Array, one: Calibrator, has_features: bool
) -> tuple[float, float]:
    """The net gain of moving weight to another method, and the best share to move.

    A move is made only if its net gain is above 0. The cost of features is charged once, and
    decides whether to use them but not how much.
    """
    noise, cost = _NOISE if one.keeps_prediction or has_features else _NOISE_CHANGING_CLASS, 0.0
    if one.needs_features and not has_features:
        noise = _NOISE_WITH_FEATURES
        cost = _COST_OF_FEATURES * float(np.average(blends.loss(blend), weights=blends.weights))
    gains, surpluses = [], []
    for share in _SHARES:
        gain, error = blends.gain(blend, (1 - share) * blend + share * other)
        gain -= share * _COST_OF_A_METHOD / blends.size
        gains.append((gain, share))
        surpluses.append((gain - noise * error - cost, share))
    return max(gains) if one.needs_features and max(surpluses)[0] > 0 else max(surpluses)
