"""A `Service` in this process, and what the monitor makes of its logs."""

import os
import shutil
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calibrant
from calibrant import CalibrantError, InputError
from calibrant.adapters.project.pruning import drop_rows
from calibrant.adapters.registry.connection import open_mlflow
from calibrant.adapters.registry.lookup import registered_bundle
from calibrant.adapters.registry.registry import Registry
from calibrant.adapters.store.local import open_store
from calibrant.adapters.system.privacy import WEBHOOK
from calibrant.config import Params
from calibrant.engine.config.data import DataSettings
from calibrant.model.bundle.saving import content_hash
from calibrant.serving import Service, background, destinations, logger
from calibrant.serving import service as service_module
from calibrant.serving.request_rows import label_positions
from tests.pipeline.in_process import SHIFTED, run_watch, submit
from tests.pipeline.projects import eventually
from tests.synthetic import CLASSES, intake_for, make_bundle, overconfident, stored_rows, unchecked

LOGITS, LABELS = overconfident(600, 3, seed=7)
NAMES, IDS = np.array(CLASSES)[LABELS], [f"order-{number}" for number in range(600)]


@pytest.fixture(autouse=True)
def hurried(folder, monkeypatch):
    monkeypatch.setattr(service_module, "_ASK_EVERY", 0.05)
    monkeypatch.setattr(service_module, "_WRITE_EVERY", 0.05)
    monkeypatch.setattr(background, "_POSTED_AFTER", 0)


def taken_in(bundle="bundle", model="model", **options):
    """With settings that would misread any table, which the logs do not depend on."""
    settings, store = DataSettings(id="customer", label="outcome"), open_store()
    intake = intake_for(
        calibrant.load(bundle), Path("data/incoming"), store, model, settings, **options
    )
    intake.run()
    return store, intake


def test_threads_lose_no_row_and_each_is_logged_with_its_scores_id_and_version(monkeypatch):
    monkeypatch.setattr(destinations, "MOST_ROWS", 250)
    with Service() as service, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: service.predict(LOGITS[[n]], ids=[IDS[n]]), range(600)))
        eventually(lambda: service.health()["rows_logged"] == 600)
        assert service.label(IDS[:100], NAMES[:100]) == 100
    expected = calibrant.load("bundle").predict(LOGITS).probabilities
    assert_allclose([answer.prediction.probabilities[0] for answer in answers], expected)
    logged = pd.concat(map(pd.read_parquet, Path("data/incoming").glob("served-*"))).set_index("id")
    assert len(logged) == 600 and set(logged["version"]) == {1}
    assert_array_equal(np.stack(logged["logits"][IDS]), LOGITS.astype(np.float32))
    labelled = stored_rows(taken_in()[0]).labelled()
    assert dict(zip(labelled.ids, labelled.labels, strict=True)) == dict(
        zip(IDS, LABELS[:100], strict=False)
    )
    with pytest.raises(CalibrantError, match="closed"):
        service.predict(LOGITS)


def test_a_log_that_grows_between_runs_counts_a_retry_once_and_the_last_label():
    with Service() as service:
        for label in ("ham", "eggs", "ham"):
            service.predict(LOGITS[:2], ids=IDS[:2])
            service.label(IDS[:1], [label])
            eventually(lambda: not service.health()["rows_waiting"])
            rows = stored_rows(taken_in()[0])
            assert rows.labels.tolist() == [CLASSES.index(label), -1]
    assert len(list(Path("data/incoming").iterdir())) == 2


def test_of_two_services_the_later_label_stands_whichever_file_is_written_last():
    with Service() as one, Service() as other:
        one.predict(LOGITS[:2], ids=IDS[:2])
        one.label(IDS[:1], ["spam"])
        other.label(IDS[:1], ["eggs"])
        one.label(IDS[1:2], ["ham"])
    assert stored_rows(taken_in()[0]).labels.tolist() == [2, 1]


