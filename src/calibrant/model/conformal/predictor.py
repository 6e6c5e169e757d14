"""Split conformal prediction: sets of labels that hold the true one with a chosen probability."""

from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np

from ...core.errors import ConfigError, InputError, NotFittedError, listed, unknown_name, warn
from ...core.estimator import (
    FLAG,
    FRACTION,
    NAME,
    NONE,
    POSITIVE,
    Estimator,
    one_of,
    setting,
    several,
    whole,
)
from ...core.inputs.arrays import as_logits, as_names
from ...core.inputs.columns import column_names, in_fitted_order, label_positions
from ...core.inputs.score_kinds import warn_if_probabilities
from ...core.names import NameIndex, group_key
from ...core.numerics import Array, carries_energy
from ...core.statistics.sampling import Sampling
from .scores import SCORES, Cases, Recipe
from .thresholds import (
    conformal_threshold,
    group_thresholds,
    rows_by_name,
    rows_needed,
    warn_if_full,
    warn_if_shared,
)
from .tuning import Search

_NO_ENERGY = (
    "Energy was left out: these scores carry none, as is so for probabilities, "
    "log-probabilities, and binary logits of the form [0, m]."
)
_TUNABLE = ("temperature", "penalty", "free_ranks", "tau", "beta")
_TUNING_SHARE = 0.3

# Keyed by the settings themselves, so it cannot go stale. Their types affect float32 rounding.
_recipe_of = lru_cache(typed=True)(Recipe)


