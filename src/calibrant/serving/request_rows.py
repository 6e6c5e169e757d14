"""Reading a request's fields as rows, or as labels."""

import os
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from ..core.errors import InputError, unknown_name, warn
from ..core.inputs.answers import NEEDS_CORRECTNESS, are_right_or_wrong
from ..core.inputs.arrays import Frame, as_cells
from ..core.inputs.in_memory import ArrayColumn, array_source
from ..core.inputs.labels import LabelMatcher, renamed
from ..core.inputs.multilabel import MultilabelMatcher, label_texts
from ..core.inputs.reader import RowReader, required_text
from ..core.numerics import Array
from ..core.rows import FALLBACK, NO_LABEL, Rows, Schema
from ..engine.config.data import DataSettings
from ..engine.monitor.history import TIME_ZONES, are_dates
from ..model.bundle.contract import Contract

SCORE_FIELDS = ("logits", "probabilities", "logprobs", "votes")
LONGEST_NAME = 200
LARGEST_NUMBER = 10 ** (LONGEST_NAME - 1)

_TIMES = "ISO 8601 times, such as 2027-01-31T14:00:00Z, or seconds since 1970"


class _RequestColumn(ArrayColumn):
    """A request's text is logged, so it must be short and valid Unicode."""

    def text(self) -> Array:
        # First, since one long value would make every cell of the array as wide.
        for row, cell in enumerate(as_cells(self._values, self.name, self._rows).tolist()):
            if not isinstance(cell, str | bytes | int):
                continue
            if abs(cell) >= LARGEST_NUMBER if isinstance(cell, int) else len(cell) > LONGEST_NAME:
                raise InputError(f"{self.where(row)}: It is over {LONGEST_NAME} characters long.")
            if isinstance(cell, str) and not (cell.isprintable() or _is_storable(cell)):
                raise InputError(f"{self.where(row)}: The text is not valid Unicode, or has a NUL.")
        return super().text()

    def times(self) -> Array:
        cells = as_cells(self._values, self.name, self._rows)
        if cells.dtype.kind in "UO":
            self._values = [self._seconds(row, cell) for row, cell in enumerate(cells.tolist())]
        if not are_dates(times := super().times(), now := time.time()):
            raise InputError(
                f"{self.name}: Some are too early, or over a year ahead. Give {_TIMES}."
            )
        if times.max() > now + TIME_ZONES:
            warn("Some `times` are in the future, so the monitor counts those rows as today's.")
        return times

    def _seconds(self, row: int, cell: Any) -> Any:
        try:
            moment = datetime.fromisoformat(cell) if isinstance(cell, str) else cell
        except ValueError:
            raise InputError(f"{self.where(row)}: Give {_TIMES}.") from None
        if not isinstance(moment, datetime):
            return moment
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _is_storable(text: str) -> bool:
    return "\0" not in text and text == text.encode(errors="replace").decode()


def request_rows(
    contract: Contract,
    data: DataSettings,
    version: int | None,
    given: Mapping[str, Any],
    extra: Sequence[str] = (),
    declared: str | None = None,
) -> Rows:
    """The rows of the arguments of `Service.predict`. Any error names the argument at fault."""
    scores, kind = contract.one_kind(*map(given.get, SCORE_FIELDS))
    try:
        logits = contract.logits(scores, kind)
        if not (count := len(logits)):
            raise InputError("There are no rows. Give at least one.")
    except InputError as error:
        name = next(name for name in SCORE_FIELDS if given.get(name) is not None)
        raise InputError(f"{name}: {error}") from None
    features = None
    if contract.feature_count or contract.needs_features:
        features = contract.features(given.get("features"), scores, count, kind)
    elif given.get("features") is not None:
        warn("This bundle was fitted without features, so they are not used or logged.")
    columns = {name: given.get(name) for name in ("ids", "groups", "times")}
    if columns["ids"] is None:
        columns["ids"] = contract.ids(None, scores, count)
    second = data.fallback or contract.schema.reading.settings.get("fallback")
    if second and not contract.schema.reading.predicted:  # which would need the true class
        tables = filter(None, map(Frame.of, (given.get("extra"), scores)))
        columns[FALLBACK] = next((one.column(second) for one in tables if one.find(second)), None)
    if columns["groups"] is None and data.group:
        warn(
            f"The rows are in groups by {data.group}. Give `groups`, or the monitor may over-count."
        )
    segments = _find_segments(contract, data, given.get("segments"), scores)
    known = {"times": np.full(count, time.time()), "versions": np.full(count, version or 0, "i4")}
    if declared:
        known["model_versions"] = np.full(count, declared)
    if columns["ids"] is None:
        known["ids"] = _random_ids(count)
    matcher = MultilabelMatcher if contract.schema.is_multilabel else LabelMatcher
    reader = RowReader(matcher(contract.schema.classes), extra, amounts=contract.cost_columns)
    rows = reader.read(
        array_source(count, columns, segments, [given.get("extra"), scores], _RequestColumn),
        contract.schema,
        np.array(logits),  # a copy: the caller may reuse its buffers before these are written
        None if features is None else np.array(features),
        **known,
    )
    reader.finish()
    contract.warn_if_unlike_fit(None, rows.segments)
    return rows


