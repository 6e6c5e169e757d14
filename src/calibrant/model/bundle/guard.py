"""The guard, which stops accepting while recent rows are unlike those that certified the limit."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.errors import InputError, warn
from ...core.hashing import hash_text, uniform
from ...core.inputs.arrays import Frame, as_names
from ...core.inputs.in_memory import ArrayColumn
from ...core.inputs.labels import match_labels
from ...core.numerics import Array
from ...core.rows import NO_LABEL
from ...core.statistics.sampling import Sampling
from ..baseline import UNLIKE, Baseline, Regime
from ..promises.base import PromiseTest, State
from ..promises.capacity import ReviewBudget
from ..promises.evidence import Calibrated, Labelled
from .bundle import Bundle
from .prediction import Prediction

UNGUARDED = (
    f"Rows marked `guarded` are {UNLIKE}, so it may not hold on them. The guard would hold them "
    "back, but it is off."
)

_FEWEST_LABELS, _FEWEST_EFFECTIVE = 200, 30  # to show that drift is harmless
_HARMFUL = "These labels show that the drift is harmful. Fit a new bundle on such rows."
_UNPROVEN = (
    f"These labels cannot show that the drift is harmless. That takes at least {_FEWEST_LABELS}, "
    "and more for a tight limit or for rows in groups."
)

_LIMIT = 45.0
"""The evidence at which it trips. For scores like Exp(1) - 1 and a tolerance of 0.25, Lorden's
bound puts a false trip at under one in `exp(0.37 * 45)` rows, which is 17 million."""
_RUN = 100  # rows, among which a group counts once


def require_baseline(bundle: Bundle) -> Baseline:
    """The bundle's baseline, which those of earlier releases lack."""
    if bundle.schema.is_multilabel:
        raise InputError("A multi-label bundle has no guard. Use the monitor to watch for drift.")
    if bundle.baseline is None:
        raise InputError(
            "An earlier Calibrant fitted this bundle, so it lacks what the guard compares rows "
            "with. Fit it again: in a project, set decisions.guard and run `dvc repro`."
        )
    return bundle.baseline


def drift_scores(bundle: Bundle, rows: Calibrated, features: Array | None) -> Array:
    """Each row's scores against the bundle's baseline, (n, regimes, views)."""
    return require_baseline(bundle).scores(bundle.views(rows, features))


class Cusum:
    """Page's (1954) cumulative sum of drift scores beyond their tolerance. It is thread-safe.

    Each regime has a sum for each view, which trips at `_LIMIT` and resets on coming back to 0.
    The guard is tripped while every regime has a sum that is.
    """

    def __init__(self) -> None:
        self.trips = 0
        """How often it has tripped."""
        self.is_tripped = False
        self._baseline: Baseline | None = None
        self._sums: list[list[float]] = [[0.0]]
        self._count, self._counted, self._lock = 0, set[int](), threading.Lock()

    def update(
        self,
        baseline: Baseline,
        scores: Array,
        groups: Array | None = None,
        times: Array | None = None,
    ) -> Array:
        """Take in some rows' drift scores, and return which of those rows to hold back.

        Rows with the same time, or with none, are one step, since their order may be a sorting.
        """
        steps = None if times is None else np.unique(times, return_inverse=True)[1]
        with self._lock:
            if baseline is not self._baseline:
                self._follow(baseline)
            excess = scores - self._tolerances
            if groups is not None:
                excess *= self._counts(hash_text(groups), steps)[:, None, None]
            if steps is None:
                return np.full(len(scores), self._step(excess.sum(axis=0).tolist()))
            totals = np.zeros((steps.max(initial=-1) + 1, *excess.shape[1:]))
            np.add.at(totals, steps, excess)
            if self._stays_low(totals):
                return np.zeros(len(scores), bool)
            return np.array([self._step(step.tolist()) for step in totals], bool)[steps]

    def _stays_low(self, totals: Array) -> bool:
        """Take many steps at once, if no sum is tripped before or during them."""
        walk = np.array(self._sums) + np.cumsum(totals, axis=0)
        sums = walk - np.minimum(np.minimum.accumulate(walk), 0)
        if not len(sums) or np.any(self._flags) or sums.max() >= _LIMIT:
            return False
        self._sums = sums[-1].tolist()
        return True

    def _step(self, excess: list[list[float]]) -> bool:
        for sums, flags, own in zip(self._sums, self._flags, excess, strict=True):
            for view, value in enumerate(own):
                sums[view] = total = min(max(sums[view] + value, 0), _LIMIT)
                flags[view] = total > 0 if flags[view] else total == _LIMIT
        was_tripped, self.is_tripped = self.is_tripped, all(map(any, self._flags))
        self.trips += self.is_tripped and not was_tripped
        return self.is_tripped

    def _follow(self, baseline: Baseline) -> None:
        """A trip outlasts a change of version, but a few usual rows then end it."""
        level, regimes = min(*map(max, self._sums), _LIMIT / 4), baseline.regimes_
        self._baseline, self._sums = baseline, [[level] * baseline.views for _ in regimes]
        self._flags = [[self.is_tripped] * baseline.views for _ in regimes]
        self._tolerances = np.array([[regime.tolerance] for regime in regimes])

    def _counts(self, groups: Array, steps: Array | None) -> Array:
        """Which rows are their group's first in a run. Within a step, the order is drawn."""
        draws = uniform(np.arange(len(groups), dtype=np.uint64), self._count)
        order = np.lexsort((draws, groups) if steps is None else (draws, groups, steps))
        counts = np.zeros(len(groups), bool)
        for row, group in zip(order.tolist(), groups[order].tolist(), strict=True):
            if self._count % _RUN == 0:
                self._counted.clear()
            counts[row] = group not in self._counted
            self._counted.add(group)
            self._count += 1
        return counts


