"""What `flows/` imports to run DVC's stages under Prefect. Its `__all__` is public API."""

from .environment import prepare_environment
from .flow_runs import run_flow
from .lock import flow_lock
from .schedule import serve_flow
from .stages import StageError, reproduce, stage_graph, stale_stages, worth_retrying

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
