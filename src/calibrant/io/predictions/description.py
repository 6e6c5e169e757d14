"""Saying in a line how a file is read, so that a wrong reading can be seen."""

from ...config.data import option
from ...core.errors import listed
from ...core.rows import Schema
from ..tables.table import Table
from .annotations import Annotator
from .score_reader import ScoreReader

_UNITS = {"log_probabilities": "log-probabilities", "answers": "sampled answers"}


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
