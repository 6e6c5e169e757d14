"""`calibrant serve` over HTTP, following a real MLflow server."""

import os
import signal
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from calibrant.serving.schemas import PredictAnswer
from tests.pipeline.projects import Project, call, eventually, free_port, scrape
from tests.synthetic import CLASSES, make_bundle, overconfident

ROW, TOKEN = [[9.0, 0, 0]], {"Authorization": "Bearer a-long-token"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    project, port = Project(tmp_path_factory.mktemp("serve") / "folder"), free_port()
    make_bundle().save(project.folder / "bundle")
    url = f"http://127.0.0.1:{port}"
    settings = {"MODEL": "bundle", "HTTP_PORT": port, "MAX_MB": 1, "ALLOWED_HOSTS": "proxy:80, b"}
    project.environment |= {f"CALIBRANT_{key}": str(value) for key, value in settings.items()}
    with project.serving("calibrant serve", f"{url}/health"):
        yield url


@pytest.mark.parametrize("rows", [3, 5000])
def test_it_gives_the_bundles_answer_as_its_schema_says(server, rows):
    logits = overconfident(rows, 3)[0]
    status, answer = call(f"{server}/predict", {"logits": logits.tolist(), "ids": [*range(rows)]})
    expected = make_bundle().predict(logits)
    optional = {"warnings", "priority", "defer"}
    assert status == 200 and answer.keys() == PredictAnswer.model_fields.keys() - optional
    assert PredictAnswer(**answer).ids[:2] == ["0", "1"] and answer["classes"] == list(CLASSES)
    assert_allclose(answer["probabilities"], expected.probabilities)
    assert (answer["label"], answer["sets"]) == (expected.label_names, expected.set_names)


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        ("predict", {"logit": ROW}, "Unknown field 'logit'. Did you mean 'logits'?"),
        ("predict", [{"logits": ROW[0]}, {"logit": ROW[0]}], "body: "),
        ("predict", {"logits": [ROW[0], [1, "2", 3]]}, "logits[1][1]: "),
        ("predict", {"logits": [ROW[0], [1, 2]]}, "logits: "),
        ("predict", {"logits": [[1, 2]]}, "logits: scores have 2 columns, but the fit saw 3"),
        ("predict", {"logits": []}, "logits: "),
        ("predict", b'{"logits": [[NaN, 0, 1]]}', "logits hold nan at row 0"),
        ("predict", b"[" * 100_000, "body: Invalid JSON"),
        ("predict", {"logits": [0] * 100_001}, "logits: List should have at most 100000"),
        ("predict", {}, "Give the scores once"),
        ("predict", {"probabilities": [[0.5, 0.5, 0]]}, "probabilities: "),
        ("predict", {"logits": ROW, "ids": ["a", "b"]}, "ids must have one value per row"),
        ("predict", {"logits": ROW * 2, "ids": ["a", "a"]}, "ids, row 1: the id 'a' is already at"),
        ("predict", {"logits": ROW, "ids": [" "]}, "ids, row 0"),
        ("predict", {"logits": ROW, "ids": ["a" * 999]}, "ids[0]: "),
        ("predict", {"logits": ROW, "ids": [10**4000]}, "ids, row 0: It is over 200"),
        ("predict", {"logits": ROW, "times": ["soon"]}, "times, row 0: Give ISO 8601"),
        ("labels", {"ids": ["a"], "labels": [""]}, "or null to withdraw"),
        ("predict", {"logits": ROW, "alpha": 0.3}, "alpha 0.3 was not fitted"),
        ("labels", {"ids": ["a"], "labels": ["hm"]}, "labels, row 0: Unknown label 'hm'"),
        ("labels", {"ids": ["a"], "labels": []}, "labels must have one value per row"),
        ("labels", {"labels": ["ham"]}, "ids: Field required"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_names_its_field_and_logs_nothing(server, route, body, said):
    def logged():
        health = call(f"{server}/health")[1]
        return health["rows_logged"] + health["rows_waiting"] + health["labels_logged"]

    before, (status, answer) = logged(), call(f"{server}/{route}", body)
    assert status == 400 and said in answer["detail"] and logged() == before


@pytest.mark.parametrize(("sent", "declared"), [(0, 2**30), (2**22, 2**22)])
def test_an_oversized_body_is_refused_whether_or_not_it_is_sent(server, sent, declared):
    status, answer = call(f"{server}/predict", b" " * sent, **{"Content-Length": str(declared)})
    assert status == 413 and "--max-mb" in answer["detail"]


def test_another_sites_page_cannot_post_through_the_users_browser(server):
    labels = {"ids": ["a"], "labels": ["ham"]}
    assert call(f"{server}/labels", labels, Origin="https://example.com")[0] == 401
    assert call(f"{server}/labels", labels, Origin=server) == (200, {"labels": 1})


def test_with_no_token_it_answers_only_to_its_own_names(server):
    assert call(f"{server}/health", Host="rebound.example")[0] == 403
    assert call(f"{server}/predict", {"logits": ROW}, Host="[")[0] == 403
    assert call(f"{server}/predict", {"logits": ROW}, Host="Proxy:8080")[0] == 200
    assert call(f"{server}/predict", {"logits": ROW}, Origin="http://[")[0] == 401


@pytest.mark.parametrize("route", ["health", "ready"])
def test_a_balancer_may_probe_with_head(server, route):
    with urllib.request.urlopen(urllib.request.Request(f"{server}/{route}", method="HEAD")) as got:
        assert (got.status, got.read()) == (200, b"")


def test_the_metrics_count_requests_and_decisions(server):
    before, logits = scrape(server), overconfident(50, 3)[0]
    accepted = sum(call(f"{server}/predict", {"logits": logits.tolist()})[1]["accept"])
    call(f"{server}/predict", {})
    call(f"{server}/no/such/route")
    gained = {key: value - before.get(key, 0) for key, value in scrape(server).items()}
    assert 0 < accepted < 50
    assert gained["calibrant_decisions_total", "accept", ""] == accepted
    assert gained["calibrant_decisions_total", "review", ""] == 50 - accepted
    for labels in (("/predict", "200"), ("/predict", "400"), ("other", "404")):
        assert gained["calibrant_requests_total", *labels] == 1
    assert gained["calibrant_request_duration_seconds_count", "/predict"] == 2


@pytest.mark.slow
def test_after_sigterm_it_is_not_ready_but_answers_while_it_drains(tmp_path):
    project, url = Project(tmp_path / "folder"), f"http://127.0.0.1:{(port := free_port())}"
    make_bundle().save(project.folder / "bundle")
    project.environment["CALIBRANT_TOKEN"] = "a-long-token"
    command = f"calibrant serve --model bundle --port {port} --drain 600 --keep-alive 1"
    with project.serving(command, f"{url}/ready") as server:
        assert call(f"{url}/metrics")[0] == 401
        with socket.create_connection(("127.0.0.1", port), timeout=60) as idle:
            idle.sendall(b"HEAD /health HTTP/1.1\r\nHost: any\r\n\r\n")
            assert b"200 OK" in b"".join(iter(lambda: idle.recv(999), b""))  # until it is closed
        server.terminate()
        eventually(lambda: call(f"{url}/ready")[0] == 503)
        assert call(f"{url}/predict", {"logits": ROW}, **TOKEN)[0] == 200
        server.terminate()
        assert server.wait() == 0
    assert len(pd.read_parquet(project.folder / "data/incoming")) == 1


def test_the_routes_are_described_on_a_page_that_works_offline(server):
    schema = call(f"{server}/openapi.json")[1]
    assert schema["paths"].keys() == {"/predict", "/labels", "/health", "/ready", "/metrics"}
    with urllib.request.urlopen(f"{server}/docs") as answer:
        page = answer.read().decode()
    assert "raw logits of spam, ham, eggs" in page and "<script" not in page


def test_any_other_address_needs_a_token(run):
    assert "Set CALIBRANT_TOKEN" in run("serve", "--host", "0.0.0.0", exit_code=2)


@pytest.mark.release
def test_under_load_it_follows_the_champion_outlives_the_registry_and_loses_no_row(
    first_run, prefect, tmp_path
):
    project = first_run.copy(tmp_path / "project")
    (project.folder / "mlflow.db").unlink()
    registry, port, answers, done = free_port(), free_port(), [], threading.Event()
    url, store = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{registry}"
    mlflow = (
        f"mlflow server --host 127.0.0.1 --port {registry} --workers 1 --backend-store-uri "
        f"sqlite:///{tmp_path}/shared.db --artifacts-destination {tmp_path}/artifacts"
    )
    project.environment |= prefect | {
        "MLFLOW_TRACKING_URI": store,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "CALIBRANT_TOKEN": "a-long-token",
    }

    def load():
        while not done.wait(0.05):
            status, answer = call(f"{url}/predict", {"logits": ROW}, **TOKEN)
            assert status == 200, answer
            answers.append((answer["ids"][0], answer["version"]))

    with ExitStack() as stack:
        tracking = stack.enter_context(project.serving(mlflow, f"{store}/health"))
        project.run("dvc repro register")
        server = stack.enter_context(
            project.serving(f"calibrant serve --port {port}", f"{url}/health")
        )
        assert call(f"{url}/predict", {"logits": ROW}, Authorization="Bearer wrong")[0] == 401
        assert call(f"{url}/health")[1] == {"status": "ok"}
        pool = stack.enter_context(ThreadPoolExecutor(2))
        stack.callback(done.set)
        loads = [pool.submit(load) for _ in range(2)]

        project.set("conformal", alpha=0.05)
        assert "Version 2 of project is the champion" in project.run("dvc repro register")
        eventually(lambda: answers[-1][1] == 2)
        os.killpg(tracking.pid, signal.SIGKILL)
        tracking.wait()
        eventually(lambda: call(f"{url}/health")[1]["status"] == "degraded")
        count = len(answers)
        eventually(lambda: len(answers) > count + 5)

        stack.enter_context(project.serving(mlflow, f"{store}/health"))
        project.run("calibrant rollback")
        eventually(lambda: answers[-1][1] == 1)
        done.set()
        assert [one.result() for one in loads] == [None, None]
        server.terminate()
        assert server.wait() == 0
        logged = pd.concat(map(pd.read_parquet, project.folder.glob("data/incoming/*")))
        assert sorted(zip(logged["id"], logged["version"], strict=True)) == sorted(answers)
        project.run("python -m flows.recalibrate", exit_code=int(len(answers) >= 200))
    assert len(project.stored_rows()) == len(answers)
    assert not (project.folder / "mlflow.db").exists()
