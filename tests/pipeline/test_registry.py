"""The registry and the watch, on a real MLflow store, with the stages' code run in this process."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import calibrant
from calibrant import InputError
from calibrant.adapters.project.refitting import reproduces
from calibrant.adapters.project.watching import Watch
from calibrant.adapters.registry.connection import open_mlflow
from calibrant.adapters.registry.lookup import registered_bundle
from calibrant.adapters.registry.registry import Registry, open_registry
from calibrant.adapters.store.local import migrate_store, open_store
from calibrant.config import Params
from calibrant.core.errors import RegistryError
from calibrant.core.persistence import digest
from calibrant.engine.loop.step import Action
from calibrant.pipeline import registering
from tests.pipeline.in_process import ROWS, SHIFTED, run_watch, submit, versions_now
from tests.pipeline.projects import Project, call, free_port
from tests.synthetic import (
    CLASSES,
    ROOT,
    as_rows,
    make_params,
    predictions_table,
    rare_events,
    stored_rows,
)

CHAMPION = "models:/calibrant@champion"
pytestmark = pytest.mark.usefixtures("folder")
LOGITS = ROWS.logits[:20]


def test_the_run_has_its_params_metrics_plots_and_methods_and_no_pickle(folder):
    with open_mlflow() as store:
        runs = {
            run.info.run_name: run
            for run in store.client.search_runs([store.experiment("calibrant")])
        }
        [main] = (runs.pop(name) for name in list(runs) if name.startswith("v1: ECE "))
        files = {item.path for item in store.client.list_artifacts(main.info.run_id)}
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {main.info.run_id}
    assert runs["temperature"].data.metrics["cv.nll"] < runs["identity"].data.metrics["cv.nll"]
    assert runs["temperature"].data.metrics["cv.ece"] < runs["identity"].data.metrics["cv.ece"]
    assert "cv.error" not in (scores := runs["identity"].data.metrics)
    assert 0 < scores["cv.excess_loss_standard_error"] < scores["cv.excess_loss"]
    assert main.data.params["conformal.alpha"] == "0.1"
    assert main.data.metrics["calibrated.ece"] < main.data.metrics["uncalibrated.ece"]
    assert files >= {"model", "plots", "report.html"}
    assert not list(folder.rglob("*.pkl"))


def test_the_registered_model_gives_the_bundles_numbers():
    model, expected = mlflow.pyfunc.load_model(CHAMPION), calibrant.load("bundle").predict(LOGITS)
    named = pd.DataFrame(LOGITS, columns=[f"logit_{name}" for name in CLASSES]).iloc[:, ::-1]
    for given in (
        LOGITS,
        LOGITS.astype(float),
        {"logits": LOGITS},
        named,
        pd.DataFrame({"logits": list(LOGITS)}),
    ):
        answer = model.predict(given)
        assert_array_equal(answer["probabilities"], expected.probabilities)
        assert_array_equal(answer["accept"], expected.accept)
        assert (answer["label"], answer["sets"]) == (expected.label_names, expected.set_names)


def test_load_takes_a_registered_model_and_leaves_mlflows_own_settings_alone(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    mlflow.set_tracking_uri(None)
    expected = calibrant.load("bundle").predict(LOGITS).probabilities
    for uri in (CHAMPION, "models:/calibrant/1"):
        assert_array_equal(calibrant.load(uri).predict(LOGITS).probabilities, expected)
    assert not mlflow.is_tracking_uri_set()
    with pytest.raises(InputError, match="is not registered"):
        calibrant.load("models:/absent@champion")


def test_the_registered_model_holds_to_the_contract():
    model, probabilities = mlflow.pyfunc.load_model(CHAMPION), softmax(LOGITS, axis=1)
    with pytest.warns(UserWarning, match="look like probabilities"):
        assert "look like probabilities" in model.predict(probabilities)["warnings"][0]
    with pytest.raises(mlflow.MlflowException, match="fitted on raw logits"):
        model.predict({"probabilities": probabilities})
    with pytest.raises(mlflow.MlflowException, match="own answers"):
        model.predict(model.predict(LOGITS))


def test_clusters_travel_through_mlflow_to_where_calibrant_is_absent():
    group = np.arange(4000) % 2
    rows = replace(
        ROWS, logits=ROWS.logits * (1 + 3 * group[:, None]), features=1.0 * group[:, None]
    )
    assert submit(rows, fit={"methods": {"temperature": {}, "clustered": {}}}) == (2, "champion")
    code = (
        "import sys; sys.modules['calibrant'] = None; import mlflow;"
        f"model = mlflow.pyfunc.load_model('{CHAMPION}');"
        "answer = model.predict({'logits': [[5, 0, 0]] * 2, 'features': [[0], [1]]});"
        "print(answer['confidence'].tolist())"
    )
    served = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert (
        served == calibrant.load("bundle").predict([[5, 0, 0]] * 2, [[0], [1]]).confidence.tolist()
    )
    assert served[0] > served[1] + 0.2


def test_the_champion_answers_over_http(folder):
    port = free_port()
    command = (
        f"mlflow models serve -m {CHAMPION} --env-manager local --host 127.0.0.1 --port {port}"
    )
    body = json.dumps({"inputs": LOGITS.tolist()}).encode()
    with Project(folder).serving(command, f"http://127.0.0.1:{port}/ping"):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            answer = json.load(response)["predictions"]
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(request, data=b'{"inputs": [[1, 2]]}')
        assert "2 columns, but the fit saw 3" in json.load(refusal.value)["message"]
        rows = [{"logits": [9, 0, 0]}, {"logit": [0, 9, 0]}]
        for key in ("inputs", "instances", "dataframe_records"):
            for order in (rows, rows[::-1], [*rows, rows[0]]):
                assert call(request.full_url, {key: order})[0] == 400, (key, order)
    expected = calibrant.load("bundle").predict(LOGITS)
    assert_allclose(answer["probabilities"], expected.probabilities)
    assert (answer["classes"], answer["sets"]) == (list(CLASSES), expected.set_names)


def test_a_worse_challenger_is_refused_with_its_reasons():
    assert submit(fit={"methods": {"identity": {}}}) == (2, "refused")
    with open_mlflow() as store:
        overview = Registry(store, "calibrant").overview()
    assert (overview["champion"], overview["challenger"]) == (1, 2)
    assert overview["versions"][1]["reasons"][0] == "It is worse than the champion."


def test_approval_rollback_and_their_trail():
    stricter = {"conformal": {"score": "lac", "alpha": 0.05}}
    assert submit(**stricter, registry={"approval": "manual"}) == (2, "awaiting approval")
    with open_registry(Params()) as versions:
        versions.promote(versions.get(2), "looks right", by_hand=True)
        assert versions.roll_back("too wide").number == 1
        with pytest.raises(InputError, match="no earlier champion"):
            versions.roll_back("")
        with pytest.raises(InputError, match="Its latest are: 1, 2"):
            versions.get(7)
        trail = [(entry["action"], entry["from"], entry["to"]) for entry in versions.history()]
    assert trail == [("gate", None, 1), ("promote", 1, 2), ("rollback", 2, 1)]
    assert submit(**stricter) == (2, "rolled back")
    assert registered_bundle(None, Params()).sets.alpha == 0.1


@pytest.mark.parametrize(
    "step",
    [
        "log_artifacts",
        "set_model_version_tag",
        "set_registered_model_tag",
        "set_registered_model_alias",
    ],
)
def test_a_crash_while_registering_is_finished_by_the_next_run(step, monkeypatch):
    stricter = {"conformal": {"score": "lac", "alpha": 0.05}}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(mlflow.MlflowClient, step, lambda *_: 1 / 0)
        submit(**stricter)
    assert registered_bundle(None, Params()).sets.alpha == 0.1
    assert submit(**stricter) == (2, "champion")
    with open_mlflow() as store:
        assert len(Registry(store, "calibrant").history()) == 2


def test_the_tracking_uri_overrides_the_store_and_its_absence_is_a_clear_error(folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/other.db")
    assert registered_bundle(None, Params()) is None
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(RegistryError, match=r"The MLflow store at 127\.0\.0\.1"):
        submit()


def test_label_shift_alerts_and_offers_one_challenger(folder, webhook):
    def watch_over(table, name):
        (folder / "data/incoming").mkdir(parents=True, exist_ok=True)
        table.drop(columns="label").to_csv(f"data/incoming/{name}.csv", index=False)
        watch = Watch(make_params(recalibrate={"webhook": webhook.url}))
        watch.take_in()
        assert watch.check() is Action.ALERT
        watch.offer_for_new_mix()
        assert "shifted" in watch.finish()

    table = predictions_table(8000, seed=1)
    skewed = table[(table["label"] == "spam") | (table.index % 5 == 0)]
    watch_over(skewed[:2000], "monday")
    watch_over(skewed[2000:], "tuesday")
    assert ["calibrant promote 2" in post["text"] for post in webhook.posts] == [True, True]
    with open_mlflow() as store:
        states = [
            version["state"] for version in Registry(store, "calibrant").overview()["versions"]
        ]
        checks = store.client.search_runs([store.experiment("calibrant monitor")])
    assert states == ["champion", "awaiting approval"]
    assert [run.data.tags["status"] for run in checks] == ["shift", "shift"]
    assert registered_bundle("models:/calibrant/2", Params()).class_prior[0] > 0.65


def test_an_old_champion_does_not_win_back_on_its_old_rows_but_may_on_its_guarantees(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert submit(SHIFTED) == (2, "champion")
    assert submit() == (1, "former champion")
    assert submit(SHIFTED, conformal={"score": "lac", "alpha": 0.05}) == (3, "champion")
    assert submit(SHIFTED) == (2, "champion")


def test_a_refit_on_the_same_rows_does_not_undo_a_rollback():
    assert submit(SHIFTED) == (2, "champion")
    with open_mlflow() as store:
        Registry(store, "calibrant").roll_back("the labels were wrong")
    assert submit(SHIFTED[20:]) == (3, "awaiting approval")


def test_nor_does_one_after_a_later_version_has_been_rolled_back_too():
    assert submit(SHIFTED) == (2, "champion")
    with open_registry(Params()) as versions:
        versions.roll_back("the labels were wrong")
    assert submit(conformal={"alpha": 0.2}) == (3, "champion")
    with open_mlflow() as store:
        Registry(store, "calibrant").roll_back("the sets were too small")
    assert submit(SHIFTED[20:]) == (4, "awaiting approval")
    assert "version 2, which was rolled back" in " ".join(versions_now()[3]["reasons"])


def test_a_rollback_withdraws_what_waits_and_sets_its_window_aside(monkeypatch):
    Path("window").write_text("rows")
    monkeypatch.setattr(registering, "window_of_stages", lambda params: Path("window"))
    assert submit(conformal={"alpha": 0.2}) == (2, "champion")
    assert submit(SHIFTED, registry={"approval": "manual"}) == (3, "awaiting approval")
    with open_registry(Params()) as versions:
        versions.update(versions.get(2), window=digest(Path("window")), window_at=time.time())
        versions.roll_back("the camera is clean again")
    assert [one["state"] for one in versions_now()] == ["champion", "rolled back", "withdrawn"]
    assert submit(SHIFTED[20:]) == (4, "awaiting approval")
    assert "came before the last rollback" in " ".join(versions_now()[3]["reasons"])


def test_defaults_that_are_reported_first_change_nothing():
    def loans(rows, seed):
        odds, labels, _ = rare_events(rows, seed)
        return as_rows(np.column_stack([0 * odds, odds]), labels, prefix=f"{seed}-")

    first, new = loans(20_000, 0), loans(10_000, 1)
    assert submit(first, fit={"methods": {"platt": {}}}) == (2, "champion")
    is_known = (new.labels == 1) | (np.arange(len(new)) % 10 < 3)
    table = pd.DataFrame(new.logits, columns=[f"logit_{name}" for name in first.schema.classes])
    labels = np.where(is_known, np.take(first.schema.classes, new.labels), None)
    _, alert = run_watch("new", table.assign(id=new.ids, label=labels))
    assert "The labels cannot be trusted" in alert
    assert "monitor.mature_after" in Path("reports/monitor.html").read_text()
    assert [one["state"] for one in versions_now()] == ["former champion", "champion"]


def test_a_new_model_that_is_no_better_than_chance_waits_for_a_person():
    shuffled = replace(ROWS, labels=np.random.default_rng(0).permutation(ROWS.labels))
    assert submit(shuffled, model={"version": "2"}) == (2, "awaiting approval")
    assert "clearly worse than the champion was" in " ".join(versions_now()[1]["reasons"])
    table = predictions_table(500, seed=1, prefix="a")
    assert run_watch("scores", table, model={"version": "2"}) == (Action.KEEP, None)


def test_labels_that_came_for_a_waiting_model_with_another_class_order_are_its_labels(capsys):
    reordered = replace(
        ROWS,
        schema=replace(ROWS.schema, classes=CLASSES[::-1]),
        logits=ROWS.logits[:, ::-1],
        labels=2 - ROWS.labels,
    )
    second, table = {"model": {"version": "2"}}, predictions_table(1000, seed=1, prefix="a")
    assert submit(reordered, **second, registry={"approval": "manual"})[1] == "awaiting approval"
    run_watch("labels", table[["id", "label"]])
    with open_registry(Params()) as registry:
        registry.promote(champion := registry.get(2), "", by_hand=True)
    assert run_watch("scores", table.drop(columns="label"), **second) == (Action.KEEP, None)
    rows = stored_rows(open_store(), champion.model)
    assert np.take(rows.schema.classes, rows.labels).tolist() == table["label"].tolist()


def test_an_old_ledgers_labels_with_no_rows_are_named_by_their_registered_model():
    with open_registry(Params()) as registry:
        model = registry.champion().model
    state = shutil.copytree(ROOT / "tests/formats/v3/two-models", Path(".calibrant/monitor"))
    with closing(sqlite3.connect(state / "ledger.db")) as ledger, ledger:
        ledger.execute("UPDATE deliveries SET model = ? WHERE file = 'early.csv'", [model])
    lost = shutil.copytree(state, Path("lost/.calibrant/monitor"))
    with closing(sqlite3.connect(lost / "ledger.db")) as ledger, ledger:
        ledger.execute("UPDATE deliveries SET model = 'deleted' WHERE file = 'early.csv'")
    assert len(migrate_store()) == 2
    assert stored_rows(open_store(), "second").labels[:2].tolist() == [2, 0]
    assert "Left out 4 labels" in migrate_store(Path("lost"))[2]


def test_a_users_own_tags_never_disable_the_registry():
    for key, value in {"served": "eu-west", "updated_from": "notebook", "number": "7"}.items():
        mlflow.MlflowClient().set_model_version_tag("calibrant", "1", key, value)
    with pytest.warns(UserWarning, match="Version 1's tag served='eu-west' is ignored"):
        assert [(one["version"], one["state"]) for one in versions_now()] == [(1, "champion")]


def test_no_update_is_promoted_if_a_person_removes_the_champion_during_a_run():
    Path("data/incoming").mkdir(parents=True)
    predictions_table(500, seed=1, prefix="a").to_csv("data/incoming/a.csv", index=False)
    (watch := Watch(make_params(recalibrate={"steer": True}))).take_in()
    watch.check()
    mlflow.MlflowClient().delete_registered_model_alias("calibrant", "champion")
    watch.finish()
    assert [one["state"] for one in versions_now()] == ["former champion"]


def test_a_failure_is_posted_and_the_webhook_stays_out_of_mlflow(folder, webhook):
    url, posts = webhook.url, webhook.posts
    (folder / "params.yaml").write_text(f"recalibrate: {{webhook: '{url}'}}")
    submit(SHIFTED, recalibrate={"webhook": url})
    [logged] = folder.glob("mlruns/*/artifacts/project/params.yaml")
    assert logged.read_text() == "recalibrate: {webhook: 'https://removed.invalid'}"
    watch = Watch(make_params(recalibrate={"webhook": url}))
    with pytest.raises(InputError), watch.alerting_on_failure():
        raise InputError("no room")
    assert [(post["event"], post["text"]) for post in posts] == [
        ("failure", "The run failed: no room")
    ]


def test_after_a_rollback_the_labels_that_led_there_are_not_used_again(capsys):
    steering = {"recalibrate": {"steer": True, "min_labels": 10**6}}
    run_watch("monday", predictions_table(3000, seed=1, temperature=8, prefix="a"), **steering)
    with open_mlflow() as store:
        assert Registry(store, "calibrant").roll_back("the camera is repaired").number == 1
    clean = predictions_table(400, seed=2, prefix="b")
    assert run_watch("tuesday", clean.drop(columns="label"), **steering) == (Action.KEEP, None)
    assert run_watch("labels", clean[["id", "label"]], **steering) == (Action.KEEP, None)
    assert abs(registered_bundle(None, Params()).steering.correction[0]) < 0.1


def test_labels_ask_for_one_refit_and_then_only_their_age_is_news(capsys):
    shifted = predictions_table(4000, seed=1, temperature=8)
    Path("data/incoming").mkdir(parents=True)
    shifted[:3000].to_csv("data/incoming/monday.csv", index=False)
    os.utime("data/incoming/monday.csv", (time.time() - 3.5 * 86_400,) * 2)
    assert run_watch()[0] is Action.REFIT
    assert run_watch("friday", shifted[3000:].drop(columns="label"))[0] is Action.ALERT
    assert "The newest labelled row is 3 days old." in capsys.readouterr().out


def test_an_offer_that_labels_refute_is_withdrawn_and_not_made_again():
    table = predictions_table(16_000, seed=1)
    skewed = table[(table["label"] == "spam") | (table.index % 5 == 0)]
    run_watch("monday", skewed[:3000].drop(columns="label"))
    assert versions_now()[1]["state"] == "awaiting approval"
    never = {"recalibrate": {"min_labels": 10**6}}
    run_watch("labels", skewed[:3000][["id"]].assign(label="eggs"), **never)
    run_watch("tuesday", skewed[3000:].drop(columns="label"), **never)
    [_, offer] = versions_now()
    assert offer["state"] == "withdrawn" and "on 3,000 new labels" in offer["reasons"][0]


def test_a_stop_and_a_loss_of_efficiency_are_posted(webhook):
    settings = {"recalibrate": {"steer": True, "min_labels": 10**6, "webhook": webhook.url}}
    table = predictions_table(1000, seed=1)
    _, alert = run_watch(
        "monday", table.assign(label=table["label"].where(table.index % 3 > 0, "ham")), **settings
    )
    assert "for now no row is accepted" in alert
    [post] = webhook.posts
    assert post["event"] == "stopped" and "Efficiency drops for accepted error" in post["text"]
    assert not registered_bundle(None, Params()).predict(LOGITS).accept.any()


def test_with_manual_approval_steering_waits_and_only_its_latest_version():
    settings = {"recalibrate": {"steer": True}, "registry": {"approval": "manual"}}
    for day in (1, 2):
        run_watch(f"day{day}", predictions_table(500, seed=day, prefix=f"{day}-"), **settings)
    assert [one["state"] for one in versions_now()] == [
        "champion",
        "withdrawn",
        "awaiting approval",
    ]
    assert "by 1,000 new labels" in versions_now()[2]["reasons"][0]


@pytest.mark.parametrize("step", ["log_artifacts", "set_registered_model_alias", "log_batch"])
def test_a_crash_while_steering_learns_from_the_labels_just_once(step, monkeypatch):
    settings = {"recalibrate": {"steer": True}}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(mlflow.MlflowClient, step, lambda *_, **__: 1 / 0)
        run_watch("monday", predictions_table(500, seed=1, prefix="a"), **settings)
    run_watch(**settings)
    assert [one["state"] for one in versions_now()] == ["former champion", "champion"]
    controllers = registered_bundle(None, Params()).steering.controllers
    assert controllers["coverage 0.1 all rows"].at_risk == 500


def test_a_fit_on_old_rows_does_not_undo_steering_unasked():
    run_watch("monday", predictions_table(500, seed=1, prefix="a"), recalibrate={"steer": True})
    assert submit() == (1, "former champion")
    assert submit(conformal={"score": "lac", "alpha": 0.05}) == (3, "awaiting approval")


def test_a_version_that_a_person_promotes_takes_over_the_controller():
    steering = {"recalibrate": {"steer": True}}
    run_watch("monday", predictions_table(500, seed=1, prefix="a"), **steering)
    assert submit(ROWS[100:])[0] == 3
    with open_registry(Params()) as versions:
        versions.promote(versions.get(3), "reviewed", by_hand=True)
    run_watch("tuesday", predictions_table(500, seed=2, prefix="b"), **steering)
    controllers = registered_bundle(None, Params()).steering.controllers
    assert controllers["coverage 0.1 all rows"].at_risk == 1000
    with open_registry(Params()) as versions:
        assert reproduces(versions, versions.get(4), make_params())
        assert not reproduces(
            versions, versions.update(versions.get(4), controller_from=3), make_params()
        )
