"""Finding each row's true class, however a table gives it, as one column of labels."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....core.errors import InputError, counted, listed, warn
from ....core.inputs.answers import NEEDS_CORRECTNESS, check_spellings, correctness
from ....core.inputs.columns import FLAGS, TRUTHS, Layout, distinguishing_parts, named_like
from ....core.inputs.multilabel import SEPARATOR, SET_TASK
from ....core.inputs.wording import answer_key
from ....core.names import MISSING, column_key
from ....core.numerics import Array
from ....core.rows import Schema
from ....engine.config.data import DataSettings, option
from ..cells import as_objects, as_strings, holds_lists, shown, string_array
from ..rows import to_arrow
from ..tables.batch import Batch
from ..tables.table import Table, open_table
from .annotations import batch_key, distinct_labels
from .layout import answer_columns

_AN_ID = ".*(?:_id|(?-i:Id|ID))"
_ONE_HOT = "(?:labels?|y|y_?true|true|target|is|outcome)_.+"


def with_predicted(
    table: Table, layout: Layout, settings: DataSettings, fitted: Schema | None = None
) -> DataSettings:
    """For a confidence with no flag, set `predicted` to the column of the model's answers."""
    if fitted and fitted.reading.predicted and (own := table.find(fitted.reading.predicted)):
        _warn_of_blank_answers(table, own)
    if not layout.is_confidence or settings.predicted or settings.ignore_labels:
        return settings
    candidates = [settings.label] if settings.label else table.columns
    if named_like(FLAGS, candidates):
        return settings
    plain = settings.label or table.find("label") or table.find("labels")
    answers = [name for name in answer_columns(table, layout) if name != settings.label]
    classes = named_like(TRUTHS[0], candidates if settings.label or not plain else [])
    fitted_answers = fitted is not None and fitted.reading.predicted
    if settings.score_kind == "confidence" and not (classes or fitted_answers):
        return settings  # the label is declared to be a flag
    if answers:
        others = [] if layout.convention.answer else answers[1:]
        others = [name for name in others if column_key(name) not in ("answer", "token")]
        _require_no_rival(table, settings, answers[0], others, "predicted")
        return settings.model_copy(update={"predicted": answers[0]})
    needs_labels = fitted is None or not layout.columns
    label = plain or next(iter(classes), None) or (needs_labels and _true_class_column(table, []))
    if label and fitted_answers:
        raise InputError(
            f"{table.path}: {NEEDS_CORRECTNESS} Add the model's answers as "
            f"{fitted_answers!r}, or a column `correct`."
        )
    if label:
        raise InputError(
            f"{table.path} has a confidence and {label!r}, but no column `correct`. Set "
            f"{option('score_kind')} to confidence if that says whether the model was right, or to "
            "probabilities if the confidence is the probability of the positive class. If a "
            f"column has the model's own answers, name it with {option('predicted')}."
        )
    return settings


def _warn_of_blank_answers(table: Table, column: str) -> None:
    answers = (batch.convert(column, as_strings) for batch in table.batches([column]))
    if count := sum(pc.sum(pc.equal(one, ""), min_count=0).as_py() for one in answers):
        warn(
            f"{table.path}: {column!r} has no answer in {counted(count, 'row')}. Only the "
            "confidence is judged, so such rows may be accepted: send them to a person or the "
            "fallback yourself."
        )


def with_labels(
    table: Table,
    settings: DataSettings,
    layout: Layout | None,
    guess: bool = True,
    fitted: Schema | None = None,
) -> DataSettings:
    """The settings, with `label` a column of the table that holds one label in each row.

    Only with `guess` is a column taken whose name is not `label`, or for a confidence `correct`.
    """
    if settings.ignore_labels:
        return settings
    label: str | None
    if settings.label_file:
        label = _from_another_file(table, settings)
    else:
        is_known = bool(fitted and fitted.reading.score_columns)
        columns = _label_columns(table, settings, layout, guess, is_known)
        label = _as_one_column(table, columns, layout, settings)
    has_classes = label and settings.predicted and not named_like(FLAGS, [label])
    if (
        settings.predicted
        and (second := settings.fallback)
        and not named_like(f".*{FLAGS}", [second])
    ):
        second = table.require(second, "fallback")
        # With no labels, whether it was right is unknown.
        second = label and (
            _as_correctness(table, label, second, settings) if has_classes else second
        )
        settings = settings.model_copy(update={"fallback": second})
    if label and settings.predicted and has_classes:
        label = _as_correctness(
            table, label, table.require(settings.predicted, "predicted"), settings
        )
    return settings.model_copy(update={"label": label, "ignore_labels": label is None})