@dataclass(eq=False, kw_only=True)
class SetPredictor(Estimator):
    """Split conformal prediction: on exchangeable rows, coverage is at least `1 - alpha`.

    Each method takes `raw_logits` for when `logits` have been calibrated, since energy needs the
    model's own. Tuning holds any of the score's settings that you give.

    Args:
        score: `lac`, `aps`, `raps`, `saps`, or `auto` to tune them all and take the best.
        alpha: The share of sets that may miss the true label; or a list, with the default first.
        energy: Whether to reweight scores by energy. None leaves it to `auto`.
        entropy: Whether to reweight by entropy instead.
        tune: Whether to search for the score's settings.
        goal: What tuning seeks: small `size`, or `stratified` for even coverage across sizes.
        by: `class`, or `group` with `groups` given to each method, for coverage in each
            (Mondrian conformal prediction).
        group_name: What those groups are, such as `site`. Setting `per` sets this and `by`.
        allow_empty: Whether a set may be empty.
        randomized: Whether ties at the threshold are broken by a number drawn from the row.
        temperature: Divides the logits before they are scored.
        penalty: The λ of RAPS and SAPS.
        free_ranks: The ranks that RAPS does not penalise.
        tau: The temperature of the energy.
        beta: The sharpness of the energy's softplus.
        seed: Seeds the tuning rows and the numbers that break ties.

    Example:
        >>> import numpy as np
        >>> from calibrant import SetPredictor
        >>> logits = np.log([[0.8, 0.15, 0.05]] * 19)
        >>> SetPredictor(alpha=0.1).fit(logits, [0] * 16 + [1] * 3).predict_set(logits[:1])
        array([[ True,  True, False]])
    """

    name = "conformal"

    score: str = setting(
        "lac",
        one_of(*SCORES, "auto"),
        "How labels are scored; `auto` tunes them all and takes the best.",
    )
    alpha: Any = setting(
        0.1,
        FRACTION | several(FRACTION),
        "The share of sets that may miss the true label; or a list, with the default first.",
    )
    energy: bool | None = setting(
        None, FLAG | NONE, "Reweight by energy; null leaves it to `auto`."
    )
    entropy: bool = setting(False, FLAG, "Reweight by entropy instead.")
    tune: bool = setting(False, FLAG, "Tune the score's temperature and settings on the fit rows.")
    goal: str = setting(
        "size",
        one_of("size", "stratified"),
        "Tune for small sets, or with `stratified` for even coverage across set sizes.",
    )
    by: str | None = setting(None, one_of("class", "group") | NONE)
    group_name: str | None = setting(None, NAME | NONE)
    allow_empty: bool = setting(True, FLAG, "Whether a set may be empty.")
    randomized: bool = setting(
        True, FLAG, "Break ties at the threshold by a number drawn from the row."
    )
    temperature: float | None = setting(None, POSITIVE | NONE)
    penalty: float | None = setting(None, POSITIVE | NONE)
    free_ranks: int | None = setting(None, whole(0) | NONE)
    tau: float | None = setting(None, POSITIVE | NONE)
    beta: float | None = setting(None, POSITIVE | NONE)
    seed: int = setting(0, whole(0))

    @property
    def per(self) -> str | None:
        """`class`, or the word for the groups, if coverage is promised in each. It can be set."""
        return (self.group_name or self.by) if self.by == "group" else self.by

    @per.setter
    def per(self, value: str | None) -> None:
        is_named = value not in (None, "class", "group")
        self.by, self.group_name = ("group", value) if is_named else (value, None)

    def set_params(self, **settings: Any) -> Self:
        """Change some settings, `per` among them, which takes a new fit."""
        super().set_params(**{key: value for key, value in settings.items() if key != "per"})
        if "per" in settings:
            self.per = settings["per"]
        return self

    def check_settings(self) -> Self:
        if self.energy and self.entropy:
            raise ConfigError("energy and entropy are alternatives. Set only one of them.")
        return super().check_settings()

    @property
    def alphas(self) -> list[float]:
        """Every α, the default first."""
        return np.array(self.alpha, float, ndmin=1).tolist()

    @property
    def tunes(self) -> bool:
        """Whether settings are searched for."""
        return self.tune or self.score == "auto"

    def fit(self, logits: Any, labels: Any, groups: Any = None, raw_logits: Any = None) -> Self:
        """Set the thresholds. When tuning, a random 30% of the rows tune and the rest set them.

        Args:
            logits: Shape (n, K), for rows that neither the model nor a calibrator learned from.
            labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame
                whose columns are named after the classes.
            groups: Each row's group, (n,). Give it just when `per` names a kind of group.
            raw_logits: The model's own logits, (n, K), if `logits` have been calibrated.
        """
        cases, truth = self._first_cases(logits, labels, raw_logits)
        names = self._group_names(groups, len(truth))
        warn_if_probabilities(cases.logits)
        if not self.tunes:
            return self._prepare(cases, truth)._conformalize(cases, truth, names)
        order = np.random.default_rng(self.seed).permutation(len(truth))
        tuning, rest = np.split(order, [tuning_rows(len(truth), min(self.alphas))])
        self._prepare(cases[tuning], truth[tuning])
        return self._conformalize(cases[rest], truth[rest], None if names is None else names[rest])

    def prepare(self, logits: Any, labels: Any, raw_logits: Any = None) -> Self:
        """The first half of `fit`: choose the score, on rows that `conformalize` will not see.

        Args:
            logits: Shape (n, K). These may be the rows that a calibrator learned from.
            labels: Shape (n,). Positions from 0 to K - 1, or names if the scores are a DataFrame
                whose columns are named after the classes.
            raw_logits: The model's own logits, (n, K), if `logits` have been calibrated.
        """
        return self._prepare(*self._first_cases(logits, labels, raw_logits))

    def conformalize(
        self,
        logits: Any,
        labels: Any,
        groups: Any = None,
        raw_logits: Any = None,
        sampling: Sampling | None = None,
        missed: Array | None = None,
    ) -> Self:
        """The second half of `fit`: set the thresholds of a prepared predictor.

        Args:
            logits: Shape (n, K), for rows that nothing has been fitted or tuned on.
            labels: Shape (n,), named as in `prepare`.
            groups: Each row's group, (n,). Give it just when `per` names a kind of group.
            raw_logits: The model's own logits, (n, K), if `logits` have been calibrated.
            sampling: How the rows were drawn, if in groups or with sampling weights.
            missed: Which rows are of a class that no set can hold, (n,), whatever their `labels`.
        """
        if not hasattr(self, "recipes_") or len(self.check_settings().alphas) > len(self.recipes_):
            self.check_fitted()
        self.check_unchanged(but=("alpha", "by", "group_name", "randomized", "seed"))
        cases = self._cases(*self._checked(logits, raw_logits))
        truth, _ = label_positions(labels, self._columns(), cases.logits.shape)
        names = self._group_names(groups, len(truth))
        return self._conformalize(
            cases, truth, names, sampling, False if missed is None else missed
        )

    def predict_set(
        self, logits: Any, alpha: float | None = None, groups: Any = None, raw_logits: Any = None
    ) -> Array:
        """Which labels are in each row's set, (n, K), at one of the fitted α.

        Args:
            logits: Shape (n, K), calibrated or not as in the fit.
            alpha: One of those that were fitted. The default is the first.
            groups: Each row's group, (n,). Give it just when `per` names a kind of group.
            raw_logits: The model's own logits, (n, K), if `logits` have been calibrated.
        """
        self._require_thresholds()
        return self._sets(*self._checked(logits, raw_logits), alpha, groups)

    def _require_thresholds(self) -> None:
        if not getattr(self, "thresholds_", None):
            raise NotFittedError("This set predictor has no thresholds yet. Call fit first.")
        self.check_unchanged()

    def _sets(self, logits: Array, raw: Array, alpha: float | None, groups: Any) -> Array:
        """`predict_set` for logits that have been checked."""
        level = self._level(alpha)
        recipe = _recipe_of(**self.recipes_[level])
        overall, own = self.thresholds_[level], self.group_thresholds_[level]
        if self.by is None and groups is None and not recipe.needs_ranks:
            return recipe.lac_sets(logits, raw, overall)
        cases = self._cases(logits, raw, needs_u=recipe.score != "lac")
        if self.per == "class":
            limits = [own.get(str(label), overall) for label in range(self.n_classes_)]
            return recipe.all_scores(cases) <= np.array(limits)
        names = self._group_names(groups, len(cases.u))
        if names is None:
            return recipe.sets(cases, np.full(len(cases.u), overall))
        distinct, which = np.unique(names, return_inverse=True)
        known = self.as_fitted(distinct).tolist()
        if new := [name for name in known if name not in self.group_rows_]:
            warn(
                f"No threshold was set for the {self.per} {listed(new, 3)}, so its rows use the "
                "overall one and their coverage is not guaranteed. Check the spelling, or fit "
                "again with rows of it."
            )
        return recipe.sets(cases, np.array([own.get(name, overall) for name in known])[which])

    def prepared_for(self, alphas: list[float]) -> Self:
        """A copy with the default α's score, ready to `conformalize` at other α."""
        other = self.clone().set_params(alpha=alphas)
        other.n_classes_, other.recipes_ = self.n_classes_, [self.recipes_[0]] * len(alphas)
        return other

    def as_fitted(self, groups: Array) -> Array:
        """Respell groups as the fit saw them, so that `True`, `true` and `1.0` are one."""
        fitted = list(getattr(self, "group_rows_", ()))
        distinct, which = np.unique(groups, return_inverse=True)
        if not fitted or set(fitted) >= set(distinct.tolist()):
            return groups
        index = NameIndex(fitted, group_key)
        spelt = [name if (at := index.find(name)) is None else fitted[at] for name in distinct]
        return np.array(spelt, np.str_)[which]

    def recipe(self, alpha: float | None = None) -> Recipe:
        """The score and settings in use at one of the fitted α."""
        self.check_fitted()
        return _recipe_of(**self.recipes_[self._level(alpha)])

    def _level(self, alpha: float | None) -> int:
        if alpha is None:
            return 0
        if alpha not in self.alphas:
            raise ConfigError(f"alpha {alpha} was not fitted. Choose from {self.alphas}.")
        return self.alphas.index(alpha)

    def _columns(self) -> list[str] | None:
        return getattr(self, "columns_", None)

    def _first_cases(self, logits: Any, labels: Any, raw_logits: Any) -> tuple[Cases, Array]:
        matrix = as_logits(logits)
        truth, _ = label_positions(labels, column_names(logits), matrix.shape)
        self.check_settings()
        self.n_classes_, self.columns_ = matrix.shape[1], column_names(logits)
        self.thresholds_: list[float] = []
        return self._cases(*self._checked(matrix, raw_logits)), truth

    def _checked(self, logits: Any, raw_logits: Any) -> tuple[Array, Array]:
        columns = self._columns()
        matrix = raw = as_logits(in_fitted_order(logits, columns), self.n_classes_)
        if raw_logits is not None:
            raw = as_logits(in_fitted_order(raw_logits, columns))
        if raw.shape != matrix.shape:
            raise InputError(f"raw_logits have shape {raw.shape}, but logits have {matrix.shape}.")
        return matrix, raw

    def _cases(self, logits: Array, raw: Array, needs_u: bool = True) -> Cases:
        return Cases.of(logits, raw, self.seed if self.randomized and needs_u else None)

    def _group_names(self, groups: Any, rows: int) -> Array | None:
        if (groups is None) == (self.by == "group"):
            raise InputError("Pass groups, one per row, when per='group', and only then.")
        return None if groups is None else as_names(groups, "groups", rows)

    def _prepare(self, cases: Cases, labels: Array) -> Self:
        self.notes_ = list[str]()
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
        self.notes_.append(_NO_ENERGY)
        if self.energy:
            warn(_NO_ENERGY)
        return "none"

    def _conformalize(
        self,
        cases: Cases,
        labels: Array,
        names: Array | None,
        sampling: Sampling | None = None,
        missed: Array | bool = False,
    ) -> Self:
        names = labels.astype(np.str_) if self.per == "class" else names
        sampling = sampling or Sampling()
        members = {} if names is None else rows_by_name(names)
        if self.per == "class" and np.any(missed):
            members = {name: rows[~np.asarray(missed)[rows]] for name, rows in members.items()}
        self.rows_, self.thresholds_ = round(sampling.size(len(labels))), []
        self.group_thresholds_: list[dict[str, float]] = []
        self.group_rows_: dict[str, int | None] = {
            name: round(sampling[rows].size(len(rows))) for name, rows in members.items()
        }
        scores_by = cache(lambda one: np.where(missed, np.inf, one.label_scores(cases, labels)))
        for alpha in self.alphas:
            scores = scores_by(recipe := self.recipe(alpha))
            overall = conformal_threshold(scores, alpha, sampling)
            own, shared = group_thresholds(scores, members, overall, alpha, sampling)
            self.thresholds_.append(shared)
            self.group_thresholds_.append(own)
            warn_if_full(recipe, cases, overall, alpha, sampling)
            if self.by:
                total = self.n_classes_ if self.by == "class" else len(members)
                warn_if_shared(self.by, len(own), total, alpha, sampling)
        return self


