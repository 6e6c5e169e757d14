"""How a project reads the files that production writes."""

from ...engine.config.data import DataSettings
from ...engine.config.params import Params

_ANNOTATIONS = {"id", "label", "weight", "group", "time", "segments"}
_SPELLINGS = {"weight_kind", "label_map", "first_label", "date_order"}


def production_settings(params: Params) -> DataSettings:
    """Like its data, if that is predictions too; and otherwise like its data's other columns."""
    if params.model.source is None:
        return params.data.model_copy(update={"label_file": None})
    return DataSettings(**params.data.model_dump(include=_ANNOTATIONS | _SPELLINGS))
