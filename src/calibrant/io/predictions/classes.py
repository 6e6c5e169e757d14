"""Working out a file's classes, and which of its scores belongs to each."""

from collections.abc import Sequence
from pathlib import Path

from ...config.data import DataSettings, option
from ...core.errors import InputError, caution, listed, unknown_name
from ...core.labels import CONFIDENCE_CLASSES
from ...core.layouts import Layout
from ...core.named_scores import classes_in
from ...core.names import (
    MISSING,
    NameIndex,
    by_number,
    class_key,
    class_mismatch,
    class_order,
    whole_number,
)
from ...decisions.actions import by_name
from ..tables.table import Table
from .annotations import label_column
from .labels import distinct_labels


def arrange_classes(
    table: Table, layout: Layout, settings: DataSettings
) -> tuple[tuple[str, ...], list[int]]:
    """The classes in order, and the position of each among a row's scores.

    A single score counts as two: the negative class's, then the positive class's.
    """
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
    classes = tuple(settings.classes or by_number(names))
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
        caution(f"{unknown_name('positive class', settings.positive, classes)} It is ignored.")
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
    column = label_column(table, settings)
    for batch in table.batches([column]) if column else ():
        labels, _ = batch.convert(str(column), lambda values: distinct_labels(values, settings))
        for label in labels:
            if label.casefold() not in MISSING or label == settings.positive:
                seen.setdefault(class_key(label), label)
            if len(seen) == 2:
                return seen
    return seen
