"""The base models whose scores a file holds, and reading one model's rows."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from ....core.errors import InputError, listed
from ....core.inputs.model_versions import only_model
from ....core.rows import MODEL_VERSION
from ....engine.config.data import DataSettings
from ..rows import is_rows_file, stream_rows
from ..service_logs import is_labels_file, model_of_labels
from ..tables.table import Table, open_table


def model_versions_in(path: Path, settings: DataSettings) -> Collection[str]:
    """The names in a file's `model_version` column. A blank stands for the rows that have none."""
    if is_labels_file(path):
        return [model_of_labels(path)]
    if not is_rows_file(path):
        return _counted(open_table(path, settings), settings)
    columns = (rows.model_versions for rows in stream_rows(path, features=False))
    return {name for one in columns for name in ([""] if one is None else one.tolist())} or [""]


def model_of_file(path: Path, settings: DataSettings) -> str | None:
    """The base model whose rows will be read, if the settings or the file name one."""
    names = model_versions_in(path, settings)
    if not any(names) and (stored := stored_model(path)):
        return _chosen([stored], path, settings) if settings.model_version else stored
    return _chosen(names, path, settings)


def stored_model(path: Path) -> str:
    """The base model in the metadata of a file of rows that Calibrant wrote, or else a blank."""
    schema = next(stream_rows(path, features=False)).schema if is_rows_file(path) else None
    return (schema and schema.model_version) or ""


def keep_one_model(table: Table, settings: DataSettings) -> tuple[str | None, int]:
    """Restrict a table to the settings' base model. Returns its name, and the rows left out."""
    counts = _counted(table, settings)
    name, wanted = _chosen(counts, table.path, settings), settings.model_version
    if wanted is None or len(counts) == 1:
        return name, 0
    table.keep(str(table.find(MODEL_VERSION)), wanted)
    return name, counts.total() - counts[wanted]


def _chosen(names: Collection[str], path: Path, settings: DataSettings) -> str | None:
    if (wanted := settings.model_version) is None:
        advice = "Choose one with --model-version, or in a project with model.version."
        if (name := only_model(names, path, advice)) and "" in names:
            raise InputError(
                f"{path}: Only some rows name the base model {name!r} in {MODEL_VERSION}. Fill in "
                f"the others, or leave them out with --model-version."
            )
        return name
    if any(names) and wanted not in names:
        raise InputError(
            f"{path} has no rows of the base model {wanted!r}: its {MODEL_VERSION} is "
            f"{listed(sorted(filter(None, names)))}. Check --model-version, or in a "
            "project model.version."
        )
    return wanted or None


def _counted(table: Table, settings: DataSettings) -> Counter[str]:
    """A column that the settings name as a segment or a feature declares nothing."""
    column = table.find(MODEL_VERSION)
    if column is None or column in map(table.find, [*settings.segments, *settings.features]):
        return Counter([""])
    counts = Counter[str]()
    for batch in table.batches([column]):
        counts.update(batch.text(column).tolist())
    return counts
