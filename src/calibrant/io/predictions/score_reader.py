"""Checking each kind of score, and turning it into logits."""

import numpy as np

from ...config.data import DataSettings, option
from ...core.arrays import ROUNDING, SUM_TOLERANCE, as_logits
from ...core.censoring import NOT_SHOWN
from ...core.errors import InputError, caution
from ...core.layouts import Layout
from ...core.members import averaged
from ...core.numerics import Array, row_max, row_sum
from ...core.rows import Reading
from ...core.score_kinds import ScoreKind, doubt_counts, stored_kind, to_logits
from ..tables.lists import as_members
from ..tables.table import Batch, Table
from .classes import arrange_classes, named_positive
from .named_cells import NamedCells

_ROWS_TO_JUDGE_MARGINS = 50
_A_TENTH, _MANY_TINY = 0.1, 0.2
_NOT_REMEMBERED = "path classes score_columns positive ignore_labels time label_file".split()


class ScoreReader:
    """Reads every batch of a table in turn, and then looks over the whole with `finish`."""

    def __init__(self, table: Table, layout: Layout, settings: DataSettings) -> None:
        self._path, self.layout, self._masks = table.path, layout, settings.masks
        self.columns, self._unit = layout.columns, layout.kind or "logits"
        self.kind: ScoreKind = "confidence" if layout.is_confidence else stored_kind(layout.kind)
        self._cells, self.members = None, 0
        self._is_unordered = layout.names_its_cells and not settings.classes
        if layout.names_its_cells:
            self._cells = NamedCells(table, layout.columns, self._unit, settings)
            self.classes = self._cells.classes
            self._order = list(range(len(self.classes)))
        else:
            self.classes, self._order = arrange_classes(table, layout, settings)
            first = self._of_members(next(table.batches(self.columns)))
            self.members = 0 if first is None or first.shape[1] < 2 else first.shape[1]
        self._scale = 100 if layout.kind == "percentages" else None
        self._like_probabilities = layout.kind in ("logits", "percentages")
        self._count = self._blank_rows = 0
        self.is_censored = False
        """Whether a class has been missing from a row's log-probabilities."""

    @property
    def is_single(self) -> bool:
        """Whether one score stands for two classes."""
        return self.layout.width == 1 and not self._cells

    @property
    def reordered(self) -> bool:
        """Whether the file's own order of classes is not `classes`, or is not known."""
        return self._is_unordered or (self.layout.width > 1 and self._order != sorted(self._order))

    def reading(self, settings: DataSettings) -> Reading:
        """How these scores were found, for a bundle to remember."""
        columns, given = self.columns, settings.model_dump(exclude_defaults=True)
        if self._cells and self._unit != "answers":
            columns = columns[-1:]
        elif len(columns) > 1 and not self._cells:
            columns = [columns[place] for place in self._order]
        if self.kind != self._unit:
            given["score_kind"] = self._unit
        return Reading(
            tuple(columns),
            chosen=bool(settings.score_columns),
            single=self.is_single,
            positive=self.classes[self._order.index(1)]
            if self.is_single
            else named_positive(settings, self.classes),
            settings={key: value for key, value in given.items() if key not in _NOT_REMEMBERED},
            members=self.members,
        )

    def read(self, batch: Batch) -> tuple[Array, Array | None]:
        """float32 logits, (n, K), in the order of `classes`, and any members' disagreement."""
        self._count += len(batch)
        members, disagreement = None if self._cells else self._of_members(batch), None
        if self._cells:
            logits = self._logits(batch, self._cells.read(batch))
        elif members is None:
            logits = self._logits(batch, batch.matrix(self.columns, self.layout.width, True))
        else:
            each = [self._logits(batch, members[:, member]) for member in range(members.shape[1])]
            logits, disagreement = averaged(np.stack(each, axis=1))
        if logits.shape[1] != len(self.classes):
            raise InputError(f"{batch.where(0, self.columns[0])}: the lists change their length.")
        in_order = self._order == sorted(self._order)
        ordered = logits if in_order else logits[:, self._order]
        return np.ascontiguousarray(ordered, np.float32), disagreement if self.members else None

    def _of_members(self, batch: Batch) -> Array | None:
        return batch.convert(self.columns[0], as_members) if len(self.columns) == 1 else None

    def _logits(self, batch: Batch, scores: Array) -> Array:
        is_top_k = self._unit == "log_probabilities" and scores.shape[1] > 1 and not self._masks
        if self._unit in ("votes", "answers"):
            return self._from_votes(batch, scores)
        if not is_top_k:
            hint = " Only log-probabilities may leave out classes." * (scores.shape[1] > 2)
            batch.refuse(
                np.isnan(scores),
                self.columns,
                f"a number is missing or NaN. Fill it in, or drop the row.{hint}",
            )
        if self._like_probabilities:
            self._like_probabilities = bool(scores.min() >= 0 and scores.max() <= 1) and (
                scores.shape[1] == 1 or not _sums_off(scores).any()
            )
        if self._unit == "logits":
            return self._from_logits(batch, scores)
        if self._unit == "log_probabilities":
            return self._from_log_probabilities(batch, scores)
        return self._from_probabilities(batch, scores)

    def finish(self) -> None:
        """Warn when logits or percentages look like probabilities in every row."""
        single = self.is_single
        if self._cells:
            self._cells.finish()
        if self._blank_rows:
            caution(
                f"{self._path}: {self._blank_rows:,} row(s) have no log-probability for any class, "
                "and so favour none. If those are calls that failed, remove them."
            )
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
        if scores.shape[1] > 1 and self._masks:
            return self._from_logits(batch, scores)
        is_missing = ~(scores > NOT_SHOWN) & (scores.shape[1] > 1)
        self.is_censored |= bool(is_missing.any())
        self._blank_rows += int(is_missing.all(axis=1).sum())
        return to_logits(scores, "log_probabilities")

    def _from_votes(self, batch: Batch, counts: Array) -> Array:
        """A blank beside other counts is no vote, as a pivot leaves it."""
        counts = np.nan_to_num(counts, posinf=-1)
        problem = f"a vote count is a whole number. Check {option('score_kind')}."
        batch.refuse((counts < 0) | (counts % 1 != 0), self.columns, problem)
        if counts.shape[1] == 1:
            raise InputError(f"{self._path}: votes need a count for each class, and there is one.")
        if self._unit == "votes":
            fix = f"set {option('score_kind')} to answers"
            problem = f"the row has no votes. Remove it, or if these are the answers, {fix}."
            batch.refuse(row_sum(counts) == 0, self.columns, problem)
            if len(self.columns) == 1 and not batch.start:
                doubt_counts(counts, fix)
        return to_logits(counts, "answers")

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
        is_stated_percent = self.layout.is_confidence and self._scale == 100
        if is_stated_percent and np.mean((shares > 0) & (shares <= _A_TENTH)) > _MANY_TINY:
            caution(
                f"{self._path}: the confidences are read as percentages, yet many are 10 or less. "
                "If those are on another scale, such as 0 to 1 or 1 to 10, convert them."
            )
        if not single and (off := _sums_off(shares)).any():
            row = int(off.argmax())
            raise InputError(
                f"{batch.where(row)}: the probabilities sum to {scores[row].sum():.4g}, not "
                f"{self._scale}. Give one for every class, with more decimals if they are rounded, "
                f"or check {option('score_kind')}. If a row can have several labels, this is a "
                "multi-label file: calibrate one label at a time, with its own score and label."
            )
        return to_logits(shares, "probabilities")


def _sums_off(probabilities: Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        return ~(np.abs(row_sum(probabilities) - 1) <= SUM_TOLERANCE)
