"""The arrays and tables that a Python caller gives, as a source of rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, cast, get_args

import numpy as np

from ..core.errors import InputError, counted, listed, unknown_name, warn
from ..core.estimator import one_of
from ..core.inputs.answers import (
    FREE_TEXT,
    NEEDS_CORRECTNESS,
    are_right_or_wrong,
    classes_among,
    correctness,
)
from ..core.inputs.arrays import Frame, as_names
from ..core.inputs.columns import (
    FLAGS,
    Kind,
    Layout,
    are_positions,
    best_usual_layout,
    classes_in,
    distinguishing_parts,
    in_number_order,
    layout_of,
    named_like,
)
from ..core.inputs.features import as_float32, read_features
from ..core.inputs.in_memory import Scores, array_source, named_cells, table_of
from ..core.inputs.labels import CONFIDENCE_CLASSES, LabelMatcher
from ..core.inputs.multilabel import MultilabelMatcher
from ..core.inputs.reader import RowReader
from ..core.inputs.score_kinds import DISAGREEMENT, stored_kind, to_logits, with_disagreement
from ..core.inputs.wording import Wording
from ..core.names import NameIndex, as_text, by_number, class_key
from ..core.numerics import Array, softmax
from ..core.rows import (
    FALLBACK,
    LABEL_BIAS,
    MULTILABEL,
    FeatureKind,
    Reading,
    Rows,
    Schema,
    WeightKind,
)
from ..engine.config.multilabel import refuse_for_multilabel
from ..model.bundle.contract import Contract

_FEATURE = "feature_"
_PEEKED_LABELS = 1000
_WIDEST_BARE_TABLE = 64  # a wider matrix with no names is an embedding, where NaN is an error
_FILL_IN = 'Fill it in, or if these are a table\'s columns pass feature_kind="columns".'
_COLUMN_ARGUMENTS = {
    "ids": "ids",
    "labels": "labels",
    "weights": "sample_weight",
    "groups": "groups",
    "times": "times",
    FALLBACK: "fallback",
}
"""The argument that gives each column of `Rows`."""


@dataclass
class Arguments:
    """A caller's arguments. Where `scores` is a table, the others may name its columns."""

    scores: Any
    labels: Any = None
    features: Any = None
    segments: Any = None
    sample_weight: Any = None
    groups: Any = None
    ids: Any = None
    times: Any = None
    extra: Any = None
    """A table or mapping with the extra columns that are not in the table of scores."""
    fallback: Any = None
    segment_name: str = "segment"
    """What to call `segments`, if they are one column with no name."""
    feature_kind: FeatureKind = "values"
    other_classes: Sequence[Any] = ()
    wording: Wording = field(default_factory=Wording)
    is_multilabel: bool = False
    """Whether a fit is. A bundle's contract says so itself."""
    _taken: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        others = [self.other_classes] if isinstance(self.other_classes, str) else self.other_classes
        self.other_classes = list(map(as_text, others))
        frame = Frame.of(self.scores)
        if (
            self._names_columns(self.labels)
            and frame
            and len(self.labels) < len(frame.column(frame.columns[0]))
            and all(map(frame.find, self.labels))
        ):
            self.labels = {column: self._column(column, "labels") for column in self.labels}
        self._label_column = self.labels if isinstance(self.labels, str) else None
        self._fallback_column = self.fallback if isinstance(self.fallback, str) else None
        for name in _COLUMN_ARGUMENTS.values():
            if isinstance(value := getattr(self, name), str):
                setattr(self, name, self._column(value, name))
        for name in ("features", "segments"):
            value = getattr(self, name)
            if isinstance(value, str) or self._names_columns(value):
                columns = [value] if isinstance(value, str) else value
                setattr(self, name, {column: self._column(column, name) for column in columns})
        self._check_indexes()

    def to_fit(
        self,
        kind: Kind | None,
        classes: Any,
        positive: Any,
        extra: Sequence[str] = (),
        amounts: Sequence[str] = (),
    ) -> Rows:
        """The labelled rows, with a schema that records how they were given."""
        if self.labels is None:
            raise InputError("A fit needs labels: a class's name or position for each row.")
        declared = None if classes is None else _as_classes(classes)
        positive = None if positive is None else as_text(positive)
        if self.is_multilabel:
            return self._multilabel_rows(kind, declared)
        self._refuse_several_labels()
        scores = self._scores_to_fit(kind, declared, [*extra, *amounts])
        if scores.members and len(self.labels) == scores.members != len(scores.values):
            raise InputError(
                f"The scores have the shape {scores.values.shape}, with the members first. Pass "
                "scores.swapaxes(0, 1), here and to `predict`."
            )
        self.labels = as_names(self.labels, "labels", len(np.atleast_1d(scores.values)))
        own = np.where(np.isin(self.labels, self.other_classes), "", self.labels)
        classes = declared or _infer_classes(scores, own, positive)
        order = scores.order(classes)
        reading = _reading(scores, classes, order, positive)
        if self._label_column:
            reading.settings["label"] = self._label_column
        if self._fallback_column:
            reading.settings["fallback"] = self._fallback_column
        for key, value in ((key, v) for key, v in self.wording._asdict().items() if v):
            if scores.kind not in FREE_TEXT or scores.columns or not scores.names:
                raise InputError(f"{key} is for a language model's tokens or answers. Drop it.")
            reading.settings[key] = value
        logits = scores.logits(classes, reading.positive)
        _warn_if_probabilities(scores)
        schema = Schema(classes, stored_kind(scores.kind), reading=reading)
        schema = schema.with_other_classes(self.other_classes)
        features, schema = self._features_to_fit(len(logits), schema)
        if scores.members:
            names = (*schema.feature_names, DISAGREEMENT)
            schema = replace(schema, feature_names=names if features is None or names[1:] else ())
            features = with_disagreement(features, scores.disagreement())
        has_an_order = declared is not None or bool(scores.columns) or not scores.names
        matcher = _matcher(schema, positions=has_an_order and scores.is_in_order(classes))
        reader = RowReader(matcher, extra, keyed=True, amounts=amounts)
        rows = self._read(reader, schema, logits, features, self._segments())
        if len(scores.columns) > 1:
            reader.require_order("", "Give the labels by name.")
        return with_labels_only(rows)

    def _multilabel_rows(self, kind: Kind | None, classes: tuple[str, ...] | None) -> Rows:
        scores = self._scores_to_fit(kind, classes, ())._replace(is_multilabel=True)
        named, has_an_order = (
            Frame.of(self.labels),
            bool(classes or scores.columns or not scores.names),
        )
        if not (classes or scores.names) and named and not named.is_numbered:
            classes = distinguishing_parts(named.columns)
            warn(
                "The scores' columns have no names, so they are taken to be in the order of the "
                "labels' columns. To confirm that, pass classes=."
            )
        numbers = map(str, range(scores.values.shape[-1] if scores.values.ndim else 0))
        classes = classes or tuple(by_number(scores.names)) or tuple(numbers)
        logits = scores.logits(classes, None)
        _warn_if_probabilities(scores)
        reading = _reading(scores, classes, scores.order(classes), None)
        reading.settings.update(task=MULTILABEL)
        reading.settings.update({"label": self._label_column} if self._label_column else {})
        schema = Schema(classes, stored_kind(scores.kind), reading=reading)
        features, schema = self._features_to_fit(len(logits), schema)
        reader = RowReader(
            _matcher(schema, has_an_order and scores.is_in_order(classes)), keyed=True
        )
        return with_labels_only(self._read(reader, schema, logits, features, self._segments()))

    def _refuse_several_labels(self) -> None:
        shape, frame = getattr(self.labels, "shape", None), Frame.of(self.labels)
        if frame or (shape is not None and len(shape) > 1):
            has_several = (len(frame.columns) if frame else shape[-1]) > 1  # type: ignore[index]
        else:
            cells = islice(self.labels, _PEEKED_LABELS) if isinstance(self.labels, Iterable) else ()
            has_several = any(
                len(c) != 1 for c in cells if isinstance(c, list | tuple | set) or np.ndim(c)
            )
        if has_several:
            raise InputError(
                "labels must have one value per row: a class's name or position. If a row can have "
                'several labels, pass task="multilabel".'
            )

    def to_apply(
        self, contract: Contract, kind: Kind | None, extra: Sequence[str] = (), watch: bool = False
    ) -> Rows:
        """The rows, labelled or not, as a bundle with this contract needs them.

        To `watch` for drift, it takes a table's features even if the bundle does not need them.
        """
        logits = contract.logits(self.scores, kind, contract.kind)
        if contract.schema.is_multilabel:
            given = {"other_classes": self.other_classes, "fallback": self.fallback is not None}
            refuse_for_multilabel({"data": (name for name, is_set in given.items() if is_set)})
        schema = contract.schema.with_other_classes(self.other_classes)
        schema = schema.with_setting(LABEL_BIAS, None)  # which was about the fit's rows
        frame, usual = Frame.of(self.scores), schema.reading.settings.get("label", "label")
        if self.labels is None and frame and frame.find(usual):
            self.labels, self._label_column = frame.column(usual), usual
        second = schema.reading.settings.get("fallback")
        if self.fallback is None and second and frame and frame.find(second):
            self.fallback = frame.column(second)
        if schema.reading.predicted and self.fallback is not None:
            self.fallback = self._fallback_as_correctness(len(logits))
        is_in_order = True
        if self.labels is not None:
            if schema.reading.predicted:
                self.labels = self._as_correctness(frame, schema.reading.predicted, len(logits))
            is_in_order = contract.find_scores(self.scores, kind, "logits").is_in_order(
                schema.classes
            )
        features = None
        has_some = watch or self.features is not None or schema.reading.members
        if contract.needs_features or (contract.feature_count and has_some):
            features = contract.features(
                self.features, self.scores, len(logits), kind or contract.kind
            )
        needed = contract.segments(self.segments, self.scores, len(logits))
        reader = RowReader(
            _matcher(schema, positions=is_in_order), extra, amounts=contract.cost_columns
        )
        return self._read(reader, schema, logits, features, self._segments(not needed) | needed)

    def _read(
        self,
        reader: RowReader,
        schema: Schema,
        logits: Array,
        features: Array | None,
        segments: Mapping[str, Any],
    ) -> Rows:
        columns = {name: getattr(self, argument) for name, argument in _COLUMN_ARGUMENTS.items()}
        source = array_source(len(logits), columns, segments, [self.extra, self.scores])
        rows = reader.read(source, schema, logits, features)
        if rows.weights is not None and not rows.weights.any():
            raise InputError("Every sample weight is zero. Give at least one row some weight.")
        reader.finish()
        return rows

    def _as_correctness(self, frame: Frame | None, predicted: str, count: int) -> Array:
        """Whether each answer was right, for a bundle whose fit had true and predicted classes."""
        labels = as_names(self.labels, "labels", count)
        if are_right_or_wrong(labels) or named_like(FLAGS, [self._label_column or ""]):
            return labels
        if not (frame and frame.find(predicted)):
            raise InputError(
                f"{NEEDS_CORRECTNESS} Give a table with {predicted!r}, or labels of 'right' and "
                "'wrong'."
            )
        answers = as_names(frame.column(predicted), predicted, count)
        return correctness(labels, answers, are_tokens=bool(named_like("token", [predicted])))

    def _fallback_as_correctness(self, count: int) -> Array | None:
        """The same for a second model's answers, which is unknown without the true classes."""
        answers = as_names(self.fallback, "fallback", count)
        if are_right_or_wrong(answers) or np.asarray(self.fallback).dtype == bool:
            return answers
        labels = None if self.labels is None else as_names(self.labels, "labels", count)
        return (
            None if labels is None or are_right_or_wrong(labels) else correctness(labels, answers)
        )

    def _scores_to_fit(
        self, kind: Kind | None, classes: tuple[str, ...] | None, extra: Sequence[str]
    ) -> Scores:
        frame, rest = table_of(self.scores), []
        if frame is not None:
            taken = {*self._taken, *map(frame.find, extra)}
            rest = [column for column in frame.columns if column not in taken]
        layout = best_usual_layout(rest, kind)
        if found := named_cells(self.scores, frame, layout, kind):
            cells, kind = found
            if kind is None:
                raise InputError("The scores do not say what they are. Pass kind=.")
            labels = self._distinct_labels(len(cells))
            names = classes or classes_among(cells, kind, labels, self.wording)
            return Scores.of_cells(cells, kind, names, self.wording, needs_answers=True)
        if frame is None:
            return Scores.of_array(self.scores, kind or "logits")
        if layout is not None:
            return Scores.of_table(frame, layout, kind, "logits")
        if not rest:
            raise InputError(f"The table has no scores besides {listed(frame.columns)}.")
        if classes is not None:
            others = {column: frame.column(column) for column in rest}
            return Contract(Schema(classes)).find_scores(others, kind, "logits")
        labels = self._distinct_labels(len(frame.column(rest[0])))
        names = classes_in(rest, labels) or layout_of(rest, rest).names
        seen = NameIndex(names if self.is_multilabel else labels, class_key)
        if unnamed := [c for c, name in zip(rest, names, strict=False) if seen.find(name) is None]:
            warn(
                f"No label names {listed(unnamed)}, yet each such column is taken for the scores "
                "of a class. If one is not, drop it or pass classes=."
            )
        return Scores.of_table(frame, Layout(rest, None, names), kind, "logits")

    def _distinct_labels(self, count: int) -> list[str]:
        """Those that may name the classes. Multi-label scores name their own."""
        if self.is_multilabel:
            return []
        return np.unique(as_names(self.labels, "labels", count)).tolist()

    def _features_to_fit(self, count: int, schema: Schema) -> tuple[Array | None, Schema]:
        values, columns = self.features, list[str]()
        if (frame := Frame.of(self.scores if values is None else values)) and not frame.is_numbered:
            columns = frame.columns
            if values is None:
                columns = [c for c in columns if c == "features" or c.startswith(_FEATURE)]
            values = frame.select(columns) if columns else None
        if values is None:
            return None, schema
        found = read_features(values, count)
        names, width = (
            tuple(column.removeprefix(_FEATURE) for column in columns),
            found.matrix.shape[1],
        )
        if len(names) != width:
            names = tuple(map(str, range(width))) if found.texts else ()
        could_be_table = self.feature_kind == "values" and (names or width <= _WIDEST_BARE_TABLE)
        is_table = bool(found.texts) or (could_be_table and np.isnan(found.matrix).any())
        kind: FeatureKind = "columns" if is_table else self.feature_kind
        return as_float32(found.matrix, None if kind == "columns" else _FILL_IN), replace(
            schema, feature_names=names, feature_kind=kind, categories=found.categories(names)
        )

    def _segments(self, unnamed_too: bool = True) -> dict[str, Any]:
        if (frame := Frame.of(self.segments)) is not None:
            return {name: frame.column(name) for name in frame.columns}
        if self.segments is None or not unnamed_too:
            return {}
        return {str(getattr(self.segments, "name", None) or self.segment_name): self.segments}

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
        """Rows are matched by position, where pandas users expect them to be matched by index."""
        ours = getattr(self.scores, "index", None)
        for name in ("labels", "features", "segments", "sample_weight", "groups"):
            theirs = getattr(getattr(self, name), "index", None)
            comparable = hasattr(ours, "equals") and hasattr(theirs, "equals")
            if comparable and not ours.equals(theirs) and set(ours) == set(theirs):  # type: ignore[union-attr, arg-type]
                warn(
                    f"{name} have the scores' index in another order, and rows are matched by "
                    f"position. To match them by index, pass {name}.loc[scores.index]."
                )


