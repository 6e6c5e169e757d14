import os

from hypothesis import HealthCheck, settings

from calibrant.system.telemetry import switch_off_telemetry

switch_off_telemetry()
# Tests must never reach a developer's own servers.
for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "PREFECT_PROFILE", "DVC_ROOT"):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