def test_an_id_that_is_reused_is_told_and_takes_no_label_and_the_rest_are_kept():
    with Service() as service:
        service.predict(LOGITS[:3], ids=IDS[:3])
        service.predict(LOGITS[3:4], ids=IDS[:1])
        service.label(IDS[:3], ["ham"] * 3)
    store, intake = taken_in()
    assert "Left out 1 row of" in intake.refused[0]
    assert stored_rows(store).labels.tolist() == [-1, 1, 1]


def test_the_logs_of_another_base_model_wait_for_it_and_old_logs_are_dropped():
    with Service() as service:
        service.predict(LOGITS, ids=IDS)
        service.label(IDS, NAMES)
    store, intake = taken_in(model="another", versions={1: content_hash(Path("bundle"))})
    assert (
        "until its base model has a champion" in "".join(intake.taken)
        and unchecked(store, "another")[0] == 0
    )
    assert stored_rows(taken_in()[0]).labels.tolist() == LABELS.tolist()
    drop_rows(store, Path("data/incoming"), np.inf)
    assert not list(Path("data/incoming").iterdir())


@pytest.mark.parametrize("rows_come_first", [True, False])
def test_a_growing_log_of_labels_does_not_undo_a_correction_in_an_older_file(rows_come_first):
    with Service() as service:
        if rows_come_first:
            service.predict(LOGITS[:1], ids=IDS[:1])
            eventually(lambda: service.health()["rows_logged"])
        service.label(IDS[:1], ["spam"])
        taken_in()
        Path("data/incoming/fix.csv").write_text(f"customer,outcome\n{IDS[0]},eggs\n")
        os.utime("data/incoming/fix.csv", (1, 1))
        taken_in()
        service.label(IDS[1:2], ["ham"])
        service.predict(LOGITS[:2], ids=IDS[:2])
    assert stored_rows(taken_in()[0]).labels.tolist() == [2, 1]


def test_a_rollback_discards_the_labels_that_no_run_had_read_yet_and_keeps_the_later(capsys):
    submit(SHIFTED)
    with Service("models:/calibrant/1") as service:
        service.predict(LOGITS[:400], ids=IDS[:400])
        service.label(IDS[:350], ["ham"] * 350)
        with open_mlflow() as store:
            Registry(store, "calibrant").roll_back("the labels are wrong")
        service.predict(LOGITS[400:], ids=IDS[400:])
        service.label(IDS[400:], NAMES[400:])
    assert run_watch(recalibrate={"steer": True})[1] is None
    assert "No shift in 200 rows and 200 labels" in capsys.readouterr().out


def test_labels_are_the_classes_names_where_the_datas_own_spelling_would_mislead():
    contract = calibrant.fit(
        *overconfident(600, 2), methods=["temperature"], max_error=0.4
    ).contract
    plain, shifted = (DataSettings(label_map={a: "0", b: "1"}) for a, b in (("ok", "bad"), "12"))
    assert label_positions(contract.schema, plain, ["bad", "0", True], 3).tolist() == [1, 0, 1]
    assert label_positions(contract.schema, shifted, ["0", "1"], 2).tolist() == [0, 1]
    with pytest.raises(InputError, match="Send each as its class's name"):
        label_positions(contract.schema, shifted, [1, 2], 2)


def test_a_call_that_is_under_way_when_it_closes_is_logged():
    with Service() as service:
        checked = service.answerer.check({"logits": LOGITS})
    service.answerer.answer([checked])
    assert unchecked(taken_in()[0]) == (600, 0)


