"""Following a page of the manual as a reader would: its code blocks, in order, in one folder.

A `python` block is executed and an `sh` block goes to one Bash session. A `yaml` block is merged
into the folder's `params.yaml`, if it has one. A block under `<!-- not run: REASON -->` is skipped.
"""

import json
import os
import re
import signal
import subprocess
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from ruamel.yaml import YAML

from tests.pipeline.projects import Project, free_port

_BLOCK = re.compile(r"(<!-- not run: [^>]+ -->\n+)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_PORTS = re.compile(r"(?<=127\.0\.0\.1:)\d+|(?<=-port )\d+")
_STATE = "python -Sc 'import json, os; print(json.dumps([os.getcwd(), dict(os.environ)]))'"


def blocks(page, *languages):
    """The language and the code of each block that is to be run."""
    found = _BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(kind, code) for skipped, kind, code in found if kind in languages and not skipped]


class Reader:
    """A terminal and a Python session, which share a working directory and an environment."""

    def __init__(self, shell, folder, environment, scratch):
        self._shell, self._scratch = shell, scratch
        self._folder, self._environment = folder, environment
        self._names = {"__name__": __name__}
        self._ports = {"8000": environment["CALIBRANT_HTTP_PORT"]}
        self.log = scratch / "terminal.log"

    def follow(self, page):
        """Run every block, and return what the commands printed."""
        for language, code in blocks(page, "python", "sh", "yaml"):
            getattr(self, language)(code)
        return self.log.read_text()

    def python(self, code):
        with chdir(self._folder), patch.dict(os.environ, self._environment):
            exec(code, self._names)

    def sh(self, code):
        """Only the ports are changed, since those on the page may be in use."""
        code = _PORTS.sub(lambda port: self._ports.setdefault(port[0], str(free_port())), code)
        (script := self._scratch / "block.sh").write_text(code)
        self._shell.stdin.write(f"source '{script}' < /dev/null >> '{self.log}' 2>&1; {_STATE}\n")
        self._shell.stdin.flush()
        state = self._shell.stdout.readline()
        assert state and "Traceback" not in self.log.read_text(), f"{code}\n{self.log.read_text()}"
        folder, self._environment = json.loads(state)
        self._folder = Path(folder)

    def yaml(self, code):
        if (self._folder / "params.yaml").exists():
            for section, values in YAML(typ="safe").load(code).items():
                Project(self._folder).set(section, **values)


@contextmanager
def reading(folder, **variables):
    """A reader in a folder. Whatever its commands leave running is ended afterwards."""
    (scratch := folder.parent / "reader").mkdir()
    (scratch / ".curlrc").write_text('fail-with-body\nno-progress-meter\nnoproxy = "*"\n')
    variables |= {"CURL_HOME": str(scratch), "CALIBRANT_HTTP_PORT": str(free_port())}
    environment = Project(folder).environment | variables
    with subprocess.Popen(
        ["bash", "-e"],
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            yield Reader(shell, folder, environment, scratch)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
