"""Calibrating each label of a multi-label model, by hierarchical logistic regression.

All labels share one map from a label's logit, and the row's other logits, to its log-odds. Each
label departs from that map by coefficients with a normal prior, whose variances are estimated from
all the labels (empirical Bayes, by the updates of MacKay 1992). So a common label gets a map of its
own, and a rare one stays near the shared map.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...core.errors import InputError
from ...core.estimator import setting, whole
from ...core.inputs.arrays import Origin, as_numbers, as_weights
from ...core.inputs.multilabel import MultilabelMatcher, label_logits
from ...core.namespace import namespace_of
from ...core.numerics import Array, row_blocks, sigmoid
from ...core.rows import NO_LABEL
from ...core.statistics.metrics import label_losses
from .base import Calibrator
from .selection import Selection

METHOD = "structured"
"""The one of `fit.methods` that this stands for, since that too shrinks each class's own map."""

_OWN = 5  # how many of the terms have a coefficient for each label
_MOST_CELLS = 1_000_000
_SHARED_PRECISION = 0.1
_PRIOR_SPREAD = 0.25  # of a label's coefficients, with the weight of half a label
_STEPS, _STEPS_AT_FIRST_SPREAD = 30, 4


def _terms(logits: Array) -> list[Array]:
    """What the log-odds are linear in, after a constant. Each is (n, K), or (n, 1) for a row's."""
    xp = namespace_of(logits)
    logits = xp.float64(logits)
    squashed, gentle, own = xp.arcsinh(logits), xp.arcsinh(logits / 4), xp.sigmoid(logits)
    return [
        gentle,
        xp.log(1 + xp.sum(own)[:, None] - own),
        xp.sum(squashed)[:, None] / logits.shape[1],
        xp.row_max(squashed)[:, None],
        squashed,
        xp.maximum(gentle, 0.0),  # since high logits are often overconfident where low ones are not
        xp.clip(logits, -40.0, 40.0),
    ]


@dataclass(eq=False, kw_only=True)
class MultilabelScaling(Calibrator):
    """Gives each label's calibrated log-odds, from all of the row's logits."""

    name = "multilabel"

    seed: int = setting(0, whole(0))

    @property
    def chosen(self) -> str:
        """The method's name in `fit.methods`, as `Auto` gives its choice."""
        return f"{METHOD} (multi-label)"

    @property
    def selection_(self) -> Selection:
        """The same as `Auto`'s, though there was nothing to choose from."""
        reason = "The labels share one logistic map, and each departs from it as its rows allow."
        return {"weights": {METHOD: 1.0}, "scores": {}, "reasons": [reason], "skipped": {}}

    def fit(
        self,
        logits: Any,
        labels: Any,
        features: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
    ) -> Self:
        """Learn from logits and a matrix of 0, 1 and NaN. Features and groups are not used."""
        matrix = _checked(logits)
        weights = as_weights(sample_weight, len(matrix))
        return self.learn_labels(matrix, _indicators(labels, matrix), weights)

    def learn_labels(self, logits: Array, indicators: Array, weights: Array | None) -> Self:
        """Fit on rows that are already checked."""
        if not ((indicators == 1).any() and (indicators == 0).any()):
            raise InputError(
                "The fit rows need some labels that apply and some that do not. Give more rows."
            )
        cells = _Cells.of(logits, indicators, weights, self.seed)
        centre, scale = cells.standardise()
        standard = cells.fit() / scale
        standard[:, 0] -= standard @ centre
        self.weights_, self.n_classes_ = np.ascontiguousarray(standard.T), logits.shape[1]
        return self

    def transform(self, logits: Array, features: Array | None) -> Array:
        xp = namespace_of(logits)

        def log_odds(rows: slice) -> Array:
            total = xp.asarray(self.weights_[0])
            for term, weights in zip(_terms(logits[rows]), self.weights_[1:], strict=True):
                total = term * xp.asarray(weights) + total
            return total

        return xp.by_blocks(log_odds, logits.shape)

    def predict_logits(self, logits: Any, features: Any = None) -> Array:
        """Each label's calibrated log-odds, (n, K)."""
        self.check_fitted()
        if (matrix := _checked(logits)).shape[1] != self.n_classes_:
            raise InputError(
                f"logits have {matrix.shape[1]} columns, but the fit saw {self.n_classes_}."
            )
        return self.transform(matrix, None)

    def predict_proba(self, logits: Any, features: Any = None) -> Array:
        """Each label's calibrated probability, (n, K)."""
        return sigmoid(self.predict_logits(logits))

    def predict(self, logits: Any, features: Any = None) -> Array:
        """Whether each label is more likely than not, (n, K)."""
        return self.predict_logits(logits) >= 0

    def score(
        self, logits: Any, labels: Any, sample_weight: Any = None, features: Any = None
    ) -> float:
        """Minus the NLL of a row's known labels."""
        calibrated = self.predict_logits(logits)
        losses = label_losses(calibrated, _indicators(labels, calibrated))
        return -float(np.average(losses, weights=as_weights(sample_weight, len(losses))))


def _checked(logits: Any) -> Array:
    return label_logits(as_numbers(logits, "logits"), "logits", Origin("logits"))


def _indicators(labels: Any, logits: Array) -> Array:
    with Origin("labels").locating():
        return MultilabelMatcher(list(map(str, range(logits.shape[1])))).indicators(labels)


