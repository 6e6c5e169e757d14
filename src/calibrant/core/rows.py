"""A model's outputs on some examples, with their labels and other per-row columns."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import numpy as np

from .hashing import find_hashes, hash_rows, hash_text, scramble
from .names import NOT_LOGGED, as_text, class_key
from .numerics import Array, sigmoid, softmax

FeatureKind = Literal["values", "columns", "shap", "leaves"]
ScoreKind = Literal["logits", "probabilities", "log_probabilities", "confidence", "votes"]
WeightKind = Literal["counts", "sampling"]

NO_LABEL = -1
MULTILABEL = "multilabel"
"""The `task` in `Reading.settings` of rows that may each have any number of labels."""
MODEL_VERSION = "model_version"
"""The column that names each row's base model, and the key in `Reading.settings` that does."""
DECLARED_WEIGHTS = "declared_weight_kind"
"""The key in `Reading.settings` that keeps the user's `weight_kind` once rows are reweighted."""
OTHER_CLASSES = "other_classes"
"""The key in `Reading.settings` that names the real classes which the model has no score for."""
FALLBACK = "fallback answer"
"""The key in `Rows.extra` of a second model's answers, each a class's name or else a blank."""
LABEL_BIAS = "label_bias"
"""The key in `Reading.settings` that says why the labelled rows are not representative."""


@dataclass(frozen=True)
class Reading:
    """How a table of scores was read, so that later ones can be read the same way."""

    score_columns: tuple[str, ...] = ()
    """One column, or one for each class in the order of the classes. A bare array has none."""
    chosen: bool = False
    """Whether the user named those columns. Otherwise they were recognised by their names."""
    single: bool = False
    """Whether there was one score per row, for one of two classes."""
    positive: str | None = None
    """Of two classes, the one that was named as positive, or that a single score stands for."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The other `data` settings that were given."""
    members: int = 0
    """How many ensemble members were averaged for each row, or 0 for a single model."""

    @property
    def predicted(self) -> str | None:
        """The column of the model's answers, if they were compared with the true classes."""
        return self.settings.get("predicted")


@dataclass(frozen=True)
class Schema:
    """What the columns mean. It is declared at the source and stored with the rows."""

    classes: tuple[str, ...]
    """The class of each logit column, in order."""
    scores: ScoreKind = "logits"
    """What the source gave. With "confidence", the classes are ("wrong", "right")."""
    feature_names: tuple[str, ...] = ()
    """One name per feature column, or none when they are anonymous."""
    feature_kind: FeatureKind = "values"
    """`columns` are a table's own: each has its unit, and may have categories or missing values."""
    precision: str = "float32"
    """The floating-point precision that the model ran in."""
    reading: Reading = field(default_factory=Reading, compare=False)
    weight_kind: WeightKind = "counts"
    """Whether the weights are frequency weights (`counts`) or sampling weights."""
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    """The features that hold categories, each with its most common ones."""

    @property
    def is_multilabel(self) -> bool:
        """Whether each column is the log-odds of a label of its own."""
        return self.reading.settings.get("task") == MULTILABEL

    @property
    def is_binary(self) -> bool:
        """Whether each row is of one of two classes."""
        return len(self.classes) == 2 and not self.is_multilabel

    @property
    def model_version(self) -> str | None:
        """The name of the base model that made the scores, if it was declared."""
        return self.reading.settings.get(MODEL_VERSION)

    def of_model(self, name: str | None) -> Self:
        """The same schema, for the scores of the base model with this name, if any."""
        return self.with_setting(MODEL_VERSION, name)

    @property
    def label_names(self) -> tuple[str, ...]:
        """The class of each label: the model's own, and then any that it has no score for."""
        return *self.classes, *self.reading.settings.get(OTHER_CLASSES, ())

    def with_other_classes(self, names: Iterable[str]) -> Self:
        """The same schema, with these among its `label_names` too."""
        known = {class_key(name) for name in self.label_names}
        new = (name for name in names if class_key(name) not in known)
        return self.with_setting(OTHER_CLASSES, [*self.label_names[len(self.classes) :], *new])

    @property
    def label_bias(self) -> str | None:
        """Why the labelled rows do not represent the rest of their source, if they do not."""
        return self.reading.settings.get(LABEL_BIAS)

    def with_setting(self, key: str, value: Any) -> Self:
        """The same schema with one of its reading's settings replaced, or dropped if empty."""
        settings = {k: v for k, v in self.reading.settings.items() if k != key}
        settings |= {key: value} if value else {}
        return replace(self, reading=replace(self.reading, settings=settings))

    def for_rows_of(self, other: "Schema") -> Self:
        """A fit's schema for other rows, which keep what they say of their labels and weights."""
        schema = replace(self, weight_kind=other.weight_kind)
        for key in (OTHER_CLASSES, LABEL_BIAS):
            schema = schema.with_setting(key, other.reading.settings.get(key))
        return schema

    @property
    def categorical(self) -> list[int]:
        """The positions of the categorical features."""
        return [at for at, name in enumerate(self.feature_names) if name in self.categories]

    @property
    def named_positive(self) -> int | None:
        """Of two classes, the one that was named as positive, or else `1`."""
        if not self.is_binary:
            return None
        if self.scores == "confidence" or self.reading.positive is not None:
            return self.classes.index(self.reading.positive or "right")
        keys = [class_key(name) for name in self.classes]
        return keys.index("1") if set(keys) in ({"0", "1"}, {"-1", "1"}) else None

    def positive(self, class_shares: Array) -> int | None:
        """`named_positive`, or else the rarer of the two classes."""
        if not self.is_binary or self.named_positive is not None:
            return self.named_positive
        return int(class_shares[1] <= class_shares[0])


