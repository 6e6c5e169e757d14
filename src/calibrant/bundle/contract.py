"""What a bundle takes. Python, the commands, the monitor and HTTP all go through these checks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..calibrators.segments import SegmentCorrection
from ..core.arrays import refuse
from ..core.errors import InputError, listed
from ..core.features import NONE_WAS_MISSING, as_float32, read_features
from ..core.frames import Frame, as_names
from ..core.layouts import Kind
from ..core.members import with_disagreement
from ..core.numerics import Array
from ..core.profile import Profile
from ..core.rows import Rows
from .feature_columns import feature_columns, matching_features
from .score_contract import ScoreContract, in_words


@dataclass(frozen=True)
class Contract(ScoreContract):
    """What a bundle was fitted on, and so what it must be given.

    Args:
        schema: The kind of scores, the classes in order, the features, and how the file was read.
        uses_energy: Whether the guarantees rest on the scores' level, which a softmax loses.
        needs_features: Whether each row's features are needed.
        feature_count: How many features the fit had, if it had any.
        segment: The column whose value each row needs, if any.
        correction: How segments correct its probabilities, if any do.
        profile: What the fit's features were like, if they were a table's columns.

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
    profile: Profile | None = None

    def __str__(self) -> str:
        schema, reading = self.schema, self.schema.reading
        more = f" and {len(schema.classes) - 6:,} more" * (len(schema.classes) > 6)
        parts = [f"{in_words(schema.scores)} of {', '.join(schema.classes[:6])}{more}"]
        if reading.single and schema.scores != "confidence":
            parts.append(f"a single score stands for {reading.positive}")
        if reading.score_columns:
            parts.append(f"read from {listed(reading.score_columns, 3)}")
        if self.needs_features:
            parts.append(f"with {self.feature_count or 'its'} features")
        if self.segment_names:
            parts.append(f"with each row's {' and '.join(self.segment_names)}")
        return "; ".join(parts)

    @property
    def segment_names(self) -> list[str]:
        """The `segment` that each row needs, and then any others that correct its probabilities."""
        correcting = self.correction.columns if self.correction else ()
        return list(dict.fromkeys(filter(None, [self.segment, *correcting])))

    @property
    def reported(self) -> tuple[str, ...]:
        """All the segments that the fit had, if any of them corrects."""
        return self.correction.offered_ if self.correction else ()

    @property
    def sole_segment(self) -> str | None:
        """What a segment with no name stands for. A refit may correct by another of several."""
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
        others = replace(
            self,
            schema=replace(self.schema, feature_names=self.schema.feature_names[:-1]),
            feature_count=self.feature_count - 1,
            profile=None,
        )
        if not others.feature_count:
            return with_disagreement(None, given.disagreement())
        own = others._features(features, scores, rows)
        return None if own is None else with_disagreement(own, given.disagreement())

    def _features(self, features: Any, scores: Any, rows: int) -> Array | None:
        frame = Frame.of(scores if features is None else features)
        names, is_own = self.schema.feature_names, features is not None
        if frame and (columns := feature_columns(frame, names, is_own, self.needs_features)):
            features = frame.some(columns)
        if features is None and self.needs_features:
            apart = " The last is the members' disagreement, which comes of their scores apart."
            raise InputError(
                "This bundle needs each row's features as well as its logits."
                f"{apart * bool(self.schema.reading.members)} Pass them, or "
                "build one that needs logits only: set select.logits_only (--logits-only), and "
                "do not ask for coverage per cluster."
            )
        if features is None:
            return None
        matrix = read_features(features, rows, self.feature_count, self.schema.categorical).matrix
        matrix = as_float32(matrix)
        if self.schema.feature_kind != "columns":
            refuse(np.isnan(matrix), matrix, "features", NONE_WAS_MISSING)
        self.doubt(matrix, {})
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
        self.doubt(None, found)
        return found

    def _name_of(self, column: Any) -> str:
        own = str(getattr(column, "name", ""))
        if name := own if own in self.reported else self.sole_segment:
            return name
        raise InputError(
            f"The fit had the segments {listed(self.reported)}. Say which these are, as in "
            f"segments={{{self.segment_names[0]!r}: ...}}."
        )

    def doubt(self, features: Array | None, segments: Mapping[str, Array]) -> None:
        """Warn of features and segments that are unlike the fit's, where the answers use them."""
        if self.profile and self.needs_features and features is not None:
            self.profile.doubt(features, self.schema)
        if self.correction:
            self.correction.doubt(segments)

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
        if self.segment not in (None, *rows.segments):
            raise InputError(f"{source} has no column {self.segment!r}, which the bundle needs.")
        features = matching_features(rows, self.schema, self.feature_count)
        if features is None and self.needs_features:
            raise InputError(
                f"The bundle needs each row's features, and {source} does not have the same ones. "
                "Add a `features` column or name them with `features` (--features), or fit a "
                "bundle with `logits_only` (--logits-only)."
            )
        self.doubt(features, rows.segments)
        schema = replace(self.schema, weight_kind=rows.schema.weight_kind)
        return replace(rows, schema=schema, features=features)
