"""`dvc repro` with DVC and the stages in this process, which spares a start-up for each stage."""

import os
import runpy
import sys
from contextlib import chdir
from unittest.mock import patch

from dvc.repo import Repo

from calibrant.adapters.reports import plots

ALWAYS_RUN = {"fingerprint", "register"}


def repro(project, *targets):
    """The stages that ran, leaving out the two that always do. Plots are not rendered."""
    ran = set()

    def run_stage(stage, **_):
        _python, _m, module, *arguments = stage.cmd.split()
        with patch.object(sys, "argv", [module, *arguments]):
            runpy.run_path(module.replace(".", "/") + ".py", run_name="__main__")
        ran.add(stage.name)

    with (
        chdir(project.folder),
        patch.dict(os.environ, project.environment),
        patch("dvc.stage.run.cmd_run", run_stage),
        patch.object(plots, "as_png", lambda *_, **__: b"unrendered"),
        Repo() as repository,
    ):
        repository.reproduce(list(targets) or None)
    return ran - ALWAYS_RUN
