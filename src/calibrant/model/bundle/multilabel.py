"""The bundle of a model whose rows may each have any number of labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ...core.numerics import Array, at_labels, sigmoid
from ...core.rows import NO_LABEL
from ...core.statistics.sampling import Sampling
from ..promises.evidence import Calibrated
from ..promises.multilabel import (
    MULTILABEL_PROMISES,
    LabelCoverage,
    LabelPromise,
    LabelSets,
    LabelThresholds,
)
from .bundle import Bundle
from .contract import Contract
from .prediction import MultilabelPrediction
from .saving import register_stored


class LabelRates(NamedTuple):
    """For each label, on the rows where it is known: its mean probability and its observed rate."""

    forecast: Array
    observed: Array
    trials: Array
    """The effective sample size."""

    @classmethod
    def of(cls, blocks: Iterable[tuple[Array, Array]], sampling: Sampling) -> Self:
        """From consecutive blocks of probabilities and indicators, of rows drawn in this way."""
        totals, start = np.zeros((3, 1)), 0
        for chances, truth in blocks:
            weights = sampling[start : (start := start + len(truth))].weigh(np.ones(len(truth)))
            is_known = truth != NO_LABEL
            totals = totals + [weights @ v for v in (chances * is_known, truth == 1, is_known)]
        known = np.maximum(totals[2], 1e-300)
        share = totals[2] / (sampling.weigh(np.ones(start)).sum() or 1)
        forecast = np.clip(totals[0] / known, 1e-6, 1 - 1e-6)
        return cls(forecast, np.minimum(totals[1] / known, 1), share * sampling.size(start))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class MultilabelBundle(Bundle):
    """Each label has a probability of its own, and `predict` gives a `MultilabelPrediction`.

    It has no rule for accepting a row or calling it unfamiliar, no guard and no online updates.
    """

    kinds = MULTILABEL_PROMISES

    escalation: Any = None
    novelty: Any = None
    label_rates: Array | None = None
    """The `LabelRates` of the conformal rows, which the monitor compares new rows with."""

    @property
    def label_sets(self) -> LabelSets:
        """The rule behind `sets`."""
        return self.rules[LabelCoverage]

    @property
    def thresholds(self) -> LabelThresholds:
        """The rule behind `label` and `review`."""
        return self.rules[LabelPromise]

    def _calibrate(
        self, raw: Array, features: Array | None, segments: Any, contract: Contract
    ) -> Calibrated:
        raw = np.ascontiguousarray(raw, np.float32)
        probabilities = sigmoid(logits := self.calibrator.transform(raw, None))
        top = logits.argmax(axis=1)
        columns = raw, logits, probabilities, top, at_labels(probabilities, top), raw.argmax(axis=1)
        return Calibrated(*columns, self.classes, dict(segments))

    def _answer(self, rows: Calibrated, decided: dict[str, Array]) -> Any:
        audit = decided.get("audit", np.zeros(len(rows.raw), bool))
        label, review = (decided[LabelPromise.output] == code for code in (1, 2))
        return MultilabelPrediction(
            self.classes, rows.probabilities, label, decided["sets"], review, audit
        )


register_stored("multi-label bundle", MultilabelBundle)