def tuning_rows(rows: int, alpha: float) -> int:
    """How many of some rows may tune a score, leaving enough to set its threshold at α."""
    return min(int(_TUNING_SHARE * rows), max(rows - rows_needed(alpha), 0))


def make_conformal(score: str = "auto", alpha: Any = 0.1, **options: Any) -> SetPredictor:
    """Make a set predictor: `lac`, `aps`, `raps`, `saps`, or `auto` to choose and tune one.

    Args:
        score: How labels are scored. The default here is `auto`, where `SetPredictor`'s is `lac`.
        alpha: The share of sets that may miss the true label; or a list, with the default first.
        **options: Any other arguments of `SetPredictor`, such as `per` or `energy`.

    Returns:
        The set predictor, not yet fitted.

    Example:
        >>> import numpy as np
        >>> from calibrant import make_conformal
        >>> logits = np.log([[0.8, 0.15, 0.05]] * 19)
        >>> sets = make_conformal("lac", alpha=0.1).fit(logits, [0] * 16 + [1] * 3)
        >>> sets.predict_set(logits[:1])
        array([[ True,  True, False]])
    """
    if score != "auto" and score not in SCORES:
        raise ConfigError(unknown_name("conformal score", score, [*SCORES, "auto"]))
    return SetPredictor(score=score, alpha=alpha).set_params(**options).check_settings()
