"""Whether rows that name no base model hold another one's scores, or have only drifted.

Two explanations compete, by their log-likelihoods. One is a mixture, in which some share of the
rows comes from the other model. The other is drift: any change in the distribution of the scores,
with a new scale and bias for the probabilities. docs/retraining.md gives the limits.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...core.errors import InputError, captured_warnings
from ...core.numerics import Array, at_labels, free_energy, logit_gap, softmax
from ...core.rows import NO_LABEL, Rows
from ...model.bundle.bundle import Bundle
from ...model.bundle.online_state import bounded
from ...model.promises.evidence import Calibrated
from ..evaluate.outcomes import Outcomes, calibrate_rows, reference_of
from ..online import Observed

_SHARES = np.linspace(0.01, 1, 100)
_GAP_BINS, _ENERGY_BINS, _CLASS_POOLS = 6, 3, 10
_LEVEL = 1e-3  # the significance level for a change in the scores
_DECISIVE = 10  # in nats, which is a likelihood ratio of 22,000
_NEARLY_ALL = 0.85
_LABEL_NOISE = 0.02  # the share of labels taken to be random, so that no few of them decide


def other_models_share(rows: Rows, own: Bundle, other: Bundle, least: float) -> float:
    """The share of some rows that seem to be `other`'s scores, or 0 if it is under the `least`.

    The rows meet the contract of `own`. They are another's if labels fit the mixture better than
    any recalibration, or if the scores have changed and the mixture explains nearly all of that.
    """
    if len(own.classes) != len(other.classes) or not (own.reference and other.reference):
        return 0
    ours = _Origin(own, rows, np.arange(len(own.classes)))
    return max(_share(ours, _Origin(other, rows, one), least) for one in _column_orders(own, other))


def _column_orders(own: Bundle, other: Bundle) -> Iterator[Array]:
    """A caller's list keeps the other model's order of classes, but named columns are reordered."""
    yield np.arange(len(own.classes))
    if own.classes != other.classes and set(own.classes) == set(other.classes):
        yield np.array([own.classes.index(name) for name in other.classes])


@dataclass(frozen=True)
class _Origin:
    """The hypothesis that some rows are the scores of a bundle's base model."""

    bundle: Bundle
    rows: Rows
    columns: Array
    """The column of the rows' logits for each of the bundle's classes."""

    @cached_property
    def reference(self) -> Outcomes:
        return reference_of(self.bundle)

    @cached_property
    def calibrated(self) -> Calibrated | None:
        """None if the rows lack something that the bundle needs."""
        rows, contract = self.rows, self.bundle.contract
        rows = replace(rows, logits=rows.logits[:, self.columns])
        rows = replace(rows, schema=replace(rows.schema, classes=self.bundle.classes))
        try:
            with captured_warnings():
                return calibrate_rows(self.bundle, contract.conform(rows, ""))
        except InputError:
            return None

    def top_shares(self, predicted: Array, top: Array) -> Array:
        """How often the model's highest logit is in each pool of columns.

        The reference has only the calibrated prediction, so these rows show how the two relate.
        """
        count, pools = len(self.columns), min(len(self.columns), _CLASS_POOLS)
        joint = np.bincount(predicted * pools + top, minlength=count * pools).reshape(count, pools)
        joint = joint + np.eye(pools)[self.columns % pools]
        return _smoothed(self.reference.predicted, count) @ (joint / joint.sum(axis=1)[:, None])

    def label_likelihoods(self, logits: Array) -> Array:
        """The probability of each labelled row's label, from logits of the bundle's classes."""
        classes, known = self.bundle.classes, self.rows.labels != NO_LABEL
        places = [classes.index(c) if c in classes else NO_LABEL for c in self.rows.schema.classes]
        labels = np.array(places)[self.rows.labels[known]]
        chances = np.where(labels == NO_LABEL, 0, at_labels(softmax(logits), labels))
        return (1 - _LABEL_NOISE) * chances + _LABEL_NOISE / len(classes)


