"""Reading a file's scores as logits, and working out its classes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....core.errors import InputError, counted, listed, unknown_name, warn
from ....core.inputs.columns import Kind, Layout, are_positions, classes_in, in_number_order
from ....core.inputs.labels import CONFIDENCE_CLASSES
from ....core.inputs.multilabel import label_logits
from ....core.inputs.score_kinds import (
    NOT_SHOWN,
    average_members,
    check_log_probabilities,
    stored_kind,
    sums_differ_from_one,
    to_logits,
    warn_if_answers,
)
from ....core.names import (
    MISSING,
    NameIndex,
    by_number,
    class_key,
    class_mismatch,
    class_order,
    whole_number,
)
from ....core.numerics import Array
from ....core.rows import Reading, ScoreKind
from ....engine.config.data import DataSettings, option
from ....model.promises.actions import by_name
from ..cells import as_members
from ..tables.batch import Batch
from ..tables.table import Table
from .annotations import FileOrigin, distinct_labels, label_column
from .layout import NamedCells

_ROWS_TO_JUDGE_MARGINS = 50
_LOW_PERCENT, _MANY_LOW = 10, 0.2
_NOT_REMEMBERED = (
    "path classes score_columns positive ignore_labels label_file cost_columns".split()
)


class ScoreReader:
    """Reads the scores of each batch in order. `finish` then warns about the file as a whole.

    It deals with what only a file has, such as blank cells, and leaves the rest to `to_logits`.
    """

    def __init__(self, table: Table, layout: Layout, settings: DataSettings) -> None:
        self._table, self.layout, self._masks = table, layout, settings.masks
        self.columns, self._is_multilabel = layout.columns, settings.is_multilabel
        self._unit: Kind = layout.kind or "logits"
        self.kind: ScoreKind = "confidence" if layout.is_confidence else stored_kind(layout.kind)
        self._cells, self.members = None, 0
        self._is_unordered = layout.names_its_cells and not settings.classes
        if layout.names_its_cells:
            self._cells = NamedCells(table, layout.columns, self._unit, settings)
            self.classes = self._cells.classes
            self._order = list(range(len(self.classes)))
        else:
            self.classes, self._order = _arrange_classes(table, layout, settings)
            first = self._of_members(next(table.batches(self.columns)))
            self.members = 0 if first is None or first.shape[1] < 2 else first.shape[1]
        self._in_percent = layout.kind == "percentages"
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
        """Whether the file's own order of classes differs from `classes`, or is not known."""
        if self._is_unordered or self.layout.width == 1:
            return self._is_unordered
        in_file = [self.classes[at] for at in np.argsort(self._order)]
        return list(self.classes) != (in_number_order(in_file) if self.layout.names else in_file)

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
        scores = self._cells.read(batch) if self._cells else self._of_members(batch)
        if scores is None:
            scores = batch.matrix(self.columns, self.layout.width, missing_ok=True)
        origin, disagreement = FileOrigin(self._table, batch, self.columns), None
        if self._is_multilabel:
            self._like_probabilities &= bool(scores.min() >= 0 and scores.max() <= 1)
            logits = label_logits(scores, self._unit, origin)
        elif (prepared := self._prepare(scores, origin, is_first=not batch.start))[0].ndim == 3:
            scores, kind = prepared
            precision = np.float64 if kind == "logits" else np.float32
            logits, disagreement = average_members(scores, kind, origin, precision)
        else:
            logits = to_logits(*prepared, origin)
        if logits.shape[1] != len(self.classes):
            raise InputError(f"{batch.where(0, self.columns[0])}: the lists change their length.")
        if self._order != sorted(self._order):
            logits = logits.take(self._order, axis=1)
        return logits, disagreement if self.members else None

    def finish(self) -> None:
        """Warn of rows with no scores, and of scores that look like undeclared probabilities."""
        path, single = self._table.path, self.is_single or self._is_multilabel
        if self._cells:
            self._cells.finish()
        if self._blank_rows:
            warn(
                f"{path}: no class has a log-probability in {counted(self._blank_rows, 'row')}, "
                "so none is favoured. If those are calls that failed, remove them."
            )
        if self._like_probabilities and (not single or self._count >= _ROWS_TO_JUDGE_MARGINS):
            sign = "lies between 0 and 1" if single else "is non-negative and sums to 1"
            warn(
                f"{path}: every row of these {self.layout.kind} {sign}, so they look like "
                f"probabilities. If they are, set {option('score_kind')} to probabilities."
            )

    def _of_members(self, batch: Batch) -> Array | None:
        return batch.convert(self.columns[0], as_members) if len(self.columns) == 1 else None

    def _prepare(self, scores: Array, origin: FileOrigin, is_first: bool) -> tuple[Array, Kind]:
        """The scores with their blank cells dealt with, and the kind to convert them as."""
        unit, width = self._unit, scores.shape[-1]
        flat = scores.reshape(-1, width)  # a row for each member
        if unit in ("votes", "answers"):  # a pivot leaves a blank for no votes
            if unit == "votes" and len(self.columns) == 1 and is_first:
                warn_if_answers(np.nan_to_num(flat), origin)
            return np.nan_to_num(scores, posinf=-1), unit
        if unit == "log_probabilities" and width > 1 and not self._masks:
            is_missing = ~(flat > NOT_SHOWN)
            self.is_censored |= bool(is_missing.any())
            self._blank_rows += int(is_missing.all(axis=1).sum())
            return scores, unit
        hint = " Only log-probabilities may leave out classes." * (width > 2)
        problem = f"a number is missing or NaN. Fill it in, or drop the row.{hint}"
        origin.refuse(np.isnan(scores), scores, problem)
        if self._like_probabilities:
            is_inside = bool(flat.min() >= 0 and flat.max() <= 1)
            self._like_probabilities = is_inside and (
                width == 1 or not sums_differ_from_one(flat).any()
            )
        if unit == "log_probabilities" and width > 1:  # where -inf masks a class
            check_log_probabilities(scores, origin)
            return scores, "logits"
        if unit in ("logits", "log_probabilities"):
            return scores, unit
        if is_first and width > 1:  # the first row's sum gives the unit of the whole file
            self._in_percent |= not sums_differ_from_one(flat[:1] / 100).any()
        is_stated_percent = self._in_percent and self.layout.is_confidence
        if is_stated_percent and np.mean((flat > 0) & (flat <= _LOW_PERCENT)) > _MANY_LOW:
            warn(
                f"{self._table.path}: the confidences are read as percentages, yet many are 10 or "
                "less. If those are on another scale, such as 0 to 1 or 1 to 10, convert them."
            )
        return scores, "percentages" if self._in_percent else "probabilities"


