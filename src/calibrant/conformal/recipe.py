"""One fully specified score, and the rows that it is applied to."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..hashing import hash_rows, uniform
from ..numerics import Array, at_labels, by_blocks, free_energy, softmax
from .scores import SCORES, Ranking

_TINY = 1e-30
_FIRST_DEPTH = 16


@dataclass(frozen=True)
class Cases:
    """Rows to score: the logits that rank the labels, the model's raw ones, and each row's u."""

    logits: Array
    raw: Array
    u: Array

    @classmethod
    def of(cls, logits: Array, raw: Array, seed: int | None) -> Self:
        """Draw u from the seed and the row's own values, so that no batch changes it."""
        return cls(
            logits, raw, np.ones(len(raw)) if seed is None else uniform(hash_rows(raw), seed)
        )

    def __getitem__(self, rows: slice | Array) -> Self:
        return type(self)(self.logits[rows], self.raw[rows], self.u[rows])

    def narrowed(self) -> Array:
        """The logits in float32, which is how every score sees them."""
        return self.logits.astype(np.float32, copy=False)

    def places(self, labels: Array) -> Array:
        """How many logits lie above each label's own. Tied labels share a place, and a score."""
        logits = self.narrowed()
        return np.count_nonzero(logits > at_labels(logits, labels)[:, None], axis=1)


@dataclass(frozen=True)
class Recipe:
    """A score with all its settings."""

    score: str = "lac"
    temperature: float = 1.0
    penalty: float = 0.2
    free_ranks: int = 2
    reweighting: str = "none"
    tau: float = 1.0
    beta: float = 1.0
    allow_empty: bool = True

    def __str__(self) -> str:
        parts = [f"T = {self.temperature:.3g}"]
        parts += [f"λ = {self.penalty:.3g}"] * (self.score in ("raps", "saps"))
        parts += [f"k = {self.free_ranks}"] * (self.score == "raps")
        parts += [f"energy τ = {self.tau:.4g}, β = {self.beta:.3g}"] * (
            self.reweighting == "energy"
        )
        parts += ["entropy"] * (self.reweighting == "entropy")
        return f"{self.score.upper()} ({', '.join(parts)})"

    def weights(self, raw: Array) -> Array:
        """What each row's scores are multiplied by. A small weight makes a large set.

        With energy F it is `softplus(-β·F) / β`, and in the ablation it is 1 / entropy (Attar et
        al. 2026).
        """
        if self.reweighting == "energy":
            familiarity = np.logaddexp(0, -self.beta * free_energy(raw, self.tau)) / self.beta
            return np.maximum(familiarity, _TINY)
        if self.reweighting == "entropy":
            p = softmax(raw.astype(np.float32, copy=False), self.tau)
            return 1 / np.maximum(-np.einsum("ij,ij->i", p, np.log(p + _TINY)), _TINY)
        return np.ones(len(raw))

    def unweighted(self, ranking: Ranking, ascending: Array) -> Array:
        """The score at each rank. A masked class scores infinity."""
        scores = SCORES[self.score](ranking, self.penalty, self.free_ranks)
        if not self.allow_empty:
            scores[:, 0] = 0
        if ascending[:, 0].min(initial=0) == -np.inf:
            scores[ascending[:, ::-1][:, : scores.shape[1]] == -np.inf] = np.inf
        return scores

    def _by_rank(self, ascending: Array, u: Array, weights: Array, depth: int | None) -> Array:
        ranking = Ranking.of(ascending, self.temperature, u, depth)
        return self.unweighted(ranking, ascending) * weights[:, None]

    def label_scores(self, cases: Cases, labels: Array) -> Array:
        """The score of each row's own label."""

        def work(rows: slice) -> Array:
            block = cases[rows]
            places, ascending = block.places(labels[rows]), np.sort(block.narrowed(), axis=1)
            scores = self._by_rank(ascending, block.u, self.weights(block.raw), places.max() + 1)
            return at_labels(scores, places)

        return by_blocks(work, cases.logits.shape)

    def sets(self, cases: Cases, limits: Array) -> Array:
        """The labels whose score is at most the row's limit, as (n, K) booleans."""
        return by_blocks(lambda rows: self._sets(cases[rows], limits[rows]), cases.logits.shape)

    def _sets(self, block: Cases, limits: Array) -> Array:
        logits, weights = block.narrowed(), self.weights(block.raw)
        ascending, classes = np.sort(logits, axis=1), logits.shape[1]

        def count(rows: slice | Array, depth: int) -> Array:
            scores = self._by_rank(ascending[rows], block.u[rows], weights[rows], depth)
            return np.count_nonzero(scores <= limits[rows, None], axis=1)

        sizes = count(slice(None), _FIRST_DEPTH)  # most sets are short, so look no deeper at first
        if classes > _FIRST_DEPTH and len(longer := np.flatnonzero(sizes == _FIRST_DEPTH)):
            sizes[longer] = count(longer, classes)
        lowest = np.where(sizes > 0, at_labels(ascending, -sizes), np.inf)
        return logits >= lowest[:, None]

    def all_scores(self, cases: Cases) -> Array:
        """The score of every label, (n, K), in the logits' own order."""

        def work(rows: slice) -> Array:
            block = cases[rows]
            order = np.argsort(-block.narrowed(), axis=1)
            descending = np.take_along_axis(block.narrowed(), order, axis=1)
            ascending = np.ascontiguousarray(descending[:, ::-1])
            ranked = self._by_rank(ascending, block.u, self.weights(block.raw), None)
            ranked[:, 1:][descending[:, 1:] == descending[:, :-1]] = (
                0  # ties take the first's score
            )
            scores = np.empty_like(ranked)
            np.put_along_axis(scores, order, np.maximum.accumulate(ranked, axis=1), axis=1)
            return scores

        return by_blocks(work, cases.logits.shape)
