"""DVC, through its command line: one `Repo` cannot be shared between threads."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from ..core.errors import CalibrantError
from ..system.console import BAD_INPUT, say

Graph = Mapping[str, set[str]]

_CHATTER = re.compile(
    r"^(Running stage|> |Updating lock|Generating lock|To track|To enable|\s*(git add|dvc config)"
    r"|Use `dvc push`|Data and pipelines are up|Stage '.*' didn't change|Waiting for|\s*$)"
)


class StageError(CalibrantError):
    """A DVC command failed. The message is what it printed."""

    @property
    def is_bad_input(self) -> bool:
        """Whether the stage exited as it does for bad input."""
        return bool(re.search(rf"exited with {BAD_INPUT}\b", str(self)))


def dvc(*arguments: str) -> str:
    """Run DVC in the working folder, waiting for its lock, and return what it printed."""

    command = [sys.executable, "-m", "dvc", "--wait-for-lock", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise StageError(f"dvc {' '.join(arguments)} failed:\n{done.stderr.strip()}")
    if remarks := _without_chatter(done.stderr):
        print("\n".join(remarks), file=sys.stderr)
    return done.stdout


def _without_chatter(output: str) -> list[str]:
    return [line for line in output.splitlines() if not _CHATTER.match(line)]


def reproduce(stage: str) -> None:
    """Run one stage if it has changed, and pass on what it says."""
    if lines := _without_chatter(dvc("repro", "--single-item", stage)):
        say(*(f"[{stage}] {line}" for line in lines))


def worth_retrying(task: Any, task_run: Any, state: Any) -> bool:
    """Prefect's retry condition: bad input would only fail again."""
    return not getattr(state.result(raise_on_failure=False), "is_bad_input", False)


def stage_graph() -> dict[str, set[str]]:
    """Each stage of `dvc.yaml` with those that it depends on, in an order that can be run."""
    graph: dict[str, set[str]] = {}
    for line in dvc("dag", "--dot").splitlines():
        names = re.findall(r'"([^"]+)"', line)
        if not any(name.endswith(".dvc") for name in names):
            for name in names:
                graph.setdefault(name, set())
            if len(names) == 2:
                graph[names[1]].add(names[0])
    return {name: graph[name] for name in TopologicalSorter(graph).static_order()}


def stale_stages(graph: Graph, just_run: str) -> set[str]:
    """The stages that have changed, and all that follow them.

    DVC always reports an `always_changed` stage, so the one that was `just_run` is left out.
    """
    stale = set(json.loads(dvc("status", "--json"))) - {just_run}
    for name, upstream in graph.items():
        if upstream & stale:
            stale.add(name)
    return stale & graph.keys()


def track(path: Path) -> None:
    """Put a file or folder under DVC, so that its present contents can be restored."""
    dvc("add", "--quiet", str(path))
