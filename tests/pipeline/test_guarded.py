"""The guard and labelled samples in a project: its service, registry, store and status."""

import json
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import calibrant
from calibrant.adapters.system.privacy import WEBHOOK
from calibrant.serving import Service, guards
from calibrant.serving import service as service_module
from tests.pipeline.in_process import run_watch, submit
from tests.pipeline.projects import eventually
from tests.synthetic import overconfident, predictions_table

GUARDED = {"decisions": {"max_error": 0.15, "guard": True}}
USUAL = overconfident(600, 3, seed=7)[0]


@pytest.fixture(autouse=True)
def project(run, folder, webhook, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv(WEBHOOK, webhook.url)
    monkeypatch.setattr(service_module, "_WRITE_EVERY", 0.05)
    Path("params.yaml").write_text("seed: 0\n")
    Path("stages").mkdir()
    Path("stages/conformalize.py").touch()


def notices(run):
    return [one["kind"] for one in run("status", "--json")["notices"]]


def test_a_trip_reaches_the_answers_health_the_webhook_and_status_and_so_does_its_end(run, webhook):
    assert submit(**GUARDED) == (2, "champion")
    with Service() as service:
        assert service.predict(USUAL).prediction.accept.any() and service.health()["guard"] == "on"
        answers = [service.predict([row - 20]).as_data() for row in USUAL[:30]]
        assert not answers[0]["guarded"][0] and all(one["guarded"][0] for one in answers[10:])
        assert not any(one["accept"][0] for one in answers[10:]) and json.dumps(answers)
        health = service.health()
        assert (health["status"], health["guard"]) == ("degraded", "tripped")
        eventually(lambda: webhook.posts)
        assert "guard" in notices(run)
        assert service.predict(USUAL).prediction.accept.any() and service.health()["status"] == "ok"
    assert [post["event"] for post in webhook.posts] == ["guard", "guard resumed"]
    assert "guard" not in notices(run)
    served = mlflow.pyfunc.load_model("models:/calibrant@champion")
    assert served.predict(USUAL)["accept"].any() and not served.predict(USUAL - 20)["accept"].any()


def test_a_project_that_has_not_opted_in_is_warned_and_still_accepts(webhook):
    with Service() as service:
        answer = service.predict(USUAL - 20)
        assert answer.prediction.guarded.all() and answer.prediction.accept.any()
        assert "decisions.guard" in answer.warnings[0]
        assert (service.health()["status"], service.health()["guard"]) == ("ok", "off")
    assert not webhook.posts


def test_a_guard_that_keeps_tripping_is_announced_less_often():
    guard, events = guards._Guard(), []
    for second in range(3600):
        guard.cusum.is_tripped = second % 20 < 10
        guard.cusum.trips += second % 20 == 0
        events += (event for event, _ in guard.news(second))
    assert events == ["guard", "guard resumed", "guard"]
    assert [event for event, _ in guard.news(4000)] == ["guard resumed"]


def test_after_a_trip_in_a_batch_job_a_labelled_sample_clears_the_drift(run, webhook):
    submit(**GUARDED)
    table = predictions_table(3000, seed=2, prefix="new")
    table[table.filter(like="logit").columns] -= 20
    table.drop(columns="label").to_csv("new.csv", index=False)
    assert run("predict", "new.csv", "-o", "out.csv", "--json")["accepted"] == 0
    assert webhook.posts[0]["event"] == "guard" and "guard" in notices(run)
    assert "guard holds rows back" in run_watch("new", pd.read_csv("new.csv"), **GUARDED)[1]

    run("sample", "new.csv", "-n", 600, "-o", "chosen.csv")
    chosen = pd.read_csv("chosen.csv").merge(table[["id", "label"]])
    assert run_watch("chosen", chosen, **GUARDED)[1] is None
    assert len(calibrant.load("models:/calibrant@champion").baseline.regimes_) == 2
    assert "guarded" not in run("predict", "new.csv", "-o", "out.csv").splitlines()[-1]
    assert pd.read_csv("out.csv")["accept"].mean() > 0.5
    assert "guard" not in notices(run)
    assert "reproduced to the byte" in run("reproduce", 3)
