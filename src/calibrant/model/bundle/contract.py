"""The input that a bundle takes. Python, the commands, the monitor and HTTP all check it here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...core.errors import InputError, listed, warn
from ...core.inputs.arrays import Frame, as_logits, as_names
from ...core.inputs.columns import (
    Kind,
    Layout,
    best_usual_layout,
    column_order,
    layout_of,
    usual_layouts,
)
from ...core.inputs.features import as_float32, read_features
from ...core.inputs.in_memory import Scores, array_source, named_cells, refuse_calibrated, table_of
from ...core.inputs.model_versions import declared_model
from ...core.inputs.plausibility import FeatureProfile
from ...core.inputs.reader import read_amounts
from ...core.inputs.score_kinds import (
    NOT_SHOWN,
    Certainty,
    look_like_probabilities,
    look_normalised,
    stored_kind,
    with_disagreement,
)
from ...core.inputs.wording import Wording
from ...core.names import NameIndex, class_key, column_key
from ...core.numerics import Array
from ...core.rows import Rows, Schema
from ..calibrators.segments import SegmentCorrection

NO_FEATURES = "which the fit had, so no feature is checked for drift."

_NONE_WAS_MISSING = (
    "None was missing in the fit. Fill it in, or fit with `feature_kind` set to columns."
)
_PASS_BY_NAME = "Pass probabilities by name, as in bundle.predict(probabilities=p), or logprobs=."
_WORDS = {"logits": "raw logits", "log_probabilities": "log-probabilities"}


@dataclass(frozen=True)
class ScoreContract:
    """The scores that a bundle was fitted on. `Contract` adds the features and segments."""

    schema: Schema
    uses_energy: bool = False

    @cached_property
    def kind(self) -> Kind:
        """The kind of scores that the fit was given, in its unit."""
        return self.schema.reading.settings.get("score_kind") or self.schema.scores

    @cached_property
    def masks(self) -> bool:
        """Whether a log-probability of -inf rules its class out, rather than being censored."""
        return bool(self.schema.reading.settings.get("masks"))

    @cached_property
    def may_be_blank(self) -> bool:
        """Whether the scores are a language model's, whose calls may fail or be refused."""
        return self.schema.scores in ("log_probabilities", "votes")

    def blank_rows(self, logits: Array) -> Array | None:
        """Which rows had no answer. Reading makes their logits equal, or all 0 with `masks`."""
        if not self.may_be_blank:
            return None
        return (logits == (0 if self.masks else logits[:, :1])).all(axis=1)

    def one_kind(
        self, logits: Any, probabilities: Any, logprobs: Any, votes: Any
    ) -> tuple[Any, Kind | None]:
        """Whichever scores were given, and the kind that their argument declares."""
        if (logits is None) + (probabilities is None) + (logprobs is None) + (votes is None) != 3:
            raise InputError(
                "Give the scores once: as logits, or as probabilities=, logprobs= or votes=."
            )
        if logits is not None:
            return logits, None
        if probabilities is not None:
            is_confidence = self.schema.scores == "confidence"
            return probabilities, "confidence" if is_confidence else "probabilities"
        return (votes, "votes") if logprobs is None else (logprobs, "log_probabilities")

    def logits(self, scores: Any, declared: Kind | None, usual: Kind | None = None) -> Array:
        """float32 logits in the order of the classes, from an array or a table of scores.

        Their kind is the one `declared`, or that a table's names say, or the `usual` one. With no
        `usual` kind either, they are logits as the fit made them, whatever it was given.
        """
        if (declared or usual or "logits") == "logits" and self._is_plain_matrix(scores):
            refuse_calibrated(scores)
            logits = as_logits(scores).astype(np.float32, copy=False)
            self._check_values(look_like_probabilities(scores), logits)
            return logits
        given = self.find_scores(scores, declared, usual or "logits")
        if declared or usual or given.kind != "logits":
            self.check_kind(given.kind, "The input")
        else:
            self._check_undeclared(given)
        self.check_members(given.members, "The input")
        logits = given.logits(self.schema.classes, self.schema.reading.positive)
        if given.kind == "percentages" and given.look_like_probabilities() == "surely":
            warn('These percentages are all at most 1. For shares, pass kind="probabilities".')
        if given.kind == "logits":
            self._check_values(given.look_like_probabilities(), logits)
        return logits

    def _is_plain_matrix(self, scores: Any) -> bool:
        """Whether the scores need no search or reordering, which keeps a single row fast."""
        is_floats = type(scores) is np.ndarray and scores.dtype.kind == "f"
        return is_floats and scores.shape[1:] == self._plain_row_shape

    @cached_property
    def _plain_row_shape(self) -> tuple[int] | None:
        schema = self.schema
        is_plain = schema.scores == "logits" and not (
            schema.reading.members or schema.is_multilabel
        )
        return (len(schema.classes),) if is_plain else None

    def find_scores(self, scores: Any, declared: Kind | None, usual: Kind) -> Scores:
        """An array as it is, or the columns of a table that hold the classes' scores."""
        found = self._find_scores(scores, declared, usual)
        return found._replace(is_multilabel=True) if self.schema.is_multilabel else found

    def _find_scores(self, scores: Any, declared: Kind | None, usual: Kind) -> Scores:
        frame, schema = table_of(scores), self.schema
        layout = None if frame is None else self._layout_in(frame, declared)
        if found := named_cells(scores, frame, layout, declared):
            kind, wording = found[1] or self.kind, Wording.of(schema.reading.settings)
            return Scores.of_cells(found[0], kind, schema.classes, wording, self.masks)
        if frame is None or layout is None:
            given = Scores.of_array(scores, declared or usual)
        else:
            usual = "confidence" if schema.scores == "confidence" and layout.kind else usual
            given = Scores.of_table(frame, layout, declared, usual)
        return self._as_censored_or_masked(given, is_named=bool(layout and layout.kind))

    def _as_censored_or_masked(self, given: Scores, is_named: bool) -> Scores:
        """Log-probabilities may be passed as logits. Their gaps then mean what the fit's did."""
        if self.schema.scores != "log_probabilities" or given.is_single:
            return given
        if self.masks:
            return given._replace(masks=True)
        is_top_k = given.kind == "logits" and not is_named and not (given.values > NOT_SHOWN).all()
        return given._replace(kind="log_probabilities") if is_top_k else given

    def fitted_layout(self, columns: Sequence[str]) -> Layout | None:
        """The columns that the fit read, if a table has them all."""
        reading, index = self.schema.reading, NameIndex(columns, column_key)
        found = [columns[at] for c in reading.score_columns if (at := index.find(c)) is not None]
        if not found or len(found) < len(reading.score_columns):
            return None
        if not reading.chosen:  # with any sibling columns, so that a new class is not ignored
            whole = (usual for usual in usual_layouts(columns) if set(found) <= set(usual.columns))
            if (usual := next(whole, None)) and usual.names:
                return replace(usual, kind=self.kind)
        names = self.schema.classes if len(found) > 1 else ()
        return replace(layout_of(found, columns), kind=self.kind, names=names)

    def _layout_in(self, frame: Frame, wanted: Kind | None) -> Layout:
        fitted, usual = self.fitted_layout(frame.columns), best_usual_layout(frame.columns, wanted)
        if fitted and not (usual and wanted and wanted == usual.kind != stored_kind(fitted.kind)):
            return fitted
        if usual:
            self.check_other_columns(usual, "The table")
            return usual
        classes = NameIndex(self.schema.classes, class_key)
        named = [column for column in frame.columns if classes.find(column) is not None]
        if len(named) == len(self.schema.classes):
            return Layout(named, None, tuple(named))
        if len(frame.columns) not in (1, len(self.schema.classes)):
            raise InputError(
                f"The table has no `logits`, and no column for each class, such as "
                f"'logit_{self.schema.classes[0]}'. Its columns are {listed(frame.columns)}."
            )
        self.check_other_columns(layout := Layout(frame.columns, None), "The table")
        return layout

    def check_other_columns(self, layout: Layout, source: object) -> None:
        """Warn if columns other than the fit's may hold other scores, or those of another class."""
        reading = self.schema.reading
        is_bare = not layout.names and not layout.has_every_class
        is_reversed = is_bare and reading.positive == self.schema.classes[0]
        if reading.score_columns and (reading.chosen or is_reversed):
            warn(
                f"{source} lacks {listed(reading.score_columns, 3)}, which the bundle was fitted "
                f"on, so {listed(layout.columns, 3)} is scored instead"
                + f", as the score of {reading.positive!r}" * is_reversed
                + ". If that is not the same score, give the fit's columns."
            )

    def check_kind(self, given: Kind | None, source: object) -> None:
        """Raise unless this kind of score gives the same predictions as the fitted kind."""
        kind, fitted = stored_kind(given), self.schema.scores
        if kind == fitted or (fitted == "confidence" and given == self.kind):
            return
        ours, theirs = _in_words(fitted), _in_words(kind)
        differ = f"{source} holds {theirs}, but the bundle was fitted on {ours}"
        if {kind, fitted} & {"confidence", "votes"}:
            raise InputError(f"{differ}. Give it the same kind of scores.")
        if self.uses_energy and kind == "logits":
            warn(f"{differ}. Its guarantees hold only if these are the same numbers.")
        elif self.uses_energy:
            raise InputError(
                f"{differ}, and its guarantees depend on their energy. Give it {ours}, or fit one "
                f"on {theirs}."
            )

    def check_members(self, given: int, source: object) -> None:
        """Warn if the scores do not average as many ensemble members as the fit's did."""
        fitted = self.schema.reading.members
        if given and given != fitted:
            warn(
                f"{source} has {given:,} members per row, and the fit had {fitted or 1:,}, so the "
                "promises may not hold. Give the same ones, as (rows, members, classes)."
            )
        elif fitted and not given:
            warn(
                f"The bundle was fitted on the average of {fitted:,} members. {source} has one set "
                "of scores per row, which must be that average. Or give (rows, members, classes)."
            )

    def _check_undeclared(self, given: Scores) -> None:
        """Refuse scores that were passed as logits, if the fit or their shape says otherwise."""
        schema = self.schema
        if schema.scores == "votes":
            raise InputError(
                "This bundle was fitted on votes. Pass them as bundle.predict(votes=v)."
            )
        if given.is_single and schema.scores != "logits":
            raise InputError(
                f"This bundle was fitted on {_in_words(schema.scores)}. {_PASS_BY_NAME}"
            )
        if given.is_single and not schema.reading.single:
            raise InputError(
                f"logits must have shape (n, {len(schema.classes)}), but have shape "
                f"{given.values.shape}. Wrap a single row in a list, or use table.iloc[[0]]."
                + " Give a binary margin m as [0, m]."
                * (len(schema.classes) == 2)
            )

    def _check_values(self, are_probabilities: Certainty, logits: Array) -> None:
        """Warn or raise if logits look like probabilities or log-probabilities."""
        fitted = self.schema.scores
        if are_probabilities == "no":
            if self.uses_energy and fitted == "logits" and look_normalised(logits):
                warn(
                    "These logits look like log-probabilities, but the bundle was fitted on raw "
                    "logits, and its guarantees depend on their energy. Give it raw logits."
                )
            return
        problem = "These logits all lie between 0 and 1, and look like probabilities."
        if fitted == "logits":
            if are_probabilities == "surely":
                warn(f"{problem} The bundle was fitted on raw logits: give it those.")
        elif are_probabilities == "surely":
            raise InputError(f"{problem} {_PASS_BY_NAME}")
        else:
            warn(f"{problem} {_PASS_BY_NAME}")


