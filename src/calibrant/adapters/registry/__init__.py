"""The registry, on MLflow: tracked runs, registered bundles, and which of them is champion."""

import os

from ..system.packages import require_full_install
from ..system.privacy import switch_off_telemetry

require_full_install("The model registry")
switch_off_telemetry()
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
# By default, MLflow waits a quarter of an hour for a server that never answers.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "8")
