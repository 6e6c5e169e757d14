"""The schedule on a real Prefect server, through a reboot."""

from contextlib import suppress

import psutil
import pytest

from tests.pipeline.projects import call, eventually, free_port
from tests.synthetic import predictions_table

SCHEDULE = "python -m flows.recalibrate --cron @yearly"


def pull_the_plug(*processes):
    family = [psutil.Process(process.pid) for process in processes]
    for member in [*family, *(child for one in family for child in one.children(recursive=True))]:
        with suppress(psutil.Error):
            member.kill()
    for process in processes:
        process.wait()


@pytest.mark.release
def test_after_a_reboot_during_a_run_the_next_one_happens_and_the_death_is_posted(
    first_run, tmp_path, webhook
):
    project, port = first_run.copy(tmp_path / "project"), free_port()
    api = f"http://127.0.0.1:{port}/api"
    prefect = f"prefect server start --host 127.0.0.1 --port {port}"
    project.environment |= {
        "PREFECT_API_URL": api,
        "CALIBRANT_WEBHOOK": webhook.url,
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
    }
    shifted = predictions_table(2500, seed=1, temperature=8, prefix="new")
    shifted.to_csv(project.folder / "data/incoming/new.csv", index=False)

    def run_now():
        [deployment] = eventually(lambda: call(f"{api}/deployments/filter", {})[1])
        url = f"{api}/deployments/{deployment['id']}/create_flow_run"
        return eventually(lambda: call(url, {})[1].get("id"))  # its database may be busy

    with project.serving(prefect, f"{api}/health") as server:
        schedule = project.start(SCHEDULE)
        try:
            run_now()
            eventually((project.folder / "data/window").exists)
        finally:
            pull_the_plug(schedule, server)

    schedule = project.start(SCHEDULE)  # before its server, as may happen at a boot
    try:
        eventually(lambda: any("was killed" in post["text"] for post in webhook.posts))
        with project.serving(prefect, f"{api}/health"):
            run = f"{api}/flow_runs/{run_now()}"
            ended = eventually(lambda: (r := call(run)[1])["end_time"] and r, seconds=400)
    finally:
        pull_the_plug(schedule)
    assert ended["state_name"] == "Completed", schedule.stdout.read()
    assert project.status()["champion"] == 2 and len(project.stored_rows()) == 2500
