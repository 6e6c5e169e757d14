"""The store at its first and fourth revisions, and the logs that it reads."""

import json
import shutil
from pathlib import Path

from calibrant.adapters.store import local
from calibrant.adapters.store.opening import open_shared
from calibrant.adapters.system.privacy import STORE_URL
from tests.synthetic import intake_for, make_bundle, stored_rows, unchecked

FOLDER = Path(__file__).with_name("v4")
ANSWER = json.loads((FOLDER / "answer.json").read_text())


def test_the_store_opens_whole(tmp_path):
    shutil.copytree(FOLDER / "monitor", tmp_path / local.FOLDER)
    store = local.open_store(tmp_path)
    first, second = (stored_rows(store, model) for model in ("first", "second"))
    assert (first.ids.tolist(), first.labels.tolist()) == (["a", "b"], [0, 1])
    assert first.logits.tolist() == [[9, 0, 0], [0, 9, 0]]
    assert second.ids.tolist() == ["c", "d", "twice", "once"]
    assert (second.schema.classes, second.labels.tolist()) == (
        ("eggs", "spam", "ham"),
        [2, 0, -1, 2],
    )
    assert (unchecked(store, "second"), store.last_check()) == ((4, 3), 1_700_000_002)
    assert "incoming/early.csv" in store.revisions()
    assert (store.run_state().cron, len(store.events())) == ("0 2 * * *", 1)


def answers_to(store, row_id):
    return [one.answer for found in store.find(row_id) for one in found.answers]


def test_logs_with_answers_and_a_withdrawn_label(tmp_path):
    store, incoming = local.open_store(tmp_path), tmp_path / "incoming"
    intake_for(make_bundle(), shutil.copytree(FOLDER / "incoming", incoming), store).run()
    assert stored_rows(store).labels.tolist() == [-1, 2] and answers_to(store, "b") == [ANSWER]


def test_a_shared_store_with_answers_and_an_inbox(tmp_path, monkeypatch):
    monkeypatch.setenv(STORE_URL, f"sqlite:///{shutil.copy(FOLDER / 'shared.db', tmp_path)}")
    intake_for(make_bundle(), tmp_path / "incoming", store := open_shared("calibrant")).run()
    rows = stored_rows(store)
    assert rows.ids.tolist() == ["read-a", "read-b", "unread-a", "unread-b"]
    assert rows.labels.tolist() == [-1, 2, -1, 2]
    assert answers_to(store, "read-b") == answers_to(store, "unread-b") == [ANSWER]
