"""Whether the labelled rows of a period are representative, and weights for when they are not."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...core.errors import warn
from ...core.numerics import Array, row_max, softmax
from ...core.rows import NO_LABEL, Rows
from ...core.statistics.intervals import binomial_tail
from ...core.statistics.sampling import Sampling
from ...model.promises.evidence import Calibrated
from ..fit.splitting import sample_rows
from .history import History

BIAS_LEVEL = 0.01
"""The significance level for rejecting "the labelled rows are a random sample"."""

_MIN_GAP = 0.03  # in standard deviations, between the labelled rows and all rows
_MIN_SKEW = 0.15  # in a class's probability of being labelled, as a share of the overall one
_NEARLY_ALL = 0.9
_MAX_VALUES = 20  # of a segment or the predicted class; the most common are tested
_MAX_CELLS = 1_000_000
_STRONG, _MODERATE = np.log(100), np.log(10)  # evidence, as log-likelihood ratios

_MAX_BANDS, _MIN_BAND_ROWS = 64, 20
_MIN_GAIN = 12  # bits, which a split seldom gains by chance


class Difference(NamedTuple):
    """The trait in which the labelled rows differ most significantly from the others."""

    p_value: float
    trait: str


@dataclass(frozen=True)
class BiasTests:
    """Tests for selection bias, which compare labelled and unlabelled rows of the same period."""

    history: History
    calibrated: Calibrated
    """Its rows under the bundle as it was fitted, which biased labels cannot have affected."""

    def difference(self) -> Difference:
        """Selection by score, by segment or by outcome shows as a difference in some trait."""
        found = []
        for trait, values in self._traits():
            centred = self._centred(values)
            for span in self._spans:
                surplus, variance = self._surplus(centred, span)
                spread = max(float(centred[span].std()), 1e-12)
                gap = abs(surplus) / max(self._known[span].sum(), 1) / spread
                p_value = _bennett_bound(abs(surplus), variance, np.abs(centred[span]).max())
                found.append(Difference(p_value if gap >= _MIN_GAP else 1, trait))
        p_value, trait = min(found)
        return Difference(min(p_value * len(found), 1.0), trait)

    def favoured_class(self) -> int | None:
        """A class that may be over-represented only because its labels arrive sooner.

        Weak scores can hide that bias. So if the labels' class frequencies differ from the
        predicted ones, a likelihood ratio must show that the scores would have revealed it.
        """
        everything = self._spans[0]
        for span in self._spans:
            if (rates := self._skewed_rates(span)) is not None:
                chances = self.calibrated.probabilities @ rates
                here, ever = (
                    self._log_likelihood_ratio(chances, rows) for rows in (span, everything)
                )
                if here > _MODERATE or ever > -_STRONG or self._hides_a_class(rates, span):
                    return int(rates.argmax())
        return None

    def favoured_class_given(self, bands: Array) -> int | None:
        """The same, for labels that are declared to be selected by score.

        Selection by outcome looks like a smooth selection by score. So the bands must predict
        which rows have labels clearly better than selection by outcome does.
        """
        if (rates := self._skewed_rates(self._spans[0])) is None:
            return None
        chances = np.clip(self.calibrated.probabilities @ rates, 1e-9, 1 - 1e-9)
        mean = self._period_mean(chances)
        odds = chances / (1 - chances) * (1 - mean) / mean * self._share
        by_outcome = odds / (odds + 1 - self._share)
        by_band = (np.bincount(bands, self._known) / np.maximum(np.bincount(bands), 1))[bands]
        fits = [np.log(np.where(self._known, p, 1 - p) + 1e-9).sum() for p in (by_band, by_outcome)]
        is_proved = fits[0] - fits[1] > _STRONG * len(np.unique(bands))
        return None if is_proved else int(rates.argmax())

    def _skewed_rates(self, span: Array) -> Array | None:
        """Each class's labelling rate if the probabilities are right, where the rates differ."""
        weights, known = self.history.sampling_weight * span, self._known & span
        probabilities, labels = self.calibrated.probabilities, self.history.rows.labels[known]
        classes, sampling = probabilities.shape[1], Sampling.of(self.history.rows)
        count, weights = sampling[known].size(len(labels)), sampling.weigh(weights)
        labelled = np.bincount(labels, weights[known], classes)
        seen = count * labelled / labelled.sum()
        forecast = np.minimum(np.average(probabilities[known], axis=0, weights=weights[known]), 1)
        p_values = np.minimum(
            binomial_tail(seen, count, forecast), binomial_tail(count - seen, count, 1 - forecast)
        )
        missing = np.maximum(weights @ probabilities - labelled, 1e-9)
        missing *= weights[~known].sum() / missing.sum()
        rates = labelled / (labelled + missing)
        is_skewed = np.abs(rates * weights.sum() / labelled.sum() - 1) > _MIN_SKEW
        return rates if (is_skewed & (2 * classes * p_values < BIAS_LEVEL)).any() else None

    def _hides_a_class(self, rates: Array, span: Array) -> bool:
        """Whether the few unlabelled rows may be just those of a rare class that is missing.

        A shift that blurs that class's scores would pass the likelihood ratio.
        """
        share = np.average(self._known[span], weights=self.history.sampling_weight[span])
        return bool(share > _NEARLY_ALL and rates.min() < share / 2)

    def _log_likelihood_ratio(self, chances: Array, span: Array) -> float:
        """The evidence for labelling with these probabilities, against at random."""
        centred = self._centred(chances)
        surplus, variance = self._surplus(centred, span)
        mean = np.clip(chances - centred, 1e-6, 1 - 1e-6)
        slope = self._share * (1 - self._share) / (mean * (1 - mean))
        expected = (slope * centred**2)[span].sum()
        return float((surplus - expected / 2) * expected / max(variance, 1e-12))

    def _traits(self) -> Iterator[tuple[str, Array]]:
        rows = self.calibrated
        ranks = np.searchsorted(np.sort(rows.confidence), rows.confidence) / len(rows.confidence)
        yield "confidence", ranks
        yield "confidence", rows.confidence
        for low, high in ((0, 0.1), (0.3, 0.7), (0.9, 1)):
            yield "confidence", (low <= ranks) & (ranks <= high)
        if len(rows.classes) == 2:
            yield "forecast", rows.probabilities[:, 1]
        categories = {"predicted class": rows.predicted, **self.history.rows.segments}
        for trait, values in categories.items():
            names, counts = np.unique(values, return_counts=True)
            for name in names[np.argsort(-counts)[:_MAX_VALUES]]:
                yield trait, values == name

    def _surplus(self, centred: Array, span: Array) -> tuple[float, float]:
        """The labelled rows' total, and its variance if they were drawn at random."""
        terms = (self._known - self._share) * centred * span
        variance = float((self._share * (1 - self._share)) @ (centred**2 * span))
        if self._units is not None:
            variance = max(variance, float((np.bincount(self._units, terms) ** 2).sum()))
        return float(terms.sum()), variance

    def _centred(self, values: Array) -> Array:
        return values - self._period_mean(values)

    def _period_mean(self, values: Array) -> Array:
        period = self.history.period
        return (np.bincount(period, values) / np.maximum(np.bincount(period), 1))[period]

    @cached_property
    def _known(self) -> Array:
        return self.history.is_labelled

    @cached_property
    def _share(self) -> Array:
        return self._period_mean(self._known)

    @cached_property
    def _units(self) -> Array | None:
        groups = self.history.rows.groups
        return None if groups is None else np.unique(groups, return_inverse=True)[1]

    @cached_property
    def _spans(self) -> list[Array]:
        """All the rows, and then the newest periods, whose bias the older would dilute."""
        period = self.history.period
        last = period[self.history.is_fresh].max(initial=period.min())
        spans = period >= 0, period <= last, period == period.min()
        return [s for s in {int(s.sum()): s for s in spans}.values() if self._known[s].any()]