def _arrange_classes(
    table: Table, layout: Layout, settings: DataSettings
) -> tuple[tuple[str, ...], list[int]]:
    """The classes in order, and the position of each among a row's scores.

    A single score counts as two: the negative class's, then the positive class's.
    """
    if settings.is_multilabel and layout.width == 1:
        raise InputError(
            f"{table.path}: {layout.columns[0]!r} is one score, and multi-label rows have one for "
            f"each label. Check {option('score_columns')} and {option('task')}."
        )
    if layout.width == 1 and not layout.is_confidence:
        return _binary(table, layout, settings)
    if (
        layout.is_confidence
        and class_order(CONFIDENCE_CLASSES, settings.classes or CONFIDENCE_CLASSES) is None
    ):
        raise InputError(
            f"{table.path} has a confidence, whose classes are 'wrong' and 'right'. Drop "
            f"{option('classes')}. If labels and answers are spelt differently, set "
            f"{option('label_map')}."
        )
    names = CONFIDENCE_CLASSES if layout.is_confidence else _names(table, layout, settings)
    if not names:
        classes = tuple(settings.classes or map(str, range(layout.width)))
        if len(classes) != layout.width:
            raise InputError(
                f"{table.path}, column {layout.columns[0]!r}: its lists have {layout.width} "
                f"scores, but {len(classes)} classes are expected. Check {option('classes')}."
            )
        return classes, list(range(layout.width))
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{table.path} has two columns of scores for the class {repeated!r}.")
    own = by_number(names)
    if own != (numbered := in_number_order(own)) and not settings.classes:
        own = numbered if are_positions(_first_labels(table, settings).values()) else own
    classes = tuple(settings.classes or own)
    return classes, match_classes(table.path, names, classes)


