"""Finding the one column that a network reads."""

from collections.abc import Sequence

from ..config.model import ModelSettings
from ..core.errors import InputError, unknown_name
from ..io.tables.table import Table


def input_column(table: Table, model: ModelSettings, usual_names: Sequence[str]) -> str:
    """The column that `model.input` names, or else the first that has a usual name."""
    names = [model.input] if model.input else usual_names
    found = next(filter(None, map(table.find, names)), None)
    if found is None:
        raise InputError(
            f"{table.path}: {unknown_name('column', names[0], table.columns)} "
            "Name the column that the model reads with model.input."
        )
    return found
