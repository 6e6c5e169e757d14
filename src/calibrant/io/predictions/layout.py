"""Finding which columns hold the scores, and of what kind. Values never decide it."""

from dataclasses import replace

from ...config.data import DataSettings, option
from ...core.errors import InputError
from ...core.labels import CONFIDENCE_CLASSES
from ...core.layouts import Layout, best_usual_layout, layout_of, usual_layouts
from ..tables.cells import as_matrix, holds_lists
from ..tables.table import Table
from .annotations import label_column

MOST_CLASSES = 100_000


def list_width(table: Table, column: str) -> int | None:
    """The length of a column's first list, or None when it holds single values."""
    batch = next(table.batches([column]))
    if not batch.convert(column, holds_lists):
        return None
    return batch.convert(column, lambda lists: as_matrix(lists.slice(0, 1), None)).shape[1]


def has_scores(table: Table, settings: DataSettings) -> bool:
    """Whether the table has any of the columns that the settings, or the defaults, call scores."""
    if settings.score_columns:
        return any(table.glob(pattern) for pattern in settings.score_columns)
    return any(usual_layouts(table.columns))


def find_layout(table: Table, settings: DataSettings) -> Layout:
    """The layout that the settings name, or else the best of those that the column names show."""
    layout = _named(table, settings) if settings.score_columns else _best_usual(table, settings)
    kind = settings.score_kind or layout.kind
    if kind is None:
        raise InputError(
            f"{table.path}: the name {layout.columns[0]!r} does not say what the scores are. Set "
            f"{option('score_kind')} to logits, probabilities, log_probabilities, percentages, "
            "or confidence (the chance that the model's own answer is right)."
        )
    width = len(layout.columns)
    if width == 1:
        width = list_width(table, layout.columns[0]) or 1
    if width > MOST_CLASSES:
        raise InputError(f"{table.path} has {width:,} classes, and the limit is {MOST_CLASSES:,}.")
    if kind == "confidence":
        _check_confidence(table, settings, width)
    names = layout.names if len(layout.names) == width else ()
    return replace(layout, kind=kind, width=width, names=names)


def _best_usual(table: Table, settings: DataSettings) -> Layout:
    wanted = settings.score_kind
    if settings.classes == list(CONFIDENCE_CLASSES):
        wanted = wanted or "confidence"
    best = best_usual_layout(table.columns, wanted)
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
    others += filter(None, (settings.weight, settings.group, settings.time))
    taken = set(filter(None, map(table.find, others)))
    columns = table.expand(settings.score_columns, "score_columns", taken)
    return layout_of(columns, table.columns)


def _check_confidence(table: Table, settings: DataSettings, width: int) -> None:
    if width > 1:
        raise InputError(
            f"{table.path}: a confidence is one number, but there are {width} in each row. "
            f"Check {option('score_kind')} and {option('score_columns')}."
        )
    label = label_column(table, settings, confidence=True)
    if label and label != table.find("correct") and not settings.score_kind:
        raise InputError(
            f"{table.path} has a confidence and {label!r}, but no column `correct`. Set "
            f"{option('score_kind')} to confidence if {label!r} says whether the model was right, "
            "or to probabilities if the confidence is the probability of the positive class."
        )