def test_steering_sets_each_label_against_the_version_that_answered_its_row():
    first = calibrant.load("bundle")
    with Service("models:/calibrant/1") as behind:
        assert submit(conformal={"score": "lac", "alpha": 0.1}, rows=SHIFTED) == (2, "champion")
        behind.predict(LOGITS, ids=IDS)
        behind.label(IDS, NAMES)
    run_watch(recalibrate={"steer": True})
    state = registered_bundle(None, Params()).steering.controllers["coverage 0.1 all rows"]
    misses = [
        (~one.predict(LOGITS).sets[np.arange(600), LABELS]).sum()
        for one in (first, calibrant.load("bundle"))
    ]
    assert state.failures == misses[0] != misses[1]


def test_it_keeps_serving_and_starts_again_while_the_registry_is_gone(webhook, monkeypatch):
    monkeypatch.setenv(WEBHOOK, webhook.url)
    monkeypatch.setattr(service_module, "in_project", lambda: True)
    with Service() as service:
        Path("mlflow.db").rename("away.db")
        eventually(lambda: webhook.posts)
        assert service.predict(LOGITS).version == 1 and service.health()["status"] == "degraded"
        with Service() as restarted:
            assert restarted.predict(LOGITS).version == 1 and restarted.health()["problems"]
        Path("away.db").rename("mlflow.db")
        submit(SHIFTED)
        eventually(lambda: service.predict(LOGITS[:1]).version == 2)
        eventually(lambda: service.health()["status"] == "ok")
    assert webhook.posts[0]["event"] == "serving" and "mlflow.db" in webhook.posts[0]["text"]


def test_rows_wait_while_the_folder_fails_and_too_many_are_counted(monkeypatch):
    monkeypatch.setattr(logger, "_MOST_WAITING_BYTES", 2000)
    with Service() as service:
        shutil.rmtree("data/incoming")
        Path("data/incoming").touch()
        assert not service.predict(LOGITS).warnings
        assert "not logged" in service.predict(LOGITS[:5]).warnings[0]
        assert "Rows are not being logged" in eventually(lambda: service.health()["problems"])[0]
        Path("data/incoming").unlink()
        eventually(lambda: service.health()["rows_logged"] == 600)
        assert service.health()["rows_dropped"] == 5


def test_the_cap_on_waiting_rows_counts_their_ids_and_answers(monkeypatch):
    monkeypatch.setattr(logger, "_MOST_WAITING_BYTES", cap := 20_000_000)
    with Service("bundle") as service:
        shutil.rmtree("data/incoming")
        Path("data/incoming").touch()
        tracemalloc.start()
        for _ in range(25):
            service.predict(np.zeros((10_000, 3)))
        for task in service._tasks:
            task.stop()
        with service._rows._write_lock:
            held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        health = service.health()
        Path("data/incoming").unlink()
    assert cap / 2 < held < 1.2 * cap
    assert health["rows_waiting"] + health["rows_dropped"] == 250_000
    assert unchecked(taken_in()[0])[0] == health["rows_waiting"]


@pytest.mark.parametrize("long", [10**4000, 10**5000, "x" * 4000, "a\0b"], ids=range(4))
def test_one_long_id_is_refused_before_it_widens_the_rest(long):
    with Service("bundle") as service:
        tracemalloc.start()
        with pytest.raises(InputError, match="ids, row 20000: "):
            service.predict(np.zeros((20_001, 3)), ids=[*range(20_000), long])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 20_000_000


def test_no_label_is_lost_if_the_folder_is_emptied_after_a_run():
    with Service() as service:
        service.predict(LOGITS, ids=IDS)
        service.label(IDS[:200], NAMES[:200])
        eventually(lambda: service.health()["rows_logged"])
        taken_in()
        service.label(IDS[200:400], NAMES[200:400])  # into the log that has just been read
        shutil.rmtree("data/incoming")
        service.label(IDS[400:], NAMES[400:])
    assert stored_rows(taken_in()[0]).labels.tolist() == LABELS.tolist()
    assert taken_in()[1].taken == []


def test_a_log_of_labels_stays_small_however_many_have_come():
    with Service() as service:
        for start in range(0, 6000, 600):
            service.label([f"{start}-{one}" for one in IDS], NAMES)
    assert [len(pd.read_parquet(file)) for file in Path("data/incoming").iterdir()] == [600] * 10


