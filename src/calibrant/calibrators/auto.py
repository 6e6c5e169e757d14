"""The calibrator that chooses for you."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..core.errors import UnsuitableError
from ..core.estimator import FLAG, NONE, setting, whole
from ..core.numerics import Array, softmax
from .base import Calibrator, as_masked_logits
from .names import METHODS, make_each
from .sample import Sample
from .selection import HeldOut, cross_validate, select
from .temperature import GENTLE_SHRINKAGE

DEFAULT_METHODS: dict[str, Any] = {
    "identity": {},
    "temperature": {"shrinkage": GENTLE_SHRINKAGE},
    "margin": {},
    "isotonic": {},
    "quadratic": {},
    "structured": {},
    "dirichlet+margin": {},
    "clustered": {},
}


@dataclass(eq=False, kw_only=True)
class Auto(Calibrator):
    """Cross-validates some `methods`, and keeps the best one or the best average of a few.

    `keep_prediction` admits only methods that never change the predicted class, and
    `logits_only` only those that need no features. `explain` says what was chosen and why, and
    `selection_` holds the same as plain data.
    """

    name = "auto"

    methods: Any = setting(None, METHODS | NONE)
    keep_prediction: bool = setting(False, FLAG)
    logits_only: bool = setting(False, FLAG)
    folds: int = setting(5, whole(2))
    seed: int = setting(0, whole(0))

    @property
    def keeps_prediction(self) -> bool:
        members = getattr(self, "members_", None)
        return (
            all(m.keeps_prediction for m in members.values()) if members else self.keep_prediction
        )

    @property
    def needs_features(self) -> bool:
        return any(member.needs_features for member in getattr(self, "members_", {}).values())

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

    def learn(self, sample: Sample) -> None:
        sample, everyone = sample.merged(), make_each(self.methods or DEFAULT_METHODS)
        skipped = {
            name: reason
            for name, one in everyone.items()
            if (reason := one.objection(sample) or self.exclusion(name, one))
        }
        candidates = {
            name: one.settled(sample) for name, one in everyone.items() if name not in skipped
        }
        held_out = {
            name: cross_validate(one, sample, self.folds, self.seed)
            for name, one in candidates.items()
        }
        self.choose(candidates, held_out, skipped, lambda one: one.fit_sample(sample))

    def choose(
        self,
        candidates: Mapping[str, Calibrator],
        held_out: Mapping[str, HeldOut],
        skipped: Mapping[str, str],
        fitted: Callable[[Calibrator], Calibrator] = lambda one: one,
    ) -> Self:
        """Choose among cross-validated candidates. `fitted` fits any that are not yet."""
        if not candidates:
            raise UnsuitableError(f"No method is left to choose from. {' '.join(skipped.values())}")
        self.selection_: dict[str, Any] = select(candidates, held_out) | {"skipped": dict(skipped)}
        self.cautions_: list[str] = []  # the pipeline keeps its members' warnings here
        self.members_ = {name: fitted(candidates[name]) for name in self.selection_["weights"]}
        self.n_classes_ = next(iter(self.members_.values())).n_classes_
        return self

    def transform(self, logits: Array, features: Array | None) -> Array:
        if len(self.members_) == 1:
            return next(iter(self.members_.values())).transform(logits, features)
        mixture = np.zeros(logits.shape)
        for name, share in self.selection_["weights"].items():
            mixture += share * softmax(self.members_[name].transform(logits, features))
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
