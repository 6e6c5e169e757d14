"""Reading rows for a bundle that already exists."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .. import sources
from ..bundle.bundle import Bundle
from ..config.data import DataSettings, option
from ..config.params import Params
from ..core.errors import InputError
from ..core.rows import Rows
from ..io.stored_rows import is_rows_file, stream_rows
from ..io.predictions.reader import stream_predictions
from ..io.tables.table import open_table

_OPTIONAL_COLUMNS = ("label", "weight", "group", "time")
_ANNOTATIONS = {*_OPTIONAL_COLUMNS, "id", "segments", "label_map", "first_label", "date_order"}


def production_settings(params: Params) -> DataSettings:
    """How a project's production files are read: like its data, if that is predictions too."""
    if params.model.kind == "predictions":
        return params.data
    return DataSettings(**params.data.model_dump(include=_ANNOTATIONS))


def where_present(path: Path, settings: DataSettings) -> DataSettings:
    """The settings, less any columns that a project names but production may not log."""
    if is_rows_file(path):
        return settings
    table = open_table(path, settings)
    absent: dict[str, Any] = {
        name: None for name in _OPTIONAL_COLUMNS if not table.find(getattr(settings, name) or "")
    }
    segments = [name for name in settings.segments if table.find(name)]
    return settings.model_copy(update=absent | {"segments": segments})


def rows_for(bundle: Bundle, path: Path, settings: DataSettings) -> Iterator[Rows]:
    """Stream a predictions file with its classes and features in the bundle's order."""
    changes: dict[str, Any] = {}
    if bundle.schema.scores != "confidence":
        changes["classes"] = list(bundle.classes)
        if settings.classes not in (None, changes["classes"]):
            raise InputError(
                f"The bundle's classes are {bundle.classes}. Drop {option('classes')}."
            )
    if bundle.segment:
        changes["segments"] = list(dict.fromkeys([*settings.segments, bundle.segment]))
    if bundle.needs_features and bundle.schema.feature_names and not settings.features:
        changes["features"] = list(bundle.schema.feature_names)
    for rows in stream_predictions(path, settings.model_copy(update=changes)):
        if (rows.schema.scores == "confidence") != (bundle.schema.scores == "confidence"):
            raise InputError(
                f"{path} holds {rows.schema.scores}, but the bundle was fitted on "
                f"{bundle.schema.scores}. Give it the same kind of scores."
            )
        if bundle.novelty.has_energy_ and rows.schema.scores != "logits":
            raise InputError(
                f"{path} holds {rows.schema.scores}, but the bundle was fitted on raw logits, and "
                "its guarantees rest on their energy. Give it logits, or fit one on probabilities."
            )
        rows = _with_features_of(bundle, rows)
        if rows.features is None and bundle.needs_features:
            raise InputError(
                f"The bundle needs each row's features, and {path} does not have the same ones. "
                f"Add a `features` column or name them with {option('features')}, or fit a bundle "
                "with `logits_only` (--logits-only)."
            )
        yield rows


def usable_by(bundle: Bundle, batches: Iterable[Rows]) -> Iterator[Rows]:
    """Of rows that were stored for an earlier bundle, those that this one can score."""
    for rows in batches:
        if rows.schema.classes == bundle.classes and bundle.segment in (None, *rows.segments):
            rows = _with_features_of(bundle, rows)
            if rows.features is not None or not bundle.needs_features:
                yield rows


def _with_features_of(bundle: Bundle, rows: Rows) -> Rows:
    """Keep the rows' features only if they match the bundle's."""
    wanted, found, features = bundle.schema.feature_names, rows.schema.feature_names, rows.features
    width = bundle.clustering.n_features_ if bundle.clustering else None
    if features is not None and wanted and found and wanted != found:
        places = {name: place for place, name in enumerate(found)}
        features = (
            features[:, [places[n] for n in wanted]] if places.keys() >= set(wanted) else None
        )
    if features is not None and features.shape[1] != width:
        features = None
    return replace(rows, schema=bundle.schema, features=features)


def out_of_distribution(params: Params) -> Iterator[Rows] | None:
    """The model's outputs on `evaluate.ood`, if it is set."""
    return _extracted(params.evaluate.ood, params) if params.evaluate.ood else None


def _extracted(path: str, params: Params) -> Iterator[Rows]:
    needed = [name for name in params.data.segments if name == params.conformal.per]
    bare = dict.fromkeys((*_OPTIONAL_COLUMNS, "id")) | {"segments": needed, "ignore_labels": True}
    data = params.data.model_copy(update={**bare, "path": path})
    Path(".calibrant").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=".calibrant") as folder:  # where Dask workers can reach it
        output = Path(folder, "rows.parquet")
        sources.extract(data, params.model, params.compute, output, Path(folder, "shards"))
        yield from stream_rows(output)
