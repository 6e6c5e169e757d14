"""Hashes of what DVC cannot see: the library's code, and files that settings only may name."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from .. import sources
from ..config.params import Params
from ..errors import InputError
from ..files import digest

LIBRARY = Path(__file__).parents[1]
WINDOWS = Path("data/window")

_LEAVE_LOGITS_ALONE = {"weights", "layer", "features", "input"}  # weights count by their bytes
_ROWS = ("arrays", "files", "hashing", "numerics", "rows", "storage/parquet", "storage/cells")
_SAMPLE = (*_ROWS, "splitting", "pipeline/fitting", "config/params", "config/sections")
_CLUSTERS = (*_SAMPLE, "estimator", "persistence", "clustering")
_CALIBRATORS = (*_CLUSTERS, "metrics", "calibrators", "pipeline/trials")
_BUNDLE = (*_CALIBRATORS, "conformal", "decisions", "bundle", "outcomes")
LAYERS = {
    "extract": (*_ROWS, "sources", "storage", "compute", "config/data", "config/model"),
    "split": _SAMPLE,
    "cluster": _CLUSTERS,
    "calibrate": _CALIBRATORS,
    "conformalize": _BUNDLE,
    "evaluate": (*_BUNDLE, "evaluation", "pipeline/inputs"),
    "report": ("reporting", "pipeline/reports"),
}
"""The code that can change each layer's results."""


def _combined(paths: Iterable[Path], *texts: str) -> str:
    return hashlib.sha256("\n".join([*map(digest, paths), *texts]).encode()).hexdigest()


def model_id(params: Params) -> str:
    """A short hash that changes when the base model does."""
    what = params.model.model_dump_json(exclude=_LEAVE_LOGITS_ALONE, exclude_defaults=True)
    return _combined(sources.model_files(params.model), what)[:16]


def window_file(params: Params) -> Path:
    """Where a window of production rows stands in for this data and model, and for no other."""
    return WINDOWS / f"{_combined([Path(params.data.path)], model_id(params))[:16]}.parquet"


def current_window(params: Params) -> Path | None:
    """The window that the last recalibration wrote, unless the data or model has since changed."""
    if Path(f"{WINDOWS}.dvc").exists() and not WINDOWS.is_dir():
        raise InputError(
            f"{WINDOWS} is missing. Fetch the production rows with `dvc pull`, or delete "
            f"{WINDOWS}.dvc to go back to data.path."
        )
    if WINDOWS.is_dir() and (window := window_file(params)).exists():
        return window
    return None


def fingerprints(params: Params) -> dict[str, str]:
    """A hash for each layer, after checking that the data, the model and its extra are there."""
    sources.check(params.data, params.model)
    plugins = [Path(plugin) for plugin in params.plugins]
    window = current_window(params)
    outside = {
        "extract": [
            *sources.model_files(params.model),
            *sources.referenced_files(params.data, params.model),
            *([window] if window else []),
        ],
        "calibrate": plugins,
        "conformalize": plugins,
        "evaluate": plugins,
    }
    if params.evaluate.ood:
        if not Path(params.evaluate.ood).exists():
            raise InputError(f"evaluate.ood is {params.evaluate.ood}, which does not exist.")
        outside["evaluate"] = [*plugins, Path(params.evaluate.ood)]
    return {
        layer: _combined([*map(_source, names), *outside.get(layer, [])])
        for layer, names in LAYERS.items()
    }


def _source(name: str) -> Path:
    return LIBRARY / name if (LIBRARY / name).is_dir() else LIBRARY / f"{name}.py"