@dataclass(frozen=True)
class Rows:
    """Aligned arrays, one entry per example."""

    schema: Schema
    ids: Array
    """Unique strings."""
    logits: Array
    """float32, (n, K), whatever kind of score the source gave."""
    labels: Array
    """int64 column numbers, or NO_LABEL. From K up, a label is a class that the model lacks.
    A multi-label row has K here if any of its `indicators` is known."""
    features: Array | None = None
    """float32, (n, D). `core/inputs/features.py` says how it holds categories."""
    weights: Array | None = None
    """float64."""
    groups: Array | None = None
    """Strings. Rows of one group, such as a patient, stay in one split."""
    times: Array | None = None
    """float64: seconds since 1970 in UTC, or the source's own numbers."""
    segments: Mapping[str, Array] = field(default_factory=dict)
    """Strings to report on, such as country or device, by column name."""
    keys: Array | None = None
    """uint64 hashes of the rows' contents, where `ids` are mere row numbers."""
    later: Array | None = None
    """uint8. In a refit window, 1 for the newest rows, which are held out for testing."""
    versions: Array | None = None
    """int32. In a service's log, the registered version that answered, or 0 if none is known."""
    model_versions: Array | None = None
    """Strings. In a service's log, the base model that the caller named, if it named one."""
    inclusion: Array | None = None
    """float64. For a row that `calibrant sample` chose, its chance of that; for any other, 0."""
    extra: Mapping[str, Array] = field(default_factory=dict)
    """Any other columns by name: float64 with NaN for a missing value, or strings."""
    indicators: Array | None = None
    """int8, (n, K). In multi-label rows, whether each label applies: 1, 0 or NO_LABEL."""

    @property
    def truth(self) -> Array:
        """The `labels`, or the `indicators` of multi-label rows."""
        return self.labels if self.indicators is None else self.indicators

    @property
    def strata(self) -> Array:
        """What sampling weights usually vary by: the class, or whether any label applies."""
        return self.labels if self.indicators is None else (self.indicators == 1).any(axis=1)

    @property
    def probabilities(self) -> Array:
        """The model's own."""
        return sigmoid(self.logits) if self.schema.is_multilabel else softmax(self.logits)

    @property
    def identities(self) -> Array:
        """A hash of each row that does not depend on the row's position in its file."""
        return hash_text(self.ids) if self.keys is None else self.keys

    @property
    def counts(self) -> Array | None:
        """The weights as numbers of rows. Sampling weights sum to the effective sample size."""
        if self.weights is None or self.schema.weight_kind == "counts" or not self.weights.any():
            return self.weights
        shares = (self.weights / self.weights.max()).astype(np.float32).astype(np.float64)
        return shares * (shares.sum() / (shares @ shares))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: slice | Array) -> Self:
        columns = {name: getattr(self, name)[which] for name in self.present()}
        for family in NAMED_COLUMNS:
            columns[family] = {name: v[which] for name, v in getattr(self, family).items()}
        return replace(self, **columns)

    def present(self) -> list[str]:
        """The names of the columns that these rows have, other than `segments` and `extra`."""
        return [name for name in COLUMNS if getattr(self, name) is not None]

    @property
    def layout(self) -> Hashable:
        """Equal for batches that `concatenate` joins without dropping or converting a column."""
        extra = [(name, values.dtype.kind == "f") for name, values in self.extra.items()]
        return *self.present(), tuple(self.segments), *extra

    def with_id_prefix(self, prefix: str) -> Self:
        """The same rows, with some text before each id."""
        return (
            replace(self, ids=np.strings.add(prefix, self.ids.astype(np.str_))) if prefix else self
        )

    def of_model(self, name: str | None) -> Self:
        """The same rows, as the scores of the base model with this name, if any."""
        return replace(self, schema=self.schema.of_model(name))

    def with_label_bias(self, bias: str | None) -> Self:
        """The rows with any bias noted in their schema, from where it reaches a fit's verdict."""
        return replace(self, schema=self.schema.with_setting(LABEL_BIAS, bias)) if bias else self

    def with_indicators(self, indicators: Array) -> Self:
        """The same multi-label rows, with these labels."""
        return replace(self, **multilabel_columns(indicators))

    def without_labels(self, which: Array | bool = True) -> Self:
        """The same rows, with the labels of all or some of them unknown."""
        is_hidden = np.broadcast_to(which, len(self))
        if self.indicators is None:
            return replace(self, labels=np.where(is_hidden, NO_LABEL, self.labels))
        return self.with_indicators(np.where(is_hidden[:, None], NO_LABEL, self.indicators))

    def labelled(self) -> Self:
        """The rows that have a label, except any whose sampling weight is 0."""
        known = self.labels != NO_LABEL
        if self.weights is not None and self.schema.weight_kind == "sampling":
            known &= self.weights > 0
        return self if known.all() else self[known]

    def reweighted(self, factors: Array) -> Self:
        """The rows with sampling weights, which are their own weights times these factors."""
        schema = self.schema
        declared = schema.reading.settings.get(DECLARED_WEIGHTS, schema.weight_kind)
        schema = replace(schema.with_setting(DECLARED_WEIGHTS, declared), weight_kind="sampling")
        weights = factors * (1 if self.weights is None else self.weights)
        return replace(self, schema=schema, weights=weights, inclusion=None)

    def of_own_classes(self) -> Self:
        """All rows but those of a class that the model lacks, which has no probability."""
        is_own = self.labels < self.logits.shape[1]
        return self if is_own.all() else self[is_own]


