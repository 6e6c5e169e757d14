"""Hashes of what DVC cannot see: the library's code, and the files that settings name."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ...core.errors import InputError
from ...core.persistence import digest
from ...engine.config.params import Params
from ..files.params import skips_segment_correction
from ..sources import dependencies
from ..system.packages import LIBRARY

WINDOWS = Path("data/window")

_ROWS = ("core/*.py", "core/inputs", "engine/config", "adapters/files/*.py")
_EXTRACTING = (*_ROWS, "adapters/files", "adapters/sources", "adapters/system")
_FITTING = (*_ROWS, "core/statistics", "model", "engine/fit", "engine/evaluate/outcomes.py")
_REPORTING = ("adapters/reports", "adapters/project/fingerprints.py", "adapters/project/reports.py")
CODE = {
    "extract": _EXTRACTING,
    "split": (*_ROWS, "core/statistics/selection.py", "engine/fit/splitting.py"),
    "cluster": _FITTING,
    "calibrate": _FITTING,
    "conformalize": _FITTING,
    "evaluate": (*_EXTRACTING, *_FITTING, "engine/evaluate", "pipeline/stages.py"),
    "report": (*_EXTRACTING, "core/statistics", "model", "engine", *_REPORTING),
}
"""For each fingerprint in `dvc.yaml`, patterns for the library's code that its stages run.

tests/pipeline/test_stages.py checks them against the import graph.
"""

_NOT_IN_MODEL_ID = {"weights", "layer", "features", "input"}
"""Weights count by their contents, not their path. The others do not change the logits."""


def code_behind(name: str) -> list[Path]:
    """The library's files and folders that a fingerprint covers."""
    return sorted({path for pattern in CODE[name] for path in LIBRARY.glob(pattern)})


def _combined(paths: Iterable[Path], *texts: str) -> str:
    return hashlib.sha256("\n".join([*map(digest, paths), *texts]).encode()).hexdigest()


def _label_files(params: Params) -> list[Path]:
    return [Path(params.data.label_file)] if params.data.label_file else []


def model_id(params: Params) -> str:
    """A short hash that changes when the base model does."""
    settings = params.model.model_dump_json(exclude=_NOT_IN_MODEL_ID, exclude_defaults=True)
    return _combined(dependencies.model_files(params.model), settings)[:16]


def window_file(params: Params) -> Path:
    """The file of production rows that replaces `data.path`, for this data and model only."""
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
    """Hash each stage's code and hidden inputs, after checking that the data and model exist.

    Args:
        params: The settings. It reads `data`, `model`, `plugins` and `evaluate.ood`.

    Returns:
        The hashes, by the names that `dvc.yaml` depends on. Each changes when the library's code
        behind its stages does, or a file that they read and DVC does not track.

    Example:
        >>> from pathlib import Path
        >>> from calibrant import config, pipeline
        >>> Path("scores.csv").touch()
        >>> list(pipeline.fingerprints(config.Params(data={"path": "scores.csv"})))
        ['extract', 'split', 'cluster', 'calibrate', 'conformalize', 'evaluate', 'report']
    """
    dependencies.check(params.data, params.model)
    plugins = [Path(plugin) for plugin in params.plugins]
    window = current_window(params)
    files = {
        "extract": [
            *dependencies.model_files(params.model),
            *dependencies.referenced_files(params.data, params.model),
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
        images = dependencies.referenced_files(ood, params.model)
        files["evaluate"] = [*plugins, Path(ood.path), *images]
    implied = {"calibrate": ["no correction"] * skips_segment_correction(params)}
    implied["extract"] = params.data.cost_columns
    code_digest = cache(digest)  # the fingerprints share most of their code
    return {
        name: _combined(
            files.get(name, []), *map(code_digest, code_behind(name)), *implied.get(name, [])
        )
        for name in CODE
    }
