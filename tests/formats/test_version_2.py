"""Files as version 2 wrote them, with what they gave then. They are never written again."""

import html
import json
import shutil
from pathlib import Path

from numpy.testing import assert_allclose

import calibrant
from calibrant import pipeline
from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.adapters.files.rows import read_rows
from calibrant.adapters.project.publishing import read_update_batch
from calibrant.adapters.store import local
from calibrant.config import Params
from calibrant.core.rows import Reading
from calibrant.engine.config.data import DataSettings
from calibrant.engine.fit.splitting import Splitter
from calibrant.engine.loop.periods import Lineage
from calibrant.engine.online import steer
from tests.synthetic import predict_rows

FOLDER = Path(__file__).with_name("v2")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
SETTINGS = {"label": "outcome", "segments": ["vip"], "score_kind": "probabilities"}
READING = Reading(("risk",), chosen=True, single=True, positive="0", settings=SETTINGS)


def test_rows_keep_their_reading_and_their_keys():
    rows = read_rows(FOLDER / "rows.parquet")
    assert rows.schema.reading == READING
    assert Splitter(0.5, 0.25, 0).split(rows)["fit"].ids.tolist() == EXPECTED["fit_ids"]
    settings = DataSettings(score_columns=["risk"], positive="0", **SETTINGS)
    assert read_predictions(FOLDER / "scores.csv", settings).keys.tolist() == rows.keys.tolist()


def test_a_bundle_predicts_and_knows_its_contract_promises_and_figures():
    bundle = calibrant.load(FOLDER / "bundle")
    prediction = predict_rows(bundle, read_rows(FOLDER / "rows.parquet"))
    for name, values in EXPECTED["bundle"].items():
        assert_allclose(getattr(prediction, name), values, atol=1e-9, err_msg=name)
    assert bundle.schema.reading == READING
    assert [str(promise.scope) for promise in bundle.promises] == EXPECTED["scopes"]
    assert f"On {EXPECTED['test_rows']} " in "\n".join(pipeline.describe_figures(bundle.evaluation))


def test_keys_that_are_not_text():
    assert calibrant.load(FOLDER / "calibrator").table_ == {0: {1, 2}, (1, "a"): 0.5}


def test_a_steered_bundle_predicts_and_takes_another_step():
    bundle, expected = (
        calibrant.load(FOLDER / "steered"),
        json.loads((FOLDER / "steered.json").read_text()),
    )
    batch = read_update_batch(FOLDER / "lesson")
    prediction = predict_rows(bundle, batch.recent[:8])
    for name, values in expected.items():
        assert_allclose(getattr(prediction, name), values, atol=1e-9, err_msg=name)
    controllers = steer(bundle, batch, bundle.steering).steering.controllers
    assert controllers["coverage 0.1 all rows"].at_risk == 2 * 120


def test_the_monitors_state(tmp_path):
    shutil.copytree(FOLDER / "monitor", tmp_path / local.FOLDER)
    assert local.migrate_store(tmp_path)
    [period] = local.open_store(tmp_path).snapshot("model").production(Lineage(1, None)).periods()
    assert (period.rows, period.labels, period.new_labels) == (8, 8, 0)
    assert [arrival.time for arrival in period.read()] == [1_700_000_000]


def test_an_evaluation_is_described_drawn_and_reported(tmp_path):
    evaluation = pipeline.read_json(FOLDER / "evaluation.json")
    assert evaluation["format_version"] == 2
    assert pipeline.describe_figures(evaluation)[0].startswith("Its probabilities")
    pipeline.draw_figures(evaluation, tmp_path)
    page = pipeline.render_report(evaluation, tmp_path, Params(), None)
    assert all(promise["finding"] in html.unescape(page) for promise in evaluation["promises"])
    assert pipeline.headline(evaluation)["calibrated"]["nll"] == evaluation["calibrated"]["nll"]