def _as_one_column(
    table: Table, columns: list[str], layout: Layout | None, settings: DataSettings
) -> str | None:
    """A column with one label per row, derived from one-hot columns or lists if need be."""
    if not columns:
        return None
    if len(columns) > 1:
        combine = _side_by_side if settings.is_multilabel else _from_one_hot
        return table.derive(f"{columns[0]} to {columns[-1]}", columns, partial(combine, columns))
    if settings.is_multilabel:
        return columns[0]
    first = next(table.batches(columns))
    names, column = layout.names if layout else (), first.column(columns[0])
    known = [*names, *(settings.classes or ()), *settings.label_map, settings.positive or ""]
    if not _holds_label_lists(column) or any(cell in known for cell in column[:100].to_pylist()):
        return columns[0]
    return table.derive(f"{columns[0]}[]", columns, partial(_from_lists, columns[0], names))


def _holds_label_lists(column: Any) -> bool:
    """A class may itself be called `[0, 10)` or `[PAD]`."""
    try:
        return holds_lists(column) and isinstance(as_objects(column[:1])[0], list)
    except InputError:
        return bool(
            pc.match_substring_regex(column[:1], r"^\[[01][.0 ]*( [01][.0 ]*)+\]$")[0].as_py()
        )


def _from_lists(column: str, names: tuple[str, ...], batch: Batch) -> Any:
    try:
        marks = batch.matrix([column])
    except InputError:
        marks = None
    if marks is not None and marks.shape[1] > 1 and np.isin(marks, (0, 1)).all():
        names = names if len(names) == marks.shape[1] else tuple(map(str, range(marks.shape[1])))
        return _from_indicators(batch, marks, names)
    cells = [cell or [""] for cell in batch.convert(column, as_objects)]
    for row, cell in enumerate(cells):
        if marks is not None and (marks % 1).any():
            raise InputError(
                f"{batch.where(row, column)}: {shown(cell)} is not a label, nor one-hot."
            )
        if len(cell) > 1:
            raise _multi_label(batch, row, len(cell))
    return string_array([str(cell[0]) for cell in cells])


def _side_by_side(columns: list[str], batch: Batch) -> Any:
    return pa.StructArray.from_arrays(list(map(batch.column, columns)), columns)


def _from_one_hot(columns: list[str], batch: Batch) -> Any:
    marks = batch.matrix(columns, missing_ok=True)
    batch.refuse(~np.isnan(marks) & ~np.isin(marks, (0, 1)), columns, "a one-hot label is 0 or 1.")
    return _from_indicators(batch, marks, distinguishing_parts(columns))


def _from_indicators(batch: Batch, marks: Array, names: tuple[str, ...]) -> Any:
    counts = np.where(np.isnan(marks).all(axis=1), -1, np.nansum(marks, axis=1))
    if (odd := (counts > 1) if (counts > 1).any() else (counts == 0)).any():
        raise _multi_label(batch, int(odd.argmax()), int(counts[odd.argmax()]))
    places = np.where(counts < 0, len(names), np.nan_to_num(marks).argmax(axis=1))
    return string_array([*names, ""]).take(to_arrow(places))


def _multi_label(batch: Batch, row: int, count: int) -> InputError:
    return InputError(f"{batch.where(row)} has {count} labels. {SET_TASK}")


def _true_class_column(table: Table, skip: list[str]) -> str | None:
    """The column whose name most clearly suggests the true class."""
    for pattern in TRUTHS:
        found = [name for name in named_like(pattern, table.columns) if name not in skip]
        if len(found) > 1:
            raise InputError(
                f"{table.path}: each of {listed(found)} could hold the labels. "
                f"Set {option('label')}."
            )
        if found:
            return found[0]
    return None


