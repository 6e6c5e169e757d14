"""The Prefect flows. Importing this package first switches off the tools' telemetry."""

import atexit
import gc
import sys

try:
    from calibrant.orchestration import prepare_environment
except ImportError as error:  # the message says what to install
    sys.exit(f"Error: {error}")

prepare_environment()
gc.set_threshold(20_000)  # as for the stages
atexit.register(gc.freeze)
