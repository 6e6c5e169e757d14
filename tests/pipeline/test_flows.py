"""The flows on a real Prefect server, with faults. Each test has a project of its own."""

import json
import os
import signal
import time
import urllib.request

import psutil
import pytest

from tests.pipeline.projects import Project
from tests.synthetic import predictions_table

RECALIBRATE = "python -m flows.recalibrate"


@pytest.fixture
def project(first_run, prefect, tmp_path):
    project = first_run.copy(tmp_path / "project")
    project.environment |= prefect
    return project


def recorded(project, kind):
    url, headers = (
        f"{project.environment['PREFECT_API_URL']}/{kind}/filter",
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(urllib.request.Request(url, b"{}", headers)) as response:
        return json.load(response)


def wait_for_stage(flow, stage):
    """The stage's process, once it has started."""
    while flow.poll() is None:
        for child in psutil.Process(flow.pid).children(recursive=True):
            try:
                if f"stages.{stage}" in child.cmdline():
                    return child
            except psutil.Error:
                continue
        time.sleep(0.02)
    pytest.fail(f"{stage} never started: {flow.stdout.read()}")


def test_each_stage_is_a_task_one_that_dies_is_retried_and_a_shift_is_refitted(prefect, tmp_path):
    project = Project.small(tmp_path / "project")
    project.environment |= prefect
    earlier = {run["id"] for run in recorded(project, "task_runs")}
    flow = project.start(RECALIBRATE)  # which calibrates first, as there is no champion
    wait_for_stage(flow, "split").kill()
    output, _ = flow.communicate()
    assert flow.returncode == 0 and "Version 1 of project is the champion" in output, output
    own = (run for run in recorded(project, "task_runs") if run["id"] not in earlier)
    runs = {run["name"]: run["run_count"] for run in own}
    assert runs.keys() >= set("fingerprint extract cluster fit@temperature select register".split())
    assert runs["split"] == 2

    shifted = predictions_table(2500, seed=1, temperature=8, prefix="new")
    shifted.to_csv(project.folder / "data/incoming/new.csv", index=False)
    assert "Version 2 is the new champion" in project.run(RECALIBRATE)


@pytest.mark.release
def test_kills_lose_nothing_and_two_at_once_refit_once_on_a_recorded_window(project):
    shifted = predictions_table(2500, seed=1, temperature=8, prefix="new")
    shifted.to_csv(project.folder / "data/incoming/new.csv", index=False)
    for stage in ("extract", "conformalize", "register"):
        flow = project.start(RECALIBRATE)
        wait_for_stage(flow, stage)
        os.killpg(flow.pid, signal.SIGKILL)
        flow.communicate()
    served = json.loads(project.ask("evaluate data/incoming/new.csv --json"))
    assert served["ece"] > 0.1  # the first champion still loads

    flows = [project.start(RECALIBRATE) for _ in range(2)]
    outputs = [flow.communicate()[0] for flow in flows]
    assert [flow.returncode for flow in flows] == [0, 0], outputs
    assert sorted("Version 2 is the new champion" in output for output in outputs) == [False, True]
    assert (len(project.stored_rows()), len(project.store().checks(9))) == (2500, 1)

    [recorded_window] = project.folder.glob("mlruns/*/artifacts/project/data/window.dvc")
    assert recorded_window.read_text() == (project.folder / "data/window.dvc").read_text()
    [window] = project.folder.glob("data/window/*")
    content = window.read_bytes()
    window.unlink()
    project.run("dvc checkout data/window.dvc")
    assert window.read_bytes() == content


def test_bad_input_fails_the_flow_with_exit_2_and_no_retry(project):
    project.set("data", path="data/absent.csv")
    output = project.run("python -m flows.calibrate", exit_code=2)
    assert output.count("data/absent.csv, which does not exist") == 1
