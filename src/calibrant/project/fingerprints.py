"""Hashes of what DVC cannot see: the library's code, and files that settings only may name."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from .. import sources
from ..config.loading import spares_callers
from ..config.params import Params
from ..core.errors import InputError
from ..core.files import digest
from ..system.imports import LIBRARY, modules_behind

WINDOWS = Path("data/window")

_SOURCES = "sources/**/*.py"  # all of them, since the table of kinds names each in text
ENTRANCES = {
    "extract": (_SOURCES,),
    "split": ("fitting/parts.py",),
    "cluster": ("fitting/parts.py", "fitting/clusters.py"),
    "calibrate": ("fitting/parts.py", "fitting/trials.py"),
    "conformalize": ("fitting/parts.py", "fitting/bundling.py"),
    "evaluate": ("bundle/saving.py", "evaluation/summary.py", "project/evaluating.py", _SOURCES),
    "report": ("project/reports.py", "reporting/templates/*"),
}
"""For each fingerprint that `dvc.yaml` may name, where its stages enter the library."""

_LEAVE_LOGITS_ALONE = {"weights", "layer", "features", "input"}  # weights count by their bytes


def code_behind(layer: str) -> list[Path]:
    """The library's files that can change a layer's results."""
    entrances = (file for pattern in ENTRANCES[layer] for file in LIBRARY.glob(pattern))
    return modules_behind(entrances, deferred=True, follow=_shapes_results)


def _shapes_results(file: Path, imported: Path) -> bool:
    """The settings import every estimator to describe it, and a bundle calls up to draw itself."""
    here, there = (path.parts[len(LIBRARY.parts)] for path in (file, imported))
    return there != "interface" and (here != "config" or there in ("config", "core"))


def _combined(paths: Iterable[Path], *texts: str) -> str:
    return hashlib.sha256("\n".join([*map(digest, paths), *texts]).encode()).hexdigest()


def _label_files(params: Params) -> list[Path]:
    return [Path(params.data.label_file)] if params.data.label_file else []


def model_id(params: Params) -> str:
    """A short hash that changes when the base model does."""
    what = params.model.model_dump_json(exclude=_LEAVE_LOGITS_ALONE, exclude_defaults=True)
    return _combined(sources.model_files(params.model), what)[:16]


def window_file(params: Params) -> Path:
    """Where a window of production rows stands in for this data and model, and for no other."""
    data = [Path(params.data.path), *_label_files(params)]
    return WINDOWS / f"{_combined(data, model_id(params))[:16]}.parquet"


def current_window(params: Params) -> Path | None:
    """The window that the last recalibration wrote, unless the data or model has since changed.

    Args:
        params: The settings. It reads `data.path` and `model`.

    Returns:
        Its file of production rows, for `stream_rows`, or None.

    Example:
        >>> from calibrant import config, pipeline
        >>> pipeline.current_window(config.Params()) is None  # nothing has been recalibrated
        True
    """
    if Path(f"{WINDOWS}.dvc").exists() and not WINDOWS.is_dir():
        raise InputError(
            f"{WINDOWS} is missing. Fetch the production rows with `dvc pull`, or delete "
            f"{WINDOWS}.dvc to go back to data.path."
        )
    if WINDOWS.is_dir() and (window := window_file(params)).exists():
        return window
    return None


def fingerprints(params: Params) -> dict[str, str]:
    """A hash for each layer, after checking that the data, the model and its extra are there.

    Args:
        params: The settings. It reads `data`, `model`, `plugins` and `evaluate.ood`.

    Returns:
        The hashes, by the names that `dvc.yaml` depends on. Each changes when the library's code
        behind its stages does, or a file that they read unseen by DVC.

    Example:
        >>> from pathlib import Path
        >>> from calibrant import config, pipeline
        >>> Path("scores.csv").touch()
        >>> list(pipeline.fingerprints(config.Params(data={"path": "scores.csv"})))
        ['extract', 'split', 'cluster', 'calibrate', 'conformalize', 'evaluate', 'report']
    """
    sources.check(params.data, params.model)
    plugins = [Path(plugin) for plugin in params.plugins]
    window = current_window(params)
    outside = {
        "extract": [
            *sources.model_files(params.model),
            *sources.referenced_files(params.data, params.model),
            *([window] if window else []),
            *_label_files(params),
        ],
        "calibrate": plugins,
        "conformalize": plugins,
        "evaluate": plugins,
    }
    if params.evaluate.ood:
        if not Path(params.evaluate.ood).exists():
            raise InputError(f"evaluate.ood is {params.evaluate.ood}, which does not exist.")
        ood = params.data.model_copy(update={"path": params.evaluate.ood})
        images = sources.referenced_files(ood, params.model)
        outside["evaluate"] = [*plugins, Path(ood.path), *images]
    implied = {"calibrate": ["no correction"] * spares_callers(params)}
    return {
        layer: _combined([*code_behind(layer), *outside.get(layer, [])], *implied.get(layer, []))
        for layer in ENTRANCES
    }
