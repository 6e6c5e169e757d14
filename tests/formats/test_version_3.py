"""The monitor's state in SQLite, with the first journal and a service's first logs."""

import shutil
from pathlib import Path

import numpy as np

from calibrant.adapters.project.intake import Intake
from calibrant.adapters.store.journal import read_journal
from calibrant.adapters.store.ledger import Ledger
from calibrant.engine.config.data import DataSettings
from tests.synthetic import ledger_rows, make_bundle

FOLDER = Path(__file__).with_name("v3")


def test_the_monitors_state_with_a_label_that_waits_for_its_row(tmp_path):
    ledger = Ledger("model", shutil.copytree(FOLDER / "monitor", tmp_path / "monitor"))
    assert (ledger.unchecked(), ledger.last_check()) == ((0, 0), 1_700_006_400)
    assert ledger.knows(np.array(["a", "early"])).tolist() == [True, False]
    (late := tmp_path / "incoming/late.csv").parent.mkdir()
    late.write_text("id,logit_spam,logit_ham,logit_eggs\nearly,1,5,-2\n")
    Intake(late.parent, ledger, make_bundle(), DataSettings()).run()
    assert ledger_rows(ledger).labels.tolist() == [2, 1, -1, 1]


def test_a_services_logs(tmp_path):
    ledger = Ledger("model", tmp_path / "monitor")
    incoming = shutil.copytree(FOLDER / "incoming", tmp_path / "incoming")
    Intake(incoming, ledger, make_bundle(), DataSettings()).run()
    rows = ledger_rows(ledger)
    assert (rows.ids.tolist(), rows.labels.tolist()) == (["a", "b", "c"], [2, 1, -1])
    assert (rows.logits == 9 * np.eye(3)).all() and rows.versions.tolist() == [0, 0, 0]


def test_the_journal():
    journal = read_journal(FOLDER / "journal.json")
    assert (journal["cron"], journal["finished"]) == ("0 2 * * *", 1_700_006_400)
    assert [event["text"] for event in journal["events"]] == [journal["failure"]]
