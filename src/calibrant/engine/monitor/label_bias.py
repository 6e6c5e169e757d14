"""Whether the labelled rows of a period are representative, and weights for when they are not."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...core.numerics import Array
from ...core.statistics.intervals import binomial_tail
from ...core.statistics.sampling import Sampling
from ...core.statistics.selection import BIAS_LEVEL, Difference, Selection
from ...model.bundle.multilabel import LabelRates
from ...model.promises.evidence import Calibrated
from .history import History

_MIN_SKEW = 0.15  # in a class's probability of being labelled, as a share of the overall one
_NEARLY_ALL = 0.9
_STRONG, _MODERATE = np.log(100), np.log(10)  # evidence, as log-likelihood ratios

_MAX_BANDS, _MIN_BAND_ROWS = 64, 20
_MIN_GAIN = 12  # bits, which a split seldom gains by chance


@dataclass(frozen=True)
class BiasTests:
    """Tests for selection bias, which compare labelled and unlabelled rows of the same period."""

    history: History
    calibrated: Calibrated
    """Its rows under the bundle as it was fitted, which biased labels cannot have affected."""

    def difference(self) -> Difference:
        """The trait in which the labelled rows differ most significantly from the others."""
        probabilities, segments = self.calibrated.probabilities, self.history.rows.segments
        return self._selection.difference(probabilities, segments, self._spans)

    def favoured_class(self) -> int | None:
        """A class that may be over-represented only because its labels arrive sooner.

        Weak scores can hide that bias. So if the labels' class frequencies differ from the
        predicted ones, a likelihood ratio must show that the scores would have revealed it.
        """
        if self.history.rows.schema.is_multilabel:
            return self._favoured_label()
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
        mean = self._selection.stratum_mean(chances)
        odds = chances / (1 - chances) * (1 - mean) / mean * self._selection.share
        by_outcome = odds / (odds + 1 - self._selection.share)
        by_band = (np.bincount(bands, self._known) / np.maximum(np.bincount(bands), 1))[bands]
        fits = [np.log(np.where(self._known, p, 1 - p) + 1e-9).sum() for p in (by_band, by_outcome)]
        is_proved = fits[0] - fits[1] > _STRONG * len(np.unique(bands))
        return None if is_proved else int(rates.argmax())

    def _favoured_label(self) -> int | None:
        """The same test, as of two classes, on the label whose rate is furthest from predicted."""
        rows, chances = self.history.rows, self.calibrated.probabilities
        known = self._spans[-1] & self._known
        forecast, rate, trials = LabelRates.of(
            [(chances[known], rows.truth[known])], Sampling.of(rows)[known]
        )
        p_values = np.minimum(
            binomial_tail(rate * trials, trials, forecast),
            binomial_tail((1 - rate) * trials, trials, 1 - forecast),
        )
        if 2 * len(p_values) * p_values[at := int(p_values.argmin())] >= BIAS_LEVEL:
            return None
        schema = rows.schema.with_setting("task", None)
        binary = replace(rows, schema=schema, labels=rows.truth[:, at].astype(int), indicators=None)
        sides = np.column_stack([1 - chances[:, at], chances[:, at]])
        tests = BiasTests(
            replace(self.history, rows=binary), replace(self.calibrated, probabilities=sides)
        )
        return None if tests.favoured_class() is None else at

    def _skewed_rates(self, span: Array) -> Array | None:
        """Each class's labelling rate if the probabilities are right, where the rates differ."""
        weights, known = self.history.sampling_weight * span, self._known & span
        probabilities, labels = self.calibrated.probabilities, self.history.rows.labels[known]
        classes, sampling = probabilities.shape[1], Sampling.of(self.history.rows)
        count, weights = sampling[known].size(len(labels)), sampling.weigh(weights)
        labelled = np.bincount(labels, weights[known], classes)[:classes]
        if not labelled.any():
            return None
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
        centred = self._selection.centred(chances)
        surplus, variance = self._selection.surplus(centred, span)
        mean = np.clip(chances - centred, 1e-6, 1 - 1e-6)
        share = self._selection.share
        slope = share * (1 - share) / (mean * (1 - mean))
        expected = (slope * centred**2)[span].sum()
        return float((surplus - expected / 2) * expected / max(variance, 1e-12))

    @cached_property
    def _selection(self) -> Selection:
        return Selection(self._known, self.history.period, self.history.rows.groups)

    @cached_property
    def _known(self) -> Array:
        return self.history.is_labelled

    @cached_property
    def _spans(self) -> list[Array]:
        """All the rows, and then the newest periods, whose bias the older would dilute."""
        period = self.history.period
        last = period[self.history.is_fresh].max(initial=period.min())
        spans = period >= 0, period <= last, period == period.min()
        return [s for s in {int(s.sum()): s for s in spans}.values() if self._known[s].any()]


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
