"""The store at its first revision, which later revisions must bring forward."""

import shutil
from pathlib import Path

from calibrant.adapters.store import local
from tests.synthetic import stored_rows, unchecked

FOLDER = Path(__file__).with_name("v4")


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
