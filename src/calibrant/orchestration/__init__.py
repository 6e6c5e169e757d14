"""What `flows/` imports to run DVC's stages under Prefect. Its `__all__` is public API."""

from .environment import prepare_environment
from .flow_runs import alone, run_flow, serve_flow
from .stages import StageError, reproduce, stage_graph, stale_stages, worth_retrying

__all__ = [
    "StageError",
    "alone",
    "prepare_environment",
    "reproduce",
    "run_flow",
    "serve_flow",
    "stage_graph",
    "stale_stages",
    "worth_retrying",
]
