"""Services and flows that share a store, and what happens without it."""

import shutil
import signal
import threading
import time
from contextlib import chdir
from pathlib import Path

import mlflow
import numpy as np
import pytest

from calibrant import CalibrantError, CalibrantWarning, ConfigError, orchestration
from calibrant.adapters.files.service_logs import LateLabels, labels_table
from calibrant.adapters.project import runs
from calibrant.adapters.project.sharing import locked_registry
from calibrant.adapters.project.watching import has_champion
from calibrant.adapters.store import database, local
from calibrant.adapters.store.opening import open_shared, project_store
from calibrant.adapters.system.privacy import STORE_URL, WEBHOOK
from calibrant.serving import Service, destinations
from calibrant.serving import service as service_module
from tests import postgres as postgresql
from tests.pipeline.in_process import SHIFTED, run_watch, submit
from tests.pipeline.projects import eventually, samples
from tests.synthetic import CLASSES, make_params, overconfident, predictions_table, stored_rows

LOGITS, LABELS = overconfident(600, 3, seed=7)
NAMES, IDS = np.array(CLASSES)[LABELS], [f"order-{number}" for number in range(600)]
STEER = {"recalibrate": {"steer": True}}


@pytest.fixture(autouse=True)
def project(run, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(service_module, "_WRITE_EVERY", 0.05)
    Path("params.yaml").write_text("seed: 0\n")
    Path("stages").mkdir()
    Path("stages/conformalize.py").touch()


@pytest.fixture(params=["own", "sqlite", "postgresql"])
def any_store(request, tmp_path, monkeypatch):
    if request.param == "sqlite":
        monkeypatch.setenv(STORE_URL, f"sqlite:///{tmp_path}/shared.db")
    elif request.param == "postgresql":
        monkeypatch.setenv(STORE_URL, request.getfixturevalue("postgres").new_database())


def stored():
    store = project_store("calibrant")
    [model] = (key for key, counts in store.counts().items() if counts.rows)
    rows = stored_rows(store, model)
    return dict(zip(rows.ids.tolist(), np.array([*CLASSES, None])[rows.labels], strict=True))


def test_replicas_write_nothing_locally_and_a_label_may_go_to_either(store_url, tmp_path):
    (elsewhere := tmp_path / "replicas").mkdir()
    with (
        chdir(elsewhere),
        Service(project="calibrant") as one,
        Service("models:/calibrant/1") as two,
    ):
        for at in range(0, 600, 50):
            (scoring, labelling), some = (one, two) if at % 100 else (two, one), slice(at, at + 50)
            scoring.predict(LOGITS[some], ids=IDS[some])
            labelling.label(IDS[some], NAMES[some])
            labelling.label(IDS[some], NAMES[some])  # a retry
    assert not list(elsewhere.iterdir())
    assert run_watch() == ("keep", None) and open_shared("calibrant").inbox.is_empty()
    assert stored() == dict(zip(IDS, NAMES, strict=True))
    assert not local.has_store()


def test_the_last_label_to_arrive_stands_whatever_the_senders_clock(any_store, monkeypatch):
    with Service() as fast, Service() as right:
        right.predict(LOGITS[:3], ids=IDS[:3])
        with monkeypatch.context() as patch:
            ahead = time.time() + 30 * 86_400
            patch.setattr(time, "time", lambda: ahead)
            fast.label(IDS[:3], ["spam"] * 3)
        time.sleep(0.02)  # a file's time is coarse
        right.label(IDS[:1], ["eggs"])
        eventually(lambda: right.health()["rows_logged"])
        run_watch()
        right.label(IDS[1:3], ["ham", None])
    run_watch()
    assert list(stored().values()) == ["eggs", "ham", None]


def test_a_file_and_the_inbox_correct_each_other_in_the_order_that_they_came(store_url):
    with Service() as service:
        service.predict(LOGITS[:2], ids=IDS[:2])
        service.label(IDS[:2], ["spam", "spam"])
        time.sleep(0.02)
        Path("data/incoming").mkdir(parents=True)
        Path("data/incoming/fix.csv").write_text(f"id,label\n{IDS[0]},eggs\n{IDS[1]},eggs\n")
        time.sleep(0.02)
        service.label(IDS[1:2], ["ham"])
    run_watch()
    assert list(stored().values()) == ["eggs", "ham"]


def test_labels_that_cannot_be_read_wait_in_the_inbox_and_cost_no_others(store_url, run):
    with Service() as service:
        service.predict(LOGITS[:3], ids=IDS[:3])
    for row, name in enumerate(["ham", "toast", "eggs"]):
        late = LateLabels(np.array([IDS[row]]), np.array([0]), (name,), np.zeros(1))
        open_shared("calibrant").inbox.append(None, "one kind", labels_table(late))
    run_watch()
    assert list(stored().values()) == ["ham", None, "eggs"]
    assert "1 logged rows or labels cannot be taken in" in run("status")
    with pytest.warns(CalibrantWarning, match="'toast'"):
        run_watch(data={"other_classes": ["toast"]})
        stored()
    assert open_shared("calibrant").inbox.is_empty()


def test_a_flow_with_no_local_state_keeps_a_rollback_and_matches_late_labels(store_url, run):
    with Service() as service:
        service.predict(LOGITS, ids=IDS)
        service.label(IDS[:300], NAMES[:300])
    run_watch(**STEER)
    run("rollback")
    shutil.rmtree(".calibrant")
    with Service() as service:
        service.label(IDS[300:310], NAMES[300:310])
    run_watch(**STEER)
    status = run("status", "--json")
    assert (status["champion"], status["unmatched_labels"]) == (1, 0)
    assert [model["labels"] for model in status["models"].values()] == [310]


def test_a_flow_refuses_a_registry_whose_store_is_missing_until_told(run):
    run_watch("monday", predictions_table(500, seed=1))
    shutil.rmtree(".calibrant")
    for start in (run_watch, lambda: has_champion(make_params())):
        with pytest.raises(ConfigError, match="monitored before, but this store lacks its rows"):
            start()
    assert "calibrant migrate --afresh" in run("status")
    run("migrate", "--afresh")
    assert run_watch() == ("keep", None)


def test_a_flow_refuses_a_shared_store_that_is_another_registrys(
    store_url, run, tmp_path, monkeypatch
):
    run_watch("monday", predictions_table(500, seed=1))
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    (checkout := tmp_path / "checkout").mkdir()
    with chdir(checkout), pytest.raises(ConfigError, match="Set MLFLOW_TRACKING_URI as it is"):
        has_champion(make_params())
    assert "Set MLFLOW_TRACKING_URI" in run("migrate", "--afresh", exit_code=2)


def test_one_command_moves_a_project_to_shared_servers(store_url, run, tmp_path, monkeypatch):
    monkeypatch.delenv(STORE_URL)
    for day in range(3):
        run_watch(f"day{day}", predictions_table(300, seed=day, prefix=f"{day}-"), **STEER)
    with locked_registry(make_params()) as registry:
        registry.delete(registry.get(2))
    run("rollback", "--reason", "complaints")
    with Service() as service:
        service.predict(LOGITS[:5], ids=IDS[:5])
    mlflow.MlflowClient().delete_registered_model_tag("calibrant", "store")  # as b9ed2f2 left it
    before = run("status", "--json")

    monkeypatch.setenv(STORE_URL, store_url)
    with pytest.raises(ConfigError, match="To move this folder's store there"):
        run_watch()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team.db")
    told = run("migrate")
    assert "Copied 3 versions" in told and "900 rows, 900 of them labelled" in told
    mlflow.MlflowClient().delete_registered_model_alias("calibrant", "champion")  # as by a kill
    assert "The shared MLflow has calibrant" in run("migrate")
    for name in (".calibrant", "data"):
        shutil.rmtree(name)
    Path("mlflow.db").unlink()

    after = run("status", "--json")
    assert [(v["version"], v["state"]) for v in after["versions"]] == [
        (1, "former champion"),
        (3, "champion"),
        (4, "rolled back"),
    ]
    assert after["versions"] == before["versions"]
    assert after["audit"] == before["audit"] and len(stored()) == 905
    assert run("explain", IDS[0], "--json")[0]["promotion"]["reason"] == "complaints"
    run_watch("later", predictions_table(300, seed=9, prefix="later"), **STEER)
    assert run("status", "--json")["champion"] == 5
    with Service() as service:
        service.predict(LOGITS[5:9], ids=IDS[5:9])
    monkeypatch.setenv(STORE_URL, f"sqlite:///{tmp_path}/next.db")
    assert "1,205 rows" in run("migrate", "--from", store_url) and len(stored()) == 1209


def test_a_registry_that_was_begun_again_elsewhere_is_not_taken_for_a_copy(
    store_url, run, tmp_path, monkeypatch
):
    monkeypatch.delenv(STORE_URL)
    shutil.copy("mlflow.db", tmp_path / "team.db")
    run_watch("monday", predictions_table(300, seed=1), **STEER)
    monkeypatch.setenv(STORE_URL, store_url)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team.db")
    assert "with other versions or promotions" in run("migrate", exit_code=1)
    assert local.has_store()


@pytest.mark.parametrize("wrong", ["", "sqlite:///other.db"])
def test_a_replica_that_logs_where_no_flow_reads_refuses_labels(store_url, wrong, monkeypatch):
    run_watch("monday", predictions_table(300, seed=1))
    monkeypatch.setenv(STORE_URL, wrong)
    with Service() as service:
        service.predict(LOGITS[:1], ids=IDS[:1])
        assert service.health()["status"] == "degraded"
        with pytest.raises(OSError, match="reads another store"):
            service.label(IDS[:1], NAMES[:1])


def test_a_flow_in_another_checkout_does_not_make_a_file_new_again(store_url):
    with Service() as service:
        service.predict(LOGITS[:2], ids=IDS[:2])
        Path("data/incoming").mkdir(parents=True)
        (file := Path("data/incoming/labels.csv")).write_text(f"id,label\n{IDS[0]},spam\n")
        run_watch()
        service.label(IDS[:1], ["ham"])
    run_watch(monitor={"incoming": "elsewhere"})
    file.write_text(f"{file.read_text()}{IDS[1]},eggs\n")
    run_watch()
    assert list(stored().values()) == ["ham", "eggs"]
    with pytest.raises(ConfigError, match="is not the project other's"):
        Service("models:/calibrant@champion", project="other")


def test_two_flows_in_different_folders_take_turns(store_url, monkeypatch):
    events, other = [], open_shared("calibrant").database

    def flow():
        with orchestration.flow_lock():
            events.append("ran")

    monkeypatch.setattr(runs, "say", events.append)
    with other.lock("flow"):
        (waiting := threading.Thread(target=flow)).start()
        assert "Another flow is running" in eventually(lambda: events)[0]
        assert events[1:] == []
    waiting.join()
    assert events[1:] == ["ran"]


def test_a_flow_whose_lock_was_taken_over_can_write_nothing(store_url, monkeypatch):
    store = open_shared("calibrant")
    with store.database.fencing():
        with store.database.appending() as connection:
            connection.exec_driver_sql("UPDATE state SET holder = 'a later flow'")
        with pytest.raises(CalibrantError, match="another has since taken over"):
            store.add_check("model", {"checked": 1, "champion": 1}, 0)
        with pytest.raises(CalibrantError, match="another has since taken over"):
            submit(SHIFTED)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Runs and alerts are not being recorded")
def test_while_postgresql_is_down_or_frozen_predictions_go_on_and_labels_fail(run, monkeypatch):
    monkeypatch.setattr(database, "_PING_TIMEOUT", 1)
    monkeypatch.setitem(database._LIBPQ_DEFAULTS, "connect_timeout", 2)
    monkeypatch.setattr(destinations, "_PATIENCE", 2)
    with postgresql.running() as server:
        monkeypatch.setenv(STORE_URL, server.url())
        submit(SHIFTED)
        server.kill()
        assert "not locked out" in run("rollback")
        with Service() as service:
            assert service.predict(LOGITS[:2], ids=IDS[:2]).version == 1
            [problem] = service.health()["problems"]
            assert "Rows are not being logged" in problem and "hunter2" not in problem
            assert samples(service.metrics())["calibrant_store_up",] == 0
            with pytest.raises(OSError, match=STORE_URL):
                service.label(IDS[:1], ["spam"])
            server.start()
            service.label(IDS[:1], ["ham"])
            server.send(signal.SIGSTOP)
            service.predict(LOGITS[2:3], ids=IDS[2:3])
            with pytest.raises(OSError):
                service.label(IDS[1:2], ["spam"])
            server.kill()
            server.start()
            service.label(IDS[2:3], ["eggs"])
        run_watch()
        assert stored() == dict(zip(IDS, ["ham", None, "eggs"], strict=False))


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("mysql://ann:hunter2@127.0.0.1/x", "must be like postgresql://"),
        ("hunter2", "must be like postgresql://"),
        ("sqlite://", "must be like postgresql://"),
        ("postgres://ann:a@hunter2@127.0.0.1/x", "Write that as %40"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_without_its_password(url, said, monkeypatch):
    monkeypatch.setenv(STORE_URL, url)
    with pytest.raises(ConfigError, match=said) as caught:
        Service()
    assert "hunter2" not in str(caught.value)


def test_the_metrics_give_each_guarantee_as_it_was_last_checked_on_this_version(any_store):
    def states():
        found = samples(service.metrics())
        own = (key for key in found if key[0] == "calibrant_guarantee_state" and found[key])
        [age] = (value for key, value in found.items() if "last_check_age" in key[0])
        return {key[1]: key[3] for key in own}, age

    with Service() as service:
        assert states() == (
            dict.fromkeys(["coverage", "accepted_error", "false_alarm_rate"], "unknown"),
            np.inf,
        )
        table = predictions_table(1000, seed=1)
        run_watch("monday", table.assign(label=table["label"][::-1].to_numpy()))
        assert states()[0]["coverage"] == "broken" and np.isfinite(states()[1])
        submit(SHIFTED)
        eventually(lambda: service.health()["version"] == 2)
        assert states()[0]["coverage"] == "unknown"


def test_status_all_says_which_projects_need_attention(
    store_url, run, webhook, tmp_path, monkeypatch
):
    monkeypatch.setenv(WEBHOOK, webhook.url)
    table = predictions_table(1000, seed=1)
    run_watch("monday", table)
    for name, labels in (("fine", table["label"]), ("drifted", table["label"][::-1].to_numpy())):
        sections = {"registry": {"name": name}, "monitor": {"incoming": name}}
        submit(**sections)
        Path(name).mkdir()
        table.assign(label=labels).to_csv(f"{name}/rows.csv", index=False)
        run_watch(**sections)
    monkeypatch.chdir(tmp_path)
    found = run("status", "--all", "--json")["projects"]
    assert [(name, one["needs_attention"]) for name, one in found.items()] == [
        ("drifted", True),
        ("calibrant", False),
        ("fine", False),
    ]
    assert [post["model"] for post in webhook.posts] == ["drifted"]
    assert [one["project"] for one in run("explain", "row7", "--json")] == sorted(found)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    told = run("status", "--all")
    assert "needed in 3 of 3 projects" in told and told.count("Alert of") == 1
