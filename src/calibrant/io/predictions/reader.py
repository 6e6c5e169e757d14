"""Reading a predictions file into rows. docs/input-files.md describes what it may look like."""

from collections.abc import Callable, Generator
from pathlib import Path

from ...config.data import DataSettings, option
from ...core.errors import caution
from ...core.layouts import Layout, refuse_answers
from ...core.members import DISAGREEMENT, with_disagreement
from ...core.plausibility import Plausibility
from ...core.row_keys import RowKeys
from ...core.rows import Rows, Schema, concatenate
from ..stored_rows import is_rows_file
from ..tables.table import Table, open_table
from .annotations import Annotator
from .description import describe
from .doubts import doubt_reading
from .features import FeatureReader
from .layout import find_layout
from .score_reader import ScoreReader
from .stored import stream_stored
from .truth import with_labels, with_predicted

Listener = Callable[[str], None]

_DEFAULTS = DataSettings()


def stream_predictions(
    path: Path,
    settings: DataSettings = _DEFAULTS,
    *,
    keyed: bool = False,
    answers_ok: bool = False,
    as_fitted: bool = False,
    fitted: Schema | None = None,
    needs_labels: bool = True,
    tell: Listener | None = None,
) -> Generator[Rows, None, None]:
    """Yield the rows in batches. A repeated id is an error that may come after the last batch.

    With no id column, a row's id is its index, from 0, and rows that are to be split must be
    `keyed` by their contents. A bundle's own answers are refused unless `answers_ok`. With
    `as_fitted`, the settings alone say which features are categories. `fitted` is the schema of
    the bundle that the rows are for. Only a caller that `needs_labels` gets them from a column
    such as `target`. `tell` hears in a line how the file is read.
    """
    if is_rows_file(path):
        yield from stream_stored(path, settings)
        return
    table = open_table(path, settings)
    layout = find_layout(table, settings, fitted)
    if not answers_ok:
        refuse_answers(layout, table.columns, path)
    marked = with_predicted(table, layout, settings, fitted)
    found = with_labels(table, marked, layout, needs_labels, fitted)
    scores = ScoreReader(table, layout, found)
    annotator = Annotator(table, found, scores.classes)
    if scores.reordered:
        annotator.label_reader.refuse_positions()
    taken = scores.columns + annotator.columns
    if scores.members:
        others = [name for name in found.features if name != DISAGREEMENT]
        found = found.model_copy(update={"features": others})
    features = FeatureReader(table, found, {*table.with_sources(taken)}, as_fitted)
    schema = _schema(scores, features, _to_remember(table, layout, marked, found.label))
    keys, plausibility = RowKeys(), Plausibility(schema)
    for batch in table.batches(taken + features.columns):
        (logits, disagreement), own = scores.read(batch), features.read(batch)
        own = own if disagreement is None else with_disagreement(own, disagreement)
        rows = Rows(schema, logits=logits, features=own, **annotator.read(batch))
        if not batch.start:
            _look_over(table, scores, annotator, settings, rows, fitted is not None)
            if tell:
                tell(describe(table, scores, annotator, schema))
        plausibility.add(rows)
        yield keys.add_to(rows) if keyed and not annotator.id else rows
    annotator.finish()
    scores.finish()
    for doubt in plausibility.doubts():
        caution(f"{path}: {doubt}")


def _look_over(
    table: Table,
    scores: ScoreReader,
    annotator: Annotator,
    given: DataSettings,
    rows: Rows,
    is_for_a_bundle: bool,
) -> None:
    if not is_for_a_bundle:
        doubt_reading(table, scores.layout, given, rows)
    elif table.pandas_index and not annotator.id:
        caution(
            f"{table.path} has no ids, so its rows are numbered from 0. To keep its pandas index, "
            f"set {option('id')} to {table.pandas_index!r}."
        )


def _schema(scores: ScoreReader, features: FeatureReader, settings: DataSettings) -> Schema:
    is_named = bool(features.names) or not features.columns
    return Schema(
        scores.classes,
        scores.kind,
        (*features.names, *[DISAGREEMENT] * (is_named and scores.members > 0)),
        features.kind,
        reading=scores.reading(settings),
        weight_kind=settings.weight_kind,
        categories=features.categories,
    )


def _to_remember(
    table: Table, layout: Layout, settings: DataSettings, label: str | None
) -> DataSettings:
    """A label that was found by another usual name is looked for by that name from then on."""
    settings = settings.model_copy(update={"members_first": table.members_first})
    own = [name for name in table.with_sources(filter(None, [label])) if name in table.columns]
    own = [name for name in own if name != settings.predicted]
    if settings.label_file:
        return settings.model_copy(update={"label": None})
    plain = () if layout.convention.answer else ("label", "labels", "correct")
    is_plain = len(own) != 1 or own[0] in map(table.find, plain)
    return settings if settings.label or is_plain else settings.model_copy(update={"label": own[0]})


def read_predictions(path: Path, settings: DataSettings = _DEFAULTS) -> Rows:
    """Read all the rows into memory."""
    return concatenate(stream_predictions(path, settings, keyed=True))