def _names(table: Table, layout: Layout, settings: DataSettings) -> tuple[str, ...]:
    """`Class1` is the class `1`, unless the labels call it `Class1`."""
    if layout.convention.kind or not layout.names:
        return layout.names
    known = settings.classes or list(_first_labels(table, settings).values())
    return (known and classes_in(layout.columns, known)) or layout.names


def named_positive(settings: DataSettings, classes: Sequence[str]) -> str | None:
    """Which of two classes the settings call positive, where each has a score of its own."""
    if settings.positive is None or len(classes) != 2:
        return None
    if (place := NameIndex(classes, class_key).find(settings.positive)) is None:
        warn(f"{unknown_name('positive class', settings.positive, classes)} It is ignored.")
    return None if place is None else classes[place]


def match_classes(path: Path, found: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """The position of each wanted class among those found, which must be the same classes."""
    if (order := class_order(found, wanted)) is None:
        raise InputError(
            f"{path} {class_mismatch(found, wanted)} Rename its columns, or check "
            f"{option('classes')}."
        )
    return order


def _binary(
    table: Table, layout: Layout, settings: DataSettings
) -> tuple[tuple[str, ...], list[int]]:
    positive = settings.positive or next(iter(layout.names), None)
    classes = tuple(settings.classes or _two_classes(table, settings, positive))
    if len(classes) != 2:
        raise InputError(
            f"{table.path} has one score, {layout.columns[0]!r}, which suits two classes and not "
            f"{len(classes)} ({listed(classes)}). Give a score per class, or set "
            f"{option('score_kind')} to confidence and the label to whether the model was right."
        )
    position = 1 if positive is None else NameIndex(classes, class_key).find(positive)
    if position is None:
        problem = unknown_name("positive class", positive, classes)
        raise InputError(f"{table.path}: {problem} Set {option('positive')}.")
    if layout.names and NameIndex(classes, class_key).find(layout.names[0]) == 1 - position:
        raise InputError(
            f"{table.path}: {layout.columns[0]!r} is the score of {classes[1 - position]!r}, but "
            f"{option('positive')} says that it is of {positive!r}. Rename the column if so. "
            f"Otherwise drop that, and name the class where it matters, "
            f"{by_name(classes, position)}."
        )
    return classes, [0, 1] if position else [1, 0]


def _two_classes(table: Table, settings: DataSettings, positive: str | None) -> list[str]:
    """Name the classes after the labels. The positive one comes last, unless they are numbers."""
    seen = _first_labels(table, settings)
    keys = set(seen) | ({class_key(positive)} if positive else set())
    if keys <= {"0", "1"}:
        in_words = any(name.casefold() in ("no", "yes") for name in seen.values())
        return ["no", "yes"] if in_words else ["0", "1"]
    if keys <= {"-1", "1"}:
        return ["-1", "1"]
    if positive is None:
        raise InputError(
            f"{table.path} has one score, and labels such as {listed(list(seen.values()))}. "
            f"Set {option('positive')} to the class that a high score stands for."
        )
    names = {key: key if whole_number(name) is not None else name for key, name in seen.items()}
    if len(names) < 2:
        names.setdefault(class_key(positive), positive)
    if len(names) < 2:
        raise InputError(
            f"{table.path} has no label but {positive!r}. Name both classes with "
            f"{option('classes')}."
        )
    last = class_key(positive)
    return by_number([names[key] for key in sorted(names, key=lambda key: key == last)])


def _first_labels(table: Table, settings: DataSettings) -> dict[str, str]:
    """The first two different labels, by their keys. A third is refused where it is read."""
    seen: dict[str, str] = {}
    column = None if settings.is_multilabel else label_column(table, settings)
    for batch in table.batches([column]) if column else ():
        labels, _ = batch.convert(str(column), lambda values: distinct_labels(values, settings))
        for label in labels:
            if label.casefold() not in MISSING or label == settings.positive:
                seen.setdefault(class_key(label), label)
            if len(seen) == 2:
                return seen
    return seen
