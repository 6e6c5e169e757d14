"""Real projects in temporary folders, driven through their commands."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sysconfig
import time
import urllib.error
import urllib.request
from contextlib import chdir, contextmanager, suppress
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML
from typer.testing import CliRunner

from calibrant import cli
from calibrant.adapters.project.fingerprints import model_id
from calibrant.adapters.store.local import open_store
from calibrant.adapters.system.packages import LIBRARY
from calibrant.config import load_params
from tests.synthetic import predictions_table, stored_rows


class Project:
    def __init__(self, folder, scripts=None):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        path = os.pathsep.join([str(scripts or sysconfig.get_path("scripts")), os.defpath])
        self.environment = os.environ | {
            "PATH": path,
            "PREFECT_HOME": str(folder.parent / "prefect"),
            "DVC_SITE_CACHE_DIR": str(folder.parent / "dvc"),
        }

    @classmethod
    def small(cls, folder, scripts=None):
        """A project on a predictions file, with the fewest methods that give a choice."""
        project = cls(folder, scripts)
        predictions_table(3000).to_csv(folder.parent / "scores.csv", index=False)
        project.ask("init . --predictions ../scores.csv")
        project.set("fit", methods={"temperature": {}})
        project.set("decisions", max_error=0.2)
        return project

    def copy(self, folder):
        """The same project elsewhere, for a test to change."""
        shutil.copytree(self.folder, folder)
        return type(self)(folder)

    def own_library(self):
        """Make the project's commands run a copy of the library, whose code a test may edit."""
        library = shutil.copytree(LIBRARY, self.folder.parent / "library" / "calibrant")
        self.environment |= {"PYTHONPATH": str(library.parent), "PYTHONDONTWRITEBYTECODE": ""}
        return library

    def start(self, command, output=subprocess.PIPE):
        return subprocess.Popen(
            shlex.split(command),
            cwd=self.folder,
            env=self.environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, command, exit_code=0):
        process = self.start(command)
        output, _ = process.communicate()
        assert process.returncode == exit_code, output
        assert not re.search(r"Traceback|\wWarning: ", output), output
        return output

    def ask(self, command):
        """What a `calibrant` command prints. It runs in this process, to spare its imports."""
        with chdir(self.folder), patch.dict(os.environ, self.environment):
            result = CliRunner().invoke(cli.app, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def repro(self, *options):
        """The stages that ran, leaving out the two that always do."""
        output = self.run(" ".join(["dvc repro", *options]))
        return set(re.findall(r"Running stage '(.+)'", output)) - {"fingerprint", "register"}

    def set(self, section, **values):
        yaml, path = YAML(), self.folder / "params.yaml"
        params = yaml.load(path)
        params[section].update(values)
        yaml.dump(params, path)

    def status(self):
        return json.loads(self.ask("status --json"))

    def store(self):
        with chdir(self.folder):
            return open_store(self.folder)

    def stored_rows(self):
        with chdir(self.folder):
            return stored_rows(open_store(), model_id(load_params()))

    def read_json(self, name):
        return json.loads((self.folder / name).read_text())

    @contextmanager
    def serving(self, command, url):
        log = self.folder.parent / f"{command.split()[0]}.log"  # a pipe would fill, and block it
        with log.open("a") as output:
            process = self.start(command, output)
        try:
            while True:
                assert process.poll() is None, log.read_text()
                with suppress(OSError), urllib.request.urlopen(url, timeout=5):
                    break
                time.sleep(0.3)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 15)
            process.communicate()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def call(url, body=None, **headers):
    """The status and the JSON of an answer. A body that is not bytes is sent as JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **headers})
    try:
        with urllib.request.urlopen(request, timeout=120) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def samples(metrics):
    """Each value, by its name and its labels' values in the order of their names."""
    return {
        (one.name, *(value for _, value in sorted(one.labels.items()))): one.value
        for family in text_string_to_metric_families(metrics)
        for one in family.samples
    }


def scrape(url, **headers):
    with urllib.request.urlopen(urllib.request.Request(f"{url}/metrics", None, headers)) as answer:
        return samples(answer.read().decode())


def eventually(find, seconds=180):
    """What `find` gives, once that is true. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.1)
    return found