def multilabel_columns(indicators: Array) -> dict[str, Any]:
    """The two fields of `Rows` that hold these labels."""
    labels = np.where((indicators != NO_LABEL).any(axis=1), indicators.shape[1], NO_LABEL)
    return {"labels": labels, "indicators": indicators.astype(np.int8, copy=False)}


NAMED_COLUMNS = ("segments", "extra")
"""The fields of `Rows` that map names to columns."""
COLUMNS = tuple(one.name for one in fields(Rows) if one.name not in ("schema", *NAMED_COLUMNS))
"""The fields of `Rows` that are one column each."""
_DEFAULT_COLUMNS: dict[str, Callable[[Rows], Any]] = {
    "groups": lambda rows: rows.ids,
    "weights": lambda rows: np.ones(len(rows)),
    "inclusion": lambda rows: np.zeros(len(rows)),
    "versions": lambda rows: np.zeros(len(rows), np.int32),
}


def concatenate(batches: Iterable[Rows]) -> Rows:
    """Join one or more batches, keeping the columns that all of them have."""
    parts = list(batches)
    if len(parts) == 1:
        return parts[0]
    plain = [{name: getattr(part, name) for name in part.present()} for part in parts]
    columns: dict[str, Any] = _join(plain)
    for family in NAMED_COLUMNS:
        columns[family] = _join([getattr(part, family) for part in parts])
    return Rows(parts[0].schema, **columns)


