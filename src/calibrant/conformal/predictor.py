"""Sets of labels that hold the true one with a chosen probability."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from ..core.arrays import as_labels, as_logits, warn_if_probabilities
from ..core.errors import ConfigError, InputError, NotFittedError, caution, unknown_name
from ..core.estimator import (
    FLAG,
    FRACTION,
    NONE,
    POSITIVE,
    Estimator,
    one_of,
    setting,
    several,
    whole,
)
from ..core.numerics import Array, carries_energy
from .recipe import Cases, Recipe
from .nonconformity import SCORES
from .threshold import conformal_threshold, rows_needed
from .tuning import Search

NO_ENERGY = (
    "Energy was left out: these scores carry none, as is so for probabilities, "
    "log-probabilities, and binary logits of the form [0, m]."
)
_TUNABLE = ("temperature", "penalty", "free_ranks", "tau", "beta")
_TUNING_SHARE = 0.3


@dataclass(eq=False, kw_only=True)
class SetPredictor(Estimator):
    """Split conformal prediction: on rows like those it saw, coverage is at least `1 - alpha`.

    docs/sets-and-decisions.md explains the settings. Tuning holds any that you give. Each method
    takes `raw_logits` for when `logits` have been calibrated, since energy needs the model's own.
    """

    name = "conformal"

    score: str = setting("lac", one_of(*SCORES, "auto"))
    alpha: Any = setting(0.1, FRACTION | several(FRACTION))
    energy: bool | None = setting(None, FLAG | NONE)
    entropy: bool = setting(False, FLAG)
    tune: bool = setting(False, FLAG)
    goal: str = setting("size", one_of("size", "stratified"))
    by: str | None = setting(None, one_of("class", "group") | NONE)
    allow_empty: bool = setting(True, FLAG)
    randomized: bool = setting(True, FLAG)
    temperature: float | None = setting(None, POSITIVE | NONE)
    penalty: float | None = setting(None, POSITIVE | NONE)
    free_ranks: int | None = setting(None, whole(0) | NONE)
    tau: float | None = setting(None, POSITIVE | NONE)
    beta: float | None = setting(None, POSITIVE | NONE)
    seed: int = setting(0, whole(0))

    def check_settings(self) -> Self:
        if self.energy and self.entropy:
            raise ConfigError("energy and entropy are alternatives. Set only one of them.")
        return super().check_settings()

    @property
    def alphas(self) -> list[float]:
        """Every α, the default first."""
        return [float(alpha) for alpha in np.atleast_1d(self.alpha)]

    @property
    def tunes(self) -> bool:
        """Whether settings are searched for."""
        return self.tune or self.score == "auto"

    def fit(self, logits: Any, labels: Any, groups: Any = None, raw_logits: Any = None) -> Self:
        """Set the thresholds. When tuning, a random 30% of the rows tune and the rest set them."""
        cases = self.check_settings()._cases(logits, raw_logits, None)
        truth = as_labels(labels, *cases.logits.shape)
        names = self._group_names(groups, len(truth))
        warn_if_probabilities(cases.logits)
        if not self.tunes:
            return self._prepare(cases, truth)._conformalize(cases, truth, names)
        order = np.random.default_rng(self.seed).permutation(len(truth))
        spare = max(len(truth) - rows_needed(min(self.alphas)), 0)
        tuning, rest = np.split(order, [min(int(_TUNING_SHARE * len(truth)), spare)])
        self._prepare(cases[tuning], truth[tuning])
        return self._conformalize(cases[rest], truth[rest], None if names is None else names[rest])

    def prepare(self, logits: Any, labels: Any, raw_logits: Any = None) -> Self:
        """The first half of `fit`: settle the score, on rows that `conformalize` will not see."""
        cases = self.check_settings()._cases(logits, raw_logits, None)
        return self._prepare(cases, as_labels(labels, *cases.logits.shape))

    def conformalize(
        self, logits: Any, labels: Any, groups: Any = None, raw_logits: Any = None
    ) -> Self:
        """The second half of `fit`: set the thresholds of a prepared predictor."""
        self.check_fitted()
        cases = self._cases(logits, raw_logits, self.n_classes_)
        truth = as_labels(labels, *cases.logits.shape)
        return self._conformalize(cases, truth, self._group_names(groups, len(truth)))

    def predict_set(
        self, logits: Any, alpha: float | None = None, groups: Any = None, raw_logits: Any = None
    ) -> Array:
        """Which labels are in each row's set, (n, K), at one of the fitted α."""
        if not getattr(self, "thresholds_", None):
            raise NotFittedError("This set predictor has no thresholds yet. Call fit first.")
        cases = self._cases(logits, raw_logits, self.n_classes_)
        recipe, level = self.recipe(alpha), self._level(alpha)
        overall, own = self.thresholds_[level], self.group_thresholds_[level]
        if self.by == "class":
            limits = [own.get(str(label), overall) for label in range(self.n_classes_)]
            return recipe.all_scores(cases) <= np.array(limits)
        names = self._group_names(groups, len(cases.u))
        if names is None:
            return recipe.sets(cases, np.broadcast_to(overall, len(cases.u)))
        distinct, which = np.unique(names, return_inverse=True)
        return recipe.sets(cases, np.array([own.get(name, overall) for name in distinct])[which])

    def recipe(self, alpha: float | None = None) -> Recipe:
        """The score and settings in use at one of the fitted α."""
        self.check_fitted()
        return Recipe(**self.recipes_[self._level(alpha)])

    def _level(self, alpha: float | None) -> int:
        if alpha is not None and alpha not in self.alphas:
            raise ConfigError(f"alpha {alpha} was not fitted. Choose from {self.alphas}.")
        return 0 if alpha is None else self.alphas.index(alpha)

    def _cases(self, logits: Any, raw_logits: Any, classes: int | None) -> Cases:
        matrix = as_logits(logits, classes)
        raw = matrix if raw_logits is None else as_logits(raw_logits)
        if raw.shape != matrix.shape:
            raise InputError(f"raw_logits have shape {raw.shape}, but logits have {matrix.shape}.")
        return Cases.of(matrix, raw, self.seed if self.randomized else None)

    def _group_names(self, groups: Any, rows: int) -> Array | None:
        if (groups is None) == (self.by == "group"):
            raise InputError("Pass groups, one per row, when by='group', and only then.")
        if groups is not None and np.shape(groups) != (rows,):
            raise InputError(f"groups must have shape ({rows},), not {np.shape(groups)}.")
        return None if groups is None else np.asarray(groups).astype(np.str_)

    def _prepare(self, cases: Cases, labels: Array) -> Self:
        self.n_classes_, self.notes_ = cases.logits.shape[1], list[str]()
        self.thresholds_: list[float] = []
        given = {name: value for name in _TUNABLE if (value := getattr(self, name)) is not None}
        scores = list(SCORES) if self.score == "auto" else [self.score]
        start = Recipe(
            scores[0],
            reweighting=self._reweighting(cases.raw),
            allow_empty=self.allow_empty,
            **given,
        )
        search = Search(start, scores, given, self.goal)
        self.recipes_ = [
            asdict(search.best(cases, labels, alpha) if self.tunes else start)
            for alpha in self.alphas
        ]
        return self

    def _reweighting(self, raw: Array) -> str:
        if self.entropy:
            return "entropy"
        if not (self.score == "auto" if self.energy is None else self.energy):
            return "none"
        if carries_energy(raw):
            return "energy"
        self.notes_.append(NO_ENERGY)
        if self.energy:
            caution(NO_ENERGY)
        return "none"

    def _conformalize(self, cases: Cases, labels: Array, names: Array | None) -> Self:
        names = labels.astype(np.str_) if self.by == "class" else names
        self.rows_, self.thresholds_ = len(labels), []
        self.group_thresholds_: list[dict[str, float]] = []
        for alpha in self.alphas:
            scores = self.recipe(alpha).label_scores(cases, labels)
            if len(scores) < rows_needed(alpha):
                caution(
                    f"alpha = {alpha:g} needs at least {rows_needed(alpha)} rows to set its "
                    f"threshold and has {len(scores)}, so every set holds every label. Give more "
                    "rows, or raise alpha."
                )
            self.thresholds_.append(conformal_threshold(scores, alpha))
            self.group_thresholds_.append({} if names is None else self._per(names, scores, alpha))
        return self

    def _per(self, names: Array, scores: Array, alpha: float) -> dict[str, float]:
        """A threshold for each group or class that has enough rows for one."""
        distinct, counts = np.unique(names, return_counts=True)
        parts = np.split(scores[np.argsort(names, kind="stable")], np.cumsum(counts)[:-1])
        own = {
            str(name): conformal_threshold(part, alpha)
            for name, part in zip(distinct, parts, strict=True)
            if len(part) >= rows_needed(alpha)
        }
        total = self.n_classes_ if self.by == "class" else len(distinct)
        if len(own) < total:
            caution(
                f"At alpha = {alpha:g}, a {self.by} needs {rows_needed(alpha)} rows for its own "
                f"guarantee, and {total - len(own)} of {total} have fewer. They use the overall "
                "threshold."
            )
        return own


def make_conformal(score: str = "auto", alpha: Any = 0.1, **options: Any) -> SetPredictor:
    """Make a set predictor: `lac`, `aps`, `raps`, `saps`, or `auto` to choose and tune one.

    >>> logits = np.log([[0.8, 0.15, 0.05]] * 19)
    >>> sets = make_conformal("lac", alpha=0.1).fit(logits, [0] * 16 + [1] * 3)
    >>> sets.predict_set(logits[:1])
    array([[ True,  True, False]])
    """
    if score != "auto" and score not in SCORES:
        raise ConfigError(unknown_name("conformal score", score, [*SCORES, "auto"]))
    return SetPredictor(score=score, alpha=alpha).set_params(**options).check_settings()
