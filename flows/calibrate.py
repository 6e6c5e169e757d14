"""Run the stages of dvc.yaml as Prefect tasks, side by side where they are independent."""

import argparse
import os
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.task_runners import ThreadPoolTaskRunner

from calibrant import orchestration

FIRST = "fingerprint"


@task(
    task_run_name="{name}",
    cache_policy=NO_CACHE,  # DVC does the caching
    retries=2,
    retry_delay_seconds=3,
    retry_condition_fn=orchestration.worth_retrying,
)
def stage(name: str, stale: bool = True) -> None:
    """Reproduce one stage, unless it is known to be up to date."""
    if stale:
        orchestration.reproduce(name)


@flow(task_runner=ThreadPoolTaskRunner(max_workers=min(os.cpu_count() or 1, 4)))
def calibrate() -> None:
    """Bring every stage up to date."""
    with orchestration.flow_lock():
        stage(FIRST)  # only its hashes can say what else is stale
        graph = orchestration.stage_graph()
        stale = orchestration.stale_stages(graph, just_run=FIRST)
        futures: dict[str, Any] = {}
        for name, upstream in graph.items():
            if name != FIRST:
                before = [futures[other] for other in upstream - {FIRST}]
                futures[name] = stage.submit(
                    name, name in stale, wait_for=before, return_state=False
                )
        for future in futures.values():
            future.result()  # a failure that is only waited for would not fail the flow


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    orchestration.run_flow(calibrate)
