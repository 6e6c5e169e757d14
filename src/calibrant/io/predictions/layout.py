"""Finding which columns hold the scores, and of what kind. Values never decide it."""

from dataclasses import replace

from ...config.data import DataSettings, option
from ...core.conventions import ANSWERS, FLAGS, TRUTHS, named_like
from ...core.errors import InputError
from ...core.labels import CONFIDENCE_CLASSES
from ...core.layouts import Layout, best_usual_layout, layout_of, usual_layouts
from ...core.names import column_key
from ...core.rows import Schema
from ..tables.lists import as_matrix, as_members, holds_lists
from ..tables.table import Table
from .named_cells import first_mentions, nested_layout, with_its_names

MOST_CLASSES = 100_000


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
    layout = _with_cells(table, layout, settings)
    kind = settings.score_kind or layout.kind
    if kind is None:
        raise InputError(
            f"{table.path}: the name {layout.columns[-1]!r} does not say what the scores are. Set "
            f"{option('score_kind')} to logits, probabilities, log_probabilities, percentages, "
            "votes, answers, or confidence (the chance that the model's own answer is right)."
        )
    if layout.names_its_cells or kind == "answers":
        kind = "answers" if layout.kind == "answers" and kind == "votes" else kind
        return replace(layout, kind=kind, names=(), names_its_cells=True)
    width = len(layout.columns)
    if width == 1:
        width = list_width(table, layout.columns[0]) or 1
    if width > MOST_CLASSES:
        raise InputError(f"{table.path} has {width:,} classes, and the limit is {MOST_CLASSES:,}.")
    is_confidence = _is_confidence(table, layout, settings, fitted, width)
    if is_confidence and width > 1:
        raise InputError(
            f"{table.path}: a confidence is one number, but there are {width} in each row. "
            f"Check {option('score_kind')}, {option('score_columns')} and {option('predicted')}."
        )
    names = layout.names if len(layout.names) == width else ()
    return replace(layout, kind=kind, width=width, names=names, is_confidence=is_confidence)


def answer_columns(table: Table, layout: Layout) -> list[str]:
    """The columns whose names mark them as the model's own answer, the likeliest first."""
    found = named_like(layout.convention.answer, table.columns) + named_like(ANSWERS, table.columns)
    others = [name for name in found if name not in layout.columns]
    return sorted(others, key=lambda name: column_key(name) == "answer")  # that may be the truth


def with_predicted(table: Table, layout: Layout, settings: DataSettings) -> DataSettings:
    """For a confidence with no flag, the column of the answers that are to be marked."""
    if not layout.is_confidence or settings.predicted or settings.ignore_labels:
        return settings
    label = settings.label or table.find("label") or table.find("labels")
    if named_like(FLAGS, [settings.label] if settings.label else table.columns):
        return settings
    answers = [name for name in answer_columns(table, layout) if name != settings.label]
    is_surely_a_class = named_like(TRUTHS[0], [settings.label] if settings.label else table.columns)
    if settings.score_kind == "confidence" and not is_surely_a_class:
        return settings  # the label is declared to be a flag
    if answers:
        return settings.model_copy(update={"predicted": answers[0]})
    if label or is_surely_a_class:
        raise InputError(
            f"{table.path} has a confidence and {label or is_surely_a_class[0]!r}, but no column "
            f"`correct`. Set {option('score_kind')} to confidence if that says whether the model "
            "was right, or to probabilities if the confidence is the probability of the positive "
            f"class. If a column has the model's own answers, name it with {option('predicted')}."
        )
    return settings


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
    is_as_named = settings.score_kind in (None, layout.kind) and not settings.positive
    return layout.convention.of_answer and width == 1 and is_as_named


def _with_cells(table: Table, layout: Layout, settings: DataSettings) -> Layout:
    """Cells that name their scores may also say what kind those are."""
    if len(layout.columns) > 1:
        return layout
    columns = with_its_names(table, layout.columns[0])
    if found := first_mentions(table, columns):
        is_own_word = found.kind == "answers" or layout.kind in (None, "confidence")
        kind = found.kind if is_own_word else layout.kind
        if layout.kind == "answers" and found.kind is None:
            kind = "votes"  # counts, by name
        return replace(layout, columns=columns, kind=kind, names_its_cells=True)
    is_unsettled = not (layout.kind or settings.score_columns or settings.score_kind)
    nested = nested_layout(table) if is_unsettled else None
    return replace(nested, names_its_cells=True) if nested else layout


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
