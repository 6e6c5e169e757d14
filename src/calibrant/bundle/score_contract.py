"""The half of a bundle's contract that finds its scores and checks their kind."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.censoring import NOT_SHOWN
from ..core.errors import InputError, caution, listed
from ..core.frames import Frame
from ..core.layouts import Kind, Layout, best_usual_layout, layout_of, usual_layouts
from ..core.names import NameIndex, class_key, column_key
from ..core.numerics import Array
from ..core.rows import Schema
from ..core.score_kinds import Sureness, look_normalised, stored_kind
from .scores_in_memory import Scores, named_cells, table_of

_PASS_BY_NAME = "Pass probabilities by name, as in bundle.predict(probabilities=p), or logprobs=."
_WORDS = {"logits": "raw logits", "log_probabilities": "log-probabilities"}


@dataclass(frozen=True)
class ScoreContract:
    """The scores that a bundle was fitted on. `Contract` adds the features and segments."""

    schema: Schema
    uses_energy: bool = False

    @property
    def kind(self) -> Kind:
        """The kind of scores that the fit was given, in its unit."""
        return self.schema.reading.settings.get("score_kind") or self.schema.scores

    @property
    def masks(self) -> bool:
        """Whether a log-probability of -inf rules its class out, and does not merely hide it."""
        return bool(self.schema.reading.settings.get("masks"))

    @property
    def may_be_blank(self) -> bool:
        """Whether the scores are a language model's, whose calls may fail or be refused."""
        return self.schema.scores in ("log_probabilities", "votes")

    def blank_rows(self, logits: Array) -> Array | None:
        """Those that favour no class, as reading leaves a row with no answer. Masks leave it 0."""
        if not self.may_be_blank:
            return None
        return (logits == (0 if self.masks else logits[:, :1])).all(axis=1)

    def doubt_members(self, given: int, source: object) -> None:
        """Warn if the scores are not an average of as many members as the fit's were."""
        fitted = self.schema.reading.members
        if given and given != fitted:
            caution(
                f"{source} has {given:,} members a row, and the fit had {fitted or 1:,}, so the "
                "promises may not hold. Give the same ones, as (rows, members, classes)."
            )
        elif fitted and not given:
            caution(
                f"The bundle was fitted on the average of {fitted:,} members. {source} has one set "
                "of scores a row, which must be that average. Or give (rows, members, classes)."
            )

    def check_kind(self, given: Kind | None, source: object) -> None:
        """Raise unless this kind of score gives the answers that the fitted kind would."""
        kind, fitted = stored_kind(given), self.schema.scores
        if kind == fitted or (fitted == "confidence" and given == self.kind):
            return
        differ = f"{source} holds {in_words(kind)}, but the bundle was fitted on {in_words(fitted)}"
        if {kind, fitted} & {"confidence", "votes"}:
            raise InputError(f"{differ}. Give it the same kind of scores.")
        if self.uses_energy and kind == "logits":
            caution(f"{differ}. Its guarantees hold only if these are the same numbers.")
        elif self.uses_energy:
            raise InputError(
                f"{differ}, and its guarantees rest on their energy. Give it {in_words(fitted)}, "
                f"or fit one on {in_words(kind)}."
            )

    def fitted_layout(self, columns: Sequence[str]) -> Layout | None:
        """The columns that the fit read, if a table has them all."""
        reading, index = self.schema.reading, NameIndex(columns, column_key)
        found = [columns[at] for c in reading.score_columns if (at := index.find(c)) is not None]
        if not found or len(found) < len(reading.score_columns):
            return None
        if not reading.chosen:  # with any sibling columns, so that a new class is not passed over
            whole = (usual for usual in usual_layouts(columns) if set(found) <= set(usual.columns))
            if (usual := next(whole, None)) and usual.names:
                return replace(usual, kind=self.kind)
        names = self.schema.classes if len(found) > 1 else ()
        return replace(layout_of(found, columns), kind=self.kind, names=names)

    def doubt_other_columns(self, layout: Layout, source: object) -> None:
        """Warn if columns other than the fit's may not be the same scores, the same way round."""
        reading = self.schema.reading
        is_bare = not layout.names and not layout.has_every_class
        is_reversed = is_bare and reading.positive == self.schema.classes[0]
        if reading.score_columns and (reading.chosen or is_reversed):
            caution(
                f"{source} lacks {listed(reading.score_columns, 3)}, which the bundle was fitted "
                f"on, so {listed(layout.columns, 3)} is scored instead"
                + f", as the score of {reading.positive!r}" * is_reversed
                + ". If that is not the same score, give the fit's columns."
            )

    def one_kind(
        self, logits: Any, probabilities: Any, logprobs: Any, votes: Any
    ) -> tuple[Any, Kind | None]:
        """Whichever scores were given, and the kind that this declares them to be."""
        offered: dict[Kind | None, Any] = {
            None: logits,
            "confidence" if self.schema.scores == "confidence" else "probabilities": probabilities,
            "log_probabilities": logprobs,
            "votes": votes,
        }
        given = [(scores, kind) for kind, scores in offered.items() if scores is not None]
        if len(given) != 1:
            raise InputError(
                "Give the scores once: as logits, or as probabilities=, logprobs= or votes=."
            )
        return given[0]

    def find_scores(self, scores: Any, declared: Kind | None, usual: Kind) -> Scores:
        """An array as it is, or the columns of a table that hold the classes' scores."""
        frame, schema = table_of(scores), self.schema
        layout = None if frame is None else self._layout_in(frame, declared)
        if found := named_cells(scores, frame, layout, declared):
            renames = schema.reading.settings.get("label_map")
            kind = found[1] or self.kind
            return Scores.of_cells(found[0], kind, schema.classes, renames, self.masks)
        if frame is None or layout is None:
            given = Scores.of_array(scores, declared or usual)
        else:
            usual = "confidence" if schema.scores == "confidence" and layout.kind else usual
            given = Scores.of_table(frame, layout, declared, usual)
        return self._as_censored_or_masked(given, is_named=bool(layout and layout.kind))

    def _as_censored_or_masked(self, given: Scores, is_named: bool) -> Scores:
        """Log-probabilities may come as bare logits, whose gaps then mean what the fit's did."""
        if self.schema.scores != "log_probabilities" or given.is_single:
            return given
        if self.masks:
            return replace(given, masks=True)
        is_top_k = given.kind == "logits" and not is_named and not (given.values > NOT_SHOWN).all()
        return replace(given, kind="log_probabilities") if is_top_k else given

    def logits(self, scores: Any, declared: Kind | None, usual: Kind | None = None) -> Array:
        """float32 logits in the order of the classes, from an array or a table of scores.

        Their kind is the one `declared`, or that a table's names say, or the `usual` one. With no
        `usual` kind either, they are logits as the fit made them, whatever it was given.
        """
        given = self.find_scores(scores, declared, usual or "logits")
        if declared or usual or given.kind != "logits":
            self.check_kind(given.kind, "The input")
        elif self.schema.scores == "votes":
            raise InputError(
                "This bundle was fitted on votes. Pass them as bundle.predict(votes=v)."
            )
        elif given.is_single and self.schema.scores != "logits":
            raise InputError(
                f"This bundle was fitted on {in_words(self.schema.scores)}. {_PASS_BY_NAME}"
            )
        elif given.is_single and not self.schema.reading.single:
            raise InputError(
                f"logits must have shape (n, {len(self.schema.classes)}), but have shape "
                f"{given.values.shape}. Wrap a single row in a list, or use table.iloc[[0]]."
                + " Give a binary margin m as [0, m]."
                * (len(self.schema.classes) == 2)
            )
        self.doubt_members(given.members, "The input")
        logits = given.logits(self.schema.classes, self.schema.reading.positive)
        if given.kind == "percentages" and given.look_like_probabilities() == "surely":
            caution('These percentages are all at most 1. For shares, pass kind="probabilities".')
        if given.kind == "logits":
            self._doubt_values(given.look_like_probabilities(), logits)
        return logits

    def _layout_in(self, frame: Frame, wanted: Kind | None) -> Layout:
        fitted, usual = self.fitted_layout(frame.columns), best_usual_layout(frame.columns, wanted)
        if fitted and not (usual and wanted and wanted == usual.kind != stored_kind(fitted.kind)):
            return fitted
        if usual:
            self.doubt_other_columns(usual, "The table")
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
        self.doubt_other_columns(layout := Layout(frame.columns, None), "The table")
        return layout

    def _doubt_values(self, sureness: Sureness, logits: Array) -> None:
        fitted = self.schema.scores
        if sureness == "no":
            if self.uses_energy and fitted == "logits" and look_normalised(logits):
                caution(
                    "These logits look like log-probabilities, but the bundle was fitted on raw "
                    "logits, and its guarantees rest on their energy. Give it raw logits."
                )
            return
        doubt = "These logits all lie between 0 and 1, and look like probabilities."
        if fitted == "logits":
            if sureness == "surely":
                caution(f"{doubt} The bundle was fitted on raw logits: give it those.")
        elif sureness == "surely":
            raise InputError(f"{doubt} {_PASS_BY_NAME}")
        else:
            caution(f"{doubt} {_PASS_BY_NAME}")


def in_words(kind: str) -> str:
    """A kind of score, for a message."""
    return _WORDS.get(kind, kind)
