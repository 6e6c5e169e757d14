"""Finding which columns hold the scores, and of what kind. Values never decide it."""

from dataclasses import replace
from functools import partial

from ...config.data import DataSettings, option
from ...core.cell_layouts import in_cells
from ...core.conventions import ANSWERS, FLAGS, named_like
from ...core.errors import InputError
from ...core.labels import CONFIDENCE_CLASSES
from ...core.layouts import Layout, best_usual_layout, layout_of, usual_layouts
from ...core.names import column_key
from ...core.rows import Schema
from ..tables.lists import as_matrix, as_members, holds_lists
from ..tables.table import Table
from .named_cells import nested_layout, peek

MOST_CLASSES = 100_000

_ROWS_TO_SEE_TWO_ANSWERS = 10


def list_width(table: Table, column: str) -> int | None:
    """The length of a column's first list, or None when it holds single values."""
    batch = next(table.batches([column]))
    if not batch.convert(column, holds_lists):
        return None
    if (members := batch.convert(column, lambda lists: as_members(lists[:1]))) is not None:
        return members.shape[2]
    return batch.convert(column, lambda lists: as_matrix(lists[:1], None)).shape[1]


def has_scores(table: Table, settings: DataSettings) -> bool:
    """Whether the table has any of the columns that the settings, or the defaults, call scores."""
    if settings.score_columns:
        return any(table.glob(pattern) for pattern in settings.score_columns)
    sure = (one for one in usual_layouts(table.columns) if one.convention.is_plain or one.kind)
    return any(sure) or nested_layout(table) is not None


def find_layout(table: Table, settings: DataSettings, fitted: Schema | None = None) -> Layout:
    """The layout that the settings name, or else the best of those that the names show.

    The columns of a `fitted` bundle mean what they meant then.
    """
    layout = _named(table, settings) if settings.score_columns else _best_usual(table, settings)
    named, layout = layout, _with_cells(table, layout, settings)
    if layout.kind is None:
        raise InputError(
            f"{table.path}: the name {layout.columns[-1]!r} does not say what the scores are. Set "
            f"{option('score_kind')} to logits, probabilities, log_probabilities, percentages, "
            "votes, answers, or confidence (the chance that the model's own answer is right)."
        )
    if layout.names_its_cells:
        return layout
    width = len(layout.columns)
    if width == 1:
        width = list_width(table, layout.columns[0]) or 1
    if width > MOST_CLASSES:
        raise InputError(f"{table.path} has {width:,} classes, and the limit is {MOST_CLASSES:,}.")
    is_confidence = _is_confidence(table, named, settings, fitted, width)
    if is_confidence and width > 1:
        raise InputError(
            f"{table.path}: a confidence is one number, but there are {width} in each row. "
            f"Check {option('score_kind')}, {option('score_columns')} and {option('predicted')}."
        )
    names = layout.names if len(layout.names) == width else ()
    return replace(layout, width=width, names=names, is_confidence=is_confidence)


def answer_columns(table: Table, layout: Layout) -> list[str]:
    """The columns whose names mark them as the model's own answer, the likeliest first."""
    found = named_like(layout.convention.answer, table.columns) + named_like(ANSWERS, table.columns)
    others = [name for name in found if name not in layout.columns]
    return sorted(others, key=lambda name: column_key(name) == "answer")  # that may be the truth


def _is_confidence(
    table: Table, layout: Layout, settings: DataSettings, fitted: Schema | None, width: int
) -> bool:
    if fitted and [*map(column_key, layout.columns)] == [
        *map(column_key, fitted.reading.score_columns)
    ]:
        return fitted.scores == "confidence"
    if settings.predicted or (settings.score_kind or layout.kind) == "confidence":
        return True
    if layout.kind == "confidence":  # in another unit
        has_answers = named_like(f"{FLAGS}|{ANSWERS}", table.columns)
        return settings.score_kind == "percentages" and bool(has_answers) and not settings.label
    may_restate = None if layout.convention.answer else layout.kind  # a bare `score` has no kind
    is_as_named = settings.score_kind in (None, may_restate) and not settings.positive
    is_of_answer = layout.convention.of_answer and width == 1 and is_as_named
    return is_of_answer and not _names_one_class(table, layout)


def _with_cells(table: Table, layout: Layout, settings: DataSettings) -> Layout:
    found = in_cells(layout, settings.score_kind, table.columns, partial(peek, table))
    if found is None and not (layout.kind or settings.score_columns or settings.score_kind):
        nested = nested_layout(table)
        found = nested and replace(nested, names_its_cells=True)
    return found or replace(layout, kind=settings.score_kind or layout.kind)


def _names_one_class(table: Table, layout: Layout) -> bool:
    """A `token` that never changes is the class that was scored, and no answer of the model's."""
    tokens = named_like("token", table.columns) if "token" in layout.convention.beside else []
    first = next(table.batches(tokens[:1])).text(tokens[0]).tolist() if tokens else []
    return len(first) >= _ROWS_TO_SEE_TWO_ANSWERS and len(set(first)) == 1


def _best_usual(table: Table, settings: DataSettings) -> Layout:
    wanted = settings.score_kind
    if settings.classes == list(CONFIDENCE_CLASSES):
        wanted = wanted or "confidence"
    best = best_usual_layout(table.columns, wanted) or nested_layout(table)
    if best is None:
        raise InputError(
            f"{table.path} has no scores: no `logits` or `probabilities` list, no `logit_<class>` "
            f"or `prob_<class>` columns, and no `confidence`. Set {option('score_columns')} to "
            f"some of its columns ({', '.join(map(repr, table.columns[:25]))}). If a CSV's "
            f"names are others, set {option('header_line')} or {option('delimiter')}."
        )
    return best


def _named(table: Table, settings: DataSettings) -> Layout:
    others = [settings.label or "label", settings.id or "id", *settings.segments]
    others += filter(None, (settings.predicted, settings.weight, settings.group, settings.time))
    taken = set(filter(None, map(table.find, others)))
    columns = table.expand(settings.score_columns, "score_columns", taken)
    return layout_of(columns, table.columns)
