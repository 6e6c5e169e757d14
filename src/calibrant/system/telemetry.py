"""Switching off the usage reports of DVC, Prefect, MLflow and Hugging Face."""

import os

_OFF = {
    "DO_NOT_TRACK": "true",  # MLflow ignores "1"
    "DVC_NO_ANALYTICS": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def switch_off_telemetry() -> None:
    """Call this before importing those tools. A variable that the user has set is left alone."""
    for name, value in _OFF.items():
        os.environ.setdefault(name, value)
