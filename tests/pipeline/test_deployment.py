"""The files in deploy/. No container engine is assumed, so their commands run on loopback."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack, chdir

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ruamel.yaml import YAML

import calibrant
from calibrant.serving import Service
from tests import postgres as postgresql
from tests.pipeline.in_process import InProcess
from tests.pipeline.projects import Project, call, eventually, free_port, samples, scrape
from tests.synthetic import CLASSES, ROOT, make_bundle, overconfident

DEPLOY, TOKEN = ROOT / "deploy", {"Authorization": "Bearer a-long-token"}
COMPOSE = YAML(typ="safe").load(DEPLOY / "compose.yaml")["services"]
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="there is no promtool")


@pytest.fixture
def metrics(tmp_path):
    make_bundle().save(tmp_path / "bundle")
    with Service(tmp_path / "bundle", tmp_path / "logs") as service:
        service.predict([[9, 0, 0]])
        service.answerer.metrics.count_request("/predict", 200, 0.001)
        return service.metrics()


def test_the_alert_rules_use_only_metrics_that_exist_and_the_manual_lists_those(metrics):
    names = {key[0] for key in samples(metrics) if key[0].startswith("calibrant_")}
    assert set(re.findall(r"calibrant_\w+", (DEPLOY / "alerts.yml").read_text())) <= names
    manual = (ROOT / "docs/operations.md").read_text()
    for name in names:
        assert re.sub("_(created|bucket|sum|count)$", "", name) in manual


@needs_promtool
def test_promtool_accepts_the_metrics_and_the_rules_fire_when_they_should(metrics):
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    subprocess.run(["promtool", "check", "rules", DEPLOY / "alerts.yml"], check=True)
    cases = ROOT / "tests/pipeline/alert_cases.yml"
    subprocess.run(["promtool", "test", "rules", cases], check=True)


def test_the_images_context_has_all_that_the_package_is_built_from():
    ignore = (DEPLOY / "Dockerfile.dockerignore").read_text()
    built_from = re.findall(r'^"(.+)" = "calibrant/', (ROOT / "pyproject.toml").read_text(), re.M)
    assert built_from and set(re.findall("^!(.+)", ignore, re.M)) >= {*built_from, "src"}


class Deployment:
    """Each container is a process with an empty folder of its own, and the files' variables."""

    def __init__(self, folder, source, postgres, prefect):
        self.folder, self.prefect, self.count, self.mlflow = folder, prefect, 0, free_port()
        self.local = {
            r"calibrant:\$\{POSTGRES_PASSWORD:\?\}@postgres:5432/calibrant": (
                postgres.url().partition("//")[2]
            ),
            r"\$\{CALIBRANT_PROJECT:\?\}": "project",
            r"\$\{CALIBRANT_TOKEN:\?\}": "a-long-token",
            r"\$\{CALIBRANT_WEBHOOK:-\}": "",
            r"//mlflow:": "//127.0.0.1:",
            r"0\.0\.0\.0": "127.0.0.1",
            r"\b5000\b": str(self.mlflow),
            r" /artifacts": f" {folder}/artifacts",
            r" /project": f" {source}",
        }

    def localised(self, text, port=8000):
        for pattern, local in (self.local | {r"\b8000\b": str(port)}).items():
            text = re.sub(pattern, local, text)
        return text

    def container(self, name, port=8000):
        self.count += 1
        box = Project(self.folder / f"{name}-{self.count}")
        variables = dict(re.findall(r"(\w+)=(\S+)", re.search("^ENV .*", DOCKERFILE, re.M)[0]))
        variables |= COMPOSE[name]["environment"]
        box.environment |= self.prefect | {k: self.localised(v, port) for k, v in variables.items()}
        default = " ".join(re.findall(r'"(\w+)"', re.search("^CMD .*", DOCKERFILE, re.M)[0]))
        return box, self.localised(COMPOSE[name].get("command", default))

    def start(self, stack, name, port):
        box, command = self.container(name, port)
        url = f"http://127.0.0.1:{port}"
        process = stack.enter_context(box.serving(command, f"{url}/health"))
        box.run(self.localised(COMPOSE[name]["healthcheck"]["test"], port))
        return url, process

    def flow(self):
        box, command = self.container("flow")
        return box.start(command)


def requests_of(day, temperature):
    """Ten requests of 200 rows, each with its labels."""
    logits, labels = overconfident(2000, 3, temperature=temperature, seed=day)
    for rows in np.arange(2000).reshape(10, -1):
        ids = [f"{day}-{row}" for row in rows]
        yield (
            {"ids": ids, "logits": logits[rows].tolist(), "times": [1.7e9 + day] * len(rows)},
            {"ids": ids, "labels": np.array(CLASSES)[labels[rows]].tolist()},
        )


def ended(flow):
    output, _ = flow.communicate()
    assert flow.returncode == 0, output
    return output


