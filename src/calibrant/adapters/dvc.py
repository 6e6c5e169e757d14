"""DVC, through its command line: one `Repo` cannot be shared between threads."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from ..core.errors import CalibrantError
from .system.console import BAD_INPUT, say
from .system.privacy import without_secrets

Graph = Mapping[str, set[str]]

_BOILERPLATE = re.compile(
    r"^(Running stage|> |Updating lock|Generating lock|To track|To enable|\s*(git add|dvc config)"
    r"|Use `dvc push`|Data and pipelines are up|Stage '.*' didn't change|Waiting for|\s*$)"
)


class StageError(CalibrantError):
    """A DVC command failed. The message is what it printed.

    Example:
        >>> from calibrant import orchestration
        >>> try:  # doctest: +SKIP
        ...     orchestration.reproduce("extract")
        ... except orchestration.StageError as error:
        ...     print("Fix the input." if error.is_bad_input else "Try again.")
    """

    @property
    def is_bad_input(self) -> bool:
        """Whether the stage exited with the status for bad input."""
        return bool(re.search(rf"exited with {BAD_INPUT}\b", str(self)))


def worth_retrying(task: Any, task_run: Any, state: Any) -> bool:
    """Prefect's retry condition: bad input would only fail again.

    Args:
        task: The task that failed. It is not used.
        task_run: Its run. It is not used.
        state: The failed state, which holds the error.

    Example:
        >>> from prefect import task  # doctest: +SKIP
        >>> from calibrant import orchestration
        >>> @task(retries=2, retry_condition_fn=orchestration.worth_retrying)  # doctest: +SKIP
        ... def stage(name):
        ...     orchestration.reproduce(name)
    """
    return not getattr(state.result(raise_on_failure=False), "is_bad_input", False)


def dvc(*arguments: str) -> str:
    """Run DVC in the working folder, waiting for its lock, and return what it printed."""
    command = [sys.executable, "-m", "dvc", "--wait-for-lock", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise StageError(
            f"dvc {' '.join(arguments)} failed:\n{without_secrets(done.stderr.strip())}"
        )
    if messages := _without_boilerplate(done.stderr):
        print("\n".join(messages), file=sys.stderr)
    return done.stdout


def reproduce(stage: str) -> None:
    """Run one stage if it has changed, and print its output.

    If it fails, this raises `StageError`.

    Args:
        stage: Its name in `dvc.yaml`. The stages before it are not run.

    Example:
        >>> from calibrant import orchestration
        >>> orchestration.reproduce("fit@temperature")  # doctest: +SKIP
    """
    if lines := _without_boilerplate(dvc("repro", "--single-item", stage)):
        say(*(f"[{stage}] {line}" for line in lines))


def stage_graph() -> dict[str, set[str]]:
    """Each stage of `dvc.yaml` with those that it depends on, in an order that can be run.

    Example:
        >>> from calibrant import orchestration
        >>> sorted(orchestration.stage_graph()["split"])  # doctest: +SKIP
        ['extract', 'fingerprint']
    """
    graph: dict[str, set[str]] = {}
    for line in dvc("dag", "--dot").splitlines():
        names = re.findall(r'"([^"]+)"', line)
        # A repository that the project has joined may have other pipelines.
        if not any(name.endswith(".dvc") or "dvc.yaml:" in name for name in names):
            for name in names:
                graph.setdefault(name, set())
            if len(names) == 2:
                graph[names[1]].add(names[0])
    return {name: graph[name] for name in TopologicalSorter(graph).static_order()}


def stale_stages(graph: Graph, just_run: str) -> set[str]:
    """The stages that have changed, and all that follow them.

    DVC always reports an `always_changed` stage, so the one that was `just_run` is left out.

    Args:
        graph: What `stage_graph` returned.
        just_run: The stage that has just been run.

    Example:
        >>> from calibrant import orchestration
        >>> orchestration.reproduce("fingerprint")  # doctest: +SKIP
        >>> graph = orchestration.stage_graph()  # doctest: +SKIP
        >>> stale = orchestration.stale_stages(graph, just_run="fingerprint")  # doctest: +SKIP
    """
    stale = set(json.loads(dvc("status", "--json", "dvc.yaml"))) - {just_run}
    for name, upstream in graph.items():
        if upstream & stale:
            stale.add(name)
    return stale & graph.keys()


def is_experiment() -> bool:
    """Whether `dvc exp run` started this stage."""
    return "DVC_EXP_BASELINE_REV" in os.environ


def track(path: Path) -> None:
    """Put a file or folder under DVC, so that its present contents can be restored."""
    dvc("add", str(path))


def push(*targets: str) -> None:
    """Upload some outputs to the default remote, if there is one."""
    if "core.remote=" in dvc("config", "--list"):
        dvc("push", *targets)


def _without_boilerplate(output: str) -> list[str]:
    return [line for line in output.splitlines() if not _BOILERPLATE.match(line)]
