"""Finding a bundle's features among the columns that it is given."""

from collections.abc import Sequence

from ..core.errors import InputError, listed
from ..core.frames import Frame
from ..core.named_scores import column_order
from ..core.numerics import Array
from ..core.rows import Rows, Schema


def feature_columns(
    frame: Frame, names: Sequence[str], is_own_table: bool, are_needed: bool
) -> list[str] | None:
    """A table's columns for the features of these `names`, in that order, if it has them."""
    found = [frame.find(f"feature_{name}") or frame.find(name) for name in names]
    if names and all(found):
        return list(map(str, found))
    must_have_all = is_own_table or (are_needed and not frame.find("features"))
    if must_have_all and any(found):
        absent = listed(name for name, at in zip(names, found, strict=True) if not at)
        raise InputError(f"features lack {absent}, which the bundle was fitted on.")
    if is_own_table and names and not frame.is_numbered and not frame.find("features"):
        return [frame.columns[at] for at in column_order(frame.columns, names, "features")]
    return [column] if (column := frame.find("features")) else None


def matching_features(rows: Rows, fitted: Schema, count: int | None) -> Array | None:
    """The rows' features in the fit's order, or None if they are not the fit's."""
    wanted, found, features = fitted.feature_names, rows.schema.feature_names, rows.features
    if features is not None and wanted and found and wanted != found:
        places = {name: place for place, name in enumerate(found)}
        features = features[:, [places[n] for n in wanted]] if set(wanted) <= set(found) else None
    has_other_categories = rows.schema.categories.keys() & set(wanted) != fitted.categories.keys()
    is_the_fits = features is not None and features.shape[1] == count and not has_other_categories
    return features if is_the_fits else None