def _warn_if_probabilities(scores: Scores) -> None:
    if scores.look_like_probabilities() != "no":
        warn(
            f'These {scores.kind} look like probabilities. If they are, pass kind="probabilities".'
        )


def _matcher(schema: Schema, positions: bool) -> LabelMatcher:
    if schema.is_multilabel:
        renames = schema.reading.settings.get("label_map")
        return MultilabelMatcher(schema.classes, None, positions, renames)
    return LabelMatcher(schema.classes, None, positions, schema.label_names[len(schema.classes) :])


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
        from ..engine.fit.splitting import label_bias

        warn(f"Left out {counted(len(rows) - len(labelled), 'row')} with no label{weightless}.")
        labelled = labelled.with_label_bias(label_bias([rows]))
    return labelled


def _as_classes(given: Any) -> tuple[str, ...]:
    if isinstance(given, set | frozenset):
        raise InputError("classes is a set, which has no order. Give a list, as the columns are.")
    if hasattr(given, "to_dict") and given.dtype.kind in "iu" and given.index.dtype.kind == "O":
        given = given.to_dict()  # a Series of positions by name
    if isinstance(given, Mapping):
        given = _by_position(given)
    classes = tuple(as_names(list(given), "classes", len(given)).tolist())
    if not 2 <= len(classes) == len(set(classes)):
        raise InputError(f"classes must be two or more names, each once, not {listed(classes)}.")
    return classes


def _by_position(mapping: Mapping[Any, Any]) -> tuple[str, ...]:
    """The names in a mapping from positions to names, or from names to positions."""
    pairs = [(as_text(key), as_text(value)) for key, value in mapping.items()]
    positions = list(map(str, range(len(pairs))))
    orders = {
        tuple(names[position] for position in positions)
        for names in (dict(pairs), {value: key for key, value in pairs})
        if names.keys() == set(positions)
    }
    if len(orders) != 1:
        raise InputError(
            f"classes is a mapping, so either its keys or its values must be the columns' "
            f"positions, 0 to {len(pairs) - 1}. Or give a list, in the columns' order."
        )
    return orders.pop()


def _infer_classes(scores: Scores, labels: Array, positive: str | None) -> tuple[str, ...]:
    """The classes in the order of the columns, from the labels as text."""
    if scores.kind == "confidence":
        return CONFIDENCE_CLASSES
    if scores.names and not scores.is_single:
        names = by_number(scores.names)
        return tuple(in_number_order(names) if are_positions(np.unique(labels).tolist()) else names)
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
    """scikit-learn sorts its classes but many models do not, so that is never assumed silently."""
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
