"""Registering a bundle, short of importing MLflow if nothing has changed since the last time."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from ..adapters.dvc import is_experiment
from ..adapters.project.fingerprints import model_id
from ..adapters.project.reports import window_of_stages
from ..adapters.system.packages import require_full_install
from ..core.errors import InputError
from ..core.persistence import digest, read_json, write_json
from ..engine.config.params import Params
from ..engine.loop.records import VersionStatus
from ..model.bundle.evaluation import EvaluationRecord
from ..model.bundle.saving import content_hash
from ..version import __version__

_LAST = Path(".calibrant/registered.json")


__all__ = ["register"]


def register(
    bundle: Path, parts: Path, evaluation: EvaluationRecord, figures: Path, params: Params
) -> VersionStatus:
    """Register the bundle unless it is already, and gate it.

    Every step can be repeated, so the next run finishes what a killed one began. Under
    `dvc exp run` the version is only tracked.

    Args:
        bundle: The folder of a saved bundle.
        parts: The folder that `write_parts` wrote. The gate judges on its test rows.
        evaluation: What `pipeline.evaluate` returned.
        figures: The folder that `draw_figures` wrote.
        params: The settings. `registry` names the model and sets the gate.

    Returns:
        The version's status: its `name`, `version`, `state` and `reasons`.

    Example:
        >>> from pathlib import Path
        >>> from calibrant import config, pipeline
        >>> from calibrant.pipeline.registering import register
        >>> status = register(  # doctest: +SKIP
        ...     Path("models/bundle"),
        ...     Path("build/split"),
        ...     pipeline.read_json(Path("reports/evaluation.json")),
        ...     Path("reports/figures"),
        ...     config.load_params(),
        ... )
    """
    require_full_install("Registering a bundle")
    is_external = os.environ.keys() & {"MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"}
    from_here = not (params.plugins or is_experiment() or is_external)
    model = model_id(params)
    given = [__version__, content_hash(bundle), model, params.model_dump_json(), evaluation]
    if from_here and Path("mlflow.db").exists():
        with suppress(InputError, OSError, KeyError, TypeError):
            return read_json(_LAST)[_cache_key(given)]
    from ..adapters.project.publishing import Fit
    from ..adapters.project.registering import register_and_judge

    def remember(status: VersionStatus) -> None:
        if from_here and status["state"] == "champion":
            write_json(_LAST, {_cache_key(given): status})

    fit = Fit(bundle, parts, evaluation, figures, model, window_of_stages(params))
    return register_and_judge(fit, params, remember)


def _cache_key(given: object) -> str:
    """A hash of all that the outcome rests on. Only the project's own registry can be hashed."""
    registry = [digest(file) for file in sorted(Path().glob("mlflow.db*"))]
    return hashlib.sha256(json.dumps([registry, given]).encode()).hexdigest()
