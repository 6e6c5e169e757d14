"""How badly each label suits a row. Every score rises with the label's rank."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ..core.numerics import Array


def masses(logits: Array, top: Array, temperature: float) -> Array:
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
        in the logits' own order, so that it is the same however many lead.
        """
        top = leading[:, :1]
        total = masses(logits, top, temperature).sum(axis=1, dtype=np.float64, keepdims=True)
        return cls(leading, masses(leading, top, temperature) / total, u[:, None])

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
