"""Reading a predictions file into rows. docs/input-files.md describes what it may look like."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import numpy as np

from ....core.errors import InputError, listed, unknown_name, warn
from ....core.inputs.columns import FLAGS, Layout, named_like, refuse_answers, usual_layouts
from ....core.inputs.plausibility import Plausibility
from ....core.inputs.score_kinds import DISAGREEMENT, to_logits, with_disagreement
from ....core.numerics import Array, softmax
from ....core.rows import NO_LABEL, RowKeys, Rows, Schema, concatenate
from ....engine.config.data import DataSettings, option
from ..rows import is_rows_file, stream_rows
from ..tables.table import Table, open_table
from .annotations import Annotator, distinct_labels
from .features import FeatureReader
from .layout import answer_columns, find_layout
from .scores import ScoreReader, match_classes
from .truth import with_labels, with_predicted

_UNITS = {"log_probabilities": "log-probabilities", "answers": "sampled answers"}

_FEWEST_ROWS = 10
_ALIKE = 0.02

Listener = Callable[[str], None]

_DEFAULTS = DataSettings()


def describe(table: Table, scores: ScoreReader, annotator: Annotator, schema: Schema) -> str:
    """The scores' columns, kind and classes, and the columns of labels, ids and features."""
    layout, reading = scores.layout, schema.reading
    what = _UNITS.get(str(layout.kind), str(layout.kind))
    if layout.is_confidence:
        unit = f", as {what}" * (layout.kind not in ("confidence", "probabilities"))
        what = f"the confidence in the model's answer{unit}"
    elif reading.single:
        what += f" of {reading.positive!r}"
    else:
        what += f" of {listed(schema.classes, 4)}"
    remarks = [
        layout.convention.tool and f"as {layout.convention.tool} writes them",
        scores.members and f"averaged over {scores.members} members",
        scores.is_censored and "where a blank or -inf is a class outside the top k",
    ]
    index = f" (its pandas index is {table.pandas_index!r})" * bool(table.pandas_index)
    if like_ids := [name for name in table.columns if name.casefold().endswith("_id")]:
        index = f" (if {like_ids[0]!r} holds them, set {option('id')})"
    parts = [
        ", ".join([f"{listed(scores.columns, 4)} as {what}", *map(str, filter(None, remarks))]),
        f"labels from {annotator.label!r}" if annotator.label else "no labels",
        f"ids from {annotator.id!r}" if annotator.id else f"no ids{index}",
        schema.feature_names and f"features {listed(schema.feature_names, 3)}",
    ]
    return f"Read {table.path.name}: {'; '.join(map(str, filter(None, parts)))}."


def doubt_reading(table: Table, layout: Layout, given: DataSettings, rows: Rows) -> None:
    """Raise where the names plainly misled and no setting was `given` to say so. Else warn."""
    if not (given.score_columns or layout.names_its_cells):
        _doubt_rivals(table, layout, rows)
    answers = answer_columns(table, layout)
    if layout.convention.answer and not given.label and not layout.is_confidence:
        (plausibility := Plausibility(rows.schema)).add(rows)
        if plausibility.repeats_the_prediction:
            raise InputError(
                f"{table.path}: {answers[0]!r} is the model's prediction, as "
                f"{layout.convention.tool} writes it. Name the true class with {option('label')}."
            )
    if not (rows.schema.reading.single and answers) or given.predicted or given.positive:
        return
    is_flag = named_like(FLAGS, [given.label] if given.label else table.columns)
    is_marked = is_flag or "predicted" in rows.schema.reading.settings
    if given.score_kind == "confidence" and not is_marked:
        warn(
            f"{table.path}: the labels are taken to say whether the model was right. If they are "
            f"classes, set {option('predicted')} to {answers[0]!r}."
        )
    elif problem := _whose_score(table, layout, given, answers[0]):
        if not (given.score_kind or is_flag):
            raise InputError(f"{table.path}: {problem}")
        warn(f"{table.path}: {problem}")


def follows_a_threshold(scores: Array, answers: Array) -> bool:
    """Whether there are two answers, and one is given for high scores and the other for low."""
    sides = sorted((scores[answers == one] for one in np.unique(answers)), key=np.mean)
    return len(sides) == 2 and sides[0].max() <= sides[1].min() and np.ptp(scores) > 0


