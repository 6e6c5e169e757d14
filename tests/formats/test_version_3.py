"""The monitor's state in `ledger.db`, with the first journal and a service's first logs."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from calibrant import CalibrantWarning, InputError
from calibrant.adapters.files.service_logs import LateLabels
from calibrant.adapters.store import local
from calibrant.adapters.store.uploads import Upload
from calibrant.core.persistence import digest
from tests.synthetic import CLASSES, intake_for, make_bundle, stored_rows, unchecked

FOLDER = Path(__file__).with_name("v3")
SCORES = "id,logit_spam,logit_ham,logit_eggs\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def migrated(name):
    shutil.copytree(FOLDER / name, local.FOLDER)
    assert local.pending_migration()
    with pytest.warns(CalibrantWarning) as told:
        store = local.open_store()
    assert "The monitor's state is now in" in str(told[0].message)
    assert "1 unmatched label and 1 check" in str(told[1].message)
    assert not local.pending_migration()
    return store


def take_in(store, model, text):
    (late := Path("incoming/late.csv")).parent.mkdir()
    late.write_text(text)
    os.utime(late, (1, 1))
    intake_for(make_bundle(), late.parent, store, model).run()


def named(store, model):
    snapshot = store.snapshot(model)
    return {
        str(key): [*rows.schema.classes, None][at]
        for batch in snapshot.batches
        for rows, _ in snapshot.read(batch)
        for key, at in zip(rows.ids, rows.labels, strict=True)
    }


def test_the_monitors_state_with_a_label_that_waits_for_its_row():
    store = migrated("monitor")
    assert (unchecked(store), store.last_check()) == ((0, 0), 1_700_006_400)
    assert store.has_scored("model", np.array(["a", "early"])).tolist() == [True, False]
    take_in(store, "model", SCORES + "early,1,5,-2\n")
    assert stored_rows(store).labels.tolist() == [2, 1, -1, 1]
    assert digest(local.BACKUP) == digest(FOLDER / "monitor")


def test_labels_that_went_to_a_model_with_another_class_order_are_corrected():
    """The ledger gave `c` and `d` the positions of ham and eggs among the first model's classes."""
    store = migrated("two-models")
    assert named(store, "first") == {"a": "spam", "b": "ham"}
    assert named(store, "second") == {"c": "ham", "d": "eggs", "twice": None, "once": "ham"}

    late = LateLabels(np.array(["twice"]), np.array([0]), CLASSES)  # an id of two rows
    store.add_labels(Upload("new", "", "", 2e9), late)
    take_in(store, "second", SCORES + "later,1,5,-2\n")
    assert [named(store, "second")[key] for key in ("twice", "later")] == [None, "spam"]


def test_a_missing_file_of_rows_is_told_and_a_damaged_one_stops_the_upgrade():
    shutil.copytree(FOLDER / "two-models", local.FOLDER)
    (file := local.FOLDER / "000001.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="delete it to go on without its rows"):
        local.open_store()
    file.unlink()
    assert "000001.parquet is missing, so 2 rows are left out" in local.migrate_store()[2]
    assert named(local.open_store(), "second")["once"] == "ham"


def test_a_services_logs():
    store, incoming = local.open_store(), shutil.copytree(FOLDER / "incoming", Path("incoming"))
    intake_for(make_bundle(), incoming, store).run()
    rows = stored_rows(store)
    assert (rows.ids.tolist(), rows.labels.tolist()) == (["a", "b", "c"], [2, 1, -1])
    assert (rows.logits == 9 * np.eye(3)).all() and rows.versions.tolist() == [0, 0, 0]


def test_the_journal():
    local.FOLDER.parent.mkdir()
    shutil.copy(FOLDER / "journal.json", local.FOLDER.parent)
    run = (store := local.open_store()).run_state()
    assert (run.cron, run.finished) == ("0 2 * * *", 1_700_006_400)
    assert [event.text for event in store.events()] == [run.failure]
