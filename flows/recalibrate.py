"""Take in production's files, check them, and refit, gate and promote if that is warranted."""

import argparse
from collections.abc import Callable
from typing import Any

from prefect import State, flow, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.states import Completed, Failed

from calibrant import orchestration
from calibrant.config import load_params
from calibrant.pipeline.watching import Action, Watch, has_champion
from flows.calibrate import calibrate


def step(work: Callable[[], Any]) -> Any:
    """Do some work, as a task if Prefect is recording this run."""
    return task(cache_policy=NO_CACHE)(work)() if FlowRunContext.get() else work()


@flow
def recalibrate() -> State:
    """End as Alert, which counts as failed, while a shift stands that no refit has fixed."""
    with orchestration.flow_lock():
        params = load_params()
        if not has_champion(params):
            calibrate()
        watch = Watch(params)
        with watch.alerting_on_failure():
            step(watch.take_in)
            action = step(watch.check)
            if action is Action.REFIT:
                step(watch.write_window)
                calibrate()
            elif action is Action.ALERT:
                step(watch.offer_for_new_mix)
            alert = step(watch.finish)
    return Failed(name="Alert", message=alert) if alert else Completed()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cron", help='keep running on this schedule, such as "0 2 * * *"')
    if cron := parser.parse_args().cron:
        orchestration.serve_flow(recalibrate, cron)
    else:
        orchestration.run_flow(recalibrate, unrecorded_if_idle=True)