@dataclass(frozen=True)
class Contract(ScoreContract):
    """What a bundle was fitted on, and so what it must be given.

    Args:
        schema: The kind of scores, the classes in order, the features, and how the file was read.
        uses_energy: Whether the guarantees depend on the logits' energy, which a softmax loses.
        needs_features: Whether each row's features are needed.
        feature_count: How many features the fit had, if it had any.
        segment: The column whose value each row needs, if any.
        correction: How segments correct its probabilities, if any do.
        profile: What the fit's features were like, if they were a table's columns.
        cost_columns: The columns of amounts that its costs need for each row.

    Example:
        >>> import calibrant
        >>> bundle = calibrant.fit(*calibrant.example_scores(), classes=["cat", "dog", "fox"])
        >>> print(bundle.contract)
        raw logits of cat, dog, fox
    """

    needs_features: bool = False
    feature_count: int | None = None
    segment: str | None = None
    correction: SegmentCorrection | None = None
    profile: FeatureProfile | None = None
    cost_columns: tuple[str, ...] = ()

    def __str__(self) -> str:
        schema, reading = self.schema, self.schema.reading
        more = f" and {len(schema.classes) - 6:,} more" * (len(schema.classes) > 6)
        parts = [f"{_in_words(schema.scores)} of {', '.join(schema.classes[:6])}{more}"]
        if schema.is_multilabel:
            parts.append("each for a label of its own")
        if reading.single and schema.scores != "confidence":
            parts.append(f"a single score stands for {reading.positive}")
        if reading.score_columns:
            parts.append(f"read from {listed(reading.score_columns, 3)}")
        if self.needs_features:
            parts.append(f"with {self.feature_count or 'its'} features")
        if needed := [*self.segment_names, *self.cost_columns]:
            parts.append(f"with each row's {' and '.join(needed)}")
        return "; ".join(parts)

    @cached_property
    def segment_names(self) -> list[str]:
        """The `segment` that each row needs, then any others that correct its probabilities."""
        correcting = self.correction.columns if self.correction else ()
        return list(dict.fromkeys(filter(None, [self.segment, *correcting])))

    @cached_property
    def reported(self) -> tuple[str, ...]:
        """All the segments that the fit had, if any of them corrects the probabilities."""
        return self.correction.offered_ if self.correction else ()

    @cached_property
    def sole_segment(self) -> str | None:
        """The segment that an unnamed column stands for. Among several, a refit may switch."""
        return self.segment or (self.reported[0] if len(self.reported) == 1 else None)

    def features(
        self, features: Any, scores: Any, rows: int, kind: Kind | None = None
    ) -> Array | None:
        """float32 features in the fit's order, from their own argument or the table of scores.

        The members' disagreement comes from the scores, of this `kind`, if they have members.
        """
        given = self.find_scores(scores, kind, "logits") if self.schema.reading.members else None
        if given is None or not given.members or not self.feature_count:
            return self._features(features, scores, rows)
        if self.feature_count == 1:
            return with_disagreement(None, given.disagreement())
        own = self._without_disagreement._features(features, scores, rows)
        return None if own is None else with_disagreement(own, given.disagreement())

    @cached_property
    def _without_disagreement(self) -> "Contract":
        schema = replace(self.schema, feature_names=self.schema.feature_names[:-1])
        return replace(
            self, schema=schema, feature_count=(self.feature_count or 0) - 1, profile=None
        )

    @cached_property
    def _categorical(self) -> list[int]:
        return self.schema.categorical

    def _features(self, features: Any, scores: Any, rows: int) -> Array | None:
        frame = Frame.of(scores if features is None else features)
        names, is_own = self.schema.feature_names, features is not None
        if frame and (columns := _feature_columns(frame, names, is_own, self.needs_features)):
            features = frame.select(columns)
        if features is None and self.needs_features:
            apart = " The last is the members' disagreement, which needs each member's own scores."
            raise InputError(
                "This bundle needs each row's features as well as its logits."
                f"{apart * bool(self.schema.reading.members)} Pass them, or "
                "build one that needs logits only: set select.logits_only (--logits-only), and "
                "do not ask for coverage per cluster."
            )
        if features is None:
            return None
        matrix = as_float32(
            read_features(features, rows, self.feature_count, self._categorical).matrix,
            if_missing=None if self.schema.feature_kind == "columns" else _NONE_WAS_MISSING,
        )
        self.warn_if_unlike_fit(matrix, {})
        return matrix

    def segments(self, segments: Any, scores: Any, rows: int) -> dict[str, Array]:
        """The segments that the bundle uses, from their own argument or the table of scores."""
        if not (names := self.segment_names):
            return {}
        if (frame := Frame.of(scores if segments is None else segments)) is not None:
            columns = {name: frame.find(name) for name in names}
            if (sole := self.sole_segment) and not columns[sole]:
                columns[sole] = frame.find("segment")
            given = {name: frame.column(column) for name, column in columns.items() if column}
        else:
            given = {} if segments is None else {self._name_of(segments): segments}
        if self.segment not in (None, *given):
            raise InputError(f"This bundle's sets are per {self.segment!r}: give each row's value.")
        found = {name: as_names(values, name, rows) for name, values in given.items()}
        self.warn_if_unlike_fit(None, found)
        return found

    def amounts(self, extra: Any, scores: Any, rows: int) -> dict[str, Array]:
        """The columns that the costs need, from `extra` or the table of scores."""
        if not self.cost_columns:
            return {}
        if not rows:
            return dict.fromkeys(self.cost_columns, np.empty(0))
        source = array_source(rows, {}, {}, [extra, scores])
        return {name: read_amounts(source.find(name)) for name in self.cost_columns}

    def _name_of(self, column: Any) -> str:
        own = str(getattr(column, "name", ""))
        if name := own if own in self.reported else self.sole_segment:
            return name
        raise InputError(
            f"The fit had the segments {listed(self.reported)}. Say which these are, as in "
            f"segments={{{self.segment_names[0]!r}: ...}}."
        )

    def warn_if_unlike_fit(self, features: Array | None, segments: Mapping[str, Array]) -> None:
        """Warn of features and segments that are unlike the fit's, if predictions use them."""
        if self.profile and self.needs_features and features is not None:
            self.profile.check(features, self.schema)
        if self.correction:
            self.correction.warn_of_new_values(segments)

    def declared_model(self, given: Any, scores: Any) -> str | None:
        """The base model that an argument or the table of scores names, if either does."""
        return declared_model(given, scores, self._covariates)

    @cached_property
    def _covariates(self) -> set[str]:
        segments = self.schema.reading.settings.get("segments", ())
        return {*segments, *self.segment_names, *self.reported, *self.schema.feature_names}

    def check_model(self, declared: str | None) -> None:
        """Refuse scores that are declared to be another base model's."""
        if declared in (None, own := self.schema.model_version):
            return
        if own:
            raise InputError(
                f"The scores are those of the base model {declared!r}, but the bundle was fitted "
                f"for {own!r}. Use the bundle of {declared!r}, or fit one."
            )
        warn(
            f"The bundle was fitted with no model_version, so whether it is for {declared!r} is "
            "unknown. Name the base model in the fit, and this is checked."
        )

    def ids(self, ids: Any, scores: Any, rows: int) -> Array | None:
        """Each row's id as text, from its own argument or the table of scores, if it has one."""
        if ids is None and (frame := Frame.of(scores)) is not None:
            names = (self.schema.reading.settings.get("id", "id"), "id", "ids")
            ids = next((frame.column(found) for name in names if (found := frame.find(name))), None)
        return None if ids is None else as_names(ids, "ids", rows)

    def conform(self, rows: Rows, source: object) -> Rows:
        """Check rows whose classes are in order, and keep their features if they are the fit's."""
        if rows.schema.classes != self.schema.classes:
            raise InputError(
                f"{source} has other classes than the bundle: {listed(rows.schema.classes)}."
            )
        if rows.schema.is_multilabel != self.schema.is_multilabel:
            raise InputError(f"{source} and the bundle differ in `task`: only one is multi-label.")
        if self.segment not in (None, *rows.segments):
            raise InputError(f"{source} has no column {self.segment!r}, which the bundle needs.")
        for name in (name for name in self.cost_columns if name not in rows.extra):
            raise InputError(f"{source} has no column {name!r}, which the bundle's costs need.")
        features = _matching_features(rows, self.schema, self.feature_count)
        if features is None and self.needs_features:
            raise InputError(
                f"The bundle needs each row's features, and {source} does not have the same ones. "
                "Add a `features` column or name them with `features` (--features), or fit a "
                "bundle with `logits_only` (--logits-only)."
            )
        self.warn_if_unlike_fit(features, rows.segments)
        return replace(rows, schema=self.schema.for_rows_of(rows.schema), features=features)