@pytest.mark.release
def test_replicas_and_flows_that_share_no_folder_survive_kills_and_match_one_machine(
    first_run, prefect, tmp_path, monkeypatch
):
    source, days = tmp_path / "source", [list(requests_of(1, 2.5)), list(requests_of(2, 12))]
    state = shutil.ignore_patterns("mlflow.db", "mlruns", ".calibrant", "cache", "build", "models")
    shutil.copytree(first_run.folder, source, ignore=state)
    Project(source).set("recalibrate", steer=False)

    def predict(url, body):
        status, answer = call(f"{url}/predict", body, **TOKEN)
        assert status == 200, answer

    def label(url, body):
        return call(f"{url}/labels", body, **TOKEN)[0]

    def settle(version):
        for url in urls:
            eventually(lambda u=url: call(f"{u}/health", **TOKEN)[1]["version"] == version)
            eventually(lambda u=url: not call(f"{u}/health", **TOKEN)[1]["rows_waiting"])

    with ExitStack() as stack:
        postgres = stack.enter_context(postgresql.running())
        site = Deployment(tmp_path, source, postgres, prefect)
        registry, _ = site.start(stack, "mlflow", site.mlflow)
        assert (
            call(
                f"{registry}/api/2.0/mlflow/registered-models/search", Host=f"mlflow:{site.mlflow}"
            )[0]
            == 200
        )
        assert "Version 1 of project is the champion" in ended(site.flow())
        urls, processes = map(
            list, zip(*(site.start(stack, "service", free_port()) for _ in "ab"), strict=True)
        )

        # Each replica is killed the moment that it has acknowledged the other's labels.
        for turn, (rows, labels) in enumerate(days[0]):
            scoring, labelling = turn % 2, 1 - turn % 2
            predict(urls[scoring], rows)
            if is_killed := turn in (3, 6):
                settle(version=1)
            assert label(urls[labelling], labels) == 200
            if is_killed:
                os.killpg(processes[labelling].pid, signal.SIGKILL)
                urls[labelling], processes[labelling] = site.start(stack, "service", free_port())
        settle(version=1)
        outputs = list(map(ended, [site.flow(), site.flow()]))
        assert sum("No shift in 2,000 rows and 2,000 labels" in one for one in outputs) == 1

        for turn, (rows, labels) in enumerate(days[1]):
            if turn == 4:
                postgres.kill()
            predict(urls[turn % 2], rows)
            assert label(urls[1 - turn % 2], labels) == (200 if turn < 4 else 503)
        assert scrape(urls[0], **TOKEN)["calibrant_store_up",] == 0
        postgres.start()
        assert {label(urls[0], labels) for _, labels in days[1][3:]} == {200}  # one of them twice
        settle(version=1)

        killed = site.flow()
        next(line for line in killed.stdout if "Refitting on the latest" in line)
        os.killpg(killed.pid, signal.SIGKILL)
        killed.communicate()
        assert "Version 2 is the new champion" in ended(site.flow())
        settle(version=2)

        operator, _ = site.container("flow")
        shutil.copytree(source, operator.folder, dirs_exist_ok=True)
        status = operator.status()
        [model] = status["models"].values()
        assert (model["rows"], model["labels"], status["unmatched_labels"]) == (4000, 4000, 0)
        assert any("was killed" in entry["text"] for entry in status["history"])
        assert "by version 1 of project" in operator.ask("explain 2-1999")
        assert "reproduced to the byte" in operator.ask("reproduce 2")
        assert "Deleted 4,000 rows" in operator.ask("prune --older-than 0s")
        assert not list(tmp_path.glob("service-*/*"))
        with monkeypatch.context() as patch:
            patch.setenv("MLFLOW_TRACKING_URI", registry)
            shared = calibrant.load("models:/project@champion")

    alone = InProcess(first_run.copy(tmp_path / "project").folder)
    alone.set("recalibrate", steer=False)
    with chdir(alone.folder):
        for day in days:
            with Service() as service:
                for rows, labels in day:
                    service.predict(**rows)
                    service.label(**labels)
            alone.run("python -m flows.recalibrate")
        single = calibrant.load("models:/project@champion")
    assert alone.status()["champion"] == status["champion"] == 2
    ours, theirs = (one.predict(overconfident(1000, 3, 12)[0]) for one in (shared, single))
    assert_allclose(ours.probabilities, theirs.probabilities, atol=1e-6)
    assert (ours.sets == theirs.sets).all() and (ours.accept == theirs.accept).all()


@pytest.mark.release
def test_another_clone_pulls_a_refits_window(first_run, prefect, tmp_path):
    project = first_run.copy(tmp_path / "project")
    project.environment |= prefect
    project.run(f"dvc remote add -d team {tmp_path}/remote")
    with chdir(project.folder), Service() as service:
        for rows, labels in requests_of(2, 12):
            service.predict(**rows)
            service.label(**labels)
    assert "Refitting on the latest" in project.run("python -m flows.recalibrate")
    project.run("git add -A")
    project.run("git -c user.name=test -c user.email=test@example.invalid commit -m Refit")
    project.run(f"git clone . {tmp_path}/clone")
    (clone := Project(tmp_path / "clone")).run("dvc pull")
    [window] = (clone.folder / "data/window").iterdir()
    assert window.read_bytes() == (project.folder / "data/window" / window.name).read_bytes()
    assert clone.repro("conformalize") == set()