def state_on(bundle: Bundle, found: Labelled) -> State:
    """What representative labels show of the promises that the guard protects, taken together.

    Those are about accepting and acting, or else coverage if the bundle can keep none of them.
    """
    tests, everyone = list[PromiseTest](), np.ones(len(found.labels), bool)
    for promise, decided in bundle.decisions(found.rows):
        rule = next(rule for kind, rule in bundle.rules.items() if isinstance(promise, kind))
        if promise.needs_labels and not promise.scope.per and not promise.is_out_of_reach(rule):
            tally = promise.tally(decided, found.rows, found.labels)
            tests.append(PromiseTest.of(promise, tally, everyone, sampling=found.sampling))
    protected = [test for test in tests if test.promise.rule_name != "sets"]
    states = {test.state for test in protected or tests}
    if State.BROKEN in states:
        return State.BROKEN
    are_enough = len(found.labels) >= _FEWEST_LABELS and found.size() >= _FEWEST_EFFECTIVE
    are_within = all(one.failures <= one.promise.limit * one.at_risk for one in protected or tests)
    return State.KEPT if are_enough and are_within and states == {State.KEPT} else State.UNKNOWN


def decide_guarded(
    bundle: Bundle,
    rows: Calibrated,
    guarded: Array,
    holds_back: bool,
    alpha: float | None = None,
    ids: Array | None = None,
    budget: ReviewBudget | None = None,
) -> Prediction:
    """The bundle's answer, with some rows `guarded`, and sent to a person if it `holds_back`.

    Those too are reviewed only as far as any `budget` allows.
    """
    rows = rows.withheld(guarded) if holds_back else rows
    answer = bundle.decide(bundle.within_capacity(rows, budget) if budget else rows, alpha, ids)
    vars(answer)["guarded"] = guarded
    return answer


