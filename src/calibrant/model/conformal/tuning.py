"""The search for a score's settings. Its rows must never be those that set the threshold."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ...core.numerics import Array, at_labels, descending
from ...core.statistics.metrics import SIZE_STRATA
from ..calibrators.sample import Sample
from ..calibrators.temperature import fit_temperature
from .scores import Cases, Ranking, Recipe

# T, τ and 1/β are in units of the temperature that fits the logits best.
_TEMPERATURES = (1.0, 0.7, 1.4, 0.45, 2.0, 3.0, 0.25)
_TAUS = (0.1, 0.5, 1.0, 4.0, 30.0, 1000.0)
_BETAS = (1.0, 0.1)
_PENALTIES = {"raps": (0.2, 0.02, 0.005, 0.001), "saps": (0.2, 0.05, 0.02, 0.005)}
_FREE_RANKS = {"raps": (2, 6)}

_NEARBY = np.linspace(0.5, 1.5, 5)  # times α: one threshold alone is too noisy to tune on
_FEW_CLASSES = 40  # beyond this, bisection counts faster
_MOST_CELLS, _MOST_ROWS = 5_000_000, 10_000


@dataclass(frozen=True)
class Search:
    """What to search: some scores, and every setting of `start` that is not `held`.

    If `start` reweights, the unweighted score is a candidate too.
    """

    start: Recipe
    scores: Sequence[str]
    held: Collection[str]
    goal: str

    def best(self, cases: Cases, labels: Array, alpha: float) -> Recipe:
        """The recipe with the least mean size, or with the most even coverage across sizes."""
        if not len(labels):
            return replace(self.start, reweighting="none")
        stride = -(-len(labels) // min(_MOST_ROWS, max(_MOST_CELLS // cases.logits.shape[1], 1)))
        cases, labels = cases[::stride], labels[::stride]
        places, reweightings = cases.places(labels), self._reweightings(cases.raw, labels)
        weights = np.array([recipe.weights(cases.raw) for recipe in reweightings])
        alphas = np.minimum(alpha * _NEARBY, 1) if self.goal == "size" else np.array([alpha])

        best, least = self.start, np.inf
        for recipe, ranked in self._unweighted(cases, labels):
            true = weights * at_labels(ranked, places)
            limits = np.quantile(true, 1 - alphas, axis=1, method="higher")[:, :, None]
            sizes = _count_within(ranked, limits / weights)
            if self.goal == "size":
                costs = np.log(sizes.mean(axis=2) + 1e-9).mean(axis=0)
            else:
                costs = _unevenness(sizes[0], true <= limits[0], alpha)
            if costs.min() < least:
                how, least = reweightings[costs.argmin()], costs.min()
                best = replace(recipe, reweighting=how.reweighting, tau=how.tau, beta=how.beta)
        return best

    def _values(self, name: str, grid: Sequence[float] | None) -> Sequence[float]:
        return [getattr(self.start, name)] if name in self.held or not grid else grid

    def _reweightings(self, raw: Array, labels: Array) -> list[Recipe]:
        plain = replace(self.start, reweighting="none")
        if self.start == plain:
            return [plain]
        unit = _best_temperature(raw, labels)
        taus = self._values("tau", [unit * tau for tau in _TAUS])
        energy = self.start.reweighting == "energy"
        betas = self._values("beta", [beta / unit for beta in _BETAS] if energy else None)
        return [plain, *(replace(self.start, tau=t, beta=b) for t, b in product(taus, betas))]

    def _unweighted(self, cases: Cases, labels: Array) -> Iterator[tuple[Recipe, Array]]:
        """Each recipe before reweighting, with its score at every rank of every row."""
        logits, unit = cases.narrowed(), _best_temperature(cases.logits, labels)
        leading = descending(logits, logits.shape[1])
        for temperature in self._values("temperature", [unit * t for t in _TEMPERATURES]):
            ranking = Ranking.of(logits, leading, temperature, cases.u)
            for score in self.scores:
                scored = replace(self.start, score=score, temperature=temperature)
                penalties = self._values("penalty", _PENALTIES.get(score))
                free_ranks = self._values("free_ranks", _FREE_RANKS.get(score))
                for penalty, free in product(penalties, free_ranks):
                    recipe = replace(scored, penalty=penalty, free_ranks=int(free))
                    yield recipe, recipe.unweighted(ranking)


def _best_temperature(logits: Array, labels: Array) -> float:
    sample = Sample(logits, labels, np.ones(len(labels)))
    return fit_temperature(sample[at_labels(logits, labels) > -np.inf])


def _count_within(ranked: Array, limits: Array) -> Array:
    """How many of each row's rising scores are within limits of shape (..., n)."""
    rows, classes = ranked.shape
    if classes <= _FEW_CLASSES:
        within = np.zeros(limits.shape, np.uint8)
        for scores in np.ascontiguousarray(ranked.T):
            within += (scores <= limits).view(np.uint8)
        return within
    flat, before = ranked.ravel(), np.arange(rows) * classes - 1
    counts = np.zeros(limits.shape, np.int64)
    for bit in reversed(range(classes.bit_length())):
        trial = np.minimum(counts + (1 << bit), classes)
        counts += (flat.take(before + trial) <= limits) * (trial - counts)
    return counts


def _unevenness(sizes: Array, covered: Array, alpha: float) -> Array:
    """The worst gap from `1 - α` in any stratum of size, less its noise. Size breaks ties."""
    strata, worst = np.searchsorted(SIZE_STRATA, sizes), np.zeros(len(sizes))
    for stratum in range(len(SIZE_STRATA) + 1):
        inside = strata == stratum
        count = np.maximum(inside.sum(axis=1), 1)
        gap = np.abs((inside * (covered - (1 - alpha))).sum(axis=1)) / count
        worst = np.maximum(worst, gap - np.sqrt(alpha * (1 - alpha) / count))
    return worst + 0.01 * alpha * np.log(sizes.mean(axis=1) + 1e-9)