def _random_ids(count: int) -> Array:
    digits = os.urandom(16 * count).hex()
    return np.array([digits[at : at + 32] for at in range(0, len(digits), 32)])


def _find_segments(
    contract: Contract, data: DataSettings, given: Any, scores: Any
) -> dict[str, Any]:
    """The values of the segments that the bundle uses or the monitor reports on."""
    fitted = contract.schema.reading.settings.get("segments", ())
    known = list(
        dict.fromkeys([*contract.segment_names, *contract.reported, *data.segments, *fitted])
    )
    if given is not None and not known:
        warn("This bundle was fitted without segments, so they are not used or logged.")
    if not known:
        return {}
    if given is not None and Frame.of(given) is None:
        if len(known) > 1 and not contract.segment:
            raise InputError(f"segments: Say which these are, as in {{{known[0]!r}: [...]}}.")
        given = {known[0]: given}
    frame = Frame.of(scores if given is None else given) or Frame({}, [])
    columns = {name: column for name in known if (column := frame.find(name))}
    if isinstance(given, Mapping) and (unknown := set(given) - set(columns.values())):
        raise InputError(f"segments: {unknown_name('segment', min(map(str, unknown)), known)}")
    if contract.segment and contract.segment not in columns:
        raise InputError(f"segments: This bundle needs each row's {contract.segment!r}.")
    return {name: frame.column(column) for name, column in columns.items()}


def names_in(values: Any, name: str, count: int) -> Array:
    """A short text for each row, none of them blank."""
    return required_text(_RequestColumn(values, name, count))


class _PostedLabels(LabelMatcher):
    """Takes no blank, and no position, as a few numbers do not show if they count from 0 or 1."""

    def __init__(self, schema: Schema, renames: Mapping[str, str], first: int | None) -> None:
        classes = schema.classes
        super().__init__(classes, first, False, schema.label_names[len(classes) :])
        self._renames = renames
        if any(self._as_in_data(name) not in (None, at) for at, name in enumerate(classes)):
            # As when the labels 1 and 2 stand for the classes 0 and 1, so that `1` is ambiguous.
            self._renames, self.first_label = {}, None

    def position(self, label: str) -> int | None:
        found = self.classes.index(label) if label in self.classes else self._as_in_data(label)
        return None if found == NO_LABEL else found

    def _as_in_data(self, label: str) -> int | None:
        return super().position(renamed([label], self._renames)[0])

    def explain(self, label: str) -> str:
        return (
            f"{unknown_name('label', label, self.classes)} Send each as its class's name. If it is "
            "a real class that the model lacks, list it in data.other_classes and restart."
        )


def posted_labels(
    schema: Schema, data: DataSettings, labels: Any, count: int
) -> tuple[Array, tuple[str, ...]]:
    """Each label's position among the names under which they are stored, and those names."""
    if not schema.is_multilabel:
        return label_positions(schema, data, labels, count), schema.label_names
    renames = data.label_map or schema.reading.settings.get("label_map")
    column, matcher = (
        _RequestColumn(labels, "labels", count),
        _PostedLists(schema.classes, renames=renames),
    )
    with column.locating():
        return label_texts(matcher.indicators(column.cells()), schema.classes)


class _PostedLists(MultilabelMatcher):
    """Takes no position, and no blank in place of a list."""

    name_advice = "Leave out any that the model lacks."

    def position(self, label: str) -> int | None:
        return self.index.find(label) if label else NO_LABEL

    def is_missing(self, text: str) -> bool:
        if super().is_missing(text):
            raise InputError("labels: A blank is unclear. Send [] for none, or null to withdraw.")
        return False


def label_positions(schema: Schema, data: DataSettings, labels: Any, count: int) -> Array:
    """Match labels by class name, or as the project's data spells them if that is unambiguous.

    None, and nothing else, withdraws a label, and gives `NO_LABEL`.
    """
    fitted = schema.reading.settings
    first = fitted.get("first_label") if data.first_label is None else data.first_label
    matcher = _PostedLabels(schema, data.label_map or fitted.get("label_map", {}), first)
    column, positions = _RequestColumn(labels, "labels", count), np.full(count, NO_LABEL)
    texts = column.text()
    is_given = np.array([cell is not None for cell in as_cells(labels, "labels", count)])
    if (is_blank := is_given & (texts == "")).any():
        place = column.where(int(is_blank.argmax()))
        raise InputError(f"{place}: the value is missing. Give one, or null to withdraw a label.")
    if not is_given.any():
        return positions
    names, which = np.unique(np.where(is_given, texts, texts[is_given][0]), return_inverse=True)
    if schema.reading.predicted and not are_right_or_wrong(names):
        raise InputError(f"labels: {NEEDS_CORRECTNESS} Send each as 'right' or 'wrong'.")
    with column.locating():
        return np.where(is_given, matcher.match(names.tolist(), which), positions)