class Guard:
    """Predicts as a bundle does, but accepts nothing while recent rows are unlike its usual ones.

    It needs no labels, and resumes by itself when the rows recover. It allows for a change in the
    class priors (label shift). It is a safeguard and no guarantee, since it sees only
    drift that moves the scores or features. Keep one for each stream of rows. It is thread-safe.
    Where the scores are a table, `groups`, `times` and `labels` may name its columns. It also holds
    a `review_capacity` over all its calls.

    Args:
        bundle: What `fit` or `load` returned.
        holds_back: If False, it only marks rows as `guarded`, and holds the capacity.

    Example:
        >>> import calibrant
        >>> guard = calibrant.Guard(calibrant.fit(*calibrant.example_scores()))
        >>> usual = calibrant.example_scores(500, seed=1)[0]
        >>> bool(guard.predict(10 * usual).accept.any()), guard.is_tripped
        (False, True)
        >>> bool(guard.predict(usual).guarded.any()), guard.is_tripped
        (False, False)
    """

    def __init__(self, bundle: Bundle, *, holds_back: bool = True) -> None:
        if not isinstance(bundle, Bundle):
            raise InputError("Guard takes a bundle, from calibrant.fit or calibrant.load.")
        require_baseline(bundle)
        self.bundle, self._cusum, self._budget = bundle, Cusum(), ReviewBudget()
        self._holds_back = holds_back

    @property
    def is_tripped(self) -> bool:
        """Whether it held back the latest row."""
        return self._cusum.is_tripped

    def predict(
        self,
        logits: Any = None,
        features: Any = None,
        segment: Any = None,
        alpha: float | None = None,
        *,
        probabilities: Any = None,
        logprobs: Any = None,
        votes: Any = None,
        segments: Any = None,
        ids: Any = None,
        model_version: str | None = None,
        groups: Any = None,
        times: Any = None,
        extra: Any = None,
    ) -> Prediction:
        """Answer as `Bundle.predict` does. During a trip, rows are `guarded` and not accepted.

        A call's rows are judged together, after those of earlier calls, unless they have `times`.

        Args:
            logits: Raw logits, (n, K), or a table of scores.
            features: Shape (n, D). Give them if the fit had them, since they show more drift.
            segment: Each row's value of the bundle's `segment`, or of its fit's only one.
            alpha: One of those that were fitted; the default is the first.
            probabilities: Shape (n, K), or (n,) for the positive class of two.
            logprobs: Log-probabilities, in either of those shapes.
            votes: Counts from repeated samples, (n, K).
            segments: In place of `segment`, a table or mapping that holds them.
            ids: Each row's id, which decides its `audit`.
            model_version: The base model that made the scores, which must be the bundle's.
            groups: Each row's group, such as its customer. A run from one group counts once.
            times: Each row's date or number, by which to judge the rows in order.
            extra: The columns that the costs name, if the table of scores lacks them.
        """
        bundle, contract = self.bundle, self.bundle.contract
        scores, kind = contract.one_kind(logits, probabilities, logprobs, votes)
        contract.check_model(contract.declared_model(model_version, scores))
        rows, features = self._read(
            scores, kind, features, segments if segment is None else segment, extra
        )
        count = len(rows.raw)
        groups, times = _column(groups, scores), _column(times, scores)
        guarded = self._cusum.update(
            require_baseline(bundle),
            drift_scores(bundle, rows, features),
            None if groups is None else as_names(groups, "groups", count),
            None if times is None else ArrayColumn(times, "times", count).times(),
        )
        ids = contract.ids(ids, scores, count) if bundle.audit_share else None
        return decide_guarded(bundle, rows, guarded, self._holds_back, alpha, ids, self._budget)

    def learn(
        self,
        scores: Any,
        labels: Any,
        *,
        features: Any = None,
        segments: Any = None,
        groups: Any = None,
        other_classes: Sequence[Any] = (),
        extra: Any = None,
    ) -> bool:
        """If labels show that drift is harmless, accept such rows again, and return True.

        The guard's `bundle` then counts them among its usual rows. Save it to keep that.

        Args:
            scores: The model's own scores, in the form that the fit had them, for 200 or more of
                the drifted rows. They must be drawn at random.
            labels: Each row's class, by name or by position.
            features: Shape (n, D), if the fit had them.
            segments: A table or mapping of the segments that the bundle needs.
            groups: Rows with the same value count as one.
            other_classes: Real classes that the model has no score for, which count as errors.
            extra: The columns that the costs name, if the table of scores lacks them.
        """
        bundle, kind = self.bundle, self.bundle.contract.kind
        rows, features = self._read(
            scores, None if kind == "logits" else kind, features, segments, extra
        )
        labels, groups = _column(labels, scores), _column(groups, scores)
        names = bundle.schema.with_other_classes(map(str, other_classes)).label_names
        truth = match_labels(labels, names, count := len(rows.raw))
        if (truth == NO_LABEL).any():
            raise InputError("Some rows have no label. Give a random sample, and label all of it.")
        units = None if groups is None else hash_text(as_names(groups, "groups", count))
        baseline, views = require_baseline(bundle), bundle.views(rows, features)
        found = Labelled(rows, truth, Sampling(groups=units))
        if not baseline.have_drifted(baseline.scores(views)):
            warn("These rows do not trip the guard, so it has nothing to learn from them.")
            return False
        if (state := state_on(bundle, found)) is not State.KEPT:
            warn(_HARMFUL if state is State.BROKEN else _UNPROVEN)
            return False
        regime = Regime.of_halves(views, found.sampling)
        self.bundle = replace(bundle, baseline=baseline.with_regime(regime))
        return True

    def _read(
        self, scores: Any, kind: Any, features: Any, segments: Any, extra: Any
    ) -> tuple[Calibrated, Array | None]:
        contract = self.bundle.contract
        raw = contract.logits(scores, kind)
        has_features = contract.feature_count or contract.needs_features
        features = contract.features(features, scores, len(raw), kind) if has_features else None
        segments = contract.segments(segments, scores, len(raw))
        return self.bundle.calibrate(
            raw, features, segments, contract.amounts(extra, scores, len(raw))
        ), features


def _column(given: Any, scores: Any) -> Any:
    """An argument's values, which may be given as the name of a column of the scores' table."""
    frame = Frame.of(scores) if isinstance(given, str) else None
    return given if frame is None else frame.column(given)
