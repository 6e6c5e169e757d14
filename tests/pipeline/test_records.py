"""`explain` shows each decision, and `prune` keeps what that and serving need."""

import getpass
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import calibrant
from calibrant.adapters.project import pruning
from calibrant.adapters.project.sharing import locked_registry
from calibrant.adapters.store.opening import project_store
from calibrant.adapters.system.privacy import STORE_URL
from calibrant.model.bundle.saving import content_hash
from calibrant.serving import Service
from tests.pipeline.in_process import SHIFTED, run_watch, submit
from tests.pipeline.projects import eventually
from tests.synthetic import CLASSES, make_params, overconfident, predictions_table

LOGITS, LABELS = overconfident(300, 3, seed=7)
STEER = {"recalibrate": {"steer": True}, "registry": {"share_code": True}}


@pytest.fixture(autouse=True)
def project(run, folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("params.yaml").write_text("seed: 0\n")
    Path("stages").mkdir()
    Path("stages/conformalize.py").touch()


@pytest.fixture(params=["own", "postgresql"])
def any_store(request, monkeypatch):
    if request.param == "postgresql":
        monkeypatch.setenv(STORE_URL, request.getfixturevalue("postgres").new_database())


def one_row(answer, row):
    data = answer.as_data()
    own = {
        k: v[row]
        for k, v in data.items()
        if k not in ("version", "model_version", "ids", "classes")
    }
    return {"classes": data["classes"], **own}


def test_every_answer_is_shown_as_it_was_given_before_and_after_a_run(any_store, run):
    first_hash, ids = content_hash(Path("bundle")), ["other", "<a 'é'>"]
    with Service() as service:
        first = service.predict(LOGITS[:2], ids=ids)
        given = one_row(first, 1)
        first.prediction.accept[:] ^= True  # the caller's own copy
        service.label(ids[1:], ["spam"])
    run_watch()
    submit(SHIFTED, registry={"approval": "manual"})
    run("promote", 2, "--reason", "Reviewed. It is better at night.")
    with Service() as service:
        second = service.predict(LOGITS[1:2], ids=ids[1:])  # a retry, which another version gets
        service.label(ids[1:], ["eggs"])

    found = run("explain", ids[1], "--json")
    assert [one["answer"] for one in found] == [given, one_row(second, 0)]
    assert [(one["version"], one["bundle"], one["label"]) for one in found] == [
        (1, first_hash, "eggs"),
        (2, content_hash(Path("bundle")), "eggs"),
    ]
    assert [one["promotion"]["action"] for one in found] == ["gate", "promote"]
    assert {one["model_version"] for one in found} == {first.model_version}
    run_watch()
    shutil.rmtree("data")
    assert run("explain", ids[1], "--json") == found
    told = run("explain", ids[1])
    assert f"{getpass.getuser()}, a login name that is not authenticated" in told
    assert "Reviewed. It is better at night." in told
    assert calibrant.load("bundle").escalation.explain() in told

    with Service() as service:
        service.label(ids[1:], [None])
    assert [one["label"] for one in run("explain", ids[1], "--json")] == [None, None]
    assert "No row of 'calibrant' has the id 'x'" in run("explain", "x", exit_code=2)


def test_a_log_that_grows_between_runs_has_each_answer_once(run):
    with Service() as service:
        for count in (1, 2, 3):
            service.predict(LOGITS[:1], ids=["again"])
            eventually(lambda: not service.health()["rows_waiting"])
            run_watch()
            assert len(run("explain", "again", "--json")) == count
    assert [len(one.answers) for one in project_store().find("again")] == [1, 1, 1]


def test_a_folders_bundle_is_known_by_its_hash_and_a_files_row_has_no_answer(run):
    calibrant.fit(LOGITS, LABELS, classes=CLASSES, methods=["temperature"], max_error=0.4).save(
        "own"
    )
    for name in ("bundle", "own"):
        with Service(name) as service:
            service.predict(LOGITS[:1], ids=[name])
    run_watch("monday", predictions_table(5))
    [registered], [own], [filed] = (run("explain", i, "--json") for i in ("bundle", "own", "row3"))
    assert (registered["version"], registered["bundle"]) == (1, content_hash(Path("bundle")))
    assert (own["version"], own["promotion"], own["bundle"]) == (
        None,
        None,
        content_hash(Path("own")),
    )
    assert (filed["answer"], filed["bundle"]) == (None, None) and filed["label"] in CLASSES
    assert "only its scores were logged" in run("explain", "row3")


def a_day(day):
    with Service() as service:
        answer = service.predict(LOGITS + day, ids=[f"{day}-{row}" for row in range(300)])
        service.label(answer.ids, np.array(CLASSES)[LABELS])
    run_watch(**STEER)


def versions(run):
    return [one["version"] for one in run("status", "--json")["versions"]]


def test_prune_keeps_what_serves_can_be_rolled_back_to_or_answered_a_kept_row(any_store, run):
    for day in range(6):
        a_day(day)
    time.sleep(1)  # a version's time is in whole seconds
    moment = time.time()
    with Service("models:/calibrant/3") as behind:
        behind.predict(LOGITS[:1], ids=["read"])
    run_watch()
    with Service("models:/calibrant/2") as behind:
        behind.predict(LOGITS[:1], ids=["unread"])
    files, everything = set(Path("mlruns").rglob("*.*")), [*range(1, 8)]

    plan = pruning.prune_project(make_params(), moment, rollbacks=1, dry_run=True)
    assert (plan.rows, plan.deleted, len(plan.check_runs)) == (1800, [4, 5], 6)
    assert "Keeping each version that answered rows that are kept: 2 to 3." in list(
        plan.describe(False)
    )
    assert run("prune", "--older-than", "1d", "--json")["versions"] == []
    assert run("prune", "--older-than", "0s", "--dry-run", "--json")["rows"] == 1801
    assert versions(run) == everything and set(Path("mlruns").rglob("*.*")) == files

    pruning.prune_project(make_params(), moment, rollbacks=1, dry_run=False)
    assert versions(run) == [1, 2, 3, 6, 7]
    assert len(list(Path("mlruns").rglob("monitor.html"))) == 1
    assert len(list(Path("mlruns").rglob("MLmodel"))) == 5
    assert [run("explain", i, "--json")[0]["version"] for i in ("read", "unread")] == [3, 2]
    run("explain", "0-0", exit_code=2)
    with locked_registry(make_params()) as registry:
        assert registry.get(6).parent == 3
    assert run("rollback", "--json")["champion"] == 6
    a_day(9)
    assert run("status", "--json")["champion"] == 8


def test_prune_leaves_the_logs_that_no_run_has_read(run):
    with Service() as service:
        service.label(service.predict(LOGITS).ids, np.array(CLASSES)[LABELS])
    run("prune", "--older-than", "0s")
    run_watch()
    assert [counts[:2] for counts in project_store().counts().values()] == [(300, 300)]


def test_prune_needs_an_age_that_outlasts_the_labels(run):
    assert "Give --older-than" in run("prune", exit_code=2)
    assert "--older-than: It must be a number and a unit" in run(
        "prune", "--older-than", "3m", exit_code=2
    )
    Path("params.yaml").write_text("monitor: {mature_after: 60d}")
    assert "must exceed monitor.mature_after" in run("prune", "--older-than", "30d", exit_code=2)


@pytest.mark.slow
def test_an_online_update_stores_no_code_and_still_loads_without_calibrant():
    a_day(0)
    assert len(list(Path("mlruns").rglob("code"))) == 1
    code = """
import sys, mlflow
sys.modules["calibrant"] = None
print(mlflow.pyfunc.load_model("models:/calibrant/2").predict([[0.0, 2, 1]])["confidence"][0])
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    expected = calibrant.load("models:/calibrant/2").predict([[0.0, 2, 1]]).confidence[0]
    assert float(printed) == expected
