"""Rows from the arrays and tables that a Python caller gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast, get_args

import numpy as np

from ..core.errors import InputError, listed, unknown_name, warn
from ..core.estimator import one_of
from ..core.inputs.answers import WHY_IN_WORDS, are_in_words, classes_among, verdicts
from ..core.inputs.arrays import Frame, as_names, as_numbers, as_weights, refuse
from ..core.inputs.columns import (
    FLAGS,
    Kind,
    Layout,
    best_usual_layout,
    classes_in,
    layout_of,
    named_like,
)
from ..core.inputs.features import as_float32, read_features
from ..core.inputs.labels import CONFIDENCE_CLASSES, match_labels
from ..core.inputs.plausibility import Plausibility
from ..core.inputs.score_kinds import DISAGREEMENT, stored_kind, to_logits, with_disagreement
from ..core.names import NameIndex, by_number, class_key
from ..core.numerics import Array, softmax
from ..core.rows import NO_LABEL, FeatureKind, Reading, RowKeys, Rows, Schema, WeightKind
from ..model.bundle.contract import Contract
from ..model.bundle.scores import Scores, named_cells, table_of

_FEATURE = "feature_"
_WIDEST_BARE_TABLE = 64  # wider and with no names, it is an embedding, in which NaN is a fault


def classes_of(scores: Scores, labels: Array, positive: str | None) -> tuple[str, ...]:
    """The classes in the order of the columns, from labels that are text, or blank."""
    if scores.kind == "confidence":
        return CONFIDENCE_CLASSES
    if scores.names and not scores.is_single:
        return tuple(by_number(scores.names))
    logits, positive = to_logits(scores.values, scores.kind), next(iter(scores.names), positive)
    seen = by_number([name for name in np.unique(labels).tolist() if name])
    spelt = {class_key(name): name for name in seen}
    positions = list(map(str, range(logits.shape[1])))
    if spelt.keys() <= set(positions):
        return tuple(spelt.get(position, position) for position in positions)
    if len(seen) != len(positions):
        raise InputError(
            f"The scores are of {len(positions)} classes, and the labels have {len(seen)} values: "
            f"{listed(seen)}. Pass classes=, in the order of the columns, and None for no label."
        )
    if scores.is_single and positive is not None:
        return tuple(
            by_number(sorted(seen, key=lambda name: class_key(name) == class_key(positive)))
        )
    if seen != ["-1", "1"]:
        _check_sorted_order(logits, labels, seen, scores.is_single)
    return tuple(seen)


def _check_sorted_order(logits: Array, labels: Array, classes: list[str], single: bool) -> None:
    """Scikit-learn sorts its classes and many models do not, so this is never done quietly."""
    from scipy.optimize import linear_sum_assignment

    probabilities = softmax(logits)
    means = np.array([probabilities[labels == name].mean(axis=0) for name in classes])
    fix = (
        "positive=, the class that a high score stands for"
        if single
        else "classes=, in their order"
    )
    if means[linear_sum_assignment(means, maximize=True)].sum() > means.trace() + 1e-9:
        raise InputError(
            f"The scores' columns have no names, and they do not follow the sorted labels "
            f"({listed(classes)}). Pass {fix}."
        )
    warn(
        f"The scores' columns have no names, so they are taken to be the sorted labels "
        f"({listed(classes)}). To confirm that, pass {fix}."
    )


@dataclass
class Given:
    """A caller's arguments. Where `scores` is a table, the others may name its columns."""

    scores: Any
    labels: Any = None
    features: Any = None
    segments: Any = None
    sample_weight: Any = None
    groups: Any = None
    ids: Any = None
    times: Any = None
    segment_name: str = "segment"
    """What to call `segments`, if they are one column with no name."""
    feature_kind: FeatureKind = "values"
    _taken: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        self._label_column = self.labels if isinstance(self.labels, str) else None
        for name in ("labels", "sample_weight", "groups", "ids", "times"):
            if isinstance(value := getattr(self, name), str):
                setattr(self, name, self._column(value, name))
        for name in ("features", "segments"):
            value = getattr(self, name)
            if isinstance(value, str) or self._names_columns(value):
                columns = [value] if isinstance(value, str) else value
                setattr(self, name, {column: self._column(column, name) for column in columns})
        self._check_indexes()

    def to_fit(self, kind: Kind | None, classes: Any, positive: Any) -> Rows:
        """The labelled rows, with all that a bundle must remember of how they were given."""
        if self.labels is None:
            raise InputError("A fit needs labels: a class's name or position for each row.")
        known = (
            None
            if classes is None
            else tuple(as_names(list(classes), "classes", len(classes)).tolist())
        )
        if known is not None and not 2 <= len(known) == len(set(known)):
            raise InputError(f"classes must be two or more names, each once, not {listed(known)}.")
        scores = self._scores_to_fit(kind, known)
        if scores.members and len(self.labels) == scores.members != len(scores.values):
            raise InputError(
                f"The scores have the shape {scores.values.shape}, with the members first. Pass "
                "scores.swapaxes(0, 1), here and to `predict`."
            )
        labels = as_names(self.labels, "labels", count := len(np.atleast_1d(scores.values)))
        positive = None if positive is None else str(as_names([positive], "positive", 1)[0])
        has_an_order = known is not None or bool(scores.columns) or not scores.names
        known = known or classes_of(scores, labels, positive)
        order = scores.order(known)
        reading = _reading(scores, known, order, positive)
        if self._label_column:
            reading.settings["label"] = self._label_column
        logits = scores.logits(known, reading.positive)
        if scores.look_like_probabilities() != "no":
            warn(
                f"These {scores.kind} look like probabilities. If they are, pass "
                'kind="probabilities".'
            )
        schema = Schema(known, stored_kind(scores.kind), reading=reading)
        features, schema = self._features_to_fit(count, schema)
        if scores.members:
            names = (*schema.feature_names, DISAGREEMENT)
            schema = replace(schema, feature_names=names if features is None or names[1:] else ())
            features = with_disagreement(features, scores.disagreement())
        rows = self._rows(
            schema,
            logits,
            match_labels(labels, known, count, positions=has_an_order and order == sorted(order)),
            features,
        )
        return with_labels_only(rows if self.ids is not None else RowKeys().add_to(rows))

    def to_apply(self, contract: Contract, kind: Kind | None) -> Rows:
        """The rows, labelled or not, as a bundle with this contract needs them."""
        logits = contract.logits(self.scores, kind, contract.kind)
        classes = contract.schema.classes
        labels, frame = np.full(len(logits), NO_LABEL), Frame.of(self.scores)
        usual = contract.schema.reading.settings.get("label", "label")
        if self.labels is None and frame and frame.find(usual):
            self.labels, self._label_column = frame.column(usual), usual
        if self.labels is not None and (predicted := contract.schema.reading.predicted):
            self.labels = self._marked(frame, predicted, len(logits))
        if self.labels is not None:
            order = contract.find_scores(self.scores, kind, "logits").order(classes)
            labels = match_labels(
                self.labels, classes, len(logits), positions=order == sorted(order)
            )
        features = None
        has_some = self.features is not None or contract.schema.reading.members
        if contract.needs_features or (contract.feature_count and has_some):
            features = contract.features(
                self.features, self.scores, len(logits), kind or contract.kind
            )
        needed = contract.segments(self.segments, self.scores, len(logits))
        return self._rows(contract.schema, logits, labels, features, needed)

    def _marked(self, frame: Frame | None, predicted: str, count: int) -> Array:
        """Whether each answer was right, for a bundle whose fit had true and predicted classes."""
        labels = as_names(self.labels, "labels", count)
        if are_in_words(labels) or named_like(FLAGS, [self._label_column or ""]):
            return labels
        if not (frame and frame.find(predicted)):
            raise InputError(
                f"{WHY_IN_WORDS} Give a table with {predicted!r}, or labels of 'right' and 'wrong'."
            )
        answers = as_names(frame.column(predicted), predicted, count)
        return verdicts(labels, answers, are_tokens=bool(named_like("token", [predicted])))

    def _rows(
        self,
        schema: Schema,
        logits: Array,
        labels: Array,
        features: Array | None,
        needed: dict[str, Array] | None = None,
    ) -> Rows:
        if not (count := len(logits)):
            raise InputError("There are no rows. Give at least one.")
        rows = Rows(
            schema,
            np.arange(count).astype(f"U{len(str(count))}")
            if self.ids is None
            else self._ids(count),
            logits,
            labels,
            features,
            weights=None if self.sample_weight is None else as_weights(self.sample_weight, count),
            groups=None if self.groups is None else _filled(self.groups, "groups", count),
            times=None if self.times is None else _seconds(self.times, count),
            segments=self._segments(count, bare=not needed) | (needed or {}),
        )
        (plausibility := Plausibility(schema)).add(rows)
        for doubt in plausibility.doubts():
            warn(doubt)
        return rows

    def _scores_to_fit(self, kind: Kind | None, classes: tuple[str, ...] | None) -> Scores:
        frame = table_of(self.scores)
        rest = [column for column in frame.columns if column not in self._taken] if frame else []
        layout = best_usual_layout(rest, kind)
        if found := named_cells(self.scores, frame, layout, kind):
            cells, kind = found
            if kind is None:
                raise InputError("The scores do not say what they are. Pass kind=.")
            labels = np.unique(as_names(self.labels, "labels", len(cells))).tolist()
            return Scores.of_cells(cells, kind, classes or classes_among(cells, kind, labels))
        if frame is None:
            return Scores.of_array(self.scores, kind or "logits")
        if layout is not None:
            return Scores.of_table(frame, layout, kind, "logits")
        if not rest:
            raise InputError(f"The table has no scores besides {listed(frame.columns)}.")
        if classes is not None:
            others = {column: frame.column(column) for column in rest}
            return Contract(Schema(classes)).find_scores(others, kind, "logits")
        labels = np.unique(as_names(self.labels, "labels", len(frame.column(rest[0])))).tolist()
        names = classes_in(rest, labels) or layout_of(rest, rest).names
        seen = NameIndex(labels, class_key)
        if unnamed := [c for c, name in zip(rest, names, strict=False) if seen.find(name) is None]:
            warn(
                f"No label names the column(s) {listed(unnamed)}, yet each is taken for the scores "
                "of a class. If one is not, drop it or pass classes=."
            )
        return Scores.of_table(frame, Layout(rest, None, names), kind, "logits")

    def _features_to_fit(self, count: int, schema: Schema) -> tuple[Array | None, Schema]:
        values, columns = self.features, list[str]()
        if (frame := Frame.of(self.scores if values is None else values)) and not frame.is_numbered:
            columns = frame.columns
            if values is None:
                columns = [c for c in columns if c == "features" or c.startswith(_FEATURE)]
            values = frame.some(columns) if columns else None
        if values is None:
            return None, schema
        found = read_features(values, count)
        names, width = (
            tuple(column.removeprefix(_FEATURE) for column in columns),
            found.matrix.shape[1],
        )
        if len(names) != width:
            names = tuple(map(str, range(width))) if found.texts else ()
        is_missing = np.isnan(found.matrix)
        could_be_table = self.feature_kind == "values" and (names or width <= _WIDEST_BARE_TABLE)
        is_table = bool(found.texts) or (could_be_table and is_missing.any())
        if not is_table and self.feature_kind != "columns":
            advice = 'Fill it in, or if these are a table\'s columns pass feature_kind="columns".'
            refuse(is_missing, found.matrix, "features", advice)
        return as_float32(found.matrix), replace(
            schema,
            feature_names=names,
            feature_kind="columns" if is_table else self.feature_kind,
            categories=found.categories(names),
        )

    def _segments(self, count: int, bare: bool) -> dict[str, Array]:
        if (frame := Frame.of(self.segments)) is not None:
            return {name: as_names(frame.column(name), name, count) for name in frame.columns}
        if self.segments is None or not bare:
            return {}
        name = str(getattr(self.segments, "name", None) or self.segment_name)
        return {name: as_names(self.segments, "segments", count)}

    def _ids(self, count: int) -> Array:
        ids = _filled(self.ids, "ids", count)
        distinct, counts = np.unique(ids, return_counts=True)
        if len(distinct) < count:
            raise InputError(
                f"ids hold {str(distinct[counts.argmax()])!r} more than once. Give each row its "
                "own id, or pass them as groups=."
            )
        return ids

    def _names_columns(self, value: Any) -> bool:
        frame = Frame.of(self.scores)
        if frame is None or not isinstance(value, list | tuple) or not value:
            return False
        is_text = all(isinstance(item, str) for item in value)
        return is_text and (
            len(value) != len(frame.column(frame.columns[0])) or all(map(frame.find, value))
        )

    def _column(self, name: str, argument: str) -> Any:
        if (frame := Frame.of(self.scores)) is None:
            raise InputError(f"{argument} names the column {name!r}, but the scores are no table.")
        self._taken.add(frame.find(name) or name)
        return frame.column(name)

    def _check_indexes(self) -> None:
        """Pandas users expect rows to be matched by index, and they are matched by position."""
        ours = getattr(self.scores, "index", None)
        for name in ("labels", "features", "segments", "sample_weight", "groups"):
            theirs = getattr(getattr(self, name), "index", None)
            comparable = hasattr(ours, "equals") and hasattr(theirs, "equals")
            if comparable and not ours.equals(theirs) and set(ours) == set(theirs):  # type: ignore[union-attr, arg-type]
                warn(
                    f"{name} have the scores' index in another order, and rows are matched by "
                    f"position. To match them by index, pass {name}.loc[scores.index]."
                )


