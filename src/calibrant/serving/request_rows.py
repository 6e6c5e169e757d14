"""Checking one request's rows against a bundle, and making of them the rows to log."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..bundle.contract import Contract
from ..config.data import DataSettings
from ..core.errors import InputError, caution, listed, unknown_name
from ..core.frames import Frame, as_names
from ..core.labels import NO_LABEL, LabelMatcher
from ..core.names import NameIndex, class_key
from ..core.numerics import Array
from ..core.rows import Rows
from ..core.verdicts import WHY_IN_WORDS, are_in_words

_LONGEST_NAME = 200


def request_rows(
    contract: Contract, data: DataSettings, version: int | None, given: Mapping[str, Any]
) -> Rows:
    """From the arguments of `Service.predict`. Any error names the one at fault."""
    kinds = ("logits", "probabilities", "logprobs", "votes")
    scores, kind = contract.one_kind(*map(given.get, kinds))
    name = next(name for name in kinds if given.get(name) is not None)
    try:
        logits = contract.logits(scores, kind)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if not (count := len(logits)):
        raise InputError(f"{name}: There are no rows. Give at least one.")
    features = None
    if contract.feature_count or contract.needs_features:
        features = contract.features(given.get("features"), scores, count, kind)
    elif given.get("features") is not None:
        caution("This bundle was fitted without features, so they are not used or logged.")
    groups = given.get("groups")
    if groups is None and data.group:
        caution(
            f"The rows are in groups by {data.group}. Give `groups`, or the monitor may over-count."
        )
    return Rows(
        contract.schema,
        ids=_row_ids(contract.ids(given.get("ids"), scores, count), count),
        logits=np.array(logits),  # the caller may reuse its buffers before these are written
        labels=np.full(count, NO_LABEL),
        features=None if features is None else np.array(features),
        groups=None if groups is None else names_in(groups, "groups", count),
        times=np.full(count, time.time()),
        segments=_segments(contract, data, given.get("segments"), scores, count),
        versions=np.full(count, version or 0, np.int32),
    )


def label_positions(contract: Contract, data: DataSettings, labels: Any, count: int) -> Array:
    """From the classes' names, or else as the project's data spells them if that cannot mislead."""
    classes, fitted = contract.schema.classes, contract.schema.reading.settings
    renames = data.label_map or fitted.get("label_map", {})
    first = fitted.get("first_label") if data.first_label is None else data.first_label
    matcher = _matcher(classes, renames, first)
    if any(matcher(name) not in (None, place) for place, name in enumerate(classes)):
        matcher = _matcher(classes, {}, None)  # as when labels 1 and 2 stand for classes 0 and 1
    names, which = np.unique(names_in(labels, "labels", count), return_inverse=True)
    if contract.schema.reading.predicted and not are_in_words(names):
        raise InputError(f"labels: {WHY_IN_WORDS} Send each as 'right' or 'wrong'.")
    found = np.empty(len(names), np.int64)
    for place, name in enumerate(names.tolist()):
        position = classes.index(name) if name in classes else matcher(name)
        if position is None or position == NO_LABEL:
            row, problem = np.argmax(which == place), unknown_name("label", name, classes)
            raise InputError(f"labels, row {row}: {problem} Send each as its class's name.")
        found[place] = position
    return found[which]


def _matcher(
    classes: tuple[str, ...], renames: Mapping[str, str], first: int | None
) -> Callable[[str], int | None]:
    index, values = NameIndex(renames, class_key), list(renames.values())
    matcher = LabelMatcher(classes, first)
    matcher.takes_positions = False  # a few numbers do not show whether they count from 0 or 1
    return lambda name: matcher.position(name if (at := index.find(name)) is None else values[at])


def names_in(values: Any, name: str, count: int, blank: bool = False) -> Array:
    """A short text for each row."""
    names = as_names(values, name, count)
    for row, text in enumerate(names.tolist()):
        if not (text or blank):
            raise InputError(f"{name}, row {row}: The value is missing. Give one, or drop the row.")
        if len(text) > _LONGEST_NAME:
            raise InputError(f"{name}, row {row}: It is over {_LONGEST_NAME} characters long.")
        if not text.isascii() and text != text.encode(errors="replace").decode():
            raise InputError(f"{name}, row {row}: The text is not valid Unicode.")
    return names


def _row_ids(given: Array | None, count: int) -> Array:
    if given is None:
        random = os.urandom(16 * count).hex()
        return np.array([random[at : at + 32] for at in range(0, len(random), 32)])
    ids = names_in(given, "ids", count)
    if len(set(ids.tolist())) < count:
        distinct, times = np.unique(ids, return_counts=True)
        raise InputError(
            f"ids: {listed(distinct[times > 1], 3)} came twice. Give each row its own."
        )
    return ids


def _segments(
    contract: Contract, data: DataSettings, given: Any, scores: Any, count: int
) -> dict[str, Array]:
    """Those that the monitor reports on, with those that the bundle uses."""
    fitted = contract.schema.reading.settings.get("segments", ())
    known = list(
        dict.fromkeys([*contract.segment_names, *contract.reported, *data.segments, *fitted])
    )
    if given is not None and not known:
        caution("This bundle was fitted without segments, so they are not used or logged.")
    if not known:
        return {}
    if given is not None and Frame.of(given) is None:
        if len(known) > 1 and not contract.segment:
            raise InputError(f"segments: Say which these are, as in {{{known[0]!r}: [...]}}.")
        given = {known[0]: given}
    frame = Frame.of(scores if given is None else given)
    columns = {name: column for name in known if frame and (column := frame.find(name))}
    if isinstance(given, Mapping) and (unknown := set(given) - set(columns.values())):
        raise InputError(f"segments: {unknown_name('segment', min(map(str, unknown)), known)}")
    if contract.segment and contract.segment not in columns:
        raise InputError(f"segments: This bundle needs each row's {contract.segment!r}.")
    found = {
        name: names_in(frame.column(column), "segments", count, blank=True)
        for name, column in columns.items()
        if frame
    }
    contract.doubt(None, found)
    return found
