"""What `flows/` imports to run DVC's stages under Prefect. Its `__all__` is public API."""

from ..adapters.system.packages import require_full_install

require_full_install(__name__)

from ..adapters.dvc import StageError, reproduce, stage_graph, stale_stages, worth_retrying
from ..adapters.project.runs import flow_lock
from .flows import prepare_environment, run_flow, serve_flow

alone = flow_lock

__all__ = [
    "StageError",
    "alone",
    "flow_lock",
    "prepare_environment",
    "reproduce",
    "run_flow",
    "serve_flow",
    "stage_graph",
    "stale_stages",
    "worth_retrying",
]
