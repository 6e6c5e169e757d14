"""What the stages and the flow do, run in this process, in the working folder."""

import io
import json
import os
import re
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import calibrant
from calibrant import pipeline
from calibrant.adapters.project.watching import Watch
from calibrant.adapters.registry.connection import open_mlflow
from calibrant.adapters.registry.registry import Registry
from calibrant.config import load_params
from calibrant.engine.fit.bundling import fit_bundle
from calibrant.engine.loop.step import Action
from calibrant.pipeline.registering import register
from tests.pipeline.dvc_in_process import repro
from tests.pipeline.projects import Project
from tests.synthetic import as_rows, make_params, overconfident

ROWS = as_rows(*overconfident(4000, 3))
SHIFTED = as_rows(*overconfident(4000, 3, temperature=7, seed=1), prefix="shifted")


def submit(rows=ROWS, **sections):
    params, parts = make_params(**sections), Path("parts")
    pipeline.write_parts(pipeline.split_rows(lambda: [rows], params, "rows"), parts)
    fit, held = (
        pipeline.read_sample(parts / f"{name}.parquet", params) for name in ("fit", "conformal")
    )
    calibrant.save(bundle := fit_bundle(fit, held, params), "bundle")
    evaluation = pipeline.evaluate(bundle, pipeline.stream_rows(parts / "test.parquet"))
    pipeline.write_text(Path("figures/plot.png"), "")
    standing = register(Path("bundle"), parts, evaluation, Path("figures"), params)
    return standing["version"], standing["state"]


def run_watch(name=None, table=None, **sections):
    """What the flow does, with the stages' code run in this process."""
    Path("data/incoming").mkdir(parents=True, exist_ok=True)
    if table is not None:
        table.to_csv(f"data/incoming/{name}.csv", index=False)
    return watch_once(make_params(**sections))


def watch_once(params, calibrate=None):
    watch = Watch(params)
    with watch.alerting_on_failure():
        watch.take_in()
        if (action := watch.check()) is Action.ALERT:
            watch.offer_for_new_mix()
        elif action is Action.REFIT and calibrate:
            watch.write_window()
            calibrate()
        return action, watch.finish()


class InProcess(Project):
    """A project whose stages run under DVC in this process, and its loop without Prefect.

    A test that takes the `runner` fixture runs with this, and with the commands at a release.
    """

    def run(self, command, exit_code=0):
        if command.startswith("calibrant "):
            return self.ask(command.removeprefix("calibrant "))
        if not command.startswith(("dvc ", "python -m flows.recalibrate")):
            return super().run(command, exit_code)
        alert, environment = None, dict(self.environment)
        if setting := re.fullmatch(r"dvc exp run -S (\w+)\.(\w+)=(.*)", command):
            self.set(setting[1], **{setting[2]: json.loads(setting[3])})
            environment["DVC_EXP_BASELINE_REV"] = "first"
        with (
            chdir(self.folder),
            patch.dict(os.environ, environment),
            redirect_stdout(output := io.StringIO()),
        ):
            if command.startswith("dvc "):
                repro(self, *command.split()[2:] * (setting is None))
            else:
                _, alert = watch_once(load_params(), lambda: repro(self))
        assert int(alert is not None) == exit_code, output.getvalue()
        return f"{output.getvalue()}{alert or ''}"


def versions_now():
    with open_mlflow() as store:
        return Registry(store, "calibrant").overview()["versions"]