def _require_no_rival(
    table: Table, settings: DataSettings, chosen: str, others: list[str], setting: str
) -> None:
    """Refuse a column that could be meant instead, unless it only spells the classes its own way.

    It must have the same classes, or as many. A `target` with other values than the labels' only
    draws a warning, since that name has other uses too.
    """
    for other in (name for name in others if name != chosen):
        batch, pairs = next(table.batches([chosen, other])), set[tuple[str, ...]]()
        with suppress(InputError):  # it holds lists
            spelt = [distinct_labels(batch.column(name), settings) for name in (chosen, other)]
            keys = (
                np.array(list(map(answer_key, names)))[which].tolist() for names, which in spelt
            )
            pairs = {pair for pair in zip(*keys, strict=True) if not MISSING.intersection(pair)}
        ours, theirs = ({pair[side] for pair in pairs} for side in (0, 1))
        is_renaming = len(pairs) == len(ours) == len(theirs) and ours != theirs
        are_same = ours <= theirs or theirs <= ours
        are_alike = are_same or len(ours) == len(theirs)
        if are_alike and not is_renaming and any(one != two for one, two in pairs):
            what = "labels" if setting == "label" else "model's answers"
            problem = (
                f"{table.path}: {chosen!r} and {other!r} could each hold the {what}, and they "
                f"differ. Choose with {option(setting)}."
            )
            if are_same or column_key(other) != "target":
                raise InputError(problem)
            warn(f"{problem} The first is read.")


def _label_columns(
    table: Table, settings: DataSettings, layout: Layout | None, guess: bool, is_known: bool = False
) -> list[str]:
    """`is_known` means that a fit has recorded whether `label` held its true classes."""
    scores, convention = (layout.columns, layout.convention) if layout else ([], None)
    if settings.label:
        is_list = settings.is_multilabel and not table.glob(settings.label)
        names = SEPARATOR.split(settings.label) if is_list else [settings.label]
        return table.expand(names, "label", scores)
    flags = named_like(FLAGS if guess else "correct", table.columns)
    if layout and layout.is_confidence and flags:
        _require_no_rival(table, settings, flags[0], flags[1:], "label")
        return flags[:1]
    positions = named_like(convention.positions, table.columns) if convention else []
    if positions and not settings.classes:
        return positions[:1]
    plain = table.find("label") or table.find("labels")
    answers = named_like(convention.answer, table.columns) if convention else []
    if len(scores) == 1 and settings.score_kind and not (is_known or settings.predicted):
        answers = []  # the setting overrules the convention
    taken = [*scores, *settings.segments, *settings.features]
    is_plain = plain and plain not in (*answers, *scores, settings.predicted)
    one_hot = _one_for_each(table, settings, layout)
    if settings.is_multilabel and one_hot and not is_plain:
        return one_hot
    if not (guess or plain):
        return []
    if truth := plain if is_plain else _true_class_column(table, taken):
        others = [
            name
            for name in named_like("|".join([*TRUTHS[:2], "y"]), table.columns)
            if name not in taken
        ]
        try:
            _require_no_rival(table, settings, truth, others, "label")
        except InputError as error:
            if guess:
                raise
            warn(f"{error} The first is read.")
        return [truth]
    if plain in answers and plain != settings.predicted and not is_known:
        return [str(plain)]  # the reader refuses it if it repeats the prediction
    return one_hot


def _one_for_each(table: Table, settings: DataSettings, layout: Layout | None) -> list[str]:
    """The columns that are named after the classes, with a prefix such as `label_` or with none.

    Multi-label rows may have them for only some. Any other column with their prefix is taken too,
    so that the reader refuses a misspelt name.
    """
    classes = {*((layout and layout.names) or (settings.is_multilabel and settings.classes) or ())}
    columns = [name for name in table.columns if name not in (layout.columns if layout else ())]
    found = named_like(_ONE_HOT, columns)
    if not settings.is_multilabel and found[1:] and {*distinguishing_parts(found)} == classes:
        return found
    for prefix in dict.fromkeys(name[: name.index("_") + 1] for name in found if "_" in name):
        own = [name for name in found if name.startswith(prefix)]
        names = {name.removeprefix(prefix) for name in own}
        if settings.is_multilabel and own[1:] and (len(names & classes) > 1 or not classes):
            return own
    bare = [name for name in columns if name in classes]
    return bare if bare[1:] and (settings.is_multilabel or len(bare) == len(classes)) else []


