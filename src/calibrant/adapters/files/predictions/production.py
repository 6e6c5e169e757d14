"""Reading new rows for a bundle, as its fit read its own file."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....core.errors import InputError, listed, warn
from ....core.inputs.columns import best_usual_layout, layout_of
from ....core.numerics import Array
from ....core.rows import MULTILABEL, Rows, Schema
from ....engine.config.data import DataSettings, option
from ....model.bundle.contract import NO_FEATURES, Contract
from ..cells import as_members
from ..rows import is_rows_file
from ..service_logs import is_labels_file
from ..tables.table import Table, open_table
from .annotations import usual_id
from .layout import find_layout, nested_layout
from .reader import Listener, stream_predictions

ROWS_IN_A_PREFIX = 20

_OPTIONAL_COLUMNS = ("label", "predicted", "weight", "group", "time", "fallback")
_SHAPE = ("columns", "header_line", "delimiter")
_INHERITED = "encoding literal_quotes label_map first_label feature_kind members_first".split()
_INHERITED += ["answer_field", "answer_pattern"]


def rows_for(
    contract: Contract,
    path: Path,
    settings: DataSettings,
    unused: Collection[str] = (),
    needs_labels: bool = False,
    tell: Listener | None = None,
    extra: Sequence[str] = (),
    also: Collection[str] = (),
    keyed: bool = False,
) -> Iterator[Rows]:
    """Stream a file with its classes and features in the bundle's order.

    Settings that are not given default to the fit's, except for the `unused` columns. Its `time`,
    and any `features` that the bundle does not need, are read only if `also` names them.
    """
    optional = {"time"} if contract.needs_features else {"time", "features"}
    unused = {*unused, *optional.difference(also)}
    settings = _settings_for(contract, path, settings, unused)
    for rows in stream_predictions(
        path,
        settings,
        keyed=keyed,
        as_fitted=bool(contract.feature_count),
        fitted=contract.schema,
        needs_labels=needs_labels,
        tell=tell,
        extra=extra,
    ):
        contract.check_model(rows.schema.model_version)
        contract.check_kind(rows.schema.scores, path)
        contract.check_members(rows.schema.reading.members, path)
        yield contract.conform(rows, path)


def id_prefix(contract: Contract, path: Path, settings: DataSettings, first: Rows) -> str:
    """A prefix that tells a file's row numbers from another's, if it has no ids.

    It is a hash of the first rows, so it survives the file's growth and renaming.
    """
    if is_rows_file(path) or settings.id:
        return ""
    table, _ = _open_as_fitted(
        contract, path, contract.schema.reading.settings, settings.model_dump(exclude_defaults=True)
    )
    if table.find(contract.schema.reading.settings.get("id", "id")) or usual_id(table):
        return ""
    return prefix_from(first.logits[:ROWS_IN_A_PREFIX])


def prefix_from(logits: Array) -> str:
    """The prefix of a file without ids that begins with these rows."""
    return hashlib.sha256(logits.tobytes()).hexdigest()[:12] + "-"


def where_present(path: Path, settings: DataSettings) -> DataSettings:
    """The settings, without any absent columns that production need not log."""
    if is_rows_file(path) or is_labels_file(path):
        return settings
    table = open_table(path, settings)
    absent: dict[str, Any] = {
        name: None for name in _OPTIONAL_COLUMNS if not table.glob(getattr(settings, name) or "")
    }
    segments = [name for name in settings.segments if table.find(name)]
    amounts = [name for name in settings.cost_columns if table.find(name)]
    return settings.model_copy(update=absent | {"segments": segments, "cost_columns": amounts})


def _settings_for(
    contract: Contract, path: Path, given: DataSettings, unused: Collection[str]
) -> DataSettings:
    schema, values = contract.schema, given.model_dump(exclude_defaults=True)
    if schema.scores != "confidence":
        if given.classes not in (None, list(schema.classes)):
            raise InputError(
                f"The bundle's classes are {schema.classes}. Drop {option('classes')}."
            )
        values["classes"] = list(schema.classes)
    values["task"] = MULTILABEL if schema.is_multilabel else given.task
    values.setdefault("weight_kind", schema.weight_kind)
    values.setdefault("masks", contract.masks)
    values["cost_columns"] = list(dict.fromkeys([*contract.cost_columns, *given.cost_columns]))
    values["other_classes"] = other_classes(schema, given)
    if contract.needs_features and schema.feature_names:
        values.setdefault("features", list(schema.feature_names))
    if schema.feature_kind == "columns":
        values |= {"feature_kind": "columns", "categorical": list(schema.categories)}
    if (schema.reading.score_columns or schema.reading.positive) and not is_rows_file(path):
        fitted = {key: value for key, value in schema.reading.settings.items() if key not in unused}
        table, values = _open_as_fitted(contract, path, fitted, values)
        table.add_fields(schema.reading.score_columns)
        values = _other_columns(contract, table, fitted, values) | values
        values = _score_columns(contract, table, values) | values
        if schema.reading.members and not given.members_first and path.suffix in (".npy", ".npz"):
            values["members_first"] = _has_members_first(path, values, schema.reading.members)
    used = list(filter(None, [contract.segment]))
    if contract.correction and not is_rows_file(path):
        used += filter(open_table(path, DataSettings(**values)).find, contract.correction.columns)
    values["segments"] = list(dict.fromkeys([*values.get("segments", ()), *used]))
    return DataSettings(**values)


def other_classes(fitted: Schema, settings: DataSettings) -> list[str]:
    """The classes that the model lacks: those of its fit, and any that the settings add."""
    return list(
        dict.fromkeys([*fitted.label_names[len(fitted.classes) :], *settings.other_classes])
    )


def _has_members_first(path: Path, values: dict[str, Any], members: int) -> bool:
    """As in the fit, unless only the other order of axes gives the fit's number of members."""
    as_fitted = bool(values.get("members_first"))
    for is_first in (as_fitted, not as_fitted):
        with suppress(InputError):
            settings = DataSettings.model_validate(values | {"members_first": is_first})
            table = open_table(path, settings)
            column = find_layout(table, settings).columns[0]
            found = next(table.batches([column])).convert(column, as_members)
            if found is not None and found.shape[1] == members:
                return is_first
    return as_fitted