def _feature_columns(
    frame: Frame, names: Sequence[str], is_own_table: bool, are_needed: bool
) -> list[str] | None:
    """A table's columns for the features of these `names`, in that order, if it has them."""
    found = [frame.find(f"feature_{name}") or frame.find(name) for name in names]
    if names and all(found):
        return list(map(str, found))
    must_have_all = is_own_table or (are_needed and not frame.find("features"))
    if any(found):
        absent = listed(name for name, at in zip(names, found, strict=True) if not at)
        if must_have_all:
            raise InputError(f"features lack {absent}, which the bundle was fitted on.")
        if not frame.find("features"):
            warn(f"The table lacks {absent}, {NO_FEATURES}")
    if is_own_table and names and not frame.is_numbered and not frame.find("features"):
        return [frame.columns[at] for at in column_order(frame.columns, names, "features")]
    return [column] if (column := frame.find("features")) else None


def _matching_features(rows: Rows, fitted: Schema, count: int | None) -> Array | None:
    """The rows' features in the fit's order, or None if they are not the fit's."""
    wanted, found, features = fitted.feature_names, rows.schema.feature_names, rows.features
    if features is not None and wanted and found and wanted != found:
        places = {name: place for place, name in enumerate(found)}
        features = features[:, [places[n] for n in wanted]] if set(wanted) <= set(found) else None
    has_other_categories = rows.schema.categories.keys() & set(wanted) != fitted.categories.keys()
    is_the_fits = features is not None and features.shape[1] == count and not has_other_categories
    return features if is_the_fits else None


def _in_words(kind: str) -> str:
    return _WORDS.get(kind, kind)
