import json
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from calibrant import cli
from calibrant.system.secrets import TOKEN, WEBHOOK
from calibrant.system.telemetry import switch_off_telemetry

switch_off_telemetry()
# Tests must never reach a developer's own servers.
for name in (
    "MLFLOW_TRACKING_URI",
    "PREFECT_API_URL",
    "PREFECT_PROFILE",
    "DVC_ROOT",
    TOKEN,
    WEBHOOK,
):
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


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the `calibrant` command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["calibrant", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        out, err = capsys.readouterr()
        assert end.value.code == exit_code, err
        return err if exit_code else json.loads(out) if "--json" in arguments else out + err

    return run
