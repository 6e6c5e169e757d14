"""The labelled rows that a calibrator learns from, and their folds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ...core.errors import InputError, counted, warn
from ...core.hashing import hash_rows, hash_text, scramble, uniform
from ...core.inputs.arrays import as_labels, as_logits, as_names, as_weights
from ...core.inputs.features import as_features
from ...core.inputs.score_kinds import warn_if_probabilities
from ...core.numerics import Array, at_labels


@dataclass(frozen=True)
class Sample:
    """Checked arrays, in which every weight is positive and no label's class is masked.

    A calibrator's `learn` is given one. The constructor checks nothing, so make your own with `of`.

    Args:
        logits: Shape (n, K).
        labels: Shape (n,). Positions from 0 to K - 1.
        weights: Shape (n,). A weight of 2 counts as two rows.
        features: Shape (n, D), if there are any.
        groups: A hash of each row's group, if they come in groups.
        segments: Each row's value in every named segment, as text. `auto` corrects by them.

    Example:
        >>> from calibrant import Sample
        >>> sample = Sample.of([[2.0, -1.0], [-1.0, 3.0]], [0, 1], weights=[1, 2])
        >>> len(sample), sample.size, sample.classes
        (2, 3.0, 2)
    """

    logits: Array
    labels: Array
    weights: Array
    features: Array | None = None
    groups: Array | None = None
    segments: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        logits: Any,
        labels: Any,
        features: Any = None,
        weights: Any = None,
        groups: Any = None,
        segments: Mapping[str, Any] | None = None,
    ) -> Self:
        """Check a user's arrays, and warn of what looks wrong in them.

        Args:
            logits: Shape (n, K).
            labels: Shape (n,). Positions from 0 to K - 1.
            features: Shape (n, D), if there are any.
            weights: Shape (n,). Rows of weight 0 are left out. By default each weighs 1.
            groups: Shape (n,). Rows with the same value stay in one fold.
            segments: Each segment's values, (n,), by its name.
        """
        matrix = as_logits(logits)
        rows, classes = matrix.shape
        sample = cls(
            matrix,
            as_labels(labels, rows, classes),
            as_weights(weights, rows),
            None if features is None else as_features(features, rows),
            None if groups is None else hash_text(as_names(groups, "groups", rows)),
            {name: as_names(values, name, rows) for name, values in (segments or {}).items()},
        )
        warn_if_probabilities(matrix)
        return sample._usable()

    def _usable(self) -> Self:
        masked = at_labels(self.logits, self.labels) == -np.inf
        keep = ~masked & (self.weights > 0)
        advice = (
            "If the logits are logs of probabilities, use logits_from_probabilities. If they are "
            "a language model's top k, give them as log-probabilities, which keeps such rows."
        )
        if not keep.any():
            raise InputError(f"Every row's label has a logit of -inf. {advice}")
        if masked.any():
            warn(
                f"Left out {counted(masked.sum(), 'row')} whose label has a logit of -inf, the "
                f"first being row {masked.argmax()}. {advice}"
            )
        absent = np.setdiff1d(np.arange(self.classes), self.labels[keep])
        if len(absent):
            warn(
                f"{len(absent)} of {self.classes} classes have no fit row, the first being column "
                f"{absent[0]}. They keep their columns, but their probabilities are unchecked."
            )
        return self if keep.all() else self[keep]

    @property
    def classes(self) -> int:
        """The number of classes."""
        return self.logits.shape[1]

    @property
    def size(self) -> float:
        """The number of rows, counting each by its weight."""
        return float(self.weights.sum())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Array) -> Self:
        arrays = {name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays, segments={c: v[rows] for c, v in self.segments.items()})

    def merged(self) -> Self:
        """Each distinct row once, with its total weight, in an order that its values decide.

        A non-convex optimisation magnifies rounding. This gives it the same arrays however
        the rows were ordered, and whether they were repeated or weighted.
        """
        keys = hash_rows(self.logits) ^ scramble(self.labels)
        if self.features is not None:
            keys ^= scramble(hash_rows(self.features))
        if self.groups is not None:
            keys ^= scramble(scramble(self.groups))
        for name in sorted(self.segments):
            keys = scramble(keys) ^ hash_text(self.segments[name])
        _, first, copies = np.unique(keys, return_index=True, return_inverse=True)
        return replace(self[first], weights=np.bincount(copies, self.weights))

    def folds(self, count: int, seed: int) -> Iterator[tuple[Self, Self]]:
        """Yield the training and held-out rows of each fold that has both."""
        shares = self._fold_weights(count, seed)
        for fold, held in enumerate(shares.T):
            rest = np.delete(shares, fold, axis=1).sum(axis=1)
            if held.any() and rest.any():
                yield self._weighted(rest), self._weighted(held)

    def _weighted(self, weights: Array) -> Self:
        return replace(self, weights=weights)[weights > 0]

    def _fold_weights(self, count: int, seed: int) -> Array:
        """Each row's weight in each fold, (n, count), with classes spread evenly.

        Rows with the same logits and label count as duplicates, and stay together so that none is
        tested on itself. Where the same logits come with different labels the model has few
        distinct outputs, so those rows are separate cases and are assigned at random.
        A group always stays together.
        """
        units = hash_rows(self.logits) if self.groups is None else self.groups
        keys, first, group = np.unique(units, True, True)
        dealt = np.lexsort((uniform(keys, seed), self.labels[first])).argsort() % count
        shares = np.eye(count)[dealt[group]] * self.weights[:, None]
        if self.groups is not None:
            return shares

        separate = np.bincount(group, self.labels != self.labels[first][group])[group] > 0
        cases = np.ceil(self.weights[separate]).astype(np.int64)
        drawn = np.random.default_rng(seed).multinomial(cases, np.full(count, 1 / count))
        shares[separate] = drawn * (self.weights[separate] / cases)[:, None]
        return shares