def with_weight_kind(rows: Rows, kind: str) -> Rows:
    """Declare what the rows' weights are."""
    one_of(*get_args(WeightKind)).check("weight_kind", kind)
    return replace(rows, schema=replace(rows.schema, weight_kind=cast(WeightKind, kind)))


def with_labels_only(rows: Rows) -> Rows:
    """Leave out the rows that have no label, and say so."""
    labelled = rows.labelled()
    weightless = " or a weight of 0" * (rows.schema.weight_kind == "sampling")
    if not len(labelled):
        raise InputError("No row has a label.")
    if len(labelled) < len(rows):
        from ..engine.monitor.label_bias import warn_if_biased

        warn(f"{len(rows) - len(labelled):,} row(s) have no label{weightless}, and are left out.")
        warn_if_biased(rows)
    return labelled


def _reading(
    scores: Scores, classes: Sequence[str], order: list[int], positive: str | None
) -> Reading:
    columns = (
        tuple(scores.columns[at] for at in order) if len(scores.columns) > 1 else scores.columns
    )
    chosen = bool(columns) and layout_of(columns, columns).kind is None
    settings = {"score_kind": scores.kind} if scores.kind == "percentages" else {}
    named = [name for name in (positive, *scores.names[:1] * scores.is_single) if name is not None]
    if positive is not None and len(classes) != 2:
        raise InputError(f"positive= names one of two classes, and there are {len(classes)}.")
    places = {NameIndex(classes, class_key).find(name) for name in named} or {
        1 if scores.is_single else None
    }
    if len(places) > 1:
        raise InputError(
            f"positive= is {positive!r}, but the score's column is {columns[0]!r}. Rename it."
        )
    if (place := places.pop()) is None and named:
        raise InputError(unknown_name("positive class", named[0], classes))
    return Reading(
        columns,
        chosen,
        scores.is_single,
        None if place is None else classes[place],
        settings,
        scores.members,
    )


def _filled(values: Any, name: str, count: int) -> Array:
    names = as_names(values, name, count)
    if (names == "").any():
        raise InputError(
            f"{name} have no value at row {np.argmax(names == '')}. Give every row one."
        )
    return names


def _seconds(values: Any, count: int) -> Array:
    times = np.asarray(values)
    if times.dtype.kind == "M":
        times = (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    times = as_numbers(times, "times").astype(np.float64)
    if times.shape != (count,) or not np.isfinite(times).all():
        raise InputError(f"times must be {count} numbers or dates with no zone, none missing.")
    return times