def _as_correctness(table: Table, label: str, answer: str, settings: DataSettings) -> str:
    def compare(batch: Batch) -> tuple[Array, Array, Array]:
        spelt = (batch.convert(c, partial(distinct_labels, settings=settings)) for c in both)
        truths, answers = (np.array(names)[which] for names, which in spelt)
        return truths, answers, correctness(truths, answers, bool(named_like("token", [answer])))

    both, fix = [label, answer], f"rename the labels with {option('label_map')}"
    check_spellings(*compare(next(table.batches(both))), f"{table.path}, column {answer!r}", fix)
    return table.derive(f"{label} = {answer}", both, lambda b: string_array(compare(b)[2].tolist()))


def _from_another_file(table: Table, settings: DataSettings) -> str:
    """Derive a column from `label_file`, whose labels are held in memory."""
    other = open_table(Path(str(settings.label_file)), DataSettings(encoding=settings.encoding))
    key = settings.id or batch_key(table) or "id"
    ids = [
        table.find(key),
        other.find(key) or (other.find("id") if key == batch_key(table) else None),
    ]
    shared = [name for name in named_like(_AN_ID, other.columns) if table.find(name)]
    if not all(ids) and shared:
        ids = [table.find(shared[0]), shared[0]]
    rest = [name for name in other.columns if name != ids[1]]
    columns = _label_columns(other, settings, None, guess=True) or rest
    if len(columns) != 1 and not (settings.label or settings.is_multilabel):
        raise InputError(f"{other.path} has no usual column of labels. Set {option('label')}.")
    label = str(_as_one_column(other, columns, None, settings))

    labels = _whole(other, label, as_text=not settings.is_multilabel)
    title = f"{other.path.name}: {label}, by {ids[1] if all(ids) else 'order'}"
    if ids[0] and ids[1]:
        own, known = ids[0], _whole(other, ids[1])
        if len(pc.unique(known)) < len(known):
            raise InputError(f"{other.path} has an id twice. Give each row one label.")
        _warn_of_unmatched_ids(_whole(table, own), known, table.path, other.path)
        return table.derive(
            title, [own], lambda b: labels.take(pc.index_in(b.convert(own, as_strings), known))
        )
    if key == batch_key(table):
        raise InputError(
            f"{table.path} is a batch's output, whose rows come in any order. Give {other.path} a "
            f"column {key!r} to join them by."
        )
    if (count := table.rows or sum(map(len, table.all_batches([])))) != len(labels):
        raise InputError(
            f"{table.path} has {count:,} rows, and {other.path} has {len(labels):,} labels. Give "
            f"both an id, or a label for each row. For an ensemble, see {option('members_first')}."
        )
    if ids[0]:
        _check_order(table, ids[0], other, [name for name in rest if name not in columns])
    return table.derive(title, [], lambda batch: labels.slice(batch.start, len(batch)))


def _whole(table: Table, column: str, as_text: bool = True) -> Any:
    batches = table.batches([column])
    return pa.concat_arrays(
        [b.convert(column, as_strings) if as_text else b.column(column) for b in batches]
    )


def _warn_of_unmatched_ids(scored: Any, labelled: Any, scores: Path, labels: Path) -> None:
    """Either file may have more ids than the other. If both do, some may be spelt differently."""
    spare = labelled.filter(pc.invert(pc.is_in(labelled, scored)))
    bare = scored.filter(pc.invert(pc.is_in(scored, labelled)))
    if len(spare) and len(bare):
        warn(
            f"{scores} has no row for {counted(len(spare), 'id')} in {labels}, such as "
            f"{spare[0].as_py()!r}, and there is no label for {counted(len(bare), 'row')}, such as "
            f"{bare[0].as_py()!r}. Check that both files spell their ids alike."
        )


def _check_order(table: Table, own: str, other: Table, columns: list[str]) -> None:
    """Refuse to join by order where a column of the labels has the scores' ids in another."""
    scored = _whole(table, own).to_pylist() if columns else []
    for column in columns:
        try:
            values = _whole(other, column).to_pylist()
        except InputError:  # lists or objects, which are no ids
            continue
        if values != scored and set(values) == set(scored):
            problem = (
                f"{other.path}: {column!r} holds the ids of {table.path} in another order. To join "
                f"by id, rename it {own!r}. To join by order, remove it."
            )
            if values != list(map(str, range(len(values)))):
                raise InputError(problem)
            warn(problem)  # it may be only a DataFrame's index