def _whose_score(table: Table, layout: Layout, given: DataSettings, answer: str) -> str | None:
    try:
        batch = next(table.batches([*layout.columns, answer]))
        names, which = batch.convert(answer, partial(distinct_labels, settings=given))
        scores = softmax(to_logits(batch.matrix(layout.columns), layout.kind or "logits"))[:, 1]
    except InputError:
        return None
    if len(batch) < _FEWEST_ROWS or not 1 < len(names) < len(batch) / 2:
        return None
    score, is_of_a_class = layout.columns[0], follows_a_threshold(scores, which)
    is_ever_low = scores.min() < 0.5 - _ALIKE
    if layout.is_confidence and is_of_a_class and is_ever_low:
        return (
            f"{answer!r} follows a threshold on {score!r}, so that looks like one class's "
            f"probability, and no confidence. Name the class with {option('positive')}, and set "
            f"{option('score_kind')}. If it is a confidence, set {option('predicted')}."
        )
    if not (layout.is_confidence or is_of_a_class or is_ever_low):
        return (
            f"{score!r} is over a half whatever {answer!r} is, so it looks like the confidence in "
            f"that answer, and not one class's probability. If so, set {option('predicted')} to "
            f"{answer!r}. If not, name the class with {option('positive')}."
        )
    return None


def _doubt_rivals(table: Table, layout: Layout, rows: Rows) -> None:
    """Logits beside their own probabilities are no rivals."""
    for other in usual_layouts(table.columns):
        is_alike = other.has_every_class == layout.has_every_class and not layout.is_confidence
        if layout.has_every_class:  # where the kinds differ, the order of preference is known
            is_alike &= other.kind == layout.kind
        if other.columns == layout.columns or not is_alike or other.kind == "confidence":
            continue
        with suppress(InputError):
            ours, theirs = softmax(rows.logits), next(table.batches(other.columns))
            scores = theirs.matrix(other.columns)[: len(ours)]
            kind = other.kind or (
                "probabilities" if 0 <= scores.min() <= scores.max() <= 1 else "logits"
            )
            found = np.sort(softmax(to_logits(scores, kind)))
            ours = np.sort(ours[: len(found)])
            if found.shape == ours.shape and not np.allclose(found, ours, atol=_ALIKE):
                warn(
                    f"{table.path}: {listed(other.columns, 3)} could be the scores too, and "
                    f"differs from {listed(layout.columns, 3)}, which is read. Choose with "
                    f"{option('score_columns')}."
                )


def stream_stored(path: Path, settings: DataSettings) -> Iterator[Rows]:
    """The rows, with the classes and features that the settings give."""
    for rows in stream_rows(path):
        if not len(rows):
            raise InputError(f"{path} is empty: it has no rows.")
        if settings.weight_kind == "sampling":
            rows = replace(rows, schema=replace(rows.schema, weight_kind="sampling"))
        yield _with_features(path, _with_classes(path, rows, settings), settings)


def _with_classes(path: Path, rows: Rows, settings: DataSettings) -> Rows:
    """Put stored rows in the order of the classes that the settings give."""
    classes = tuple(settings.classes or rows.schema.classes)
    if classes == rows.schema.classes:
        return rows
    order, reading = match_classes(path, rows.schema.classes, classes), rows.schema.reading
    if len(reading.score_columns) > 1:
        reading = replace(reading, score_columns=tuple(reading.score_columns[at] for at in order))
    return replace(
        rows,
        schema=replace(rows.schema, classes=classes, reading=reading),
        logits=rows.logits.take(order, axis=1),
        labels=np.where(rows.labels == NO_LABEL, NO_LABEL, np.argsort(order)[rows.labels]),
    )


def _with_features(path: Path, rows: Rows, settings: DataSettings) -> Rows:
    """Keep, of stored features that have names, those that the settings give."""
    stored = rows.schema.feature_names
    if rows.features is None or not stored or tuple(settings.features) in ((), stored):
        return rows
    positions = {name: position for position, name in enumerate(stored)}
    kept: dict[str, int] = {}
    for pattern in settings.features:
        wanted = pattern if pattern in positions else pattern.removeprefix("feature_")
        names = [wanted] if wanted in positions else [n for n in stored if fnmatchcase(n, wanted)]
        if not names:
            problem = unknown_name("feature", pattern, stored)
            raise InputError(f"{path}: {problem} Check {option('features')}.")
        kept |= {name: positions[name] for name in names}
    categories = {name: v for name, v in rows.schema.categories.items() if name in kept}
    return replace(
        rows,
        schema=replace(rows.schema, feature_names=tuple(kept), categories=categories),
        features=rows.features.take(list(kept.values()), axis=1),
    )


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
        warn(f"{path}: {doubt}")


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
        warn(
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