class _Trait(NamedTuple):
    """A category for each row, and the categories' shares under each model."""

    found: Array
    ours: Array
    theirs: Array


def _share(ours: _Origin, theirs: _Origin, least: float) -> float:
    from scipy.special import chdtri

    rows, traits = ours.rows, [_shape_of_logits(ours, theirs)]
    by_labels, drift_of_labels, labels_decide = np.zeros(len(rows)), 0.0, False
    if ours.calibrated and theirs.calibrated:
        top = rows.logits.argmax(axis=1) % _CLASS_POOLS
        own = ours.top_shares(ours.calibrated.predicted, top)
        traits.append(_Trait(top, own, theirs.top_shares(theirs.calibrated.predicted, top)))
        if (known := rows.labels != NO_LABEL).any() and not rows.schema.is_multilabel:
            logs, count = bounded(ours.calibrated.logits[known]), int(known.sum())
            refit = Observed(logs, rows.labels[known], np.ones(count), np.zeros(count))
            as_ours = ours.label_likelihoods(logs)
            as_theirs = theirs.label_likelihoods(theirs.calibrated.logits[known])
            by_labels[known] = np.log(as_theirs / as_ours)
            drift_of_labels = np.log(ours.label_likelihoods(refit.recalibrated()) / as_ours).sum()
            share, gain = _best_mixture(by_labels[known])
            labels_decide = share >= least and gain > max(drift_of_labels, 0) + _DECISIVE

    by_scores = sum(np.log(one.theirs / one.ours)[one.found] for one in traits)
    drift_of_scores = sum(
        np.log(_smoothed(one.found, len(one.ours)) / one.ours)[one.found].sum() for one in traits
    )
    # A reference is a sample too, and its noise counts once for each of these rows.
    degrees = sum(len(np.unique(one.found)) - 1 for one in traits) or 1
    noise = (1 + len(rows) / min(len(ours.reference), len(theirs.reference))) / 2
    change = drift_of_scores - degrees * noise + max(drift_of_labels - len(ours.columns) / 2, 0)
    share, gain = _best_mixture(by_scores + by_labels)
    explains = gain > max(chdtri(degrees, _LEVEL) * noise, _NEARLY_ALL * change)
    return max(share, least) if labels_decide or (explains and share >= least) else 0


def _shape_of_logits(ours: _Origin, theirs: _Origin) -> _Trait:
    """Cells of equal mass by the logit gap, and within each by energy. No bundle affects those."""
    logits, references = ours.rows.logits, (ours.reference, theirs.reference)
    gaps = np.concatenate([*(one.gap for one in references), logit_gap(logits)])
    energies = np.concatenate([*(one.energy for one in references), free_energy(logits)])
    is_reference = np.arange(len(gaps)) < len(gaps) - len(logits)
    bins = _binned(gaps, gaps[is_reference], _GAP_BINS)
    cells = bins * _ENERGY_BINS
    for one in np.unique(bins[is_reference]):
        inside = bins == one
        cells[inside] += _binned(energies[inside], energies[inside & is_reference], _ENERGY_BINS)
    own, others, found = np.split(cells, np.cumsum([len(one) for one in references]))
    return _Trait(found, *(_smoothed(one, _GAP_BINS * _ENERGY_BINS) for one in (own, others)))


def _binned(values: Array, sample: Array, bins: int) -> Array:
    """Edges lie just above quantiles, so that rounding never splits a block of tied values."""
    return np.searchsorted(np.quantile(sample, np.arange(1, bins) / bins) + 1e-3, values)


def _smoothed(categories: Array, count: int) -> Array:
    counts = np.bincount(categories, minlength=count) + 0.5
    return counts / counts.sum()


def _best_mixture(log_ratios: Array) -> tuple[float, float]:
    """The likeliest share of the other model's rows, and its gain in log-likelihood over none."""
    excess = np.expm1(log_ratios)
    gains = [np.log1p(share * excess).sum() for share in _SHARES]
    return float(_SHARES[np.argmax(gains)]), float(max(gains))