def test_ids_that_pandas_wrote_as_floats_find_their_rows():
    with Service() as service:
        service.predict(LOGITS[:3], ids=[400, "7.0", 7])
    Path("data/incoming/late.csv").write_text("customer,outcome\n400.0,ham\n7.0,eggs\n8.0,ham\n")
    store, intake = taken_in()
    assert stored_rows(store).labels.tolist() == [1, 2, -1] and intake.unmatched == 1


def test_a_request_may_say_when_its_events_happened():
    given = ["2026-01-31T01:00:00+01:00", "2026-01-31", 1_769_817_600]
    with Service() as service:
        service.predict(LOGITS[:3], ids=IDS[:3], times=given)
        assert "in the future" in service.predict(LOGITS[:1], times=[time.time() + 9e5]).warnings[0]
        for bad in (1_769_817_600_000, "31/01/2026", 5, None):
            with pytest.raises(InputError, match="times"):
                service.predict(LOGITS[:1], times=[bad])
    assert stored_rows(taken_in()[0]).times[:3].tolist() == [1_769_817_600] * 3


def test_segments_features_and_the_audit_reach_the_store():
    site, features = np.array(["north", "south"])[np.arange(600) % 2], np.tanh(LOGITS)
    settings = {"methods": ["temperature"], "audit_rate": 0.3, "max_error": 0.3}
    bundle = calibrant.fit(
        LOGITS, LABELS, features=features, segments={"site": site}, per="site", **settings
    )
    bundle.save("own")
    with Service("own") as service:
        with pytest.raises(InputError, match="segments: This bundle needs each row's 'site'"):
            service.predict(LOGITS)
        with pytest.raises(InputError, match="Unknown segment 'sight'"):
            service.predict(LOGITS, segments={"sight": site})
        with pytest.raises(InputError, match="features hold inf"):
            service.predict(LOGITS, features=1e60 * features, segments=site)
        answer = service.predict(LOGITS, features=features, segments=site)
        features[:] = 0  # a caller's buffer, used again
    rows = stored_rows(taken_in("own")[0])
    assert answer.version is None and rows.ids.tolist() == answer.ids
    assert_array_equal(rows.segments["site"], site)
    assert_allclose(rows.features, np.tanh(LOGITS), atol=1e-6)
    assert_array_equal(answer.prediction.audit, bundle.audit_share.marks(rows.ids))


def test_requests_that_are_answered_together_keep_their_own_answers_and_warnings():
    site = np.array(["north", "south"])[np.arange(600) % 2]
    calibrant.fit(
        LOGITS, LABELS, segments={"site": site}, per="site", methods=["temperature"], max_error=0.3
    ).save("own")
    with Service("own") as service:
        for last in ("south", "west"):
            asked = [
                {"logits": LOGITS[:2], "segments": site[:2]},
                {"logits": LOGITS[2:3], "segments": [last]},
            ]
            together = service.answerer.answer(list(map(service.answerer.check, asked)))
            for given, answer in zip(asked, together, strict=True):
                assert answer.as_data() == service.predict(**given, ids=answer.ids).as_data()
        assert [bool(answer.warnings) for answer in together] == [False, True]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_worker_logs_its_own_rows_and_an_exit_loses_none():
    make_bundle().save("own")
    code = """
import os, time
from calibrant.serving import Service
service = Service("own")
service.predict([[9, 0, 0]], ids=["parent"])
if not os.fork():
    service.predict([[9, 0, 0]], ids=["child"])
    while service.health()["rows_waiting"]:
        time.sleep(0.05)
    os._exit(0)
os.wait()
service.predict([[9, 0, 0]], ids=["last"])
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert sorted(stored_rows(taken_in("own")[0]).ids) == ["child", "last", "parent"]
