"""The Prefect flows. Importing this package first switches off the tools' telemetry."""

import atexit
import gc

from calibrant.orchestration import prepare_environment

prepare_environment()
gc.set_threshold(20_000)  # as for the stages
atexit.register(gc.freeze)
