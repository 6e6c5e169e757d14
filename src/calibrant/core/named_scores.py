"""Letting estimators and metrics take a table of scores by column name, and labels by name."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from .arrays import as_labels
from .errors import InputError, caution, listed
from .frames import Frame, as_names
from .labels import NO_LABEL, match_labels
from .layouts import distinguishing_parts, layout_of
from .names import (
    MISSING,
    NameIndex,
    by_number,
    class_key,
    class_mismatch,
    class_order,
    whole_number,
)
from .numerics import Array


def column_names(scores: Any) -> list[str] | None:
    """The names of a table's columns, if it has names of its own."""
    frame = Frame.of(scores)
    return None if frame is None or frame.is_numbered else frame.columns


def namings(columns: Sequence[str]) -> list[tuple[str, ...]]:
    """The ways in which columns may be named after classes: `cat`, `logit_cat` or `out_cat`."""
    found = [tuple(columns)]
    if len(columns) > 1:
        found += [layout_of(columns, columns).names, distinguishing_parts(columns)]
    return [names for names in dict.fromkeys(found) if len(set(names)) == len(columns)]


def column_order(columns: Sequence[str], wanted: Sequence[str], what: str = "columns") -> list[int]:
    """Where each wanted name is among a table's columns. This is never guessed in silence.

    >>> column_order(["fox", "cat"], ["logit_cat", "logit_fox"])
    [1, 0]
    """
    pairs = list(product(namings(columns), namings(wanted)))
    for ours, theirs in pairs:
        if (order := class_order(ours, theirs)) is not None:
            return order
    order, ours = list(range(len(columns))), namings(columns)[-1]
    if is_numbered := set(map(whole_number, ours)) in (set(order), {at + 1 for at in order}):
        order = [ours.index(name) for name in by_number(ours)]
    are_classes = bool(layout_of(columns, columns).kind) and what == "columns"
    for found, theirs in () if is_numbered else pairs[::-1]:
        index = NameIndex(theirs, class_key)
        if are_classes or any(index.find(name) not in (None, at) for at, name in enumerate(found)):
            raise InputError(f"The table {class_mismatch(found, theirs)} Rename its {what}.")
    if len(columns) != len(wanted):
        raise InputError(f"There are {len(columns)} {what}, but the fit saw {len(wanted)}.")
    caution(
        f"The {what} {listed(columns, 3)} do not have the fit's names, so they are taken in its "
        f"order: {listed(wanted, 3)}."
    )
    return order


def in_fitted_order(table: Any, fitted: Sequence[str] | None, what: str = "columns") -> Any:
    """A table's columns in the order that the fit saw, if both have names."""
    frame = Frame.of(table) if fitted else None
    if frame is None or fitted is None or frame.is_numbered:
        return table
    if not all(map(frame.find, fitted)):
        fitted = [frame.columns[at] for at in column_order(frame.columns, fitted, what)]
    return frame.some(fitted) if what == "features" else frame.numbers(fitted)


def classes_in(columns: Sequence[str], labels: Sequence[str]) -> tuple[str, ...] | None:
    """The class that each column is named after, if every label is one of those."""
    given = [label for label in labels if label.casefold() not in MISSING]
    for names in namings(columns) if len(columns) > 1 else ():
        index = NameIndex(names, class_key)
        if all(index.find(label) is not None for label in given):
            return names
    return None


def label_positions(
    labels: Any, columns: Sequence[str] | None, shape: tuple[int, ...]
) -> tuple[Array, list[Any]]:
    """Each label's column, and the label that stands for each column.

    Labels are names where the `columns` are named after them, and otherwise positions.
    """
    positions = list(range(shape[1]))
    if columns is None or len(columns) != shape[1]:
        return as_labels(labels, *shape), positions
    texts = as_names(labels, "labels", shape[0])
    names = classes_in(columns, distinct := np.unique(texts).tolist())
    are_numbers = np.asarray(labels).dtype.kind in "biuf"
    if names is None and not all(whole_number(class_key(one)) is not None for one in distinct):
        raise InputError(
            f"The labels, such as {listed(distinct, 3)}, do not name the columns "
            f"{listed(columns)}. Name each column after its class, or give labels as positions."
        )
    numbers = [whole_number(name) for name in names or ()]
    # Columns 1 to K may merely be numbered, with labels from 0 of which one happens to be absent.
    if names is None or (are_numbers and None in numbers) or not _settles(numbers, distinct):
        return as_labels(labels, *shape), positions
    found = match_labels(texts, names, shape[0])
    if (found == NO_LABEL).any():
        raise InputError(f"labels have no value at row {found.argmin()}. Drop such rows.")
    spelt = dict(zip(found.tolist(), np.ravel(labels).tolist(), strict=True))
    usual: Sequence[Any] = numbers if are_numbers else names
    return found, [spelt.get(column, name) for column, name in enumerate(usual)]


def _settles(numbers: list[int | None], labels: list[str]) -> bool:
    positions = set(range(len(numbers)))
    return set(numbers) == positions or not set(map(whole_number, labels)) <= positions
