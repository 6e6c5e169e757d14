"""Checking each kind of score, and turning it into logits."""

import numpy as np

from ...config.data import DataSettings, option
from ...core.arrays import SUM_TOLERANCE, as_logits
from ...core.errors import InputError, caution
from ...core.numerics import Array, row_max, row_sum
from ...core.rows import Reading
from ...core.score_kinds import ROUNDING, stored_kind, to_logits
from ..tables.table import Batch, Table
from .classes import arrange_classes, named_positive
from .layout import find_layout

_ROWS_TO_JUDGE_MARGINS = 50
_NOT_REMEMBERED = {"path", "classes", "score_columns", "positive", "ignore_labels", "time"}


class ScoreReader:
    """Reads every batch of a table in turn, and then looks over the whole with `finish`."""

    def __init__(self, table: Table, settings: DataSettings) -> None:
        self._path, self.layout = table.path, find_layout(table, settings)
        self.columns = self.layout.columns
        self.classes, self._order = arrange_classes(table, self.layout, settings)
        kind = self.layout.kind
        self.kind = stored_kind(kind)
        self._scale = 100 if kind == "percentages" else None
        self._like_probabilities = kind in ("logits", "percentages")
        self._count = 0

    @property
    def reordered(self) -> bool:
        """Whether the file has a column per class, in another order than `classes`."""
        return self.layout.width > 1 and self._order != sorted(self._order)

    def reading(self, settings: DataSettings) -> Reading:
        """How these scores were found, for a bundle to remember."""
        columns, single = self.columns, self.layout.width == 1
        return Reading(
            tuple(columns[place] for place in self._order) if len(columns) > 1 else tuple(columns),
            chosen=bool(settings.score_columns),
            single=single,
            positive=self.classes[self._order.index(1)]
            if single
            else named_positive(settings, self.classes),
            settings=settings.model_dump(exclude=_NOT_REMEMBERED, exclude_defaults=True),
        )

    def read(self, batch: Batch) -> Array:
        """float32 logits, (n, K), in the order of `classes`."""
        scores = batch.matrix(self.columns, self.layout.width)
        self._count += len(batch)
        if self._like_probabilities:
            self._like_probabilities = bool(scores.min() >= 0 and scores.max() <= 1) and (
                scores.shape[1] == 1 or not _sums_off(scores).any()
            )
        if self.kind == "logits":
            logits = self._from_logits(batch, scores)
        elif self.kind == "log_probabilities":
            logits = self._from_log_probabilities(batch, scores)
        else:
            logits = self._from_probabilities(batch, scores)
        in_order = self._order == sorted(self._order)
        return np.ascontiguousarray(logits if in_order else logits[:, self._order], np.float32)

    def finish(self) -> None:
        """Warn when logits or percentages look like probabilities in every row."""
        single = self.layout.width == 1
        if self._like_probabilities and (not single or self._count >= _ROWS_TO_JUDGE_MARGINS):
            sign = "lies between 0 and 1" if single else "is non-negative and sums to 1"
            caution(
                f"{self._path}: every row of these {self.layout.kind} {sign}, so they look like "
                f"probabilities. If they are, set {option('score_kind')} to probabilities."
            )

    def _from_logits(self, batch: Batch, scores: Array) -> Array:
        batch.refuse(scores == np.inf, self.columns, "a logit may be -inf, but not +inf.")
        if scores.shape[1] == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        batch.refuse(row_max(scores) == -np.inf, self.columns, "every score of the row is -inf.")
        return as_logits(scores)

    def _from_log_probabilities(self, batch: Batch, scores: Array) -> Array:
        """These need not sum to 1: a language model's answers cover only some of its tokens."""
        problem = f"a log-probability cannot be above 0. Check {option('score_kind')}."
        batch.refuse(scores > ROUNDING, self.columns, problem)
        if scores.shape[1] > 1:
            return self._from_logits(batch, scores)
        return to_logits(scores, "log_probabilities")

    def _from_probabilities(self, batch: Batch, scores: Array) -> Array:
        single = scores.shape[1] == 1
        if self._scale is None:  # a whole row shows its own unit, and the first speaks for all
            sum_is_100 = not single and not _sums_off(scores[:1] / 100).any()
            self._scale = 100 if sum_is_100 else 1
        shares = scores.astype(np.float64) / self._scale
        batch.refuse(
            (shares < -ROUNDING) | (shares > 1 + ROUNDING),
            self.columns,
            f"the score is not between 0 and {self._scale}. Write a percentage as 85%, or check "
            f"{option('score_kind')}.",
        )
        shares.clip(0, 1, out=shares)
        if not single and (off := _sums_off(shares)).any():
            row = int(off.argmax())
            raise InputError(
                f"{batch.where(row)}: the probabilities sum to {scores[row].sum():.4g}, not "
                f"{self._scale}. Give one for every class, with more decimals if they are rounded, "
                f"or check {option('score_kind')}."
            )
        return to_logits(shares, "probabilities")


def _sums_off(probabilities: Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        return ~(np.abs(row_sum(probabilities) - 1) <= SUM_TOLERANCE)