def joined(batches: list[Rows]) -> Rows:
    """Join batches, though some may lack groups, weights or another such column."""
    for name, fill in _DEFAULT_COLUMNS.items():
        if any(name in rows.present() for rows in batches):
            batches = [r if name in r.present() else replace(r, **{name: fill(r)}) for r in batches]
    names = dict.fromkeys(name for rows in batches for name in rows.segments)
    if any(len(rows.segments) < len(names) for rows in batches):
        batches = [
            replace(r, segments={n: r.segments.get(n, np.full(len(r), NOT_LOGGED)) for n in names})
            for r in batches
        ]
    if any(FALLBACK in rows.extra for rows in batches):
        batches = [
            replace(r, extra={FALLBACK: np.full(len(r), NOT_LOGGED), **r.extra}) for r in batches
        ]
    return concatenate(batches)


def _join(parts: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Join the columns that every part has. One that is text in any part becomes text."""
    joined = {}
    for name in parts[0]:
        if all(name in part for part in parts):
            pieces = [part[name] for part in parts]
            if len({piece.dtype.kind in "UO" for piece in pieces}) > 1:
                pieces = [np.array(list(map(as_text, piece)), np.str_) for piece in pieces]
            joined[name] = np.concatenate(pieces)
    return joined


class RowKeys:
    """Gives keys to the rows of one file, a batch at a time.

    Duplicate rows are numbered, so that they spread over the splits. Which of them gets which key
    does not matter, as nothing tells them apart. Weights are left out of the key, since they are
    often recomputed as a file grows. So are extra columns, so that reading one moves no row to
    another split.
    """

    def __init__(self) -> None:
        self._seen, self._counts = np.empty(0, np.uint64), np.empty(0, np.uint32)

    def add_to(self, rows: Rows, inputs: Array | None = None) -> Rows:
        """The rows with keys. Keys made from hashes of the `inputs` survive a change of model."""
        if inputs is None:
            outputs = [values for values in (rows.logits, rows.features) if values is not None]
            inputs = _combine_hashes([hash_rows(values) for values in outputs])
        texts = [hash_text(rows.segments[name]) for name in sorted(rows.segments)]
        times = [] if rows.times is None else [(rows.times + 0.0).view(np.uint64)]
        contents = _combine_hashes([inputs, _label_hashes(rows), *texts, *times])
        return replace(rows, keys=_combine_hashes([contents, self._earlier_copies(contents)]))

    def _earlier_copies(self, contents: Array) -> Array:
        order = np.argsort(contents, kind="stable")
        distinct, starts, counts = np.unique(contents[order], True, False, True)
        places = find_hashes(distinct, self._seen)
        known, before = places >= 0, np.zeros(len(distinct), np.int64)
        before[known] = self._counts[places[known]]
        copies = np.empty(len(contents), np.int64)
        copies[order] = np.arange(len(contents)) + np.repeat(before - starts, counts)

        self._counts[places[known]] += counts[known].astype(np.uint32)
        gaps = np.searchsorted(self._seen, distinct[~known])
        self._seen = np.insert(self._seen, gaps, distinct[~known])
        self._counts = np.insert(self._counts, gaps, counts[~known])
        return copies


def _combine_hashes(columns: Sequence[Array]) -> Array:
    """One hash for each row, of several columns of 64-bit integers."""
    total = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        total = scramble(total ^ scramble(column))
    return total


def outcome_hashes(rows: Rows) -> Array:
    """A hash of each row's scores and label, which no other column affects."""
    return _combine_hashes([hash_rows(rows.logits), _label_hashes(rows)])


def _label_hashes(rows: Rows) -> Array:
    return rows.labels if rows.indicators is None else hash_rows(rows.indicators)