@dataclass
class _Cells:
    """Pairs of a row and a known label, in the order of the labels."""

    terms: Array
    applies: Array
    weights: Array
    ends: Array
    """Where each label's cells end."""

    @classmethod
    def of(cls, logits: Array, indicators: Array, weights: Array | None, seed: int) -> Self:
        """If they are many, a weighted sample that favours the positives and the near misses."""
        random, blocks, parts = np.random.default_rng(seed), row_blocks(logits.shape), []
        positives, negatives = (np.count_nonzero(indicators == value) for value in (1, 0))
        mass = sum(sigmoid(logits[rows])[indicators[rows] == 0].sum() for rows in blocks) + 1e-9
        for rows in blocks:
            truth, chances = indicators[rows], np.ones(logits[rows].shape)
            if positives + negatives > _MOST_CELLS:
                of_negative = (1 / negatives + sigmoid(logits[rows]) / mass) / 2
                chances = np.where(truth == 1, 1 / positives, of_negative) * _MOST_CELLS / 2
            kept = np.nonzero((truth != NO_LABEL) & (random.random(truth.shape) < chances))
            terms = [np.ones(1), *_terms(logits[rows])]
            chosen = np.column_stack([np.broadcast_to(one, truth.shape)[kept] for one in terms])
            own = 1 if weights is None else weights[rows][kept[0]]
            parts.append((chosen, truth[kept], own / chances[kept].clip(0, 1), kept[1]))
        *columns, labels = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(labels, kind="stable")
        chosen, applies, own_weights = (column[order] for column in columns)
        ends = np.cumsum(np.bincount(labels, minlength=logits.shape[1]))
        return cls(chosen, applies, own_weights, ends)

    def standardise(self) -> tuple[Array, Array]:
        """Scale the terms in place by their mean and deviation where the labels are decided.

        A label's bias and its slope are then nearly independent, as their prior takes them to be.
        """
        own = sigmoid(self.terms[:, -1])
        shares = sum(
            part / (part.sum() + 1e-300)
            for part in (self.weights * self.applies, self.weights * own * (1 - own))
        )
        centre = np.average(self.terms, axis=0, weights=shares)
        scale = np.sqrt(np.average((self.terms - centre) ** 2, axis=0, weights=shares))
        centre[0], scale = 0, np.where(scale > 1e-6, scale, 1)
        self.terms = (self.terms - centre) / scale
        return centre, scale

    def fit(self) -> Array:
        """Each label's coefficients, (K, terms), by Newton's method with a line search."""
        shared, own = np.zeros(self.terms.shape[1]), np.zeros((len(self.ends), _OWN))
        precision = np.full(_OWN, 4.0)
        for step in range(_STEPS):
            gradients, hessians = self._derivatives(_joined(shared, own))
            # The labels are independent given the shared map, so each block is solved alone.
            coupling, pull = hessians[:, :_OWN], gradients[:, :_OWN] + precision * own
            covariance = np.linalg.inv(coupling[:, :, :_OWN] + np.diag(precision))
            response = covariance @ coupling
            curvature = hessians.sum(axis=0) - np.einsum("kof,kog->fg", coupling, response)
            slope = gradients.sum(axis=0) - np.einsum("kof,ko->f", response, pull)
            move = np.linalg.solve(
                curvature + _SHARED_PRECISION * np.eye(len(shared)),
                slope + _SHARED_PRECISION * shared,
            )
            own_move = np.einsum("kab,kb->ka", covariance, pull) - response @ move
            before = self._loss(shared, own, precision)
            for rate in 0.5 ** np.arange(20):
                if (
                    after := self._loss(shared - rate * move, own - rate * own_move, precision)
                ) <= before:
                    shared, own = shared - rate * move, own - rate * own_move
                    break
            if step >= _STEPS_AT_FIRST_SPREAD:
                determined = (1 - precision * np.einsum("kaa->ka", covariance)).sum(axis=0)
                precision = (determined + 0.5) / ((own**2).sum(axis=0) + 0.5 * _PRIOR_SPREAD**2)
            if step > _STEPS_AT_FIRST_SPREAD + 1 and before - after < 1e-3:
                break
        return _joined(shared, own)

    def _by_label(self, values: Array) -> list[Array]:
        return np.split(values, self.ends[:-1])

    def _log_odds(self, coefficients: Array) -> Array:
        return np.concatenate(list(map(np.matmul, self._by_label(self.terms), coefficients)))

    def _loss(self, shared: Array, own: Array, precision: Array) -> float:
        log_odds = self._log_odds(_joined(shared, own))
        prior = _SHARED_PRECISION * shared @ shared + (precision * own**2).sum()
        return self.weights @ (np.logaddexp(0, log_odds) - self.applies * log_odds) + prior / 2

    def _derivatives(self, coefficients: Array) -> tuple[Array, Array]:
        chances = sigmoid(self._log_odds(coefficients))
        errors, curves = (
            self.weights * v for v in (chances - self.applies, chances * (1 - chances))
        )
        parts = zip(*map(self._by_label, (self.terms, errors, curves)), strict=True)
        found = [(error @ terms, terms.T * curve @ terms) for terms, error, curve in parts]
        gradients, hessians = map(np.array, zip(*found, strict=True))
        return gradients, hessians


def _joined(shared: Array, own: Array) -> Array:
    return shared + np.pad(own, ((0, 0), (0, len(shared) - _OWN)))