def _open_as_fitted(
    contract: Contract, path: Path, fitted: dict[str, Any], values: dict[str, Any]
) -> tuple[Table, dict[str, Any]]:
    """Open a file as it is or, if that shows no scores, in the shape that the fit's had."""
    values = {key: fitted[key] for key in _INHERITED if key in fitted} | values
    if shape := {key: fitted[key] for key in _SHAPE if key in fitted}:
        with suppress(InputError):
            table = open_table(path, DataSettings(**values))
            if contract.fitted_layout(table.columns) or best_usual_layout(table.columns, None):
                return table, values
    return open_table(path, DataSettings(**(shape | values))), shape | values


def _other_columns(
    contract: Contract, table: Table, fitted: dict[str, Any], values: dict[str, Any]
) -> dict[str, Any]:
    named = ("id", *_OPTIONAL_COLUMNS)
    found = {key: fitted[key] for key in named if key in fitted and table.glob(fitted[key])}
    found["segments"] = [name for name in fitted.get("segments", ()) if table.find(name)]
    absent = [name for name in fitted.get("features", ()) if not table.glob(name)]
    if "features" in fitted and (contract.needs_features or not absent):
        found["features"] = fitted["features"]
    elif absent and absent != fitted["features"] and "features" not in values:
        warn(f"{table.path} lacks {listed(absent)}, {NO_FEATURES}")
    if "decimal" in fitted and table.decimal is None:
        found["decimal"] = fitted["decimal"]
    has_label_setting = "label" in found or "label" in values or "ignore_labels" in values
    layout = contract.fitted_layout(table.columns)
    is_answer = (layout and layout.convention.answer) or found.get("predicted") == "label"
    if "label" in fitted and not has_label_setting and is_answer:
        found["ignore_labels"] = True  # in this tool's files, `label` is the prediction
    elif "label" in fitted and not has_label_setting and (other := table.find("label")):
        warn(
            f"{table.path} lacks {fitted['label']!r}, which held the fit's labels, so {other!r} is "
            f"taken for them. If it is not the truth, set {option('ignore_labels')}."
        )
    return found


def _score_columns(contract: Contract, table: Table, values: dict[str, Any]) -> dict[str, Any]:
    schema, layout = contract.schema, contract.fitted_layout(table.columns)
    positive = {} if schema.scores == "confidence" else {"positive": schema.reading.positive}
    if "score_columns" in values:
        chosen = {column for pattern in values["score_columns"] for column in table.glob(pattern)}
        if layout is None or chosen != set(layout.columns):
            layout = layout_of(sorted(chosen), table.columns) if chosen else None
            return positive if layout and not layout.names else {}
    usual = best_usual_layout(table.columns, values.get("score_kind"))
    asks_for_usual = (
        usual and usual.kind and layout and values.get("score_kind") == usual.kind != layout.kind
    )
    if layout and ("score_columns" in values or not asks_for_usual):
        return positive | {"score_columns": layout.columns, "score_kind": layout.kind}
    if usual is None and nested_layout(table):
        return {}
    if usual is None:
        return {"score_columns": list(schema.reading.score_columns)}  # for the reader's error
    contract.check_other_columns(usual, table.path)
    return {} if usual.names else positive
