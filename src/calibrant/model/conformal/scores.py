"""Nonconformity scores: how poorly each label fits a row. Each rises with the label's rank."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ...core.hashing import hash_rows, uniform
from ...core.numerics import (
    Array,
    at_labels,
    by_blocks,
    descending,
    free_energy,
    lower_bound,
    per_row,
    row_tops,
    softmax,
    wide_totals,
)

TINY = 1e-30
_FIRST_DEPTH = 48  # most labels and sets lie within this many ranks, so the rest are not sorted


def _masses(logits: Array, top: Array | float, temperature: float) -> Array:
    """`exp((logits - top) / temperature)`, in float32."""
    scaled = logits - top
    scaled /= np.float32(temperature)
    return np.exp(scaled, out=scaled)


@dataclass(frozen=True)
class Ranking:
    """Some rows' leading logits and probabilities, in descending order, and a uniform u each."""

    logits: Array
    p: Array
    u: Array

    @classmethod
    def of(cls, logits: Array, leading: Array, temperature: float, u: Array) -> Self:
        """From float32 logits, and the largest of them in descending order.

        The sums are float64, so that scores within 1e-7 of 1 stay distinct. The total is taken
        in the logits' own order, so that it does not depend on how many logits lead.
        """
        top = leading[:, :1]
        total = _masses(logits, top, temperature).sum(axis=1, dtype=np.float64, keepdims=True)
        return cls(leading, _masses(leading, top, temperature) / total, u[:, None])

    @cached_property
    def above(self) -> Array:
        """The probability of the labels ranked above each one."""
        above = np.zeros_like(self.p)
        np.cumsum(self.p[:, :-1], axis=1, out=above[:, 1:])
        return above

    @property
    def rank(self) -> Array:
        """Each column's rank, counted from 1."""
        return np.arange(1, self.p.shape[1] + 1)


def lac(row: Ranking, penalty: float, free_ranks: int) -> Array:
    """`1 - p`: the smallest sets on average, given true probabilities (Sadinle et al. 2019)."""
    return 1 - row.p


def aps(row: Ranking, penalty: float, free_ranks: int) -> Array:
    """The mass ranked above the label, `+ u·p` (Romano et al. 2020)."""
    return row.above + row.u * row.p


def raps(row: Ranking, penalty: float, free_ranks: int) -> Array:
    """`aps + λ·max(rank - k_reg, 0)` (Angelopoulos et al. 2021)."""
    return aps(row, penalty, free_ranks) + penalty * np.maximum(row.rank - free_ranks, 0)


def saps(row: Ranking, penalty: float, free_ranks: int) -> Array:
    """`u·p_max` at rank 1, else `p_max + (rank - 2 + u)·λ` (Huang et al. 2024)."""
    top = row.p[:, :1]
    return np.where(row.rank == 1, row.u * top, top + (row.rank - 2 + row.u) * penalty)


SCORES: dict[str, Callable[[Ranking, float, int], Array]] = {
    score.__name__: score for score in (lac, aps, raps, saps)
}


@dataclass(frozen=True)
class Cases:
    """Rows to score: the logits that rank the labels, the model's raw ones, and each row's u."""

    logits: Array
    raw: Array
    u: Array

    @classmethod
    def of(cls, logits: Array, raw: Array, seed: int | None) -> Self:
        """Draw u from the seed and the row's own values, so that it is the same in any batch."""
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
        above = logits > at_labels(logits, labels)[:, None]
        return above.view(np.uint8).sum(axis=1, dtype=np.int32)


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
            return np.maximum(familiarity, TINY)
        if self.reweighting == "entropy":
            p = softmax(raw.astype(np.float32, copy=False), self.tau)
            return 1 / np.maximum(-np.einsum("ij,ij->i", p, np.log(p + TINY)), TINY)
        return np.ones(len(raw))

    def unweighted(self, ranking: Ranking) -> Array:
        """The score at each rank. A masked class scores infinity."""
        scores = SCORES[self.score](ranking, self.penalty, self.free_ranks)
        if not self.allow_empty:
            scores[:, 0] = 0
        scores[ranking.logits == -np.inf] = np.inf
        return scores

    def _by_rank(self, cases: Cases, leading: Array) -> Array:
        ranking = Ranking.of(cases.narrowed(), leading, self.temperature, cases.u)
        return self.unweighted(ranking) * self.weights(cases.raw)[:, None]

    def label_scores(self, cases: Cases, labels: Array) -> Array:
        """The score of each row's own label."""

        def work(rows: slice) -> Array:
            block = cases[rows]
            places = block.places(labels[rows])

            def score(which: slice | Array, depth: int) -> Array:
                ranked = self._by_rank(block[which], descending(block[which].narrowed(), depth))
                return at_labels(ranked, np.minimum(places[which], depth - 1))

            scores = score(slice(None), _FIRST_DEPTH)
            if len(deeper := np.flatnonzero(places >= _FIRST_DEPTH)):
                scores[deeper] = score(deeper, places.max() + 1)
            return scores

        return by_blocks(work, cases.logits.shape)

    def sets(self, cases: Cases, limits: Array) -> Array:
        """The labels whose score is at most the row's limit, as (n, K) booleans."""
        if self.needs_ranks:
            return by_blocks(lambda at: self._sets(cases[at], limits[at]), cases.logits.shape)
        return self.lac_sets(cases.logits, cases.raw, limits)

    @property
    def needs_ranks(self) -> bool:
        """Whether a label's score depends on its rank, and not only on its probability."""
        return self.score != "lac" or not self.allow_empty

    def lac_sets(self, logits: Array, raw: Array, limits: Array | float) -> Array:
        """`sets` for a score that needs no ranks, and so no sorting and no random u."""

        def work(rows: slice) -> Array:
            block = logits[rows].astype(np.float32, copy=False)
            mass = _masses(block, row_tops(block), self.temperature)
            scores = 1 - mass / wide_totals(mass)
            if lower_bound(block) == -np.inf:
                scores[block == -np.inf] = np.inf
            if self.reweighting != "none":
                scores *= per_row(self.weights(raw[rows]))
            return scores <= (limits[rows, None] if isinstance(limits, np.ndarray) else limits)

        return by_blocks(work, logits.shape)

    def _sets(self, block: Cases, limits: Array) -> Array:
        def last_member(which: slice | Array, depth: int) -> tuple[Array, Array]:
            leading = descending(block[which].narrowed(), depth)
            within = self._by_rank(block[which], leading) <= limits[which, None]
            sizes = np.count_nonzero(within, axis=1)
            return np.where(sizes > 0, at_labels(leading, sizes - 1), np.inf), sizes

        (lowest, sizes), classes = last_member(slice(None), _FIRST_DEPTH), block.logits.shape[1]
        if classes > _FIRST_DEPTH and len(longer := np.flatnonzero(sizes == _FIRST_DEPTH)):
            lowest[longer], _ = last_member(longer, classes)
        return block.narrowed() >= lowest[:, None]

    def all_scores(self, cases: Cases) -> Array:
        """The score of every label, (n, K), in the logits' own order."""

        def work(rows: slice) -> Array:
            block = cases[rows]
            order = np.argsort(-block.narrowed(), axis=1)
            leading = np.take_along_axis(block.narrowed(), order, axis=1)
            ranked = self._by_rank(block, leading)
            ranked[:, 1:][leading[:, 1:] == leading[:, :-1]] = 0  # ties take the first's score
            scores = np.empty_like(ranked)
            np.put_along_axis(scores, order, np.maximum.accumulate(ranked, axis=1), axis=1)
            return scores

        return by_blocks(work, cases.logits.shape)