def _bennett_bound(excess: float, variance: float, largest: float) -> float:
    """Bennett's two-sided bound on the chance that a sum of bounded terms deviates this far."""
    if variance <= 0 or largest <= 0:
        return 1.0
    ratio = largest * excess / variance
    return min(2 * np.exp(-variance / largest**2 * ((1 + ratio) * np.log1p(ratio) - ratio)), 1.0)


def warn_if_biased(rows: Rows) -> None:
    """Warn if the model's scores show that the labelled rows are not representative of all."""
    if (rows.labels == NO_LABEL).all() or (rows.labels != NO_LABEL).all():
        return
    rows = sample_rows([replace(rows, features=None)], _MAX_CELLS // rows.logits.shape[1], seed=0)
    probabilities, zeros = softmax(rows.logits), np.zeros(len(rows), np.int64)
    predicted, confidence = probabilities.argmax(axis=1), row_max(probabilities)
    own = Calibrated(
        rows.logits,
        rows.logits,
        probabilities,
        predicted,
        confidence,
        predicted,
        rows.schema.classes,
    )
    history = History(rows, zeros, zeros + 1, zeros, rows.labels != NO_LABEL, {})
    if not history.is_labelled.any():
        return
    if (found := BiasTests(history, own).difference()).p_value < BIAS_LEVEL / 10:
        warn(
            f"The labelled rows differ in {found.trait} from the unlabelled ones, so they are not "
            "representative. No figure or promise from them holds for all rows. Label a random "
            "share."
        )


def find_bands(history: History, rows: Calibrated) -> Array:
    """Each row's band of scores, within which the labelled share is constant.

    A small tree finds the bands, so their edges fall where the user's own rule has them.
    """
    from sklearn.tree import DecisionTreeClassifier

    known = history.is_labelled
    log_error = np.log(np.maximum(1 - rows.confidence, 1e-300))
    traits = np.column_stack([log_error, rows.predicted, rows.probabilities[:, -1], history.period])
    tree = DecisionTreeClassifier(
        criterion="entropy",
        max_leaf_nodes=_MAX_BANDS,
        min_samples_leaf=_MIN_BAND_ROWS,
        min_impurity_decrease=_MIN_GAIN / len(known),
        random_state=0,
    )
    return tree.fit(traits, known).apply(traits)


def band_weights(history: History, bands: Array) -> Array:
    """Inverse probability weights: one over the labelled share of each band, or else infinite."""
    everyone = np.bincount(bands, history.sampling_weight)
    with np.errstate(divide="ignore", invalid="ignore"):
        return (everyone / np.bincount(bands, history.sampling_weight * history.is_labelled))[bands]
