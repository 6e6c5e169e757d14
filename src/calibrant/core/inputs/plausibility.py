"""Sanity checks for misread input: implausible scores and labels, or features unlike the fit's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ..errors import listed, warn
from ..numerics import Array, row_blocks, softmax
from ..rows import NO_LABEL, Rows, Schema
from .features import categories_in

_BINS, _RANGE = 4096, 5.0  # of the log-odds' inverse hyperbolic sine
_FEWEST_ROWS, _FEWEST_OF_A_CLASS = 50, 5
_STANDARD_ERRORS = 4
_ROWS_PER_CLASS = 10
_FAR_BELOW = 0.8  # of chance
_FAR_BETTER = 2  # times the recall of the classes that another order moves
_RELATED_Z = 2.33  # which unrelated labels pass one time in a hundred
_CLEAR_Z = 5  # which none of a thousand labels passes by chance
_ROWS_TO_CROSS = 5000
_MOST_ORDERED, _CELLS_OF_A_BATCH = 1000, 200_000

_MANY_UNSEEN = 0.1
_ENOUGH_ROWS = 20


def plausibility_of(schema: Schema) -> "Plausibility":
    """An empty check for rows of this schema."""
    return (MultilabelPlausibility if schema.is_multilabel else Plausibility)(schema)


class Plausibility:
    """Compares scores with labels, a batch at a time and in constant memory."""

    def __init__(self, schema: Schema) -> None:
        self._schema, count = schema, len(schema.classes)
        self._labels, self._predicted = np.zeros((2, count), np.int64)
        self._right = 0
        self._odds = np.zeros((2, _BINS), np.int64)
        self._confusion = np.zeros((count, count) if count <= _MOST_ORDERED else (0, 0), np.int64)
        self._moments = np.zeros((5, count))
        """For each class, over some rows: their number, and the sums of y, p, p² and yp."""

    def add(self, rows: Rows) -> None:
        """Count a batch's labelled rows."""
        count = len(self._labels)
        known = (rows.labels != NO_LABEL) & (rows.labels < count)
        labels, predicted = rows.labels[known], rows.logits.argmax(axis=1)[known]
        self._labels += np.bincount(labels, minlength=count)
        self._predicted += np.bincount(predicted, minlength=count)
        self._right += int((labels == predicted).sum())
        if self._confusion.size:
            np.add.at(self._confusion, (labels, predicted), 1)
        some = np.flatnonzero(known)[:: 1 + len(labels) * count // _CELLS_OF_A_BATCH]
        p, y = softmax(rows.logits[some]), rows.labels[some]
        own = (np.bincount(y, weights, count) for weights in (None, p[np.arange(len(y)), y]))
        self._moments += [np.full(count, len(y)), next(own), p.sum(0), (p * p).sum(0), next(own)]
        if count == 2:
            odds = np.arcsinh(np.diff(rows.logits[known]).ravel()) / _RANGE
            bins = ((odds.clip(-1, 1) + 1) / 2 * (_BINS - 1)).astype(np.int64)
            self._odds += np.bincount(labels * _BINS + bins, minlength=2 * _BINS).reshape(2, -1)

    @property
    def repeats_the_prediction(self) -> bool:
        """Whether every label is the predicted class, or for two classes follows a threshold."""
        rows = int(self._labels.sum())
        if rows < _FEWEST_ROWS or rows - self._labels.max() < _FEWEST_OF_A_CLASS:
            return False
        if len(self._labels) > 2:
            return self._right == rows
        shared = self._odds.min(axis=0).sum()  # the threshold may fall inside a bin
        low, high = map(np.flatnonzero, self._odds)
        return self._right == rows or bool(low.max() <= high.min() and shared <= 1)

    def problems(self) -> Iterator[str]:
        """Each implausible result, with what to check."""
        yield from list(self.misreadings()) or filter(None, [self.weakness()])

    def weakness(self) -> str | None:
        """Whether the scores follow the labels, as misaligned rows would not, but the wrong way."""
        text = (
            f"In {self._labels.sum():,} rows, the scores do slightly worse than chance. The model "
            "may be out of date, or its classes in another order."
        )
        return text if self._relation() < -_RELATED_Z else None

    def misreadings(self) -> Iterator[str]:
        """Any sign that the scores and the labels do not belong together."""
        rows, classes = int(self._labels.sum()), self._schema.classes
        if self._schema.scores == "confidence" and rows >= _FEWEST_ROWS and not self._labels.all():
            yield (
                f"The model's answer is {classes[self._labels.argmax()]} in all {rows:,} rows. "
                "Check the columns of labels and answers, and that they spell the classes alike."
            )
        elif self.repeats_the_prediction:
            yield (
                f"The scores predict all {rows:,} labels without one mistake. Check that the "
                "labels are the truth and not the model's own prediction, and that the model was "
                "not trained on these rows."
            )
        elif shortfall := self._ranking() if len(classes) == 2 else self._accuracy(rows):
            yield (
                f"The scores do far worse than chance: {shortfall}. Check the order of the "
                "classes, which one is positive, and that each row has its own label."
            )
        elif other := self.other_order():
            yield f"{other} Check the order of the classes."
        elif self._predicted[self._labels == 0].sum() > max(rows / 4, _FEWEST_ROWS) and (
            rows >= _ROWS_PER_CLASS * len(classes)
        ):
            yield (
                f"Each row has {len(classes)} scores, yet the labels are of "
                f"{np.count_nonzero(self._labels)} classes only. If the scores are an ensemble's, "
                "give them the shape (rows, members, classes), or (rows, members, 1)."
            )
        elif abs(self._relation()) <= _RELATED_Z:
            yield (
                f"In {rows:,} rows, the scores tell no more of the labels than chance would. Check "
                "that the labels are of this task, and that each row has its own."
            )

    def other_order(self) -> str | None:
        """Which classes seem to be swapped, if another order of them does far better."""
        classes, counts = self._schema.classes, self._confusion
        if len(classes) == 2:
            swapped = f"The scores of {classes[0]!r} and {classes[1]!r} seem to be swapped"
            return (shortfall := self._ranking()) and f"{swapped}: {shortfall}."
        if not (counts.max(axis=1, initial=0) > _FAR_BETTER * counts.diagonal() + 5).any():
            return None
        from scipy.optimize import linear_sum_assignment

        recalls = counts / (counts.sum(axis=1, keepdims=True) + _ROWS_PER_CLASS)
        own, best = linear_sum_assignment(recalls, maximize=True)
        own, best = own[own != best], best[own != best]
        ours, theirs = counts[own, own].sum(), counts[own, best].sum()
        is_far = recalls[own, best].sum() > _FAR_BETTER * recalls[own, own].sum()
        if not (is_far and theirs - ours > _STANDARD_ERRORS * math.sqrt(theirs + ours)):
            return None
        clearest = np.argmax(counts[own, best] - counts[own, own])
        now, then = np.array([0, theirs - ours]) / counts.sum() + self._right / counts.sum()
        return (
            f"Another order would raise the accuracy from {now:.1%} to {then:.1%}: rows labelled "
            f"{classes[own[clearest]]!r} are predicted as {classes[best[clearest]]!r}."
        )

    def _relation(self) -> float:
        """The z-score of the true class's probability, against shuffled labels. NaN on few rows."""
        rows, y, p, squares, both = self._moments
        if rows[0] - y.max() < _FEWEST_ROWS:
            return math.nan
        excess, variances = (both - y * p / rows).sum(), (squares / rows - (p / rows) ** 2).clip(0)
        spread = (y * (1 - y / rows)) @ variances * len(y) / (len(y) - 1)
        return float(excess / math.sqrt(spread)) if spread else 0.0

    def _ranking(self) -> str | None:
        negatives, positives = self._odds.astype(np.float64)
        fewer, pairs = self._labels.min(), float(np.prod(self._labels, dtype=np.float64))
        if not fewer:
            return None
        auc = float(positives @ (negatives.cumsum() - negatives / 2) / pairs)
        error = math.sqrt((self._labels.sum() + 1) / (12 * pairs))
        return f"their AUC is {auc:.2f}" if _is_far_below(auc, 0.5, error) else None

    def _accuracy(self, rows: int) -> str | None:
        if not rows:
            return None
        chance, accuracy = float(self._labels / rows @ self._predicted / rows), self._right / rows
        if not _is_far_below(accuracy, chance, math.sqrt(chance * (1 - chance) / rows)):
            return None
        return f"{accuracy:.1%} are right, where guessing gets {chance:.1%}"


def _is_far_below(found: float, chance: float, error: float) -> bool:
    return bool(found < min(_FAR_BELOW * chance, chance - _STANDARD_ERRORS * error))


class MultilabelPlausibility(Plausibility):
    """Correlates each label's score with whether it applies, and with whether that is known."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._applies, self._is_known = np.zeros((2, 5, count := len(schema.classes)))
        self._crossed, self._crossed_rows = (
            np.zeros((count, count) if count <= _MOST_ORDERED else 0),
            0,
        )

    def add(self, rows: Rows) -> None:
        for block in row_blocks(rows.logits.shape):
            some = rows[block].labelled()
            scores, is_known = np.arcsinh(some.logits.astype(np.float64)), some.truth != NO_LABEL
            self._applies += _moments(is_known, some.truth == 1, scores)
            self._is_known += _moments(np.ones_like(is_known), is_known, scores)
            if self._crossed.size and self._crossed_rows < _ROWS_TO_CROSS and len(some):
                self._crossed += _standardised(scores).T @ _standardised(some.truth == 1)
                self._crossed_rows += len(some)

    @property
    def repeats_the_prediction(self) -> bool:
        return False

    def other_order(self) -> str | None:
        return None

    def problems(self) -> Iterator[str]:
        yield from self.misreadings()
        yield from filter(None, [self.bias()])

    def misreadings(self) -> Iterator[str]:
        z, (rows, events, *_) = _z_scores(self._applies), self._applies
        is_tested = np.minimum(events, rows - events) >= _ENOUGH_ROWS
        if is_tested.any() and z[is_tested].sum() < _RELATED_Z * np.sqrt(is_tested.sum()):
            yield (
                "The scores tell no more of the labels than chance would. Check that both have "
                "their columns in the same order, and that each row has its own labels."
            )
        elif misplaced := self._named(is_tested & ((z < -_CLEAR_Z) | self._suit_others())):
            yield (
                f"The scores of {misplaced} do not follow their own labels. Check that the labels' "
                "columns are in the order of the scores'."
            )

    def _suit_others(self) -> Array | bool:
        """Where a score follows another label far better, and its label another score."""
        if not self._crossed_rows:
            return False
        z = self._crossed / np.sqrt(self._crossed_rows)
        others = np.minimum(z.max(axis=0), z.max(axis=1))
        return others > 2 * np.maximum(z.diagonal(), _CLEAR_Z)

    def bias(self) -> str | None:
        """Why the known labels are not representative of those that are unknown, if so."""
        z = np.abs(_z_scores(self._is_known))
        if names := self._named((z > _CLEAR_Z) & (z**2 > self._is_known[0] / 100)):
            return (
                f"For {names}, whether the label is known depends on its score. So the known ones "
                "are not representative, and no promise from them holds for all. Have every label "
                "checked on a random share of the rows."
            )
        return None

    def _named(self, which: Array) -> str:
        names = [self._schema.classes[at] for at in np.flatnonzero(which)]
        return listed(names, 3) if names else ""


def _standardised(values: Array) -> Array:
    return (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-9)


def _moments(counted: Array, y: Array, scores: Array) -> Array:
    """For each column: the count, and the sums of y, the scores, their squares and the products."""
    scores = scores * counted
    return np.array([part.sum(axis=0) for part in (counted, y, scores, scores**2, scores * y)])


def _z_scores(moments: Array) -> Array:
    """Each column's correlation, in standard errors."""
    n, y, total, squares, products = moments
    spread = y * (n - y) * np.maximum(n * squares - total**2, 0) / np.maximum(n, 1)
    return np.where(spread > 1e-6, n * products - y * total, 0) / np.sqrt(spread + 1e-6)


@dataclass(frozen=True, eq=False)
class FeatureProfile:
    """Each column's share of missing values, and its categories or else its range."""

    categories: dict[int, Array]
    missing: Array
    lowest: Array
    highest: Array

    @classmethod
    def of(cls, features: Array, weights: Array) -> Self:
        """From the fit rows."""
        missing = np.average(np.isnan(features), axis=0, weights=weights)
        ends = (end.reduce(features, axis=0).astype(np.float64) for end in (np.fmin, np.fmax))
        return cls(categories_in(features, weights), missing, *ends)

    def check(self, features: Array, schema: Schema) -> None:
        """Warn of the symptoms of a failed join, a renamed category or swapped columns."""
        if len(features):
            for text in self._problems(features, schema):
                warn(text)

    @cached_property
    def _usual_range(self) -> tuple[Array, Array]:
        span = self.highest - self.lowest
        return self.lowest - span, self.highest + span

    def _problems(self, features: Array, schema: Schema) -> Iterator[str]:
        names = schema.feature_names or tuple(map(str, range(features.shape[1])))
        missing, (low, high) = np.isnan(features).mean(axis=0), self._usual_range
        is_emptier = (missing > (1 + self.missing) / 2) & (len(features) >= _ENOUGH_ROWS)
        is_emptier |= (self.missing == 0) & (missing > _MANY_UNSEEN)
        for at in np.flatnonzero(is_emptier).tolist():
            yield (
                f"The feature {names[at]!r} is missing in {missing[at]:.0%} of these rows, and was "
                f"in {self.missing[at]:.0%} of the fit's. Their probabilities may be wrong."
            )
        is_far = (features < low) | (features > high)
        for at in set(np.flatnonzero(is_far.mean(axis=0) > 0.5).tolist()) - self.categories.keys():
            yield (
                f"The feature {names[at]!r} lies far outside the fit's {self.lowest[at]:g} to "
                f"{self.highest[at]:g}. Check its unit, and the order of the features."
            )
        for at, codes in self.categories.items():
            unseen = np.mean(~np.isin(features[:, at], codes)) - missing[at]
            if unseen > _MANY_UNSEEN:
                seen = listed(schema.categories.get(names[at], ()), 3)
                yield (
                    f"{unseen:.0%} of these rows have a category of {names[at]!r} that the fit did "
                    f"not see. It saw categories such as {seen}."
                )
