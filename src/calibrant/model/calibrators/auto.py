"""The calibrator that chooses among the others, by a cross-validated trial of each."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import starmap
from operator import iadd
from typing import Any, Self

import numpy as np

from ...core.errors import UnsuitableError, captured_warnings, warn
from ...core.estimator import FLAG, NONE, setting, whole
from ...core.namespace import namespace_of
from ...core.numerics import Array, by_narrow_blocks
from ...core.rows import FeatureKind
from .base import Calibrator, any_needs_features, as_masked_logits, plugins_in
from .floor import Floor, has_zeros
from .names import METHODS, Chain, make_each
from .sample import Sample
from .segments import SegmentCorrection
from .selection import HeldOut, Selection, cross_validate, select
from .temperature import GENTLE_SHRINKAGE, Identity, RowTemperature

DEFAULT_METHODS: dict[str, Any] = {
    "identity": {},
    "temperature": {"shrinkage": GENTLE_SHRINKAGE},
    "margin": {},
    "isotonic": {},
    "quadratic": {},
    "structured": {},
    "dirichlet+margin": {},
    "clustered": {},
    "boosted": {},
}


@dataclass(frozen=True)
class MethodTrial:
    """A method with its cross-validated predictions, or the reason why it was skipped."""

    method: str
    skipped: str | None = None
    cautions: tuple[str, ...] = ()
    calibrator: Calibrator | None = None
    held_out: HeldOut | None = None

    def fitted(self, sample: Sample) -> Self:
        """The trial with its method fitted on all the rows. Warnings wait until it is chosen."""
        with captured_warnings() as raised:
            if self.calibrator is not None:
                self.calibrator.fit_sample(sample)
        return replace(self, cautions=(*self.cautions, *raised))


@dataclass(eq=False, kw_only=True)
class Auto(Calibrator):
    """Cross-validates some `methods`, and keeps the best one or the best average of a few.

    `keep_prediction` admits only methods that never change the predicted class, and
    `logits_only` only those that need no features. `explain` says what was chosen and why, and
    `selection_` holds the same as plain data. A method with no seed of its own takes `seed`.
    """

    name = "auto"

    methods: Any = setting(None, METHODS | NONE)
    keep_prediction: bool = setting(
        False, FLAG, "Only those that never change the predicted class."
    )
    logits_only: bool = setting(
        False, FLAG, "Only those that need no features or segments to predict."
    )
    correct_segments: bool = setting(
        True,
        FLAG,
        "Correct the probabilities by any of `data.segments` that shows a need. A `params.yaml` "
        "without this key corrects by no segment that its callers need not send.",
    )
    folds: int = setting(5, whole(2), "The folds of cross-validation.")
    seed: int = setting(0, whole(0))

    @property
    def keeps_prediction(self) -> bool:
        members = getattr(self, "members_", None)
        return (
            all(m.keeps_prediction for m in members.values()) if members else self.keep_prediction
        )

    @property
    def needs_features(self) -> bool:
        return any_needs_features(getattr(self, "members_", {}).values())

    @property
    def chosen(self) -> str:
        """The choice in a few words, such as "75% margin, 25% isotonic"."""
        self.check_fitted()
        weights = sorted(self.selection_["weights"].items(), key=lambda item: -item[1])
        if len(weights) == 1:
            return str(weights[0][0])
        return ", ".join(f"{share:.0%} {name}" for name, share in weights)

    def exclusion(self, name: str, candidate: Calibrator) -> str | None:
        """Why these settings rule a method out, if they do."""
        if self.keep_prediction and not candidate.keeps_prediction:
            return f"{name} may change the predicted class, and keep_prediction is set."
        if self.logits_only and candidate.needs_features:
            return f"{name} needs features, and logits_only is set."
        return None

    def candidates(self, kind: FeatureKind = "values") -> dict[str, Calibrator]:
        """Each method, unfitted, for features of this kind."""
        flags = {"categorical": kind == "leaves", "scale_columns": kind == "columns"}
        return make_each(self.methods or DEFAULT_METHODS, seed=self.seed, **flags)

    def try_method(self, name: str, candidate: Calibrator, sample: Sample) -> MethodTrial:
        """Cross-validate one of the candidates on a merged sample, unless it is ruled out."""
        if reason := candidate.objection(sample) or self.exclusion(name, candidate):
            return MethodTrial(name, reason)
        with captured_warnings() as raised:
            tuned = _tuned(candidate, sample)
        held_out = cross_validate(tuned, sample, self.folds, self.seed)
        return MethodTrial(name, None, tuple(raised), tuned, held_out)

    def learn(self, sample: Sample) -> None:
        sample = sample.merged()
        self.choose((self.try_method(*one, sample) for one in self.candidates().items()), sample)

    def choose(self, trials: Iterable[MethodTrial], sample: Sample | None = None) -> Self:
        """Keep the best blend of some trials. Without the `sample`, they must be fitted already."""
        tried, candidates, held_out, skipped = {}, {}, {}, {}
        for trial in trials:
            name, candidate = trial.method, trial.calibrator
            reason = trial.skipped if candidate is None else self.exclusion(name, candidate)
            if candidate is None or trial.held_out is None or reason:
                skipped[name] = str(reason)
            else:
                tried[name], candidates[name], held_out[name] = trial, candidate, trial.held_out
        if "identity" in candidates and any(map(_floor_of, candidates.values())):
            skipped["identity"] = "identity would leave the model's zeros at zero."
            del candidates["identity"]
        if not candidates:
            raise UnsuitableError(f"No method is left to choose from. {' '.join(skipped.values())}")
        self.selection_: Selection = {**select(candidates, held_out), "skipped": skipped}
        floors = (_floor_of(candidates[name]) for name in self.selection_["weights"])
        if floor := next(filter(None, floors), None):
            text = f"The scores hold zeros, so {floor:.2g} is first added to every probability."
            self.selection_["reasons"].insert(0, text)
        self.members_ = {name: candidates[name] for name in self.selection_["weights"]}
        self.correction_ = self._correction(held_out)
        kept = [tried[n] if sample is None else tried[n].fitted(sample) for n in self.members_]
        self.n_classes_ = next(iter(self.members_.values())).n_classes_
        self.cautions_ = list(dict.fromkeys(text for trial in kept for text in trial.cautions))
        for text in self.cautions_:
            warn(text)
        return self

    def _correction(self, held_out: dict[str, HeldOut]) -> SegmentCorrection | None:
        """The correction by named segments. The bundle applies it, since it has their values."""
        shares, rows = self.selection_["weights"], next(iter(held_out.values()))
        if self.logits_only or not (self.correct_segments and rows.segments and len(rows.labels)):
            return None
        blend = np.sum([share * held_out[n].probabilities for n, share in shares.items()], axis=0)
        correction = SegmentCorrection(keep_prediction=self.keep_prediction)
        used = correction.learn(replace(rows, probabilities=blend)).columns
        self.selection_["reasons"] += [
            f"Corrected each value of {name}, since they differ significantly."
            if name in used
            else f"The values of {name} showed no need of a correction."
            for name in rows.segments
        ]
        return correction if used else None

    def transform(self, logits: Array, features: Array | None) -> Array:
        if len(self.members_) == 1:
            return next(iter(self.members_.values())).transform(logits, features)
        is_large = namespace_of(logits).has_many_rows(logits)
        if is_large and not self.needs_features and not any(plugins_in(self.members_)):
            return by_narrow_blocks(lambda _, block: self._blend(block, None), logits)
        return self._blend(logits, features)

    def _blend(self, logits: Array, features: Array | None) -> Array:
        xp = namespace_of(logits)

        def weighted(name: str, share: float) -> Array:
            scores = (member := self.members_[name]).transform(logits, features)
            probabilities = xp.normalised(scores) if _tops_at_zero(member) else xp.softmax(scores)
            probabilities *= share
            return probabilities

        mixture = reduce(iadd, starmap(weighted, self.selection_["weights"].items()))
        return as_masked_logits(mixture, logits)

    def explain(self) -> str:
        """The choice, the steps that led to it, and every candidate's held-out scores."""
        lines = [f"Chose {self.chosen}.", *self.selection_["reasons"]]
        for name, score in self.selection_["scores"].items():
            lines.append(
                f"  {name:<18} Brier {score['brier']:.4f}  NLL {score['nll']:.4f}  "
                f"loss {score['excess']:+.4f} ± {score['error']:.4f} against the choice"
            )
        lines += [
            f"  {name:<18} skipped: {why}" for name, why in self.selection_["skipped"].items()
        ]
        return "\n".join(lines)


def _tuned(candidate: Calibrator, sample: Sample) -> Calibrator:
    """The method with its settings chosen, and after a floor if the scores hold zeros."""
    named = candidate.steps if isinstance(candidate, Chain) else [candidate.name]
    if isinstance(candidate, Identity) or Floor.name in named or not has_zeros(sample):
        return candidate.tuned(sample)
    floor = Floor().fit_sample(sample)
    tuned = candidate.tuned(replace(sample, logits=floor.transform(sample.logits, None)))
    steps = tuned.steps if isinstance(tuned, Chain) else {tuned.name: tuned.get_params()}
    return Chain(steps={Floor.name: {"floor": floor.floor_}, **steps})


def _tops_at_zero(member: Calibrator) -> bool:
    """Whether each row's largest calibrated logit is 0, so that a softmax need not look for it."""
    last = member.steps_[-1] if isinstance(member, Chain) else member
    return type(last).transform is RowTemperature.transform


def _floor_of(tuned: Calibrator) -> float | None:
    steps = tuned.steps if isinstance(tuned, Chain) else {}
    return steps.get(Floor.name, {}).get("floor")
