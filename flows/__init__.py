"""The Prefect flows. Importing this package first switches off the tools' telemetry."""

from calibrant.orchestration import prepare_environment

prepare_environment()
