"""Files as version 1 wrote them, with what they gave then. They are never written again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import calibrant
from calibrant.adapters.files.rows import read_rows
from calibrant.adapters.project.state import ProjectState
from calibrant.adapters.project.status import situation_of
from calibrant.adapters.reports.pages import monitor_page
from calibrant.adapters.store import local
from calibrant.config import Params
from calibrant.core.rows import Schema
from calibrant.engine.fit.splitting import Splitter
from calibrant.engine.gate.candidates import was_learned
from calibrant.engine.loop.step import check_once
from tests.synthetic import predict_rows, stored_rows, unchecked

FOLDER = Path(__file__).with_name("v1")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.fixture(scope="module")
def rows():
    return read_rows(FOLDER / "rows.parquet")


def test_rows(rows):
    assert rows.schema == Schema(("spam", "ham", "eggs"), "logits", ("age", "income"), "shap")
    assert (rows.labels.tolist(), rows.logits[0].tolist()) == (
        EXPECTED["labels"],
        EXPECTED["first_logits"],
    )
    last = rows.ids[7], rows.weights[7], rows.groups[7], rows.times[7], rows.segments["country"][7]
    assert last == ("row7", 8, "d", 420, "PE")


def test_rows_with_plain_lists_are_read_and_a_newer_version_is_refused(rows, tmp_path):
    metadata = pq.read_schema(FOLDER / "rows.parquet").metadata
    plain = pa.Table.from_pandas(pd.read_parquet(FOLDER / "rows.parquet"))
    pq.write_table(plain.replace_schema_metadata(metadata), tmp_path / "plain.parquet")
    assert (read_rows(tmp_path / "plain.parquet").logits == rows.logits).all()
    newer = plain.replace_schema_metadata({"calibrant": '{"format_version": 99}'})
    pq.write_table(newer, tmp_path / "newer.parquet")
    with pytest.raises(calibrant.InputError, match="Upgrade Calibrant"):
        read_rows(tmp_path / "newer.parquet")


def test_ids_hash_as_they_did(rows):
    assert was_learned(rows, np.load(FOLDER / "learned_ids.npy")).all()
    assert Splitter(0.5, 0.25, 0).split(rows)["fit"].ids.tolist() == [
        "row0",
        "row1",
        "row4",
        "row5",
    ]


def test_a_bundle_predicts_and_monitors(rows):
    bundle = calibrant.load(FOLDER / "bundle")
    prediction = predict_rows(bundle, rows)
    for name, values in EXPECTED["bundle"].items():
        assert_allclose(getattr(prediction, name), values, atol=1e-9, err_msg=name)
    repeated = [replace(rows, groups=None)] * 100
    assert check_once(bundle, repeated.copy, Params(), now=0).status == "shift"


def test_a_bundle_lists_its_promises_and_reports(tmp_path):
    bundle = calibrant.load(FOLDER / "bundle")
    assert {promise.name for promise in bundle.promises} >= {"coverage", "accepted_error"}
    assert "spam, ham, eggs" in bundle.write_report(tmp_path / "report.html").read_text("utf-8")


def test_every_calibrator(rows):
    steps = {step.name: step for step in calibrant.load(FOLDER / "calibrators").steps_}
    for name, values in EXPECTED["calibrators"].items():
        probabilities = steps[name].predict_proba(rows.logits[:, :2], rows.features)
        assert_allclose(probabilities[:, 1], values, atol=1e-9, err_msg=name)


def test_a_set_predictor(rows):
    assert calibrant.load(FOLDER / "sets").predict_set(rows.logits).tolist() == EXPECTED["sets"]


def test_the_monitors_state(tmp_path, monkeypatch):
    shutil.copytree(FOLDER / "monitor", tmp_path / local.FOLDER)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(local, "write_bytes", lambda *_, **__: 1 / 0)  # killed at the last step
        local.open_store(tmp_path)
    assert local.migrate_store(tmp_path) and not local.migrate_store(tmp_path)
    store = local.open_store(tmp_path)
    assert unchecked(store) == (0, 1) and store.revisions() == {"monday.csv": "1:2"}
    assert stored_rows(store).labels.tolist() == [*EXPECTED["labels"][:7], 2]
    assert store.has_scored("model", np.array(["row0", "row99"])).tolist() == [True, False]
    [check] = store.timeline(10)
    assert check["time"].startswith("2026-01-05")
    situation = situation_of(ProjectState(Params(), checks=[check]))
    assert "2026-01-05" in monitor_page("model", situation, {})
